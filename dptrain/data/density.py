"""Finding the most crowded frames of large data without a neighbour search.

Each frame's atoms are spread over a coarse grid, and the fullest node stands for the most neighbours that
an atom has. That only ranks the frames. The caller counts the neighbours in those that rank highest.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.config.descriptors import ListRequest
from dptrain.data.source import Record
from dptrain.data.subsample import FRAME_COST
from dptrain.data.system import READ_ATOMS, System, frame_chunks
from dptrain.graph.structure import Floats, Ints

# The most reading that goes into the ranking, in atoms. A frame costs as much as some more.
SCREENED = 50_000_000
_READING_COST = 50
# The spacing of the nodes, as a share of the cutoff. Only the coarse grid sees a crowd of a dilute type.
_FINE = 0.6
_COARSE = 1.1
_MOST_NODES = 1000  # along one axis
_NODES_PER_ATOM = 8  # a grid with more is folded onto itself, so that a vacuum takes no memory
_FEWEST_NODES = 64  # a grid of up to this many is never folded
_FAR = 1e8  # Å
_FLAT = 1e-3  # Å³; a cell with less is taken for none
_NO_BOX = np.zeros(9)


class _Atoms(NamedTuple):
    """The atoms of several frames, one frame after the other.

    Attributes:
        sizes: (frames,) the number of atoms in each frame.
        boxes: (frames, 3, 3), with zeros where a frame has no cell.
    """

    coord: Floats
    atype: Ints
    sizes: Ints
    boxes: Floats


class _Grid(NamedTuple):
    """The spacing of a grid's nodes in Å, and the number of types that it tells apart."""

    spacing: float
    n_types: int


def densest_frames(
    systems: Sequence[System], lists: Sequence[ListRequest], budget: int
) -> list[tuple[int, int]]:
    """Choose the frames that are likeliest to hold the most neighbours, of each list and each type.

    Args:
        lists: The model's neighbour lists, with the main one first.
        budget: The work that counting them may take, as in `subsample.py`.

    Returns:
        The number of each frame's system and its index there, in rising order.
    """
    n_types = len(systems[0].needs.type_map)
    grids = [_Grid(_FINE * request.rcut, n_types if request.per_type else 1) for request in lists]
    grids.append(_Grid(_COARSE * lists[0].rcut, grids[0].n_types))
    frame_ids = []
    scores = []
    for ids, atoms in _screened(systems):
        frame_ids.append(np.array(ids))
        columns = [_crowding(atoms, grid.spacing, grid.n_types) for grid in grids]
        scores.append(np.hstack(columns, dtype=np.float32))
    numbers, indices = np.concatenate(frame_ids).T

    rankings = []
    for score in np.concatenate(scores).T:
        order = np.argsort(-score, kind="stable")
        order = order[score[order] > 0]
        # A lattice can fall on the grid badly, so every system's own densest frame gets a turn too.
        firsts = np.sort(np.unique(numbers[order], return_index=True)[1])
        rankings += [order, order[firsts]]
    chosen: set[int] = set()
    for turn in zip_longest(*rankings):
        for frame in set(turn) - chosen - {None}:
            chosen.add(frame)
            budget -= systems[numbers[frame]].n_atoms + FRAME_COST
        if budget <= 0:
            break
    return [(int(numbers[frame]), int(indices[frame])) for frame in sorted(chosen)]


def _screened(systems: Sequence[System]) -> Iterator[tuple[list[tuple[int, int]], _Atoms]]:
    """Yield every frame or, beyond `SCREENED`, evenly spaced ones, a few at a time.

    With the atoms come the number of each frame's system and the frame's index there.
    """
    cost = sum(system.n_frames * (system.n_atoms + _READING_COST) for system in systems)
    stride = math.ceil(cost / SCREENED)
    ids: list[tuple[int, int]] = []
    frames: list[Record] = []
    frames_passed = 0
    pending_work = 0
    for number, system in enumerate(systems):
        indices = range(-frames_passed % stride, system.n_frames, stride)
        frames_passed += system.n_frames
        for chunk in frame_chunks(indices, system.n_atoms + FRAME_COST):
            ids += [(number, index) for index in chunk]
            frames += _geometries(system, chunk)
            pending_work += len(chunk) * (system.n_atoms + FRAME_COST)
            if pending_work >= READ_ATOMS // 2:  # a full chunk is always more than half of the limit
                yield ids, _joined(frames)
                ids = []
                frames = []
                pending_work = 0
    if frames:
        yield ids, _joined(frames)


