"""Finding the labels among the freely named values of a parsed frame, and noting what was not read."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dptrain.config.findings import shortened
from dptrain.data.faults import listed
from dptrain.data.predictions import frame_is_predicted
from dptrain.data.readers.key_choice import KEY_KINDS, Key, KeyChoice, Relation, advice, listed_keys
from dptrain.data.readers.label_weights import WEIGHT_KEY, FrameWeights
from dptrain.data.readers.parsed import ParsedFrame
from dptrain.data.source import DEFAULT_GROUP, PARAMETERS, PER_ATOM, WEIGHTED_LABELS, Record, as_floats
from dptrain.errors import UserError
from dptrain.graph.structure import Floats
from dptrain.targets import ANY_WIDTH, ATOM_ENERGY, ENERGY, LABELS, Label

# The labels for which files have no other names than ours.
_PLAIN_LABELS = tuple(name for name in LABELS if name not in KEY_KINDS)
# These hold the structure, or what `dptrain predict` says of a frame. Nobody looks for a label in them.
_NOT_LABELS = {
    *("species", "z", "numbers", "positions", "lattice", "properties", "pbc", "charge", "spin"),
    *("labels", "origin", "config_type"),
    *PARAMETERS,
    *_PLAIN_LABELS,
}
_MOST_UNREAD = 100
_LONGEST_CONFIG_TYPE = 200
_LIKE_FORCES = re.compile("force|frc", re.IGNORECASE)
_LIKE_GRADIENTS = re.compile("grad", re.IGNORECASE)
# The cosine above which two tensors count as proportional. It allows for a stress with two digits.
_PARALLEL = 0.999
_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]  # xx yy zz yz xz xy
# dpdata's way of stating units, and the spellings of ours.
_UNIT_KEY = re.compile(r"(energy|forces?|stress|virial)[-_]units?", re.IGNORECASE)
_OUR_UNIT = re.compile(r"ev( ?/ ?(a|å|ang|angstrom)(\^?3|³|\*\*3)?)?", re.IGNORECASE)


class FileWideError(UserError):
    """A fault that the later frames of the file would only repeat."""


class LabelFinder:
    """Finds the labels in the frames of one file, under the `chosen` keys or else the usual ones.

    Args:
        chosen: The user's `label_keys`, or None to take no labels.
        energy_labels, value_labels, is_lenient: Those of `ReadOptions`.

    Attributes:
        unread_columns: The names of the values per atom that some frame had, and that were put to no use.
        unread_keys: The same for the values per frame.
        warnings: What the user should know of the file, once `finish` has been called.
    """

    def __init__(
        self,
        path: Path,
        chosen: Mapping[str, str] | None,
        *,
        energy_labels: bool = True,
        value_labels: Sequence[Label] = (),
        is_lenient: bool = False,
    ) -> None:
        self._path = path
        self._energy_labels = energy_labels
        self._value_labels = value_labels
        self._is_lenient = is_lenient
        self._chosen = chosen or {}
        self._labelled = chosen is not None
        self._choices = {label: KeyChoice(path, label, self._chosen) for label in KEY_KINDS if energy_labels}
        self.unread_columns: list[str] = []
        self.unread_keys: list[str] = []
        self.warnings: list[str] = []

    @property
    def has_respelled_keys(self) -> bool:
        """Whether a frame had one of the chosen keys only in another spelling."""
        return any(choice.has_respelled for choice in self._choices.values())

    def record(self, parsed: ParsedFrame, frame: int) -> Record:
        """Return all the fields of a frame but its types."""
        place = f"{self._path}: frame {frame}"
        record: Record = {"coord": parsed.positions}
        if parsed.pbc.any():
            record["box"] = parsed.cell
            if not parsed.pbc.all():
                record["pbc"] = parsed.pbc.astype(np.float64)
        record |= _under_own_name(parsed, PARAMETERS, place)
        if "charge_spin" not in record:
            pair = [parsed.info.get("charge"), parsed.info.get("spin")]
            if all(isinstance(value, int | float | np.number) for value in pair):
                record["charge_spin"] = np.array(pair, np.float64)
        if self._labelled:
            if self._energy_labels:
                _check_units(parsed, place)
            record |= self._labels(parsed, frame, place)
        return record

    def is_predicted(self, parsed: ParsedFrame) -> bool:
        """Return whether the labels that this frame gets are a model's predictions."""
        if not self._energy_labels:
            has_chosen_key = any(label.name in self._chosen for label in self._value_labels)
            return frame_is_predicted(parsed.info, []) and not has_chosen_key
        taken, _ = self._choices[ENERGY.name].divide(parsed.info)
        return frame_is_predicted(parsed.info, [key.name for key in taken])

    def finish(self) -> None:
        """Refuse a file whose labels are in doubt. Only at its end can advice fit every frame."""
        if conflicts := [conflict for choice in self._choices.values() if (conflict := choice.conflict())]:
            texts, keys = zip(*conflicts, strict=True)
            raise UserError(f"{' '.join(texts)} Say which is the label, as in {advice(self._chosen, keys)}.")
        for choice in self._choices.values():
            self.warnings += choice.left_out(self._chosen) + choice.mixed()

    def _labels(self, parsed: ParsedFrame, frame: int, place: str) -> Record:
        """Return a frame's labels, with their weights and `from_stress` where those apply."""
        weights = FrameWeights(parsed.info, place)
        record: Record = {}
        factors = dict.fromkeys(WEIGHTED_LABELS, 1.0)
        read: set[str] = set()
        if weights.frame > 0 and self._energy_labels:
            record |= _under_own_name(parsed, _PLAIN_LABELS, place)
        for label in self._value_labels:
            if weights.frame > 0 and (key := self._value_key(label, parsed, place)):
                record[label.name] = _numbers(_values_of(label, parsed)[key], key, place)
                read.add(key)
        if ATOM_ENERGY.name in record or read or weights.frame == 0:
            factors[ATOM_ENERGY.name] = weights.frame

        for choice in self._choices.values():
            values = parsed.arrays if choice.label in PER_ATOM else parsed.info
            taken, passed_over = choice.divide(values)
            read.update(key.name for key in taken)
            read.update(choice.chosen_names)  # other frames may read these
            # A molecule has no volume to give stress a meaning.
            weighted = {
                key: weights.factor(key.kind, values[key.name])
                for key in (*taken, *passed_over)
                if key.kind != "stress" or parsed.pbc.any()
            }
            # A value whose weight is 0 is a placeholder, and may be anything.
            keys = [key for key in taken if weighted.get(key)]
            others = [key for key in passed_over if weighted.get(key)]
            if keys:
                record[choice.label] = _agreed_label(choice, keys, others, parsed, frame, place)
                factors[choice.label] = weighted[keys[0]]
                if keys[0].kind == "stress":
                    record["from_stress"] = np.ones(1)
            elif any(key in weighted for key in taken):
                factors[choice.label] = 0.0
            # Advice to list the keys of a prediction would turn it into a label.
            elif others and not taken and not self.is_predicted(parsed):
                choice.note_unlabelled(others)
        if set(factors.values()) != {1.0}:
            record["label_weights"] = np.array(list(factors.values()))
        _note_unread(self.unread_columns, parsed.arrays, read)
        _note_unread(self.unread_keys, parsed.info, read)
        return record

    def _value_key(self, label: Label, parsed: ParsedFrame, place: str) -> str | None:
        """Return the key under which a frame has one of the value labels, if it has it."""
        values = _values_of(label, parsed)
        if label.name in self._chosen:
            wanted = listed_keys(self._chosen[label.name])
            alike = (key for name in wanted for key in (name, *values) if key.lower() == name.lower())
            return next((key for key in alike if key in values), None)
        usual = {f"{prefix}{name}".lower() for name in label.spellings for prefix in ("", "ref_")}
        keys = [key for key in values if key.lower() in usual]
        do_differ = any(not np.array_equal(values[key], values[keys[0]]) for key in keys[1:])
        if self._is_lenient and keys and (do_differ or not _could_be(label, values[keys[0]], parsed)):
            return None
        if do_differ:
            way = advice(self._chosen, [[Key(keys[0], label.name)]])
            raise FileWideError(
                f"{place} has {listed(keys)}, which differ. Say which is the label, as in {way}."
            )
        return keys[0] if keys else None


