"""A training run: its state, and the step that advances it."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dptrain.config.input import Input, Plan
from dptrain.config.multi_task import of_task
from dptrain.data.sampling import Position, Sampler, order_state
from dptrain.data.system import Frame, exclusion
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.train.distributed import Ranks, SharedError
from dptrain.train.early_stopping import BestTracker
from dptrain.train.loader import Head, LabelledBatch, Loader, LoaderState
from dptrain.train.optim import AsyncScalar, Schedule
from dptrain.train.step import Errors, TrainStep


class Averages:
    """Each error is averaged over the batches that have it. Sums stay on the device until they are read."""

    def __init__(self, state: Mapping[str, tuple[Tensor | float, float]] | None = None) -> None:
        self._sums: dict[str, tuple[Tensor | float, float]] = dict(state or {})

    def add(self, errors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        for name, value in errors.items():
            total, count = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + weight * value, count + weight

    def copy(self) -> "Averages":
        return Averages(self._sums)

    def clear(self) -> None:
        self._sums.clear()

    def means(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self._sums.items()}

    def state(self) -> dict[str, tuple[float, float]]:
        return {name: (float(total), count) for name, (total, count) in self._sums.items()}


@dataclass
class Task:
    """A head with its data.

    Attributes:
        config: Its input, with the model's capacities resolved.
        share: The chance that a step is its.
        facts: What checkpoints record of it and no step changes; see `setup/fresh.py`.
        recent: The training errors for the next row of the learning curve.
    """

    config: Input
    head: Head
    training: Sampler
    validation: Sampler | None
    share: float
    survey: NeighborStats
    facts: dict[str, Any]
    recent: Averages

    def validate(self, learner: TrainStep, rate: float) -> dict[str, float] | None:
        """The errors of the next few validation batches."""
        data = self.config.training.validation_data
        if self.validation is None or data is None:
            return None
        errors = Averages()
        for _ in range(data.numb_btch):
            frames = self.validation.next_batch()
            n_atoms = sum(len(frame.structure.atype) for frame in frames) / len(frames)
            errors.add(learner.errors(self.head.lesson(frames).on_device(), rate), weight=n_atoms)
        return errors.means()

    def state(self, position: Position, ranks: Ranks) -> dict[str, Any]:
        """Only the leading rank's has the place in the validation data."""
        for other in [] if self.facts["surveyed"] else ranks.collect(asdict(self.survey)):
            self.survey.merge(NeighborStats(**other))
        return self.facts | {
            "input": self.config.model_dump(mode="json", exclude={"model"}),
            "training_order": order_state(self.training, position),
            "validation_order": {} if self.validation is None else self.validation.state(),
            "recent_errors": self.recent.state(),
        }


_LISTED = 8


class NotFiniteError(SharedError):
    """A loss, a gradient or a prediction is not finite."""


def not_finite(
    step: int,
    task: str,
    frames: Sequence[Frame],
    finite: Sequence[bool],
    ranks: Ranks,
    known: Mapping[str, list[int]],
) -> NotFiniteError:
    """Given which of this rank's `frames` are `finite` alone, return the error that all ranks raise.

    `known` is the input's `exclude_frames`.
    """
    tried = [
        (*frame.source, frame.structure.origin, fine) for frame, fine in zip(frames, finite, strict=True)
    ]
    everyone = [each for part in ranks.collect(tried) for each in part]
    blamed = [each for each in everyone if not each[3]] or everyone
    excluded = {name: list(indices) for name, indices in known.items()}
    for system, index, *_ in blamed:
        excluded.setdefault(system, []).append(index)
    listed = ", ".join(each[2] for each in blamed[:_LISTED]) + ", ..." * (len(blamed) > _LISTED)
    return NotFiniteError(
        f"In step {step}, the loss or its gradient is not finite on {listed}. "
        "It has not reached the weights.\n"
        "Look for atoms that almost touch or for wrong labels there. To go on without these frames, set\n"
        f"  {exclusion(excluded)}\n"
        f"in {of_task(task, 'training.training_data')} and run the same command. If the frames are sound, "
        "lower learning_rate.start_lr or set training.gradient_max_norm, and continue with --restart."
    )


class StepInput(NamedTuple):
    """What the ranks have agreed on before a step.

    Attributes:
        lessons: This rank's.
        totals: The sum of the `counts` of all ranks' lessons.
        after: The place in the data once they are used.
        wishes: The largest that any rank had of each.
    """

    task: str
    lessons: list[LabelledBatch]
    totals: list[float]
    after: LoaderState
    wishes: list[float]


class _Unsettled(NamedTuple):
    """A step whose verdict has not been read, and what it takes to go back to before it."""

    verdict: AsyncScalar
    step: int
    before: LoaderState
    turn: StepInput
    recent: dict[str, Averages]


