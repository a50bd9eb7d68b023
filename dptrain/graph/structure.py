"""A set of atoms, as a model sees it."""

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
