"""Every private part of torch that dptrain uses. Check this file against each new torch release.

It has three parts: tracing with symbolic sizes; compiling a trace, for training (`Program`) or ahead of time
(`compile_ahead` and `LoadedProgram`); and making Inductor build its C++ in a scratch folder.
"""

import hashlib
import math
import pickle
import subprocess
import warnings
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
from torch import Tensor, fx
from torch._inductor.codecache import CppCodeCache
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.cpp_builder import BuildOptionsBase, get_cpp_compiler
from torch._inductor.cpu_vec_isa import VecISA
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.runtime.cache_dir_utils import cache_dir, temporary_cache_dir
from torch._inductor.standalone_compile import AOTCompiledArtifact, standalone_compile
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._sympy.printers import PythonPrinter

from dptrain.compile.scratch import environment_variable, folder_for_code, plain_aliases, scratch_folder

Decompositions = dict[Any, Callable[..., Any]]
# For each input of a graph, the axes whose sizes vary.
Varying = Sequence[tuple[int, ...]]

# The file of a stored `Program` that holds all but its C++ libraries.
_GRAPHS = "graphs.pickle"


def _fake_inputs(inputs: Sequence[Tensor], varying: Varying) -> tuple[FakeTensorMode, list[Any]]:
    """Return fake tensors for `inputs`, and their mode. Their varying sizes are symbols."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fakes = []
    for index, (tensor, axes) in enumerate(zip(inputs, varying, strict=True)):
        sizes = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(tensor.dim())]
        context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
        source = torch._dynamo.source.ConstantSource(f"input{index}")
        # A new tensor, so that nothing of a view's base, such as its strides, is taken for granted.
        plain = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        fakes.append(mode.from_tensor(plain, source=source, symbolic_context=context))
    return mode, fakes


def _varying_sizes(inputs: Sequence[Any], varying: Varying) -> list[Any]:
    return [tensor.shape[axis] for tensor, axes in zip(inputs, varying, strict=True) for axis in axes]


def trace_symbolically(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    varying: Varying,
    decompositions: Decompositions,
) -> fx.GraphModule:
    """Record `function`; the axes `varying[k]` of input k are symbolic, and all others fixed."""
    with _separate_sizes():
        mode, fakes = _fake_inputs([tensor.detach() for tensor in inputs], varying)
        traced = make_fx(function, decompositions, tracing_mode="symbolic")(*fakes)

    # The trace keeps no guards, so a size that it took for granted would go unnoticed from here on.
    assert mode.shape_env is not None
    for size in _varying_sizes(fakes, varying):
        if not mode.shape_env.replace(size.node.expr).free_symbols:
            raise RuntimeError("tracing fixed a size that varies")
    return traced


class _Guarded:
    """Compiled code that is right only for some sizes of its inputs.

    Attributes:
        guard: The source of a function of the varying sizes, which tells whether the code takes them.
    """

    def __init__(self, varying: Varying, guard: str) -> None:
        self.guard = guard
        self._varying = varying
        self._passes_guard = eval(guard, dict(SYMPY_INTERP))

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        return bool(self._passes_guard(*_varying_sizes(inputs, self._varying)))


class Program(_Guarded):
    """A graph and its backward pass, compiled for all sizes that pass a guard.

    It comes from the stages behind `torch.compile(dynamic=True)`, without Dynamo, which would only record the
    flat graph a second time. Unlike the result of `torch.compile`, it can be stored whole.
    """

    def __init__(self, artifact: Any, varying: Varying, guard: str, libraries: Mapping[str, bytes]) -> None:
        super().__init__(varying, guard)
        self._artifact = artifact
        self._libraries = libraries

    @classmethod
    def compile(
        cls,
        graph: fx.GraphModule,
        inputs: Sequence[Tensor],
        varying: Varying,
        options: dict[str, Any],
        decompositions: Decompositions,
    ) -> "Program":
        """Compile a trace. `decompositions` apply once the backward pass has been derived."""
        for node in graph.graph.nodes:
            node.meta.clear()  # with `cpp_wrapper`, the trace's own stand-ins would be used in place of ours
        # As from Dynamo, the sizes are inputs too. The backward pass may be given only their products.
        with graph.graph.inserting_before(next(iter(graph.graph.nodes))):
            for index in range(sum(map(len, varying))):
                graph.graph.placeholder(f"size{index}")
        graph.recompile()
        with _separate_sizes(), _sums_without_guards(), torch._inductor.config.patch(options):
            mode, fakes = _fake_inputs(inputs, varying)
            sizes = _varying_sizes(fakes, varying)
            names = ", ".join(map(str, sizes))
            with (
                torch._guards.tracing(torch._guards.TracingContext(mode)),
                _backward_settings(),
                mock.patch.dict(select_decomp_table(), decompositions),
                _collecting_libraries(inputs[0].device) as libraries,
            ):
                artifact = standalone_compile(
                    graph, [*sizes, *fakes], dynamic_shapes="from_tracing_context", options={}, aot=True
                )
        return cls(artifact, varying, _guard(mode, names), libraries)

    def to_files(self) -> dict[str, bytes]:
        """Return Inductor's code for the graphs, and the C++ libraries that it built from that code."""
        graphs = pickle.dumps((self._artifact.serialize(), self._varying, self.guard))
        return {_GRAPHS: graphs, **self._libraries}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], options: dict[str, Any]) -> "Program":
        """Load the result of `to_files`. That needs no C++ compiler."""
        libraries = dict(files)
        artifact, varying, guard = pickle.loads(libraries.pop(_GRAPHS))
        with torch._inductor.config.patch(options), _supplying_libraries(libraries):
            return cls(AOTCompiledArtifact.deserialize(artifact), varying, guard, libraries)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._artifact(*_varying_sizes(inputs, self._varying), *inputs)