@dataclass
class Run:
    """Everything that a run holds between steps. Every rank has one, and calls its methods in step.

    Attributes:
        plan: The input, with the models' capacities resolved.
        facts: What its checkpoints record and no step changes; see `setup/fresh.py`.
        step: How many steps are done.
        lag: How many steps the host may be ahead of the verdicts. With 1, a device never waits for it.
    """

    plan: Plan
    ranks: Ranks
    tasks: dict[str, Task]
    learner: TrainStep
    schedule: Schedule
    feed: Loader
    judge: BestTracker
    facts: dict[str, Any]
    step: int
    lag: int
    _unsettled: deque[_Unsettled] = field(default_factory=deque)

    @property
    def config(self) -> Input:
        return self.plan.common

    @property
    def has_steps_left(self) -> bool:
        return self.step < self.schedule.n_steps and not self.judge.has_lost_patience

    @property
    def is_finished(self) -> bool:
        return not (self.has_steps_left or self.judge.is_due(self.step))

    def next_batches(self, wishes: Sequence[float] = ()) -> StepInput:
        """Read the next step's data, and agree with the other ranks on it, on the table and on `wishes`."""
        task, read, after = self.feed.take()
        head, table = self.tasks[task].head, self.learner.table
        lessons, failure, n_terms = [], None, len(head.loss.terms)
        try:
            lessons = read() if self.has_steps_left else []
        except (UserError, OSError) as error:
            failure = error
        counts = [sum(lesson.counts[term] for lesson in lessons) for term in range(n_terms)]
        try:
            everyone = self.ranks.all_gather([*counts, *wishes, *table.summary()], failure)
        except UserError:
            self.settle()
            self.feed.place = after  # a restart goes on with the next batch
            raise
        largest = everyone[:, n_terms:].amax(0).tolist()
        table.agree(largest[len(wishes) :], head.view)
        return StepInput(task, lessons, everyone[:, :n_terms].sum(0).tolist(), after, largest[: len(wishes)])

    def agree_on_table(self) -> None:
        table, view = self.learner.table, next(iter(self.tasks.values())).head.view
        table.agree(self.ranks.all_gather(table.summary()).amax(0).tolist(), view)

    def advance(self, turn: StepInput, rate: float) -> Errors:
        """Do one step, and return the errors of its batch."""
        task, lessons = self.tasks[turn.task], [lesson.on_device() for lesson in turn.lessons]
        errors, verdict = self.learner.step(lessons, turn.totals, rate, self.step)
        if verdict is not None:
            recent = {name: each.recent for name, each in self.tasks.items()}
            self._unsettled.append(_Unsettled(verdict, self.step, self.feed.place, turn, recent))
        for lesson in lessons:
            if lesson.survey is not None:
                task.survey.merge(lesson.survey)
        task.recent = task.recent.copy() if self.config.training.disp_avg else Averages()
        task.recent.add(errors)
        self.step, self.feed.place = self.step + 1, turn.after
        self.settle(self.lag)
        return errors

    def settle(self, lag: int = 0) -> None:
        """Read the verdicts of all but the last `lag` steps. If one was refused, go back to it and raise."""
        while len(self._unsettled) > lag:
            verdict, step, before, turn, recent = self._unsettled.popleft()
            if verdict.read():
                self._unsettled.clear()
                self.step, self.feed.place = step, before
                for name, task in self.tasks.items():
                    task.recent = recent[name]
                self.ranks.all_gather([], self.learner.failures.get(step))
                self.feed.place = turn.after  # the batch is at fault, so a restart goes on with the next
                frames = [frame for lesson in turn.lessons for frame in lesson.frames]
                task, rate = self.tasks[turn.task], self.schedule(step)
                with self.ranks.sync_errors():
                    finite = [self.learner.is_finite_on(task.head, frame, rate) for frame in frames]
                known = task.config.training.training_data.exclude_frames
                raise not_finite(step + 1, turn.task, frames, finite, self.ranks, known)

    def checkpoint(self) -> Checkpoint:
        """The state after the last step."""
        self.settle()
        turns, positions = self.feed.place
        state = self.facts | {
            "tasks": {name: task.state(positions[name], self.ranks) for name, task in self.tasks.items()},
            "model_prob": self.plan.model_prob,
            "interim": [],
            "turns": turns,
            "optimizer": self.learner.optimizer.state(),
            "average": self.learner.optimizer.average.state,
            "table": asdict(self.learner.table),
            "judge": self.judge.state(),
        }
        branches = {
            name: StoredModel(task.head.model, task.survey, THIS_PROGRAM, self.step)
            for name, task in self.tasks.items()
        }
        return Checkpoint(branches, state, self.plan.links)

    def clock(self) -> float:
        """Seconds that leave out compilation."""
        return time.perf_counter() - self.learner.engine.seconds


def default_lag(device: torch.device) -> int:
    return int(device.type != "cpu")
