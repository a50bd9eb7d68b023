"""The loop of a run: steps, reports and checkpoints, until the end or a reason to stop."""

import json
import logging
import time
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

from dptrain.compile.force_field import check_options
from dptrain.config.input import Plan
from dptrain.errors import StoppedError, UserError, message_of
from dptrain.files import replacing, set_aside
from dptrain.formats.any_model import POINTER
from dptrain.formats.checkpoint import Checkpoint
from dptrain.job import Job
from dptrain.model.device import is_out_of_memory, keep_freed_memory, memory_advice, memory_errors_explained
from dptrain.stop import REASONS, Stop
from dptrain.train.checkpoints import CheckpointManager
from dptrain.train.distributed import LostPeerError, SharedError, process_group
from dptrain.train.divergence import DivergenceGuard
from dptrain.train.logs import RunLogger, summary_writer
from dptrain.train.run import NotFiniteError, Run
from dptrain.train.setup.build import build_run, compile_in_turn, compile_run
from dptrain.train.setup.resume import AFRESH, find_beginning
from dptrain.train.setup.start import TrainFlags
from dptrain.train.validation import Results, final_table, validate_whole

log = logging.getLogger(__name__)

# A job that is killed without warning after a few minutes should still have advanced.
_FIRST_SAVE_MINUTES = 1.0


class Trainer:
    """Every rank runs it. The leading one writes."""

    def __init__(self, run: Run, keeper: CheckpointManager, stop: Stop) -> None:
        self._run, self._keeper, self._store, self._stop = run, keeper, keeper.store, stop
        self._options, self._results = run.config.training, Results()
        self._saved_step, self._saved_place = run.step, run.feed.place
        self._save_at = time.monotonic() + 60 * min(_FIRST_SAVE_MINUTES, self._options.save_minutes)
        self._reports: RunLogger | None = None
        with run.ranks.sync_errors():
            self._guard = DivergenceGuard(run)

    def finish(self, curves: Mapping[str, str | None]) -> None:
        """Do the steps that are left. `curves` has the digests of the rows so far."""
        run = self._run
        self._stop.wait_for_step(True)
        with run.ranks.sync_errors():
            self._reports = RunLogger(run, curves) if run.ranks.is_main else None
        first = self._checkpoint()
        if run.ranks.is_main:
            self._guard.remember(first)
        run.ranks.has_unsaved_work = True
        try:
            with closing(self._reports) if self._reports else nullcontext():
                reason = self._steps()
            if run.step > self._saved_step or run.schedule.n_steps == 0:
                self._save()
        except Exception as error:
            if (explained := self._explain(error)) is None:
                raise
            raise explained from error
        run.ranks.has_unsaved_work = False
        if reason is not None:
            raise StoppedError(
                f"Stopped by {reason} after step {run.step} of {run.schedule.n_steps}. "
                f"{self._store.describe_last()} Run the same command to go on."
            )
        if run.step < run.schedule.n_steps:
            patience, metric = run.config.validating.patience, run.config.validating.validation_metric
            log.info(
                f"Stopping early, after step {run.step}: {metric} has not gained in {patience} validations."
            )
        if run.step:
            self._final_errors()
        log.info(f"Finished. {self._store.describe_last()}{self._keeper.describe()}")

    def _final_errors(self) -> None:
        """The work is saved, so no fault in this may fail the run."""
        known = self._results if self._run.judge.step == self._run.step else {}
        try:
            for line in final_table(self._run, known, self._is_interrupted):
                log.info(line)
        except UserError as error:
            log.warning(f"The final errors could not be measured. {error}")

    def _is_interrupted(self) -> bool:
        return self._stop.reason is not None

    def _validate_whole(self) -> None:
        """If that is interrupted it stays due, and is the first thing that the next job does."""
        if (results := validate_whole(self._run, self._is_interrupted)) is not None:
            self._results = results
            with self._run.ranks.sync_errors():
                if self._reports is not None:
                    self._reports.add_validation(results)
            self._run.agree_on_table()  # which `next_batches` does for every other checkpoint
            self._save()

    def _steps(self) -> str | None:
        """Return the reason for stopping early, if there is one."""
        run, options = self._run, self._options
        while True:
            if run.judge.is_due(run.step):
                self._validate_whole()
            asked = 0 if self._stop.reason is None else 1 + REASONS.index(self._stop.reason)
            turn = run.next_batches([asked, time.monotonic() >= self._save_at])
            reason, overdue = turn.wishes
            if run.is_finished:
                return None
            if reason:
                return REASONS[int(reason) - 1]
            recompile = run.learner.engine.tabulated and not run.learner.table.points
            if run.step > self._saved_step and (overdue or recompile or run.step % options.save_freq == 0):
                self._save()
            if recompile:
                self._stop.wait_for_step(False)
                compile_in_turn(run)
                self._stop.wait_for_step(True)

            rate = run.schedule(run.step)
            with run.ranks.watchdog.step(lambda: run.learner.engine.is_compiling):
                errors = run.advance(turn, rate)
                shown = options.disp_training and (run.step == 1 or run.step % options.disp_freq == 0)
                if shown:
                    run.settle()
            if self._reports is not None:
                self._reports.after_step(turn.task, errors, rate)
            if shown:
                with run.ranks.sync_errors():
                    self._add_row(rate)

    def _add_row(self, rate: float) -> None:
        """Also if validation fails, since no later job comes back to this step."""
        run = self._run
        training, validation = {name: task.recent.means() for name, task in run.tasks.items()}, {}
        for task in run.tasks.values():
            task.recent.clear()
        if self._reports is not None:
            advice = "Ask for more, or lower validation_data.batch_size."
            try:
                with memory_errors_explained(f"in the validation after step {run.step}", advice):
                    for name, task in run.tasks.items():
                        if (errors := task.validate(run.learner, rate)) is not None:
                            validation[name] = errors
            finally:
                self._reports.add_row(training, validation, rate)

    def _checkpoint(self) -> Checkpoint:
        """Return the state after the last step. Only that of the leading rank is complete."""
        checkpoint = self._run.checkpoint()
        with self._run.ranks.sync_errors():
            if self._reports is not None:
                checkpoint.run["curves"] = self._reports.flush()
        return checkpoint

    def _save(self) -> None:
        run = self._run
        checkpoint = self._checkpoint()
        is_sound = self._guard.check_before_saving()
        # Also if it fails, since a second try would fail too.
        self._saved_step, self._saved_place = run.step, run.feed.place
        with run.ranks.sync_errors():
            if run.ranks.is_main:
                self._keeper.save(checkpoint, run.schedule.n_steps)
                if is_sound:
                    self._guard.remember(checkpoint)
        self._save_at = time.monotonic() + 60 * self._options.save_minutes

    def _explain(self, error: Exception) -> UserError | None:
        """Save the steps before an error that is not a fault of ours, and say where they are."""
        run = self._run
        if is_out_of_memory(error):
            message = memory_advice(f"in step {run.step + 1}")
        elif isinstance(error, UserError | OSError | LostPeerError):
            message = message_of(error)
        else:
            return None
        if error.__cause__ is not None:
            traceback.clear_frames(error.__cause__.__traceback__)  # they hold a failed step's memory
        if not isinstance(error, SharedError):
            run.ranks.go_alone()
            if not run.ranks.is_main:
                return UserError(message)
        try:
            if isinstance(error, NotFiniteError) and self._guard.has_exploded():
                message = self._describe_divergence()
                self._go_back()
            elif run.step and run.feed.place != self._saved_place:
                self._save()
        except (UserError, LostPeerError) as second:
            log.warning(f"The steps since the last checkpoint could not be saved: {second}")
        return UserError(f"{message}\n{self._store.describe_last()}")

    def _describe_divergence(self) -> str:
        return (
            f"The training has diverged: after step {self._run.step}, the weights have grown until the loss "
            "is not finite, or about to overflow. The run goes back to a state from before that.\n"
            f"Lower learning_rate.start_lr, and continue with --restart {self._options.save_ckpt}."
        )

    def _go_back(self) -> None:
        with self._run.ranks.sync_errors():
            if self._run.ranks.is_main:
                self._keeper.go_back(self._guard.last_sound(), self._run.schedule.n_steps)


