"""What a test found, as tables for people and as JSON for programs."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from dptrain.data.source import DEFAULT_GROUP
from dptrain.data.system import Frame, group_suffix
from dptrain.errors import one_line
from dptrain.metrics import INTENSIVE, QUANTITIES, ErrorSums, Pair, Quantity
from dptrain.targets import ATOM_ENERGY

FORMAT = 1  # of the JSON


class FrameError(NamedTuple):
    """A frame's error in one quantity.

    Attributes:
        error: The root mean square over its components, in eV and Å.
        source, frame: Its folder or file and its number there, as `exclude_frames` takes them.
        config_type: The name of its group.
        atom, atom_error: For a quantity of atoms, the one whose error is the longest vector, and that length.
    """

    error: float
    source: str
    frame: int
    config_type: str
    atom: int | None = None
    atom_error: float = 0.0


class _HeapEntry(NamedTuple):
    """Orders frames by their errors. `priority` falls with each arrival, so a tie keeps the first."""

    error: float
    priority: int
    frame_error: FrameError


class WorstFrames:
    """Keeps the `size` frames with the largest errors, for each quantity that validation also reports."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._priorities = count(0, -1)
        self._heaps: dict[str, list[_HeapEntry]] = {
            name: [] for name, quantity in INTENSIVE.items() if quantity.target is not ATOM_ENERGY
        }

    def add(self, frame: Frame, pairs: dict[str, Pair]) -> None:
        for name in pairs.keys() & self._heaps.keys():
            rows = pairs[name].counted
            if not len(rows):
                continue
            squares = (pairs[name].prediction - pairs[name].label)[rows] ** 2
            found = FrameError(float(np.sqrt(squares.mean())), *frame.source, frame.config_type)
            if QUANTITIES[name].target.per_atom:
                lengths = np.sqrt(squares.sum(1))
                found = found._replace(atom=int(rows[lengths.argmax()]), atom_error=float(lengths.max()))
            heap = self._heaps[name]
            push = heapq.heappush if len(heap) < self._size else heapq.heappushpop
            push(heap, _HeapEntry(found.error, next(self._priorities), found))

    def ranked(self) -> dict[str, list[FrameError]]:
        """Return the frames of each quantity that has any, the worst first."""
        return {
            name: [entry.frame_error for entry in sorted(heap, reverse=True)]
            for name, heap in self._heaps.items()
            if heap
        }


class NamedErrors(NamedTuple):
    """The errors of one system, group or element, which are one row of a table."""

    name: str
    errors: ErrorSums


@dataclass(frozen=True)
class ErrorReport:
    """The errors of each system and of all together, and the worst frames of each quantity.

    Attributes:
        groups: The errors of each config_type; none if no frame has one.
    """

    type_map: list[str]
    systems: list[NamedErrors]
    groups: list[NamedErrors]
    total: ErrorSums
    worst: dict[str, list[FrameError]]

    def tables(self) -> Iterator[str]:
        """Yield the lines of the tables: the worst frames, and the errors by element, group and system."""
        for name, frames in self.worst.items():
            yield f"# ---------------worst frames by {QUANTITIES[name].title}---------------"
            yield from _worst_table(QUANTITIES[name], frames)
        elements = self._by_element(self.total)
        if _shown_quantities(elements):
            yield "# ---------------errors by element---------------"
            yield from _error_table("element", "atoms", elements)
        if self.groups:
            yield "# ---------------errors by config_type---------------"
            yield from _error_table("config_type", "frames", self.groups)
        yield "# ---------------errors by system---------------"
        yield from _error_table("system", "frames", [*self.systems, NamedErrors("all systems", self.total)])

    def as_json(self, model_name: str) -> dict[str, Any]:
        """Return the content of the file that `--json` writes."""
        present = [quantity for name, quantity in QUANTITIES.items() if name in self.total]
        return {
            "dptrain_test": FORMAT,
            "model": model_name,
            "units": {quantity.json_key: quantity.json_unit.name for quantity in present},
            "total": self._json_with_elements(self.total),
            "systems": [{"name": name, **self._json_with_elements(errors)} for name, errors in self.systems],
            "groups": [{"name": name, **self._json_with_elements(errors)} for name, errors in self.groups],
            "worst_frames": {
                QUANTITIES[name].json_key: [_frame_as_json(QUANTITIES[name], frame) for frame in frames]
                for name, frames in self.worst.items()
            },
        }

    def _by_element(self, errors: ErrorSums) -> list[NamedErrors]:
        return [NamedErrors(self.type_map[kind], errors.elements[kind]) for kind in sorted(errors.elements)]

    def _json_with_elements(self, errors: ErrorSums) -> dict[str, Any]:
        elements = {element.name: _errors_as_json(element.errors) for element in self._by_element(errors)}
        return _errors_as_json(errors) | {"elements": elements}


