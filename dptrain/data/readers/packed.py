"""dptrain's packed layout: any frames in one HDF5 file, with one read for each.

`values` holds frame after frame: its types, then those of `FIELDS` that `contents` says it has. `atoms` and
`system` have an entry for each frame, and `system_names` and `system_atoms` one for each system.
If any frame has a config_type, `config_type` has each frame's place in `config_type_names`.
"""

import io
import json
import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from dptrain.config.limits import MAX_TYPES
from dptrain.data.readers.hdf5 import CHECKED_LAYOUT, OPEN_FILES, Hdf5File, fixed_text, member
from dptrain.data.source import (
    ABOUT_LABELS,
    BIT,
    DEFAULT_GROUP,
    FIELDS,
    OPEN_WIDTHS,
    PER_ATOM,
    Record,
    Source,
    SystemRows,
    Widths,
    as_floats,
    contents_of,
    examples_from,
    examples_table,
    frame_shapes,
    note_examples,
    parameter_width,
    rows_by_key,
)
from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Ints
from dptrain.targets import VALUE_LABELS

# The attribute of the root group by which a packed file is known.
MARK = "dptrain_pack"
# The fields that each format adds. A file is written in the first format that has all of its fields.
_ADDED_FIELDS = {2: ABOUT_LABELS, 3: tuple(VALUE_LABELS)}
FORMAT = max(_ADDED_FIELDS)
# The number of values that are written at once.
_CHUNK = 2**16


class _Metadata(BaseModel, strict=True):
    """The JSON under `MARK`, besides the format."""

    elements: Annotated[list[str], Field(min_length=1)] | None
    declared: bool
    widths: dict[str, Annotated[int, Field(ge=0, lt=2**31)]]
    property_name: str | None = None


class _Span(NamedTuple):
    """Where one field starts and stops within a frame's values."""

    field: str
    start: int
    stop: int


