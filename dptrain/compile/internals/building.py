"""Making Inductor build its C++ in a scratch folder, and handing it libraries that were built before."""

import hashlib
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import CDLL
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch._inductor.codecache import CppCodeCache
from torch._inductor.cpp_builder import BuildOptionsBase, CppBuilder, CppTorchOptions, get_cpp_compiler
from torch._inductor.cpu_vec_isa import VecISA
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.runtime.cache_dir_utils import cache_dir, temporary_cache_dir

from dptrain.compile.internals.triton_folder import are_for_triton, triton_folder
from dptrain.compile.scratch import plain_aliases, scratch_folder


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
        _remembering_probes(cache_folder() / "probes"),
        temporary_cache_dir(scratch),
        # torch itself may be installed under a home with a space, and 2.11 to 2.13 do not quote -L.
        aliased("get_libraries_dirs"),
        aliased("get_include_dirs"),
    ):
        yield


def _remembering_probes(folder: Path) -> AbstractContextManager[Any]:
    """Note with an empty file each vector instruction set that the compiler has proved to know.

    Inductor finds that out by building a program for each set, which takes seconds in every scratch folder.
    """
    original = VecISA.check_build

    def check_build(instructions: VecISA, code: str) -> bool:
        facts = (code, instructions.build_arch_flags(), describe_cpp_compiler(), torch.__version__)
        mark = folder / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        with suppress(OSError):
            if mark.exists():
                return True
        if not original(instructions, code):
            return False
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            mark.touch()
        return True

    return mock.patch.object(VecISA, "check_build", check_build)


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
    ):
        yield libraries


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
