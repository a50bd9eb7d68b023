"""A training run: its state, and the step that advances it."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from dptrain.config.input import Input
from dptrain.config.plan import Plan
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.train.averages import Averages
from dptrain.train.blame import not_finite
from dptrain.train.judge import Judge
from dptrain.train.ranks import Ranks
from dptrain.train.step.feed import Feed, Place
from dptrain.train.step.later import Later
from dptrain.train.step.learner import Errors, Learner
from dptrain.train.step.lesson import Lesson
from dptrain.train.step.schedule import Schedule
from dptrain.train.task import Task


class Turn(NamedTuple):
    """What the ranks have agreed on before a step.

    Attributes:
        lessons: This rank's.
        totals: The sum of the `counts` of all ranks' lessons.
        after: The place in the data once they are used.
        wishes: The largest that any rank had of each.
    """

    task: str
    lessons: list[Lesson]
    totals: list[float]
    after: Place
    wishes: list[float]


class _Unsettled(NamedTuple):
    """A step whose verdict has not been read, and what it takes to go back to before it."""

    verdict: Later
    step: int
    before: Place
    turn: Turn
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
    learner: Learner
    schedule: Schedule
    feed: Feed
    judge: Judge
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

    def meet(self, wishes: Sequence[float] = ()) -> Turn:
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
            everyone = self.ranks.exchange([*counts, *wishes, *table.summary()], failure)
        except UserError:
            self.settle()
            self.feed.place = after  # a restart goes on with the next batch
            raise
        largest = everyone[:, n_terms:].amax(0).tolist()
        table.agree(largest[len(wishes) :], head.view)
        return Turn(task, lessons, everyone[:, :n_terms].sum(0).tolist(), after, largest[: len(wishes)])

    def agree_on_table(self) -> None:
        table, view = self.learner.table, next(iter(self.tasks.values())).head.view
        table.agree(self.ranks.exchange(table.summary()).amax(0).tolist(), view)

    def advance(self, turn: Turn, rate: float) -> Errors:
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
                self.ranks.exchange([], self.learner.failures.get(step))
                self.feed.place = turn.after  # the batch is at fault, so a restart goes on with the next
                frames = [frame for lesson in turn.lessons for frame in lesson.frames]
                task, rate = self.tasks[turn.task], self.schedule(step)
                with self.ranks.together():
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
