"""The labels of a batch as tensors, whose form depends only on the loss and never on the data.

Every label that the loss reads is present, and a mask says which of its rows count. So one compiled program
serves frames with any labels. Rows for atoms are in the order of the graph's atoms.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.data.system import Frame
from dptrain.graph.graph import Batch
from dptrain.graph.structure import Floats, Ints
from dptrain.targets import Label, Target


class Labels(NamedTuple):
    """The labels of a batch, each with a row for every frame or for every atom.

    There are more frames than the batch has. The last takes the atoms that only pad the graph.

    Attributes:
        frame: (atoms,) the frame of each atom.
        sizes: (frames,) the number of atoms that count in each frame, and at least 1.
        values: (rows, ...) by the label's name. Where a frame lacks it, a target is 0 and a factor is 1.
        masks: (rows,) by the label's name: 1 for the rows that count, and else 0.
        weights: (rows,) by the target's name: the data's weight of each row in the loss.
    """

    frame: Tensor
    sizes: Tensor
    values: dict[str, Tensor]
    masks: dict[str, Tensor]
    weights: dict[str, Tensor]

    def flatten(self) -> list[Tensor]:
        """Return all tensors. The first axis of each changes size from batch to batch."""
        return [self.frame, self.sizes, *self.values.values(), *self.masks.values(), *self.weights.values()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Labels":
        """Return labels of the same form that hold other tensors, given in the order of `flatten`."""
        rest = iter(tensors)

        def like(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: next(rest) for name in named}

        return Labels(next(rest), next(rest), like(self.values), like(self.masks), like(self.weights))

    def sum_frames(self, values: Tensor) -> Tensor:
        """Add up (atoms, ...) over each frame."""
        return values.new_zeros(self.sizes.shape[0], *values.shape[1:]).index_add(0, self.frame, values)


class _Rows(NamedTuple):
    """Where the rows of the frames' labels go, for the labels of atoms or for those of frames.

    Attributes:
        length: The number of rows, with those that pad.
        places: For each frame, the indices of its rows.
        counted: For each frame, which of its rows count.
    """

    length: int
    places: Sequence[Ints | slice]
    counted: Sequence[NDArray[np.bool_] | bool]


def collate_labels(
    frames: Sequence[Frame],
    batch: Batch,
    labels: Sequence[Label],
    counted_types: NDArray[np.bool_],
    n_rows: int,
) -> Labels:
    """Join the labels of the frames that `batch` begins with.

    A frame counts only in the labels that it has.

    Args:
        labels: Those that the loss reads.
        counted_types: (types,) false for the types whose atoms count in no label.
        n_rows: The number of rows for frames, which is more than there are.
    """
    position = batch.position.numpy()
    frame_of_atom = np.full(len(batch.graph.atype), n_rows - 1)
    sizes = np.ones(n_rows)
    places = []
    counted_atoms = []
    has_counted_atoms = []
    start = 0
    for index, frame in enumerate(frames):
        counted = counted_types[frame.structure.atype]
        place = position[start : start + len(counted)]
        start += len(counted)
        n_counted = int(np.count_nonzero(counted))
        frame_of_atom[place] = index
        sizes[index] = max(n_counted, 1)
        places.append(place)
        counted_atoms.append(counted)
        has_counted_atoms.append(bool(n_counted))
    atom_rows = _Rows(len(frame_of_atom), places, counted_atoms)
    frame_rows = _Rows(n_rows, [slice(index, index + 1) for index in range(len(frames))], has_counted_atoms)

    collated = Labels(torch.from_numpy(frame_of_atom), torch.from_numpy(sizes), {}, {}, {})
    for label in labels:
        value, mask, weight = _collate(label, frames, atom_rows if label.per_atom else frame_rows)
        collated.values[label.name] = torch.from_numpy(value)
        collated.masks[label.name] = torch.from_numpy(mask)
        if isinstance(label, Target):
            collated.weights[label.name] = torch.from_numpy(weight)
    return collated


def _collate(label: Label, frames: Sequence[Frame], rows: _Rows) -> tuple[Floats, Floats, Floats]:
    """Return the values, the mask and the weights of one label."""
    value = np.full((rows.length, *label.shape), 0.0 if isinstance(label, Target) else 1.0)
    mask = np.zeros(rows.length)
    weight = np.ones(rows.length)
    for frame, place, counted in zip(frames, rows.places, rows.counted, strict=True):
        if label.name in frame.labels:
            value[place] = np.reshape(frame.labels[label.name], (-1, *label.shape))
            mask[place] = counted
        if label.name in frame.weights:
            weight[place] = frame.weights[label.name]
    return value, mask, weight
