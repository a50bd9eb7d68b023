"""Making Inductor build its C++ in a scratch folder, and handing it libraries that were built before."""

import hashlib
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from ctypes import CDLL
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch._inductor import codecache
from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache
from torch._inductor.cpp_builder import BuildOptionsBase, CppBuilder, CppTorchOptions, get_cpp_compiler
from torch._inductor.cpu_vec_isa import VecISA
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.runtime.cache_dir_utils import cache_dir, temporary_cache_dir

from dptrain.compile.internals.triton_folder import are_for_triton, triton_folder
from dptrain.compile.scratch import plain_aliases, scratch_folder

# Nobody reads the warnings or the debugging information, which take a tenth of the time.
_FLAGS = ("-w", "-g0")
_PROBE = "void twice(float* x) { for (int i = 0; i < 1024; ++i) x[i] *= 2; }"


def build_library(source: str, flags: Sequence[str]) -> Callable[[], bytes]:
    """Start to build C++ against torch in the background, as Inductor does.

    The function that is returned waits for the library, loads it and returns the content of its file.
    """
    scratch = scratch_folder()
    pool = ThreadPoolExecutor(1)
    with working_in(scratch.name):
        load = CppCodeCache.load_async(source, submit_fn=pool.submit, extra_flags=tuple(flags))
    pool.shutdown(wait=False)

    def finish() -> bytes:
        with scratch:
            return _content_of(load())

    return finish


def build_object(source: str, flags: Sequence[str]) -> bytes:
    """Compile C++ against torch's headers with Inductor's compiler and flags, and return the object file."""
    with scratch_folder() as scratch, working_in(scratch):
        path = Path(scratch, "source.cpp")
        path.write_text(source, encoding="utf-8")
        options = CppTorchOptions(compile_only=True, extra_flags=flags)
        builder = CppBuilder("object", [str(path)], options, scratch)
        builder.build()
        return Path(builder.get_target_file_path()).read_bytes()


def building_for(cpu: str) -> AbstractContextManager[Any]:
    """Have the compiler build for `-march=cpu`. Inductor has no option for that in torch 2.11."""
    original = BuildOptionsBase.get_cflags

    def get_cflags(options: BuildOptionsBase) -> list[str]:
        return [*(flag for flag in original(options) if not flag.startswith("march=")), f"march={cpu}"]

    return mock.patch.object(BuildOptionsBase, "get_cflags", get_cflags)


@contextmanager
def working_in(scratch: str) -> Iterator[None]:
    """Have Inductor write to a scratch folder in place of the cache."""

    def aliased(method: str) -> AbstractContextManager[Any]:
        original = getattr(BuildOptionsBase, method)
        return mock.patch.object(
            BuildOptionsBase, method, lambda options: plain_aliases(original(options), Path(scratch))
        )

    with (
        mock.patch.object(VecISA, "check_build", _compiler_knows),
        temporary_cache_dir(scratch),
        # torch itself may be installed under a home with a space, and 2.11 to 2.13 do not quote -L.
        aliased("get_libraries_dirs"),
        aliased("get_include_dirs"),
    ):
        yield


def _compiler_knows(instructions: VecISA, code: str) -> bool:
    """Tell whether the compiler can build a loop with a set of vector instructions that the CPU has.

    For each set, Inductor would build `code` with torch's headers and load it in a new Python. That takes
    seconds.
    """
    flags = instructions.build_arch_flags().split()
    command = [get_cpp_compiler(), *flags, "-O3", "-c", "-o", os.devnull, "-xc++", "-"]
    return subprocess.run(command, input=_PROBE, text=True, capture_output=True).returncode == 0


