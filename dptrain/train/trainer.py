"""The `train` command and its loop: steps, logs and checkpoints, until the end or a reason to stop.

To follow one step, read `Trainer._run_steps`, then `Run.next_batches` and `Run.train_step` in `run.py`. Those
lead to `agreement.py`, `loader.py` and `task.py` for the batches, `step.py` and `model/objective.py` for
the gradient, and `optim.py` for the update.
"""

import json
import logging
import time
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from dptrain.compile.objective import check_options
from dptrain.config.input import Plan
from dptrain.errors import StoppedError, UserError, message_of
from dptrain.files import replacing, set_aside
from dptrain.formats.any_model import POINTER
from dptrain.formats.checkpoint import Checkpoint
from dptrain.job import Job
from dptrain.model.device import is_out_of_memory, memory_advice, memory_errors_explained
from dptrain.stop import Stop
from dptrain.train.agreement import Requests, StepInput
from dptrain.train.checkpoints import CheckpointManager
from dptrain.train.distributed import LostPeerError, SharedError, process_group
from dptrain.train.divergence import DivergenceGuard
from dptrain.train.logs import RunLogger, summary_writer_class
from dptrain.train.run import NotFiniteError, Run
from dptrain.train.setup.build import build_run
from dptrain.train.setup.compilation import compile_in_turn, compile_run
from dptrain.train.setup.resume import find_start
from dptrain.train.setup.start import Resume, Start, TrainFlags
from dptrain.train.task import MeanErrors
from dptrain.train.validation import Evaluations, final_table, validate_whole

log = logging.getLogger(__name__)

# A job that is killed without warning after a few minutes should still have advanced.
_FIRST_SAVE_MINUTES = 1.0


def train(plan: Plan, flags: TrainFlags, job: Job, stop: Stop) -> None:
    """Begin the input's run in the current folder, or go on with it. Every rank calls this."""
    options = plan.common.training
    check_options(options.compile_options)
    if options.tensorboard:
        summary_writer_class()  # so that a missing package is refused at once
    checkpoints = CheckpointManager(plan.common)
    with process_group(job) as ranks, ExitStack() as locks, memory_errors_explained():
        start: Start | None = None  # only the main rank looks at the folder
        with ranks.sync_errors():
            if ranks.is_main:
                locks.enter_context(checkpoints.claimed())
                start = find_start(plan, flags, checkpoints)
        run = build_run(plan, flags, start, ranks)

        resume = start if isinstance(start, Resume) else None
        continues_own = resume is not None and resume.is_own
        wrote_last = continues_own and checkpoints.saved_last()
        with ranks.sync_errors():
            if resume is not None and resume.is_own:
                checkpoints.resume(resume.path, resume.checkpoint, run.n_steps)
        if ranks.broadcast_json(resume is not None) and run.is_finished:
            _report_finished(run)
            return
        if not run.is_finished:
            compile_run(run)
        with ranks.sync_errors():
            if ranks.is_main:
                if not continues_own:
                    set_aside(Path(POINTER))
                _write_input(run.plan, flags.output, may_overwrite=wrote_last)
        Trainer(run, checkpoints, stop).fit({} if resume is None else resume.checkpoint.state["curves"])
        run.runner.report()
        run.table.report()


