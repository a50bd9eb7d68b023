"""The interface of every reader: records of frames as they are stored, and an index of what each holds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.config.limits import MAX_TYPES
from dptrain.data.faults import listed
from dptrain.errors import UserError
from dptrain.graph.structure import Ints
from dptrain.targets import ANY_WIDTH, LABELS, TARGETS, VALUE_LABELS

PARAMETERS = ("fparam", "aparam", "charge_spin")
# The field `label_weights` has a factor in the loss for each of these labels. A frame whose factors are all 1
# lacks the field. A label whose factor is 0 is not in the record.
# `VALUE_LABELS` go by the factor of atom_ener.
WEIGHTED_LABELS = tuple(TARGETS)
# The field `from_stress` is 1, in the frames whose virial was computed from a stress key.
ABOUT_LABELS = ("label_weights", "from_stress")
# Packed files store these positions, and a frame's fields in their order.
_POSITIONS = {
    "coord": 0,
    "box": 1,
    "pbc": 2,
    "fparam": 3,
    "aparam": 4,
    "charge_spin": 5,
    **{label.name: label.bit for label in LABELS.values()},
    "label_weights": 12,
    "from_stress": 13,
    **{label.name: label.bit for label in VALUE_LABELS.values()},
}
FIELDS = tuple(sorted(_POSITIONS, key=_POSITIONS.__getitem__))
BIT = {name: 1 << _POSITIONS[name] for name in FIELDS}
_ALL_LABELS = LABELS | VALUE_LABELS
PER_ATOM = ("coord", "aparam", *(label.name for label in _ALL_LABELS.values() if label.per_atom))
# The fields whose rows are as wide as a model or a file says.
OPEN_WIDTHS = (
    "fparam",
    "aparam",
    *(name for name, label in VALUE_LABELS.items() if ANY_WIDTH in label.shape),
)

# MACE's name for the group of the frames that have no config_type.
DEFAULT_GROUP = "Default"

# The number of frames with each type that a source remembers, so that samples miss no rare element.
EXAMPLES = 16

Record = dict[str, NDArray[Any]]
"""A frame before its checks: `atype`, and those of `FIELDS` that it has, as float64 in any shape."""
Shapes = dict[str, tuple[int, ...]]
Widths = tuple[tuple[str, int], ...]
"""Some of `OPEN_WIDTHS`, each with its width. The others have the width 0."""


@lru_cache(1024)
def frame_shapes(n_atoms: int, widths: Widths) -> Mapping[str, tuple[int, ...]]:
    """Return the shape of each of `FIELDS` in one frame."""
    row_shapes: Shapes = {
        "coord": (3,),
        "box": (3, 3),
        "pbc": (3,),
        "charge_spin": (2,),
        **{label.name: label.shape for label in _ALL_LABELS.values()},
        **{name: (dict(widths).get(name, 0),) for name in OPEN_WIDTHS},
        "label_weights": (len(WEIGHTED_LABELS),),
        "from_stress": (),
    }
    return {name: (n_atoms, *row_shapes[name]) if name in PER_ATOM else row_shapes[name] for name in FIELDS}


def parameter_width(record: Record, name: str) -> int:
    """Return the width that one of `OPEN_WIDTHS` has in a record."""
    return record[name].size // len(record["atype"]) if name in PER_ATOM else record[name].size


def contents_of(fields: Mapping[str, object]) -> int:
    """Return the mask of a frame that has these fields."""
    return sum(BIT.get(name, 0) for name in fields)


class SystemRows(NamedTuple):
    """The frames of a source that make one system, in rising order, and the most atoms that one has."""

    name: str
    n_atoms: int
    rows: Ints


class Source(ABC):
    """A folder or a file of frames. A forked process may go on reading from it.

    Attributes:
        name: Its path, as the user would recognise it.
        elements: What its atom types index; None if they index the model's `type_map`.
        declared: Whether the data lists `elements` itself. If not, they are those that occur, in no
            order that the user chose.
        contents: (frames,) the sum of `BIT` over the fields that each frame has.
        has_respelled_keys: Whether a key of `label_keys` gave some frame its label in another spelling.
        config_types: The names of the groups into which the data sorts its frames.
    """

    name: str
    elements: list[str] | None
    declared: bool = True
    contents: NDArray[np.uint32]
    has_respelled_keys: bool = False
    config_types: Sequence[str] = (DEFAULT_GROUP,)

    @abstractmethod
    def read(self, rows: Sequence[int]) -> list[Record]:
        """Return copies of the records of these frames, without padding atoms."""

    @abstractmethod
    def groups(self) -> list[SystemRows]:
        """Return the frames of each system that the source holds."""

    @abstractmethod
    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        """Return the number of atoms in each of these frames."""

    @abstractmethod
    def examples(self) -> Mapping[int, Sequence[int]]:
        """Return the first `EXAMPLES` frames that have each type, for the types that occur."""

    def config_type_indices(self, rows: Ints) -> NDArray[np.integer[Any]]:
        """Return the place of each of these frames' groups in `config_types`."""
        return np.zeros(len(rows), np.int32)

    def locate(self, row: int, field: str | None = None) -> tuple[str, int]:
        """Return the file that holds a frame or one of its fields, and the frame's number there."""
        return self.name, row

    def check_types(self, type_map: list[str]) -> None:
        """Refuse, without reading frames, types that the model does not have."""
        if self.declared and (unknown := [name for name in self.elements or () if name not in type_map]):
            raise UserError(
                f"{self.locate(0, 'elements')[0]} names {listed(unknown)}, but the model's type_map has "
                f"only {', '.join(type_map)}. Add what is missing to type_map, or leave this system out."
            )

    def types_of(self, row: int, record: Record, n_types: int) -> Ints:
        """Return a record's types as integers, and refuse any that is not an index below `n_types`."""
        atype = record["atype"]
        if len(atype) and atype.min() >= 0 and atype.max() < n_types:
            whole = atype.astype(np.int64)
            if (whole == atype).all():
                return whole
        file, frame = self.locate(row, "atype")
        if not len(atype):
            raise UserError(f"{file}: frame {frame} has no atoms.")
        atom = int(np.isin(atype, np.arange(n_types)).argmin())
        raise UserError(
            f"{file}: atom {atom} of frame {frame} has type {atype[atom]:g}, "
            f"but types are whole numbers from 0 to {n_types - 1}."
        )


