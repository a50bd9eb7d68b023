"""Everything that a run writes about its errors: the learning curves, the log and TensorBoard's events."""

import hashlib
import logging
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from dptrain.config.input import SINGLE_TASK
from dptrain.errors import UserError
from dptrain.files import flush_to_disk, replacing, set_aside
from dptrain.formats.run_state import LEARNING_CURVE
from dptrain.train.early_stopping import AVERAGE
from dptrain.train.run import Run
from dptrain.train.task import BatchErrors, MeanErrors, Task
from dptrain.train.validation import Evaluation, Evaluations, metric_names, metric_unit

log = logging.getLogger(__name__)

ErrorsByTask = Mapping[str, MeanErrors]

_BAR = "{bar} {n}/{total}, {remaining} left{postfix}"
_DIGEST_OF_NO_ROWS = hashlib.sha256().hexdigest()


class RunLogger:
    """Writes the errors of a run to its files, the log and TensorBoard. Only the main rank has one.

    Its state is a digest of the rows of each file, by which a later job knows the files of its own run.
    """

    _progress: "Progress"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._options = run.config.training
        self._curve_columns = CurveColumns(run.tasks)
        self._validation_columns = ValidationColumns(run.tasks, run.config.validating.validation_metric)
        self._digests: dict[str, str] = {}
        self._files: dict[str, RowFile] = {}
        self._tensorboard: Any = None

    def open(self) -> None:
        """Open the files. Whatever an earlier job wrote past the step at which this one starts is dropped."""
        run = self._run
        self._open_file(LEARNING_CURVE, Path(self._options.disp_file), self._curve_columns.header(), run.step)
        for kind in run.best.rankings:
            path = run.config.validating.log_file(of_average=kind == AVERAGE)
            self._open_file(kind, path, self._validation_columns.header(), run.best.last_step)
        if self._options.tensorboard:
            self._tensorboard = summary_writer_class()(
                self._options.tensorboard_log_dir, purge_step=run.step + 1
            )
        self._progress = Progress(run.step, run.n_steps, run.clock, timed=self._options.time_training)

    def close(self) -> None:
        self._progress.close()
        if self._tensorboard is not None:
            self._tensorboard.close()

    def after_step(self, task: str, errors: BatchErrors, lr: float) -> None:
        """Advance the progress bar, and chart the step's errors if that is due."""
        self._progress.advance(self._run.n_steps)
        step = self._run.step
        if self._tensorboard is not None and (step == 1 or step % self._options.tensorboard_freq == 0):
            self._chart(task, {"lr": lr} | {name: float(error) for name, error in errors.items()})

    def add_row(self, training: ErrorsByTask, validation: ErrorsByTask, lr: float) -> None:
        """Add a row to the learning curve, and the same numbers to the log."""
        self._files[LEARNING_CURVE].add(self._curve_columns.row(self._run.step, training, validation, lr))
        self._progress.report(training, validation, lr)
        if self._tensorboard is not None:
            for task, errors in validation.items():
                self._chart(task, {f"{name}_val": error for name, error in errors.items()})

    def add_validation(self, evaluations: Evaluations) -> None:
        """Add a row to the validation log of each kind of weights."""
        for kind, by_task in evaluations.items():
            self._files[kind].add(self._validation_columns.row(self._run.step, by_task))

    def state_dict(self) -> dict[str, str]:
        """Put the rows on the disk, and return their digests.

        A checkpoint must not be ahead of rows that nothing could make again.
        """
        if self._tensorboard is not None:
            self._tensorboard.flush()
        return self._digests | {name: file.flush() for name, file in self._files.items()}

    def load_state_dict(self, digests: Mapping[str, str]) -> None:
        """Take up the digests of the rows so far. This comes before `open`."""
        self._digests = dict(digests)

    def _open_file(self, name: str, path: Path, header: list[str], last_step: int) -> None:
        self._files[name] = RowFile(path, header, last_step, self._digests.get(name, _DIGEST_OF_NO_ROWS))

    def _chart(self, task: str, values: Mapping[str, float]) -> None:
        group = "Default" if task == SINGLE_TASK else task
        for name, value in values.items():
            self._tensorboard.add_scalar(f"{group}/{name}", value, self._run.step)


