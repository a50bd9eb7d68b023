"""Reading `lcurve.out` and drawing it, with a panel for each error and a colour for each run or task."""

import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from dptrain.config.findings import shortened
from dptrain.config.input import SINGLE_TASK
from dptrain.config.loss import TERMS
from dptrain.errors import UserError
from dptrain.evaluation.figure import LONGEST_NAME, add_legend, distinct_colours, drawing, set_plain_text

_ERROR_COLUMN = re.compile(r"(.+?)_(trn|val)(?:_(.+))?")
# A row is whole once its line has ended, or its last number has both digits of its exponent.
_END_OF_ROW = re.compile(r"(\n|e[-+][0-9]{2}\s*)\Z", re.IGNORECASE)

# The titles of the panels, in their order. Columns that are unknown here go between the two tables.
_FIRST_TITLES = {
    f"{measure}_{term.name}": f"{term.title.capitalize()} {measure.upper()}, {term.unit}"
    for term in TERMS.values()
    for measure in ("rmse", "mae")
}
_FIRST_TITLES |= {
    f"rmse_{scope}_{name}": f"{title} RMSE, {words}"
    for name, title in (
        ("dipole", "Dipole"),
        ("polar", "Polarisability"),
        ("dos", "DOS"),
        ("cdf", "Summed DOS"),
    )
    for scope, words in (("local", "of atoms"), ("global", "of frames, per atom"))
}
_LAST_TITLES = {"rmse": "Square root of the loss", "lr": "Learning rate"}
_TITLES = _FIRST_TITLES | _LAST_TITLES
_SPLIT_NAMES = {"val": "validation", "trn": "training"}
_PALE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9, "alpha": 0.6}
_MOST_POINTS = 500  # of a line
_MOST_PANELS_IN_ROW = 3


class Column(NamedTuple):
    """The parts of a column's name.

    `rmse_f_val_water` is the quantity `rmse_f`, the split `val` and the task `water`. `lr` has neither.
    """

    quantity: str
    split: str = ""
    task: str = SINGLE_TASK


class Series(NamedTuple):
    """The finite values of one column, and their steps in rising order."""

    steps: "array[float]"
    values: "array[float]"


Curve = dict[Column, Series]


class NamedCurve(NamedTuple):
    """The curve of one run, and the run's name in the legend."""

    name: str
    curve: Curve


def read_curve(path: Path) -> Curve:
    """Return each column of an `lcurve.out` that has a finite value.

    A restart may write a header with other columns. It may also go back, and its rows then replace those
    of the steps that it repeats.
    """
    curve: Curve = {}
    under_header: list[Series] | None = None
    last_step = -math.inf
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            words = line.lstrip().lstrip("#").split()
            if words[:1] == ["step"]:
                columns = [_parse_column(name) for name in words[1:]]
                under_header = [
                    curve.setdefault(column, Series(array("d"), array("d"))) for column in columns
                ]
                continue
            if not words or line.lstrip().startswith("#"):
                continue
            place = f"{path}, line {number}"
            if under_header is None:
                raise UserError(
                    f'{place} comes before any header such as "# step rmse_trn lr". Give an lcurve.out.'
                )
            n_columns = 1 + len(under_header)
            is_whole = len(words) == n_columns and _END_OF_ROW.search(line)
            if not is_whole and not line.endswith("\n"):
                break  # the run is writing this row
            step, *values = _parse_row(words, n_columns, place)
            if step <= last_step:
                _drop_steps_from(curve, step)
            last_step = step
            for series, value in zip(under_header, values, strict=True):
                if math.isfinite(value):
                    series.steps.append(step)
                    series.values.append(value)
    return {column: series for column, series in curve.items() if series.steps}


def _parse_column(name: str) -> Column:
    match = _ERROR_COLUMN.fullmatch(name)
    return Column(*match.groups(SINGLE_TASK)) if match else Column(name)


def _parse_row(words: list[str], n_columns: int, place: str) -> list[float]:
    if len(words) != n_columns:
        raise UserError(
            f"{place} has {len(words)} columns, and its header has {n_columns}. Mend or remove it."
        )
    try:
        return [int(words[0]), *map(float, words[1:])]
    except ValueError as error:
        raise UserError(
            f"{place} should hold numbers: {shortened(str(error))}. Mend or remove it."
        ) from error


def _drop_steps_from(curve: Curve, step: float) -> None:
    for series in curve.values():
        n_kept = bisect_left(series.steps, step)
        del series.steps[n_kept:]
        del series.values[n_kept:]


