"""Everything that a run writes about its errors: the learning curve, the log and TensorBoard's events."""

from pathlib import Path
from typing import Any

from dptrain.errors import UserError
from dptrain.train.curve import Curve, Errors
from dptrain.train.learner import Errors as StepErrors
from dptrain.train.progress import Progress
from dptrain.train.run import Run


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError(
            "training.tensorboard needs TensorBoard: pip install 'dptrain[tensorboard]'."
        ) from error
    return SummaryWriter


class Reports:
    """Whatever an earlier job reported past the step at which this one starts is dropped."""

    def __init__(self, run: Run, digest: str | None) -> None:
        self._run, options = run, run.config.training
        validated = run.validation is not None
        self._curve = Curve(
            Path(options.disp_file),
            run.learner.loss.columns,
            validated=validated,
            step=run.step,
            digest=digest,
        )
        self._board = None
        if options.tensorboard:
            self._board = summary_writer()(options.tensorboard_log_dir, purge_step=run.step + 1)
        self._progress = Progress(run.step, run.schedule.n_steps, run.clock, timed=options.time_training)

    def close(self) -> None:
        self._progress.close()
        if self._board is not None:
            self._board.close()

    def after_step(self, errors: StepErrors, rate: float) -> None:
        self._progress.advance()
        step = self._run.step
        if self._board is not None and (step == 1 or step % self._run.config.training.tensorboard_freq == 0):
            self._chart({"lr": rate} | {name: float(value) for name, value in errors.items()})

    def add_row(self, training: Errors, validation: Errors | None, rate: float) -> None:
        self._curve.add(self._run.step, training, validation, rate)
        self._progress.report(training, validation, rate)
        self._chart({f"{name}_val": value for name, value in (validation or {}).items()})

    def flush(self) -> str:
        """Return the curve's digest. A checkpoint must not be ahead of rows that nothing could make again."""
        if self._board is not None:
            self._board.flush()
        return self._curve.flush()

    def _chart(self, values: Errors) -> None:
        for name, value in values.items() if self._board is not None else ():
            self._board.add_scalar(f"Default/{name}", value, self._run.step)  # type: ignore[union-attr]