class PackWriter:
    """Writes a packed file. It takes frames one by one, and keeps only a few bytes of each in memory."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._values = file.create_dataset("values", (0,), "f8", maxshape=(None,), chunks=(_CHUNK // 8,))
        self._columns = {"atoms": array("i"), "contents": array("I"), "system": array("i")}
        self._systems: list[tuple[str, int]] = []
        self._config_types: dict[str, int] = {}
        self._config_type_indices = array("i")
        self._examples: dict[int, list[int]] = {}
        self._widths: dict[str, int] = {}
        self._pending: list[NDArray[Any]] = []
        self._n_pending = 0

    def add_system(self, name: str, n_atoms: int) -> int:
        """Begin a system, and return its number."""
        self._systems.append((name, n_atoms))
        return len(self._systems) - 1

    def add(
        self, record: Record, system: int, place: Callable[[], str], config_type: str = DEFAULT_GROUP
    ) -> None:
        """Append a frame to the system of this number. `place` names the frame in an error."""
        n_atoms = len(record["atype"])
        for name in record.keys() & OPEN_WIDTHS:
            self._widths.setdefault(name, parameter_width(record, name))
        contents = contents_of(record)
        note_examples(self._examples, len(self._columns["atoms"]), record["atype"])
        for name, start, stop in _layout(n_atoms, contents, tuple(self._widths.items())):
            if record[name].size != stop - start:
                raise UserError(
                    f"{place()} has {record[name].size} values of {name}, where {stop - start} belong. "
                    "Each field must fit the atoms, and be equally wide in all frames."
                )
            self._pending.append(record[name].ravel())
            self._n_pending += stop - start
        self._columns["atoms"].append(n_atoms)
        self._columns["contents"].append(contents)
        self._columns["system"].append(system)
        self._config_type_indices.append(self._config_types.setdefault(config_type, len(self._config_types)))
        if self._n_pending >= _CHUNK:
            self._flush()

    def finish(self, elements: list[str] | None, *, declared: bool, property_name: str | None = None) -> None:
        """Write the index and the metadata. The arguments become the attributes of the `Packed` source."""
        self._flush()
        for name, column in self._columns.items():
            self._file[name] = np.asarray(column)
        self._file["system_names"] = _encoded(name for name, _ in self._systems)
        self._file["system_atoms"] = np.array([n_atoms for _, n_atoms in self._systems])
        self._file["examples"] = examples_table(self._examples)
        if self._config_types.keys() - {DEFAULT_GROUP}:
            self._file["config_type"] = np.asarray(self._config_type_indices)
            self._file["config_type_names"] = _encoded(self._config_types)
        present = int(np.bitwise_or.reduce(np.asarray(self._columns["contents"])))
        needed = [
            number for number, names in _ADDED_FIELDS.items() if any(present & BIT[name] for name in names)
        ]
        metadata: dict[str, Any] = {"elements": elements, "declared": declared, "widths": self._widths}
        metadata |= {"format": max(needed, default=1), "property_name": property_name}
        self._file.attrs[MARK] = fixed_text(json.dumps(metadata))

    def _flush(self) -> None:
        if self._pending:
            start = len(self._values)
            self._values.resize((start + self._n_pending,))
            self._values[start:] = np.concatenate(self._pending, dtype=np.float64)
        self._pending = []
        self._n_pending = 0


class Packed(Source):
    """A packed file, under the `name` of whatever it stands for. Its index takes 20 to 24 bytes a frame.

    Attributes:
        property_name: What the label `property` was called before it was packed, if the file has one.
    """

    def __init__(self, name: str, file: Hdf5File | io.BytesIO) -> None:
        self.name = name
        self._values = None  # they are kept only for a file in memory
        if isinstance(file, Hdf5File):
            self._file = file
            with file.opened() as root:
                self._read_index(root, file.length)
        else:
            with h5py.File(file) as root:
                self._read_index(root, len(file.getbuffer()))
                self._values = root["values"][()]

    def _read_index(self, root: Any, file_length: int) -> None:
        def dataset(name: str, kinds: str, ndim: int = 1) -> Any:
            found = h5py.Dataset(member(root.id, name, f"{self.name}#/{name}", file_length), readonly=True)
            if found.dtype.kind not in kinds or found.ndim != ndim:
                raise ValueError(f"{name} has the wrong type or shape")
            return found

        stored = json.loads(root.attrs[MARK])
        if stored["format"] > FORMAT:
            raise UserError(f"{self.name} was packed by a newer dptrain. Upgrade, or pack the data again.")
        metadata = _Metadata.model_validate(stored)
        self.elements = metadata.elements
        self.declared = metadata.declared
        self._widths = tuple(metadata.widths.items())
        self.property_name = metadata.property_name
        self._atoms = dataset("atoms", "i")[()]
        self._system = dataset("system", "i")[()]
        self.contents = dataset("contents", "iu")[()].astype(np.uint32)
        self._names = _decoded(dataset("system_names", "S")[()])
        self._config_type = np.broadcast_to(np.int32(0), len(self._atoms))
        if root.id.links.exists(b"config_type"):
            self._config_type = dataset("config_type", "i")[()]
            self.config_types = _decoded(dataset("config_type_names", "S")[()])
        system_atoms = dataset("system_atoms", "i")[()]
        examples = dataset("examples", "i", 2)[()]
        self._system_atoms = system_atoms.tolist()
        self._examples = examples_from(examples)

        atoms = self._atoms.astype(np.int64)
        lengths = atoms.copy()
        for name, shape in frame_shapes(1, self._widths).items():
            n_rows = atoms if name in PER_ATOM else 1
            lengths += np.where(self.contents & BIT[name], n_rows * math.prod(shape), 0)
        self._ends = np.cumsum(lengths)
        if (
            dataset("values", "f").shape != (lengths.sum(),)
            or not len(self._system) == len(self.contents) == len(self._config_type) == len(atoms)
            or not ((self._config_type >= 0) & (self._config_type < len(self.config_types))).all()
            or len(system_atoms) != len(self._names)
            or not np.array_equal(np.unique(self._system), np.arange(len(self._names)))
            or not (self.contents & BIT["coord"]).all()
            or not ((atoms > 0) & (atoms <= system_atoms[self._system]) & (atoms < 2**31)).all()
            or not ((examples >= 0) & (examples < [MAX_TYPES, len(atoms)])).all()
        ):
            raise ValueError("its index does not fit its values")

    def read(self, rows: Sequence[int]) -> list[Record]:
        if self._values is not None:
            return [self._record(self._values, row) for row in rows]
        with self._file.opened():
            values = _values(self._file)
            return [self._record(values, row) for row in rows]

    def _record(self, values: Floats, row: int) -> Record:
        layout = _layout(self._atoms.item(row), self.contents.item(row), self._widths)
        end = self._ends.item(row)
        flat = as_floats(values[end - layout[-1].stop : end])
        return {name: flat[start:stop] for name, start, stop in layout}

    def groups(self) -> list[SystemRows]:
        names = [f"{self.name}#{name}" for name in self._names] if len(self._names) > 1 else [self.name]
        return list(map(SystemRows, names, self._system_atoms, rows_by_key(self._system)))

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        return self._atoms[rows]

    def config_type_indices(self, rows: Ints) -> NDArray[np.integer[Any]]:
        return self._config_type[rows]

    def examples(self) -> Mapping[int, Sequence[int]]:
        return self._examples


def create(target: Path | io.BytesIO) -> Any:
    """Open a new HDF5 file for a `PackWriter`."""
    return h5py.File(target, "w", libver=CHECKED_LAYOUT, locking=False)


def _encoded(names: Iterable[str]) -> NDArray[np.bytes_]:
    return np.array([name.encode("unicode_escape") for name in names])


def _decoded(names: NDArray[np.bytes_]) -> list[str]:
    return [name.decode("unicode_escape") for name in names.tolist()]


@lru_cache(OPEN_FILES)
def _values(file: Hdf5File) -> Any:
    with file.opened() as root:
        return root["values"]


@lru_cache(4096)
def _layout(n_atoms: int, contents: int, widths: Widths) -> list[_Span]:
    """Return the spans of the fields of a frame, in their order."""
    shapes = frame_shapes(n_atoms, widths)
    sizes = {"atype": n_atoms} | {name: math.prod(shapes[name]) for name in FIELDS if contents & BIT[name]}
    stops = accumulate(sizes.values())
    return [_Span(name, stop - size, stop) for (name, size), stop in zip(sizes.items(), stops, strict=True)]
