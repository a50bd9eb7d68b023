"""Neighbour search."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from vesin import NeighborList

from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Ints, Structure

MAX_NEIGHBORS = 10_000
MAX_IMAGES = 100_000
MIN_DISTANCE = 1e-6


class Edges(NamedTuple):
    """A flat list. `vector` points from `center` to an image of `neighbor`, in Å."""

    center: Ints
    neighbor: Ints
    vector: Floats
    distance: Floats

    def select(self, which: Ints | NDArray[np.bool_]) -> "Edges":
        index = np.flatnonzero(which) if which.dtype == bool else which
        return Edges._make(column.take(index, axis=0) for column in self)


def find_edges(structure: Structure, rcut: float) -> Edges:
    """Return every ordered pair within `rcut`, inclusive, with the atoms' own periodic images."""
    box = structure.box
    if box is not None:
        _refuse_crowded_cell(structure, box, rcut)
    # vesin leaves out a pair at exactly its cutoff, which perfect lattices do have.
    search = NeighborList(cutoff=rcut * (1 + 1e-12), full_list=True, n_threads=1)
    edges = Edges(
        *search.compute(structure.coord, np.zeros((3, 3)) if box is None else box, box is not None, "ijDd")
    )
    if edges.distance.min(initial=np.inf) < MIN_DISTANCE:
        closest = edges.distance.argmin()
        first, second = sorted((edges.center[closest], edges.neighbor[closest]))
        raise UserError(
            f"{structure.origin}: atoms {first} and {second} (counting from 0) are in the same place. "
            "Remove one of them."
        )
    return edges if edges.distance.max(initial=0) <= rcut else edges.select(edges.distance <= rcut)


def _refuse_crowded_cell(structure: Structure, box: Floats, rcut: float) -> None:
    """Stop a search that would exhaust the memory, before it starts."""
    volume = abs(np.linalg.det(box))
    face_areas = np.linalg.norm(np.cross(box[[1, 2, 0]], box[[2, 0, 1]]), axis=1)
    if (
        len(structure.atype) * 4 / 3 * np.pi * rcut**3 > MAX_NEIGHBORS * volume
        or np.prod(2 * rcut * face_areas / volume + 1) > MAX_IMAGES
    ):
        raise UserError(
            f"{structure.origin}: a cell of {volume:.3g} Å³ is too small or too flat for a cutoff of "
            f"{rcut:g} Å (the limits are {MAX_NEIGHBORS} neighbours per atom and {MAX_IMAGES} periodic "
            "images). Check that lengths are in Å."
        )
