"""The table of targets: what a model predicts and data can label, each declared once.

The fields of a frame (`data/source.py`), the terms of the loss (`config/loss.py`) and the reported
quantities (`metrics.py`) take their names, shapes and units from here.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

# Stands in a shape for a width that the model or the data decides.
ANY_WIDTH = -1


@dataclass(frozen=True, kw_only=True)
class Label:
    """An array that a frame may carry for the loss.

    Attributes:
        name: Its key in `Frame.labels`.
        bit: Its position in the mask of the fields that a frame has. Packed files store that mask, so a
            position never changes. `data/source.py` gives the other fields their positions.
        per_atom: Whether it has a row for each atom, rather than one for the frame.
        shape: The shape of one row.
        alias: What the data calls it, if that is not `name`.
    """

    name: str
    bit: int
    per_atom: bool
    shape: tuple[int, ...] = ()
    alias: str = ""

    @property
    def key(self) -> str:
        """The name of its file in DeePMD-kit's data, and of its key or column in XYZ."""
        return self.alias or self.name

    @property
    def spellings(self) -> set[str]:
        """All the names under which data may have it."""
        return {self.key, self.key.replace("atom_", "atomic_", 1) if self.per_atom else self.key}


@dataclass(frozen=True, kw_only=True)
class Target(Label):
    """A label that a model predicts.

    Attributes:
        title: Its name in a sentence.
        output: The attribute of a prediction that holds it.
        unit: The unit of its labels and predictions. It is empty if the labels may have any.
        extensive: Whether it grows with the number of atoms. Its error is then reported per atom.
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
"""The labels of an energy model."""


class Observable(NamedTuple):
    """What a model gives in place of an energy: a value for each atom, and their sum for the frame.

    Attributes:
        is_averaged: Whether the frame has the mean of its atoms' values, and not their sum.
    """

    of_frame: Target
    of_atom: Target
    is_averaged: bool = False

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.of_frame, self.of_atom

    def with_width(self, width: int) -> "Observable":
        return self._replace(
            of_frame=replace(self.of_frame, shape=(width,)), of_atom=replace(self.of_atom, shape=(width,))
        )

    def with_key(self, key: str) -> "Observable":
        return self._replace(
            of_frame=replace(self.of_frame, alias=key), of_atom=replace(self.of_atom, alias=f"atom_{key}")
        )


def _observable(name: str, title: str, bit: int, shape: tuple[int, ...], *, extensive: bool) -> Observable:
    """Declare an observable. It takes two positions in the mask, from `bit` on."""
    of_atom = Target(
        name=f"atom_{name}",
        bit=bit + 1,
        per_atom=True,
        shape=shape,
        title=f"atomic {title}",
        output="atom_value",
        unit="",
    )
    of_frame = replace(
        of_atom, name=name, bit=bit, per_atom=False, title=title, output="value", extensive=extensive
    )
    return Observable(of_frame, of_atom)


DIPOLE = _observable("dipole", "dipole", 14, (3,), extensive=True)
POLARIZABILITY = _observable("polarizability", "polarisability", 16, (3, 3), extensive=True)
DOS = _observable("dos", "DOS", 18, (ANY_WIDTH,), extensive=True)
PROPERTY = _observable("property", "property", 20, (ANY_WIDTH,), extensive=False)
ATOM_WEIGHT = Label(name="atom_weight", bit=22, per_atom=True)
"""The factor of each atom's error in a dipole or a polarisability."""

VALUE_LABELS: dict[str, Label] = {
    label.name: label
    for label in (*DIPOLE.labels, *POLARIZABILITY.labels, *DOS.labels, *PROPERTY.labels, ATOM_WEIGHT)
}
"""The labels of all other models. Only those that a model asks for are read."""