def summary_writer_class() -> Any:
    """Import TensorBoard's writer, which is an optional dependency."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError("training.tensorboard needs TensorBoard: pip install tensorboard") from error
    return SummaryWriter


class _ColumnGroup(NamedTuple):
    """The columns of one error of one task.

    Attributes:
        parts: The data of each column: "val" for validation, and "trn" for training.
    """

    task: str
    error: str
    parts: tuple[str, ...]


class CurveColumns:
    """Formats the learning curve as DeePMD-kit's `lcurve.out`."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._groups = [
            _ColumnGroup(name, error, ("trn",) if task.validation is None else ("val", "trn"))
            for name, task in tasks.items()
            for error in task.loss.columns
        ]

    def header(self) -> list[str]:
        titles = ""
        for task, error, parts in self._groups:
            titles += "  " + "".join(f" {_column_title(f'{error}_{part}', task):>11}" for part in parts)
        return [
            f"# step {titles}   lr      ",
            "# If there is no available reference data, rmse_*_{val,trn} will print nan",
        ]

    def row(self, step: int, training: ErrorsByTask, validation: ErrorsByTask, lr: float) -> str:
        by_part = {"trn": training, "val": validation}
        cells = ""
        for task, error, parts in self._groups:
            values = (by_part[part].get(task, {}).get(error, math.nan) for part in parts)
            cells += "  " + "".join(f" {value:11.2e}" for value in values)
        return f"{step:7d}{cells}   {lr:8.1e}"


class ValidationColumns:
    """Formats the log of the validations on the whole set, such as `val.log`.

    Each task has columns for the energy, the force and the stress. If the steps are ranked by the virial,
    that takes the place of the stress. A task with a value has columns for that.
    """

    def __init__(self, tasks: Mapping[str, Task], ranking_metric: str) -> None:
        energy_letters = "EFV" if ranking_metric.startswith("V") else "EFS"
        self._titles = {}
        for name, task in tasks.items():
            if task.validation is not None:
                for metric in metric_names(energy_letters if task.model.readout is None else "GA"):
                    unit = metric_unit(metric).name
                    title = _column_title(metric.replace(":", "_"), name)
                    self._titles[name, metric] = f"{title}({unit})" if unit else f"{title:>12}"

    def header(self) -> list[str]:
        return ["#  step   " + "   ".join(self._titles.values())]

    def row(self, step: int, evaluations: Mapping[str, Evaluation]) -> str:
        cells = ""
        for (task, metric), title in self._titles.items():
            value = metric_unit(metric).factor * evaluations[task].errors.get(metric, math.nan)
            cells += f"   {value:{len(title)}.6g}"
        return f"{step:7d}{cells}"


def _column_title(name: str, task: str) -> str:
    return name if task == SINGLE_TASK else f"{name}_{task}"


