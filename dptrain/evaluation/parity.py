"""Drawing the parity plots of `dptrain test --plot`, with a histogram of the errors below each."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from dptrain.errors import UserError
from dptrain.evaluation.figure import add_legend, distinct_colours, drawing, set_plain_text
from dptrain.evaluation.report import ErrorReport, format_error
from dptrain.evaluation.samples import Points, Samples
from dptrain.graph.structure import Floats
from dptrain.metrics import BY_ELEMENT, INTENSIVE, Quantity
from dptrain.targets import ENERGY

_GREY = "#56677a"
_MOST_LEGEND_COLUMNS = 14
_MOST_COLOURED_GROUPS = 24


def draw_parity(
    path: Path, samples: Samples, report: ErrorReport, model_name: str, groups: Sequence[str]
) -> None:
    """Draw a column for each quantity. Points are coloured by their atom's element or their frame's group.

    Args:
        groups: The names of the groups, in the order of their numbers in `samples`.
    """
    quantities = [quantity for name, quantity in INTENSIVE.items() if name in samples]
    if not quantities:
        raise UserError(f"{path} was not drawn: the tested frames have no label to compare with.")
    total = report.total
    coloured_types = sorted(total.elements) if samples.keys() & BY_ELEMENT else []
    coloured_groups = groups if 1 < len(groups) <= _MOST_COLOURED_GROUPS else []
    colours = to_rgba_array(distinct_colours(len(coloured_types) + len(coloured_groups)))
    palette = np.zeros((len(report.type_map), 4))
    palette[coloured_types] = colours[: len(coloured_types)]
    group_palette = (
        colours[len(coloured_types) :] if coloured_groups else to_rgba_array([_GREY] * len(groups))
    )
    entries = [(_dot(palette[kind], "o"), report.type_map[kind]) for kind in coloured_types]
    entries += [(_dot(group_palette[number], "s"), name) for number, name in enumerate(coloured_groups)]

    legend_columns = min(_MOST_LEGEND_COLUMNS, (2 if coloured_groups else 4) * len(quantities))
    width = max(4.2, 3.1 * len(quantities))
    height = 5.8 + 0.2 * math.ceil(len(entries) / legend_columns)
    with drawing(path, width, height) as figure:
        grid = figure.subplots(2, len(quantities), squeeze=False, height_ratios=[3, 1.7])
        for quantity, (above, below) in zip(quantities, grid.T, strict=True):
            own_palette = palette if quantity.target.per_atom else group_palette
            _draw_points(above, quantity, samples[quantity.name], own_palette)
            _draw_histogram(below, quantity, samples[quantity.name])
            mae = format_error(quantity, total.mae(quantity.name))
            rmse = format_error(quantity, total.rmse(quantity.name))
            below.set_title(f"MAE {mae}, RMSE {rmse} {quantity.error_unit.name}", fontsize=9)
        if entries:
            add_legend(figure, entries, loc="outside lower center", ncols=legend_columns, handletextpad=0)
        noun = "frames" if total.frames > 1 else "frame"
        title = f"{model_name} on {total.frames:,} {noun}"
        set_plain_text(figure.suptitle(""), title, longest=int(10 * width))


def _dot(colour: Floats, marker: str) -> Line2D:
    return Line2D([], [], ls="", marker=marker, color=tuple(colour))


def _draw_points(axes: Axes, quantity: Quantity, points: Points, palette: Floats) -> None:
    """Draw predictions against labels, with the diagonal. `palette` has the colour of each type or group."""
    label, prediction, tags = points.sample()
    title = quantity.title[0].upper() + quantity.title[1:]
    if quantity.target is ENERGY and (fit := _composition_fit(tags[:, 1:], label)) is not None:
        label = label - fit
        prediction = prediction - fit
        title = "Energy, less a fit to the composition"
    if len(label) < points.count:
        title += f" ({len(label):,} of {points.count:,})"
    unit = quantity.value_unit
    label = label * unit.factor
    prediction = prediction * unit.factor
    colour = palette[tags[:, 0].astype(int)]
    marker = "o" if quantity.target.per_atom else "s"
    size = 12 if len(label) < 500 else 6
    axes.scatter(label, prediction, s=size, c=colour, marker=marker, alpha=0.6, linewidths=0, rasterized=True)

    low = min(label.min(), prediction.min())
    high = max(label.max(), prediction.max())
    margin = max(0.05 * (high - low), 1e-6)
    limits = (low - margin, high + margin)
    axes.plot(limits, limits, color="black", linewidth=0.6)
    axes.set(xlim=limits, ylim=limits, title=title)
    axes.set(xlabel=unit.after("label"), ylabel=unit.after("prediction"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 4, 5, 10]))


def _composition_fit(shares: Floats, energy: Floats) -> Floats | None:
    """Return the part of each energy per atom that the shares of the types explain.

    Compositions differ by far more than any error, and would each shrink to one dot on the diagonal. The
    result is None if there is only one composition, or too few frames for the fit.
    """
    per_type, _, rank, _ = np.linalg.lstsq(shares, energy)
    return shares @ per_type if 1 < rank <= len(energy) // 2 else None


def _draw_histogram(axes: Axes, quantity: Quantity, points: Points) -> None:
    unit = quantity.error_unit
    n_bars = min(60, max(10, 2 * math.isqrt(points.count)))
    counts, edges = points.histogram().bars(n_bars)
    axes.stairs(counts, edges * unit.factor, fill=True, facecolor=_GREY, edgecolor=_GREY, linewidth=0.8)
    axes.axvline(0, color="black", linewidth=0.6)
    # On a linear scale, the few large errors that matter most would not show.
    axes.set(yscale="log", ylim=(0.6, max(12, 1.5 * counts.max())))
    axes.set(xlabel=unit.after("prediction − label"), ylabel="count")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_minor_formatter(NullFormatter())
