"""Where files go, and writing them so that a kill, a power cut or a full disk leaves the old one whole."""

import atexit
import logging
import os
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

from dptrain.errors import UserError

log = logging.getLogger(__name__)

_PARTIAL = ".partial-"
_ABANDONED_SECONDS = 24 * 3600


def cache_root() -> Path:
    """Return a folder that exists and can be written, for what is kept only to save time.

    It is `usual_cache_root` if possible, and otherwise a temporary folder that no other user can enter.
    """
    usual = usual_cache_root()
    if usual is not None and can_write_in(usual):
        return usual
    return _spare_cache_root(usual, Path(tempfile.gettempdir()))


def usual_cache_root() -> Path | None:
    """Return the cache's folder under XDG_CACHE_HOME or the home folder, or None for a user with neither."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dptrain").absolute()
    except RuntimeError:  # a container may run under a user id that has no account
        return None


def can_write_in(folder: Path) -> bool:
    """Return whether a file can be written in the folder, which is made if need be.

    It tries, because permissions alone would not show a full disk or quota.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"\0")
    except OSError:
        return False
    return True


@cache
def _spare_cache_root(usual: Path | None, temporary: Path) -> Path:
    """Return a private folder in `temporary` to stand in for the usual cache, and say so once."""
    folder = temporary / f"dptrain-{os.getuid()}"
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    # Compiled code is loaded from the cache, and anyone could have made something of this name first.
    status = folder.lstat()
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if not (stat.S_ISDIR(status.st_mode) and is_private):
        folder = Path(tempfile.mkdtemp(prefix="dptrain-", dir=temporary))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    cause = "There is no home folder" if usual is None else f"{usual} cannot be written"
    log.info(f"{cause}, so the cache is in {folder}. XDG_CACHE_HOME can name a lasting place for it.")
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`; if the block succeeds, it takes the place of `path`."""
    if path.is_char_device() or path.is_block_device() or path.is_fifo() or path.is_socket():
        raise UserError(f"{path} is a device or a pipe, and would be replaced by a file. Name a plain file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}-{path.name}")
    try:
        yield scratch
        flush_to_disk(scratch)
        scratch.replace(path)
    except OSError as error:
        is_about_scratch = error.errno is not None and error.filename in (None, str(scratch))
        if not is_about_scratch:
            raise
        # The message should name the file that the user asked for.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def drop_partial(folder: Path, names: str) -> None:
    """Remove what a killed process left of the files whose names match this regular expression."""
    for path in folder.glob(f"{_PARTIAL}*"):
        final_name = path.name.split("-", 2)[-1]  # after the prefix and the random part
        if re.fullmatch(names, final_name):
            path.unlink()


def drop_abandoned(folder: Path, pattern: str = f"{_PARTIAL}*") -> None:
    """Remove what this user's killed processes left in a folder that other processes may be writing to.

    By default that is the scratch files of `replacing`. Only what has not changed for a day is removed.
    """
    for path in folder.glob(pattern):
        with suppress(OSError):  # another process may be removing it too
            status = path.lstat()
            if status.st_uid != os.getuid() or time.time() - status.st_mtime < _ABANDONED_SECONDS:
                continue
            if stat.S_ISDIR(status.st_mode):
                shutil.rmtree(path)
            else:
                path.unlink()


def flush_to_disk(path: Path) -> None:
    """Wait until the content of a file would survive a power cut."""
    with path.open("rb") as written:
        os.fsync(written.fileno())


def set_aside(path: Path) -> None:
    """Keep a file that is in the way under the first free name of `path.1`, `path.2`, ..."""
    if path.is_file():
        candidates = (Path(f"{path}.{number}") for number in count(1))
        path.rename(next(candidate for candidate in candidates if not candidate.exists()))
