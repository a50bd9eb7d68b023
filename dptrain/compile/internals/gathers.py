"""Two changes to how Inductor compiles the gathers of a package, whose cost its estimates miss."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import lowering
from torch._inductor.codegen.cpp import TilingSelect
from torch._inductor.codegen.cpp_utils import _get_loop_body
from torch._inductor.loop_body import LoopBody
from torch._inductor.virtualized import V


def stored_tables() -> AbstractContextManager[Any]:
    """Store a costly tensor, such as a net's output for each type, before gathering from it.

    Inductor would compute an entry again for each row that reads it.
    """
    operator = torch.ops.aten.index.Tensor
    original = lowering.lowerings[operator]

    def index(table: Any, indices: Any) -> Any:
        table.mark_reuse(2)
        return original(table, indices)

    return mock.patch.dict(lowering.lowerings, {operator: index})


@contextmanager
def scalar_gathers() -> Iterator[None]:
    """Leave a loop scalar if it gathers along the axis that would be vectorised, and reads no float32.

    Inductor 2.11 to 2.14 writes a vector gather as a store of the indices, a scalar loop and a load. A loop
    of the packer then takes several times as long as its scalar form.

    Loops that read float32 are a model's, and have enough arithmetic to pay for their gathers.
    """
    original: Any = TilingSelect._select_tiling_indices

    def vectorised_axes(selector: TilingSelect, functions: Any, *rest: Any) -> list[int]:
        axes: list[int] = original(selector, functions, *rest)
        bodies = _get_loop_body(functions)
        gathers = any(_gathers_along(body, axis) for body in bodies for axis in axes)
        return [] if gathers and not any(map(_reads_float32, bodies)) else axes

    with mock.patch.object(TilingSelect, "_select_tiling_indices", vectorised_axes):
        yield


def _gathers_along(body: LoopBody, axis: int) -> bool:
    """Tell whether a loop computes an index from values that change along one of its axes."""
    variable = set([*body.iter_vars, *body.reduce_vars][axis : axis + 1])
    changing: set[fx.Node] = set()
    for node in body.get_nodes():
        reads_variable = (
            node.target == "get_index" and variable & body.indexing_exprs[node.args[0]].free_symbols
        )
        if reads_variable or changing.intersection(node.all_input_nodes):
            changing.add(node)
    return any(str(node.target).startswith("set_indirect") for node in changing)


def _reads_float32(body: LoopBody) -> bool:
    loads = (node for node in body.get_nodes() if node.target == "load")
    return any(V.graph.get_dtype(node.args[1]) == torch.float32 for node in loads)
