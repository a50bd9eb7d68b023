"""Passing the frames of a system through models, a few at a time.

`evaluate_frames` stops at a frame that cannot be evaluated. `evaluate_trajectory` is for the output of
molecular dynamics, where some frames may have blown up: it says what is wrong with those, and goes on.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from dptrain.data.system import Frame, System, frame_chunks, together_or_alone
from dptrain.deploy.predictor import AnyPredictor, Output, Predictor, Result
from dptrain.errors import UserError
from dptrain.graph.neighbor_list import NeighborList, find_neighbors
from dptrain.graph.structure import Ints, Structure
from dptrain.model.device import is_out_of_memory

# An atom this far from the origin, in Å, has been shot away. Models agree on an atom without neighbours.
_EXPLODED_COORDINATE = 1e6
# A frame without any edge, after frames with edges, has exploded if it has this many atoms. Scans of dimers
# and trimers go beyond the cutoff on purpose.
_FEWEST_SCATTERED_ATOMS = 4
# Atoms that are closer than this, in Å, have run through each other. Models saturate there, and may agree.
_OVERLAP_DISTANCE = 0.01
# A frame has collapsed if an atom's neighbours are denser than this, in atoms per Å³ (diamond has 0.18), and
# overfill every model's list several times. Attention and angles would take memory by their square.
_COLLAPSED_DENSITY = 1.0
_COLLAPSED_FILL = 3


class EvaluatedFrame(NamedTuple):
    """A frame, what each model gives for it, and whether any of its atoms has a neighbour."""

    frame: Frame
    outputs: list[Output]
    has_edges: bool


def evaluate_frames(
    predictor: AnyPredictor[Result],
    system: System,
    order: Ints | None = None,
    *,
    atom_virial: bool = False,
    descriptor: bool = False,
) -> Iterator[tuple[Frame, Result]]:
    """Yield each frame of the system, or those that `order` lists, with what the model gives for it."""
    if order is None:
        order = np.arange(system.n_frames)
    for indices in _chunks_with_progress(predictor, system, order):
        frames = system.frames(indices)
        structures = [frame.structure for frame in frames]
        outputs = predictor.evaluate(structures, atom_virial=atom_virial, descriptor=descriptor)
        yield from zip(frames, outputs, strict=True)


def evaluate_trajectory(
    predictors: Sequence[Predictor], system: System
) -> Iterator[EvaluatedFrame | UserError]:
    """Yield each frame with what each model gives for it or, if the frame has blown up, what is wrong."""
    had_edges = False
    for indices in _chunks_with_progress(predictors[0], system, np.arange(system.n_frames)):
        for result in together_or_alone(partial(_evaluate_together, predictors, system), indices):
            if isinstance(result, UserError):
                if is_fault_of_machine(result):
                    raise result
                yield UserError(str(result))  # without the traceback, which holds the frame's list
            elif had_edges and _is_scattered(result):
                origin = result.frame.structure.origin
                yield UserError(f"{origin} has exploded: no atom has a neighbour any more.")
            else:
                had_edges = had_edges or result.has_edges
                yield result


def is_fault_of_machine(error: UserError) -> bool:
    """Return whether the disk has failed or the memory has run out, which says nothing of the frame."""
    cause = error.__cause__
    return cause is not None and (isinstance(cause, OSError) or is_out_of_memory(cause))


def _is_scattered(evaluated: EvaluatedFrame) -> bool:
    """Return whether a frame of several atoms has only lone ones, on whose zero forces all models agree."""
    return not evaluated.has_edges and len(evaluated.frame.structure.atype) >= _FEWEST_SCATTERED_ATOMS


def _chunks_with_progress(predictor: AnyPredictor[Any], system: System, order: Ints) -> Iterator[list[int]]:
    """Yield `order` in chunks. A bar shows the progress, on a terminal and once two seconds have passed."""
    with tqdm(total=len(order), unit="frame", disable=None, leave=False, delay=2) as bar:
        for indices in frame_chunks(order, system.n_atoms, predictor.memory.chunk_atoms):
            yield indices
            bar.update(len(indices))


def _evaluate_together(
    predictors: Sequence[Predictor], system: System, indices: Sequence[int]
) -> list[EvaluatedFrame]:
    """Run every model on the frames, with one neighbour search for all the models."""
    frames = system.frames(indices)
    structures = [frame.structure for frame in frames]
    found = [checked_neighbors(structure, predictors) for structure in structures]
    outputs_of_models = [list(predictor.evaluate(structures, neighbors=found)) for predictor in predictors]
    return [
        EvaluatedFrame(frame, outputs, has_edges=neighbors.width > 0)
        for frame, neighbors, *outputs in zip(frames, found, *outputs_of_models, strict=True)
    ]


def checked_neighbors(structure: Structure, predictors: Sequence[AnyPredictor[Any]]) -> NeighborList:
    """Return the list up to the longest cutoff. Refuse a frame that has exploded or collapsed."""
    farthest = np.abs(structure.coord).max()
    if farthest >= _EXPLODED_COORDINATE:
        raise UserError(f"{structure.origin} has exploded: a coordinate is {farthest:.2g} Å.")

    rcut = max(predictor.rcut for predictor in predictors)
    neighbors = find_neighbors(structure, rcut)
    if neighbors.shortest < _OVERLAP_DISTANCE:
        raise UserError(f"{structure.origin}: two atoms are only {neighbors.shortest:.2g} Å apart.")

    capacity = max(predictor.model.graph_spec.expected_neighbors for predictor in predictors)
    most = neighbors.width
    if most > max(_COLLAPSED_DENSITY * 4 / 3 * np.pi * rcut**3, _COLLAPSED_FILL * capacity):
        raise UserError(f"{structure.origin} has collapsed: an atom has {most} neighbours within {rcut:g} Å.")
    return neighbors
