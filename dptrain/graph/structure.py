"""A set of atoms as a model sees it, and its cell, which may be periodic in some directions only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Periodicity = tuple[bool, bool, bool]

# The values that `charge_spin` may have.
CHARGES = range(-100, 100)
SPINS = range(100)

# A pair this near to a cutoff, in Å, lies on it. Perfect lattices have such pairs, some models jump there,
# and the rounding of a distance must not decide.
BORDER = 1e-10

# A cell is flat below this fraction of the volume of a right-angled cell with the same edges. The fraction
# lies above the rounding of float32.
_FLAT = 1e-6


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
        origin: Where it came from, for error messages.
        pbc: Whether it repeats along each vector of `box`, if it has one.
    """

    coord: Floats
    atype: Ints
    box: Floats | None = None
    fparam: Floats | None = None
    aparam: Floats | None = None
    charge_spin: Floats | None = None
    origin: str = "the structure"
    pbc: Periodicity = (True, True, True)


def volume_and_faces(box: Floats) -> tuple[float, list[float]]:
    """Return the volume of a cell and, for each lattice vector, the area of the face that the others span."""
    # In plain Python, since this runs for every frame and NumPy's calls would take ten times as long.
    (a, b, c), (d, e, f), (g, h, i) = box.tolist()
    normals = [
        (e * i - f * h, f * g - d * i, d * h - e * g),
        (h * c - i * b, i * a - g * c, g * b - h * a),
        (b * f - c * e, c * d - a * f, a * e - b * d),
    ]
    x, y, z = normals[0]
    return abs(a * x + b * y + c * z), [math.hypot(*normal) for normal in normals]


def has_volume(box: Floats) -> bool:
    """Tell whether three lattice vectors span a cell that is not flat."""
    volume, _ = volume_and_faces(box)
    return volume > _FLAT * math.prod(math.hypot(*row) for row in box.tolist())


def completed(box: Floats, pbc: Periodicity) -> Floats:
    """Replace the vectors that are not periodic by unit vectors at right angles to the rest."""
    periodic = np.array(pbc)
    # The trailing right singular vectors are at right angles to all rows.
    directions = np.linalg.svd(box * periodic[:, None]).Vh
    box = box.copy()
    box[~periodic] = directions[periodic.sum() :]
    return box


def wrapped(coord: Floats, box: Floats, pbc: Periodicity) -> Floats:
    """Return the images of (atoms, 3) positions that lie in the cell."""
    return coord - np.floor(coord @ np.linalg.inv(box)) * pbc @ box


def shortened(offsets: Floats, box: Floats, pbc: Periodicity) -> Floats:
    """Return the images of (atoms, 3) vectors that lie within half a cell of the origin."""
    return offsets - np.round(offsets @ np.linalg.inv(box)) * pbc @ box


def crop(structures: Sequence[Structure], n_atoms: int) -> list[Structure]:
    """Return the leading structures, up to `n_atoms` in all. The last may be cut to a ball of atoms."""
    kept = []
    for structure in structures:
        offsets = structure.coord - structure.coord[0]
        if structure.box is not None:
            offsets = shortened(offsets, structure.box, structure.pbc)
        near = np.sort(np.argsort(np.linalg.norm(offsets, axis=1))[:n_atoms])
        aparam = None if structure.aparam is None else structure.aparam[near]
        kept.append(
            replace(structure, coord=structure.coord[near], atype=structure.atype[near], aparam=aparam)
        )
        n_atoms -= len(near)
        if n_atoms == 0:
            break
    return kept
