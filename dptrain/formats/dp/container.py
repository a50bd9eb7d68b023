"""The HDF5 container: one JSON object, whose arrays are datasets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from dptrain.formats.dp.tree import FormatError, Tree, Variable


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) == b"\x89HDF\r\n\x1a\n"


def write_tree(path: Path, tree: Tree) -> None:
    with h5py.File(path, "w") as file:

        def store(variable: Variable) -> str:
            return str(file.create_dataset(f"variable_{len(file):04d}", data=variable.get()).name)

        file.attrs["json"] = json.dumps(tree, default=store, separators=(",", ":"))


@contextmanager
def read_tree(path: Path) -> Iterator[Tree]:
    """Yield the tree. Its arrays are open datasets, so their shapes can be checked before they are read."""
    with h5py.File(path, "r") as file:
        if "json" not in file.attrs:
            raise FormatError("it is an HDF5 file, but not a model")

        def dataset(name: Any) -> Any:
            if isinstance(name, list):
                return [dataset(each) for each in name]
            if isinstance(name, dict):
                return {key: dataset(each) for key, each in name.items()}
            if name is None:
                return None
            # Links, and the other two kinds of dataset, would read from other files.
            plain = "/" not in name.lstrip("/") and isinstance(file.get(name, getlink=True), h5py.HardLink)
            if not plain or file[name].external or file[name].is_virtual:
                raise FormatError(f"the array {name} is not stored in the file")
            return file[name]

        def resolve(node: Tree) -> Tree:
            return node | {"@variables": dataset(node["@variables"])} if "@variables" in node else node

        yield json.loads(file.attrs["json"], object_hook=resolve)