class Subset(Source):
    """A source of which some frames are left out, while the others keep the numbers of the user's file.

    The frames that are left out have no contents, and belong to no system.

    Args:
        stored: The source of the frames that are kept; None if none is.
        stored_rows: (frames,) each frame's row in `stored`, rising, or −1 if the frame is left out.
        predicted: The numbers of the frames whose labels are a model's predictions.
    """

    def __init__(self, name: str, stored: Source | None, stored_rows: Ints, predicted: Ints) -> None:
        self.name = name
        self.predicted = predicted
        self._stored = stored
        self._stored_rows = stored_rows
        self.elements = [] if stored is None else stored.elements
        self.declared = stored is not None and stored.declared
        self.contents = np.zeros(len(stored_rows), np.uint32)
        if stored is not None:
            self.has_respelled_keys = stored.has_respelled_keys
            self.config_types = stored.config_types
            kept = stored_rows >= 0
            self.contents[kept] = stored.contents[stored_rows[kept]]

    def read(self, rows: Sequence[int]) -> list[Record]:
        stored_rows = [self._stored_rows.item(row) for row in rows]
        if self._stored is None or -1 in stored_rows:
            raise UserError(f"{self.name}: frame {rows[stored_rows.index(-1)]} is left out.")
        return self._stored.read(stored_rows)

    def groups(self) -> list[SystemRows]:
        if self._stored is None:
            return []
        numbers = self._numbers(self._stored)
        groups = []
        for name, n_atoms, stored_rows in self._stored.groups():
            rows = numbers[stored_rows]
            if (rows >= 0).any():
                groups.append(SystemRows(name, n_atoms, rows[rows >= 0]))
        return groups

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        assert self._stored is not None
        return self._stored.sizes(self._stored_rows[rows])

    def config_type_indices(self, rows: Ints) -> NDArray[np.integer[Any]]:
        assert self._stored is not None
        return self._stored.config_type_indices(self._stored_rows[rows])

    def examples(self) -> Mapping[int, Sequence[int]]:
        if self._stored is None:
            return {}
        numbers = self._numbers(self._stored)
        return {
            atom_type: [numbers.item(row) for row in stored_rows if numbers[row] >= 0]
            for atom_type, stored_rows in self._stored.examples().items()
        }

    def _numbers(self, stored: Source) -> Ints:
        """Return the frame number of each row of `stored`, or −1."""
        kept = np.flatnonzero(self._stored_rows >= 0)
        numbers = np.full(len(stored.contents), -1)
        numbers[self._stored_rows[kept]] = kept
        return numbers


def without_padding(record: Record) -> Record:
    """Remove the atoms of type −1, which only fill a frame up to the size of the others."""
    if not (real := record["atype"] != -1).all():
        for name in record.keys() & {"atype", *PER_ATOM}:
            record[name] = record[name].reshape(len(real), -1)[real].ravel()
    return record


def as_floats(values: Any) -> NDArray[np.float64]:
    """Return a float64 copy. What does not fit becomes NaN or infinite, and is refused with its frame."""
    with np.errstate(all="ignore"):
        return np.array(values, np.float64)


def note_examples(examples: dict[int, list[int]], row: int, atype: NDArray[Any]) -> None:
    """Add a frame to the examples of each of its types that has too few."""
    for atom_type in set(atype.tolist()):
        if 0 <= atom_type < MAX_TYPES:
            rows = examples.setdefault(int(atom_type), [])
            if len(rows) < EXAMPLES:
                rows.append(row)


def examples_table(examples: Mapping[int, Sequence[int]]) -> Ints:
    """Return the examples as an array for a file, with a type and a frame in each row."""
    pairs = [(atom_type, row) for atom_type, rows in examples.items() for row in rows]
    return np.array(pairs, np.int64).reshape(-1, 2)


def examples_from(table: Ints) -> dict[int, list[int]]:
    """Undo `examples_table`."""
    examples: dict[int, list[int]] = {}
    for atom_type, row in table.tolist():
        examples.setdefault(atom_type, []).append(row)
    return examples


def rows_by_key(keys: NDArray[Any]) -> list[Ints]:
    """Return the rows of each distinct key, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
