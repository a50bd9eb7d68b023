"""Sums with the polynomials φ_k of a `Grid`, at one point `u` for each edge.

The two operations are each other's derivatives with respect to their first argument. `u` is a constant.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dptrain.graph.grid import BLOCK


def _factors(u: Tensor, orders: Tensor) -> tuple[Tensor, Tensor]:
    """T_j, (rows, 8, width), and T_8i, (rows, 1, points / 8, width)."""
    low = [torch.ones_like(u), u]
    while len(low) < BLOCK:
        low.append(2 * u * low[-1] - low[-2])
    return torch.stack(low, 1), torch.cos(torch.acos(u.clamp(-1, 1))[:, None, None] * orders[:, None])


def _project(edges: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """Sum `edges` (rows, components, width) times each φ_k to (rows, components, points)."""
    low, high = _factors(u, orders)
    return ((edges[:, :, None] * high).flatten(1, 2) @ low.mT).view(*edges.shape[:2], -1)


def _evaluate(series: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """Sum `series` (rows, components, points) times the φ_k to (rows, components, width)."""
    low, high = _factors(u, orders)
    inner = series.reshape(u.shape[0], -1, BLOCK) @ low
    return (inner.unflatten(1, (series.shape[1], -1)) * high).sum(2)


project = torch.library.custom_op("dptrain::project", _project, mutates_args=())
evaluate = torch.library.custom_op("dptrain::evaluate", _evaluate, mutates_args=())

DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.dptrain.project.default: _project,
    torch.ops.dptrain.evaluate.default: _evaluate,
}


@project.register_fake
def _(edges: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    return edges.new_empty(*edges.shape[:2], BLOCK * orders.shape[0])


@evaluate.register_fake
def _(series: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    return series.new_empty(*series.shape[:2], u.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


project.register_autograd(
    lambda ctx, grad: (evaluate(grad, *ctx.saved_tensors), None, None), setup_context=_save
)
evaluate.register_autograd(
    lambda ctx, grad: (project(grad, *ctx.saved_tensors), None, None), setup_context=_save
)
