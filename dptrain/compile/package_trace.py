"""Tracing the prediction function as a package's program, in which the weights are constants.

An MD engine passes no weights. But a program is traced and compiled with *markers* in their place, and the
weights are written over the markers afterwards. So the cache can keep one program for every model of a shape.
A marker that Inductor had folded into the code would fail the check against eager mode.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx

from dptrain.compile import ranks
from dptrain.compile.example import example_structure
from dptrain.compile.internals.ahead import bind_constants, refuse_guards, same_sizes, size_from, traced_cond
from dptrain.compile.internals.symbolic import Varying
from dptrain.compile.trace import model_state, trace_function
from dptrain.graph.ghosts import EngineInputs, engine_inputs
from dptrain.graph.graph import BLOCK, SIZES, Grid, TableSize, make_grid
from dptrain.model.potential import Potential
from dptrain.model.prediction import PredictionFunction


class Trace(NamedTuple):
    """A traced function, with example inputs and the axes of each that vary."""

    graph: fx.GraphModule
    inputs: list[Tensor]
    varying: Varying


def constants_of(model: Potential, table: TableSize | None) -> dict[str, Tensor]:
    """Return every tensor that a program reads beside its inputs, by name.

    The grid's tensors are padded to the largest size, so that tables of all sizes share a program.
    """
    constants = {f"model.{name}": tensor.detach() for name, tensor in model_state(model).items()}
    grid = None if table is None else make_grid(*table, model.device)
    for name, tensor in model.descriptor.frozen_buffers(grid).items():
        constants[f"model.descriptor.{name}"] = tensor
    if table is None or grid is None:
        return constants
    largest = make_grid(SIZES[-1], table.reach, model.device)
    for name, tensor, room in zip(Grid._fields, grid, largest, strict=True):
        padded = torch.zeros_like(room)
        padded[tuple(map(slice, tensor.shape))] = tensor
        constants[f"grid.{name}"] = padded
    constants["grid.blocks"] = model.bias.new_tensor([table.points // BLOCK])
    return constants


def _grid_from(constants: Mapping[str, Tensor]) -> Grid:
    """Cut the grid in `constants_of` to the size that they state."""
    n_blocks = size_from(constants["grid.blocks"].long(), least=SIZES[0] // BLOCK)
    device = constants["grid.blocks"].device
    points = torch.arange(BLOCK * n_blocks, device=device)
    return Grid(
        nodes=constants["grid.nodes"][points],
        fit=constants["grid.fit"][points[:, None], points],
        slope=constants["grid.slope"][points[:, None], points],
        orders=constants["grid.orders"][torch.arange(n_blocks, device=device)],
        reach=constants["grid.reach"],
    )


def markers_for(constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors of the same form, each filled with a number of its own.

    Those that do not hold floating-point numbers stay as they are; see `unmarked_values`.
    """
    markers = dict(constants)
    for index, (name, tensor) in enumerate(constants.items()):
        if tensor.is_floating_point():
            markers[name] = torch.full(tensor.shape, index + 1 / 7, dtype=tensor.dtype).to(tensor.device)
    return markers


def unmarked_values(constants: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Return the constants that get no marker. Only models that agree in them can share a program."""
    return {
        name: tensor.flatten().tolist()
        for name, tensor in constants.items()
        if not tensor.is_floating_point()
    }


def with_constants(blob: bytes, constants: Mapping[str, Tensor]) -> bytes:
    """Return the file of a program's constants, with `constants` in place of their markers.

    The compiler has dropped those that the program does not read.
    """
    filled = bytearray(blob)
    for tensor, marker in zip(constants.values(), markers_for(constants).values(), strict=True):
        if tensor.is_floating_point() and (start := blob.find(_bytes_of(marker))) >= 0:
            filled[start : start + tensor.nbytes] = _bytes_of(tensor)
    return bytes(filled)


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def trace_prediction(model: Potential, constants: Mapping[str, Tensor], *, exchanges: bool) -> Trace:
    """Trace the function from the tensors of `EngineInputs` to those of `EngineOutputs`, with markers.

    Args:
        constants: A result of `constants_of`. The trace has a table if they do.
        exchanges: Whether the tensors of a `Communication` follow, through which ghosts get their features.
    """
    example = _example_inputs(model)
    n_inputs = len(example.tensors())

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(constants, tensors, strict=False))
        given = tensors[len(constants) :]
        grid = _grid_from(named) if "grid.blocks" in named else None
        exchange = ranks.Communication(*given[n_inputs:]).exchange if exchanges else None
        function = PredictionFunction(model, grid, cond=traced_cond).eval()
        weights = {name: tensor for name, tensor in named.items() if name.startswith("model.")}
        arguments = (example.with_tensors(given[:n_inputs]), exchange)
        return tuple(torch.func.functional_call(function, weights, arguments))

    inputs, varying = _arguments(example, for_ranks=exchanges)
    all_inputs = [*constants.values(), *inputs]
    all_varying = [*(() for _ in constants), *varying]
    with same_sizes():
        graph = trace_function(run, all_inputs, all_varying)
    refuse_guards(graph, all_inputs, all_varying)
    bind_constants(graph, markers_for(constants))
    return Trace(graph, inputs, varying)


def trace_refusal(model: Potential, message: str, n_outputs: int) -> Trace:
    """Trace a program for several ranks that only stops with `message`, which is put into C++ as it is."""

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        n_ghosts = tensors[-1]
        torch._assert_async(n_ghosts < 0, message)
        return tuple(n_ghosts + index for index in range(1, n_outputs + 1))

    inputs, varying = _arguments(_example_inputs(model), for_ranks=True)
    return Trace(trace_function(run, inputs, varying), inputs, varying)


def _arguments(example: EngineInputs, *, for_ranks: bool) -> tuple[list[Tensor], list[tuple[int, ...]]]:
    """Return the inputs of a program, and the axes of each that vary."""
    if not for_ranks:
        return example.tensors(), example.varying_axes()
    return (
        [*example.tensors(), *ranks.example_communication()],
        [*example.varying_axes(), *ranks.VARYING_AXES],
    )


def _example_inputs(model: Potential) -> EngineInputs:
    """Return the inputs on which every model is traced. Axes that need not be equal differ in them."""
    structures = [example_structure(model, cells, seed=0) for cells in (4, 2, 1)]
    inputs = engine_inputs(structures, model.graph_spec, model.device)
    per_atom = ("coord", "atype", "nlist", "mapping", "aparam")
    present = {name: tensor for name in per_atom if (tensor := getattr(inputs, name)) is not None}
    # A single frame would be taken for a constant.
    return inputs._replace(**{name: torch.cat([tensor, tensor]) for name, tensor in present.items()})
