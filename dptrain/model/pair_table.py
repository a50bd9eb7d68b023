"""Pair energies from a table, and the switch by which such a table takes over from a net at short range."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dptrain.config.model import ModelConfig
from dptrain.data.pair_table import Splines, read_splines
from dptrain.graph.graph import Graph
from dptrain.model.declarations import TypeMatch
from dptrain.model.environment import Ghosts, at_centers, length, neighbor_types, polynomial_switch, sum_rows
from dptrain.model.layers import take

# The least exponent of a neighbour's weight in the soft minimum. One at `sw_rmax` has 0.
_LEAST_EXPONENT = -60.0


class PairTable(nn.Module):
    """Gives each atom half the tabulated energy of every pair that it is in. It is a `TypeConverter`.

    A fresh table is empty. It gets its size with its values: from `read`, `assign` or a stored state.

    Attributes:
        start, step: (1,) those of `Splines`. The compiler would take a scalar of float64 for a constant.
        coefficients: (types, types, pieces, 4) likewise.
    """

    start: Tensor
    step: Tensor
    coefficients: Tensor

    def __init__(self, file: str, n_types: int, rcut: float) -> None:
        super().__init__()
        self.file = file
        self.n_types = n_types
        self.rcut = rcut
        self.register_buffer("start", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("step", torch.ones(1, dtype=torch.float64))
        self.register_buffer("coefficients", torch.zeros(n_types, n_types, 1, 4, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_resize_to_stored)

    def read(self, type_map: Sequence[str]) -> None:
        """Take the values from the file that the input names."""
        self.assign(read_splines(Path(self.file), type_map, self.rcut))

    def assign(self, splines: Splines) -> None:
        self.start.fill_(splines.start)
        self.step.fill_(splines.step)
        self.coefficients = torch.from_numpy(splines.coefficients).to(self.start).contiguous()

    def forward(self, graph: Graph, ghosts: Ghosts | None) -> Tensor:
        """Return the energies of the main list's pairs, (atoms,) in eV and float64.

        An atom with a neighbour closer than the table's start has the energy NaN.
        """
        rows = graph.main_list
        n_pieces = self.coefficients.shape[2]
        r = length(rows.vector.double())
        place = (r - self.start) / self.step
        # The bounds also keep a distance that is not a number from reading outside the table.
        piece = place.long().clamp(0, n_pieces - 1)
        pair = at_centers(rows, graph.atype)[:, None] * self.n_types + neighbor_types(
            rows, graph.atype, ghosts
        )
        u = (place - piece).clamp(max=1)
        cubic, square, linear, constant = (
            take(self.coefficients.flatten(), 4 * (pair * n_pieces + piece) + power) for power in range(4)
        )
        energy = ((cubic * u + square) * u + linear) * u + constant
        counts = rows.live & (r < self.rcut) & (place < n_pieces)
        factor = counts * torch.where(place < 0, torch.nan, 0.5)
        return sum_rows((energy * factor).sum(1), rows, graph.atype.shape[0])

    def copy_types(self, source: Self, match: TypeMatch) -> None:
        """Keep the own values, since a table is not learned. `fill_pair_tables` has chosen them."""

    def view_types(self, whole: Self, types: Tensor) -> None:
        self.start = whole.start
        self.step = whole.step
        self.coefficients = whole.coefficients[types[:, None], types]


def _resize_to_stored(table: PairTable, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    n_pieces = state[f"{prefix}coefficients"].shape[2]
    if n_pieces != table.coefficients.shape[2]:
        table.coefficients = table.start.new_zeros(table.n_types, table.n_types, max(n_pieces, 1), 4)


class ShortRange(nn.Module):
    """Blends an atom's learned energy into that of a pair table as its nearest neighbour comes close.

    That distance is the soft minimum σ = Σ r e^(−r/α) / Σ e^(−r/α) over the atom's neighbours.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.use_srtab is not None and config.sw_rmin is not None and config.sw_rmax is not None
        self.table = PairTable(config.use_srtab, len(config.type_map), config.cutoff)
        self._softness = config.smin_alpha
        self._inner = config.sw_rmin
        self._outer = config.sw_rmax
        self._adds_bias = config.srtab_add_bias

    def forward(self, learned: Tensor, bias: Tensor, graph: Graph, ghosts: Ghosts | None) -> Tensor:
        """Return the (atoms,) energies in eV that replace `learned`. Neither includes the `bias`."""
        tabulated = self.table(graph, ghosts)
        if not self._adds_bias:
            tabulated = tabulated - bias
        return learned + self._share(graph) * (tabulated - learned)

    def bias_factors(self, graph: Graph) -> Tensor:
        """Return the factor, (atoms,), with which each atom's energy has its bias."""
        return 1 - self._share(graph) * (not self._adds_bias)

    def _share(self, graph: Graph) -> Tensor:
        """Return the weight of the table, (atoms,)."""
        return polynomial_switch(self._nearest(graph), self._inner, self._outer)

    def _nearest(self, graph: Graph) -> Tensor:
        """Return σ, (atoms,) in Å. It is exact up to `sw_rmax`, and else some distance beyond that."""
        rows = graph.main_list
        r = length(rows.vector.double())
        weight = ((self._outer - r) / self._softness).clamp(min=_LEAST_EXPONENT).exp() * rows.live
        weighted, total = (sum_rows(each.sum(1), rows, graph.atype.shape[0]) for each in (weight * r, weight))
        # One more neighbour, of the least weight, stands at the cutoff. So a lone atom has a distance too.
        least = math.exp(_LEAST_EXPONENT)
        return (weighted + least * self.table.rcut) / (total + least)
