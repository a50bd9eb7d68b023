"""Sending a graph's matrix products, scatters and series to the native operators.

Scatters must leave Inductor's code. With several threads it adds atomically, so the order of the additions
changes from run to run, and in torch 2.11 to 2.13 the vectorised form can fail an assertion (`index.is_vec`)
or write out of bounds. Inductor can call torch's `scatter_reduce` by itself, but with torch 2.13 DPA3's
forces were then off by 1%.
"""

import torch
from torch import fx

from dptrain.compile.native import operators  # noqa: F401, for its declarations
from dptrain.model import grouped, table  # noqa: F401, likewise

aten = torch.ops.aten
model_ops = torch.ops.dptrain
native_ops = torch.ops.dptrain_native

_SAME_ARGUMENTS = {
    model_ops.grouped_matmul.default: native_ops.grouped_matmul.default,
    model_ops.project.default: native_ops.project.default,
    model_ops.evaluate.default: native_ops.evaluate.default,
}
# The native operators of these have two more arguments, for a second pair of factors.
_PRODUCTS = {
    aten.mm.default: native_ops.matmul.default,
    aten.bmm.default: native_ops.matmul.default,
    model_ops.grouped_outer.default: native_ops.grouped_outer.default,
}


def use_native_kernels(graph: fx.Graph) -> None:
    """Rewrite a graph that is complete, with its derivatives, so that it calls the native operators."""
    for node in graph.nodes:
        if node.target in _SAME_ARGUMENTS:
            node.target = _SAME_ARGUMENTS[node.target]
        elif node.target in _PRODUCTS:
            node.target = _PRODUCTS[node.target]
            node.args = (*node.args, None, None)
        elif node.target is aten.index_put.default:
            base, indices, values, *accumulate = node.args
            if accumulate == [True] and len(indices) == 1:
                node.target = native_ops.index_add.default
                node.args = (base, indices[0], values)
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
    have_same_groups = first.args[2:-2] == second.args[2:-2]
    if not have_same_groups or _type_and_shape(first) != _type_and_shape(second):
        return
    if _can_be_joined(first) and _can_be_joined(second):
        total.target = first.target
        total.args = (*first.args[:-2], *second.args[:2])


def _can_be_joined(product: fx.Node) -> bool:
    """Return whether a product is used only once, and has no second pair of factors yet."""
    return len(product.users) == 1 and product.args[-1] is None


def _type_and_shape(node: fx.Node) -> str:
    """Describe the result of a node as text, since comparing symbolic sizes would add a guard."""
    return f"{node.meta['val'].dtype} {node.meta['val'].shape}"
