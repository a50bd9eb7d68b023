"""Neighbour search, and refusing the structures whose search would fail or mean nothing."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import vesin
from numpy.typing import NDArray

from dptrain.errors import UserError
from dptrain.graph.structure import (
    BORDER,
    Floats,
    Ints,
    Periodicity,
    Structure,
    completed,
    shortened,
    volume_and_faces,
    wrapped,
)

# A structure beyond these limits is refused, since its lengths are probably not in Å.
MAX_NEIGHBORS = 10_000
MAX_IMAGES = 100_000
MAX_LENGTH = 1e8
# Two atoms that are closer than this, in Å, are in the same place.
MIN_DISTANCE = 1e-6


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
        volume, face_areas = volume_and_faces(box)
        ball = 4 / 3 * np.pi * rcut**3
        too_small = volume == 0 or (all(pbc) and len(coord) * ball > MAX_NEIGHBORS * volume)
        if not too_small:
            periodic_faces = itertools.compress(face_areas, pbc)
            images = math.prod(2 * rcut * area / volume + 1 for area in periodic_faces)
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
