"""The geometry of a neighbour list: its switch, its normalised environment matrix, and sums over its rows.

The *switch* takes an edge's weight smoothly from 1 to 0 at the cutoff. An edge of length r and vector d has
the entries switch · [1/r, d/r²] in the *environment matrix*.

A model reads its neighbours only through `neighbor_types` and `with_ghosts`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dptrain.graph.graph import Rows
from dptrain.model.declarations import DeclaringModule, TypeAxis
from dptrain.model.layers import take


def length(vector: Tensor) -> Tensor:
    """Return the lengths, (rows, width), of (rows, 3, width) vectors."""
    return (vector * vector).sum(1).sqrt()


def polynomial_switch(r: Tensor, start: float, end: float) -> Tensor:
    """Return a switch that falls from 1 at `start` to 0 at `end`, with two continuous derivatives."""
    u = ((r - start) / (end - start)).clamp(0, 1)
    # 1 − 10u³ + 15u⁴ − 6u⁵, factored so that rounding cannot make it negative near the end.
    return (1 - u) ** 3 * (1 + u * (3 + 6 * u))


def exponential_switch(r: Tensor, start: float) -> Tensor:
    """Return a switch that falls steeply from 1 to 0 around `start`, as a double exponential."""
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


class Ghosts(NamedTuple):
    """What a model can know of its neighbours when they are not all atoms of its graph.

    `Rows.neighbor` then indexes *all* atoms of an MD engine's rank: its own ones, and the ghosts that stand
    for periodic images and for the atoms of other ranks.

    Attributes:
        atype: (all,) the type of each.
        charge_spin: (all, 2) where the model reads it.
        extend: Maps the features of the graph's atoms to those of all atoms, and can be differentiated.
    """

    atype: Tensor
    charge_spin: Tensor | None
    extend: Callable[[Tensor], Tensor]


def neighbor_types(rows: Rows, atype: Tensor, ghosts: Ghosts | None) -> Tensor:
    """Return the type of each edge's neighbour, (rows, width), given the types of the graph's atoms."""
    return take(atype if ghosts is None else ghosts.atype, rows.neighbor)


def with_ghosts(features: Tensor, ghosts: Ghosts | None) -> Tensor:
    """Extend the (atoms, channels) features of a graph's atoms to all atoms that `Rows.neighbor` can name.

    On several ranks, each call is an exchange in which all ranks take part. So no call may depend on the
    data, and a layer makes only one.
    """
    return features if ghosts is None else ghosts.extend(features)


class Geometry(NamedTuple):
    """The geometry of each edge. Each tensor but `h` is (rows, width), and each but `r` is 0 in dead slots.

    Attributes:
        r: Distance in Å.
        switch: The value of the switch.
        s: The radial part of the environment matrix.
        h: (rows, 3, width) its angular part.
    """

    r: Tensor
    switch: Tensor
    s: Tensor
    h: Tensor

    def matrix(self) -> Tensor:
        """Return the environment matrix, (rows, 4, width)."""
        return torch.cat([self.s[:, None], self.h], 1)


class Environment(DeclaringModule):
    """Turns the edge vectors of one list into its environment matrix, normalised by the centre's type.

    Attributes:
        list_name: Which of the graph's lists it reads.
        protection: Added to each distance before dividing by it, in Å.
        mean: (types,) of the radial part.
        std: (types, 2) of the radial and angular parts, or (types, 1) for a model that reads only `s`.
        zero_mean, fixed_std: What a fresh model takes in place of the data's statistics.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        list_name: str,
        n_types: int,
        rcut: float,
        rcut_smth: float,
        protection: float,
        *,
        zero_mean: bool,
        exponential: bool = False,
        fixed_std: float = 0.0,
        angular: bool = True,
    ) -> None:
        super().__init__()
        self.list_name = list_name
        self.rcut = rcut
        self.rcut_smth = rcut_smth
        self.protection = protection
        self.exponential = exponential
        self.zero_mean = zero_mean
        self.fixed_std = fixed_std
        self.register_buffer("mean", torch.zeros(n_types, dtype=torch.float64))
        self.register_buffer("std", torch.ones(n_types, 2 if angular else 1, dtype=torch.float64))
        self.type_axes = {"mean": TypeAxis(n_types), "std": TypeAxis(n_types)}

    def raw(self, rows: Rows, *, exponential: bool = False) -> Geometry:
        """Return the geometry before normalisation, with the polynomial switch unless told otherwise."""
        r = length(rows.vector)
        if exponential:
            switch = exponential_switch(r, self.rcut_smth) * rows.live
        else:
            switch = polynomial_switch(r, self.rcut_smth, self.rcut) * rows.live
        inverse = 1 / (r + self.protection)
        s = switch * inverse
        h = (switch * inverse * inverse)[:, None] * rows.vector
        return Geometry(r, switch, s, h)

    def forward(self, rows: Rows, atype: Tensor) -> Geometry:
        raw = self.raw(rows, exponential=self.exponential)
        center_type = at_centers(rows, atype)
        mean = take(self.mean, center_type)[:, None]
        scale = take(1 / self.std, center_type)
        s = (raw.s - mean) * scale[:, :1] * rows.live
        return raw._replace(s=s, h=raw.h * scale[:, -1:, None])

    def empty_slot(self) -> Tensor:
        """Return the `s` of a slot without a neighbour, (types,). Its `h` is zero."""
        return -self.mean / self.std[:, 0]
