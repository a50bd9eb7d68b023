"""Reading, writing and compressing DeePMD-kit's own model formats, by running its `dp` command."""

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
from dptrain.formats.deeptensor import with_lammps_methods
from dptrain.graph.build import build_batch
from dptrain.graph.graph import GraphSpec
from dptrain.graph.structure import Ints, Structure
from dptrain.model.forces import collect, differentiate
from dptrain.model.potential import Potential

READABLE = (".pth", ".pb", ".pt", ".pt2")
WRITABLE = (".pth", ".pb")

_TOLERANCES = {"float64": 1e-8, "float32": 1e-4}  # of the comparison with TensorFlow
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
        raise _no_room_error(str(error.strerror)) from error


def _no_room_error(cause: str) -> UserError:
    return UserError(
        f"The temporary files for DeePMD-kit do not fit in {gettempdir()}: {cause}. "
        "Make room there, or set TMPDIR to another folder."
    )


def find_dp(suffix: str) -> str:
    """Return the `dp` command. If there is none, say how to install one that reads files with `suffix`."""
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
    """Convert to or from a `.dp` file, by suffix. `name` is the user's file, for messages."""
    _run_dp(name, "convert-backend", source.absolute(), target.absolute())
    if target.suffix == ".pth":
        target.write_bytes(with_lammps_methods(target.read_bytes()))


def freeze_head(checkpoint: Path, head: str, target: Path) -> None:
    """Write one branch of a multi-task checkpoint as a `.pth` file."""
    _run_dp(
        checkpoint, "--pt", "freeze", "-c", checkpoint.absolute(), f"--head={head}", "-o", target.absolute()
    )


def compress(source: Path, target: Path, options: list[str], *, name: Path) -> None:
    """Compress one `.pth` file into another, with these options of `dp compress`."""
    _run_dp(name, "--pt", "compress", "-i", source.absolute(), "-o", target.absolute(), *options)
    target.write_bytes(with_lammps_methods(target.read_bytes()))


def test(model: Path, system: Path, *, detail: Path) -> None:
    """Run `dp test`, which writes labels and predictions to files whose names start with `detail`."""
    _run_dp(model, "test", "-m", model.absolute(), "-s", system, "-d", detail)


def _run_dp(name: Path, *arguments: str | Path) -> None:
    """Run `dp`, and report a failure as one of the user's file `name`."""
    done = subprocess.run(
        [find_dp(name.suffix), *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        if _WRITE_FAILED.search(done.stderr):
            raise _no_room_error("the disk or your quota is full")
        lines = done.stderr.strip().splitlines()
        last_line = lines[-1] if lines else f"status {done.returncode}"
        raise UserError(f"{name}: DeePMD-kit's `dp` failed on it. It said: {last_line[:500]}")


def check_against_tensorflow(model: Potential, path: Path) -> None:
    """Refuse a model that was converted from the `.pb` at `path`, unless it gives that file's results.

    DeePMD-kit 3.2.0's conversion from `.pb` drops the `out_bias` of a model that began in PyTorch, silently.
    """
    if model.readout is not None:
        raise UserError(
            f"{path} is a {model.config.fitting_net.type} model, "
            "and dptrain reads only energy models from a .pb."
        )
    atype, arrays = _sparse_chain(model.graph_spec)
    batch = build_batch([Structure(atype=atype, origin=str(path), **arrays)], model.graph_spec)
    prediction = collect(differentiate(model, batch.graph, training=False), batch)
    labels = {"energy": prediction.energy.numpy(), "force": prediction.force.numpy()}
    tolerance = _TOLERANCES[model.config.precision]

    # With our results as its labels, `dp test` writes them beside its own.
    with TemporaryDirectory() as folder:
        system = Path(folder)
        (system / "set.000").mkdir()
        np.savetxt(system / "type.raw", atype, fmt="%d")
        for name, array in (arrays | labels).items():
            np.save(system / "set.000" / f"{name}.npy", array.reshape(1, -1))
        test(path, system, detail=system / "out")
        for quantity, letter in (("energies", "e"), ("forces", "f")):
            ours, theirs = np.hsplit(np.loadtxt(system / f"out.{letter}.out", ndmin=2), 2)
            if not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
                raise UserError(
                    f"{path}: once DeePMD-kit has converted it, the model's {quantity} are off by "
                    f"{np.abs(ours - theirs).max():.1e}. Use the .pth or .dp file of this model."
                )


def _sparse_chain(spec: GraphSpec) -> tuple[Ints, dict[str, Any]]:
    """Return the types and other arrays of a bent chain of all the elements, too sparse to fill a list."""
    n_atoms = max(4, spec.n_types)
    atype = np.resize(np.arange(spec.n_types), n_atoms)
    straight = np.outer(np.arange(n_atoms), [0.4, 0, 0])
    coord = spec.rcut * (straight + np.random.default_rng(0).uniform(0, 0.1, (n_atoms, 3)))
    arrays = {"coord": coord, "box": np.diag(coord.max(0) + 2 * spec.rcut)}
    for name, extra in spec.extras.items():
        arrays[name] = np.ones((n_atoms, extra.width) if name == "aparam" else extra.width)
    return atype, arrays
