"""What every reader offers: frames as they are stored, and what is known of them without reading."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.config.findings import shortened
from dptrain.config.limits import MAX_TYPES
from dptrain.errors import UserError
from dptrain.graph.structure import Ints
from dptrain.targets import LABELS as LABELS
from dptrain.targets import TARGETS

OnFault = Callable[[UserError], None]
"""Takes a fault. If it returns, the caller goes on without whatever had the fault."""


def refuse(error: UserError) -> None:
    raise error


@contextmanager
def reporting(report: OnFault) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        report(error)


def refuse_all(errors: list[UserError]) -> None:
    """Raise the faults of one system or frame as one error, with a line for each."""
    if errors:
        raise UserError("\n".join(map(str, errors)))


def cause(error: Exception) -> str:
    """What a library said, as part of one line."""
    return textwrap.shorten(str(error)[:1000], 200, placeholder=" …") or type(error).__name__


def listed(names: Iterable[str]) -> str:
    """Names from a file, which may be anything."""
    return textwrap.shorten(", ".join(map(shortened, names)), 600, placeholder=" …")


def few_of(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first ten items, and count the rest."""
    rest = [f"and {len(items) - 10:,} more"] if len(items) > 10 else []
    return separator.join([*items[:10], *rest])


def changed_in_use(path: object) -> UserError:
    return UserError(f"{path} was cut short or rewritten after it was opened. Leave data unchanged in a run.")


PARAMETERS = ("fparam", "aparam", "charge_spin")
# The field `label_weights` has a factor in the loss for each of these labels. A frame whose factors are all 1
# lacks the field. A label whose factor is 0 is not in the record.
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
}
FIELDS = tuple(sorted(_POSITIONS, key=_POSITIONS.__getitem__))
BIT = {name: 1 << _POSITIONS[name] for name in FIELDS}
WEIGHT_BITS = BIT["label_weights"]
PER_ATOM = ("coord", "aparam", *(label.name for label in LABELS.values() if label.per_atom))

EXAMPLES = 16

Record = dict[str, NDArray[Any]]
"""A frame before its checks: `atype`, and those of `FIELDS` that it has, as float64 in any shape."""
Shapes = dict[str, tuple[int, ...]]


def frame_shapes(n_atoms: int, numb_fparam: int, numb_aparam: int) -> Shapes:
    """Return the shape of each of `FIELDS` in one frame."""
    row_shapes: Shapes = {
        "coord": (3,),
        "box": (3, 3),
        "pbc": (3,),
        "fparam": (numb_fparam,),
        "aparam": (numb_aparam,),
        "charge_spin": (2,),
        **{label.name: label.shape for label in LABELS.values()},
        "label_weights": (len(WEIGHTED_LABELS),),
        "from_stress": (),
    }
    return {name: (n_atoms, *row_shapes[name]) if name in PER_ATOM else row_shapes[name] for name in FIELDS}


def contents_of(fields: Mapping[str, object]) -> int:
    return sum(BIT.get(name, 0) for name in fields)


class Group(NamedTuple):
    """The frames of a source that make one system, in rising order, and the most atoms that one has."""

    name: str
    n_atoms: int
    rows: Ints


class Source(ABC):
    """A folder or a file of frames. Any thread may read from it.

    Attributes:
        name: Its path, as the user would recognise it.
        elements: What its atom types index; None if they index the model's `type_map`.
        declared: Whether the data lists `elements` itself. If not, they are those that occur, in no
            order that the user chose.
        contents: (frames,) the sum of `BIT` over the fields that each frame has.
    """

    name: str
    elements: list[str] | None
    declared: bool = True
    contents: NDArray[np.uint16]

    @abstractmethod
    def read(self, rows: Sequence[int]) -> list[Record]:
        """Return copies, without padding atoms."""

    @abstractmethod
    def groups(self) -> list[Group]: ...

    @abstractmethod
    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        """The number of atoms in each of these frames."""

    @abstractmethod
    def examples(self) -> Mapping[int, Sequence[int]]:
        """For each type that occurs, the first `EXAMPLES` frames that have it."""

    def locate(self, row: int, field: str | None = None) -> tuple[str, int]:
        """The file that holds a frame or one of its fields, and the frame's number there."""
        return self.name, row

    def check_types(self, type_map: list[str]) -> None:
        """Refuse, without reading frames, types that the model does not have."""
        if self.declared and (unknown := [name for name in self.elements or () if name not in type_map]):
            raise UserError(
                f"{self.locate(0, 'elements')[0]} names {listed(unknown)}, but the model's type_map has "
                f"only {', '.join(type_map)}. Add what is missing to type_map, or leave this system out."
            )

    def types_of(self, row: int, record: Record, n_types: int) -> Ints:
        """A record's types, once they are known to be whole numbers below `n_types`."""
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


def without_padding(record: Record) -> Record:
    """Atoms of type −1 only fill a frame up to the size of the others."""
    if not (real := record["atype"] != -1).all():
        for name in record.keys() & {"atype", *PER_ATOM}:
            record[name] = record[name].reshape(len(real), -1)[real].ravel()
    return record


def as_floats(values: Any) -> NDArray[np.float64]:
    """A copy. What does not fit becomes NaN or infinite, and is refused with its frame."""
    with np.errstate(all="ignore"):
        return np.array(values, np.float64)


def note_examples(examples: dict[int, list[int]], row: int, atype: NDArray[Any]) -> None:
    for kind in set(atype.tolist()):
        if 0 <= kind < MAX_TYPES and len(rows := examples.setdefault(int(kind), [])) < EXAMPLES:
            rows.append(row)


def examples_table(examples: Mapping[int, Sequence[int]]) -> Ints:
    """As rows of a type and a frame, for a file."""
    return np.array([(kind, row) for kind in examples for row in examples[kind]], np.int64).reshape(-1, 2)


def examples_from(table: Ints) -> dict[int, list[int]]:
    examples: dict[int, list[int]] = {}
    for kind, row in table.tolist():
        examples.setdefault(kind, []).append(row)
    return examples


def rows_by_key(keys: NDArray[Any]) -> list[Ints]:
    """The rows of each distinct key, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
