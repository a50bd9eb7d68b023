"""Neighbour search, once or for many steps of a trajectory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from vesin import NeighborList

from dptrain.errors import UserError
from dptrain.graph.graph import GraphSpec
from dptrain.graph.structure import (
    Floats,
    Ints,
    Periodicity,
    Structure,
    completed,
    has_volume,
    shortened,
    wrapped,
)

MAX_NEIGHBORS = 10_000
MAX_IMAGES = 100_000
MIN_DISTANCE = 1e-6
MAX_LENGTH = 1e8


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
    box, pbc = whole_cell(structure)
    _refuse_crowding(structure, box, pbc, rcut)
    # vesin leaves out a pair at exactly its cutoff, which perfect lattices do have.
    search = NeighborList(cutoff=rcut * (1 + 1e-12), full_list=True, n_threads=1)
    edges = Edges(*search.compute(structure.coord, box if any(pbc) else np.zeros((3, 3)), pbc, "ijDd"))
    if edges.distance.min(initial=np.inf) < MIN_DISTANCE:
        closest = edges.distance.argmin()
        first, second = sorted((edges.center[closest], edges.neighbor[closest]))
        raise UserError(
            f"{structure.origin}: atoms {first} and {second} (counting from 0) are in the same place. "
            "Remove one of them."
        )
    return edges if edges.distance.max(initial=0) <= rcut else edges.select(edges.distance <= rcut)


def whole_cell(structure: Structure) -> tuple[Floats, Periodicity]:
    """Three lattice vectors, also where the structure does not repeat, and along which of them it does."""
    if structure.box is None:
        return np.eye(3), (False, False, False)
    return structure.box if all(structure.pbc) else completed(structure.box, structure.pbc), structure.pbc


def _refuse_crowding(structure: Structure, box: Floats, pbc: Periodicity, rcut: float) -> None:
    """Stop a search that would exhaust the memory, before it starts."""
    coord, images = structure.coord, 1.0
    if not max(np.abs(coord).max(), np.abs(box).max()) <= MAX_LENGTH:
        raise UserError(
            f"{structure.origin}: a position or a cell vector is beyond {MAX_LENGTH:g} Å. "
            "Check that lengths are in Å."
        )
    if any(pbc):
        volume = abs(np.linalg.det(box))
        face_areas = np.linalg.norm(np.cross(box[[1, 2, 0]], box[[2, 0, 1]]), axis=1)
        crowded = volume == 0 or (all(pbc) and len(coord) * 4 / 3 * np.pi * rcut**3 > MAX_NEIGHBORS * volume)
        if crowded or (images := np.prod(2 * rcut * face_areas / volume * pbc + 1)) > MAX_IMAGES:
            raise UserError(
                f"{structure.origin}: a cell of {volume:.3g} Å³ is too small or too flat for a cutoff of "
                f"{rcut:g} Å (the limits are {MAX_NEIGHBORS} neighbours per atom and {MAX_IMAGES} periodic "
                "images). Check that lengths are in Å."
            )
    if len(coord) * images > MAX_NEIGHBORS and _crowd(coord, box, pbc, rcut) > MAX_NEIGHBORS:
        raise UserError(
            f"{structure.origin}: an atom has more than the limit of {MAX_NEIGHBORS} neighbours within "
            f"{rcut:g} Å. Check that lengths are in Å."
        )


def _crowd(coord: Floats, box: Floats, pbc: Periodicity, rcut: float) -> float:
    """About the neighbours of an atom where they are densest. The mean over a cell hides a dense cluster."""
    coord = wrapped(coord, box, pbc)
    cubes = np.floor(coord / rcut) @ [1, np.pi * 1e2, np.e * 1e5]  # a number for each cube
    values, counts = np.unique(cubes, return_counts=True)
    densest = coord[cubes == values[counts.argmax()]]
    offsets = coord - densest[np.linalg.norm(densest - densest.mean(0), axis=1).argmin()]
    near = np.count_nonzero(np.linalg.norm(shortened(offsets, box, pbc), axis=1) <= rcut)
    # Along a vector that is shorter than the cutoff, each of them is met several times.
    repeats = np.maximum(1, 1.5 * rcut / np.linalg.norm(box, axis=1) * pbc)
    return float(near * repeats.prod()) - 1


# Far above the rounding of a distance, in Å.
_BORDER = 1e-10


class _Candidates(NamedTuple):
    """All pairs within the cutoff and the skin when they were searched. `images` counts lattice vectors."""

    center: Ints
    neighbor: Ints
    images: Floats
    fractions: Floats
    box: Floats
    pbc: Periodicity


class SkinList:
    """Searches up to `skin` Å beyond the cutoff, and again only when a pair from outside could have come in.

    It gives the edges of a fresh search and no others, so no model can tell the two apart. Unlike vesin's
    own skin, it outlasts a change of the cell, and atoms being wrapped into it.

    Attributes:
        searches: How many it has needed.
    """

    def __init__(self, spec: GraphSpec, skin: float) -> None:
        self._cutoffs, self._skin = [each.rcut for each in spec.lists], skin
        self._known: _Candidates | None = None
        self.searches = 0

    def edges(self, structure: Structure) -> Edges:
        rcut, (box, pbc) = self._cutoffs[0], whole_cell(structure)
        if self._skin == 0 or not has_volume(box):
            return self._search(structure, rcut)
        coord = self._followed(structure.coord, box, pbc)
        if coord is None or self._known is None:
            coord, self._known = structure.coord, self._candidates(structure, box, pbc)
        center, neighbor, images = self._known[:3]
        vector = coord.take(neighbor, axis=0) - coord.take(center, axis=0)
        vector += images @ box
        distance = np.sqrt(np.einsum("ij,ij->i", vector, vector))
        edges = Edges(center, neighbor, vector, distance).select(distance <= rcut + _BORDER)
        # A perfect lattice can have pairs at a cutoff, where rounding decides and some models jump.
        on_border = any((np.abs(edges.distance - each) <= 2 * _BORDER).any() for each in self._cutoffs)
        if on_border or edges.distance.min(initial=np.inf) < MIN_DISTANCE:
            return self._search(structure, rcut)
        return edges

    def _search(self, structure: Structure, rcut: float) -> Edges:
        self.searches += 1
        return find_edges(structure, rcut)

    def _candidates(self, structure: Structure, box: Floats, pbc: Periodicity) -> _Candidates:
        found, inverse = self._search(structure, self._cutoffs[0] + self._skin), np.linalg.inv(box)
        fractions = structure.coord @ inverse
        within_cell = fractions.take(found.neighbor, axis=0) - fractions.take(found.center, axis=0)
        images = np.round(found.vector @ inverse - within_cell)
        return _Candidates(found.center, found.neighbor, images, fractions, box.copy(), pbc)

    def _followed(self, coord: Floats, box: Floats, pbc: Periodicity) -> Floats | None:
        """The images of the atoms that are nearest to where they were, if the candidates still hold."""
        known = self._known
        if known is None or known.pbc != pbc or len(coord) != len(known.fractions):
            return None
        coord = coord - np.round(coord @ np.linalg.inv(box) - known.fractions) * pbc @ box
        # A pair that was left out has shrunk at most by the cell's strain, and by two atoms' own moves.
        shrink = np.linalg.svd(np.linalg.solve(known.box, box), compute_uv=False).min()
        moved = np.linalg.norm(coord - known.fractions @ box, axis=1).max()
        rcut = self._cutoffs[0]
        return coord if shrink * (rcut + self._skin) - 2 * moved > rcut + 2 * _BORDER else None
