"""How crowded the data is: the largest neighbour counts and the shortest distance."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.structure import BORDER, Structure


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
    """

    largest: dict[str, list[int]] = field(default_factory=dict)
    shortest: float | None = None
    types: list[int] = field(default_factory=list)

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

    def merge(self, other: "NeighborStats") -> None:
        """Include the structures that `other` has seen."""
        self.types = sorted({*self.types, *other.types})
        self.shortest = min(filter(None, (self.shortest, other.shortest)), default=None)
        for name, most in other.largest.items():
            self.largest[name] = np.maximum(most, self.largest.get(name, 0)).tolist()
