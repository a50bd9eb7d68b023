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

from dptrain.errors import UserError
from dptrain.graph.structure import Floats

OPEN_FILES = 16
_MAX_WORDS = 10_000_000


@dataclass(frozen=True)
class Hdf5File:
    """A file that is opened when it is needed. `version` tells it from an earlier file of that name."""

    path: Path
    version: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "Hdf5File":
        status = path.stat()
        if status.st_size == 0:
            raise UserError(f"{path} is empty. Write or copy it again.")
        return cls(path, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            yield _open(self)
        except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:  # all of these are h5py's
            raise UserError(
                f"{self.path} is cut short, damaged or not HDF5 ({error}). Write or copy it again."
            ) from error


@lru_cache(OPEN_FILES)
def _open(file: Hdf5File) -> Any:
    # A file closes once no thread holds it. Many cluster file systems have no locks, and reading needs none.
    # Frames are read at random, so a cache of chunks would only read more.
    return h5py.File(file.path, "r", locking=False, rdcc_nbytes=0)


def member(group: Any, name: str, place: str) -> Any:
    """A child of a group, unless it is absent or its content lies elsewhere."""
    # By h5py's low-level calls, which take a fraction of the time; a file may have thousands of systems.
    key = name.encode(errors="surrogateescape")
    if not group.id.links.exists(key):
        raise UserError(f"{place} does not exist. Its group has {', '.join(list(group)[:10]) or 'nothing'}.")
    node = h5py.h5o.open(group.id, key) if group.id.links.get_info(key).type == h5py.h5l.TYPE_HARD else None
    if isinstance(node, h5py.h5g.GroupID):
        return h5py.Group(node)
    layout = node.get_create_plist() if isinstance(node, h5py.h5d.DatasetID) else None
    if layout is None or layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
        raise UserError(
            f"{place} is a link, and links in HDF5 are not followed. Copy the data into the file."
        )
    return h5py.Dataset(node, readonly=True)


class Hdf5Array:
    def __init__(self, file: Hdf5File, dataset: Any, path: str) -> None:
        if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in "fiub" or dataset.shape is None:
            raise UserError(f"{path} is not an array of numbers. Save it as one float32 or float64 dataset.")
        if dataset.size and not dataset.id.get_storage_size():  # HDF5 would give zeros
            raise UserError(f"{path} was created and never filled. Write the file again.")
        self._file, self.path, self.shape = file, path, dataset.shape
        self._key = path.removeprefix(f"{file.path}#").encode(errors="surrogateescape")

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        values, inner = np.empty((len(indices), width)), math.prod(self.shape[1:])
        with self._file.opened() as root:
            dataset, done = h5py.Dataset(h5py.h5d.open(root.id, self._key), readonly=True), 0
            # Each run of frames is read at once, so that a compressed chunk is not unpacked for every one.
            for offset, run in groupby(index - place for place, index in enumerate(indices)):
                length = len(list(run))
                start, count = (offset + done) * width, length * width
                first, skipped = divmod(start, inner)
                block = dataset[first : math.ceil((start + count) / inner)] if self.shape else dataset[()]
                values[done : done + length] = np.ravel(block)[skipped:][:count].reshape(-1, width)
                done += length
        return values


class Hdf5Folder:
    """A group. It holds the file open, and is kept only while a system is being opened."""

    def __init__(self, file: Hdf5File, group: Any, name: str) -> None:
        self.file, self.group, self.name = file, group, name
        self._prefix = f"{name}{'#' * (name == str(file.path))}/"
        with file.opened():
            self._entries = {each: each.endswith((".npy", ".raw", "nopbc")) for each in group}

    @classmethod
    def at(cls, path: Path, inside: str) -> "Hdf5Folder":
        file = Hdf5File.at(path)
        with file.opened() as root:
            folder = cls(file, root, str(path))
        for name in filter(None, inside.split("/")):
            folder = folder.child(name)
        return folder

    def entries(self) -> dict[str, bool]:
        return self._entries

    def child(self, name: str) -> "Hdf5Folder":
        if not isinstance(group := self._member(name), h5py.Group):
            raise UserError(f"{self._place(name)} is not a group.")
        return Hdf5Folder(self.file, group, self._place(name))

    def subfolders(self) -> Iterator["Hdf5Folder"]:
        for name, is_file in sorted(self.entries().items()):
            if not (is_file or name.startswith("set.")) and isinstance(
                node := self._member(name), h5py.Group
            ):
                yield Hdf5Folder(self.file, node, self._place(name))

    def array(self, name: str) -> Hdf5Array:
        return Hdf5Array(self.file, self._member(name), self._place(name))

    def words(self, name: str) -> list[str]:
        dataset = self._member(name)
        if not isinstance(dataset, h5py.Dataset) or (dataset.size or 0) > _MAX_WORDS:
            raise UserError(f"{self._place(name)} should be a dataset of at most {_MAX_WORDS:,} entries.")
        with self.file.opened():
            entries = np.ravel(dataset[()]).tolist()
            return [each.decode() if isinstance(each, bytes) else str(each) for each in entries]

    def _member(self, name: str) -> Any:
        with self.file.opened():
            return member(self.group, name, self._place(name))

    def _place(self, name: str) -> str:
        return self._prefix + name
