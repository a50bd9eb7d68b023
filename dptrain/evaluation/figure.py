"""What all pictures share: their look, the safe display of users' text, and saving."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from dptrain.errors import one_line
from dptrain.files import replacing

log = logging.getLogger(__name__)

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}
LONGEST_NAME = 70  # characters


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this many inches, and save it as `path` when the block ends. It needs no display."""
    # The style starts from the defaults, since a matplotlibrc with usetex would hand file names to LaTeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure = Figure(figsize=(width, height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.06))
        yield figure
        with replacing(path) as scratch:
            figure.savefig(scratch, dpi=130)
    # matplotlib warns of such things as a missing glyph, often many times over.
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        log.warning(f"{path}: {message}")


def distinct_colours(count: int) -> list[Any]:
    """Return matplotlib's usual ten colours or, if more are needed, even steps along a colour map."""
    if count <= 10:
        return [f"C{index}" for index in range(count)]
    return [matplotlib.colormaps["turbo"](index / (count - 1)) for index in range(count)]


def set_plain_text(text: Text, content: str, longest: int = LONGEST_NAME) -> None:
    """Show a user's text as it is, so that `$` starts no formula. A long one loses its beginning."""
    content = one_line(content)
    text.set_text(content if len(content) <= longest else f"…{content[1 - longest :]}")
    text.set_parse_math(False)


def add_legend(owner: Axes | Figure, entries: Sequence[tuple[Artist, str]], **options: Any) -> None:
    """Add a legend whose names are users' text."""
    # The names go in afterwards, because matplotlib drops those that begin with an underscore.
    legend = owner.legend([handle for handle, _ in entries], ["x"] * len(entries), **options)
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        set_plain_text(text, name)