def train(plan: Plan, start: TrainFlags, job: Job, stop: Stop) -> None:
    config = plan.common
    keep_freed_memory()
    check_options(config.training.compile_options)
    if config.training.tensorboard:
        summary_writer()
    keeper, beginning = CheckpointManager(config), AFRESH
    with process_group(job) as ranks, ExitStack() as stack, memory_errors_explained():
        with ranks.sync_errors():
            if ranks.is_main:
                stack.enter_context(keeper.claimed())
                beginning = find_beginning(plan, start, keeper.store)
                keeper.refuse_foreign(beginning.checkpoint if beginning.own else None)
        run = build_run(plan, start, beginning, ranks)
        resumed = beginning.own and keeper.store.was_last()
        with ranks.sync_errors():
            if beginning.own:
                assert beginning.path is not None and beginning.checkpoint is not None
                keeper.resume(beginning.path, beginning.checkpoint, run.schedule.n_steps)
        if ranks.collect(beginning.checkpoint is not None)[0] and run.is_finished:
            early = " It has stopped early; a larger validating.patience would go on."
            done = f"The run is finished: {run.step} of {run.schedule.n_steps} steps are done."
            log.info(done + early * (run.step < run.schedule.n_steps))
            return
        if run.has_steps_left or run.judge.is_due(run.step):
            compile_run(run)
        with ranks.sync_errors():
            if ranks.is_main:
                if not beginning.own:
                    set_aside(Path(POINTER))
                _write_input(run, start.output, resumed=resumed)
        Trainer(run, keeper, stop).finish(
            {} if beginning.checkpoint is None else beginning.checkpoint.run["curves"]
        )
        run.learner.engine.report()
        run.learner.table.report()


def _write_input(run: Run, path: Path, *, resumed: bool) -> None:
    """Unless the run is `resumed`, a file that is in the way is another run's."""
    text = (json.dumps(run.plan.as_input(), indent=2) + "\n").encode()
    if not resumed and path.is_file() and path.read_bytes() != text:
        set_aside(path)
    with replacing(path) as scratch:
        scratch.write_bytes(text)
