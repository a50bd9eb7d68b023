"""A task of a run: its model, loss and data, and the batches that are made for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.config.input import Input, task_suffix
from dptrain.data.sampling import BatchGroups, Draw, Sampler, order_state, resume_order
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.formats.run_state import TaskState
from dptrain.graph.build import build_batch
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.graph import Batch
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.padding import split_frames
from dptrain.graph.structure import crop
from dptrain.model.gradients import GradientLayout
from dptrain.model.loss import Loss
from dptrain.model.objective import LabelledGraph, Objective, Outputs
from dptrain.model.potential import Potential
from dptrain.model.retype import narrowed
from dptrain.train.datasets import TaskData, count_structure
from dptrain.train.parcel import Parcel

log = logging.getLogger(__name__)

# Unless the input says otherwise, a row of the learning curve is measured on up to this many atoms for each
# step since the last row. The second number bounds them.
_CURVE_ATOMS_PER_STEP = 4
_MOST_CURVE_ATOMS = 10_000

BatchErrors = dict[str, Tensor]
"""The errors of a batch, on the device, under the names of the learning curve's columns."""
MeanErrors = dict[str, float]
"""The same errors as numbers, averaged over some batches."""


class LabelledBatch(NamedTuple):
    """A batch as tensors on the host, with its labels.

    Attributes:
        task: The task that is to learn from it.
        inputs: Its graph, and the way back from that to its frames.
        tensors: All that the task's objective reads.
        parcel: The same in one buffer, if the model is on a GPU.
        counts: For each term of the loss, how many frames or atoms count in it.
        neighbor_stats: Those of its frames, if they were asked for.
    """

    task: "Task"
    inputs: Batch
    tensors: LabelledGraph
    parcel: Parcel | None
    frames: Sequence[Frame]
    counts: list[float]
    neighbor_stats: NeighborStats | None

    @property
    def has_labels(self) -> bool:
        """Whether any frame counts in any term of the loss."""
        return any(self.counts)

    def shares_of(self, total_counts: Sequence[float]) -> list[float]:
        """Return its share of each term's count in a larger batch, of which it is a part."""
        return [count / (total or 1) for count, total in zip(self.counts, total_counts, strict=True)]

    def on_device(self) -> LabelledGraph:
        """Return `tensors` on the model's device, without waiting for the copy."""
        if self.parcel is None:
            return self.tensors
        buffer = self.parcel.buffer.to(self.task.model.device, non_blocking=True)
        return self.tensors.with_tensors(self.parcel.unpack(buffer))


class BatchRequest(NamedTuple):
    """The training batches of a step, with all else that decides them and can change during a job."""

    task: "Task"
    draws: Sequence[Draw]
    count_neighbors: bool
    padded: bool

    def make_batches(self, *, with_parcel: bool = True) -> list[LabelledBatch]:
        """Read the frames, and pack them with `Task.make_parts`."""
        options = {"count_neighbors": self.count_neighbors, "padded": self.padded, "with_parcel": with_parcel}
        return [part for draw in self.draws for part in self.task.make_parts(draw.read(), **options)]


@dataclass(frozen=True)
class ErrorAverages:
    """Averages each error over the batches that have it. The sums stay on the device until they are read.

    Attributes:
        sums: The weighted sum of each error, and the sum of its weights.
    """

    sums: Mapping[str, tuple[Tensor | float, float]] = field(default_factory=dict)

    def including(self, errors: BatchErrors, weight: float = 1.0) -> "ErrorAverages":
        """Return the averages with one more batch."""
        sums = dict(self.sums)
        for name, error in errors.items():
            # Each operation on an error would cost a GPU a launch in every step.
            weighted = error if weight == 1 else weight * error
            if name in sums:
                total, total_weight = sums[name]
                sums[name] = (total + weighted, total_weight + weight)
            else:
                sums[name] = (weighted, weight)
        return ErrorAverages(sums)

    def means(self) -> MeanErrors:
        return {name: float(total) / weight for name, (total, weight) in self.sums.items()}


