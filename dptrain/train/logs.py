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
from typing import Any

from tqdm import tqdm

from dptrain.errors import UserError
from dptrain.files import flush_to_disk, replacing, set_aside
from dptrain.train.early_stopping import AVERAGE
from dptrain.train.run import Run, Task
from dptrain.train.step import Errors as StepErrors
from dptrain.train.validation import QUANTITIES, Result, Results

log = logging.getLogger(__name__)

Errors = Mapping[str, float]


class CurveColumns:
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._groups = [
            (name, error, ("trn",) if task.validation is None else ("val", "trn"))
            for name, task in tasks.items()
            for error in task.head.loss.columns
        ]

    def header(self) -> list[str]:
        names = "".join(
            "  " + "".join(f" {_of_task(f'{error}_{side}', task):>11}" for side in sides)
            for task, error, sides in self._groups
        )
        return [
            f"# step {names}   lr      ",
            "# If there is no available reference data, rmse_*_{val,trn} will print nan",
        ]

    def row(
        self, step: int, training: Mapping[str, Errors], validation: Mapping[str, Errors], rate: float
    ) -> str:
        values = {"trn": training, "val": validation}
        cells = (
            "  " + "".join(f" {values[side].get(task, {}).get(error, math.nan):11.2e}" for side in sides)
            for task, error, sides in self._groups
        )
        return f"{step:7d}{''.join(cells)}   {rate:8.1e}"


class ValidationColumns:
    """The last two are the stress or, if that is the `metric`, the virial."""

    def __init__(self, tasks: Mapping[str, Task], metric: str) -> None:
        self._titles = {
            (name, f"{letter}:{mean}"): f"{_of_task(f'{letter}_{mean}', name)}({QUANTITIES[letter].unit})"
            for name, task in tasks.items()
            for letter in ("E", "F", "V" if metric[0] == "V" else "S")
            for mean in ("MAE", "RMSE")
            if task.validation is not None
        }

    def header(self) -> list[str]:
        return ["#  step   " + "   ".join(self._titles.values())]

    def row(self, step: int, results: Mapping[str, Result]) -> str:
        cells = (
            f"   {1000 * results[task].errors.get(error, math.nan):{len(title)}.6g}"
            for (task, error), title in self._titles.items()
        )
        return f"{step:7d}{''.join(cells)}"


def _of_task(name: str, task: str) -> str:
    return f"{name}_{task}" if task else name


_BAR = "{bar} {n}/{total}, {remaining} left{postfix}"


class Progress:
    def __init__(self, first_step: int, n_steps: int, clock: Callable[[], float], *, timed: bool) -> None:
        self._first, self._step, self._n_steps, self._timed = first_step, first_step, n_steps, timed
        shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            initial=first_step,
            total=n_steps,
            unit="step",
            dynamic_ncols=True,
            bar_format=_BAR,
            disable=not shown,
        )
        self._clock, self._start = clock, clock()
        self._last_report = first_step, self._start

    def close(self) -> None:
        self._bar.close()
        steps, seconds = self._step - self._first, self._clock() - self._start
        if self._timed and steps:
            log.info(
                f"{steps} steps took {seconds:.1f} s, {1000 * seconds / steps:.1f} ms each, "
                "without compilation."
            )

    def advance(self) -> None:
        self._step += 1
        self._bar.update()

    def report(self, training: Mapping[str, Errors], validation: Mapping[str, Errors], rate: float) -> None:
        """Both are by task."""
        parts = [f"step {self._step}/{self._n_steps}", f"lr {rate:.1e}"]
        for task, errors in training.items():
            parts += [f"{task} trn {_listed(errors)}".strip()] if errors or not task else []
            parts += [f"{task} val {_listed(validation[task])}".strip()] if task in validation else []
        latest = parts[-1]
        (step, then), now = self._last_report, self._clock()
        self._last_report = self._step, now
        if self._timed and self._step > self._first + 1:  # one step says little about the rest
            each = (now - then) / (self._step - step)
            left = timedelta(seconds=round(each * (self._n_steps - self._step)))
            parts.append(f"{1000 * each:.1f} ms/step, {left} left")
        # Where the bar shows them, the lines go to the log file alone.
        log.info(" | ".join(parts), extra={"in_bar": not self._bar.disable})
        self._bar.set_postfix_str(re.sub(r"\b(rmse|mae)_", "", latest))


def _listed(errors: Errors) -> str:
    return " ".join(f"{name} {value:.2e}" for name, value in errors.items() if name != "rmse") or "no labels"


