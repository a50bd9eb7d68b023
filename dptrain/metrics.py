"""The errors of a model on labelled frames, as `val.log`, the final table and `dptrain test` report them.

In energies and forces, every real atom counts, also one of `atom_exclude_types`, as in `dp test`. In a value,
such an atom does not. Padding is gone from a frame by the time it gets here.
A frame counts only in the quantities for which it has a label.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal, NamedTuple, Protocol

import numpy as np

from dptrain.data.system import Frame, System
from dptrain.graph.structure import Floats, Ints
from dptrain.model.values import Values
from dptrain.targets import (
    ATOM_ENERGY,
    ATOM_PREF,
    DIPOLE,
    DOS,
    ENERGY,
    FORCE,
    POLARIZABILITY,
    PROPERTY,
    VIRIAL,
    Label,
    Observable,
    Target,
)


class Unit(NamedTuple):
    """A unit in which values are shown, and the factor that converts them to it from eV and Å."""

    name: str
    factor: float = 1.0

    def shown(self, value: float) -> str:
        return f"{self.factor * value:.4g} {self.name}".rstrip()

    def after(self, title: str) -> str:
        """Return a title with the unit after a comma, if there is a unit."""
        return f"{title}, {self.name}" if self.name else title


GPA = Unit("GPa", 160.2176634)  # exact in the SI


@dataclass(frozen=True)
class Quantity:
    """A form in which the error of a target is reported.

    Attributes:
        name: Its key in `compare` and `ErrorSums`, and the middle of the name of its detail file.
        json_key: Its key in the output of `dptrain test --json`.
        summary: Its title in DeePMD-kit's summary, with `{}` in place of MAE or RMSE.
        per: What the target is divided by. The volume counts as negative, to make a stress of a virial.
            "root" is the square root of the number of atoms.
        weights: The label that weights the error of each atom.
        summary_width: The width of its title in DeePMD-kit's summary.
        unit_in_summary: What that summary writes after a value, whose unit is not known.
    """

    name: str
    target: Target
    json_key: str
    summary: str
    per: Literal["atom", "root", "volume"] | None = None
    weights: Label | None = None
    summary_width: int = 19
    unit_in_summary: str = ""

    @property
    def is_atomic(self) -> bool:
        """Whether it is the energy or the value of each atom, which `dptrain test` compares only if asked."""
        return self.target.per_atom and self.target is not FORCE

    @property
    def title(self) -> str:
        """The quantity's name in a sentence or above a column."""
        return "stress" if self.per == "volume" else self.target.title

    @property
    def unit(self) -> str:
        """The unit of its values in `compare` and `ErrorSums`."""
        if not self.target.unit:
            return "per atom" if self.per == "atom" else ""
        return self.target.unit + {"atom": "/atom", "volume": "/Å³"}.get(self.per or "", "")

    @property
    def summary_unit(self) -> str:
        """The unit in DeePMD-kit's summary, which leaves out "/atom"."""
        return self.unit.removesuffix("/atom") if self.target.unit else self.unit_in_summary

    @property
    def json_unit(self) -> Unit:
        """The unit of its errors in the output of `dptrain test --json`."""
        return GPA if self.per == "volume" else Unit(self.summary_unit if self.target.unit else "")

    @property
    def milli_unit(self) -> Unit:
        """The unit of its errors during training."""
        return Unit(f"m{self.unit}", 1000) if self.target.unit else Unit(self.unit)

    @property
    def value_unit(self) -> Unit:
        """The unit of its values in the plots of `dptrain test`."""
        return GPA if self.per == "volume" else Unit(self.unit)

    @property
    def error_unit(self) -> Unit:
        """The unit of its errors in the tables and plots of `dptrain test`."""
        return GPA if self.per == "volume" else self.milli_unit

    @property
    def components(self) -> list[str]:
        """The names of the columns of one row, such as fx, fy and fz."""
        return [self.name[0] + "".join(axes) for axes in product("xyz", repeat=len(self.target.shape))]

    @property
    def requirement(self) -> str:
        """What a frame must have in order to count, in words."""
        if self.per == "volume":
            return f"{self.target.name} and a cell that is periodic in all directions"
        return f"{self.target.name} and a cell" if self.target.needs_cell else self.target.name

    def count_frames(self, system: System) -> int:
        """Count the frames in which `compare` can find this quantity, without reading them."""
        counts = system.has(self.target.name)
        if self.weights is not None:
            counts &= system.has(self.weights.name)
        if self.target.needs_cell:
            counts &= system.has("box")
        if self.per == "volume":
            counts &= ~system.has("pbc")  # only a cell that is partly periodic has this field
        return int(counts.sum())


