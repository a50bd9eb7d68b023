"""`CompileError`, and the translation of torch's failures into it.

Its message says why a model has no compiled form, in words that complete a sentence about that model.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from dptrain.compile.internals import building
from dptrain.errors import UserError

# The compiler's failures reach us only as text.
_NO_ROOM = ("No space left on device", "Disk quota exceeded", "File too large", "File size limit exceeded")


class CompileError(Exception):
    """The model has no compiled form that can be trusted. Eager mode still works."""


def require_compiler() -> None:
    """Raise `CompileError` if there is no C++ compiler. Call it once the cache has been searched."""
    if not building.has_cpp_compiler():
        raise CompileError(
            f"no C++ compiler was found (install g++, or set CXX to one), and {building.cache_folder()} "
            "lacks the code for this model, CPU and thread count"
        )


@contextmanager
def failures_explained(action: str = "compile") -> Iterator[None]:
    """Turn whatever torch raises into a `CompileError` with the first lines of its message."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        if cause := next((words for words in _NO_ROOM if words in str(error)), None):
            raise CompileError(
                f"there is no room for its temporary files in {tempfile.gettempdir()} ({cause}); "
                "set TMPDIR to a folder with room"
            ) from error
        if isinstance(error, UserError):
            raise
        reason = "\n".join(str(error).strip().splitlines()[:8])
        raise CompileError(f"torch could not {action} it ({type(error).__name__}: {reason})") from error
