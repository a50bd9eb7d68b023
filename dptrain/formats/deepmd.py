"""DeePMD-kit's own model formats, reached by running its `dp` command."""

import errno
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from dptrain.errors import UserError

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
