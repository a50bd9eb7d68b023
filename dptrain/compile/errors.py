"""`CompileError`, the checks for the tools that compiling needs, and the translation of torch's failures.

Its message says why a model has no compiled form, in words that complete a sentence about that model.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dptrain.compile.internals import building
from dptrain.errors import UserError

# The compiler's failures reach us only as text.
_NO_ROOM = ("No space left on device", "Disk quota exceeded", "File too large", "File size limit exceeded")
_COMPILER_ERROR = re.compile(r"^.*(?:\berror: |cannot find -l).*", re.MULTILINE)


class CompileError(Exception):
    """The model has no compiled form that can be trusted. Eager mode still works."""


def require_compiler() -> None:
    """Raise `CompileError` if there is no C++ compiler. Call it once the cache has been searched."""
    if not building.has_cpp_compiler():
        raise CompileError(
            f"no C++ compiler was found (install g++, or set CXX to one), and {building.cache_folder()} "
            "lacks the code for this model, CPU and thread count"
        )


def require_tools(device: torch.device, *, package: bool = False) -> None:
    """Raise `CompileError` unless a program for training, or a `package`, can be built for this device.

    torch would notice what is missing only after minutes of work. Call it once the cache has been searched.
    """
    if device.type == "cpu" or package:
        require_compiler()
    if device.type == "cuda":
        _require_c_compiler()
        if package:
            _require_cuda_toolkit()


def _require_c_compiler() -> None:
    """Try the compiler with which Triton builds its calls to the driver."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    if problem := _preprocessing_error([compiler, "-xc", f"-I{sysconfig.get_path('include')}"], "Python.h"):
        raise CompileError(
            f"Triton needs a C compiler and Python's headers ({problem}); "
            "install gcc and python3-dev, or set CC to a compiler"
        )


def _require_cuda_toolkit() -> None:
    """Try the headers against which AOTInductor builds a package for a GPU."""
    from torch.utils.cpp_extension import CUDA_HOME  # it takes a second to import

    problem = "none was found"
    if CUDA_HOME is not None:
        command = [os.environ.get("CXX", "g++"), "-xc++", f"-I{CUDA_HOME}/include"]
        problem = _preprocessing_error(command, "cuda_runtime.h", "cuda_fp16.h")
    if problem:
        place = "" if CUDA_HOME is None else f"in {CUDA_HOME}: "
        raise CompileError(
            f"a package for a GPU needs the CUDA toolkit ({place}{problem}); "
            f"install version {torch.version.cuda}, and set CUDA_HOME to its folder"
        )


def _preprocessing_error(compiler: list[str], *headers: str) -> str:
    """Return the compiler's error line if it cannot read some headers, and else an empty string."""
    try:
        source = "".join(f"#include <{header}>\n" for header in headers)
        result = subprocess.run([*compiler, "-E", "-"], input=source, capture_output=True, text=True)
    except OSError as error:
        return f"{compiler[0]}: {error.strerror}"
    if result.returncode == 0:
        return ""
    return _compiler_error(result.stderr) or f"{compiler[0]} ended with status {result.returncode}"


def _compiler_error(output: str) -> str:
    """Return the first line in which a compiler or a linker reports an error, or an empty string."""
    found = _COMPILER_ERROR.search(output)
    return found[0].strip().removeprefix("<stdin>:1:10: ") if found else ""


@contextmanager
def failures_explained(action: str = "compile") -> Iterator[None]:
    """Turn whatever torch raises into a `CompileError`, with the compiler's error or torch's first lines."""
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
        reason = _compiler_error(str(error)) or "\n".join(str(error).strip().splitlines()[:8])
        raise CompileError(f"torch could not {action} it ({type(error).__name__}: {reason})") from error
