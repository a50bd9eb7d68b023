"""An embedding net as a polynomial, so that training need not run the net on every edge.

Given the types, the net is a smooth function N of one number. With its Chebyshev series N ≈ Σ_k T_k c_k,

    Σ_e R_e ⊗ N(s_e)  ≈  Σ_k ( Σ_e T_k(s_e) R_e ) ⊗ c_k

The coefficients come from the net's values at a few dozen points. They are computed afresh, with gradients,
in every pass: the weights stay those of the ordinary model.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dptrain.graph.graph import Graph
from dptrain.model.environment import Environment


class Table:
    """Chebyshev series in asinh(s), over all `s` that an environment gives down to the graph's reach.

    Most edges have a small `s`, and that is also where a net bends most sharply. On this scale a close
    contact, whose `s` is large, takes only a few more points.
    """

    def __init__(self, environment: Environment, graph: Graph) -> None:
        assert graph.table_orders is not None and graph.table_reach is not None
        self._orders, self._dtype = graph.table_orders, environment.mean.dtype
        mean, std = environment.mean.double(), environment.std[:, 0].double()
        low = torch.asinh((-mean / std).amin().clamp(max=0))  # dead slots have s = 0
        high = torch.asinh(
            ((1 / (graph.table_reach + environment.protection) - mean) / std).amax().clamp(min=0.1)
        )
        self._middle, self._half = (high + low) / 2, (high - low) / 2
        self._count = self._orders[-1] + 1
        self._angles = (self._orders + 0.5) * math.pi / self._count

    def points(self) -> Tensor:
        """(points,) the values of `s` at which the net is needed."""
        return torch.sinh(self._middle + self._half * torch.cos(self._angles)).to(self._dtype)

    def coefficients(self, values: Tensor) -> Tensor:
        """From the net's values, (..., points, channels), to its series, of the same shape."""
        scale = torch.where(self._orders == 0, 1, 2) / self._count
        transform = torch.cos(self._orders[:, None] * self._angles) * scale[:, None]
        return (transform @ values.double()).to(self._dtype)

    def project(self, basis: Tensor, s: Tensor) -> Tensor:
        """Sum `basis` (rows, components, width) times each T_k(s) along the rows: (rows, components, points)."""
        u = (torch.asinh(s) - self._middle.to(s.dtype)) / self._half.to(s.dtype)
        return _Project.apply(basis, u, self._orders.to(s.dtype))


class _Project(torch.autograd.Function):
    """The polynomials are evaluated once for each edge; their slopes come from differentiating the series.

    The backward pass takes the polynomials as constants. Differentiated again, it is right with respect to
    the weights, which is what a force loss needs, and wrong with respect to the positions.
    """

    @staticmethod
    def forward(ctx: Any, basis: Tensor, u: Tensor, orders: Tensor) -> Tensor:
        polynomials = torch.cos(torch.acos(u.clamp(-1, 1))[..., None] * orders)
        ctx.save_for_backward(basis, polynomials, orders)
        return basis @ polynomials

    @staticmethod
    def backward(ctx: Any, series: Tensor) -> tuple[Tensor, Tensor, None]:
        basis, polynomials, orders = ctx.saved_tensors
        # T_k' = 2k (T_{k−1} + T_{k−3} + …), with T_0 counted half.
        gap = orders[:, None] - orders
        derivative = ((gap > 0) & (gap % 2 == 1)) * orders[:, None] * torch.where(orders == 0, 1, 2)
        values, slopes = (torch.cat([series, series @ derivative], 1) @ polynomials.mT).chunk(2, 1)
        return values, (slopes * basis).sum(1), None
