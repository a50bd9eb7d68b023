"""Reading a table of pair energies, and turning it into the splines that DeePMD-kit makes of it."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptrain.config.model import ModelConfig
from dptrain.data.faults import cause, listed
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

# The most numbers in a table, once it has been extended to the cutoff.
MAX_VALUES = 50_000_000
# How far a distance may be from its place on an even grid, in steps. That allows for a few printed digits.
_UNEVENNESS = 0.01


class Splines(NamedTuple):
    """Cubic splines on an even grid of distances.

    Attributes:
        start, step: The first distance and the spacing, in Å.
        coefficients: (types, types, pieces, 4) in eV, of u³, u², u and 1, with u from 0 to 1 in a piece.
    """

    start: float
    step: float
    coefficients: Floats


def tables_of(model: ModelConfig) -> list[tuple[str, float]]:
    """Return the file and the cutoff of each pair table that a model names."""
    parts = model.descriptor.parts().values()
    tables = [(part.tab_file, part.rcut) for part in parts if part.type == "pairtab"]
    return tables if model.use_srtab is None else [*tables, (model.use_srtab, model.cutoff)]


def check_start(file: str, start: float, model: ModelConfig, shortest: float | None) -> None:
    """Refuse a table that has no energy for the `shortest` distance in the data, in Å."""
    may_be_excluded = model.pair_exclude_types or model.atom_exclude_types
    if shortest is not None and shortest < start and not may_be_excluded:
        raise UserError(
            f"The pair table {file} starts at {start:g} Å, and the data has atoms {shortest:.3g} Å apart. "
            "Extend the table to shorter distances."
        )


def read_splines(path: Path, type_map: Sequence[str], rcut: float) -> Splines:
    """Read a table, extend it to `rcut` if it ends before, and fit splines that are flat at both ends."""
    from scipy.interpolate import CubicSpline  # takes a second to import

    n_types = len(type_map)
    table = _read(path, type_map)
    start = table[0, 0]
    step = table[1, 0] - start
    if rcut > table[-1, 0]:
        n_further = math.ceil(rcut / step - start / step) - (len(table) - 1)
        if (len(table) + n_further) * table.shape[1] > MAX_VALUES:
            raise UserError(f"{path} is too fine: up to {rcut} Å, it would have over {MAX_VALUES:,} numbers.")
        table = np.vstack([table, _extension(table, step, n_further)])
    distances = table[:, 0]
    energies = table[:, 1:]
    slopes = step * CubicSpline(distances, energies, bc_type="clamped")(distances, 1)
    rise = np.diff(energies, axis=0)
    cubic = slopes[:-1] + slopes[1:] - 2 * rise
    by_column = np.stack([cubic, rise - slopes[:-1] - cubic, slopes[:-1], energies[:-1]], -1)

    column = np.zeros((n_types, n_types), np.int64)
    column[np.triu_indices(n_types)] = np.arange(energies.shape[1])
    return Splines(float(start), float(step), by_column.swapaxes(0, 1)[np.maximum(column, column.T)])


def _read(path: Path, type_map: Sequence[str]) -> Floats:
    """Return the rows of a table, and refuse one that is not on an even grid or has other columns."""
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file
            table = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} cannot be read as a pair table ({cause(error)}). It should have a distance and the "
            "energies at it on each line."
        ) from error
    n_columns = 1 + len(type_map) * (len(type_map) + 1) // 2
    if len(table) < 2 or table.shape[1] != n_columns:
        raise UserError(
            f"{path} has {len(table)} rows of {table.shape[1]} numbers. For {listed(type_map)}, a pair "
            f"table needs two rows or more of {n_columns}: the distance, and an energy for each pair."
        )
    if not np.isfinite(table).all():
        row = int(np.isfinite(table).all(1).argmin())
        raise UserError(f"{path}: row {row + 1} holds NaN or an infinite value. Remove that row.")
    step = table[1, 0] - table[0, 0]
    is_off_grid = np.abs(table[:, 0] - table[0, 0] - step * np.arange(len(table))) >= _UNEVENNESS * step
    if is_off_grid.any():
        row = max(int(is_off_grid.argmax()), 1)
        raise UserError(
            f"{path}: row {row + 1} has the distance {table[row, 0]:g}, and the distances must rise in equal "
            f"steps, here of {step:g}. Write them evenly spaced, with more digits."
        )
    return table


def _extension(table: Floats, step: float, n_rows: int) -> Floats:
    """Return the rows that take a table's energies to 0 at the cutoff, by a cubic that ends flat.

    As in DeePMD-kit, the cubic begins with the last difference as its slope, and spares the last row.
    """
    end = table[-1, 0]
    distances = np.linspace(end + step, end + step * n_rows, n_rows)
    if not (n_rows and table[-1, 1:].any()):
        return np.column_stack([distances, np.zeros((n_rows, table.shape[1] - 1))])
    if distances[-1] / step - end / step >= 2:
        distances = distances[:-1]
    span = distances[-1] - end
    u = ((distances - end) / span)[:, None]
    last = table[-1, 1:]
    energies = (1 - u) ** 2 * (last * (1 + 2 * u) + (last - table[-2, 1:]) * span * u)
    return np.column_stack([distances, energies])
