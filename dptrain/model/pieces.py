"""Functions of the distance as a table of polynomial pieces, for a net that one series would fit badly.

DPA4C's radial net has about twenty oscillations up to its cutoff. One series takes over a hundred terms for
them, and an edge would pay for all. Here an edge reads only the few terms of its own piece.

The range from 0 to the cutoff is divided into as many equal pieces as the `Grid` has points. A *table* is
(pieces, `TERMS`, channels), and holds the coefficients of Chebyshev's polynomials on each piece.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dptrain.graph.graph import Grid
from dptrain.model.layers import take

TERMS = 8


def tabulate(function: Callable[[Tensor], Tensor], rcut: float, grid: Grid) -> Tensor:
    """Return the table of a function that maps distances, (...), to (..., channels). All is in float64."""
    term = torch.arange(TERMS, dtype=torch.float64, device=grid.nodes.device)
    angle = (term + 0.5) * (math.pi / TERMS)
    piece = torch.arange(grid.nodes.shape[0], dtype=torch.float64, device=term.device)
    values = function((piece[:, None] + (angle.cos() + 1) / 2) * (rcut / _count(grid)))
    fit = torch.cos(term[:, None] * angle) * ((term[:, None] > 0) + 1) / TERMS
    return torch.bmm(fit.expand(values.shape[0], -1, -1), values)


def look_up(table: Tensor, r: Tensor, rcut: float, grid: Grid) -> Tensor:
    """Evaluate a table at the distances (...), to (..., channels). Beyond `rcut` it is constant."""
    count = _count(grid).to(r.dtype)
    place = r.clamp(max=rcut) * (count / rcut)
    # The bounds also keep a distance that is not a number from reading outside the table.
    piece = place.long().clamp(min=0).minimum(count.long() - 1)
    return _Polynomial.apply(take(table, piece), 2 * (place - piece) - 1)


def tail(table: Tensor) -> Tensor:
    """Return the size of the last terms, relative to that of all."""
    return table[:, -1].norm() / table.norm()


def _count(grid: Grid) -> Tensor:
    return torch.ones_like(grid.nodes).sum()


def _chebyshev(t: Tensor, second: Tensor, count: int) -> list[Tensor]:
    """Return polynomials of the first kind if `second` is t, and of the second kind if it is 2t."""
    polynomials = [torch.ones_like(t), second]
    while len(polynomials) < count:
        polynomials.append(2 * t * polynomials[-1] - polynomials[-2])
    return polynomials


def _weighted_sum(terms: Sequence[Tensor], factors: Sequence[Tensor]) -> Tensor:
    products = [term * factor[..., None] for term, factor in zip(terms, factors, strict=True)]
    return sum(products[1:], products[0])


class _Polynomial(torch.autograd.Function):
    """Sums coefficients, (..., terms, channels), times the polynomials of t, (...).

    Autograd's slope would take a sum over the channels for each term, and this takes one.
    """

    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, t: Tensor) -> Tensor:
        ctx.save_for_backward(coefficients, t)
        return _weighted_sum(coefficients.unbind(-2), _chebyshev(t, t, TERMS))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        coefficients, t = ctx.saved_tensors
        slopes = [order * each for order, each in enumerate(_chebyshev(t, 2 * t, TERMS - 1), 1)]
        of_t = (grad * _weighted_sum(coefficients.unbind(-2)[1:], slopes)).sum(-1)
        if not ctx.needs_input_grad[0]:
            return None, of_t
        return grad[..., None, :] * torch.stack(_chebyshev(t, t, TERMS), -1)[..., None], of_t
