"""The lessons of each step for one rank, made ahead of time where there are cores to spare."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dptrain.config.loss import LossConfig
from dptrain.data.orders import TASKS, generator
from dptrain.data.sampling import BatchGroups, Draw, Position
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.graph import Batch
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Structure
from dptrain.model.potential import Potential
from dptrain.model.retype import narrowed
from dptrain.train.loss import Labels, Loss, collate_labels


class LabelledBatch(NamedTuple):
    """A batch as tensors, with its labels.

    Attributes:
        head: What is to learn from it.
        counts: For each term of the loss, the frames or atoms that count in it.
        survey: Of these frames, if it was asked for.
    """

    head: "Head"
    batch: Batch
    labels: Labels
    frames: Sequence[Frame]
    counts: list[float]
    survey: NeighborStats | None

    def on_device(self) -> "LabelledBatch":
        device = self.head.model.device
        if device.type == "cpu":
            return self
        return self._replace(batch=self.batch.to(device), labels=self.labels.to(device))


class Head:
    """A task's model and loss, for which lessons are made.

    Attributes:
        view: What computes: the model or, given the `types` that the data has, a view with only those.
        weights: Those that are trained.
    """

    def __init__(self, model: Potential, loss: LossConfig, types: Sequence[int] | None = None) -> None:
        self.model, self.loss = model, Loss(loss)
        self.view = model if types is None else narrowed(model, types)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        if not self.weights:
            raise UserError(
                "There is nothing to train: trainable is false for the descriptor and the fitting net."
            )
        self._types = None if types is None else np.array(types)

    def lesson(self, frames: Sequence[Frame], *, surveyed: bool = False) -> LabelledBatch:
        """On the host. It reads no weight, so any thread may call it."""
        config = self.model.config
        structures = [frame.structure for frame in frames]
        found = [find_edges(structure, self.view.graph_spec.lists[0].rcut) for structure in structures]
        survey = NeighborStats() if surveyed else None
        for structure, edges in zip(structures, found, strict=True):
            if survey is not None:
                survey.add(structure, config.descriptor.neighbor_lists(), len(config.type_map), edges)
        labels = collate_labels(frames, config.atom_exclude_types)
        return LabelledBatch(
            self, self.batch(structures, found), labels, frames, self.loss.counts(labels), survey
        )

    def batch(self, structures: Sequence[Structure], found: Sequence[Edges] | None = None) -> Batch:
        """For the view, on the host."""
        return build_batch([self._renumbered(each) for each in structures], self.view.graph_spec, found=found)

    def _renumbered(self, structure: Structure) -> Structure:
        if self._types is None:
            return structure
        if not np.isin(structure.atype, self._types).all():
            raise UserError(f"{structure.origin} has an element that the data lacked when this job began.")
        return replace(structure, atype=np.searchsorted(self._types, structure.atype))


class TaskStream(NamedTuple):
    """A task's batches, how they become lessons, and the chance that a step takes them."""

    groups: BatchGroups
    make: Callable[[Sequence[Frame]], LabelledBatch]
    share: float

    def lessons(self, draws: Sequence[Draw]) -> list[LabelledBatch]:
        return [self.make(draw.read()) for draw in draws]


class LoaderState(NamedTuple):
    """How many tasks have been drawn, which decides the next, and where each is in its data."""

    turns: int
    positions: dict[str, Position]


class PendingStep(NamedTuple):
    """A step's task, a function that gives its lessons or raises, and the place after them."""

    task: str
    read: Callable[[], list[LabelledBatch]]
    after: LoaderState


class Loader:
    """Of each group of batches, makes those in `own` into lessons, in `workers` threads or on demand.

    Attributes:
        place: That of the next step. Lessons made ahead do not count.
    """

    def __init__(
        self, supplies: Mapping[str, TaskStream], own: slice, workers: int, seed: int, turns: int
    ) -> None:
        self._supplies, self._own, self._seed, self._names = supplies, own, seed, sorted(supplies)
        self.place = self._furthest = LoaderState(
            turns, {name: each.groups.position() for name, each in supplies.items()}
        )
        self._pool, self._depth = ThreadPoolExecutor(workers) if workers else None, 1 + 2 * workers
        self._ahead: deque[PendingStep] = deque()

    def take(self) -> PendingStep:
        """`place` stays as it is until the caller, having used the lessons, sets it."""
        while len(self._ahead) < self._depth:
            turns, positions = self._furthest
            supply = self._supplies[task := self._choose(turns)]
            work = partial(supply.lessons, next(supply.groups)[self._own])
            self._furthest = LoaderState(turns + 1, positions | {task: supply.groups.position()})
            read = work if self._pool is None else self._pool.submit(work).result
            self._ahead.append(PendingStep(task, read, self._furthest))
        return self._ahead.popleft()

    def _choose(self, turn: int) -> str:
        if len(self._names) == 1:
            return self._names[0]
        shares = np.array([self._supplies[name].share for name in self._names])
        return self._names[generator(self._seed, TASKS, turn).choice(len(shares), p=shares)]
