"""The switch and the normalised environment matrix of a neighbour list."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.graph.graph import Rows
from dptrain.model.layers import take


def length(vector: Tensor) -> Tensor:
    return (vector * vector).sum(1).sqrt()


def polynomial_switch(r: Tensor, start: float, end: float) -> Tensor:
    """Fall from 1 to 0 with two continuous derivatives."""
    u = ((r - start) / (end - start)).clamp(0, 1)
    # 1 − 10u³ + 15u⁴ − 6u⁵, factored so that rounding cannot make it negative near the end.
    return (1 - u) ** 3 * (1 + u * (3 + 6 * u))


def exponential_switch(r: Tensor, start: float) -> Tensor:
    # The result is already 0 at the clamp, which keeps infinities out of the derivatives.
    return torch.exp(-torch.exp((20 * (r - start) / start).clamp(max=8)))


def at_centers(rows: Rows, values: Tensor) -> Tensor:
    """Pick from (atoms, ...) the entry of each row's centre."""
    return values if rows.center is None else take(values, rows.center)


def sum_rows(values: Tensor, rows: Rows, n_atoms: int) -> Tensor:
    """Add up (rows, ...) over the rows of each atom."""
    if rows.center is None:
        return values
    return values.new_zeros(n_atoms, *values.shape[1:]).index_add(0, rows.center, values)


class Geometry(NamedTuple):
    """Per edge, each (rows, width) except `h`. All but `r` are zero in dead slots.

    Attributes:
        r: Distance in Å.
        w: The switch.
        s: The radial part of the environment matrix.
        h: (rows, 3, width) its angular part.
    """

    r: Tensor
    w: Tensor
    s: Tensor
    h: Tensor

    def matrix(self) -> Tensor:
        return torch.cat([self.s[:, None], self.h], 1)


class Environment(nn.Module):
    """Turns the edge vectors of one list into rows `w [1/r, d/r²]`, normalised by the centre's type.

    Attributes:
        list_index: Which of the graph's lists it reads.
        mean: (types,) of the radial part.
        std: (types, 2) of the radial and angular parts, or (types, 1) for a model that reads only `s`.
        zero_mean, fixed_std: What a fresh model takes in place of the data's statistics.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        n_types: int,
        rcut: float,
        rcut_smth: float,
        protection: float,
        *,
        zero_mean: bool,
        list_index: int = 0,
        exponential: bool = False,
        fixed_std: float = 0.0,
        angular: bool = True,
    ) -> None:
        super().__init__()
        self.rcut, self.rcut_smth, self.protection, self.exponential = (
            rcut,
            rcut_smth,
            protection,
            exponential,
        )
        self.list_index, self.zero_mean, self.fixed_std = list_index, zero_mean, fixed_std
        self.register_buffer("mean", torch.zeros(n_types, dtype=torch.float64))
        self.register_buffer("std", torch.ones(n_types, 1 + angular, dtype=torch.float64))

    def raw(self, rows: Rows, *, exponential: bool = False) -> Geometry:
        """The rows before normalisation."""
        r = length(rows.vector)
        if exponential:
            w = exponential_switch(r, self.rcut_smth) * rows.live
        else:
            w = polynomial_switch(r, self.rcut_smth, self.rcut) * rows.live
        inverse = 1 / (r + self.protection)
        return Geometry(r, w, w * inverse, (w * inverse * inverse)[:, None] * rows.vector)

    def forward(self, rows: Rows, atype: Tensor) -> Geometry:
        raw = self.raw(rows, exponential=self.exponential)
        center = at_centers(rows, atype)
        mean, scale = take(self.mean, center)[:, None], take(1 / self.std, center)
        s = (raw.s - mean) * scale[:, :1] * rows.live
        return Geometry(raw.r, raw.w, s, raw.h * scale[:, -1:, None])

    def empty_slot(self) -> Tensor:
        """(types,) the `s` of a slot without a neighbour. Its `h` is zero."""
        return -self.mean / self.std[:, 0]


SHIFT = 20.0
_FAR_BELOW = -1e9


def attend(logits: Tensor, live: Tensor, switch: Tensor | None, capacity: int) -> Tensor:
    """Turn logits into weights over the last axis; dead slots get none.

    Args:
        live: Broadcasts against `logits`.
        switch: Fades each term in the smooth form, and is zero in dead slots; None for a plain softmax.
        capacity: In the smooth form, each slot up to this that no live edge uses adds 1 to the denominator,
            as a neighbour at the cutoff would.
    """
    n_live = live.sum(-1, keepdim=True).to(logits.dtype)
    if switch is None:
        logits = torch.where(live, logits, _FAR_BELOW)
        z = torch.exp(logits - _largest(logits)) * live
        return z / (z.sum(-1, keepdim=True) + (n_live == 0))

    exponent = torch.where(live, (logits + SHIFT) * switch, _FAR_BELOW)
    # An unused slot has the exponent 0. Without one, a shift by 0 could let every term underflow.
    top = _largest(exponent)
    top = torch.where(n_live == capacity, top, top.clamp(min=0))
    z = torch.exp(exponent - top)
    total = z.sum(-1, keepdim=True) + (capacity - n_live) * torch.exp(-top.clamp(min=0))
    # With more neighbours than `capacity` the sum can reach zero. NaN makes the callers stop.
    return switch * z / (total * torch.where(total > 0, 1.0, torch.nan).to(total.dtype))


def _largest(x: Tensor) -> Tensor:
    """About the largest value, as a constant: any shift leaves a softmax unchanged.

    The trip through integers stops the gradient. `detach` would not, since tracing removes it.
    """
    return x.amax(-1, keepdim=True).long().to(x.dtype)
