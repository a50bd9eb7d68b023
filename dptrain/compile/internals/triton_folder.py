"""The private folders in which Inductor and Triton keep their files for a GPU.

Both trust whatever they find in their caches, and a damaged file there would fail every later start. A stored
program holds its kernels, so it needs neither cache. It also holds the small C libraries through which Triton
calls the driver, so loading it needs no compiler.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

from dptrain.compile.scratch import environment_variable, scratch_folder

_TRITON = "triton"

# Inductor goes back to a kernel's files when it first runs, so the folders last as long as the process.
_folders: list[tempfile.TemporaryDirectory[str]] = []
# Triton builds a library once in a process, and later programs need it too.
_libraries: dict[str, bytes] = {}


def are_for_triton(libraries: Mapping[str, bytes]) -> bool:
    """Tell whether a program's libraries come from `triton_folder`, and so none is C++ for the CPU."""
    return all(name.startswith(f"{_TRITON}/") for name in libraries)


@contextmanager
def triton_folder(stored: Mapping[str, bytes]) -> Iterator[dict[str, bytes]]:
    """Have Inductor and Triton work in a new folder, which starts with the libraries that were `stored`.

    It yields a table that holds all of Triton's libraries once the block has ended.
    """
    _folders.append(scratch_folder())
    folder = Path(_folders[-1].name)
    _libraries.update(stored)
    for name, content in _libraries.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    collected: dict[str, bytes] = {}
    with temporary_cache_dir(str(folder)), environment_variable("TRITON_CACHE_DIR", str(folder / _TRITON)):
        yield collected
    for path in folder.glob(f"{_TRITON}/*/*.so"):
        _libraries[str(path.relative_to(folder))] = path.read_bytes()
    collected.update(_libraries)
