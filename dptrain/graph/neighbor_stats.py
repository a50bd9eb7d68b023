"""How crowded the data is: the largest neighbour counts and the shortest distances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.structure import BORDER, Structure

_Distances = TypeVar("_Distances", bound=Any)


def crowding_share(r: _Distances, rcut: float) -> _Distances:
    """Return how much neighbours at these distances crowd an atom, for an array or a tensor.

    It is r⁻⁶ at short range, in Å⁻⁶, and falls smoothly to 0 at the cutoff.
    """
    share: _Distances = (1 / (r * r) - 1 / rcut**2).clip(min=0) ** 3
    return share


class CountedList(Protocol):
    """A list whose neighbours are counted, in all or for each type."""

    @property
    def rcut(self) -> float: ...
    @property
    def per_type(self) -> bool: ...


@dataclass
class NeighborStats:
    """The most neighbours and the shortest distance in the structures seen so far.

    Attributes:
        largest: The most neighbours of any atom, under the name of each list.
        shortest: The shortest distance in Å, or None if no two atoms were within the cutoff.
        types: The atom types that occur.
        closest: The shortest distance in Å, by the name of the centre's type and then of the neighbour's.
        crowding: The largest sum of `crowding_share` around an atom, by the name of its type. This and
            `closest` are gathered only for a repulsive core.
    """

    largest: dict[str, list[int]] = field(default_factory=dict)
    shortest: float | None = None
    types: list[int] = field(default_factory=list)
    closest: dict[str, dict[str, float]] = field(default_factory=dict)
    crowding: dict[str, float] = field(default_factory=dict)

    def overflows(self, key: str, sel: int | list[int] | str) -> bool:
        """Tell whether some atom had more neighbours than this resolved capacity has room for."""
        return key in self.largest and bool(np.any(np.array(self.largest[key]) > sel))

    def add(
        self, structure: Structure, lists: Mapping[str, CountedList], n_types: int, edges: Edges | None = None
    ) -> None:
        """Count the neighbours in one more structure.

        Args:
            edges: Those within the longest cutoff, if they have been found already.
        """
        if edges is None:
            edges = find_edges(structure, max(counted.rcut for counted in lists.values()))
        largest = {}
        for name, counted in lists.items():
            n_columns = n_types if counted.per_type else 1
            key = edges.center * n_columns + structure.atype[edges.neighbor] % n_columns
            within = edges.distance <= counted.rcut + BORDER
            counts = np.bincount(key[within], minlength=len(structure.atype) * n_columns)
            largest[name] = counts.reshape(-1, n_columns).max(axis=0).tolist()
        shortest = float(edges.distance.min()) if len(edges.distance) else None
        self.merge(NeighborStats(largest, shortest, np.unique(structure.atype).tolist()))

    def add_proximity(self, structure: Structure, edges: Edges, type_map: Sequence[str], rcut: float) -> None:
        """Note how close the atoms of one more structure come, for `closest` and `crowding`."""
        present, kinds = np.unique(structure.atype, return_inverse=True)
        closest = np.full(len(present) ** 2, np.inf)
        np.minimum.at(closest, kinds[edges.center] * len(present) + kinds[edges.neighbor], edges.distance)
        crowding = np.bincount(edges.center, crowding_share(edges.distance, rcut), len(kinds))
        names = [type_map[index] for index in present]
        seen = NeighborStats()
        for kind, distances in enumerate(closest.reshape(len(names), -1).tolist()):
            seen.crowding[names[kind]] = float(crowding[kinds == kind].max())
            seen.closest[names[kind]] = {
                name: distance for name, distance in zip(names, distances, strict=True) if distance < np.inf
            }
        self.merge(seen)

    def merge(self, other: "NeighborStats") -> None:
        """Include the structures that `other` has seen."""
        self.types = sorted({*self.types, *other.types})
        self.shortest = min(filter(None, (self.shortest, other.shortest)), default=None)
        for name, most in other.largest.items():
            self.largest[name] = np.maximum(most, self.largest.get(name, 0)).tolist()
        for center, crowding in other.crowding.items():
            self.crowding[center] = max(crowding, self.crowding.get(center, 0.0))
            closest = self.closest.setdefault(center, {})
            for neighbor, distance in other.closest[center].items():
                closest[neighbor] = min(distance, closest.get(neighbor, np.inf))
