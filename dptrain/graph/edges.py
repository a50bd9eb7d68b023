"""Neighbour search, once or for many steps of a trajectory."""

from typing import Any, NamedTuple

import numpy as np
import vesin
from numpy.typing import NDArray

from dptrain.errors import UserError
from dptrain.graph.graph import GraphSpec
from dptrain.graph.structure import (
    BORDER,
    Floats,
    Ints,
    Periodicity,
    Structure,
    completed,
    has_volume,
    shortened,
    wrapped,
)

# A structure beyond these limits is refused, since its lengths are probably not in Å.
MAX_NEIGHBORS = 10_000
MAX_IMAGES = 100_000
MAX_LENGTH = 1e8
# Two atoms that are closer than this, in Å, are in the same place.
MIN_DISTANCE = 1e-6
# A margin around a cutoff, in Å, that lies far above the rounding of a distance.
_BORDER = 1e-10


class Edges(NamedTuple):
    """Edges, sorted by centre. `vector` points from `center` to an image of `neighbor`, in Å."""

    center: Ints
    neighbor: Ints
    vector: Floats
    distance: Floats

    def select(self, which: Ints | NDArray[np.bool_]) -> "Edges":
        """Return the edges that indices or a mask choose."""
        index = np.flatnonzero(which) if which.dtype == bool else which
        return Edges._make(column.take(index, axis=0) for column in self)


def find_edges(structure: Structure, rcut: float) -> Edges:
    """Return every ordered pair within `rcut`, inclusive, with the atoms' own periodic images."""
    box, pbc = whole_cell(structure)
    refuse_crowding(structure, box, pbc, rcut)
    edges = Edges(*search(structure.coord, box, pbc, rcut, "ijDd"))
    refuse_coinciding(structure, edges.center, edges.neighbor, edges.distance)
    return edges


def search(coord: Floats, box: Floats, pbc: Periodicity, rcut: float, quantities: str) -> list[NDArray[Any]]:
    """Return vesin's `quantities` for the pairs up to `rcut` and its border, sorted by centre."""
    calculator = vesin.NeighborList(cutoff=rcut + BORDER, full_list=True, sorted=True, n_threads=1)
    return list(calculator.compute(coord, box if any(pbc) else np.zeros((3, 3)), pbc, quantities))


def refuse_coinciding(
    structure: Structure, center: Ints, neighbor: Ints, distance: Floats, atoms: Ints | None = None
) -> None:
    """Stop if two atoms are in the same place. The pairs index `atoms`, or by default the structure."""
    if distance.min(initial=np.inf) >= MIN_DISTANCE:
        return
    closest = distance.argmin()
    pair = [center[closest], neighbor[closest]]
    first, second = sorted(pair if atoms is None else atoms[pair])
    raise UserError(
        f"{structure.origin}: atoms {first} and {second} (counting from 0) are in the same place. "
        "Remove one of them."
    )


def whole_cell(structure: Structure) -> tuple[Floats, Periodicity]:
    """Return three lattice vectors, also where the structure does not repeat, and its periodicity."""
    if structure.box is None:
        return np.eye(3), (False, False, False)
    box = structure.box if all(structure.pbc) else completed(structure.box, structure.pbc)
    return box, structure.pbc


def refuse_crowding(structure: Structure, box: Floats, pbc: Periodicity, rcut: float) -> None:
    """Stop a search that would exhaust the memory, before it starts."""
    coord = structure.coord
    if not max(np.abs(coord).max(), np.abs(box).max()) <= MAX_LENGTH:
        raise UserError(
            f"{structure.origin}: a position or a cell vector is beyond {MAX_LENGTH:g} Å. "
            "Check that lengths are in Å."
        )
    images = 1.0
    if any(pbc):
        volume = abs(np.linalg.det(box))
        ball = 4 / 3 * np.pi * rcut**3
        too_small = volume == 0 or (all(pbc) and len(coord) * ball > MAX_NEIGHBORS * volume)
        if not too_small:
            inverse_heights = np.linalg.norm(np.linalg.inv(box), axis=0)
            images = np.prod(2 * rcut * inverse_heights * pbc + 1)
        if too_small or images > MAX_IMAGES:
            raise UserError(
                f"{structure.origin}: a cell of {volume:.3g} Å³ is too small or too flat for a cutoff of "
                f"{rcut:g} Å (the limits are {MAX_NEIGHBORS} neighbours per atom and {MAX_IMAGES} periodic "
                "images). Check that lengths are in Å."
            )
    if len(coord) * images > MAX_NEIGHBORS and _most_neighbors(coord, box, pbc, rcut) > MAX_NEIGHBORS:
        raise UserError(
            f"{structure.origin}: an atom has more than the limit of {MAX_NEIGHBORS} neighbours within "
            f"{rcut:g} Å. Check that lengths are in Å."
        )


