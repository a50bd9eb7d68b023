"""Compiling a trace ahead of time with AOTInductor, and loading the result.

This includes what only a package's trace needs: a choice between two branches, and constants.
"""

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor, fx
from torch._higher_order_ops.utils import reenter_make_fx
from torch._inductor import ir, lowering
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.virtualized import V
from torch.utils import _pytree as pytree

from dptrain.compile.errors import CompileError
from dptrain.compile.internals.building import working_in
from dptrain.compile.internals.gathers import scalar_gathers, stored_tables
from dptrain.compile.internals.overhead import with_less_overhead
from dptrain.compile.internals.repeats import merged_repeats
from dptrain.compile.internals.symbolic import (
    Decompositions,
    Varying,
    fake_inputs,
    separate_sizes,
    sums_without_guards,
    varying_sizes,
    wide_indices,
)
from dptrain.compile.scratch import environment_variable, folder_for_code, scratch_folder

aten = torch.ops.aten

Branch = Callable[..., tuple[Tensor, ...]]

# A guard must hold for sizes this many times the example's. That is over a million atoms in a process.
_LARGEST_SCALE = 10_000


def traced_cond(
    condition: Tensor, if_true: Branch, if_false: Branch, operands: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Record both branches, so that the program chooses one when it runs. Call it within `same_sizes`.

    The sizes of the results must follow from those of the operands. A branch may take gradients within
    itself, which torch's `cond` forbids, since each is first traced to plain operations.
    """
    operands = tuple(operand.detach() for operand in operands)
    graphs = [reenter_make_fx(_with_fresh_results(branch))(*operands) for branch in (if_true, if_false)]
    for graph in graphs:
        graph.graph.eliminate_dead_code()

    # An operand has to be computed and stored, even if neither branch reads it.
    used = []
    placeholders = [graph.graph.find_nodes(op="placeholder") for graph in graphs]
    for operand, *nodes in zip(operands, *placeholders, strict=True):
        if any(node.users for node in nodes):
            used.append(operand)
        else:
            for node in nodes:
                node.graph.erase_node(node)
    for graph in graphs:
        for node in graph.graph.nodes:
            node.meta.clear()
        graph.recompile()
    with torch.no_grad():
        return tuple(torch.ops.higher_order.cond(condition, *graphs, tuple(used)))


def _with_fresh_results(branch: Branch) -> Branch:
    """Copy a branch's results. `cond` wants equal strides from both branches, and no views of operands."""

    def run(*operands: Tensor) -> tuple[Tensor, ...]:
        results = branch(*operands)
        return tuple(result.detach().clone(memory_format=torch.contiguous_format) for result in results)

    return run


def same_sizes() -> AbstractContextManager[Any]:
    """Have the results of `cond` keep their sizes, which must be the same in both branches.

    For a size that is read from the data, torch 2.11 to 2.14 would make up a new one, and then fail to
    match it with the sizes outside the branches.
    """

    def merged(first: Tensor, second: Tensor, mode: Any) -> Tensor:
        if str(first.shape) != str(second.shape):  # as text, since comparing sizes would add a guard
            raise CompileError(f"its two branches give the shapes {first.shape} and {second.shape}")
        with mode:
            return torch.empty(first.shape, dtype=first.dtype, device=first.device)

    return mock.patch.object(importlib.import_module("torch._higher_order_ops.cond"), "_merge_output", merged)


def size_from(count: Tensor, least: int) -> int:
    """Return the number in a tensor as a size, which a program reads whenever it runs."""
    size: Any = count.item()
    aten._assert_scalar.default(size >= least, f"a size of at least {least}")
    torch._check(size >= least)
    return size


def refuse_guards(graph: fx.GraphModule, inputs: Sequence[Tensor], varying: Varying) -> None:
    """Raise `CompileError` if tracing or compiling has assumed something of the sizes that may not hold.

    Nothing checks those guards in a package. Axes that are equal in the example `inputs` are taken to be
    equal always, and each such set is tried at a few sizes.
    """
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    symbols = [size.node._expr for size in varying_sizes(fakes, varying)]
    example = varying_sizes(inputs, varying)
    trials = [dict.fromkeys(example, 2)]
    for size in set(example):
        trials += [{size: other} for other in (2, 3, size + 1, 100 * size + 1, _LARGEST_SCALE * size)]
    for guard in fakes[0].fake_mode.shape_env.guards:
        for trial in trials:
            sizes = {symbol: trial.get(size, size) for symbol, size in zip(symbols, example, strict=True)}
            if not guard.expr.subs(sizes):
                raise CompileError(
                    f"torch {torch.__version__} made code that holds only if {guard.expr}, and not for the "
                    f"sizes {sizes}"
                )


def bind_constants(graph: fx.GraphModule, constants: Mapping[str, Tensor]) -> None:
    """Replace the first inputs of a trace by constants."""
    placeholders = list(graph.graph.find_nodes(op="placeholder"))
    for index, (node, tensor) in enumerate(zip(placeholders, constants.values(), strict=False)):
        if node.users:
            graph.register_buffer(f"constant{index}", tensor)
            with graph.graph.inserting_after(placeholders[-1]):
                node.replace_all_uses_with(graph.graph.get_attr(f"constant{index}"))
        graph.graph.erase_node(node)
    graph.recompile()


@with_less_overhead
def compile_ahead(
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    varying: Varying,
    output_names: Sequence[str],
    options: dict[str, Any],
    decompositions: Decompositions,
) -> dict[str, bytes]:
    """Build a graph with AOTInductor, for all sizes of the `varying` axes, and return its files by name.

    `torch.export` would only record the flat graph a second time.

    Args:
        output_names: The keys under which torch's loader for Python returns the outputs.
    """
    with separate_sizes(), sums_without_guards(), wide_indices(), torch._inductor.config.patch(options):
        mode, fakes = fake_inputs(inputs, varying)
        mode.allow_non_fake_inputs = True  # the constants
        for module in graph.modules():
            assert isinstance(module, fx.GraphModule)
            for node in module.graph.nodes:
                node.meta.clear()
        for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fakes, strict=True):
            node.meta["val"] = fake  # where AOTInductor looks for the sizes that vary
        graph._in_spec = pytree.tree_structure((tuple(inputs), {}))
        graph._out_spec = pytree.tree_structure(dict.fromkeys(output_names, 0))
        with (
            torch._guards.tracing(torch._guards.TracingContext(mode)),
            mock.patch.dict(select_decomp_table(), decompositions),
            _sorting_without_guards(),
            _ordering_by_guessed_sizes(),
            _without_trial_runs(),
            scalar_gathers(),
            stored_tables(),
            merged_repeats(inputs[0].device),
            same_sizes(),
            warnings.catch_warnings(),
            scratch_folder() as scratch,
            working_in(scratch),
        ):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch 2.13's, of its own code
            packaged = {"aot_inductor.package": True, "aot_inductor.output_path": f"{scratch}/package"}
            paths: Any = torch._inductor.aot_compile(graph, tuple(inputs), options=packaged)
            files = {Path(path).name: Path(path).read_bytes() for path in paths if path}
    refuse_guards(graph, inputs, varying)
    return files


