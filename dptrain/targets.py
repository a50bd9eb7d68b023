"""The table of targets: what a model predicts and data can label, each declared once.

The fields of a frame (`data/source.py`), the terms of the loss (`config/loss.py`) and the reported
quantities (`metrics.py`) take their names, shapes and units from here.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Label:
    """An array that a frame may carry for the loss.

    Attributes:
        name: Its key in `Frame.labels`, and the name of its file in DeePMD-kit's data.
        bit: Its position in the mask of the fields that a frame has. Packed files store that mask, so a
            position never changes. `data/source.py` gives the other fields their positions.
        per_atom: Whether it has a row for each atom, rather than one for the frame.
        shape: The shape of one row.
    """

    name: str
    bit: int
    per_atom: bool
    shape: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Target(Label):
    """A label that a model predicts.

    Attributes:
        title: Its name in a sentence.
        output: The attribute of a prediction that holds it.
        unit: The unit of its labels and predictions.
        extensive: Whether it grows with the number of atoms. The loss then takes its error per atom.
        needs_cell: Whether its error is reported only for frames that have a cell.
    """

    title: str
    output: str
    unit: str
    extensive: bool = False
    needs_cell: bool = False


ENERGY = Target(
    name="energy",
    bit=6,
    per_atom=False,
    title="energy",
    output="energy",
    unit="eV",
    extensive=True,
)
FORCE = Target(
    name="force",
    bit=7,
    per_atom=True,
    shape=(3,),
    title="force",
    output="force",
    unit="eV/Å",
)
VIRIAL = Target(
    name="virial",
    bit=8,
    per_atom=False,
    shape=(3, 3),
    title="virial",
    output="virial",
    unit="eV",
    extensive=True,
    needs_cell=True,
)
ATOM_ENERGY = Target(
    name="atom_ener",
    bit=9,
    per_atom=True,
    title="atomic energy",
    output="atom_energy",
    unit="eV",
)

ATOM_PREF = Label(name="atom_pref", bit=10, per_atom=True)
"""The weight of each atom's force error."""
ATOM_ENERGY_COEFF = Label(name="atom_ener_coeff", bit=11, per_atom=True)
"""The weight of each atom's energy in the energy of its frame."""

TARGETS = {target.name: target for target in (ENERGY, FORCE, VIRIAL, ATOM_ENERGY)}
LABELS: dict[str, Label] = {label.name: label for label in (*TARGETS.values(), ATOM_PREF, ATOM_ENERGY_COEFF)}
