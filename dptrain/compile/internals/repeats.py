"""Removing the repeated operations from the bodies of Inductor's loops, which shortens the compilation.

Inductor writes a shared subexpression into a loop's body once for each use, so a recurrence of a few terms
can become thousands of operations. It merges them only as it prints C++, after it has gone through the body
many times to choose how to vectorise. Merged at once, they give the same code much sooner.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.loop_body import LoopBodyBlock

# The operations whose results depend only on their arguments, as long as nothing is stored.
_PURE = frozenset({
    "get_index", "load", "constant", "index_expr", "to_dtype", "where", "minimum", "maximum",
    "add", "sub", "mul", "truediv", "neg", "abs", "reciprocal", "sqrt", "rsqrt", "pow",
    "exp", "log", "sin", "cos", "tanh", "sigmoid", "eq", "ne", "lt", "le", "gt", "ge", "logical_and",
})  # fmt: skip


def merged_repeats(device: torch.device) -> AbstractContextManager[Any]:
    """Merge the repeats in each body of a CPU's loop, as soon as it has been recorded."""
    if device.type != "cpu":
        return nullcontext()
    original = LoopBodyBlock.__init__

    def record(block: LoopBodyBlock, *arguments: Any) -> None:
        original(block, *arguments)
        _merge(block.graph)

    return mock.patch.object(LoopBodyBlock, "__init__", record)


def _merge(graph: fx.Graph) -> None:
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if str(node.target).startswith("store"):
            first.clear()
        elif node.target in _PURE:
            # A node prints as its unique name. The text also tells 1 from 1.0, and 0.0 from −0.0.
            earlier = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
