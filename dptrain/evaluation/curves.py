"""Learning curves: a panel for each error, and a colour for each run or task."""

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
from dptrain.errors import UserError
from dptrain.evaluation.figure import LONGEST_NAME, add_legend, colours, drawing, set_plain

_ERROR = re.compile(r"(.+?)_(trn|val)(?:_(.+))?")
_WHOLE_ROW = re.compile(r"(\n|e[-+][0-9]{2}\s*)\Z", re.IGNORECASE)


class Column(NamedTuple):
    """`rmse_f_val_water` is the quantity `rmse_f`, the side `val` and the task `water`. `lr` has neither."""

    quantity: str
    side: str = ""
    task: str = ""


class Series(NamedTuple):
    steps: "array[float]"
    values: "array[float]"


def read_curve(path: Path) -> dict[Column, Series]:
    """The finite values of each column that has any. A restart may change the columns, or go back."""
    curve: dict[Column, Series] = {}
    current: list[Series] | None = None
    last = -math.inf
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            words = line.lstrip().lstrip("#").split()
            if words[:1] == ["step"]:
                current = [
                    curve.setdefault(_column(name), Series(array("d"), array("d"))) for name in words[1:]
                ]
            elif words and not line.lstrip().startswith("#"):
                whole = current is not None and len(words) == 1 + len(current) and _WHOLE_ROW.search(line)
                if current is not None and not whole and not line.endswith("\n"):
                    break  # the run is writing this row
                step, *values = _numbers(words, current, f"{path}, line {number}")
                for series in curve.values() if step <= last else ():
                    kept = bisect_left(series.steps, step)
                    del series.steps[kept:], series.values[kept:]
                last = step
                for series, value in zip(current or (), values, strict=True):
                    if math.isfinite(value):
                        series.steps.append(step)
                        series.values.append(value)
    return {column: series for column, series in curve.items() if series.steps}


def _column(name: str) -> Column:
    return Column(*found.groups("")) if (found := _ERROR.fullmatch(name)) else Column(name)


def _numbers(words: list[str], columns: list[Series] | None, place: str) -> list[float]:
    if columns is None:
        raise UserError(f'{place} comes before any header such as "# step rmse_trn lr". Give an lcurve.out.')
    if len(words) != 1 + len(columns):
        raise UserError(
            f"{place} has {len(words)} columns, and its header has {1 + len(columns)}. Mend or remove it."
        )
    try:
        return [int(words[0]), *map(float, words[1:])]
    except ValueError as error:
        raise UserError(
            f"{place} should hold numbers: {shortened(str(error))}. Mend or remove it."
        ) from error


_MOST_POINTS = 500
_TERMS = {
    "e": "Energy {}, eV/atom",
    "f": "Force {}, eV/Å",
    "v": "Virial {}, eV/atom",
    "ae": "Atomic energy {}, eV",
    "pf": "Weighted force {}, eV/Å",
}
_TITLES = {
    f"{kind}_{term}": title.format(kind.upper()) for term, title in _TERMS.items() for kind in ("rmse", "mae")
}
_LAST_TITLES = {"rmse": "Square root of the loss", "lr": "Learning rate"}
_SIDES = {"val": "validation", "trn": "training"}
_PALE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9, "alpha": 0.6}


def draw_curves(
    path: Path, runs: Sequence[tuple[str, dict[Column, Series]]], *, average: int = 1, log_steps: bool = False
) -> None:
    """Draw each named curve. A point is the mean of `average` rows, or of more in a long curve."""
    present = dict.fromkeys(column.quantity for _, curve in runs for column in curve)
    known = _TITLES | _LAST_TITLES
    order = [*_TITLES, *(name for name in present if name not in known), *_LAST_TITLES]
    quantities = [name for name in order if name in present]
    # A line is a run, or one of its tasks. Columns without a task, such as the rate, go with the first.
    tasks = [list(dict.fromkeys(column.task for column in curve if column.task)) or [""] for _, curve in runs]
    lines = [(number, task) for number, own in enumerate(tasks) for task in own]
    colour = dict(zip(lines, colours(len(lines)), strict=True))
    legend: list[tuple[Artist, str]] = [
        (Line2D([], [], color=colour[number, task]), runs[number][0] + f": {task}" * bool(task))
        for number, task in lines
    ]
    sides = {column.side for _, curve in runs for column in curve}
    styles = {"": {}, "val": {}, "trn": _PALE if "val" in sides else {}}
    legend += [
        (Line2D([], [], color="black", **styles[side]), _SIDES[side]) for side in _SIDES if side in sides
    ]

    n_rows = math.ceil(len(quantities) / 3)
    n_columns = math.ceil(len(quantities) / n_rows)
    width = max(6.0, 3.7 * n_columns)
    per_row = max(1, int(width / (0.7 + 0.075 * min(LONGEST_NAME, max(len(name) for _, name in legend)))))
    with drawing(path, width, 2.9 * n_rows + 0.22 * math.ceil(len(legend) / per_row)) as figure:
        panels = {name: figure.add_subplot(n_rows, n_columns, at) for at, name in enumerate(quantities, 1)}
        for number, (_, curve) in enumerate(runs):
            for column, series in curve.items():
                own = colour[number, column.task or tasks[number][0]]
                _line(panels[column.quantity], series, average, own, styles[column.side])
        last = max(series.steps[-1] for _, curve in runs for series in curve.values())
        for name, axes in panels.items():
            set_plain(axes.title, known.get(name, name))
            _scale(axes, last, log_steps)
        add_legend(figure, legend, loc="outside lower center", ncols=per_row)


def _line(axes: Axes, series: Series, average: int, colour: Any, style: dict[str, Any]) -> None:
    steps, values = np.asarray(series.steps), np.asarray(series.values)
    size = max(average, math.ceil(len(steps) / _MOST_POINTS))
    if size > 1:
        starts = np.arange(0, len(steps), size)
        counts = np.diff(starts, append=len(steps))
        steps = np.add.reduceat(steps, starts) / counts
        # The band keeps a spike in sight, which the mean would hide.
        band = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        axes.fill_between(steps, *band, color=colour, alpha=0.1, linewidth=0)
        values = np.add.reduceat(values, starts) / counts
    axes.plot(steps, values, color=colour, marker="." if len(steps) < 30 else "", **style)


def _scale(axes: Axes, last_step: float, log_steps: bool) -> None:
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
