"""Parity plots, with a histogram of the errors below each."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from dptrain.errors import UserError
from dptrain.evaluation.figure import add_legend, colours, drawing, set_plain
from dptrain.evaluation.report import SHOWN, Quantity, Report, rounded
from dptrain.evaluation.samples import Points, Samples
from dptrain.graph.structure import Floats

_GREY = "#56677a"
_LEGEND_COLUMNS = 14


def draw_parity(path: Path, samples: Samples, report: Report, model_name: str) -> None:
    if not (names := [name for name in SHOWN if name in samples]):
        raise UserError(f"{path} was not drawn: the tested frames have no label to compare with.")
    kinds = sorted(report.total.elements) if samples.keys() & {"f", "ae"} else []
    palette = np.zeros((len(report.type_map), 4))
    palette[kinds] = to_rgba_array(colours(len(kinds)))
    columns = min(_LEGEND_COLUMNS, 4 * len(names))
    width = max(4.2, 3.1 * len(names))
    with drawing(path, width, 5.8 + 0.2 * math.ceil(len(kinds) / columns)) as figure:
        grid = figure.subplots(2, len(names), squeeze=False, height_ratios=[3, 1.7])
        for name, (above, below) in zip(names, grid.T, strict=True):
            quantity = SHOWN[name]
            _parity(above, name, samples[name], palette)
            _histogram(below, quantity, samples[name])
            mae, rmse = (
                rounded(f(name) * quantity.error_scale) for f in (report.total.mae, report.total.rmse)
            )
            below.set_title(f"MAE {mae}, RMSE {rmse} {quantity.error_unit}", fontsize=9)
        if kinds:
            dots = [(Line2D([], [], ls="", marker="o", color=palette[k]), report.type_map[k]) for k in kinds]
            add_legend(figure, dots, loc="outside lower center", ncols=columns, handletextpad=0)
        frames = report.total.frames
        title = f"{model_name} on {frames:,} frame{'s' * (frames > 1)}"
        set_plain(figure.suptitle(""), title, longest=int(10 * width))


def _parity(axes: Axes, name: str, points: Points, palette: Floats) -> None:
    quantity, (label, prediction, tags) = SHOWN[name], points.sample()
    title = quantity.title.capitalize()
    if name == "e_peratom" and (fit := _composition_fit(tags, label)) is not None:
        label, prediction, title = label - fit, prediction - fit, "Energy, less a fit to the composition"
    if len(label) < points.count:
        title += f" ({len(label):,} of {points.count:,})"
    label, prediction = label * quantity.scale, prediction * quantity.scale
    colour = palette[tags[:, 0].astype(int)] if name in ("f", "ae") else _GREY
    size = 12 if len(label) < 500 else 6
    axes.scatter(label, prediction, s=size, c=colour, alpha=0.6, linewidths=0, rasterized=True)

    low, high = min(label.min(), prediction.min()), max(label.max(), prediction.max())
    margin = max(0.05 * (high - low), 1e-6)
    limits = (low - margin, high + margin)
    axes.plot(limits, limits, color="black", linewidth=0.6)
    axes.set(xlim=limits, ylim=limits, title=title)
    axes.set(xlabel=f"label, {quantity.unit}", ylabel=f"prediction, {quantity.unit}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 4, 5, 10]))


def _composition_fit(shares: Floats, energy: Floats) -> Floats | None:
    """Compositions differ by far more than any error, and would each shrink to one dot on the diagonal."""
    per_type, _, rank, _ = np.linalg.lstsq(shares, energy)
    return shares @ per_type if 1 < rank <= len(energy) // 2 else None


def _histogram(axes: Axes, quantity: Quantity, points: Points) -> None:
    counts, edges = points.histogram().bars(min(60, max(10, 2 * math.isqrt(points.count))))
    axes.stairs(
        counts, edges * quantity.error_scale, fill=True, facecolor=_GREY, edgecolor=_GREY, linewidth=0.8
    )
    axes.axvline(0, color="black", linewidth=0.6)
    # On a linear scale, the few large errors that matter most would not show.
    axes.set(yscale="log", ylim=(0.6, max(12, 1.5 * counts.max())))
    axes.set(xlabel=f"prediction − label, {quantity.error_unit}", ylabel="count")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_minor_formatter(NullFormatter())