def _of_tensor(observable: Observable, title: str) -> Iterator[Quantity]:
    """Yield the quantities of a dipole or a polarisability."""
    of_frame, of_atom, _ = observable
    name = of_frame.name
    quantity = partial(Quantity, summary_width=len(f"{title}  RMSE/sqrtN "))
    yield quantity(name, of_frame, name, f"{title}  {{}}")
    yield quantity(f"{name}_root", of_frame, f"{name}_per_root_atoms", f"{title}  {{}}/sqrtN", per="root")
    yield quantity(f"{name}_peratom", of_frame, f"{name}_per_atom", f"{title}  {{}}/N", per="atom")
    yield quantity(of_atom.name, of_atom, of_atom.name, f"{title}  {{}}")


_OfDos = partial(Quantity, unit_in_summary="Occupation/eV")
_OfProperty = partial(Quantity, summary_width=24, unit_in_summary="units")

QUANTITIES = {
    quantity.name: quantity
    for quantity in (
        Quantity("e", ENERGY, "energy", "Energy {}"),
        Quantity("e_peratom", ENERGY, "energy_per_atom", "Energy {}/Natoms", per="atom"),
        Quantity("f", FORCE, "force", "Force  {}"),
        Quantity("f_weighted", FORCE, "weighted_force", "Force weighted {}", weights=ATOM_PREF),
        Quantity("v", VIRIAL, "virial", "Virial {}"),
        Quantity("v_peratom", VIRIAL, "virial_per_atom", "Virial {}/Natoms", per="atom"),
        Quantity("s", VIRIAL, "stress", "Stress {}", per="volume"),
        Quantity("ae", ATOM_ENERGY, "atom_energy", "Atomic ener {}"),
        *_of_tensor(DIPOLE, "Dipole"),
        *_of_tensor(POLARIZABILITY, "Polarizability"),
        _OfDos("dos", DOS.of_frame, "dos", "DOS {}"),
        _OfDos("dos_peratom", DOS.of_frame, "dos_per_atom", "DOS {}/Natoms", per="atom"),
        _OfDos("ados", DOS.of_atom, "atom_dos", "Atomic DOS {}"),
        _OfProperty("property", PROPERTY.of_frame, "property", "PROPERTY {}"),
        _OfProperty("aproperty", PROPERTY.of_atom, "atom_property", "Atomic PROPERTY {}"),
    )
}
INTENSIVE = {
    name: quantity
    for name, quantity in QUANTITIES.items()
    if quantity.weights is None and (quantity.per in ("atom", "volume") or not quantity.target.extensive)
}
"""The unweighted quantities that do not grow with a frame's size. Tables and plots show these."""
BY_LETTER = {
    name[0].upper(): quantity
    for name, quantity in INTENSIVE.items()
    if quantity.target in (ENERGY, FORCE, VIRIAL)
}
"""An energy model's quantities of validation, under the letters that `validation_metric` has for them."""
BY_ELEMENT = frozenset(name for name, quantity in INTENSIVE.items() if quantity.target.per_atom)
"""The names of the quantities whose errors are also reported for each element."""


def by_letter(observable: Observable | None) -> dict[str, Quantity]:
    """Return a model's quantities of validation. A value has G for its frames' and A for its atoms'."""
    if observable is None:
        return BY_LETTER
    names = [label.name for label in observable.labels]
    own = (quantity for quantity in INTENSIVE.values() if quantity.target.name in names)
    return {"A" if quantity.target.per_atom else "G": quantity for quantity in own}


class FramePrediction(Protocol):
    """What an energy model gives for one frame."""

    @property
    def energy(self) -> Floats: ...
    @property
    def atom_energy(self) -> Floats: ...
    @property
    def force(self) -> Floats: ...
    @property
    def virial(self) -> Floats: ...


class Pair(NamedTuple):
    """Labels and predictions of one quantity in one frame, as (rows, components); and each row's weight."""

    label: Floats
    prediction: Floats
    weight: Floats | float = 1.0

    @property
    def counted(self) -> Ints:
        """The indices of the rows whose weight is not 0."""
        return np.flatnonzero(np.broadcast_to(self.weight, (len(self.label), 1)))


def compare(frame: Frame, output: FramePrediction | Values, *, atomic: bool = False) -> dict[str, Pair]:
    """Pair up each quantity for which the frame has a label.

    A virial needs a cell, and a stress needs one that is periodic in all directions.

    Args:
        atomic: Compare the energies or values of atoms too.
    """
    pairs = {}
    for name, quantity in QUANTITIES.items():
        is_wanted = atomic or not quantity.is_atomic
        if is_wanted and _counts_in(frame, quantity):
            pairs[name] = _pair(frame, output, quantity)
    return pairs


