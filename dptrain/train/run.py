"""A training run: its state, and the loop that advances it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dptrain.config.input import Input
from dptrain.data.sampling import Sampler
from dptrain.errors import StoppedError, UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.survey import Survey
from dptrain.train.averages import Averages
from dptrain.train.curve import Curve
from dptrain.train.inherit import differing_keys
from dptrain.train.learner import Learner
from dptrain.train.progress import Progress
from dptrain.train.schedule import Schedule
from dptrain.train.stop import stop_requests
from dptrain.train.store import CheckpointStore

log = logging.getLogger(__name__)


@dataclass
class Run:
    """Everything that a run holds between steps.

    Attributes:
        config: The input, with the model's capacities resolved.
        surveyed: Whether `survey` covers all the training data. If not, batches are added as they come.
        step: How many steps are done.
        recent: The training errors for the next row of the learning curve.
    """

    config: Input
    learner: Learner
    schedule: Schedule
    training: Sampler
    validation: Sampler | None
    store: CheckpointStore
    survey: Survey
    surveyed: bool
    step: int = 0
    recent: Averages = field(default_factory=Averages)

    def finish(self) -> None:
        """Do the steps that are left."""
        with stop_requests() as stops:
            first = self.step
            try:
                self._loop(stops)
            except UserError:  # bad data, which never reached the weights
                if self.step > first:
                    log.info(f"Saved {self._save()}.")
                raise
            log.info(f"Saved {self._save()}.")
        if self.step < self.schedule.n_steps:
            raise StoppedError(
                f"Stopped by {stops[0]} after step {self.step} of {self.schedule.n_steps}. "
                f"Continue with --restart {self.config.training.save_ckpt}."
            )

    def _loop(self, stops: Sequence[str]) -> None:
        options, n_steps = self.config.training, self.schedule.n_steps
        columns, validated = self.learner.loss.columns, self.validation is not None
        curve = Curve(Path(options.disp_file), columns, validated=validated, step=self.step)
        with Progress(self.step, n_steps, self.clock, timed=options.time_training) as progress:
            while self.step < n_steps and not stops:
                rate = self.schedule(self.step)
                self.advance(rate)
                progress.advance()
                if options.disp_training and (self.step == 1 or self.step % options.disp_freq == 0):
                    errors = self.recent.means(), self._validate(rate)
                    self.recent = Averages()
                    curve.add(self.step, *errors, rate)
                    progress.report(*errors, rate)
                if self.step % options.save_freq == 0 and self.step < n_steps:
                    self._save()

    def advance(self, rate: float) -> None:
        """Do one step."""
        frames, model = self.training.next_batch(), self.config.model
        for frame in [] if self.surveyed else frames:
            self.survey.add(frame.structure, model.descriptor.neighbor_lists(), len(model.type_map))
        errors = self.learner.step(self.learner.lesson(frames), rate, self.step)
        if not self.config.training.disp_avg:
            self.recent = Averages()
        self.recent.add(errors)
        self.step += 1

    def restore(self, step: int, state: dict[str, Any]) -> None:
        self.step, self.recent = step, Averages(state["recent_errors"])
        for name, section in self.config.model_dump(mode="json", exclude={"model"}).items():
            for line in differing_keys(section, state["input"][name], name, ignored={"seed", "systems"}):
                log.info(f"{line}.")
        self.learner.restore(state)
        if not self.training.restore(state["training_order"]):
            log.info("The training data or its batch sizes have changed, so its order starts afresh.")
        elif self.config.training.seed != state["input"]["training"]["seed"]:
            log.info("training.seed has no effect: the batches go on in the order of the checkpoint.")
        if self.validation is not None:
            self.validation.restore(state["validation_order"])

    def clock(self) -> float:
        """Seconds that leave out compilation."""
        return time.perf_counter() - self.learner.engine.seconds

    def _save(self) -> Path:
        state = {
            "input": self.config.model_dump(mode="json", exclude={"model"}),
            **self.learner.state(),
            "training_order": self.training.state(),
            "validation_order": {} if self.validation is None else self.validation.state(),
            "recent_errors": self.recent.state(),
        }
        stored = StoredModel(self.learner.model, self.survey, THIS_PROGRAM, self.step)
        return self.store.save(Checkpoint(stored, state), self.schedule.n_steps)

    def _validate(self, rate: float) -> dict[str, float] | None:
        data = self.config.training.validation_data
        if self.validation is None or data is None:
            return None
        errors = Averages()
        for _ in range(data.numb_btch):
            frames = self.validation.next_batch()
            errors.add(
                self.learner.errors(self.learner.lesson(frames), rate), weight=len(frames[0].structure.atype)
            )
        return errors.means()
