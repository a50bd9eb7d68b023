"""The repulsion of screened nuclei at short range, and the bridge over which a learned model yields to it.

The potential is that of Ziegler, Biersack and Littmark (The Stopping and Range of Ions in Solids, 1985).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.config.elements import atomic_numbers
from dptrain.graph.graph import Graph
from dptrain.model.environment import Ghosts, at_centers, length, neighbor_types, sum_rows
from dptrain.model.layers import take

_COULOMB = 14.3996  # in eV Å
_SCREENING_LENGTH = 0.88534 * 0.5291772109  # in Å
_SCREENING_POWER = 0.23
# The screening is a sum of exponentials. These are the share and the rate of each.
_SCREENING = ((0.18175, 3.1998), (0.50986, 0.94229), (0.28022, 0.4029), (0.028171, 0.20162))
# The share of the cutoff over which the repulsion fades out.
_FADING_SHARE = 0.25
# A factor of a gate below this counts as 0, which keeps the slopes of its logarithm finite.
_CLOSED = 1e-18


class ZBL(nn.Module):
    """Gives each atom half the repulsion of every pair that it is in, up to the model's cutoff.

    Attributes:
        charge: (types,) of the nucleus; 0 for a type that takes no part.
        screening: (types,) each nucleus's share of the inverse of the screening length, in 1/Å.
    """

    charge: Tensor
    screening: Tensor

    def __init__(self, type_map: Sequence[str], counted: Tensor, fade_end: float | None) -> None:
        """Make a repulsion that falls smoothly to 0 at `fade_end`, in Å, or else jumps at the cutoff."""
        super().__init__()
        self._fade_end = fade_end
        numbers = torch.tensor([atomic_numbers()[name] for name in type_map], dtype=torch.float64)
        self.register_buffer("charge", numbers * counted, persistent=False)
        self.register_buffer("screening", numbers**_SCREENING_POWER / _SCREENING_LENGTH, persistent=False)

    def forward(self, graph: Graph, ghosts: Ghosts | None) -> Tensor:
        """Return the energies, (atoms,) in eV and in the dtype of the module."""
        rows = graph.main_list
        center = at_centers(rows, graph.atype)[:, None]
        neighbor = neighbor_types(rows, graph.atype, ghosts)
        r = length(rows.vector.to(self.charge.dtype))
        screening = take(self.screening, center) + take(self.screening, neighbor)
        charges = take(self.charge, center) * take(self.charge, neighbor) * rows.live
        if self._fade_end is not None:
            charges = charges * _smooth_step(((1 - r / self._fade_end) / _FADING_SHARE).clamp(0, 1))
        return sum_rows(_pair_energy(r, charges, screening).sum(1) / 2, rows, graph.atype.shape[0])

    def reach(self, energy: Tensor) -> Tensor:
        """Return the distance in Å at which each pair, unfaded, has its `energy` in eV, (types, types)."""
        charges = self.charge[:, None].clamp(min=1) * self.charge.clamp(min=1)
        screening = self.screening[:, None] + self.screening
        inside = torch.zeros_like(charges)
        for halvings in range(-3, 20):
            further = inside + 0.5**halvings
            inside = torch.where(_pair_energy(further, charges, screening) > energy, further, inside)
        return inside


def _pair_energy(r: Tensor, charges: Tensor, screening: Tensor) -> Tensor:
    """Return the repulsion in eV, given the product of two nuclei's charges and the sum of their shares."""
    scaled = r * screening
    return _COULOMB * charges * sum(share * torch.exp(-rate * scaled) for share, rate in _SCREENING) / r


def _smooth_step(t: Tensor) -> Tensor:
    """Rise from 0 to 1 as `t` does, with three derivatives that are 0 at both ends."""
    return t**4 * (35 + t * (-84 + t * (70 - 20 * t)))


class Bridge(NamedTuple):
    """The distances, in Å, between which a learned model stops seeing a close pair."""

    inner: float
    outer: float

    def clamped(self, r: Tensor) -> Tensor:
        """Return distances that stay at `inner` below it, and are the true ones from `outer` on."""
        t = self._progress(r)
        blend = t**4 * (20 + t * (-45 + t * (36 - 10 * t)))
        return torch.where(r >= self.outer, r, self.inner + (self.outer - self.inner) * blend)

    def gate(self, clamped: Tensor, live: Tensor) -> Tensor:
        """Return (atoms,) how much each atom is heard by the others: 0 once it has a neighbour at `inner`.

        Args:
            clamped, live: (atoms, width) the distances from `clamped`, and which of the slots hold an edge.
        """
        factor = _smooth_step(torch.where(live, self._progress(clamped), 1))
        is_open = factor > _CLOSED
        return torch.where(is_open, factor, 1).log().sum(1).exp() * is_open.all(1)

    def _progress(self, r: Tensor) -> Tensor:
        return ((r - self.inner) / (self.outer - self.inner)).clamp(0, 1)