def draw_curves(path: Path, runs: Sequence[NamedCurve], *, average: int = 1, log_steps: bool = False) -> None:
    """Draw the runs' curves together. A point is the mean of `average` rows, or more in a long curve."""
    columns = [column for run in runs for column in run.curve]
    quantities = _quantities_in_order(columns)
    splits = {column.split for column in columns}
    styles = {"": {}, "val": {}, "trn": _PALE if "val" in splits else {}}
    colours = _colours_of_tasks(runs)

    legend: list[tuple[Artist, str]] = []
    for run, colour_of_task in zip(runs, colours, strict=True):
        for task, colour in colour_of_task.items():
            name = run.name if task == SINGLE_TASK else f"{run.name}: {task}"
            legend.append((Line2D([], [], color=colour), name))
    for split, name in _SPLIT_NAMES.items():
        if split in splits:
            legend.append((Line2D([], [], color="black", **styles[split]), name))

    # All lengths are in inches.
    n_rows = math.ceil(len(quantities) / _MOST_PANELS_IN_ROW)
    n_columns = math.ceil(len(quantities) / n_rows)
    width = max(6.0, 3.7 * n_columns)
    entry_width = 0.7 + 0.075 * min(LONGEST_NAME, max(len(name) for _, name in legend))
    legend_columns = max(1, int(width / entry_width))
    height = 2.9 * n_rows + 0.22 * math.ceil(len(legend) / legend_columns)

    last_step = max(series.steps[-1] for run in runs for series in run.curve.values())
    with drawing(path, width, height) as figure:
        panels = {
            quantity: figure.add_subplot(n_rows, n_columns, position)
            for position, quantity in enumerate(quantities, 1)
        }
        for run, colour_of_task in zip(runs, colours, strict=True):
            # A column without a task, such as the learning rate, goes with the run's first task.
            first_colour = next(iter(colour_of_task.values()))
            for column, series in run.curve.items():
                colour = colour_of_task.get(column.task, first_colour)
                _draw_line(panels[column.quantity], series, average, colour, styles[column.split])
        for quantity, axes in panels.items():
            set_plain_text(axes.title, _TITLES.get(quantity, quantity))
            _set_scales(axes, last_step, log_steps)
        add_legend(figure, legend, loc="outside lower center", ncols=legend_columns)


def _quantities_in_order(columns: Sequence[Column]) -> list[str]:
    """Return the quantity of each panel."""
    present = dict.fromkeys(column.quantity for column in columns)
    unknown = [quantity for quantity in present if quantity not in _TITLES]
    return [quantity for quantity in (*_FIRST_TITLES, *unknown, *_LAST_TITLES) if quantity in present]


def _colours_of_tasks(runs: Sequence[NamedCurve]) -> list[dict[str, Any]]:
    """Return, for each run, the colour of each of its tasks. No colour is used twice."""
    tasks_of_runs = []
    for run in runs:
        tasks = dict.fromkeys(column.task for column in run.curve if column.task != SINGLE_TASK)
        tasks_of_runs.append(list(tasks) or [SINGLE_TASK])
    unused = iter(distinct_colours(sum(map(len, tasks_of_runs))))
    return [{task: next(unused) for task in tasks} for tasks in tasks_of_runs]


def _draw_line(axes: Axes, series: Series, average: int, colour: Any, style: dict[str, Any]) -> None:
    steps = np.asarray(series.steps)
    values = np.asarray(series.values)
    rows_per_point = max(average, math.ceil(len(steps) / _MOST_POINTS))
    if rows_per_point > 1:
        starts = np.arange(0, len(steps), rows_per_point)
        counts = np.diff(starts, append=len(steps))
        steps = np.add.reduceat(steps, starts) / counts
        # A band from the lowest value to the highest keeps a spike in sight, which the mean would hide.
        lowest = np.minimum.reduceat(values, starts)
        highest = np.maximum.reduceat(values, starts)
        axes.fill_between(steps, lowest, highest, color=colour, alpha=0.1, linewidth=0)
        values = np.add.reduceat(values, starts) / counts
    axes.plot(steps, values, color=colour, marker="." if len(steps) < 30 else "", **style)


def _set_scales(axes: Axes, last_step: float, log_steps: bool) -> None:
    if any(np.max(line.get_ydata()) > 0 for line in axes.lines):
        axes.set_yscale("log", nonpositive="mask")  # a warm-up starts from a rate of zero
        low, high = axes.get_ylim()
        if high < 100 * low:  # too few powers of ten to read values from
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    if log_steps:
        axes.set_xscale("log", nonpositive="mask")
    else:
        axes.set_xlim(-0.02 * max(last_step, 1), 1.02 * max(last_step, 1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
