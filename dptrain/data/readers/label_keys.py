"""From the freely named values of a frame in XYZ, .traj and DFT files to its labels and their weights."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.config.findings import shortened
from dptrain.data.readers.key_choice import Key, KeyChoice, Relation, advice
from dptrain.data.source import PARAMETERS, PER_ATOM, WEIGHTED_LABELS, Record, as_floats
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

# MACE's keys begin with config_. GPUMD has weight and energy_weight.
WEIGHT_KEY = re.compile(r"(config_)?(?:(energy|force|virial|stress)s?_)?weight", re.IGNORECASE)
_WHOLE_FRAME = "frame"
_OTHER_TENSOR = {"virial": "stress", "stress": "virial"}


class Weights:
    """The weights of one frame. A label's factor is the product of the frame's weight and its own.

    Attributes:
        frame: The factor that all the labels of the frame share.
    """

    def __init__(self, info: Mapping[str, Any], place: str) -> None:
        self._factors: dict[str, float] = {}
        given: dict[str, tuple[str, float]] = {}
        matches = [match for key in info if (match := WEIGHT_KEY.fullmatch(key))]
        # A converted file may have a weight under the keys of both programs. MACE's comes last, and counts.
        for match in sorted(matches, key=lambda match: match[1] is not None):
            key = match.string
            subject = (match[2] or _WHOLE_FRAME).lower()
            weight = _checked(info[key], key, place)
            # GPUMD's weight of a frame multiplies the errors. All the others multiply their squares.
            factor = weight * weight if key.lower() == "weight" else weight
            earlier_key, earlier_weight = given.setdefault(subject, (key, weight))
            if weight not in (earlier_weight, self._factors.get(subject)):
                raise UserError(f"{place} has the weights {earlier_key} and {key}, which differ. Keep one.")
            self._factors[subject] = factor
        self.frame = self._factors.pop(_WHOLE_FRAME, 1.0)
        if not math.isfinite(self.frame * max(self._factors.values(), default=1.0)):
            raise UserError(f"{place} has weights whose product is too large for a number.")

    def factor(self, kind: str, value: Any) -> float:
        """Return the factor of an energy, force, virial or stress that has this value in the file."""
        if kind in self._factors:
            return self.frame * self._factors[kind]
        # Virial and stress are one label, so the weight of either serves for both. But in MACE's files a
        # weight of 0 only marks its own tensor as a placeholder, and the other may be real.
        shared = self._factors.get(_OTHER_TENSOR.get(kind, ""), 1.0)
        if shared == 0 and np.any(np.asarray(value, object) != 0):
            shared = 1.0
        return self.frame * shared


def _checked(value: Any, key: str, place: str) -> float:
    number = np.asarray(value, object).ravel()
    is_number = number.size == 1 and np.asarray(number[0]).dtype.kind in "fiu" and np.ndim(number[0]) == 0
    if not (is_number and 0 <= number[0] < math.inf):
        raise UserError(
            f"{place} has {key}={shortened(str(value))}, and a weight must be a finite number of 0 or more. "
            "Correct it, or rename the key if it is no weight for the loss."
        )
    return float(number[0])


_UNDER_OWN_NAME = ("fparam", "aparam", "charge_spin", "atom_ener", "atom_pref", "atom_ener_coeff")
# These hold the structure, or what `dptrain predict` says of a frame. Nobody looks for a label in them.
_NOT_LABELS = {
    *("species", "z", "numbers", "positions", "lattice", "properties", "pbc", "charge", "spin"),
    *("labels", "origin"),
    *_UNDER_OWN_NAME,
}
_MOST_UNREAD = 100
_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]  # xx yy zz yz xz xy
# dpdata's way of stating units, and the spellings of ours.
_UNIT_KEY = re.compile(r"(energy|forces?|stress|virial)[-_]units?", re.IGNORECASE)
_OUR_UNIT = re.compile(r"ev( ?/ ?(a|å|ang|angstrom)(\^?3|³|\*\*3)?)?", re.IGNORECASE)


class FileWideError(UserError):
    """A fault that the later frames of the file would only repeat."""


class Entry(NamedTuple):
    """A frame as a file has it. `info` has the values of the frame, and `arrays` those of its atoms."""

    elements: list[str]
    positions: Floats
    cell: Floats
    pbc: NDArray[np.bool_]
    info: dict[str, Any]
    arrays: dict[str, Any]


class Labeller:
    """Finds the labels in the frames of one file, under the `chosen` keys or else the usual ones.

    Attributes:
        unread_columns: The names of the values per atom that some frame had, and that were put to no use.
        unread_keys: The same for the values per frame.
        warnings: What the user should know of the file, once `finish` has been called.
    """

    def __init__(self, path: Path, chosen: Mapping[str, str] | None) -> None:
        """With None, it takes no labels."""
        self._path = path
        self._chosen = chosen or {}
        self._labelled = chosen is not None
        self._choices = [KeyChoice(path, label, self._chosen) for label in ("energy", "force", "virial")]
        self.unread_columns: list[str] = []
        self.unread_keys: list[str] = []
        self.warnings: list[str] = []

    def record(self, entry: Entry, frame: int) -> Record:
        """Return all the fields of a frame but its types."""
        place = f"{self._path}: frame {frame}"
        record: Record = {"coord": entry.positions}
        if entry.pbc.any():
            record["box"] = entry.cell
            if not entry.pbc.all():
                record["pbc"] = entry.pbc.astype(np.float64)
        record |= _under_own_name(entry, PARAMETERS, place)
        if "charge_spin" not in record:
            pair = [entry.info.get("charge"), entry.info.get("spin")]
            if all(isinstance(each, int | float | np.number) for each in pair):
                record["charge_spin"] = np.array(pair, np.float64)
        if self._labelled:
            _check_units(entry, place)
            record |= self._labels(entry, frame, place)
        return record

    def finish(self) -> None:
        """Refuse a file whose labels are in doubt. Only at its end can advice fit every frame."""
        if conflicts := [conflict for choice in self._choices if (conflict := choice.conflict())]:
            texts, keys = zip(*conflicts, strict=True)
            raise UserError(f"{' '.join(texts)} Say which is the label, as in {advice(self._chosen, keys)}.")
        self.warnings = [warning for choice in self._choices for warning in choice.left_out(self._chosen)]

    def _labels(self, entry: Entry, frame: int, place: str) -> Record:
        weights = Weights(entry.info, place)
        record: Record = {}
        factors = dict.fromkeys(WEIGHTED_LABELS, 1.0)
        if weights.frame > 0:
            record |= _under_own_name(entry, ("atom_ener", "atom_pref", "atom_ener_coeff"), place)
        if "atom_ener" in record or weights.frame == 0:
            factors["atom_ener"] = weights.frame

        read: set[str] = set()
        for choice in self._choices:
            values = entry.arrays if choice.label == "force" else entry.info
            taken, passed_over = choice.divide(values)
            read.update(key.name for key in taken)
            # A molecule has no volume to give stress a meaning.
            weighted = {
                key: weights.factor(key.kind, values[key.name])
                for key in (*taken, *passed_over)
                if key.kind != "stress" or entry.pbc.any()
            }
            # A value whose weight is 0 is a placeholder, and may be anything.
            keys = [key for key in taken if weighted.get(key)]
            others = [key for key in passed_over if weighted.get(key)]
            if keys:
                record[choice.label] = _agreed_label(choice, keys, others, entry, frame, place)
                factors[choice.label] = weighted[keys[0]]
                if keys[0].kind == "stress":
                    record["from_stress"] = np.ones(1)
            elif any(key in weighted for key in taken):
                factors[choice.label] = 0.0
            elif others and not taken:
                choice.note_unlabelled(others)
        if set(factors.values()) != {1.0}:
            record["label_weights"] = np.array(list(factors.values()))
        _note_unread(self.unread_columns, entry.arrays, read)
        _note_unread(self.unread_keys, entry.info, read)
        return record


def _agreed_label(
    choice: KeyChoice, keys: list[Key], passed_over: list[Key], entry: Entry, frame: int, place: str
) -> Floats:
    """Return the label under the first of `keys`, and tell `choice` how the other keys compare with it."""
    label = _as_label(keys[0], entry, place)

    def relation(key: Key) -> Relation:
        other = _as_label(key, entry, place)
        relative, absolute = 0.0, 1e-7
        if "stress" in (key.kind, keys[0].kind):  # stress and virial are each rounded when they are written
            relative, absolute = 1e-4, 1e-5 * len(entry.elements)
        if np.allclose(label, other, relative, absolute, equal_nan=True):
            return "equal"
        return "opposite" if np.allclose(label, -other, relative, absolute) else "different"

    choice.note_agreement(frame, keys, [relation(key) for key in keys[1:]])
    for key in passed_over:
        try:
            choice.note_beside(key, relation(key))
        except UserError:  # a key that is not read may hold anything
            choice.note_beside(key, "different")
    return label


def _under_own_name(entry: Entry, fields: tuple[str, ...], place: str) -> Record:
    """Return those of the fields that a frame has under their own names, in any letter case."""
    record = {}
    for name in fields:
        values = entry.arrays if name in PER_ATOM else entry.info
        if keys := [key for key in values if key.lower() == name]:
            key = name if name in keys else keys[0]
            record[name] = _numbers(values[key], key, place)
    return record


def _note_unread(unread: list[str], values: Mapping[str, Any], read: set[str]) -> None:
    for name in values:
        if name in read or name in unread or name.lower() in _NOT_LABELS or len(unread) == _MOST_UNREAD:
            continue
        if not (WEIGHT_KEY.fullmatch(name) or _UNIT_KEY.fullmatch(name)):
            unread.append(name)


def _check_units(entry: Entry, place: str) -> None:
    for key, unit in entry.info.items():
        if _UNIT_KEY.fullmatch(key) and not _OUR_UNIT.fullmatch(str(unit)):
            way = "Convert the values to those units, and then remove that key."
            if key.lower().startswith("stress"):
                way = "Remove that key, and name the unit with stress_unit in the input."
            raise FileWideError(
                f"{place} has {key}={shortened(str(unit))}, and dptrain reads eV and Å only. {way}"
            )


def _numbers(value: Any, key: str, place: str) -> Floats:
    with suppress(ValueError):  # rows of unequal length
        if (array := np.asarray(value)).dtype.kind in "fiu":
            return as_floats(array)
    raise UserError(f"{place}: {key} should be numbers, such as -1.5e-3.")


def _as_label(key: Key, entry: Entry, place: str) -> Floats:
    """Return the values of a key as a flat energy, force or virial."""
    values = _numbers(
        (entry.arrays if key.kind == "force" else entry.info)[key.name], key.name, place
    ).ravel()
    sizes = {"energy": [1], "force": [3 * len(entry.elements)]}.get(key.kind, [6, 9])
    if values.size not in sizes:
        raise UserError(
            f"{place}: {key.name} has {values.size} numbers, and needs {' or '.join(map(str, sizes))}."
        )
    if key.kind in ("virial", "stress") and values.size == 6:
        values = values[_VOIGT]
    if key.kind != "stress":
        return values
    with np.errstate(all="ignore"):  # a cell with NaN is refused when its frame is read
        volume = abs(np.linalg.det(entry.cell))
        if volume == 0 and not entry.pbc.all():
            raise UserError(
                f"{place} has {key.name}, but no volume to turn it into a virial. Give the virial."
            )
        return -volume * values
