"""Groups and datasets of HDF5 files, as folders and arrays. Nothing outside the file is ever followed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dptrain.data.faults import cause, changed_in_use, listed
from dptrain.data.readers.folder import ArrayFile
from dptrain.data.source import as_floats
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

OPEN_FILES = 16
_MAX_TEXT_BYTES = 2**27
_MAX_COMPRESSION = 2000  # gzip reaches 1032
# What h5py raises for a damaged file.
H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError)
# The layout of HDF5 1.10, which has checksums on all but the values, and attributes of any size.
CHECKED_LAYOUT = ("v110", "v110")
_PLAIN_TYPES = [(h5py.h5t.py_create(np.dtype(name)), np.dtype(name)) for name in ("f8", "f4", "i8", "i4")]


@dataclass(frozen=True)
class Hdf5File:
    """A file that is opened when it is needed. `version` tells it from an earlier file of that name."""

    path: Path
    length: int
    version: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "Hdf5File":
        """Return the file as it is now."""
        status = path.stat()
        if status.st_size == 0:
            raise UserError(f"{path} is empty. Write or copy it again.")
        return cls(path, status.st_size, (status.st_dev, status.st_ino, status.st_mtime_ns))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the root group, and turn what h5py raises in the block into a `UserError`."""
        try:
            yield _open(self)
        except H5PY_ERRORS as error:
            raise UserError(
                f"{self.path} is cut short, damaged or not HDF5 ({cause(error)}). Write or copy it again."
            ) from error


@lru_cache(OPEN_FILES)
def _open(file: Hdf5File) -> Any:
    if file.path.stat().st_size != file.length:
        raise changed_in_use(file.path)
    # A file closes once nothing holds it. Many cluster file systems have no locks, and reading needs none.
    # Frames are read at random, so a cache of chunks would only read more.
    return h5py.File(file.path, "r", locking=False, rdcc_nbytes=0)


# h5py's low-level calls take a fraction of the time of its classes, and a file may have thousands of systems.
def member(group: Any, name: str, place: str, file_length: int) -> Any:
    """Return a child of a low-level group, and refuse one whose content the file does not hold."""
    node = _child(group, name, place)
    if isinstance(node, h5py.h5d.DatasetID):
        _check_storage(node, place, file_length)
    return node


def _child(group: Any, name: str, place: str) -> Any:
    """Return a child of a low-level group and refuse a link, without a look at a dataset's content."""
    key = name.encode(errors="surrogateescape")
    if not group.links.exists(key):
        raise UserError(f"{place} does not exist. Its group has {listed(_names(group)[:10]) or 'nothing'}.")
    if group.links.get_info(key).type != h5py.h5l.TYPE_HARD:
        raise _link_refused(place)
    return h5py.h5o.open(group, key)


def _link_refused(place: str) -> UserError:
    return UserError(f"{place} is a link, and links in HDF5 are not followed. Copy the data into the file.")