class Progress:
    """Shows how far a job has come: a bar on a terminal, and a line in the log for each row of the curve."""

    def __init__(self, first_step: int, n_steps: int, clock: Callable[[], float], *, timed: bool) -> None:
        self._first_step = first_step
        self._step = first_step
        self._n_steps = n_steps
        self._timed = timed
        shows_bar = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            initial=first_step,
            total=n_steps,
            unit="step",
            dynamic_ncols=True,
            bar_format=_BAR,
            disable=not shows_bar,
        )
        self._clock = clock
        self._start_time = clock()
        self._reported_step = first_step
        self._reported_time = self._start_time

    def close(self) -> None:
        self._bar.close()
        steps = self._step - self._first_step
        seconds = self._clock() - self._start_time
        if self._timed and steps:
            log.info(
                f"{steps} steps took {seconds:.1f} s, {1000 * seconds / steps:.1f} ms each, "
                "without compilation."
            )

    def advance(self, n_steps: int) -> None:
        """Count a step, of a run that has `n_steps` by now."""
        self._n_steps = n_steps
        self._bar.total = n_steps
        self._step += 1
        self._bar.update()

    def report(self, training: ErrorsByTask, validation: ErrorsByTask, lr: float) -> None:
        """Log the errors, and the speed since the last report."""
        parts = [f"step {self._step}/{self._n_steps}", f"lr {lr:.1e}"]
        for task, errors in training.items():
            if errors or task == SINGLE_TASK:  # one of several tasks may not have had a step
                parts.append(f"{task} trn {_listed(errors)}".strip())
            if task in validation:
                parts.append(f"{task} val {_listed(validation[task])}".strip())
        latest = parts[-1]
        now = self._clock()
        if self._timed and self._step > self._first_step + 1:  # one step says little about the rest
            seconds_per_step = (now - self._reported_time) / (self._step - self._reported_step)
            left = timedelta(seconds=round(seconds_per_step * (self._n_steps - self._step)))
            parts.append(f"{1000 * seconds_per_step:.1f} ms/step, {left} left")
        self._reported_step = self._step
        self._reported_time = now
        # Where the bar shows them, the lines go to the log file alone.
        log.info(" | ".join(parts), extra={"in_bar": not self._bar.disable})
        self._bar.set_postfix_str(re.sub(r"\b(rmse|mae)_", "", latest))


def _listed(errors: MeanErrors) -> str:
    # An energy model has the root of its whole loss under this name, beside the errors of its terms.
    is_whole_loss = any(name.startswith(("rmse_", "mae_")) for name in errors)
    shown = {name: value for name, value in errors.items() if not (is_whole_loss and name == "rmse")}
    return " ".join(f"{name} {value:.2e}" for name, value in shown.items()) or "no labels"


class RowFile:
    """A text file with a row for each of some steps, which a later job of the run carries on."""

    def __init__(self, path: Path, header: list[str], last_step: int, digest: str) -> None:
        """Open the file, and drop the rows after `last_step`, since those steps are about to be redone.

        Args:
            digest: That of the run's rows so far. A file with other rows belongs to another run, and is set
                aside. This run's own file may have been set aside in that way, and is then brought back.
        """
        self._path = path
        own_file = _find_own_file(path, last_step, digest) if last_step else None
        lines = [] if own_file is None else _lines_until(own_file, last_step)
        has_only_header = own_file != path and path.is_file() and _lines_until(path, math.inf) == header
        if own_file != path and not has_only_header:
            set_aside(path)
        comments = [line for line in lines if line.startswith("#")]
        if comments[-len(header) :] != header:
            lines += header
        self._hash = _hash_of_rows(lines)
        with replacing(path) as scratch:
            scratch.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def add(self, row: str) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{row}\n")
        self._hash.update(row.strip().encode())

    def flush(self) -> str:
        """Put the rows on the disk, and return their digest."""
        with suppress(OSError):  # a file that the user has moved must not cost a checkpoint
            flush_to_disk(self._path)
        return self._hash.hexdigest()


def _find_own_file(path: Path, last_step: int, digest: str) -> Path | None:
    """Return the file, at `path` or set aside from there, whose rows up to `last_step` have this digest."""
    for candidate in [path, *sorted(path.parent.glob(f"{escape(path.name)}.[0-9]*"))]:
        if candidate.is_file() and _hash_of_rows(_lines_until(candidate, last_step)).hexdigest().startswith(
            digest
        ):
            return candidate
    return None


def _step_of(line: str) -> int:
    """Return the step of a row, or 0 for a line that is no row."""
    first = line.strip().partition(" ")[0]
    return int(first) if first.isdecimal() else 0


def _hash_of_rows(lines: Sequence[str]) -> "hashlib._Hash":
    return hashlib.sha256("".join(line.strip() for line in lines if _step_of(line)).encode())


def _lines_until(path: Path, last_step: float) -> list[str]:
    # A kill can cut the last line short.
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    return [line for line in lines if _step_of(line) <= last_step]