NO_ROWS = hashlib.sha256().hexdigest()


class RowFile:
    """Opens the file for a run whose rows go up to `step`. Any past that are about to be redone.

    `digest` is that of the run's rows so far, or None if it was not recorded. A file with other rows belongs
    to another run, and is set aside as this run's own may have been.
    """

    def __init__(self, path: Path, header: list[str], step: int, digest: str | None) -> None:
        self._path = path
        numbered = sorted(path.parent.glob(f"{escape(path.name)}.[0-9]*"))
        candidates = [path, *numbered] if step else []
        found = ((each, _lines_until(each, step)) for each in candidates if each.is_file())
        source, lines = next(
            (each for each in found if digest in (None, _hash(each[1]).hexdigest())), (None, [])
        )
        if source != path and not (path.is_file() and _lines_until(path, 2**63) == header):
            set_aside(path)
        if [line for line in lines if line.startswith("#")][-len(header) :] != header:
            lines += header
        self._rows = _hash(lines)
        with replacing(path) as scratch:
            scratch.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def add(self, row: str) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{row}\n")
        self._rows.update(row.strip().encode())

    def flush(self) -> str:
        """Put the rows on the disk, and return their digest."""
        with suppress(OSError):  # a file that the user has moved must not cost a checkpoint
            flush_to_disk(self._path)
        return self._rows.hexdigest()


def _step_of(line: str) -> int:
    """0 for a line that is no row."""
    first = line.strip().partition(" ")[0]
    return int(first) if first.isdecimal() else 0


def _hash(lines: Sequence[str]) -> "hashlib._Hash":
    return hashlib.sha256("".join(line.strip() for line in lines if _step_of(line)).encode())


def _lines_until(path: Path, step: int) -> list[str]:
    # A kill can cut the last line short.
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    return [line for line in lines if _step_of(line) <= step]


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError("training.tensorboard needs TensorBoard: pip install tensorboard") from error
    return SummaryWriter


class RunLogger:
    """Whatever an earlier job reported past the step at which this one starts is dropped."""

    def __init__(self, run: Run, digests: Mapping[str, str | None]) -> None:
        """`digests` are those of the rows so far: of the curve under "", and of each kind of validation."""
        self._run, self._digests = run, dict(digests)
        options, validating = run.config.training, run.config.validating
        self._curve, self._whole = (
            CurveColumns(run.tasks),
            ValidationColumns(run.tasks, validating.validation_metric),
        )
        self._files = {"": RowFile(Path(options.disp_file), self._curve.header(), run.step, digests.get(""))}
        for kind in run.judge.standings:
            path = validating.log_file(of_average=kind == AVERAGE)
            self._files[kind] = RowFile(
                path, self._whole.header(), run.judge.step, digests.get(kind, NO_ROWS)
            )
        self._board = None
        if options.tensorboard:
            self._board = summary_writer()(options.tensorboard_log_dir, purge_step=run.step + 1)
        self._progress = Progress(run.step, run.schedule.n_steps, run.clock, timed=options.time_training)

    def close(self) -> None:
        self._progress.close()
        if self._board is not None:
            self._board.close()

    def after_step(self, task: str, errors: StepErrors, rate: float) -> None:
        self._progress.advance()
        step = self._run.step
        if self._board is not None and (step == 1 or step % self._run.config.training.tensorboard_freq == 0):
            self._chart(task, {"lr": rate} | {name: float(value) for name, value in errors.items()})

    def add_row(self, training: Mapping[str, Errors], validation: Mapping[str, Errors], rate: float) -> None:
        """Both are by task."""
        self._files[""].add(self._curve.row(self._run.step, training, validation, rate))
        self._progress.report(training, validation, rate)
        for task, errors in validation.items():
            self._chart(task, {f"{name}_val": value for name, value in errors.items()})

    def add_validation(self, results: Results) -> None:
        for kind, by_task in results.items():
            self._files[kind].add(self._whole.row(self._run.step, by_task))

    def flush(self) -> dict[str, str | None]:
        """Return the digests. A checkpoint must not be ahead of rows that nothing could make again."""
        if self._board is not None:
            self._board.flush()
        return self._digests | {kind: file.flush() for kind, file in self._files.items()}

    def _chart(self, task: str, values: Errors) -> None:
        for name, value in values.items() if self._board is not None else ():
            self._board.add_scalar(f"{task or 'Default'}/{name}", value, self._run.step)  # type: ignore[union-attr]
