"""Drawing the curves of `dptrain probe`, with a panel for each kind of probe."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptrain.evaluation.figure import add_legend, distinct_colours, drawing, set_plain_text
from dptrain.probe.subject import Finding

_MOST_IN_LEGEND = 10
_LONGEST_NAME = 40


class _Panel(NamedTuple):
    """The keys of a finding's values that are drawn, and the titles of their axes.

    Attributes:
        linear_up_to: The energy in eV beyond which the axis is logarithmic, if the curves go far beyond it.
    """

    x: str
    y: str
    x_title: str
    y_title: str
    linear_up_to: float | None = None


_PANELS = {
    "dimers": _Panel("distance", "energy", "distance, Å", "energy above the two atoms, eV", 10),
    "scaling": _Panel(
        "scale", "energy_per_atom", "scale of all lengths", "energy above the well, eV/atom", 10
    ),
    "crystals": _Panel("volume_per_atom", "energy_per_atom", "volume, Å³/atom", "energy, eV/atom"),
    "dynamics": _Panel("time", "energy_per_atom", "time, ps", "potential energy above the start, eV/atom"),
}


def draw_findings(
    path: Path, findings: Mapping[str, list[Finding]], titles: Mapping[str, str], title: str
) -> None:
    """Draw each finding that has a curve. Those that fail are dashed, and come first in the legend."""
    drawn = {
        kind: [each for each in of_kind if _PANELS[kind].x in each.values]
        for kind, of_kind in findings.items()
    }
    drawn = {kind: of_kind for kind, of_kind in drawn.items() if of_kind}
    with drawing(path, 3.8 * len(drawn), 5.6) as figure:
        for (kind, of_kind), axes in zip(
            drawn.items(), figure.subplots(1, len(drawn), squeeze=False)[0], strict=True
        ):
            panel = _PANELS[kind]
            failed_first = sorted(of_kind, key=lambda finding: finding.level != "fail")
            entries = []
            for finding, colour in zip(failed_first, distinct_colours(len(of_kind)), strict=True):
                style = "--" if finding.level == "fail" else "-"
                (line,) = axes.plot(
                    finding.values[panel.x], finding.values[panel.y], style, color=colour, lw=1.2
                )
                name = (
                    finding.name
                    if len(finding.name) <= _LONGEST_NAME
                    else f"…{finding.name[-_LONGEST_NAME:]}"
                )
                entries.append((line, f"{name}: {finding.level}"))
            if panel.linear_up_to is not None and np.abs(axes.get_ylim()).max() > 3 * panel.linear_up_to:
                axes.set_yscale("symlog", linthresh=panel.linear_up_to, linscale=2)
                axes.yaxis.set_major_formatter("{x:g}")
            axes.axhline(0, color="black", linewidth=0.5)
            axes.set(title=titles[kind], xlabel=panel.x_title, ylabel=panel.y_title)
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "fontsize": 7}
            add_legend(axes, entries[:_MOST_IN_LEGEND], **below)
        set_plain_text(figure.suptitle(""), title)
