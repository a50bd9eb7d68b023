"""Keeping sums over indices out of Inductor's CPU code.

With several threads Inductor adds atomically. The order of the additions then changes from run to run,
and in torch 2.11 to 2.13 the vectorised form can fail an assertion (`index.is_vec`) or write out of
bounds. ATen's `index_add` is deterministic, and the rest of the graph stays vectorised.
"""

import torch
from torch import Tensor, fx


@torch.library.custom_op("dptrain::index_add", mutates_args=())
def _index_add(base: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return base.clone().index_add_(0, index, values)


@_index_add.register_fake
def _(base: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return base.clone()


def send_scatters_to_aten(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.index_put.default):
        base, indices, values, *accumulate = node.args
        if accumulate == [True] and len(indices) == 1:
            node.target, node.args = torch.ops.dptrain.index_add.default, (base, indices[0], values)
