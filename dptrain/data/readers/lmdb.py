"""The reader of DeePMD-kit's LMDB."""

from array import array
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import lmdb
import msgpack
import numpy as np
from numpy.typing import NDArray

from dptrain.data.faults import cause
from dptrain.data.readers.cache import cached
from dptrain.data.readers.deepmd import REFUSED
from dptrain.data.source import (
    BIT,
    FIELDS,
    Record,
    Source,
    SystemRows,
    as_floats,
    contents_of,
    examples_from,
    examples_table,
    note_examples,
    rows_by_key,
    without_padding,
)
from dptrain.errors import UserError
from dptrain.graph.structure import Ints
from dptrain.targets import LABELS, VALUE_LABELS, Label

# The field that each key of a stored frame holds.
_FIELD_OF_KEY = {
    "coords": "coord",
    "cells": "box",
    "energies": "energy",
    "forces": "force",
    "virials": "virial",
    "atom_types": "atype",
    "atype": "atype",
    **{name: name for name in FIELDS if name != "pbc" and name not in VALUE_LABELS},
    **{spelling: label.name for label in LABELS.values() for spelling in label.spellings},
}

# A database of up to this many frames is indexed at every start.
FRAMES_WITHOUT_CACHE = 10_000
_MALFORMED = (KeyError, TypeError, ValueError, OverflowError)

# A process may open a database only once. It closes when it is neither recent nor being read.
_databases: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
_recent: deque[Any] = deque(maxlen=16)


