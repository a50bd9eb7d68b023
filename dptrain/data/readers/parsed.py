"""What the parsers of XYZ, `.traj` and DFT output yield: each frame, or the reason why it is left out.

The helpers that the parsers of DFT output share are here too.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.errors import UserError
from dptrain.graph.structure import Floats

# Each reason completes "Left out 3 steps ...".
UNCONVERGED = "whose electronic loop did not converge"
MACHINE_LEARNED = "that VASP's machine-learned force field (ML_LMLFF) computed"
NO_FORCES = "for which the output has no forces"

# The keys of `label_keys` that DFT output answers to. Only `energy` has a choice.
DFT_KEYS = {
    "energy": ("free_energy", "energy"),
    "force": ("forces",),
    "stress": ("stress",),
    "virial": ("virial",),
}


class ParsedFrame(NamedTuple):
    """A frame as a file has it, before its labels are looked for.

    Attributes:
        info: The values of the whole frame, under the file's keys.
        arrays: The values of its atoms, under the file's names of columns.
    """

    elements: list[str]
    positions: Floats
    cell: Floats
    pbc: NDArray[np.bool_]
    info: dict[str, Any]
    arrays: dict[str, Any]


class LeftOut(NamedTuple):
    """A step whose labels are no reference. `parsed` serves the commands that need only its structure."""

    reason: str
    parsed: ParsedFrame | None = None


class Remark(NamedTuple):
    """Something that the user should know of a whole file. It takes no frame number."""

    text: str


Step = ParsedFrame | LeftOut | Remark | UserError
"""One result of a parser. An error stands for a damaged frame, after which the parser goes on."""
Steps = Iterator[Step]

CUT_SHORT = Remark("The run did not finish or its output is cut short, so only complete steps are read")


def elements_of_atoms(names: Iterable[Any], atom_types: Iterable[int]) -> list[str]:
    """Return each atom's element from dpdata's names of types, such as Fe1, O_w or H.75.

    A name that does not begin with a plain symbol, such as OW, is kept for `type_map` to name.
    """
    elements = []
    for name in map(str, names):
        symbol = re.match(r"[A-Z][a-z]?(?![A-Za-z])", name)
        elements.append(symbol[0] if symbol else name)
    return [elements[atom_type] for atom_type in atom_types]


def dft_frame(
    elements: list[str],
    positions: Any,
    cell: Any,
    *,
    energy: float,
    forces: Any,
    pressure: Floats | None = None,
    pbc: Any = True,
) -> ParsedFrame:
    """Return a step as a frame, in eV and Å.

    Args:
        pressure: (3, 3) in eV/Å³, positive under compression, as all these codes print their stress.
            It is dropped if a number overflowed its field in the output, and is NaN.
    """
    cell = np.array(cell, np.float64).reshape(3, 3)
    info: dict[str, Any] = {"energy": float(energy)}
    if pressure is not None and np.any(pbc) and not np.isnan(pressure).any():
        info["virial"] = abs(np.linalg.det(cell)) * pressure
    arrays = {} if forces is None else {"forces": np.array(forces, np.float64)}
    return ParsedFrame(elements, np.array(positions, np.float64), cell, np.broadcast_to(pbc, 3), info, arrays)
