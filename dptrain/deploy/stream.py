"""Passing the frames of a system through models, a few at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from dptrain.data.system import Frame, System
from dptrain.deploy.predictor import Output, Predictor
from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.structure import Ints, Structure

_FRAMES_IN_MEMORY, _ATOMS_IN_MEMORY = 64, 10_000
# An atom this far from the origin, in Å, has been shot away. Models agree on an atom without neighbours.
_FLOWN = 1e6
# Atoms that are closer than this, in Å, have run through each other. Models saturate there, and may agree.
_OVERLAP = 0.01
# A frame has collapsed if an atom's neighbours are denser than this, in atoms per Å³ (diamond has 0.18), and
# overfill every model's list several times. Attention and angles would take memory by their square.
_COLLAPSED_DENSITY = 1.0
_COLLAPSED_FILL = 3


def evaluated(
    predictors: Sequence[Predictor],
    system: System,
    order: Ints | None = None,
    *,
    atom_virial: bool = False,
    descriptor: bool = False,
) -> Iterator[tuple[Frame, list[Output]]]:
    """Yield each frame, or those of `order`, with what each model gives for it."""
    order = np.arange(system.n_frames) if order is None else order
    for indices in _portions(system, order):
        frames = system.frames(indices)
        structures = [frame.structure for frame in frames]
        results = [
            each.evaluate(structures, atom_virial=atom_virial, descriptor=descriptor) for each in predictors
        ]
        for frame, *outputs in zip(frames, *results, strict=True):
            yield frame, outputs


def evaluated_where_sound(
    predictors: Sequence[Predictor], system: System
) -> Iterator[tuple[Frame, list[Output]] | UserError]:
    """Yield each frame with what each model gives for it or, if the frame has blown up, what is wrong."""
    for indices in _portions(system, np.arange(system.n_frames)):
        yield from _sound_or_not(predictors, system, indices)


def _portions(system: System, order: Ints) -> Iterator[list[int]]:
    step = min(_FRAMES_IN_MEMORY, math.ceil(_ATOMS_IN_MEMORY / system.n_atoms))
    # Only on a terminal, and only for a system that takes a while.
    with tqdm(total=len(order), unit="frame", disable=None, leave=False, delay=2) as bar:
        for start in range(0, len(order), step):
            indices = order[start : start + step].tolist()
            yield indices
            bar.update(len(indices))


def _sound_or_not(
    predictors: Sequence[Predictor], system: System, indices: list[int]
) -> Sequence[tuple[Frame, list[Output]] | UserError]:
    """Evaluate the frames together, and one by one if any of them fails."""
    try:
        frames = system.frames(indices)
        structures = [frame.structure for frame in frames]
        found = [_edges_if_sound(structure, predictors) for structure in structures]
        results = []
        for each in predictors:
            own = [edges.select(edges.distance <= each.rcut) for edges in found]
            results.append(list(each.evaluate(structures, edges=own)))
    except UserError as error:
        if isinstance(error.__cause__, OSError):  # the disk has failed, and not the frame
            raise
        if len(indices) == 1:
            return [UserError(str(error))]  # without the traceback, which holds the frame's edges
    else:
        return [(frame, outputs) for frame, *outputs in zip(frames, *results, strict=True)]
    return [result for index in indices for result in _sound_or_not(predictors, system, [index])]


def _edges_if_sound(structure: Structure, predictors: Sequence[Predictor]) -> Edges:
    """Return the edges within the longest cutoff. Refuse a frame that has exploded or collapsed."""
    if (farthest := np.abs(structure.coord).max()) >= _FLOWN:
        raise UserError(f"{structure.origin} has exploded: a coordinate is {farthest:.2g} Å.")
    rcut = max(each.rcut for each in predictors)
    edges = find_edges(structure, rcut)
    if (shortest := edges.distance.min(initial=np.inf)) < _OVERLAP:
        raise UserError(f"{structure.origin}: two atoms are only {shortest:.2g} Å apart.")
    capacity = max(each.model.graph_spec.main_list.capacity for each in predictors)
    most = np.bincount(edges.center).max(initial=0)
    if most > max(_COLLAPSED_DENSITY * 4 / 3 * np.pi * rcut**3, _COLLAPSED_FILL * capacity):
        raise UserError(f"{structure.origin} has collapsed: an atom has {most} neighbours within {rcut:g} Å.")
    return edges
