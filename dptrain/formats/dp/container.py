"""The HDF5 container of a `.dp` file, and the tree of JSON and arrays that it holds."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.config.findings import shown
from dptrain.data.faults import listed
from dptrain.data.readers.hdf5 import CHECKED_LAYOUT, fixed_text, member
from dptrain.data.source import as_floats

Tree = dict[str, Any]

# Options that the file repeats in nested objects, and that change results. We read the outermost copy
# and DeePMD-kit runs the innermost, so they have to agree.
_REPEATED = {
    *("activation_function", "resnet", "eps", "ln_eps", "smooth", "dotr", "do_mask", "normalize"),
    *("temperature", "scaling_factor", "num_heads", "head_num", "has_gate", "attnw_shift", "ndim"),
    *("mixed_types", "dim_out", "tot_ener_zero", "axis_neuron", "update_style", "use_sqrt_nnei"),
    *("smooth_edge_update", "use_dynamic_sel", "sel_reduce_factor", "sequential_update", "a_sel", "e_sel"),
    *("output_scale", "apply_envelope", "basis_type", "bias_out", "case_film_embd"),
    *("inner_clamp_r_inner", "inner_clamp_r_outer"),
}
# Older files lack some options, which then take their defaults. No file lacks these, and no array shows them.
_ALWAYS_GIVEN = re.compile(r"([ae]_)?rcut(_smth)?")

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHUNK_BYTES = 2**28


class FormatError(Exception):
    """The file holds something that we cannot reproduce. The text completes "FILE: ..."."""


@dataclass
class Variable:
    """An array of the file, held by a tensor of the model or a view of one."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def get(self) -> NDArray[Any]:
        """Return the array as the file holds it."""
        return self.tensor.detach().cpu().numpy()

    def set(self, array: NDArray[Any], place: str) -> None:
        """Copy the file's array into the tensor. `place` is its path in the tree, for messages."""
        self.tensor.detach().copy_(torch.from_numpy(array))
        if not self.tensor.isfinite().all():
            raise FormatError(f"{place} holds values that are too large for its precision")


class Divisor(Variable):
    """An array by which the model divides."""

    def set(self, array: NDArray[Any], place: str) -> None:
        super().set(array, place)
        if not self.tensor.all():
            raise FormatError(f"{place} holds a zero, by which the model would divide")


class Constant(Variable):
    """An array that DeePMD-kit expects in a file, and that none of our results depends on. It is not read."""


def variables(**tensors: Tensor | Variable | list[Tensor] | None) -> Tree:
    """Return the key under which an object holds its arrays, with these tensors as its variables."""

    def leaf(value: Any) -> Any:
        if isinstance(value, list):
            return [leaf(item) for item in value]
        return Variable(value) if isinstance(value, Tensor) else value

    return {"@variables": {name: leaf(value) for name, value in tensors.items()}}


def tagged(name: str, version: float, **keys: Any) -> Tree:
    """Return an object of the file that names its class in DeePMD-kit and the version of its layout."""
    return {"@class": name, "@version": version, **keys}


def fill(ours: Any, theirs: Any, place: str) -> None:
    """Copy the arrays of a file's tree into the variables of a model's, checking that they match."""
    if isinstance(ours, Constant):
        return
    if isinstance(ours, Variable):
        _fill_variable(ours, theirs, place)
    elif isinstance(ours, list) and any(isinstance(item, dict | Variable) for item in ours):
        if not isinstance(theirs, list) or len(theirs) != len(ours):
            raise FormatError(f"{place} should be a list of {len(ours)} items")
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            fill(*pair, f"{place}[{index}]")
    elif isinstance(ours, dict) and not place.endswith(".env_mat"):  # that one only repeats options
        if not isinstance(theirs, dict):
            raise FormatError(f"{place} is missing")
        _fill_object(ours, theirs, place)
    elif ours is None and hasattr(theirs, "shape"):
        raise FormatError(f"{place} is present, but the model's options have no use for it")


