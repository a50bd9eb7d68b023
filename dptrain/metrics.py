"""The errors of a model on labelled frames, as `val.log`, the final table and `dptrain test` report them.

Every real atom counts, also one of `atom_exclude_types`, as in `dp test`. Padding is gone from a frame by
the time it gets here. A frame counts only in the quantities for which it has a label.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dptrain.data.system import Frame
from dptrain.graph.structure import Floats, Ints

QUANTITIES = ("e", "e_peratom", "f", "f_weighted", "v", "v_peratom", "s", "ae")
"""Energy, force, force weighted by `atom_pref`, virial, stress and atomic energy, in eV and Å."""
_OF_ATOMS = ("f", "ae")


class FramePrediction(Protocol):
    """What a model gives for one frame."""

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


def compare(frame: Frame, output: FramePrediction, *, atomic: bool = False) -> dict[str, Pair]:
    """Pair up each quantity for which the frame has a label.

    A virial needs a cell, and a stress needs one that is periodic in all directions.

    Args:
        atomic: Compare atomic energies too.
    """
    labels = frame.labels
    box = frame.structure.box
    n_atoms = len(frame.structure.atype)
    pairs = {}

    def add(name: str, label: Floats, prediction: Floats, width: int, divisor: float = 1.0) -> None:
        pairs[name] = Pair(
            np.reshape(label, (-1, width)) / divisor, np.reshape(prediction, (-1, width)) / divisor
        )

    if "energy" in labels:
        add("e", labels["energy"], output.energy, 1)
        add("e_peratom", labels["energy"], output.energy, 1, n_atoms)
    if "force" in labels:
        add("f", labels["force"], output.force, 3)
        if "atom_pref" in labels:
            pairs["f_weighted"] = pairs["f"]._replace(weight=labels["atom_pref"][:, None])
    if "virial" in labels and box is not None:
        add("v", labels["virial"], output.virial, 9)
        add("v_peratom", labels["virial"], output.virial, 9, n_atoms)
        if all(frame.structure.pbc):
            add("s", labels["virial"], output.virial, 9, -abs(np.linalg.det(box)))
    if atomic and "atom_ener" in labels:
        add("ae", labels["atom_ener"], output.atom_energy, 1)
    return pairs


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
        for kind in set(atype.tolist()):
            own = atype == kind
            element = self.elements.setdefault(kind, ErrorSums())
            element.frames += 1
            element.atoms += int(own.sum())
            for name in rows.keys() & _OF_ATOMS:
                element._add(name, rows[name][own].sum(0).tolist())

    def merge(self, other: "ErrorSums") -> None:
        """Add all the frames of `other`."""
        self.frames += other.frames
        self.atoms += other.atoms
        for name, sums in other._sums.items():
            self._add(name, sums)
        for kind, element in other.elements.items():
            self.elements.setdefault(kind, ErrorSums()).merge(element)

    def to_vector(self) -> list[float]:
        """Return all but `elements` as a fixed number of values. Adding such vectors merges them."""
        sums = (self._sums.get(name, _Sums()) for name in QUANTITIES)
        return [self.frames, self.atoms, *(value for each in sums for value in each)]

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