def compile_ahead(
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    varying: Varying,
    options: dict[str, Any],
    decompositions: Decompositions,
) -> tuple[dict[str, bytes], str]:
    """Build a graph with AOTInductor. Return its files by name, and the guard for `LoadedProgram`.

    `torch.export` would only record the flat graph a second time.
    """
    with _separate_sizes(), _sums_without_guards(), torch._inductor.config.patch(options):
        mode, fakes = _fake_inputs(inputs, varying)
        names = ", ".join(map(str, _varying_sizes(fakes, varying)))
        for node in graph.graph.nodes:
            node.meta.clear()
        for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fakes, strict=True):
            node.meta["val"] = fake  # where AOTInductor looks for the sizes that vary
        with (
            torch._guards.tracing(torch._guards.TracingContext(mode)),
            mock.patch.dict(select_decomp_table(), decompositions),
            warnings.catch_warnings(),
            scratch_folder() as scratch,
            _working_in(scratch),
        ):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch 2.13's, of its own code
            packaged = {"aot_inductor.package": True, "aot_inductor.output_path": f"{scratch}/package"}
            paths: Any = torch._inductor.aot_compile(graph, tuple(inputs), options=packaged)
            files = {Path(path).name: Path(path).read_bytes() for path in paths if path}
    return files, _guard(mode, names)


class LoadedProgram(_Guarded):
    """A program of `compile_ahead`, from a `.pt2` archive. It trusts its inputs' types and strides."""

    def __init__(self, path: Path, name: str, varying: Varying, guard: str, device: torch.device) -> None:
        super().__init__(varying, guard)
        device_index = -1 if device.index is None else device.index
        # The loader unpacks the program into TMPDIR, which may be mounted noexec.
        with environment_variable("TMPDIR", str(folder_for_code())):
            # `aoti_load_package` would first run the C++ compiler, to ask it about the CPU.
            self._loader = torch._C._aoti.AOTIModelPackageLoader(str(path), name, False, 1, device_index)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._loader.run(list(inputs))


