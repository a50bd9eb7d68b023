"""The HDF5 container: one JSON object, whose arrays are datasets."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import h5py

from dptrain.data.faults import listed
from dptrain.data.readers.hdf5 import CHECKED_LAYOUT, fixed_text, member
from dptrain.formats.dp.tree import FormatError, Tree, Variable

_CHUNK_BYTES = 2**28


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) == b"\x89HDF\r\n\x1a\n"


def write_tree(path: Path, tree: Tree) -> None:
    # In memory first: on a full disk, h5py raises from its destructors and then crashes the interpreter.
    content = io.BytesIO()
    with h5py.File(content, "w", libver=CHECKED_LAYOUT) as file:
        numbers = count()

        def store(variable: Variable) -> str:
            array, name = variable.get(), f"/variable_{next(numbers):04d}"
            if array.ndim and array.size:  # only chunks can have a checksum
                rows = max(1, min(len(array), _CHUNK_BYTES // array[0].nbytes))
                file.create_dataset(name, data=array, chunks=(rows, *array.shape[1:]), fletcher32=True)
            else:
                file[name] = array
            return name

        file.attrs["json"] = fixed_text(json.dumps(tree, default=store, separators=(",", ":")))
    path.write_bytes(content.getbuffer())


@contextmanager
def read_tree(path: Path, shown: Path) -> Iterator[Tree]:
    """Yield the tree. Its arrays are open datasets, so their shapes can be checked before they are read.

    Errors speak of `shown`.
    """
    # Many cluster file systems have no locks, and a model file is replaced whole.
    with h5py.File(path, "r", locking=False, rdcc_nbytes=0) as file:
        length = path.stat().st_size
        if "json" not in file.attrs:
            raise FormatError("it is an HDF5 file, but not a model")

        def dataset(name: Any) -> Any:
            if isinstance(name, list):
                return [dataset(each) for each in name]
            if isinstance(name, dict):
                return {key: dataset(each) for key, each in name.items()}
            if name is None:
                return None
            if "/" in (key := name.removeprefix("/")) or not file.id.links.exists(key.encode()):
                raise FormatError(f"the array {listed([name])} is not stored in the file")
            return h5py.Dataset(member(file.id, key, f"{shown}#/{key}", length), readonly=True)

        def resolve(node: Tree) -> Tree:
            return node | {"@variables": dataset(node["@variables"])} if "@variables" in node else node

        yield json.loads(file.attrs["json"], object_hook=resolve)
