"""Tracing with symbolic sizes, and the guards that a compiler then puts on those sizes."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor, fx
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._sympy import functions as sympy_functions
from torch.utils._sympy.printers import PythonPrinter

from dptrain.compile.internals.overhead import with_less_overhead

# Inductor's advice for a GPU. It is the input's `enable_tf32` that decides.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores", UserWarning)

Decompositions = dict[Any, Callable[..., Any]]
# For each input of a graph, the axes whose sizes vary.
Varying = Sequence[tuple[int, ...]]


def fake_inputs(inputs: Sequence[Tensor], varying: Varying) -> tuple[FakeTensorMode, list[Any]]:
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


def varying_sizes(inputs: Sequence[Any], varying: Varying) -> list[Any]:
    return [tensor.shape[axis] for tensor, axes in zip(inputs, varying, strict=True) for axis in axes]


@with_less_overhead
def trace_symbolically(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    varying: Varying,
    decompositions: Decompositions,
) -> fx.GraphModule:
    """Record `function`; the axes `varying[k]` of input k are symbolic, and all others fixed."""
    with separate_sizes(), cancelled_powers():
        mode, fakes = fake_inputs([tensor.detach() for tensor in inputs], varying)
        traced = make_fx(function, decompositions, tracing_mode="symbolic")(*fakes)

    # The trace keeps no guards, so a size that it took for granted would go unnoticed from here on.
    assert mode.shape_env is not None
    for size in varying_sizes(fakes, varying):
        if not mode.shape_env.replace(size.node.expr).free_symbols:
            raise RuntimeError("tracing fixed a size that varies")
    return traced


class Guarded:
    """Compiled code that is right only for some sizes of its inputs.

    Attributes:
        guard: The source of a function of the varying sizes, which tells whether the code takes them.
    """

    def __init__(self, varying: Varying, guard: str) -> None:
        self.guard = guard
        self._varying = varying
        self._passes_guard = eval(guard, dict(SYMPY_INTERP))

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        return bool(self._passes_guard(*varying_sizes(inputs, self._varying)))


def guard_source(mode: FakeTensorMode, names: str) -> str:
    """Return the source of a function of the sizes `names`: whether all that the compiler assumed holds."""
    assert mode.shape_env is not None
    conditions = (f"({PythonPrinter().doprint(guard.expr)})" for guard in mode.shape_env.guards)
    return f"lambda {names}: {' and '.join(conditions) or True}"


def separate_sizes() -> AbstractContextManager[None]:
    """Do not take two axes for one because the example gives them the same size."""
    return shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def cancelled_powers() -> AbstractContextManager[Any]:
    """Simplify s² // s, which arises where a flat axis of pairs is split again.

    torch 2.13 leaves it as it is, and every loop over such a tensor then gathers its numbers singly.
    """
    original = sympy_functions.simple_floordiv_gcd

    def common_factor(base: Any, divisor: Any) -> Any:
        exponent = base.as_powers_dict().get(divisor, 0) if divisor.is_Symbol else 0
        return divisor if exponent > 1 else original(base, divisor)

    return mock.patch.object(sympy_functions, "simple_floordiv_gcd", common_factor)


@contextmanager
def sums_without_guards() -> Iterator[None]:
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


def wide_indices() -> AbstractContextManager[Any]:
    """Have Triton's kernels count in 64 bits, for code whose guards nobody checks.

    Inductor takes 32 bits if they hold the example's tensors, and guards on their sizes.
    """
    return mock.patch.object(SIMDScheduling, "can_use_32bit_indexing", return_value=False)


def inductor_options() -> dict[str, Any]:
    """Return Inductor's options by their dotted names, with their present values."""
    return torch._inductor.config.get_config_copy()


class GraphPass(CustomGraphPass):
    """A rewrite of Inductor's graphs. It leaves the cache's key to `cache_key_tag`."""

    def __init__(self, rewrite: Callable[[fx.Graph], None]) -> None:
        self.rewrite = rewrite

    def __call__(self, graph: fx.Graph) -> None:
        self.rewrite(graph)

    def uuid(self) -> bytes:
        return self.rewrite.__name__.encode()
