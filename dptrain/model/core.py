"""The repulsive core, which takes over from the nets where atoms come closer than in the training data.

Within the limits of the data, and for a margin beyond them, the model is that of its nets alone. Beyond:

- The nets stop seeing a pair come closer. ZBL adds the rest of the way, so the energy rises all the way in.
- An atom that is too crowded, as in a compressed cell where no single pair is too close, has its nets
  muted altogether. A *gate* g then turns their energy into g · nets + (1 − g) · (wall + ZBL).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dptrain.graph.graph import Graph, Rows
from dptrain.graph.neighbor_stats import NeighborStats, crowding_share
from dptrain.model.declarations import DeclaringModule, TypeAxis
from dptrain.model.environment import Ghosts, at_centers, length, neighbor_types, sum_rows
from dptrain.model.layers import take
from dptrain.model.zbl import ZBL

# The nets see a pair as it is down to this share of its closest distance, and at most this much closer.
_PAIR_ONSET = 0.97
_PAIR_WIDTH = 0.04
# The gate begins to close at this many times the most crowding, and is at 1/e at the second number times
# that. They belong to lengths that shrink by about 7% and a further 12%.
_CROWDING_ONSET = 1.7
_CROWDING_WIDTH = 2.5
# An atom whose nets are muted has lost its bonds. This is their energy in eV, on the high side, so that
# closing the gate raises the energy.
_WALL = 5.0
# A pair that the data has only far apart, or not at all, counts as seen down to where ZBL has this many eV,
# times the product of the atomic numbers to `_FAINT_POWER`. That is 1.5 Å for hydrogen and, at about 2.3 Å,
# well inside the bonds of metals. Dilute atoms would otherwise repel each other from afar.
_FAINT_REPULSION = 0.3
_FAINT_POWER = 0.3


class RepulsiveCore(DeclaringModule):
    """Mutes the nets for atoms that are beyond the limits of the data, and lets ZBL repel them.

    Attributes:
        closest: (types²,) the shortest distance of each ordered pair of types, in Å.
        crowding: (types,) the largest sum of `crowding_share` over the neighbours of an atom.
        repulsion: None if the model adds ZBL at all distances already.
    """

    closest: Tensor
    crowding: Tensor

    def __init__(
        self, type_map: Sequence[str], rcut: float, counted: Tensor, dtype: torch.dtype, *, adds_zbl: bool
    ) -> None:
        """Make the core of a model that has seen no data."""
        super().__init__()
        self._indices = {name: index for index, name in enumerate(type_map)}
        self._rcut = rcut
        repulsion = ZBL(type_map, counted, rcut)
        charge = repulsion.charge.clamp(min=1)
        faint = _FAINT_REPULSION * (charge[:, None] * charge) ** _FAINT_POWER
        # The nets have to see a pair as it is by the cutoff, where it vanishes.
        self.register_buffer("closest", repulsion.reach(faint).clamp(max=0.75 * rcut).flatten())
        self.register_buffer("crowding", torch.zeros(len(type_map), dtype=torch.float64))
        self.type_axes = {"closest": TypeAxis(len(type_map), pairs=True), "crowding": TypeAxis(len(type_map))}
        self.repulsion = repulsion.to(dtype) if adds_zbl else None

    def admit(self, stats: NeighborStats) -> None:
        """Widen the limits, so that the core is idle in all the structures that `stats` has seen."""
        closest = self.closest.view(len(self._indices), -1).cpu().numpy().copy()
        crowding = self.crowding.cpu().numpy().copy()
        for center in self._indices.keys() & stats.crowding.keys():
            row = self._indices[center]
            crowding[row] = max(crowding[row], stats.crowding[center])
            for neighbor in self._indices.keys() & stats.closest[center].keys():
                column = self._indices[neighbor]
                closest[row, column] = min(closest[row, column], stats.closest[center][neighbor])
        # The sizes of atoms add up. Data often has pure elements hot, and their mixtures only cold.
        closest = np.minimum(closest, (closest.diagonal()[:, None] + closest.diagonal()) / 2)
        self.closest.copy_(torch.from_numpy(closest).flatten())
        self.crowding.copy_(torch.from_numpy(crowding))

    def as_seen(self, graph: Graph, ghosts: Ghosts | None) -> Graph:
        """Return the graph that the nets are to see, in which the edges that are too short are stretched."""
        vectors = []
        for rows in graph.neighbor_lists.values():
            intrusion, width = self._intrusion(rows, graph.atype, ghosts)
            stretch = width * (intrusion - torch.tanh(intrusion))
            vectors.append(rows.vector * (1 + stretch / length(rows.vector))[:, None])
        return graph.with_vectors(vectors)

    def forward(self, learned: Tensor, graph: Graph, seen: Graph, ghosts: Ghosts | None) -> Tensor:
        """Return the (atoms,) energies in eV that take the place of those that the nets gave for `seen`."""
        gate = torch.exp(-(self._overcrowding(seen) ** 4)).double()
        if self.repulsion is None:
            return gate * learned + (1 - gate) * _WALL
        of_seen = self.repulsion(seen, ghosts)
        return gate * learned + (1 - gate) * (_WALL + of_seen) + (self.repulsion(graph, ghosts) - of_seen)

    def depth(self, graph: Graph) -> float:
        """Return how far a graph is beyond the margins: 0 if the core is idle, and 1 as it takes over."""
        intrusion, _ = self._intrusion(graph.main_list, graph.atype, None)
        return float(intrusion.max().maximum(self._overcrowding(graph).max()))

    def _intrusion(self, rows: Rows, atype: Tensor, ghosts: Ghosts | None) -> tuple[Tensor, Tensor]:
        """Return, as (rows, width), by how many widths each edge is too short, and those widths in Å."""
        pair = at_centers(rows, atype)[:, None] * len(self._indices) + neighbor_types(rows, atype, ghosts)
        closest = take(self.closest.to(rows.vector.dtype), pair)
        width = _PAIR_WIDTH * closest
        return (_PAIR_ONSET * closest - length(rows.vector)).clamp(min=0) / width, width

    def _overcrowding(self, graph: Graph) -> Tensor:
        """Return (atoms,) by how many widths each is too crowded."""
        rows = graph.main_list
        shortest_seen = (_PAIR_ONSET - _PAIR_WIDTH) * self.closest.view(len(self._indices), -1).amin(1)
        # One neighbour is never too crowded, however sparse the data is.
        onset = (_CROWDING_ONSET * self.crowding).maximum(crowding_share(shortest_seen, self._rcut))
        shares = crowding_share(length(rows.vector), self._rcut) * rows.live
        crowding = sum_rows(shares.sum(1), rows, graph.atype.shape[0])
        excess = crowding / take(onset.to(crowding.dtype), graph.atype)
        return excess.clamp(min=1).log() / math.log(_CROWDING_WIDTH)