def _values_of(label: Label, parsed: ParsedFrame) -> Mapping[str, Any]:
    return parsed.arrays if label.per_atom else parsed.info


def _could_be(label: Label, value: Any, parsed: ParsedFrame) -> bool:
    """Tell whether a value has the form of a label. Files also have a dipole's length under that name."""
    array = np.asarray(value, object)
    n_rows = len(parsed.elements) if label.per_atom else 1
    has_size = ANY_WIDTH in label.shape or array.size == n_rows * math.prod(label.shape)
    return has_size and all(isinstance(item, int | float | np.number) for item in array.flat)


def config_type_of(parsed: ParsedFrame, place: str) -> str:
    """Return the name of a frame's group, which the key config_type gives in any letter case."""
    values = (value for key, value in parsed.info.items() if key.lower() == "config_type")
    name = str(next(values, "")).strip()
    if len(name) > _LONGEST_CONFIG_TYPE:
        raise UserError(f"{place} has a config_type of over {_LONGEST_CONFIG_TYPE} characters. Shorten it.")
    return name or DEFAULT_GROUP


def _agreed_label(
    choice: KeyChoice, keys: list[Key], passed_over: list[Key], parsed: ParsedFrame, frame: int, place: str
) -> Floats:
    """Return the label under the first of `keys`, and tell `choice` how the other keys compare with it."""
    label = _as_label(keys[0], parsed, place)

    def relation(key: Key) -> Relation:
        other = _as_label(key, parsed, place)
        relative = 0.0
        absolute = 1e-7
        if "stress" in (key.kind, keys[0].kind):  # stress and virial are each rounded when they are written
            relative = 1e-4
            absolute = 1e-5 * len(parsed.elements)
        if np.allclose(label, other, relative, absolute, equal_nan=True):
            return "equal"
        if np.allclose(label, -other, relative, absolute):
            return "opposite"
        return "different" if key.kind == keys[0].kind else _proportion(label, other)

    choice.note_agreement(frame, keys, [relation(key) for key in keys[1:]])
    for key in passed_over:
        try:
            choice.note_beside(key, relation(key))
        except UserError:  # a key that is not read may hold anything
            choice.note_beside(key, "different")
    return label