def _most_neighbors(coord: Floats, box: Floats, pbc: Periodicity, rcut: float) -> float:
    """Estimate an atom's neighbours where they are densest. The mean over a cell hides a dense cluster."""
    coord = wrapped(coord, box, pbc)
    cubes = np.floor(coord / rcut) @ [1, np.pi * 1e2, np.e * 1e5]  # a number for each cube
    values, counts = np.unique(cubes, return_counts=True)
    densest = coord[cubes == values[counts.argmax()]]
    innermost = densest[np.linalg.norm(densest - densest.mean(0), axis=1).argmin()]
    offsets = coord - innermost
    near = np.count_nonzero(np.linalg.norm(shortened(offsets, box, pbc), axis=1) <= rcut)
    # Along a vector that is shorter than the cutoff, each of them is met several times.
    repeats = np.maximum(1, 1.5 * rcut / np.linalg.norm(box, axis=1) * pbc)
    return float(near * repeats.prod()) - 1


class _Candidates(NamedTuple):
    """The pairs that were within the cutoff and the skin at the last search.

    Attributes:
        images: (edges, 3) the lattice vectors that each edge crosses.
        fractions: (atoms, 3) the positions at that search, in units of `box`, the cell at that search.
    """

    center: Ints
    neighbor: Ints
    images: Floats
    fractions: Floats
    box: Floats
    pbc: Periodicity


class SkinList:
    """A Verlet list, which finds the edges of the successive structures of a trajectory.

    It searches up to `skin` Å beyond the cutoff, and again only when a pair from outside could have come in.
    It gives the edges of a fresh search and no others, so no model can tell the two apart. Unlike vesin's
    own skin, it outlasts a change of the cell, and atoms being wrapped into it.

    Attributes:
        searches: How many searches it has needed.
    """

    def __init__(self, spec: GraphSpec, skin: float) -> None:
        self._rcut = spec.rcut
        self._cutoffs = [list_spec.rcut for list_spec in spec.neighbor_lists.values()]
        self._skin = skin
        self._known: _Candidates | None = None
        self.searches = 0

    def edges(self, structure: Structure) -> Edges:
        """Return the edges within the longest cutoff, as `find_edges` would."""
        box, pbc = whole_cell(structure)
        if self._skin == 0 or not has_volume(box):
            return self._search(structure, self._rcut)
        coord = self._follow_atoms(structure.coord, box, pbc)
        if coord is None or self._known is None:
            coord = structure.coord
            self._known = self._find_candidates(structure, box, pbc)
        known = self._known
        vector = coord.take(known.neighbor, axis=0) - coord.take(known.center, axis=0)
        vector += known.images @ box
        distance = np.sqrt(np.einsum("ij,ij->i", vector, vector))
        edges = Edges(known.center, known.neighbor, vector, distance).select(distance <= self._rcut + _BORDER)
        # A perfect lattice can have pairs at a cutoff, where rounding decides and some models jump.
        on_border = any((np.abs(edges.distance - cutoff) <= 2 * _BORDER).any() for cutoff in self._cutoffs)
        if on_border or edges.distance.min(initial=np.inf) < MIN_DISTANCE:
            return self._search(structure, self._rcut)
        return edges

    def _search(self, structure: Structure, rcut: float) -> Edges:
        self.searches += 1
        return find_edges(structure, rcut)

    def _find_candidates(self, structure: Structure, box: Floats, pbc: Periodicity) -> _Candidates:
        found = self._search(structure, self._rcut + self._skin)
        inverse = np.linalg.inv(box)
        fractions = structure.coord @ inverse
        within_cell = fractions.take(found.neighbor, axis=0) - fractions.take(found.center, axis=0)
        images = np.round(found.vector @ inverse - within_cell)
        return _Candidates(found.center, found.neighbor, images, fractions, box.copy(), pbc)

    def _follow_atoms(self, coord: Floats, box: Floats, pbc: Periodicity) -> Floats | None:
        """Return the atoms' images nearest to where they were, or None if the candidates no longer hold."""
        known = self._known
        if known is None or known.pbc != pbc or len(coord) != len(known.fractions):
            return None
        coord = coord - np.round(coord @ np.linalg.inv(box) - known.fractions) * pbc @ box
        # A pair that was left out has shrunk at most by the cell's strain, and by two atoms' own moves.
        shrink = np.linalg.svd(np.linalg.solve(known.box, box), compute_uv=False).min()
        moved = np.linalg.norm(coord - known.fractions @ box, axis=1).max()
        nearest_outsider = shrink * (self._rcut + self._skin) - 2 * moved
        return coord if nearest_outsider > self._rcut + 2 * _BORDER else None
