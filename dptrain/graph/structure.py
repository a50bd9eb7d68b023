"""A set of atoms as a model sees it, and its cell, which may be periodic in some directions only."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Periodicity = tuple[bool, bool, bool]


@dataclass(frozen=True)
class Structure:
    """Everything on which a prediction depends.

    Attributes:
        coord: (atoms, 3) positions in Å, not necessarily inside the cell.
        atype: (atoms,) indices into the model's `type_map`.
        box: (3, 3) with the lattice vectors as rows, or None without periodicity.
        fparam: (numb_fparam,) frame parameters.
        aparam: (atoms, numb_aparam) atom parameters.
        charge_spin: (2,) total charge and spin.
        pbc: Whether it repeats along each vector of `box`, if it has one.
    """

    coord: Floats
    atype: Ints
    box: Floats | None = None
    fparam: Floats | None = None
    aparam: Floats | None = None
    charge_spin: Floats | None = None
    origin: str = "the structure"
    """Where it came from, for error messages."""
    pbc: Periodicity = (True, True, True)


# As a fraction of the volume of a right-angled cell with the same edges; above float32 rounding.
_FLAT = 1e-6


def has_volume(box: Floats) -> bool:
    # In plain Python, since this runs for every frame and NumPy's calls would take ten times as long.
    (a, b, c), (d, e, f), (g, h, i) = rows = box.tolist()
    volume = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    return bool(abs(volume) > _FLAT * math.prod(math.hypot(*row) for row in rows))


def completed(box: Floats, pbc: Periodicity) -> Floats:
    """Replace the vectors that are not periodic by unit vectors at right angles to the rest."""
    periodic, box = np.array(pbc), box.copy()
    box[~periodic] = np.linalg.svd(box * periodic[:, None])[2][periodic.sum() :]
    return box


def wrapped(coord: Floats, box: Floats, pbc: Periodicity) -> Floats:
    """The images of (atoms, 3) that lie in the cell."""
    return coord - np.floor(coord @ np.linalg.inv(box)) * pbc @ box


def shortened(offsets: Floats, box: Floats, pbc: Periodicity) -> Floats:
    """The images of (atoms, 3) that lie within half a cell of the origin."""
    return offsets - np.round(offsets @ np.linalg.inv(box)) * pbc @ box