def _guard(mode: FakeTensorMode, names: str) -> str:
    """Return the source of a function of the sizes `names`: whether all that the compiler assumed holds."""
    assert mode.shape_env is not None
    conditions = (f"({PythonPrinter().doprint(guard.expr)})" for guard in mode.shape_env.guards)
    return f"lambda {names}: {' and '.join(conditions) or True}"


def _separate_sizes() -> AbstractContextManager[None]:
    """Do not take two axes for one because the example gives them the same size."""
    return shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def _backward_settings() -> AbstractContextManager[None]:
    """Set when the backward pass is compiled, and what the forward pass keeps for it."""
    return torch._functorch.config.patch(
        # torch 2.11 would compile the backward pass when it first runs, too late to be stored.
        force_non_lazy_backward_lowering=True,
        # Keep the results of matrix products only, and compute activations again from those.
        ban_recompute_used_far_apart=False,
        ban_recompute_long_fusible_chains=False,
        ban_recompute_materialized_backward=False,
    )


@contextmanager
def _sums_without_guards() -> Iterator[None]:
    """Let Inductor choose how to add float32 numbers on a CPU without asking how many there are.

    It has a more accurate loop for sums of over 4,096 terms, and in torch 2.13 compiles again whenever
    some sum crosses that length. Both loops are right for any length. We take the accurate one for sums
    over edges or angles, whose length is a product of sizes.
    """
    original = CppKernel.need_use_acc_helper

    def by_form(kernel: CppKernel, reduction: str, dtype: torch.dtype, *rest: Any, **named: Any) -> bool:
        length: Any = math.prod((kernel.call_ranges or ())[kernel.reduction_depth :])
        if reduction == "sum" and dtype == torch.float32 and getattr(length, "free_symbols", None):
            return len(length.free_symbols) > 1
        return original(kernel, reduction, dtype, *rest, **named)

    with mock.patch.object(CppKernel, "need_use_acc_helper", by_form):
        yield


def build_library(source: str, flags: Sequence[str], linked_to: Path) -> Callable[[], bytes]:
    """Start to build C++ against torch and the library `linked_to` in the background, as Inductor does.

    The function that is returned waits for the library, loads it and returns the content of its file.
    """
    scratch = scratch_folder()
    (linked_alias,) = plain_aliases([str(linked_to)], Path(scratch.name))
    pool = ThreadPoolExecutor(1)
    with _working_in(scratch.name):
        load = CppCodeCache.load_async(source, submit_fn=pool.submit, extra_flags=(*flags, linked_alias))
    pool.shutdown(wait=False)

    def finish() -> bytes:
        with scratch:
            return _content_of(load())

    return finish


@contextmanager
def _working_in(scratch: str) -> Iterator[None]:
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
def _collecting_libraries(device: torch.device) -> Iterator[dict[str, bytes]]:
    """Have Inductor build in a scratch folder, and yield a table that receives each library it loads."""
    libraries: dict[str, bytes] = {}
    if device.type != "cpu":
        # The code for a GPU is Python and Triton. Their files appear by a rename, and are read again later.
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
        _working_in(scratch),
        mock.patch.object(CppCodeCache, "load_async", classmethod(load_async)),
    ):
        yield libraries


@contextmanager
def _supplying_libraries(libraries: Mapping[str, bytes]) -> Iterator[None]:
    """Give Inductor the results of `_collecting_libraries` when it asks to build their sources.

    It would run the compiler even to find a library in its own cache, whose key holds the compiler's flags.
    """
    if not libraries:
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
        _working_in(scratch),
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


def inductor_options() -> dict[str, Any]:
    """Return Inductor's options by their dotted names, with their present values."""
    return torch._inductor.config.get_config_copy()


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


class GraphPass(CustomGraphPass):
    """A rewrite of Inductor's graphs. It leaves the cache's key to `cache_key_tag`."""

    def __init__(self, rewrite: Callable[[fx.Graph], None]) -> None:
        self.rewrite = rewrite

    def __call__(self, graph: fx.Graph) -> None:
        self.rewrite(graph)

    def uuid(self) -> bytes:
        return self.rewrite.__name__.encode()