@contextmanager
def collecting_libraries(device: torch.device) -> Iterator[dict[str, bytes]]:
    """Have Inductor build in a scratch folder, and yield a table that receives each library it loads."""
    libraries: dict[str, bytes] = {}
    if device.type != "cpu":
        with triton_folder({}) as libraries:
            yield libraries
        return
    original = vars(CppCodeCache)["load_async"].__func__

    def load_async(cls: Any, source: str, *rest: Any, **named: Any) -> Callable[[], Any]:
        wait = original(cls, source, *rest, **named)

        def load() -> Any:
            library = wait()
            libraries[_library_name(source, named)] = _content_of(library)
            return library

        return load

    with (
        scratch_folder() as scratch,
        working_in(scratch),
        mock.patch.object(CppCodeCache, "load_async", classmethod(load_async)),
        _building_meanwhile(),
    ):
        yield libraries


@contextmanager
def _building_meanwhile() -> Iterator[None]:
    """Let Inductor go on with the next graph while the C++ of one is built. All is loaded at the end."""
    loaders: list[Callable[[], Any]] = []
    link = codecache._worker_compile_cpp

    def build(lock_path: str, builders: Sequence[CppBuilder]) -> None:
        """Compile the sources of a library side by side. The last builder joins the results."""
        unbuilt = [builder for builder in builders[:-1] if not Path(builder.get_target_file_path()).exists()]
        for compiling in [compilers.submit(builder.build) for builder in reversed(unbuilt)]:
            compiling.result()
        link(lock_path, builders)

    def load_pybinding(cls: Any, *arguments: Any, **named: Any) -> Callable[..., Any]:
        named["extra_flags"] = (*named.get("extra_flags", ()), *_FLAGS)
        load = cls.load_pybinding_async(*arguments, **named, submit_fn=waiters.submit)
        loaders.append(load)
        return lambda *inputs: load()(*inputs)

    with (
        ThreadPoolExecutor(torch.get_num_threads()) as compilers,
        ThreadPoolExecutor() as waiters,
        mock.patch.object(codecache, "_worker_compile_cpp", build),
        mock.patch.object(CppPythonBindingsCodeCache, "load_pybinding", classmethod(load_pybinding)),
    ):
        yield
        for load in loaders:
            load()


@contextmanager
def supplying_libraries(libraries: Mapping[str, bytes]) -> Iterator[None]:
    """Give Inductor the results of `collecting_libraries` when it asks to build their sources.

    It would run the compiler even to find a library in its own cache, whose key holds the compiler's flags.
    """
    if are_for_triton(libraries):
        with triton_folder(libraries):
            yield
        return

    def load_async(cls: Any, source: str, *_: Any, **named: Any) -> Callable[[], Any]:
        name = _library_name(source, named)
        content = libraries[name]
        path = Path(scratch, name)
        if not path.exists():
            path.write_bytes(content)
        # Inductor reuses the module of a key, and other options build other code from the same source.
        library = cls._load_library(str(path), hashlib.sha256(content).hexdigest())
        return lambda: library

    with (
        scratch_folder() as scratch,
        working_in(scratch),
        mock.patch.object(CppCodeCache, "load_async", classmethod(load_async)),
    ):
        yield


def _library_name(source: str, arguments: Mapping[str, Any]) -> str:
    """Name a library after both its sources: the kernels may be apart from the code that calls them."""
    sources = repr((source, arguments.get("optimized_code")))
    return f"{hashlib.sha256(sources.encode()).hexdigest()[:32]}.so"


@cache
def _content_of(library: Any) -> bytes:
    """Read a loaded library, once: Inductor may hand it out again after its folder is gone."""
    return Path(library._name if isinstance(library, CDLL) else library.__file__).read_bytes()


def cache_folder() -> Path:
    """Return the folder of the compile cache; see `options.use_lasting_cache`."""
    return Path(cache_dir())


def has_cpp_compiler() -> bool:
    try:
        get_cpp_compiler()
    except (InvalidCxxCompiler, OSError):
        return False
    return True


def describe_cpp_compiler() -> str | None:
    """Return the name and version of the compiler that Inductor uses, or None if there is none."""
    if not has_cpp_compiler():
        return None
    return subprocess.check_output([get_cpp_compiler(), "--version"], text=True).partition("\n")[0]
