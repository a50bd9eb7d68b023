"""The private folders in which Inductor builds C++, and from which built libraries are loaded.

Inductor has the compiler write each object and library in place, and later takes any file of that name for
built. It also leaves paths unquoted in the compiler's command. So it never builds in the lasting cache. It
gets a new folder for each compilation, and only finished results are copied from there to the cache.
"""

import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dptrain.files import cache_root, can_write_in, drop_abandoned

_PREFIX = "dptrain-build-"


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set one variable for a while. `mock.patch.dict` would empty the environment under other threads."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make an empty folder that only this user can enter, with a path that needs no quoting."""
    parent = folder_for_code()
    drop_abandoned(parent, f"{_PREFIX}*")
    # NFS refuses to remove a folder while a library in it is loaded.
    return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)


def plain_aliases(paths: Iterable[str], scratch: Path) -> list[str]:
    """Return the paths, with a link in `scratch` in place of each that needs quoting."""
    aliases = []
    for path in paths:
        if _needs_quoting(path):
            link = Path(tempfile.mkdtemp(dir=scratch), "link")
            link.symlink_to(Path(path).absolute())
            aliases.append(str(link))
        else:
            aliases.append(path)
    return aliases


def folder_for_code() -> Path:
    """Return the first temporary folder in which code can be built and from which it can be loaded."""
    for folder in Path(tempfile.gettempdir()), Path("/tmp"), Path("/var/tmp"):
        if _is_suitable(folder):
            return folder
    if _is_suitable(cache := cache_root()):
        return cache
    raise OSError(
        "no temporary folder can hold compiled code. Set TMPDIR to one that can be written, is not mounted "
        "noexec, and has only ASCII letters, digits and -_./ in its path"
    )


def _is_suitable(folder: Path) -> bool:
    if _needs_quoting(str(folder)) or not folder.is_dir() or not can_write_in(folder):
        return False
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _needs_quoting(path: str) -> bool:
    return shlex.quote(path) != path
