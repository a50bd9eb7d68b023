"""Declaring and building the kernels. They have no derivatives: they enter a graph that is complete."""

import re
from collections.abc import Callable
from ctypes import CDLL
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from dptrain.compile import internals
from dptrain.compile.cache import entry_path, load_entry, save_entry
from dptrain.compile.errors import require_compiler
from dptrain.compile.scratch import scratch_folder
from dptrain.graph.graph import BLOCK

_FILES = ("simd.h", "product.h", "threads.h", "series.h", "operators.cpp")
_FLAGS = ("-O2", "-g0", "-ffp-contract=fast")
_LIBRARY = "kernels.so"
# A string is matched too, so that a // within it is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)

Shape = TypeVar("Shape", bound=Callable[..., Tensor])


def _declared(shape: Shape) -> Shape:
    """Declare the operator that a function names; the function gives the shape of its result."""
    name = f"dptrain_native::{shape.__name__}"
    # The kernels take any strides, so Inductor need not copy their inputs.
    tags = (torch.Tag.flexible_layout,)
    torch.library.define(name, torch.library.infer_schema(shape, mutates_args=()), tags=tags)
    torch.library.register_fake(name, shape)
    return shape


@_declared
def matmul(a: Tensor, b: Tensor, c: Tensor | None, d: Tensor | None) -> Tensor:
    """a b, or a b + c d, for matrices or equal stacks of them."""
    return a.new_empty(*a.shape[:-1], b.shape[-1])


@_declared
def grouped_matmul(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    """As in `model/grouped.py`."""
    return x.new_empty(*x.shape[:-1], w.shape[1 if transposed else 2])


@_declared
def grouped_outer(
    x: Tensor, y: Tensor, sizes: Tensor, n_groups: int, z: Tensor | None, w: Tensor | None
) -> Tensor:
    """As in `model/grouped.py`, for `x` and `y`, plus the same for `z` and `w`."""
    return x.new_empty(n_groups, x.shape[-1], y.shape[-1])


@_declared
def index_add(base: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """torch's, along the first axis, in an order that does not depend on the threads."""
    return base.new_empty(base.shape)


@_declared
def project(edges: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """As in `model/table.py`."""
    return edges.new_empty(*edges.shape[:2], BLOCK * orders.shape[0])


@_declared
def evaluate(series: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """As in `model/table.py`."""
    return series.new_empty(*series.shape[:2], u.shape[1])


@cache
def start_building() -> Callable[[], bytes]:
    """Load the kernels from the cache, or start to build them in the background.

    The result waits until they are loaded, and returns their library.
    """
    code = source()
    path = entry_path([code, _FLAGS])
    if (stored := load_entry(path, lambda files: load_library(files[_LIBRARY]))) is not None:
        return lambda: stored
    require_compiler()
    wait = internals.build_library(code, _FLAGS)

    @cache
    def finish() -> bytes:
        library = wait()
        save_entry(path, {_LIBRARY: library})
        return library

    return finish


@cache
def load_library(library: bytes) -> bytes:
    """Load a library that `start_building` gave, with no compiler, and return it."""
    with scratch_folder() as folder:
        path = Path(folder, _LIBRARY)
        path.write_bytes(library)
        CDLL(str(path))
    return library


def source(folder: Path = Path(__file__).parent) -> str:
    """Return all the files as one text. The cache knows the library by it, so it has no comments."""
    text = "".join((folder / name).read_text(encoding="utf-8") for name in _FILES)
    text = re.sub(r'^#(include ".*"|pragma once)$', "", text, flags=re.MULTILINE)
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text)
    return "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())
