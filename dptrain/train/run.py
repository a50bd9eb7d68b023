"""A training run: what it holds between steps, and how the ranks take a step together."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple, NoReturn, cast

import torch

from dptrain.compile.errors import CompileError
from dptrain.config.input import Plan
from dptrain.config.multi_task import of_task
from dptrain.data.system import exclusion
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.run_state import RunState
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.train.agreement import Agreement, Requests, StepInput
from dptrain.train.budget import TimeBudget
from dptrain.train.distributed import Ranks, SharedError
from dptrain.train.early_stopping import BestTracker
from dptrain.train.loader import Loader, LoaderState
from dptrain.train.optim import AsyncScalar, Optimizer, Schedule
from dptrain.train.runner import ModelRunner
from dptrain.train.stateful import Parts
from dptrain.train.step import TrainStep
from dptrain.train.table import Tabulation
from dptrain.train.task import BatchErrors, ErrorAverages, Task

log = logging.getLogger(__name__)

# The most frames that an error names.
_LISTED_FRAMES = 8


class NotFiniteError(SharedError):
    """A loss, a gradient or a prediction is not finite."""


class _UncheckedStep(NamedTuple):
    """A step that the device may have skipped, and what it takes to go back to before it."""

    skipped: AsyncScalar
    step: int
    step_input: StepInput
    position: LoaderState
    recent_errors: dict[str, ErrorAverages]


class _FrameCheck(NamedTuple):
    """Whether one frame of a skipped step has, on its own, a finite loss and gradient."""

    system: str
    frame: int
    origin: str
    is_finite: bool


class Run:
    """Holds all that a run needs between steps. Every rank has one, and all call its methods together.

    A step is `next_batches` and then `train_step`.

    Attributes:
        plan: The input, with the models' capacities resolved.
        config: The input of one task, for the keys that all tasks have alike.
        step: How many steps are done.
        stepper: What computes the gradient of a step, and applies it.
    """

    def __init__(
        self,
        plan: Plan,
        ranks: Ranks,
        tasks: dict[str, Task],
        loader: Loader,
        schedule: Schedule,
        best: BestTracker,
        step: int,
    ) -> None:
        self.plan = plan
        self.config = plan.common
        self.ranks = ranks
        self.tasks = tasks
        self.loader = loader
        self.schedule = schedule
        self.best = best
        self.step = step
        self.optimizer = Optimizer(tasks, self.config)
        self.ema = self.optimizer.ema
        self.runner = ModelRunner(self.config.training)
        self.table = Tabulation()
        self.stepper = TrainStep(self.runner, self.table, self.optimizer, ranks)
        self.budget = TimeBudget(self.config.training.numb_minutes)
        # All that steps change, apart from the weights. The names are the keys of `RunState`.
        self._parts = Parts(
            {
                "tasks": Parts(tasks),
                "turns": loader,
                "optimizer": self.optimizer,
                "average": self.ema,
                "table": self.table,
                "judge": best,
                "budget": self.budget,
            }
        )
        self._agreement = Agreement(loader, self.table, ranks)
        self._origins: list[list[str]] = []
        self._seed = 0
        self._unchecked: deque[_UncheckedStep] = deque()
        self._lag = default_lag(ranks.device)

    @property
    def n_steps(self) -> int:
        """The length of the whole run."""
        return self.schedule.n_steps

    @property
    def has_steps_left(self) -> bool:
        return self.step < self.n_steps and not self.best.has_lost_patience

    @property
    def is_validation_due(self) -> bool:
        """Whether the whole validation set has yet to be measured at this step."""
        return self.best.is_due(self.step)

    @property
    def is_finished(self) -> bool:
        return not (self.has_steps_left or self.is_validation_due)

    def fit_length_to_time(self) -> None:
        """Give a run of `numb_minutes` as many steps as its time has room for, if that is due again."""
        if not self.budget.is_due(self.step, self.n_steps):
            return
        self.check_finite()
        affordable = self.ranks.broadcast_json(self.budget.affordable_steps(self.step))
        if affordable is not None:
            # The batches of the next step have been read already, on the promise of a step after this one.
            n_steps = max(self.step + max(affordable, 1), self.config.learning_rate.warmup_steps + 1)
            self.schedule = Schedule(self.config.learning_rate, n_steps)
            self.best.n_steps = n_steps
            for task in self.tasks.values():
                task.n_steps = n_steps

    def compile_update(self) -> None:
        """Compile the update and the table's watch for a GPU. A CPU runs both eagerly."""
        if self.ranks.device.type == "cpu":
            # Ranks must round alike, and another may have had no compiler.
            if self.ranks.size == 1:
                self.optimizer.use_native_products()
            return
        options = self.config.training
        part = "The update"
        try:
            with self.runner.compiling():
                self.optimizer.compile(options.compile_options, replays=options.enable_cuda_graphs)
                part = "The watch over the table"
                if self.table.is_in_use:
                    self.table.compile_watch(next(iter(self.tasks.values())).view, options.compile_options)
        except CompileError as failure:
            log.warning(f"{part} runs eagerly, which is slower. It cannot be compiled: {failure}.")

    def next_batches(self, requests: Requests) -> StepInput:
        """Return the next step's batches, with what all ranks have agreed on for it.

        So all ranks take every decision at the same step. If one could not read its batches, all raise.
        """
        steps_left = self.n_steps - self.step if self.has_steps_left else 0
        step_input = self._agreement.next_step(requests, steps_left)
        if step_input.has_failed and steps_left:
            self.check_finite()
            self.loader.position = step_input.after  # a restart goes on with the next batch
            self.ranks.all_gather([], step_input.failure)
        return step_input

    def train_step(self, step_input: StepInput, lr: float) -> BatchErrors:
        """Update the weights once, and return the errors of the step's batches before that."""
        batches = step_input.batches
        # The message for the next step holds the table, so it has to wait if this step is to tune that.
        if self.ranks.size > 1 and not self._will_tune_table(step_input):
            self._agreement.send_ahead()
        errors, skipped = self.stepper(batches, step_input.total_counts, lr, self.step)
        if skipped is not None:
            recent_errors = {name: task.recent_errors for name, task in self.tasks.items()}
            self._unchecked.append(
                _UncheckedStep(skipped, self.step, step_input, self.loader.position, recent_errors)
            )
        step_input.task.record_step(batches, errors)
        self.step += 1
        self.loader.position = step_input.after
        self._agreement.send_ahead()
        self.check_finite(self._lag)
        return errors

    def check_finite(self, lag: int = 0) -> None:
        """Wait to learn whether the device has applied the steps so far, apart from the last `lag`.

        If it has skipped one, the run goes back to before that step, and all ranks raise the reason.
        """
        while len(self._unchecked) > lag:
            unchecked = self._unchecked.popleft()
            if unchecked.skipped.read():
                self._unchecked.clear()
                self._fail_at(unchecked)

    def agree_on_table(self) -> None:
        """Give all ranks the same table, as `next_batches` does before every step."""
        any_task = next(iter(self.tasks.values()))
        self.table.agree(self.ranks.all_gather(self.table.summary()), any_task.view)

    def checkpoint(self) -> Checkpoint:
        """Return the models and the state after the last step."""
        self.check_finite()
        branches = {}
        for name, task in self.tasks.items():
            if not task.is_fully_counted:  # each rank has counted the neighbours in its own batches
                for stats in self.ranks.all_gather_json(asdict(task.neighbor_stats)):
                    task.neighbor_stats.merge(NeighborStats(**stats))
            task.update_core()
            branches[name] = StoredModel(task.model, task.neighbor_stats, THIS_PROGRAM, self.step)
        return Checkpoint(branches, self.state_dict(), self.plan.links)

    def state_dict(self) -> RunState:
        metadata = {"origins": self._origins, "seed": self._seed, "model_prob": self.plan.model_prob}
        return cast(RunState, metadata | self._parts.state_dict())

    def load_state_dict(self, state: RunState) -> None:
        self._origins = state["origins"]
        self._seed = state["seed"]
        self._parts.load_state_dict(state)

    def clock(self) -> float:
        """Return the time in seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self.runner.compile_seconds

    def _will_tune_table(self, step_input: StepInput) -> bool:
        view = step_input.task.view
        return any(self.table.is_due(view, batch.inputs, self.step) for batch in step_input.batches)

    def _fail_at(self, skipped: _UncheckedStep) -> NoReturn:
        """Go back to before a step that the device has skipped, and raise the reason on all ranks."""
        self.step = skipped.step
        self.loader.position = skipped.position
        for name, task in self.tasks.items():
            task.recent_errors = skipped.recent_errors[name]
        # If a rank could not compute its gradient, this raises its error, and a restart tries the same batch.
        self.ranks.all_gather([], self.stepper.failures.get(self.step))

        step_input = skipped.step_input
        self.loader.position = step_input.after  # the batch is at fault, so a restart goes on with the next
        own_checks = []
        with self.ranks.sync_errors():
            for batch in step_input.batches:
                for frame in batch.frames:
                    is_finite = self.stepper.is_finite_on(step_input.task, frame, self.schedule(self.step))
                    own_checks.append(_FrameCheck(*frame.source, frame.structure.origin, is_finite))
        checks = [
            _FrameCheck(*check) for of_rank in self.ranks.all_gather_json(own_checks) for check in of_rank
        ]
        raise NotFiniteError(_describe_not_finite(self.step + 1, step_input.task, checks))


def default_lag(device: torch.device) -> int:
    """Return by how many steps `check_finite` may trail. With 1, a GPU never waits for the host."""
    return 0 if device.type == "cpu" else 1


def _describe_not_finite(step: int, task: Task, checks: Sequence[_FrameCheck]) -> str:
    """Name the frames that are to blame, which are all of the step's if each is finite on its own."""
    blamed = [check for check in checks if not check.is_finite] or checks
    already_excluded = task.config.training.training_data.exclude_frames
    excluded = {system: list(frames) for system, frames in already_excluded.items()}
    for check in blamed:
        excluded.setdefault(check.system, []).append(check.frame)
    listed = ", ".join(check.origin for check in blamed[:_LISTED_FRAMES])
    if len(blamed) > _LISTED_FRAMES:
        listed += ", ..."
    section = of_task(task.name, "training.training_data")
    return (
        f"In step {step}, the loss or its gradient is not finite on {listed}. "
        "It has not reached the weights.\n"
        f"Look for atoms that almost touch or for wrong labels there.{task.model.limits_of_tables()} "
        "To go on without these frames, set\n"
        f"  {exclusion(excluded)}\n"
        f"in {section} and run the same command. If the frames are sound, "
        "lower learning_rate.start_lr or set training.gradient_max_norm, and continue with --restart."
    )
