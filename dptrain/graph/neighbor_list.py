"""Neighbour lists as an MD engine keeps them: with ghosts in place of a cell, and reused over many steps.

A *ghost* is a copy of an atom at the position of one of its periodic images. The atoms that have rows in the
list are the *own* ones. Each atom of a list, own or ghost, has an *owner*: the structure's atom that it is.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.graph.edges import refuse_coinciding, refuse_crowding, search, whole_cell
from dptrain.graph.structure import BORDER, Floats, Ints, Periodicity, Structure, has_volume, wrapped

# A larger structure is searched in blocks of at most this many atoms. A search takes about 5 kB an atom in
# water, and the list that remains a tenth of that.
_SEARCHED_ATOMS = 20_000


class NeighborList(NamedTuple):
    """The neighbours of the atoms of one structure, or of some of them.

    Attributes:
        coord: (all, 3) in Å, the own atoms first.
        owner: (all,) indices into the structure.
        first, length: (own,) where the neighbours of each own atom begin in `neighbor`, and their number.
        neighbor: (pairs,) indices into all atoms, sorted by centre.
        rcut: How far the search went, in Å.
        shortest: The shortest distance of a pair at the search, in Å, or infinity.
    """

    coord: Floats
    owner: Ints
    first: Ints
    length: Ints
    neighbor: NDArray[np.int32]
    rcut: float
    shortest: float

    @property
    def n_own(self) -> int:
        return len(self.length)

    @property
    def width(self) -> int:
        """The number of neighbours of the atom that has most."""
        return int(self.length.max())

    def of_centers(self, is_kept: NDArray[np.bool_]) -> "NeighborList":
        """Return the list in which the own atoms that are not kept have no neighbours."""
        count = self.length * is_kept
        neighbor = self.neighbor[_ranges(self.first, count)]
        return self._replace(first=np.cumsum(count) - count, length=count, neighbor=neighbor)

    def domain(self, atoms: Ints) -> "NeighborList":
        """Return the list in which only `atoms` are own, and their other neighbours are ghosts."""
        count = self.length[atoms]
        kept, neighbor = _own_first(atoms, self.neighbor[_ranges(self.first[atoms], count)], len(self.owner))
        first = np.cumsum(count) - count
        return self._replace(
            coord=self.coord[kept], owner=self.owner[kept], first=first, length=count, neighbor=neighbor
        )


def _ranges(first: Ints, count: Ints) -> Ints:
    """Return `count[k]` numbers from `first[k]` on, for each k in turn."""
    return np.repeat(first - (np.cumsum(count) - count), count) + np.arange(count.sum())


def _own_first(own: Ints, named: NDArray[np.integer], n_names: int) -> tuple[Ints, NDArray[np.int32]]:
    """List `own` and then the other numbers in `named`, each once. Return that, and `named` as indices."""
    is_ghost = np.zeros(n_names, bool)
    is_ghost[named] = True
    is_ghost[own] = False
    kept = np.concatenate([own, np.flatnonzero(is_ghost)])
    place = np.empty(n_names, np.int32)
    place[kept] = np.arange(len(kept))
    return kept, place.take(named)


def find_neighbors(structure: Structure, rcut: float) -> NeighborList:
    """Return the list of all atoms up to `rcut`. The own atoms are wrapped into the cell."""
    box, pbc = whole_cell(structure)
    refuse_crowding(structure, box, pbc, rcut)
    coord = wrapped(structure.coord, box, pbc) if any(pbc) else structure.coord
    n_atoms = len(coord)
    if n_atoms <= _SEARCHED_ATOMS:
        return _search_block(structure, coord, box, pbc, np.arange(n_atoms), n_atoms, rcut)

    blocks = [
        _search_block(structure, coord, box, pbc, np.concatenate([own, others]), len(own), rcut)
        for own, others in _blocks(coord, box, pbc, rcut)
    ]
    return _join_blocks(blocks, coord)


def _join_blocks(blocks: Sequence[NeighborList], coord: Floats) -> NeighborList:
    """Return the list of the whole structure. The ghosts of each block stay ghosts, also within the cell."""
    count = np.empty(len(coord), np.int64)
    for block in blocks:
        count[block.owner[: block.n_own]] = block.length
    first = np.cumsum(count) - count
    neighbor = np.empty(count.sum(), np.int32)
    n_all = len(coord)
    for block in blocks:
        own = block.owner[: block.n_own]
        ghosts = np.arange(n_all, n_all + len(block.owner) - block.n_own)
        neighbor[_ranges(first[own], block.length)] = np.concatenate([own, ghosts]).take(block.neighbor)
        n_all += len(ghosts)
    return NeighborList(
        coord=np.concatenate([coord, *(block.coord[block.n_own :] for block in blocks)]),
        owner=np.concatenate([np.arange(len(coord)), *(block.owner[block.n_own :] for block in blocks)]),
        first=first,
        length=count,
        neighbor=neighbor,
        rcut=blocks[0].rcut,
        shortest=min(block.shortest for block in blocks),
    )


def _search_block(
    structure: Structure, coord: Floats, box: Floats, pbc: Periodicity, atoms: Ints, n_own: int, rcut: float
) -> NeighborList:
    """Search among some `atoms` of a structure, and return the list in which the first `n_own` are own."""
    center, neighbor, shift, distance = search(coord[atoms], box, pbc, rcut, "ijSd")
    refuse_coinciding(structure, center, neighbor, distance, atoms)
    bounds = np.searchsorted(center, np.arange(n_own + 1))
    n_pairs = bounds[-1]

    if any(pbc):
        kept, kept_shift, neighbor = _name_images(neighbor, shift, n_pairs, n_own, len(atoms))
        kept_coord = coord.take(atoms.take(kept), axis=0) + kept_shift @ box
    else:
        kept, neighbor = _own_first(np.arange(n_own), neighbor[:n_pairs], len(atoms))
        kept_coord = coord.take(atoms.take(kept), axis=0)
    return NeighborList(
        coord=kept_coord,
        owner=atoms.take(kept),
        first=bounds[:-1],
        length=bounds[1:] - bounds[:-1],
        neighbor=neighbor,
        rcut=rcut,
        shortest=float(distance.min(initial=np.inf)),
    )


def _name_images(
    neighbor: Ints, shift: NDArray[np.int32], n_pairs: int, n_own: int, n_atoms: int
) -> tuple[Ints, Ints, NDArray[np.int32]]:
    """List the own atoms and then each image that the first `n_pairs` pairs of a search name.

    Returns:
        The atom and the shift of each entry of that list, and the entry of each pair's neighbour.
    """
    # Each image of each atom gets a number, whose digits are the shift's components and the atom. The search
    # has each pair with both signs, so the largest shift bounds the smallest too.
    components = np.ascontiguousarray(shift.T, np.int64)
    reach = components.max(axis=1, initial=0)
    digits = (*(2 * reach + 1).tolist(), n_atoms)
    x, y, z = components[:, :n_pairs]
    home = math.prod(digits[:3]) // 2 * n_atoms
    named = ((x * digits[1] + y) * digits[2] + z) * n_atoms + neighbor[:n_pairs] + home
    kept, entry = _own_first(np.arange(home, home + n_own), named, math.prod(digits))
    *kept_shift, kept_atom = np.unravel_index(kept, digits)
    return kept_atom, np.array(kept_shift).T - reach, entry


def _blocks(coord: Floats, box: Floats, pbc: Periodicity, rcut: float) -> Iterator[tuple[Ints, Ints]]:
    """Yield the atoms of each block, and all others that could be their neighbours."""
    inverse = np.linalg.inv(box)
    fractions = coord @ inverse
    inverse_heights = np.linalg.norm(inverse, axis=0)
    margin = 1.001 * rcut * inverse_heights
    for own in divide(fractions / inverse_heights, _SEARCHED_ATOMS):
        low = fractions[own].min(0) - margin
        high = fractions[own].max(0) + margin
        offsets = fractions - (low + high) / 2
        is_near = (np.abs(offsets - np.round(offsets) * pbc) <= (high - low) / 2).all(1)
        is_near[own] = False
        yield own, np.flatnonzero(is_near)


def divide(coord: Floats, max_atoms: int) -> list[Ints]:
    """Divide atoms into the fewest compact groups of at most `max_atoms`, all of about one size."""

    def cut(atoms: Ints, n_groups: int) -> list[Ints]:
        if n_groups == 1:
            return [atoms]
        points = coord[atoms]
        n_lower = n_groups // 2
        middle = len(atoms) * n_lower // n_groups
        order = np.argpartition(points[:, np.ptp(points, axis=0).argmax()], middle)
        return cut(atoms[order[:middle]], n_lower) + cut(atoms[order[middle:]], n_groups - n_lower)

    return cut(np.arange(len(coord)), -(-len(coord) // max_atoms))


class _Search(NamedTuple):
    """What a `SkinList` keeps of its last search.

    Attributes:
        shift: (all, 3) the lattice vectors from each atom's owner to the atom.
        fractions: (own, 3) the positions at that search, in units of `box`, the cell at that search.
    """

    neighbors: NeighborList
    shift: Floats
    fractions: Floats
    box: Floats
    pbc: Periodicity


class SkinList:
    """A Verlet list, which serves the successive structures of a trajectory.

    It searches up to `skin` Å beyond the cutoff, and again only when a pair from outside could have come in.
    In between, only the positions change; the prediction function drops the pairs in the skin. Unlike
    vesin's own skin, it outlasts a change of the cell, and atoms being wrapped into it.

    Attributes:
        searches: How many searches it has needed.
    """

    def __init__(self, rcut: float, skin: float) -> None:
        self._rcut = rcut
        self._skin = skin
        self._last: _Search | None = None
        self.searches = 0

    def update(self, structure: Structure) -> NeighborList:
        """Return a list that holds at least the pairs within the cutoff."""
        box, pbc = whole_cell(structure)
        last = self._last
        if last is not None and (coord := self._follow_atoms(last, structure.coord, box, pbc)) is not None:
            return last.neighbors._replace(coord=coord.take(last.neighbors.owner, axis=0) + last.shift @ box)
        self.searches += 1
        found = find_neighbors(structure, self._rcut + self._skin)
        if self._skin > 0:
            fractions = found.coord @ np.linalg.inv(box)
            shift = np.round(fractions - fractions[found.owner])
            self._last = _Search(found, shift, fractions[: found.n_own], box.copy(), pbc)
        return found

    def _follow_atoms(self, last: _Search, coord: Floats, box: Floats, pbc: Periodicity) -> Floats | None:
        """Return the atoms' images nearest to where they were, or None if the list no longer holds."""
        if last.pbc != pbc or len(coord) != len(last.fractions) or not has_volume(box):
            return None
        coord = coord - np.round(coord @ np.linalg.inv(box) - last.fractions) * pbc @ box
        # A pair that was left out has shrunk at most by the cell's strain, and by two atoms' own moves.
        shrink = np.linalg.svd(np.linalg.solve(last.box, box), compute_uv=False).min()
        moved = np.linalg.norm(coord - last.fractions @ box, axis=1).max()
        nearest_outsider = shrink * (self._rcut + self._skin) - 2 * moved
        return coord if nearest_outsider > self._rcut + 2 * BORDER else None