def _counts_in(frame: Frame, quantity: Quantity) -> bool:
    """Return whether the frame has all that the quantity needs."""
    if quantity.target.name not in frame.labels:
        return False
    if quantity.weights is not None and quantity.weights.name not in frame.labels:
        return False
    if quantity.target.needs_cell and frame.structure.box is None:
        return False
    return quantity.per != "volume" or all(frame.structure.pbc)


def _pair(frame: Frame, output: FramePrediction | Values, quantity: Quantity) -> Pair:
    target = quantity.target
    n_atoms = len(frame.structure.atype)
    shape = (n_atoms if target.per_atom else 1, -1)
    weight: Floats | float = 1.0 if quantity.weights is None else frame.labels[quantity.weights.name][:, None]
    if isinstance(output, Values):
        n_atoms = max(int(output.selected.sum()), 1)
        if target.per_atom:
            weight = output.selected[:, None].astype(np.float64)
    divisor = 1.0
    if quantity.per in ("atom", "root"):
        divisor = n_atoms if quantity.per == "atom" else math.sqrt(n_atoms)
    elif quantity.per == "volume":
        assert frame.structure.box is not None
        divisor = -abs(np.linalg.det(frame.structure.box))
    return Pair(
        label=np.reshape(frame.labels[target.name], shape) / divisor,
        prediction=np.reshape(getattr(output, target.output), shape) / divisor,
        weight=weight,
    )


class _Sums(NamedTuple):
    """Weighted sums over the components of one quantity.

    They are plain floats, because a test keeps them for every system, and small arrays that outlive the
    model's large ones would fragment the heap.
    """

    weight: float = 0.0
    absolute: float = 0.0
    squared: float = 0.0


class ErrorSums:
    """Running sums that pool every component of every frame, so that each system counts by its size.

    Attributes:
        frames, atoms: How many were added.
        elements: The errors of the quantities that belong to atoms, for each type that occurs.
    """

    def __init__(self) -> None:
        self.frames = 0
        self.atoms = 0
        self.elements: dict[int, ErrorSums] = {}
        self._sums: dict[str, _Sums] = {}

    def add(self, pairs: Mapping[str, Pair], atype: Ints) -> None:
        """Add one frame, from what `compare` gives for it and the types of its atoms."""
        self.frames += 1
        self.atoms += len(atype)
        rows = {name: _row_sums(pair) for name, pair in pairs.items()}
        for name, sums in rows.items():
            self._add(name, sums.sum(0).tolist())
        for atom_type in set(atype.tolist()):
            own = atype == atom_type
            element = self.elements.setdefault(atom_type, ErrorSums())
            element.frames += 1
            element.atoms += int(own.sum())
            for name in rows.keys() & BY_ELEMENT:
                element._add(name, rows[name][own].sum(0).tolist())

    def merge(self, other: "ErrorSums") -> None:
        """Add all the frames of `other`."""
        self.frames += other.frames
        self.atoms += other.atoms
        for name, sums in other._sums.items():
            self._add(name, sums)
        for atom_type, element in other.elements.items():
            self.elements.setdefault(atom_type, ErrorSums()).merge(element)

    def to_vector(self) -> list[float]:
        """Return all but `elements` as a fixed number of values. Adding such vectors merges them."""
        sums = (self._sums.get(name, _Sums()) for name in QUANTITIES)
        return [self.frames, self.atoms, *(value for fields in sums for value in fields)]

    @classmethod
    def from_vector(cls, vector: Sequence[float]) -> "ErrorSums":
        """Undo `to_vector`."""
        errors = cls()
        errors.frames = int(vector[0])
        errors.atoms = int(vector[1])
        for name, sums in zip(QUANTITIES, np.reshape(vector[2:], (len(QUANTITIES), -1)), strict=True):
            errors._add(name, sums.tolist())
        return errors

    def __contains__(self, name: str) -> bool:
        return name in self._sums and self._sums[name].weight > 0

    def mae(self, name: str) -> float:
        return self._sums[name].absolute / self._sums[name].weight

    def rmse(self, name: str) -> float:
        return math.sqrt(self._sums[name].squared / self._sums[name].weight)

    def _add(self, name: str, sums: Sequence[float]) -> None:
        before = self._sums.get(name, _Sums())
        self._sums[name] = _Sums(*(old + new for old, new in zip(before, sums, strict=True)))


def _row_sums(pair: Pair) -> Floats:
    """Return the fields of `_Sums` for each row, as (rows, 3)."""
    with np.errstate(over="ignore", invalid="ignore"):  # a model that diverges has errors of inf or nan
        error = np.abs(pair.prediction - pair.label)
        return pair.weight * (error[..., None] ** np.arange(3)).sum(1)