class Trainer:
    """Takes a run through its steps. Every rank has one, and only that of the main rank writes files."""

    def __init__(self, run: Run, checkpoints: CheckpointManager, stop: Stop) -> None:
        self._run = run
        self._ranks = run.ranks
        self._options = run.config.training
        self._checkpoints = checkpoints
        self._stop = stop
        self._logger = RunLogger(run) if run.ranks.is_main else None
        self._last_validation: Evaluations = {}
        self._saved_step = run.step
        self._saved_position = run.loader.position
        self._next_save_time = time.monotonic() + 60 * min(_FIRST_SAVE_MINUTES, self._options.save_minutes)
        with self._ranks.sync_errors():
            self._guard = DivergenceGuard(run)

    def fit(self, logger_state: Mapping[str, str]) -> None:
        """Do the steps that are left, save the result, and log the final errors.

        Raises `StoppedError`, after saving, if a signal or `--max-time` ends the job before the run.
        """
        run = self._run
        run.budget.begin_job(self._stop.started)
        self._stop.defer(True)
        with self._ranks.sync_errors():
            if self._logger is not None:
                self._logger.load_state_dict(logger_state)
                self._logger.open()
        first_state = self._checkpoint()
        if self._ranks.is_main:
            self._guard.remember(first_state)
        self._ranks.has_unsaved_work = True
        try:
            try:
                stop_reason = self._run_steps()
            finally:
                if self._logger is not None:
                    self._logger.close()
            if run.step > self._saved_step or run.n_steps == 0:
                self._save()
        except Exception as error:
            if (explained := self._save_and_explain(error)) is None:
                raise
            raise explained from error
        self._ranks.has_unsaved_work = False
        if stop_reason is not None:
            raise StoppedError(
                f"Stopped by {stop_reason} after step {run.step} of {run.n_steps}. "
                f"{self._checkpoints.describe_last()} Run the same command to go on."
            )
        self._report_end()

    def _run_steps(self) -> str | None:
        """Train until the run is finished, and return None; or until a rank asks to stop, and return why."""
        run = self._run
        while True:
            run.fit_length_to_time()
            if run.is_validation_due:
                self._validate_whole()
            is_time_to_save = time.monotonic() >= self._next_save_time
            step_input = run.next_batches(Requests(stop=self._stop.reason, save=is_time_to_save))
            if run.is_finished:
                return None
            if step_input.requests.stop is not None:
                return step_input.requests.stop
            if run.is_validation_due:  # a request has interrupted it, after this step's message had left
                return str(self._latest_stop_reason())

            # Once the table has been given up, the exact form needs a program. A stop does not wait for that.
            must_recompile = run.runner.is_tabulated and not run.table.is_in_use
            is_save_step = run.step % self._options.save_freq == 0
            if run.step > self._saved_step and (is_save_step or step_input.requests.save or must_recompile):
                self._save()
            if must_recompile:
                if (reason := self._latest_stop_reason()) is not None:
                    return reason
                self._stop.defer(False)
                compile_in_turn(run)
                self._stop.defer(True)
            self._train_and_log(step_input)

    def _latest_stop_reason(self) -> str | None:
        """Ask all ranks now. The requests in a step's input are a step old."""
        return next(filter(None, self._ranks.all_gather_json(self._stop.reason)), None)

    def _train_and_log(self, step_input: StepInput) -> None:
        run = self._run
        lr = run.schedule(run.step)
        with self._ranks.watchdog.step(lambda: run.runner.is_compiling):
            errors = run.train_step(step_input, lr)
            is_display_step = run.step == 1 or run.step % self._options.disp_freq == 0
            adds_row = self._options.disp_training and is_display_step
            if adds_row:
                run.check_finite()
        if self._logger is not None:
            self._logger.after_step(step_input.task.name, errors, lr)
        if adds_row:
            with self._ranks.sync_errors():
                self._add_row(lr)

    def _add_row(self, lr: float) -> None:
        """Validate on a few batches, and add a row to the learning curve."""
        run = self._run
        training = {name: task.pop_recent_errors() for name, task in run.tasks.items()}
        if self._logger is None:
            return
        validation: dict[str, MeanErrors] = {}
        advice = "Ask for more, or lower validation_data.batch_size."
        try:
            with memory_errors_explained(f"in the validation after step {run.step}", advice):
                for name, task in run.tasks.items():
                    if (errors := task.validate(run.runner.predict, lr)) is not None:
                        validation[name] = errors
        finally:  # even if validation fails, since no later job comes back to this step
            self._logger.add_row(training, validation, lr)

    def _validate_whole(self) -> None:
        """Validate on the whole set, and save.

        If that is interrupted it stays due, and is the first thing that the next job does.
        """
        evaluations = validate_whole(self._run, self._is_interrupted)
        if evaluations is None:
            return
        self._last_validation = evaluations
        with self._ranks.sync_errors():
            if self._logger is not None:
                self._logger.add_validation(evaluations)
        self._run.agree_on_table()  # which `next_batches` does for every other checkpoint
        self._save()

    def _is_interrupted(self) -> bool:
        return self._stop.reason is not None

    def _checkpoint(self) -> Checkpoint:
        """Return the state after the last step. Only that of the main rank is complete."""
        checkpoint = self._run.checkpoint()
        checkpoint.state["interim"] = []  # the store fills this in when it saves
        with self._ranks.sync_errors():
            if self._logger is not None:
                checkpoint.state["curves"] = self._logger.state_dict()
        return checkpoint

    def _save(self) -> None:
        run = self._run
        checkpoint = self._checkpoint()
        is_sound = self._guard.check_before_saving()
        # This counts as saved even if writing fails, since a second try would fail too.
        self._saved_step = run.step
        self._saved_position = run.loader.position
        with self._ranks.sync_errors():
            if self._ranks.is_main:
                self._checkpoints.save(checkpoint, run.n_steps)
                if is_sound:
                    self._guard.remember(checkpoint)
        self._next_save_time = time.monotonic() + 60 * self._options.save_minutes

    def _report_end(self) -> None:
        run = self._run
        if run.step < run.n_steps:
            validating = run.config.validating
            log.info(
                f"Stopping early, after step {run.step}: {validating.validation_metric} has not gained in "
                f"{validating.patience} validations."
            )
        if run.step:
            known = self._last_validation if run.best.last_step == run.step else {}
            try:
                for line in final_table(run, known, self._is_interrupted):
                    log.info(line)
            except UserError as error:  # the work is saved, so this must not fail the run
                log.warning(f"The final errors could not be measured. {error}")
        log.info(f"Finished. {self._checkpoints.describe_last()}{self._checkpoints.describe_others()}")

    def _save_and_explain(self, error: Exception) -> UserError | None:
        """Save the steps before an error, and return an error that says where they are.

        Return None, and save nothing, if the error is a fault in dptrain.
        """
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
            self._ranks.go_alone()
            if not self._ranks.is_main:
                return UserError(message)
        try:
            if isinstance(error, NotFiniteError) and self._guard.has_exploded():
                message = self._describe_divergence()
                self._go_back()
            elif run.step and run.loader.position != self._saved_position:
                self._save()
        except (UserError, LostPeerError) as second:
            log.warning(f"The steps since the last checkpoint could not be saved: {second}")
        return UserError(f"{message}\n{self._checkpoints.describe_last()}")

    def _describe_divergence(self) -> str:
        return (
            f"The training has diverged: after step {self._run.step}, the weights have grown until the loss "
            "is not finite, or about to overflow. The run goes back to a state from before that.\n"
            f"Lower learning_rate.start_lr, and continue with --restart {self._options.save_ckpt}."
        )

    def _go_back(self) -> None:
        with self._ranks.sync_errors():
            if self._ranks.is_main:
                self._checkpoints.go_back(self._guard.last_sound(), self._run.n_steps)


def _report_finished(run: Run) -> None:
    """Tell the user that an earlier job has left nothing to do."""
    message = f"The run is finished: {run.step} of {run.n_steps} steps are done."
    if run.step < run.n_steps:
        message += " It has stopped early; a larger validating.patience would go on."
    log.info(message)


def _write_input(plan: Plan, path: Path, *, may_overwrite: bool) -> None:
    """Write the resolved input. A different file in its place may be another run's, and is set aside."""
    text = (json.dumps(plan.as_input(), indent=2) + "\n").encode()
    if not may_overwrite and path.is_file() and path.read_bytes() != text:
        set_aside(path)
    with replacing(path) as scratch:
        scratch.write_bytes(text)