def summary_lines(errors: ErrorSums) -> Iterator[str]:
    """Yield the MAE and RMSE of each quantity, in DeePMD-kit's format."""
    for name, quantity in QUANTITIES.items():
        if name in errors:
            for mean, error in (("MAE", errors.mae(name)), ("RMSE", errors.rmse(name))):
                title = quantity.summary.format(mean).ljust(quantity.summary_width)
                yield f"{title}: {error:e} {quantity.summary_unit}".rstrip()


def format_error(quantity: Quantity, error: float) -> str:
    """Format an error, given in eV and Å, in the quantity's `error_unit`.

    It has four digits, and an exponent only if it is extreme.
    """
    value = error * quantity.error_unit.factor
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:#.4g}"


def _errors_as_json(errors: ErrorSums) -> dict[str, Any]:
    content: dict[str, Any] = {"frames": errors.frames, "atoms": errors.atoms}
    for name, quantity in QUANTITIES.items():
        if name in errors:
            factor = quantity.json_unit.factor
            content[quantity.json_key] = {
                "mae": errors.mae(name) * factor,
                "rmse": errors.rmse(name) * factor,
            }
    return content


def _frame_as_json(quantity: Quantity, frame: FrameError) -> dict[str, Any]:
    content = {"source": frame.source, "frame": frame.frame, "error": frame.error * quantity.json_unit.factor}
    if frame.config_type != DEFAULT_GROUP:
        content["config_type"] = frame.config_type
    if frame.atom is not None:
        content |= {"atom": frame.atom, "atom_error": frame.atom_error}
    return content


def _shown_quantities(rows: Sequence[NamedErrors]) -> list[Quantity]:
    """Return the quantities that get columns in a table of these rows."""
    return [quantity for name, quantity in INTENSIVE.items() if any(name in row.errors for row in rows)]


def _error_table(
    row_title: str, counted: Literal["atoms", "frames"], rows: Sequence[NamedErrors]
) -> Iterator[str]:
    """Yield a table in which a row has a count, the MAE and RMSE of each quantity, and last its name."""
    quantities = _shown_quantities(rows)
    titles = [quantity.error_unit.after(quantity.title) for quantity in quantities]
    width = max([10, *(len(title) // 2 + 2 for title in titles if len(title) > 19)])
    yield " " * 9 + "".join(title.rjust(2 * width) for title in titles)
    yield f"{counted:>9}" + f"{'MAE':>{width}}{'RMSE':>{width}}" * len(quantities) + f"  {row_title}"
    for name, errors in rows:
        cells = [
            format_error(quantity, measure(quantity.name)) if quantity.name in errors else "-"
            for quantity in quantities
            for measure in (errors.mae, errors.rmse)
        ]
        joined = "".join(f" {cell:>{width - 1}}" for cell in cells)
        yield f"{getattr(errors, counted):>9}{joined}  {one_line(name)}"


def _worst_table(quantity: Quantity, frames: Sequence[FrameError]) -> Iterator[str]:
    for frame in frames:
        error = f"{format_error(quantity, frame.error):>9} {quantity.error_unit.name}".rstrip()
        line = f"{error}  {one_line(frame.source)} frame {frame.frame}{group_suffix(frame.config_type)}"
        if frame.atom is not None:
            line += f"; atom {frame.atom} is off by {format_error(quantity, frame.atom_error)}"
        yield line