class Task:
    """A model with its loss and its data. A run has one task for each head.

    Attributes:
        config: Its input, with the model's capacities resolved.
        view: The model that computes. It is `model`, or a view of it that has only the types in the data.
        weights: The weights that are trained.
        layout: The buckets in which their gradient comes.
        objective: The view with the loss.
        pads_batches: Whether the sizes of its training batches are rounded up, for CUDA graphs.
        training, validation: The samplers of its data.
        share: The chance that a step belongs to this task.
        neighbor_stats: Those of the training frames that have been counted so far.
        is_fully_counted: Whether those are all the frames.
        groups: The training batches that have not been drawn yet, those of a step at a time.
        position: Where the next step is in the training data. Batches that were made ahead do not count.
        n_steps: How many steps it asks for.
        recent_errors: The training errors for the next row of the learning curve.
    """

    def __init__(
        self,
        name: str,
        config: Input,
        model: Potential,
        data: TaskData,
        *,
        neighbor_stats: NeighborStats | None = None,
        types: Sequence[int] | None = None,
        share: float = 1.0,
        batches_per_step: int = 1,
    ) -> None:
        """Make a task that is at the start of its data.

        Args:
            types: The types that the data has, in rising order, if the model is to leave out the others.
            batches_per_step: How many batches all ranks together take in a step.
        """
        self.name = name
        self.config = config
        self.model = model
        self.view = model if types is None else narrowed(model, types)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        if not self.weights:
            raise UserError(
                "There is nothing to train: trainable is false for the descriptor and the fitting net."
            )
        self.layout = GradientLayout(self.weights)
        self.loss = Loss(config.loss, model.config.fitting_net.observable)
        self.objective = Objective(self.view, self.loss, self.layout)
        self.pads_batches = False
        self.training = data.training
        self.validation = data.validation
        self.share = share
        self.neighbor_stats = neighbor_stats or NeighborStats()
        self.recent_errors = ErrorAverages()
        self.groups = BatchGroups(self.training, batches_per_step)
        self.position = self.groups.position()
        self.is_fully_counted = False
        self._types = None if types is None else np.array(types)
        self._batches_per_step = batches_per_step
        self._data_digest = data.digest
        self.n_steps = 0
        self.update_core()

    def request(self, draws: Sequence[Draw]) -> BatchRequest:
        """Ask for training batches, and for their neighbours to be counted unless all frames have been."""
        return BatchRequest(self, draws, count_neighbors=not self.is_fully_counted, padded=self.pads_batches)

    def make_parts(self, frames: Sequence[Frame], **options: bool) -> list[LabelledBatch]:
        """Make a batch as `make_batch` does, in several parts if a dense frame would pad the others."""
        spec = self.view.graph_spec
        found = [find_edges(frame.structure, spec.rcut) for frame in frames]
        parts = split_frames(found, [len(frame.structure.atype) for frame in frames], spec)
        return [
            self.make_batch([frames[index] for index in part], [found[index] for index in part], **options)
            for part in parts
        ]

    def make_batch(
        self,
        frames: Sequence[Frame],
        found: Sequence[Edges] | None = None,
        *,
        count_neighbors: bool = False,
        padded: bool = False,
        with_parcel: bool = True,
    ) -> LabelledBatch:
        """Make a batch on the host. This reads no weight, so a worker may call it.

        Args:
            found: The edges of each frame, if they have been searched already.
            with_parcel: Whether a batch for a GPU gets its parcel, whose pinned memory comes from CUDA.
        """
        found = found or [find_edges(frame.structure, self.view.graph_spec.rcut) for frame in frames]
        stats = None
        if count_neighbors:
            stats = NeighborStats()
            for frame, edges in zip(frames, found, strict=True):
                count_structure(stats, frame.structure, self.model.config, edges)
        renumbered = [self._with_types_of_view(frame) for frame in frames]
        inputs, tensors = self.objective.pack(renumbered, found, padded=padded)
        device = self.model.device
        parcel = Parcel.pack(tensors.flatten(), device) if with_parcel and device.type != "cpu" else None
        return LabelledBatch(self, inputs, tensors, parcel, frames, self.loss.counts(tensors.labels), stats)

    def cropped(self, frames: Sequence[Frame], n_atoms: int) -> list[Frame]:
        """Return about `n_atoms` atoms of these frames, without labels."""
        return [Frame(structure) for structure in crop([frame.structure for frame in frames], n_atoms)]

    def cropped_inputs(self, frames: Sequence[Frame], n_atoms: int) -> Batch:
        """Return the view's inputs for the frames of `cropped`, on the device."""
        structures = [self._with_types_of_view(frame).structure for frame in self.cropped(frames, n_atoms)]
        return build_batch(structures, self.view.graph_spec, self.model.device)

    def loss_factors(self, lr: float, shares: Sequence[float] | None = None) -> Tensor:
        """Return the result of `Loss.factors` for this `lr`, on the host. It is pinned for a GPU."""
        factors = self.loss.factors(lr / self.config.learning_rate.start_lr, shares)
        return factors if self.model.device.type == "cpu" else factors.pin_memory()

    def record_step(self, batches: Sequence[LabelledBatch], errors: BatchErrors) -> None:
        """Note the neighbour counts and the errors of a training step."""
        for batch in batches:
            if batch.neighbor_stats is not None:
                self.neighbor_stats.merge(batch.neighbor_stats)
        earlier = self.recent_errors if self.config.training.disp_avg else ErrorAverages()
        self.recent_errors = earlier.including(errors)

    def update_core(self) -> None:
        """Let the repulsive core, if there is one, pass all the frames that have been counted so far."""
        for model in {self.model, self.view}:
            if model.core is not None:
                model.core.admit(self.neighbor_stats)

    def pop_recent_errors(self) -> MeanErrors:
        """Return the training errors for a row of the learning curve, and begin those of the next row."""
        means = self.recent_errors.means()
        self.recent_errors = ErrorAverages()
        return means

    def validate(self, predict: Callable[[LabelledBatch, Tensor], Outputs], lr: float) -> MeanErrors | None:
        """Return the errors for a row of the learning curve, or None if there is no validation data.

        Every row is measured on the same frames.
        """
        if self.validation is None:
            return None
        self.update_core()
        averages = ErrorAverages()
        for draws in self._curve_draws(self.validation):
            batches = [draw.read() for draw in draws]
            parts = [part for frames in batches for part in self.make_parts(frames) if part.has_labels]
            if parts:
                counts = [sum(of_term) for of_term in zip(*(part.counts for part in parts), strict=True)]
                sums = [predict(part, self.loss_factors(lr, part.shares_of(counts))).sums for part in parts]
                errors = self.loss.errors(torch.stack(sums).sum(0), counts)
                sizes = [len(frame.structure.atype) for frames in batches for frame in frames]
                averages = averages.including(errors, weight=sum(sizes) / len(sizes))
        return averages.means()

    def _curve_draws(self, validation: Sampler) -> list[list[Draw]]:
        """Return the batches of the learning curve. The errors of each inner list are pooled."""
        options = self.config.training
        assert options.validation_data is not None
        if (n_batches := options.validation_data.numb_btch) is not None:
            validation.seek(0)
            return [[validation.draw()] for _ in range(n_batches)]
        most_atoms = min(_CURVE_ATOMS_PER_STEP * options.disp_freq, _MOST_CURVE_ATOMS)
        return [list(validation.spread_batches(most_atoms))]

    def state_dict(self) -> TaskState:
        sums = self.recent_errors.sums
        return TaskState(
            input=stored_input(self.config),
            data=self._data_digest,
            surveyed=self.is_fully_counted,
            n_steps=self.n_steps,
            training_order=order_state(self.training, self.position),
            recent_errors={name: (float(total), weight) for name, (total, weight) in sums.items()},
        )

    def load_state_dict(self, state: TaskState) -> None:
        self._data_digest = state["data"]
        self.is_fully_counted = state["surveyed"]
        self.n_steps = state["n_steps"]
        self.recent_errors = ErrorAverages(state["recent_errors"])
        self.groups, is_same_order = resume_order(
            self.training, state["training_order"], self._batches_per_step
        )
        self.position = self.groups.position()
        if not is_same_order:
            whose = task_suffix(self.name)
            log.info(f"The training data{whose} or its batch sizes have changed, so its order starts afresh.")

    def _with_types_of_view(self, frame: Frame) -> Frame:
        if self._types is None:
            return frame
        structure = frame.structure
        if not np.isin(structure.atype, self._types).all():
            raise UserError(f"{structure.origin} has an element that the data lacked when this job began.")
        renumbered = replace(structure, atype=np.searchsorted(self._types, structure.atype))
        return replace(frame, structure=renumbered)


def stored_input(config: Input) -> dict[str, Any]:
    """Return a task's input as its state holds it. The model's section is stored with the weights."""
    return config.model_dump(mode="json", exclude={"model"})
