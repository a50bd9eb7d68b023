"""The reader of DeePMD-kit's LMDB."""

import threading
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

from dptrain.data.readers.cache import cached
from dptrain.data.readers.deepmd import REFUSED
from dptrain.data.source import (
    BIT,
    FIELDS,
    Group,
    Record,
    Source,
    as_floats,
    cause,
    contents_of,
    examples_from,
    examples_table,
    note_examples,
    rows_by_key,
    without_padding,
)
from dptrain.errors import UserError
from dptrain.graph.structure import Ints

_NAMES = {"coords": "coord", "cells": "box", "energies": "energy", "forces": "force", "virials": "virial"}
_NAMES |= {"atom_types": "atype", "atype": "atype"} | {name: name for name in FIELDS if name != "pbc"}
_NAMES |= {name.replace("atom_", "atomic_"): name for name in FIELDS if name.startswith("atom_")}

FRAMES_WITHOUT_CACHE = 10_000
_MALFORMED = (KeyError, TypeError, ValueError, OverflowError)

# A process may open a database only once. It closes when it is neither recent nor being read.
_databases: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()
_recent: deque[Any] = deque(maxlen=16)
_opening = threading.Lock()


class Lmdb(Source):
    """Its metadata does not say which frames have which labels or elements, so one pass indexes them."""

    def __init__(self, path: Path) -> None:
        self.name, self._file = str(path), path / "data.mdb" if path.is_dir() else path
        if not self._file.is_file() or (status := self._file.stat()).st_size == 0:
            raise UserError(f"{self._file} is missing or empty. Write or copy it again.")
        self._identity = status.st_dev, status.st_ino
        with self._transaction() as transaction:
            facts = self._unpack(transaction, b"__metadata__", "__metadata__")
            self._n_frames, self._format = facts["nframes"], facts.get("frame_idx_fmt", "012d")
            self.elements, ids = facts.get("type_map") or None, facts.get("frame_system_ids")
            if not isinstance(self.elements, list | None) or {*map(type, self.elements or ())} - {str}:
                raise ValueError("type_map is not a list of names")
            self._ids = None if ids is None else _array(ids)
            if type(self._n_frames) is not int or (
                self._ids is not None and not np.isfinite(self._ids).all()
            ):
                raise ValueError("nframes and frame_system_ids should be whole numbers")
            if self._n_frames < 1:
                raise UserError(f"{self.name} has no frames.")
            if self._ids is not None and len(self._ids) != self._n_frames:
                raise UserError(f"{self.name} has {self._n_frames} frames, but {len(self._ids)} system ids.")
            if len(self._format) > 4:
                raise ValueError("frame_idx_fmt is not like 012d")
            if transaction.get(self._key(self._n_frames)) is not None:
                raise UserError(
                    f"{self.name} holds more frames than its nframes, {self._n_frames}. Write it again."
                )
        if self._n_frames <= FRAMES_WITHOUT_CACHE:
            index = self._index()
        else:
            with np.load(cached(self._file, "lmdb", self._save_index)) as saved:
                index = dict(saved)
        self._atoms, self.contents = index["atoms"], index["contents"]
        self._examples = examples_from(index["examples"])

    def read(self, rows: Sequence[int]) -> list[Record]:
        with self._transaction() as transaction:
            return [self._record(transaction, row) for row in rows]

    def groups(self) -> list[Group]:
        """By the file's system ids or, if it has none, by size and periodicity."""
        keys = 2 * self._atoms + (self.contents & BIT["box"] > 0) if self._ids is None else self._ids
        parts = rows_by_key(keys)
        names = [f"{self.name}#{number}" for number in range(len(parts))] if len(parts) > 1 else [self.name]
        return [
            Group(name, max(1, int(self._atoms[rows].max())), rows)
            for name, rows in zip(names, parts, strict=True)
        ]

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        return self._atoms[rows]

    def examples(self) -> Mapping[int, Sequence[int]]:
        return self._examples

    def _index(self) -> dict[str, Any]:
        atoms, contents = array("i"), array("H")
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
        return format(row, self._format).encode()

    def _record(self, transaction: Any, row: int) -> Record:
        stored, record = self._unpack(transaction, self._key(row), f"frame {row}"), {}
        for key, value in stored.items():
            if key in REFUSED:
                raise UserError(f"{self.name}: frame {row} has {key}: {REFUSED[key]}.")
            if (name := _NAMES.get(key)) and value is not None:
                try:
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
        try:
            with _opening:
                if (database := _databases.get(self._identity)) is None:
                    database = lmdb.open(str(self._file), subdir=False, readonly=True, lock=False)
                    # Reading past the end of a mapped file would kill the process.
                    if (
                        self._file.stat().st_size
                        < (database.info()["last_pgno"] + 1) * database.stat()["psize"]
                    ):
                        database.close()
                        raise UserError(f"{self._file} is cut short. Write or copy it again.")
                    _databases[self._identity] = database
                    _recent.append(database)
            with database.begin() as transaction:
                yield transaction
        except (lmdb.Error, *_MALFORMED) as error:
            raise UserError(
                f"{self._file} is cut short, damaged or not DeePMD-kit's LMDB ({cause(error)}). "
                "Write it again."
            ) from error


def _with_text_keys(table: dict[Any, Any]) -> dict[str, Any]:
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in table.items()}


def _array(value: Any) -> NDArray[np.float64]:
    if isinstance(value, dict):
        value = _with_text_keys(value)
        value = np.frombuffer(value["data"], np.dtype(value["type"])).reshape(value.get("shape", -1))
    if (numbers := np.asarray(value)).dtype.kind not in "fiub":
        raise TypeError("not numbers")
    return as_floats(numbers).ravel()