def _proportion(virial: Floats, other: Floats) -> Relation:
    """Compare two tensors of which one was given as a stress, in whatever unit."""
    with np.errstate(all="ignore"):  # zeros and NaN give NaN, and count as different
        cosine = virial @ other / (np.linalg.norm(virial) * np.linalg.norm(other))
    if abs(cosine) > _PARALLEL:
        return "scaled" if cosine > 0 else "opposite"
    return "different"


def _under_own_name(parsed: ParsedFrame, fields: tuple[str, ...], place: str) -> Record:
    """Return those of the fields that a frame has under their own names, in any letter case."""
    record = {}
    for name in fields:
        values = parsed.arrays if name in PER_ATOM else parsed.info
        if keys := [key for key in values if key.lower() == name]:
            key = name if name in keys else keys[0]
            record[name] = _numbers(values[key], key, place)
    return record


def _note_unread(unread: list[str], values: Mapping[str, Any], read: set[str]) -> None:
    """Add to `unread` the names of the values that were put to no use, and may be labels."""
    for name in values:
        if name in read or name in unread or name.lower() in _NOT_LABELS or len(unread) == _MOST_UNREAD:
            continue
        if not (WEIGHT_KEY.fullmatch(name) or _UNIT_KEY.fullmatch(name)):
            unread.append(name)


def _check_units(parsed: ParsedFrame, place: str) -> None:
    """Refuse a frame that states other units than ours."""
    for key, unit in parsed.info.items():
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


def _as_label(key: Key, parsed: ParsedFrame, place: str) -> Floats:
    """Return the values of a key as a flat energy, force or virial."""
    named = parsed.arrays if key.kind in PER_ATOM else parsed.info
    values = _numbers(named[key.name], key.name, place).ravel()
    sizes = {"energy": [1], "force": [3 * len(parsed.elements)]}.get(key.kind, [6, 9])
    if values.size not in sizes:
        raise UserError(
            f"{place}: {key.name} has {values.size} numbers, and needs {' or '.join(map(str, sizes))}."
        )
    if key.kind in ("virial", "stress") and values.size == 6:
        values = values[_VOIGT]
    if key.kind != "stress":
        return values
    with np.errstate(all="ignore"):  # a cell with NaN is refused when its frame is read
        volume = abs(np.linalg.det(parsed.cell))
        if volume == 0 and not parsed.pbc.all():
            raise UserError(
                f"{place} has {key.name}, but no volume to turn it into a virial. Give the virial."
            )
        return -volume * values


class Unread(NamedTuple):
    """The names of the columns and keys that were put to no use, among which labels may hide."""

    columns: list[str]
    keys: list[str]

    @property
    def may_hold_forces(self) -> bool:
        return any(_LIKE_FORCES.search(name) or _LIKE_GRADIENTS.search(name) for name in self.columns)

    def describe(self) -> str:
        """Return sentences that name what was not read and say how to read it, or "" if all was read."""
        parts = [
            f"the {noun}{'s' if len(names) > 1 else ''} {listed(names)}"
            for noun, names in (("column", self.columns), ("key", self.keys))
            if names
        ]
        if not parts:
            return ""
        sentences = [f"Not read: {', and '.join(parts)}."]
        gradients = [name for name in self.columns if _LIKE_GRADIENTS.search(name)]
        forces = [name for name in self.columns if _LIKE_FORCES.search(name) and name not in gradients]
        if len(forces) == 1:
            flag = shlex.quote(f"force={forces[0]}")
            sentences.append(f"If {listed(forces)} holds the reference forces, add --label-key {flag}")
        elif self.columns:
            sentences.append("A column of reference forces is read with --label-key force=COLUMN.")
        if gradients:  # naming it as the force would flip every label
            sentences.append(
                "A gradient of the energy is minus the force: change its sign in the file first."
            )
        if self.keys:
            sentences.append(
                "A key is read with --label-key energy=KEY, virial=KEY (in eV) or stress=KEY (per volume)."
            )
        return "\n".join(sentences)
