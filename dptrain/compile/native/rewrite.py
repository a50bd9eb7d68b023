"""Sending a graph's matrix products, scatters and series to the C++ kernels.

Scatters leave Inductor's code for a second reason. With several threads it adds atomically, so the order of
the additions changes from run to run, and in torch 2.11 to 2.13 the vectorised form can fail an assertion
(`index.is_vec`) or write out of bounds.
"""

import torch
from torch import fx

from dptrain.compile.native import operators  # noqa: F401, for its declarations
from dptrain.model import (
    grouped,  # noqa: F401, likewise
    table,  # noqa: F401, likewise
)

aten, model, native = torch.ops.aten, torch.ops.dptrain, torch.ops.dptrain_native

_SAME_ARGUMENTS = {
    model.grouped_matmul.default: native.grouped_matmul.default,
    model.project.default: native.project.default,
    model.evaluate.default: native.evaluate.default,
}
# These have room for a second pair of factors.
_PRODUCTS = {
    aten.mm.default: native.matmul.default,
    aten.bmm.default: native.matmul.default,
    model.grouped_outer.default: native.grouped_outer.default,
}


def use_native_kernels(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _SAME_ARGUMENTS:
            node.target = _SAME_ARGUMENTS[node.target]
        elif node.target in _PRODUCTS:
            node.target, node.args = _PRODUCTS[node.target], (*node.args, None, None)
        elif node.target is aten.index_put.default:
            base, indices, values, *accumulate = node.args
            if accumulate == [True] and len(indices) == 1:
                node.target, node.args = native.index_add.default, (base, indices[0], values)
        elif node.target is aten.add.Tensor and not node.kwargs:
            _join_products(node)
    graph.eliminate_dead_code()


def _join_products(total: fx.Node) -> None:
    """Make a b + c d one operation. In a force loss, the gradient of every weight has that form."""
    first, second = total.args
    if not (isinstance(first, fx.Node) and isinstance(second, fx.Node)) or first is second:
        return
    if first.target not in _PRODUCTS.values() or first.target is not second.target:
        return
    if first.args[2:-2] != second.args[2:-2] or _shape(first) != _shape(second):
        return
    if all(len(each.users) == 1 and each.args[-1] is None for each in (first, second)):
        total.target, total.args = first.target, (*first.args[:-2], *second.args[:2])


def _shape(node: fx.Node) -> str:
    """As text, since comparing symbolic sizes would add a guard."""
    return f"{node.meta['val'].dtype} {node.meta['val'].shape}"
