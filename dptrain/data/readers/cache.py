"""Keeping what was learnt from a pass over a large file, so that the next start need not repeat it.

Each file that was read has a folder in the cache. It holds the result, and a note of the file's path and
state. The folder's time of modification is that of its last use.
"""

import atexit
import hashlib
import json
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dptrain.errors import UserError
from dptrain.files import cache_root, flush_to_disk, usual_cache_root

log = logging.getLogger(__name__)

# Raise it when a reader would make something else of the same file.
_VERSION = 5
# The log announces a pass over a file of at least this size.
_ANNOUNCED_BYTES = 2**22
_NOTE = "original.json"

MAX_BYTES = 10 * 2**30
MAX_IDLE_SECONDS = 30 * 24 * 3600
# h5py reports a full disk as an OSError, and then as a RuntimeError when it closes the file.
_WRITE_ERRORS = (OSError, RuntimeError)

_in_use: set[Path] = set()


class FileState(NamedTuple):
    """The facts about a file that change whenever its content does."""

    size: int
    modified_ns: int
    changed_ns: int


class _Usage(NamedTuple):
    """A folder of the cache, with its time of last use and its size in bytes."""

    last_use: float
    size: int
    folder: Path


def state_of(path: Path) -> FileState:
    status = path.stat()
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cached(original: Path, settings: object, write: Callable[[Path], None]) -> Path:
    """Return the file that `write` makes from `original`. It is made again if that or `settings` change."""
    state = state_of(original)
    name = Path("data", _digest(original.resolve(), settings), _digest(_VERSION, *state))
    usual = usual_cache_root()
    # os.path.exists, unlike Path.exists, takes a folder that may not be entered for an absent one.
    is_in_usual = usual is not None and os.path.exists(usual / name)  # noqa: PTH110
    path = (usual if usual and is_in_usual else cache_root()) / name
    if not path.exists():
        if state.size >= _ANNOUNCED_BYTES:
            log.info(f"Indexing {original}. Later starts will find the result in {path.parent}.")
        try:
            _store(path, original, state, write)
        except _WRITE_ERRORS as error:
            log.info(f"{path.parent} cannot take the index of {original} ({error}), so it is not kept.")
            return _store_temporarily(name, original, state, write)
    with suppress(OSError):  # the cache may be read-only
        os.utime(path.parent)
    _in_use.add(path.parent)
    return path


def _store(path: Path, original: Path, state: FileState, write: Callable[[Path], None]) -> None:
    """Write a result and its note, in place of any earlier result in that folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for old in path.parent.iterdir():
        if old.stem != path.name:
            old.unlink(missing_ok=True)
    path.with_name(_NOTE).write_text(json.dumps({"path": str(original.resolve()), "state": state}))
    scratch = path.with_suffix(f".{secrets.token_hex(4)}")
    try:
        write(scratch)
        flush_to_disk(scratch)
        # Not a rename, which would pull the file from under a process that finished it first.
        with suppress(FileExistsError):
            path.hardlink_to(scratch)
    finally:
        scratch.unlink(missing_ok=True)


def _store_temporarily(name: Path, original: Path, state: FileState, write: Callable[[Path], None]) -> Path:
    """Write a result into a temporary folder that is removed when the process ends."""
    try:
        path = _folder_of_this_process() / name
        _store(path, original, state, write)
    except _WRITE_ERRORS as error:
        raise UserError(
            f"The index of {original} fits neither into the cache nor into the temporary folder ({error}). "
            "Set XDG_CACHE_HOME to a folder with room for it."
        ) from error
    return path


@cache
def _folder_of_this_process() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="dptrain-data-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def trim() -> None:
    """Remove the results that are outdated or long unused, and then the least recent beyond `MAX_BYTES`.

    What this process uses is spared. Another process makes a result again if it loses one.
    """
    for root in {folder.parent for folder in _in_use}:
        kept = []
        for folder in root.glob("*"):
            with suppress(OSError):  # another process may be trimming too
                last_use = folder.stat().st_mtime
                if _is_outdated(folder) or time.time() - last_use > MAX_IDLE_SECONDS:
                    shutil.rmtree(folder)
                else:
                    size = sum(file.stat().st_size for file in folder.iterdir())
                    kept.append(_Usage(last_use, size, folder))
        total = sum(usage.size for usage in kept)
        for usage in sorted(kept):
            if total > MAX_BYTES and usage.folder not in _in_use:
                shutil.rmtree(usage.folder, ignore_errors=True)
                total -= usage.size


def _is_outdated(folder: Path) -> bool:
    """Return whether the original of this folder's result is gone or has changed."""
    try:
        note = json.loads((folder / _NOTE).read_text())
    except (OSError, ValueError):  # it is being written, or an earlier release left none
        return False
    try:
        return list(state_of(Path(note["path"]))) != note["state"]
    except OSError:
        return True


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
