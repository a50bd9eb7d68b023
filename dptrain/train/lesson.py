"""A batch, made ready to learn from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dptrain.data.frame import Frame
from dptrain.graph.build import build_batch
from dptrain.graph.edges import find_edges
from dptrain.graph.graph import Batch
from dptrain.graph.survey import Survey
from dptrain.model.potential import Potential
from dptrain.train.labels import Labels, collate_labels
from dptrain.train.loss import Loss


class Lesson(NamedTuple):
    """A batch as tensors, with its labels.

    Attributes:
        counts: For each term of the loss, the frames or atoms that count in it.
        survey: Of these frames, if it was asked for.
    """

    batch: Batch
    labels: Labels
    frames: Sequence[Frame]
    counts: list[float]
    survey: Survey | None

    def to(self, device: torch.device) -> "Lesson":
        if device.type == "cpu":
            return self
        return self._replace(batch=self.batch.to(device), labels=self.labels.to(device))


def make_lesson(frames: Sequence[Frame], model: Potential, loss: Loss, *, surveyed: bool = False) -> Lesson:
    """On the host. It reads no weight, so any thread may call it."""
    config, spec = model.config, model.graph_spec
    structures = [frame.structure for frame in frames]
    found = [find_edges(structure, spec.lists[0].rcut) for structure in structures]
    survey = Survey() if surveyed else None
    for structure, edges in zip(structures, found, strict=True):
        if survey is not None:
            survey.add(structure, config.descriptor.neighbor_lists(), spec.n_types, edges)
    labels = collate_labels(frames, config.atom_exclude_types)
    return Lesson(build_batch(structures, spec, found=found), labels, frames, loss.counts(labels), survey)
