"""DeePMD-kit's own model formats, reached by running its `dp` command.

DeePMD-kit 3.2.0's conversion from `.pb` drops the `out_bias` of a model that began in PyTorch, silently.
"""

import errno
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import numpy as np

from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.structure import Structure
from dptrain.model.forces import collect, differentiate
from dptrain.model.potential import Potential

READABLE = (".pth", ".pb", ".pt", ".pt2")
WRITABLE = (".pth", ".pb")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How those errors show in the output of `dp`. torch's writer gives the last two, without the cause.
_WRITE_FAILED = re.compile(
    "No space left on device|Disk quota exceeded|File too large|PytorchStreamWriter failed|unexpected pos"
)


@contextmanager
def work_folder() -> Iterator[Path]:
    """Yield a temporary folder for the files that go to `dp` and come from it.

    `dp` never writes the user's file itself, because it reports a full disk as a crash.
    """
    try:
        with TemporaryDirectory() as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise _no_room(str(error.strerror)) from error


def _no_room(cause: str) -> UserError:
    return UserError(
        f"The temporary files for DeePMD-kit do not fit in {gettempdir()}: {cause}. "
        "Make room there, or set TMPDIR to another folder."
    )


def find_dp(suffix: str) -> str:
    """Return the `dp` command, which files with this suffix need."""
    if (command := shutil.which("dp")) is None:
        extra = "cpu" if suffix == ".pb" else "torch"
        raise UserError(
            f"{suffix} files need DeePMD-kit's `dp` command, and there is none on the PATH. Install it in an "
            "environment of its own:\n"
            f"  python3 -m venv ~/deepmd && ~/deepmd/bin/pip install 'deepmd-kit[{extra}]==3.2.0'\n"
            '  export PATH="$PATH:$HOME/deepmd/bin"\n'
            "A .dp file needs nothing."
        )
    return command


def convert(source: Path, target: Path, *, name: Path) -> None:
    """Convert to or from a `.dp` file, by suffix. `name` is the file that the user spoke of."""
    _run(name, "convert-backend", source.absolute(), target.absolute())


def freeze_head(checkpoint: Path, head: str, target: Path) -> None:
    """Write one branch of a multi-task checkpoint as a `.pth` file."""
    _run(checkpoint, "--pt", "freeze", "-c", checkpoint.absolute(), f"--head={head}", "-o", target.absolute())


def compress(source: Path, target: Path, options: list[str], *, name: Path) -> None:
    """From one `.pth` file to another, with these options of `dp compress`."""
    _run(name, "--pt", "compress", "-i", source.absolute(), "-o", target.absolute(), *options)


def test(model: Path, system: Path, *, detail: Path) -> None:
    _run(model, "test", "-m", model.absolute(), "-s", system, "-d", detail)


def _run(name: Path, *arguments: str | Path) -> None:
    done = subprocess.run(
        [find_dp(name.suffix), *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        if _WRITE_FAILED.search(done.stderr):
            raise _no_room("the disk or your quota is full")
        last = done.stderr.strip().splitlines()[-1:] or [f"status {done.returncode}"]
        raise UserError(f"{name}: DeePMD-kit's `dp` failed on it. It said: {last[0][:500]}")


def check_against_tensorflow(model: Potential, path: Path) -> None:
    """Both evaluate a bent chain of all the elements, too sparse to fill any list."""
    spec, rng = model.graph_spec, np.random.default_rng(0)
    rcut, atype = spec.rcut, np.resize(np.arange(spec.n_types), max(4, spec.n_types))
    coord = rcut * (np.outer(np.arange(len(atype)), [0.4, 0, 0]) + rng.uniform(0, 0.1, (len(atype), 3)))
    arrays: dict[str, Any] = {"coord": coord, "box": np.diag(coord.max(0) + 2 * rcut)}
    for name, extra in spec.extras.items():
        arrays[name] = np.ones((len(atype), extra.width) if name == "aparam" else extra.width)
    batch = build_batch([Structure(atype=atype, origin=str(path), **arrays)], spec)
    ours = collect(differentiate(model, batch.graph, training=False), batch)

    with TemporaryDirectory() as folder:
        system = Path(folder)
        (system / "set.000").mkdir()
        np.savetxt(system / "type.raw", atype, fmt="%d")
        for name, array in (arrays | {"energy": ours.energy.numpy(), "force": ours.force.numpy()}).items():
            np.save(system / "set.000" / f"{name}.npy", array.reshape(1, -1))
        test(path, system, detail=system / "out")
        tolerance = {"float64": 1e-8, "float32": 1e-4}[model.config.precision]
        for name, suffix in (("energies", "e"), ("forces", "f")):
            here, there = np.hsplit(np.loadtxt(system / f"out.{suffix}.out", ndmin=2), 2)
            if not np.allclose(here, there, rtol=tolerance, atol=tolerance):
                raise UserError(
                    f"{path}: once DeePMD-kit has converted it, the model's {name} are off by "
                    f"{np.abs(here - there).max():.1e}. Use the .pth or .dp file of this model."
                )