class Lmdb(Source):
    """A database of frames in DeePMD-kit's layout.

    Its metadata does not say which frames have which labels or elements, so one pass indexes them.
    """

    def __init__(self, path: Path, value_labels: Sequence[Label] = ()) -> None:
        value_keys = {spelling: label.name for label in value_labels for spelling in label.spellings}
        self._field_of_key = _FIELD_OF_KEY | value_keys
        self.name = str(path)
        self._file = path / "data.mdb" if path.is_dir() else path
        if not self._file.is_file() or (status := self._file.stat()).st_size == 0:
            raise UserError(f"{self._file} is missing or empty. Write or copy it again.")
        self._identity = (status.st_dev, status.st_ino)
        with self._transaction() as transaction:
            self._read_metadata(transaction)
        if self._n_frames <= FRAMES_WITHOUT_CACHE:
            index = self._index()
        else:
            with np.load(
                cached(self._file, ["lmdb", *sorted(value_keys.items())], self._save_index)
            ) as saved:
                index = dict(saved)
        self._atoms = index["atoms"]
        self.contents = index["contents"]
        self._examples = examples_from(index["examples"])

    def _read_metadata(self, transaction: Any) -> None:
        metadata = self._unpack(transaction, b"__metadata__", "__metadata__")
        self._n_frames = metadata["nframes"]
        self._key_format = metadata.get("frame_idx_fmt", "012d")
        self.elements = metadata.get("type_map") or None
        names = self.elements or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError("type_map is not a list of names")
        ids = metadata.get("frame_system_ids")
        self._system_ids = None if ids is None else _array(ids)
        has_sound_ids = self._system_ids is None or np.isfinite(self._system_ids).all()
        if type(self._n_frames) is not int or not has_sound_ids:
            raise ValueError("nframes and frame_system_ids should be whole numbers")
        if self._n_frames < 1:
            raise UserError(f"{self.name} has no frames.")
        if self._system_ids is not None and len(self._system_ids) != self._n_frames:
            raise UserError(
                f"{self.name} has {self._n_frames} frames, but {len(self._system_ids)} system ids."
            )
        if len(self._key_format) > 4:
            raise ValueError("frame_idx_fmt is not like 012d")
        if transaction.get(self._key(self._n_frames)) is not None:
            raise UserError(
                f"{self.name} holds more frames than its nframes, {self._n_frames}. Write it again."
            )

    def read(self, rows: Sequence[int]) -> list[Record]:
        with self._transaction() as transaction:
            return [self._record(transaction, row) for row in rows]

    def groups(self) -> list[SystemRows]:
        """Group the frames by the file's system ids or, if it has none, by size and periodicity."""
        is_periodic = self.contents & BIT["box"] > 0
        keys = 2 * self._atoms + is_periodic if self._system_ids is None else self._system_ids
        parts = rows_by_key(keys)
        names = [f"{self.name}#{number}" for number in range(len(parts))] if len(parts) > 1 else [self.name]
        return [
            SystemRows(name, max(1, int(self._atoms[rows].max())), rows)
            for name, rows in zip(names, parts, strict=True)
        ]

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        return self._atoms[rows]

    def examples(self) -> Mapping[int, Sequence[int]]:
        return self._examples

    def _index(self) -> dict[str, Any]:
        """Read every frame, and return the arrays of the index."""
        atoms = array("i")
        contents = array("I")
        examples: dict[int, list[int]] = {}
        with self._transaction() as transaction:
            for row in range(self._n_frames):
                record = self._record(transaction, row)
                atoms.append(len(record["atype"]))
                contents.append(contents_of(record))
                note_examples(examples, row, record["atype"])
        columns = {"atoms": np.asarray(atoms), "contents": np.asarray(contents)}
        return columns | {"examples": examples_table(examples)}

    def _save_index(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **self._index())

    def _key(self, row: int) -> bytes:
        return format(row, self._key_format).encode()

    def _record(self, transaction: Any, row: int) -> Record:
        stored = self._unpack(transaction, self._key(row), f"frame {row}")
        record = {}
        for key, value in stored.items():
            if key in REFUSED:
                raise UserError(f"{self.name}: frame {row} has {key}: {REFUSED[key]}.")
            if (name := self._field_of_key.get(key)) and value is not None:
                try:
                    # A flag such as find_energy = 0 marks the value as a placeholder.
                    flag = stored.get(f"find_{name}", stored.get(f"find_{key}"))
                    if flag is None or _array(flag).any():
                        record[name] = _array(value)
                except (*_MALFORMED, SyntaxError) as error:  # NumPy parses some dtypes as Python
                    raise UserError(
                        f"{self.name}: {key} of frame {row} is not a whole array of numbers. Write it again."
                    ) from error
        if not record.keys() >= {"coord", "atype"}:
            raise UserError(f"{self.name}: frame {row} needs both coords and atom_types. Write it again.")
        if "box" in record and not record["box"].any():  # how this format says that there is no cell
            del record["box"]
        return without_padding(record)

    def _unpack(self, transaction: Any, key: bytes, what: str) -> dict[str, Any]:
        if (packed := transaction.get(key)) is None:
            raise UserError(f"{self.name} lacks {what}. It is incomplete, or not in DeePMD-kit's layout.")
        try:
            return _with_text_keys(msgpack.unpackb(packed))
        except (ValueError, AttributeError, msgpack.UnpackException) as error:
            raise UserError(f"{self.name}: {what} is damaged, or not in DeePMD-kit's layout.") from error

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        """Yield a transaction, and turn what a damaged database raises in the block into a `UserError`."""
        try:
            database = self._database()
            with database.begin() as transaction:
                yield transaction
        except (lmdb.Error, *_MALFORMED) as error:
            raise UserError(
                f"{self._file} is cut short, damaged or not DeePMD-kit's LMDB ({cause(error)}). "
                "Write it again."
            ) from error

    def _database(self) -> Any:
        if (database := _databases.get(self._identity)) is not None:
            return database
        database = lmdb.open(str(self._file), subdir=False, readonly=True, lock=False)
        # Reading past the end of a mapped file would kill the process.
        n_bytes = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
        if self._file.stat().st_size < n_bytes:
            database.close()
            raise UserError(f"{self._file} is cut short. Write or copy it again.")
        _databases[self._identity] = database
        _recent.append(database)
        return database


def _with_text_keys(table: dict[Any, Any]) -> dict[str, Any]:
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in table.items()}


def _array(value: Any) -> NDArray[np.float64]:
    """Return a number, a list or an encoded array as a flat array."""
    if isinstance(value, dict):
        value = _with_text_keys(value)
        value = np.frombuffer(value["data"], np.dtype(value["type"])).reshape(value.get("shape", -1))
    if (numbers := np.asarray(value)).dtype.kind not in "fiub":
        raise TypeError("not numbers")
    return as_floats(numbers).ravel()
