"""Declaring, building and loading the native operators, which a graph compiled for a CPU calls.

The operators have no derivatives: they enter a graph that is complete. Their matrix products are OpenBLAS's,
because torch's own BLAS, MKL, holds itself back on AMD's CPUs.
"""

import importlib.metadata
import re
from collections.abc import Callable
from ctypes import CDLL
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from dptrain.compile.cache import entry_path, load_entry, save_entry
from dptrain.compile.errors import require_compiler
from dptrain.compile.internals import building
from dptrain.compile.scratch import environment_variable, scratch_folder
from dptrain.graph.graph import BLOCK

_HEADERS = ("openblas.h", "simd.h", "series.h", "tiny.h", "tensors.h", "operators.h")
# Inductor's own flags turn off the vectorising of loops, even under `omp simd`.
FLAGS = ("-O2", "-g0", "-ffp-contract=fast", "-ftree-loop-vectorize")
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
    """Return a b, or a b + c d, for matrices or equal stacks of them."""
    return a.new_empty(*a.shape[:-1], b.shape[-1])


@_declared
def grouped_matmul(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    """Multiply each run of rows by its own matrix, as in `model/grouped.py`."""
    return x.new_empty(*x.shape[:-1], w.shape[1 if transposed else 2])


@_declared
def grouped_outer(
    x: Tensor, y: Tensor, sizes: Tensor, n_groups: int, z: Tensor | None, w: Tensor | None
) -> Tensor:
    """Sum outer products over each run, as in `model/grouped.py`: those of `x` and `y`, plus `z` and `w`."""
    return x.new_empty(n_groups, x.shape[-1], y.shape[-1])


@_declared
def index_add(base: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """Do as torch's `index_add` on the first axis. It adds in the order of `index`, whatever the threads."""
    return base.new_empty(base.shape)


@_declared
def project(edges: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """Sum values on edges to a series, as in `model/table.py`."""
    return edges.new_empty(*edges.shape[:2], BLOCK * orders.shape[0])


@_declared
def evaluate(series: Tensor, u: Tensor, orders: Tensor) -> Tensor:
    """Evaluate a series on edges, as in `model/table.py`."""
    return series.new_empty(*series.shape[:2], u.shape[1])


@cache
def start_building() -> Callable[[], bytes]:
    """Load the operators from the cache, or start to build them in the background.

    The function that is returned waits until they are loaded, and returns the content of their library.
    """
    code = source()
    path = entry_path([code, FLAGS])
    if (stored := load_entry(path, lambda files: load_library(files[_LIBRARY]))) is not None:
        return lambda: stored
    require_compiler()
    _load_openblas()
    wait = building.build_library(code, FLAGS)

    @cache
    def finish() -> bytes:
        library = wait()
        save_entry(path, {_LIBRARY: library})
        return library

    return finish


@cache
def load_library(library: bytes) -> bytes:
    """Load a library that `start_building` gave, with no compiler, and return it."""
    _load_openblas()
    with scratch_folder() as folder:
        path = Path(folder, _LIBRARY)
        path.write_bytes(library)
        CDLL(str(path))
    return library


def openblas_wheel() -> importlib.metadata.Distribution:
    return importlib.metadata.distribution("scipy-openblas32")


def openblas_path() -> Path:
    return Path(str(openblas_wheel().locate_file("scipy_openblas32/lib/libscipy_openblas.so")))


@cache
def _load_openblas() -> None:
    """Load OpenBLAS with one thread. Our library then finds it by its name alone.

    Importing its package would make its symbols global. SciPy's own copy has the same symbols, so a later
    import of SciPy would take ours, and lose its threads.
    """
    with environment_variable("OPENBLAS_NUM_THREADS", "1"):  # or it starts a thread for each core
        CDLL(str(openblas_path()))


def source(main_file: str = "registered.cpp", folder: Path = Path(__file__).parent) -> str:
    """Return a C++ file with our headers as one text. The cache knows code by it, so it has no comments."""
    text = "".join((folder / name).read_text(encoding="utf-8") for name in (*_HEADERS, main_file))
    text = re.sub(r'^#(include ".*"|pragma once)$', "", text, flags=re.MULTILINE)
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text)
    return "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())