def _fill_variable(ours: Variable, theirs: Any, place: str) -> None:
    if getattr(theirs, "shape", None) != ours.shape:
        found = f"has shape {theirs.shape}" if hasattr(theirs, "shape") else "is missing"
        raise FormatError(f"{place} {found}, but the model's options call for shape {ours.shape}")
    if theirs.dtype.kind not in "fiu":
        raise FormatError(f"{place} does not hold real numbers")
    array = as_floats(theirs[()])
    if not np.isfinite(array).all():
        raise FormatError(f"{place} holds NaN or infinite values")
    ours.set(array, place)


def _fill_object(ours: Tree, theirs: Tree, place: str) -> None:
    # Descriptors have versions that we read but never write; their readers check those.
    if ours.get("@class") not in (None, "Descriptor") and theirs.get("@version", 1) > ours["@version"]:
        raise FormatError(
            f"{place} has version {theirs['@version']}; the newest we read is {ours['@version']}"
        )
    for key, value in ours.items():
        if key not in theirs and _ALWAYS_GIVEN.fullmatch(key):
            raise FormatError(f"{place}.{key} is missing")
        if key in _REPEATED and key in theirs and _canonical(theirs[key]) != _canonical(value):
            raise FormatError(
                f"{place}.{key} is {shown(theirs[key])}, but the model's options call for {shown(value)}"
            )
        if key == "@variables":  # older files keep some arrays beside the other keys
            fill(value, theirs | (theirs.get(key) or {}), place)
        else:
            fill(value, theirs.get(key), f"{place}.{key}")


def _canonical(value: Any) -> Any:
    """Give an option one spelling. Case does not matter, and no activation has three names."""
    value = value.lower() if isinstance(value, str) else value
    return None if value in ("none", "linear") else value


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def write_tree(path: Path, tree: Tree) -> None:
    """Write a tree as JSON, in which each variable is the name of a dataset that holds its array."""
    # In memory first: on a full disk, h5py raises from its destructors and then crashes the interpreter.
    content = io.BytesIO()
    with h5py.File(content, "w", libver=CHECKED_LAYOUT) as file:
        numbers = count()

        def store(variable: Variable) -> str:
            array = variable.get()
            name = f"/variable_{next(numbers):04d}"
            if array.ndim and array.size:  # only chunks can have a checksum
                rows = max(1, min(len(array), _CHUNK_BYTES // array[0].nbytes))
                file.create_dataset(name, data=array, chunks=(rows, *array.shape[1:]), fletcher32=True)
            else:
                file[name] = array
            return name

        file.attrs["json"] = fixed_text(json.dumps(tree, default=store, separators=(",", ":")))
    path.write_bytes(content.getbuffer())


@contextmanager
def read_tree(path: Path, shown_path: Path) -> Iterator[Tree]:
    """Open a file and yield its tree.

    Its arrays are open datasets, so their shapes can be checked before they are read.
    Errors speak of `shown_path`.
    """
    # Many cluster file systems have no locks, and a model file is replaced whole.
    with h5py.File(path, "r", locking=False, rdcc_nbytes=0) as file:
        length = path.stat().st_size
        if "json" not in file.attrs:
            raise FormatError("it is an HDF5 file, but not a model")

        def dataset(name: Any) -> Any:
            if isinstance(name, list):
                return [dataset(item) for item in name]
            if isinstance(name, dict):
                return {key: dataset(item) for key, item in name.items()}
            if name is None:
                return None
            key = name.removeprefix("/")
            if "/" in key or not file.id.links.exists(key.encode()):
                raise FormatError(f"the array {listed([name])} is not stored in the file")
            return h5py.Dataset(member(file.id, key, f"{shown_path}#/{key}", length), readonly=True)

        def resolve(node: Tree) -> Tree:
            return node | {"@variables": dataset(node["@variables"])} if "@variables" in node else node

        yield json.loads(file.attrs["json"], object_hook=resolve)
