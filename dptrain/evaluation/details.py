"""The files of `dptrain test --detail-file`, which list every label and prediction as DeePMD-kit's do."""

from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import TextIO

import numpy as np

from dptrain.errors import one_line
from dptrain.files import replacing, set_aside
from dptrain.metrics import QUANTITIES, Pair, Quantity
from dptrain.targets import DIPOLE, ENERGY, FORCE, POLARIZABILITY, VIRIAL, Observable

# The names of an energy model's quantities for which DeePMD-kit writes a detail file.
_DETAILED = frozenset(
    name
    for name, quantity in QUANTITIES.items()
    if quantity.weights is None and quantity.target in (ENERGY, FORCE, VIRIAL)
)


class Details(ExitStack):
    """Writes the rows of one frame after another. A file appears only once it is whole."""

    def __init__(self, prefix: Path) -> None:
        super().__init__()
        self._prefix = prefix
        self._system_name = ""
        self._system_number = -1
        self._frame_number = -1

    def begin_system(self, name: str) -> None:
        self._system_name = name
        self._system_number += 1
        self._frame_number = -1

    def add(self, pairs: dict[str, Pair]) -> None:
        """Add the next frame of the present system."""
        self._frame_number += 1
        self._write(pairs)

    def _write(self, pairs: dict[str, Pair]) -> None:
        raise NotImplementedError

    def _path_for_system(self, ending: str) -> Path:
        """Return the name of a file. From the second system on, it ends in the system's number."""
        return Path(f"{self._prefix}.{ending}" + (f".{self._system_number}" if self._system_number else ""))


def detail_files(prefix: Path, observable: Observable | None) -> Details:
    """Return the writer for a kind of model."""
    if observable is None:
        return _EnergyDetails(prefix)
    return _TensorDetails(prefix) if observable in (DIPOLE, POLARIZABILITY) else _FrameDetails(prefix)


class _EnergyDetails(Details):
    """Writes `PREFIX.QUANTITY.out` for each quantity that turns up."""

    def __init__(self, prefix: Path) -> None:
        super().__init__(prefix)
        self._files: dict[str, TextIO] = {}
        self.push(self._set_aside_stale)

    def _write(self, pairs: dict[str, Pair]) -> None:
        """Add the rows of one frame. The header of a file names the system of its first row."""
        for name in pairs.keys() & _DETAILED:
            header = ""
            if name not in self._files:
                scratch = self.enter_context(replacing(self._path(name)))
                self._files[name] = self.enter_context(scratch.open("w", encoding="utf-8"))
                header = _detail_header(self._system_name, QUANTITIES[name])
            rows = np.hstack([pairs[name].label, pairs[name].prediction])
            np.savetxt(self._files[name], rows, header=header)

    def _path(self, name: str) -> Path:
        return Path(f"{self._prefix}.{name}.out")

    def _set_aside_stale(self, failure: type[BaseException] | None, *_: object) -> None:
        """Rename an earlier test's files of quantities that this one lacks, lest they pass for its own."""
        if failure is None:
            for name in _DETAILED - self._files.keys():
                set_aside(self._path(name))


def _detail_header(system_name: str, quantity: Quantity) -> str:
    title = one_line(system_name)
    if quantity.per == "volume":  # the tables have stresses in GPa
        title += f" ({quantity.unit})"
    columns = [f"{side}_{component}" for side in ("data", "pred") for component in quantity.components]
    return f"{title}: {' '.join(columns)}"


class _TensorDetails(Details):
    """Writes `PREFIX.out` for each system, with a row for each frame: its tensor, or those of its atoms."""

    def __init__(self, prefix: Path) -> None:
        super().__init__(prefix)
        self._file: TextIO | None = None
        self._of_system = self.enter_context(ExitStack())

    def begin_system(self, name: str) -> None:
        super().begin_system(name)
        self._of_system.close()
        self._file = None

    def _write(self, pairs: dict[str, Pair]) -> None:
        for name, pair in pairs.items():
            quantity = QUANTITIES[name]
            rows = pair.counted
            if quantity.per is not None or not len(rows):
                continue
            header = ""
            if self._file is None:
                scratch = self._of_system.enter_context(replacing(self._path_for_system("out")))
                self._file = self._of_system.enter_context(scratch.open("w", encoding="utf-8"))
                header = _tensor_header(quantity, len(rows))
            np.savetxt(self._file, np.append(pair.label[rows], pair.prediction[rows])[None], header=header)


def _tensor_header(quantity: Quantity, n_rows: int) -> str:
    axes = list(map("".join, product("xyz", repeat=len(quantity.target.shape))))
    components = axes if len(axes) == 3 else [f"p{pair}" for pair in axes]
    atoms = range(1, n_rows + 1) if quantity.target.per_atom else [""]
    return " ".join(
        f"{side}_{each}{atom}" for side in ("data", "pred") for atom in atoms for each in components
    )


class _FrameDetails(Details):
    """Writes `PREFIX.QUANTITY.out.FRAME` for each frame, with a row for each component."""

    def _write(self, pairs: dict[str, Pair]) -> None:
        for name, pair in pairs.items():
            if QUANTITIES[name].per is None:
                path = Path(f"{self._path_for_system(f'{name}.out')}.{self._frame_number}")
                header = f"{one_line(self._system_name)} - {self._frame_number}: data_{name} pred_{name}"
                with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
                    np.savetxt(
                        file, np.column_stack([pair.label.ravel(), pair.prediction.ravel()]), header=header
                    )
