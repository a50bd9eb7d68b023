"""Every private part of torch that dptrain uses. Check this file against each new torch release."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor, fx
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.exc import InvalidCxxCompiler
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext


def trace_symbolically(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    varying: Sequence[tuple[int, ...]],
    decompositions: dict[Any, Callable[..., Any]],
) -> fx.GraphModule:
    """Record `function`; the axes `varying[k]` of input k are symbolic, and all others fixed."""
    with separate_sizes():
        mode = FakeTensorMode(shape_env=ShapeEnv())
        fakes = []
        for index, (tensor, axes) in enumerate(zip(inputs, varying, strict=True)):
            sizes = [
                DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(tensor.dim())
            ]
            context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
            source = torch._dynamo.source.ConstantSource(f"input{index}")
            fakes.append(mode.from_tensor(tensor.detach(), source=source, symbolic_context=context))
        traced = make_fx(function, decompositions, tracing_mode="symbolic")(*fakes)

    # The trace keeps no guards, so a size that it took for granted would go unnoticed from here on.
    assert mode.shape_env is not None
    for fake, axes in zip(fakes, varying, strict=True):
        if any(not mode.shape_env.replace(fake.shape[axis].node.expr).free_symbols for axis in axes):  # type: ignore[attr-defined]
            raise RuntimeError(f"tracing fixed a size that varies, in an input of shape {fake.shape}")
    return traced


def fix_other_axes(tensor: Tensor, varying: tuple[int, ...]) -> None:
    """Tell Dynamo that only the `varying` axes change size."""
    for axis in set(range(tensor.dim())) - set(varying):
        torch._dynamo.mark_static(tensor, axis)


@contextmanager
def separate_sizes() -> Iterator[None]:
    """Do not take two axes for one because the example gives them the same size."""
    with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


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


def graphs_compiled() -> int:
    """How many graphs Dynamo has sent to Inductor in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def inductor_options() -> dict[str, Any]:
    """Inductor's options by their dotted names, with their present values."""
    return torch._inductor.config.get_config_copy()


def has_cpp_compiler() -> bool:
    try:
        get_cpp_compiler()
    except (InvalidCxxCompiler, OSError):
        return False
    return True


class GraphPass(CustomGraphPass):
    """A rewrite of Inductor's graphs. Cached code is dropped when its file or this one changes."""

    def __init__(self, rewrite: Callable[[fx.Graph], None]) -> None:
        self.rewrite = rewrite

    def __call__(self, graph: fx.Graph) -> None:
        self.rewrite(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((str(sys.modules[self.rewrite.__module__].__file__), __file__))