def _check_storage(dataset: Any, place: str, file_length: int) -> None:
    """Refuse values that lie in another file, and unwritten ones, for which HDF5 would give zeros."""
    shape = dataset.shape
    stored = dataset.get_storage_size()
    n_bytes = 0 if shape is None else math.prod(shape) * dataset.get_type().get_size()
    if stored and (offset := dataset.get_offset()) is not None:
        is_filled = n_bytes <= stored <= file_length - offset
    else:
        layout = dataset.get_create_plist()
        if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
            raise _link_refused(place)
        is_filled = n_bytes <= stored
        if n_bytes and layout.get_layout() == h5py.h5d.CHUNKED:
            chunks = math.prod(
                -(-length // step) for length, step in zip(shape, layout.get_chunk(), strict=True)
            )
            is_filled = dataset.get_num_chunks() == chunks
            if is_filled and n_bytes > _MAX_COMPRESSION * file_length:
                raise UserError(
                    f"{place} unpacks to over {_MAX_COMPRESSION} times the size of its file, which is the "
                    "limit. Write it again, with gzip or without compression."
                )
    if not is_filled:
        raise UserError(f"{place} of shape {shape} was never filled, or only in part. Write the file again.")


def fixed_text(text: str) -> np.bytes_:
    """Return text as a string of fixed length, for an attribute.

    A `str` goes to a heap without checksums, damage to which can make HDF5 hang.
    """
    return np.bytes_(text.encode())


def _names(group: Any) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return [name.decode(errors="surrogateescape") for name in names]


class Hdf5Array:
    """An `Array` that only HDF5 can read: chunked, compressed or of a rare type."""

    def __init__(self, file: Hdf5File, path: str, shape: tuple[int, ...]) -> None:
        self.path = path
        self.shape = shape
        self._file = file
        self._key = path.removeprefix(f"{file.path}#").encode(errors="surrogateescape")

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        """Return (len(indices), width) float64 copies, from the array seen as rows of `width`."""
        values = np.empty((len(indices), width))
        inner = math.prod(self.shape[1:])
        with self._file.opened() as root:
            dataset = h5py.Dataset(h5py.h5d.open(root.id, self._key), readonly=True)
            done = 0
            # Each run of frames is read at once, so that a compressed chunk is not unpacked for every one.
            for offset, run in groupby(index - position for position, index in enumerate(indices)):
                length = len(list(run))
                start = (offset + done) * width
                count = length * width
                first, skipped = divmod(start, inner)
                block = dataset[first : math.ceil((start + count) / inner)] if self.shape else dataset[()]
                values[done : done + length] = as_floats(block).ravel()[skipped:][:count].reshape(-1, width)
                done += length
        return values


class Hdf5Folder:
    """A `Folder` that is a group. It holds the file open, and is kept only while a system is being opened."""

    def __init__(self, file: Hdf5File, group: Any, name: str) -> None:
        self.file = file
        self.group = group
        self.name = name
        is_root = name == str(file.path)
        self._prefix = f"{name}#/" if is_root else f"{name}/"
        with file.opened():
            self._entries = {entry: entry.endswith((".npy", ".raw", "nopbc")) for entry in _names(group)}

    @classmethod
    def at(cls, path: Path, inside: str) -> "Hdf5Folder":
        """Open the group at the path `inside` a file."""
        file = Hdf5File.at(path)
        with file.opened() as root:
            folder = cls(file, h5py.h5g.open(root.id, b"/"), str(path))
        for name in filter(None, inside.split("/")):
            folder = folder.child(name)
        return folder

    def entries(self) -> dict[str, bool]:
        return self._entries

    def child(self, name: str) -> "Hdf5Folder":
        if not isinstance(group := self._member(name), h5py.h5g.GroupID):
            raise UserError(f"{self._place(name)} is not a group.")
        return Hdf5Folder(self.file, group, self._place(name))

    def subfolders(self) -> Iterator["Hdf5Folder"]:
        """Yield the groups inside it that are not sets, in sorted order."""
        for name, is_file in sorted(self.entries().items()):
            if is_file or name.startswith("set."):
                continue
            with self.file.opened():
                node = _child(self.group, name, self._place(name))
            if isinstance(node, h5py.h5g.GroupID):
                yield Hdf5Folder(self.file, node, self._place(name))

    def array(self, name: str) -> ArrayFile | Hdf5Array:
        dataset = self._member(name)
        place = self._place(name)
        with self.file.opened():
            if isinstance(dataset, h5py.h5d.DatasetID) and (shape := dataset.shape) is not None:
                stored = dataset.get_type()
                offset = dataset.get_offset()
                for plain, dtype in _PLAIN_TYPES:
                    if offset is not None and stored == plain:  # the numbers lie as they would in a .npy
                        return ArrayFile(place, self.file.path, self.file.length, shape, dtype, False, offset)
                if dataset.dtype.kind in "fiub":
                    return Hdf5Array(self.file, place, shape)
        raise UserError(f"{place} is not an array of numbers. Save it as one float32 or float64 dataset.")

    def words(self, name: str) -> list[str]:
        dataset = self._member(name)
        with self.file.opened():
            shape = dataset.shape if isinstance(dataset, h5py.h5d.DatasetID) else None
            if shape is None or math.prod(shape) * max(8, dataset.dtype.itemsize) > _MAX_TEXT_BYTES:
                raise UserError(
                    f"{self._place(name)} should be a dataset of at most {_MAX_TEXT_BYTES >> 20} MiB."
                )
            entries = np.empty(shape, dataset.dtype)
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, entries)
            return [
                word.decode() if isinstance(word, bytes) else str(word) for word in entries.ravel().tolist()
            ]

    def identity(self) -> int:
        """Return a number that is the same under every name that the group has."""
        with self.file.opened():
            return hash(self.group)

    def _member(self, name: str) -> Any:
        with self.file.opened():
            return member(self.group, name, self._place(name), self.file.length)

    def _place(self, name: str) -> str:
        return self._prefix + name