@contextmanager
def _sorting_without_guards() -> Iterator[None]:
    """Leave every sort to torch. Inductor would first guard on a length below 2¹⁵, to try its own."""
    with mock.patch.dict(lowering.lowerings, {aten.sort.stable: lowering.sort_fallback}):
        yield


def _ordering_by_guessed_sizes() -> AbstractContextManager[Any]:
    """Let Inductor order a tensor's axes in memory by its guesses for the sizes that are read from the data.

    It would fail for want of their values, as in an attention with one head. The order changes no result.
    """
    original = ir.FlexibleLayout.same_ordered

    def same_ordered(sizes: Any, strides: Any) -> Any:
        return original(sizes, V.graph.sizevars.optimization_hints(strides))

    return mock.patch.object(ir.FlexibleLayout, "same_ordered", staticmethod(same_ordered))


@contextmanager
def _without_trial_runs() -> Iterator[None]:
    """Keep the first configuration of each of a GPU's kernels, in place of timing them on made-up tensors.

    Every size that is read from the data gets the same guess there. With several such axes, the tensors of
    even a tiny model take gigabytes, and their indices mean nothing.
    """

    def store(kernel: Any, *_: Any, stream: int) -> None:
        if not kernel.launchers:
            kernel.precompile()
        kernel.save_gpu_kernel(stream, kernel.launchers[0])

    def without_memory(
        size: Sequence[int], stride: Sequence[int], _: str, dtype: torch.dtype, *__: Any
    ) -> Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device="meta")

    with (
        mock.patch.object(CachingAutotuner, "run", store),
        mock.patch.object(AlgorithmSelectorCache, "generate_example_value", without_memory),
    ):
        yield


class LoadedProgram:
    """A program of `compile_ahead`, from a `.pt2` archive. It trusts its inputs' types and sizes."""

    def __init__(self, path: Path, name: str, device: torch.device) -> None:
        device_index = -1 if device.index is None else device.index
        # The loader unpacks the program into TMPDIR, which may be mounted noexec.
        with environment_variable("TMPDIR", str(folder_for_code())):
            # `aoti_load_package` would first run the C++ compiler, to ask it about the CPU.
            self._loader = torch._C._aoti.AOTIModelPackageLoader(str(path), name, False, 1, device_index)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._loader.run([tensor.contiguous() for tensor in inputs])
