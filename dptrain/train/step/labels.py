"""A batch's labels as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.data.frame import Frame
from dptrain.graph.graph import send

_PER_FRAME = ("energy", "virial")


class Label(NamedTuple):
    """`value` has a row for each frame or atom. `weight` is 1 for the rows that count, and else 0."""

    value: Tensor
    weight: Tensor


class Labels(NamedTuple):
    """The labels that any frame of a batch has.

    Attributes:
        sizes: (frames,) the atoms that count in each frame.
        factors: What multiplies each row's term in the loss, for the labels that some frame has weighted.
    """

    named: dict[str, Label]
    sizes: Tensor
    factors: dict[str, Tensor]

    def to(self, device: torch.device) -> "Labels":
        named = {name: Label(*(send(part, device) for part in label)) for name, label in self.named.items()}
        factors = {name: send(factor, device) for name, factor in self.factors.items()}
        return Labels(named, send(self.sizes, device), factors)


def collate_labels(frames: Sequence[Frame], excluded_types: Sequence[int]) -> Labels:
    """A frame counts only in the labels that it has, and atoms of the excluded types in none."""
    counted = [~np.isin(frame.structure.atype, excluded_types) for frame in frames]
    sizes = np.array([each.sum() for each in counted], np.float64)
    named = {}
    for name, sample in {name: value for frame in frames for name, value in frame.labels.items()}.items():
        values, weights = [], []
        for frame, atoms in zip(frames, counted, strict=True):
            rows, shape = (
                (np.array([atoms.any()]), sample.shape) if name in _PER_FRAME else (atoms, sample.shape[1:])
            )
            value = frame.labels.get(name)
            values.append(
                np.zeros((len(rows), *shape)) if value is None else np.reshape(value, (len(rows), *shape))
            )
            weights.append(rows * float(value is not None))
        if (weight := np.concatenate(weights)).any():
            named[name] = Label(torch.from_numpy(np.concatenate(values)), torch.from_numpy(weight))
    return Labels(named, torch.from_numpy(np.maximum(sizes, 1)), _factors(frames))


def _factors(frames: Sequence[Frame]) -> dict[str, Tensor]:
    """Spread the frames' weights over the rows of their labels."""
    n_atoms = [len(frame.structure.atype) for frame in frames]
    factors = {}
    for name in {name for frame in frames for name in frame.weights}:
        by_frame = np.array([frame.weights.get(name, 1.0) for frame in frames], np.float64)
        factors[name] = torch.from_numpy(by_frame if name in _PER_FRAME else by_frame.repeat(n_atoms))
    return factors
