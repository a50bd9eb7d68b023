"""A training run: its state, and the step that advances it."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from dptrain.config.input import Input
from dptrain.data.groups import Position, order_state
from dptrain.data.sampling import Sampler
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.survey import Survey
from dptrain.train.averages import Averages
from dptrain.train.blame import not_finite
from dptrain.train.feed import Feed
from dptrain.train.later import Later
from dptrain.train.learner import Errors, Learner
from dptrain.train.lesson import Lesson
from dptrain.train.ranks import Ranks
from dptrain.train.schedule import Schedule


class Turn(NamedTuple):
    """What the ranks have agreed on before a step.

    Attributes:
        lessons: This rank's.
        totals: The sum of the `counts` of all ranks' lessons.
        after: The position in the data once they are used.
        wishes: The largest that any rank had of each.
    """

    lessons: list[Lesson]
    totals: list[float]
    after: Position
    wishes: list[float]


class _Unsettled(NamedTuple):
    """A step whose verdict has not been read, and what it takes to go back to before it."""

    verdict: Later
    step: int
    turn: Turn
    recent: Averages


@dataclass
class Run:
    """Everything that a run holds between steps. Every rank has one, and calls its methods in step.

    Attributes:
        config: The input, with the model's capacities resolved.
        facts: What its checkpoints record and no step changes; see `resume.py`.
        step: How many steps are done.
        recent: The training errors for the next row of the learning curve.
        lag: How many steps the host may be ahead of the verdicts. With 1, a device never waits for it.
    """

    config: Input
    ranks: Ranks
    learner: Learner
    schedule: Schedule
    training: Sampler
    validation: Sampler | None
    feed: Feed
    survey: Survey
    facts: dict[str, Any]
    step: int
    recent: Averages
    lag: int
    _unsettled: deque[_Unsettled] = field(default_factory=deque)

    def meet(self, wishes: Sequence[float] = ()) -> Turn:
        """Read the next step's data, and agree with the other ranks on it, on the table and on `wishes`."""
        table, n_terms = self.learner.table, len(self.learner.loss.terms)
        read, after = self.feed.take()
        lessons, failure = [], None
        try:
            lessons = read() if self.step < self.schedule.n_steps else []
        except (UserError, OSError) as error:
            failure = error
        counts = [sum(lesson.counts[term] for lesson in lessons) for term in range(n_terms)]
        try:
            everyone = self.ranks.exchange([*counts, *wishes, *table.summary()], failure)
        except UserError:
            self.settle()
            self.feed.position = after  # a restart goes on with the next batch
            raise
        largest = everyone[:, n_terms:].amax(0).tolist()
        table.agree(largest[len(wishes) :], self.learner.model)
        return Turn(lessons, everyone[:, :n_terms].sum(0).tolist(), after, largest[: len(wishes)])

    def advance(self, turn: Turn, rate: float) -> Errors:
        """Do one step, and return the errors of its batch."""
        lessons = [lesson.to(self.learner.model.device) for lesson in turn.lessons]
        errors, verdict = self.learner.step(lessons, turn.totals, rate, self.step)
        if verdict is not None:
            self._unsettled.append(_Unsettled(verdict, self.step, turn, self.recent))
        for lesson in lessons:
            if lesson.survey is not None:
                self.survey.merge(lesson.survey)
        self.recent = self.recent.copy() if self.config.training.disp_avg else Averages()
        self.recent.add(errors)
        self.step, self.feed.position = self.step + 1, turn.after
        self.settle(self.lag)
        return errors

    def settle(self, lag: int = 0) -> None:
        """Read the verdicts of all but the last `lag` steps. If one was refused, go back to it and raise."""
        while len(self._unsettled) > lag:
            verdict, step, turn, recent = self._unsettled.popleft()
            if verdict.read():
                self._unsettled.clear()
                self.step, self.recent, self.feed.position = step, recent, turn.after
                frames = [frame for lesson in turn.lessons for frame in lesson.frames]
                known = self.config.training.training_data.exclude_frames
                raise not_finite(step + 1, frames, self.schedule(step), self.learner, self.ranks, known)

    def validate(self, rate: float) -> dict[str, float] | None:
        data = self.config.training.validation_data
        if self.validation is None or data is None:
            return None
        errors = Averages()
        for _ in range(data.numb_btch):
            frames = self.validation.next_batch()
            lesson = self.learner.lesson(frames)
            n_atoms = sum(len(frame.structure.atype) for frame in frames) / len(frames)
            errors.add(self.learner.errors(lesson, rate), weight=n_atoms)
        return errors.means()

    def checkpoint(self) -> Checkpoint:
        """The state after the last step. Only the leading rank's has the place in the validation data."""
        self.settle()
        for other in [] if self.facts["surveyed"] else self.ranks.collect(asdict(self.survey)):
            self.survey.merge(Survey(**other))
        state = self.facts | {
            "input": self.config.model_dump(mode="json", exclude={"model"}),
            "n_steps": self.schedule.n_steps,
            "optimizer": self.learner.optimizer.state(),
            "table": asdict(self.learner.table),
            "training_order": order_state(self.training, self.feed.position),
            "validation_order": {} if self.validation is None else self.validation.state(),
            "recent_errors": self.recent.state(),
        }
        return Checkpoint(StoredModel(self.learner.model, self.survey, THIS_PROGRAM, self.step), state)

    def clock(self) -> float:
        """Seconds that leave out compilation."""
        return time.perf_counter() - self.learner.engine.seconds


def default_lag(device: torch.device) -> int:
    return int(device.type != "cpu")
