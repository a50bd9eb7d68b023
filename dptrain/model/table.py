"""An embedding net as a polynomial, so that training need not run the net on every edge.

Given the types, the net is a smooth function N of one number. With its series N ≈ Σ_k φ_k c_k,

    Σ_e R_e ⊗ N(s_e)  ≈  Σ_k ( Σ_e φ_k(s_e) R_e ) ⊗ c_k

The coefficients come from the net's values at a few dozen points. They are computed afresh, with gradients,
in every pass: the weights stay those of the ordinary model.

The polynomials are products of Chebyshev's, φ_(8i+j) = T_8i T_j, of `u`, which is `s` mapped to [−1, 1]. So
a sum over them is a small matrix product. `orders` holds the numbers 8i.

`project` and `evaluate` are each other's derivatives with respect to their first argument, with `u` taken as
a constant. As operators of their own, they keep no polynomials for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dptrain.graph.graph import BLOCK, Grid
from dptrain.model.environment import Environment
from dptrain.model.operators import Kernel, declare_operator

# Ordinary bonds have `s` up to about this. Of 0.5 to 100, it gave trained water models the least error.
_KNEE = 8.0
# Of 0.25 to 16, this gave the series of a fresh se_e3 for water the smallest tail.
_KNEE_OF_ANGLES = 2.0


def _factors(u: Tensor, orders: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two factors of the φ_k: T_j, (rows, 8, width), and T_8i, (rows, 1, points / 8, width)."""
    low = [torch.ones_like(u), u]
    while len(low) < BLOCK:
        low.append(2 * u * low[-1] - low[-2])
    high = torch.cos(torch.acos(u.clamp(-1, 1))[:, None, None] * orders[:, None])
    return torch.stack(low, 1), high


def _project(edges: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """Sum `edges` (rows, components, width) times each φ_k to (rows, components, points)."""
    low, high = _factors(u, orders)
    return ((edges[:, :, None] * high).flatten(1, 2) @ low.mT).view(*edges.shape[:2], -1)


def _evaluate(series: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """Sum `series` (rows, components, points) times the φ_k to (rows, components, width)."""
    low, high = _factors(u, orders)
    inner = series.reshape(u.shape[0], -1, BLOCK) @ low
    return (inner.unflatten(1, (series.shape[1], -1)) * high).sum(2)


def _empty_projection(edges: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    return edges.new_empty(*edges.shape[:2], BLOCK * orders.shape[0])


def _empty_evaluation(series: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    return series.new_empty(*series.shape[:2], u.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _, u, orders = inputs
    ctx.save_for_backward(u, orders)


project: Kernel = declare_operator(
    "project",
    _project,
    fake=_empty_projection,
    save=_save,
    backward=lambda ctx, grad: (evaluate(grad, *ctx.saved_tensors), None, None),
)
evaluate: Kernel = declare_operator(
    "evaluate",
    _evaluate,
    fake=_empty_evaluation,
    save=_save,
    backward=lambda ctx, grad: (project(grad, *ctx.saved_tensors), None, None),
)

# What the compiler puts in place of the operators, once it has taken their derivatives.
DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {project: _project, evaluate: _evaluate}


class Table:
    """The range of the series: asinh(s / knee), over all `s` that a net can get down to the grid's reach.

    On this scale a close contact, whose `s` is very large, takes only a few more points.

    Args:
        of_angles: Whether `s` is the scalar product of two edges' angular parts, not an edge's radial one.
    """

    def __init__(self, environment: Environment, grid: Grid, *, of_angles: bool = False) -> None:
        self._grid = grid
        self._dtype = environment.mean.dtype
        self._knee = _KNEE_OF_ANGLES if of_angles else _KNEE
        mean = environment.mean.double()
        std = environment.std.double()
        nearest = 1 / (grid.reach + environment.protection)
        if of_angles:
            greatest_s = (nearest / std[:, 1]).amax().square()
            least_s = -greatest_s
        else:
            least_s = (-mean / std[:, 0]).amin().clamp(max=0)  # dead slots have s = 0
            greatest_s = ((nearest - mean) / std[:, 0]).amax().clamp(min=0.1)
        low = torch.asinh(least_s / self._knee)
        high = torch.asinh(greatest_s / self._knee)
        self._middle = (high + low) / 2
        self._half_width = (high - low) / 2

    def points(self) -> Tensor:
        """Return the values of `s`, (points,), at which the net is needed.

        They are float64 in any model, since the series' slope would magnify the rounding of its values.
        """
        return self._knee * torch.sinh(self._middle + self._half_width * self._grid.nodes)

    def coefficients(self, values: Tensor) -> Tensor:
        """Turn the net's values, (..., points, channels), into its series, of the same shape."""
        return (self._grid.fit @ values).to(self._dtype)

    def project(self, basis: Tensor, s: Tensor) -> Tensor:
        """Sum `basis` (rows, components, width) times each φ_k(s) to (rows, components, points)."""
        u = (torch.asinh(s / self._knee) - self._middle.to(s.dtype)) / self._half_width.to(s.dtype)
        return _Project.apply(basis, u, self._grid.orders.to(s.dtype), self._grid.slope.to(s.dtype))


class _Project(torch.autograd.Function):
    """The operator `project`, with a gradient for `u` too, which comes from differentiating the series.

    The backward pass takes `u` as a constant. Differentiated again, it is right with respect to the weights,
    which is what a force loss needs, and wrong with respect to the positions.
    """

    @staticmethod
    def forward(ctx: Any, basis: Tensor, u: Tensor, orders: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(basis, u, orders, slope)
        return project(basis, u, orders)

    @staticmethod
    def backward(ctx: Any, series: Tensor) -> tuple[Tensor, Tensor, None, None]:
        basis, u, orders, slope = ctx.saved_tensors
        values, slopes = evaluate(torch.cat([series, series @ slope.T], 1), u, orders).chunk(2, 1)
        return values, (slopes * basis).sum(1), None, None
