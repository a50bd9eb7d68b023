"""What a test found, as tables for people and as JSON for programs."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from dptrain.data.system import Frame
from dptrain.deploy.names import one_line
from dptrain.metrics import ErrorSums, Pair

GPA = 160.2176634  # in one eV/Å³; exact in the SI


class Quantity(NamedTuple):
    """Its name, its unit and that of its errors, each with the factor from eV and Å."""

    title: str
    unit: str
    scale: float
    error_unit: str
    error_scale: float


SHOWN = {
    "e_peratom": Quantity("energy", "eV/atom", 1, "meV/atom", 1000),
    "f": Quantity("force", "eV/Å", 1, "meV/Å", 1000),
    "v_peratom": Quantity("virial", "eV/atom", 1, "meV/atom", 1000),
    "s": Quantity("stress", "GPa", GPA, "GPa", GPA),
    "ae": Quantity("atomic energy", "eV", 1, "meV", 1000),
}


def rounded(value: float) -> str:
    """To four digits, with an exponent only for extremes."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:#.4g}"


_RANKED = ("e_peratom", "f", "v_peratom", "s")


class Miss(NamedTuple):
    """A frame's error in one quantity.

    Attributes:
        error: The root mean square over its components, in eV and Å.
        source, frame: Its folder or file and its number there, as `exclude_frames` takes them.
        atom, atom_error: For forces, the atom whose error is the longest vector, and that length.
    """

    error: float
    source: str
    frame: int
    atom: int | None = None
    atom_error: float = 0.0


class Worst:
    """Keeps `size` frames for each quantity. Of equal ones, the first stays."""

    def __init__(self, size: int) -> None:
        self._size, self._arrivals = size, count()
        self._heaps: dict[str, list[tuple[float, int, Miss]]] = {name: [] for name in _RANKED}

    def add(self, frame: Frame, pairs: dict[str, Pair]) -> None:
        for name in pairs.keys() & _RANKED:
            squares = (pairs[name].prediction - pairs[name].label) ** 2
            miss = Miss(float(np.sqrt(squares.mean())), *frame.source)
            if name == "f":
                lengths = np.sqrt(squares.sum(1))
                miss = miss._replace(atom=int(lengths.argmax()), atom_error=float(lengths.max()))
            heap = self._heaps[name]
            push = heapq.heappush if len(heap) < self._size else heapq.heappushpop
            push(heap, (miss.error, -next(self._arrivals), miss))

    def ranked(self) -> dict[str, list[Miss]]:
        """The worst first, for each quantity that has any."""
        return {
            name: [miss for *_, miss in sorted(heap, reverse=True)]
            for name, heap in self._heaps.items()
            if heap
        }


FORMAT = 1
# Each quantity's key in the JSON, its unit there, and the factor from eV and Å.
_KEYS = {
    "e": ("energy", "eV", 1.0),
    "e_peratom": ("energy_per_atom", "eV", 1.0),
    "f": ("force", "eV/Å", 1.0),
    "f_weighted": ("weighted_force", "eV/Å", 1.0),
    "v": ("virial", "eV", 1.0),
    "v_peratom": ("virial_per_atom", "eV", 1.0),
    "s": ("stress", "GPa", GPA),
    "ae": ("atom_energy", "eV", 1.0),
}
# Each quantity's name in DeePMD-kit's summary, and its unit.
_LINES = {
    "e": ("Energy {}", "eV"),
    "e_peratom": ("Energy {}/Natoms", "eV"),
    "f": ("Force  {}", "eV/Å"),
    "f_weighted": ("Force weighted {}", "eV/Å"),
    "v": ("Virial {}", "eV"),
    "v_peratom": ("Virial {}/Natoms", "eV"),
    "s": ("Stress {}", "eV/Å³"),
    "ae": ("Atomic ener {}", "eV"),
}


@dataclass(frozen=True)
class Report:
    type_map: list[str]
    systems: list[tuple[str, ErrorSums]]
    total: ErrorSums
    worst: dict[str, list[Miss]]

    def tables(self) -> Iterator[str]:
        for name, misses in self.worst.items():
            yield f"# ---------------worst frames by {SHOWN[name].title}---------------"
            yield from _worst_table(name, misses)
        elements = self._elements(self.total)
        if any(name in errors for name in SHOWN for _, errors in elements):
            yield "# ---------------errors by element---------------"
            yield from _error_table("element", "atoms", elements)
        yield "# ---------------errors by system---------------"
        yield from _error_table("system", "frames", [*self.systems, ("all systems", self.total)])

    def as_json(self, model: str) -> dict[str, Any]:
        return {
            "dptrain_test": FORMAT,
            "model": model,
            "units": {key: unit for name, (key, unit, _) in _KEYS.items() if name in self.total},
            "total": self._with_elements(self.total),
            "systems": [{"name": name, **self._with_elements(errors)} for name, errors in self.systems],
            "worst_frames": {
                _KEYS[name][0]: [_miss_as_json(name, miss) for miss in misses]
                for name, misses in self.worst.items()
            },
        }

    def _elements(self, errors: ErrorSums) -> list[tuple[str, ErrorSums]]:
        return [(self.type_map[kind], errors.elements[kind]) for kind in sorted(errors.elements)]

    def _with_elements(self, errors: ErrorSums) -> dict[str, Any]:
        return _as_json(errors) | {"elements": {name: _as_json(own) for name, own in self._elements(errors)}}


def summary_lines(errors: ErrorSums) -> Iterator[str]:
    """Yield the MAE and RMSE of each quantity, in DeePMD-kit's format."""
    for name, (title, unit) in _LINES.items():
        if name in errors:
            yield f"{title.format('MAE'):<19}: {errors.mae(name):e} {unit}"
            yield f"{title.format('RMSE'):<19}: {errors.rmse(name):e} {unit}"


def _as_json(errors: ErrorSums) -> dict[str, Any]:
    return {"frames": errors.frames, "atoms": errors.atoms} | {
        key: {"mae": errors.mae(name) * scale, "rmse": errors.rmse(name) * scale}
        for name, (key, _, scale) in _KEYS.items()
        if name in errors
    }


def _miss_as_json(name: str, miss: Miss) -> dict[str, Any]:
    atom = {} if miss.atom is None else {"atom": miss.atom, "atom_error": miss.atom_error}
    return {"source": miss.source, "frame": miss.frame, "error": miss.error * _KEYS[name][2], **atom}


def _error_table(kind: str, counted: str, rows: Sequence[tuple[str, ErrorSums]]) -> Iterator[str]:
    shown = {name: each for name, each in SHOWN.items() if any(name in errors for _, errors in rows)}
    yield " " * 9 + "".join(f"{f'{each.title}, {each.error_unit}':>20}" for each in shown.values())
    yield f"{counted:>9}" + f"{'MAE':>10}{'RMSE':>10}" * len(shown) + f"  {kind}"
    for label, errors in rows:
        cells = [
            rounded(measure(name) * each.error_scale) if name in errors else "-"
            for name, each in shown.items()
            for measure in (errors.mae, errors.rmse)
        ]
        yield f"{getattr(errors, counted):>9}{''.join(f' {cell:>9}' for cell in cells)}  {one_line(label)}"


def _worst_table(name: str, misses: Sequence[Miss]) -> Iterator[str]:
    unit, scale = SHOWN[name].error_unit, SHOWN[name].error_scale
    for miss in misses:
        line = f"{rounded(miss.error * scale):>9} {unit}  {one_line(miss.source)} frame {miss.frame}"
        if miss.atom is not None:
            line += f"; atom {miss.atom} is off by {rounded(miss.atom_error * scale)}"
        yield line
