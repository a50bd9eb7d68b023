"""How much padding a batch gets: rounding its sizes up, and keeping dense frames apart from sparse ones.

Both depend on the batch alone, not on the batches before it, so a run that resumes repeats them.
"""

from collections.abc import Sequence

import numpy as np

from dptrain.graph.edges import Edges
from dptrain.graph.graph import GraphSpec
from dptrain.graph.structure import BORDER, Ints

# The widths from which a padded list by type chooses.
PADDED_WIDTHS = (8, 16, 32, 48, 64)
# Sizes are rounded to this many leading bits, which gives four steps to each doubling.
_LEADING_BITS = 3
_LEAST_STEP = 8

# A further part costs a further call of the model, so it must save this share of the slots, and this many.
_LEAST_SHARE_SAVED = 1 / 3
_LEAST_SLOTS_SAVED = 8192


def round_up(size: int) -> int:
    """Return the least of 8, 16, 24, ..., 64, 80, 96, 112, 128, 160, ... that is at least `size`.

    Above 32, that adds less than a quarter, and about a tenth on average.
    """
    step = max(_LEAST_STEP, 2 ** size.bit_length() >> _LEADING_BITS)
    return max(step, -(-size // step) * step)


def split_frames(found: Sequence[Edges], n_atoms: Sequence[int], spec: GraphSpec) -> list[list[int]]:
    """Divide the frames of a batch, by their indices, so that no dense frame pads the rows of many atoms.

    An ordinary batch stays whole. So does every batch of a model whose atoms get rows as they need them.

    Args:
        found: The edges of each frame.
        n_atoms: The number of atoms in each frame.
    """
    with_one_row = [each for each in spec.neighbor_lists.values() if not (each.by_type or each.angles)]
    if len(found) == 1 or not with_one_row:
        return [list(range(len(found)))]
    longest = max(with_one_row, key=lambda list_spec: list_spec.rcut)
    widths = []
    for edges in found:
        width = int(np.bincount(edges.center[edges.distance <= longest.rcut + BORDER]).max(initial=0))
        widths.append(min(width, longest.capacity) if spec.truncate else width)
    return split_by_padding(n_atoms, widths)


def split_by_padding(
    n_atoms: Sequence[int], widths: Sequence[int], max_slots: int | None = None
) -> list[list[int]]:
    """Divide frames into few parts with little padding, and return the sorted indices of each part.

    A part has as many slots as its atoms times its greatest width.

    Args:
        n_atoms: The number of atoms in each frame.
        widths: The most neighbours of an atom in each frame.
        max_slots: If given, only a part of a single frame has more slots than this.
    """
    sizes = np.array(n_atoms)
    needs = np.maximum(widths, 1)
    parts = _split_where_it_pays(np.argsort(needs, kind="stable"), sizes, needs)
    if max_slots is not None:
        parts = [piece for part in parts for piece in _split_to_fit(part, sizes, needs, max_slots)]
    return [sorted(part.tolist()) for part in parts]


def _split_where_it_pays(frames: Ints, n_atoms: Ints, widths: Ints) -> list[Ints]:
    """Cut frames, which are sorted by width, where that saves most slots, and so on in both halves."""
    atoms_so_far = np.cumsum(n_atoms[frames])
    widest = widths[frames[-1]]
    saved = atoms_so_far * (widest - widths[frames])
    if saved.max() < max(_LEAST_SLOTS_SAVED, _LEAST_SHARE_SAVED * atoms_so_far[-1] * widest):
        return [frames]
    halves = np.split(frames, [saved.argmax() + 1])
    return [part for half in halves for part in _split_where_it_pays(half, n_atoms, widths)]


def _split_to_fit(frames: Ints, n_atoms: Ints, widths: Ints, max_slots: int) -> list[Ints]:
    """Cut frames, which are sorted by width, before each that would take its part above `max_slots`."""
    cuts = []
    atoms_in_part = 0
    for place, frame in enumerate(frames):
        if atoms_in_part and (atoms_in_part + n_atoms[frame]) * widths[frame] > max_slots:
            cuts.append(place)
            atoms_in_part = 0
        atoms_in_part += n_atoms[frame]
    return np.split(frames, cuts)