def _geometries(system: System, indices: Sequence[int]) -> list[Record]:
    """Read frames without the checks of `System.frames`, which would take several times as long."""
    records = system.source.read(system.rows[indices].tolist())
    for index, record in zip(indices, records, strict=True):
        n_atoms = len(record["atype"])
        box = record.setdefault("box", _NO_BOX)
        if not n_atoms or record["coord"].size != 3 * n_atoms or box.size != 9:
            system.frames([index])  # which raises
        with np.errstate(invalid="ignore"):
            record["atype"] = system.types.take(record["atype"].astype(np.int64), mode="clip")
    return records


def _joined(frames: Sequence[Record]) -> _Atoms:
    """Join the atoms of frames.

    Values that no sound frame has become zero. Their frame is refused when it is read for use.
    """
    coord = np.concatenate([frame["coord"].reshape(-1, 3) for frame in frames])
    boxes = np.stack([frame["box"].reshape(3, 3) for frame in frames])
    return _Atoms(
        coord=np.where(np.abs(coord) < _FAR, coord, 0),
        atype=np.concatenate([frame["atype"] for frame in frames]),
        sizes=np.array([len(frame["atype"]) for frame in frames]),
        boxes=np.where(np.abs(boxes) < _FAR, boxes, 0),
    )


def _crowding(atoms: _Atoms, spacing: float, n_types: int) -> Floats:
    """Return measures that rise with each frame's most neighbours of each type, as (frames, 2 · types).

    The first is the highest density. The second is the number of atoms in a frame without a cell, since
    in a small molecule all are neighbours, however they lie.
    """
    frame = np.repeat(np.arange(len(atoms.sizes)), atoms.sizes)
    atype = atoms.atype % n_types
    has_cell = np.abs(np.linalg.det(atoms.boxes)) > _FLAT
    fractions, nodes, volumes = _on_grids(atoms, has_cell, spacing)

    lengths = np.minimum(nodes.prod(1), np.maximum(_NODES_PER_ATOM * atoms.sizes, _FEWEST_NODES))
    starts = np.cumsum(lengths) - lengths
    own_nodes = np.repeat(nodes.T.astype(np.int32), atoms.sizes, axis=1)
    position = fractions * own_nodes
    below = np.minimum(position.astype(np.int32), own_nodes - 1)
    above = np.where(below + 1 == own_nodes, 0, below + 1)
    beyond = position - below
    # For each axis, the two nodes around an atom, and their shares of it.
    x, y, z = np.stack([below, above], 1)
    shares = np.stack([1 - beyond, beyond], 1)
    corner = (x[:, None, None] * own_nodes[1] + y[:, None]) * own_nodes[2] + z
    share = shares[0, :, None, None] * shares[1, :, None] * shares[2]
    if (lengths < nodes.prod(1)).any():
        corner %= lengths[frame].astype(np.int32)
    slot = corner.astype(np.int64) * n_types + (starts[frame] * n_types + atype)
    filled = np.bincount(slot.ravel(), share.ravel(), lengths.sum() * n_types).reshape(-1, n_types)
    density = np.maximum.reduceat(filled, starts) * (nodes.prod(1) / volumes)[:, None]

    counts = np.bincount(frame * n_types + atype, minlength=len(starts) * n_types).reshape(-1, n_types)
    return np.hstack([density, counts * ~has_cell[:, None]])


def _on_grids(atoms: _Atoms, has_cell: NDArray[np.bool_], spacing: float) -> tuple[Floats, Ints, Floats]:
    """Return the fractional positions (3, atoms), and each frame's nodes per axis and its volume.

    A frame without a cell gets one with room around its atoms.
    """
    starts = np.cumsum(atoms.sizes) - atoms.sizes
    lowest = np.minimum.reduceat(atoms.coord, starts)
    extent = np.maximum.reduceat(atoms.coord, starts) - lowest
    around = spacing * (np.ceil(extent / spacing) + 1)
    boxes = np.where(has_cell[:, None, None], atoms.boxes, around[:, None] * np.eye(3))
    inverses = np.linalg.inv(boxes)
    heights = 1 / np.linalg.norm(inverses, axis=1)
    nodes = np.clip(np.round(heights / spacing), 1, _MOST_NODES).astype(np.int64)
    x, y, z = atoms.coord.T - np.repeat(lowest.T, atoms.sizes, axis=1)
    rows = np.repeat(inverses.transpose(1, 2, 0), atoms.sizes, axis=2)
    fractions = x * rows[0] + y * rows[1] + z * rows[2]
    return fractions - np.floor(fractions), nodes, np.abs(np.linalg.det(boxes))
