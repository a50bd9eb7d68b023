"""Changes to the code that Inductor writes for a CPU, which keep more of the work within its fused loops."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.decomposition import select_decomp_table

aten = torch.ops.aten

# An axis of at most this length holds the components of a vector or of the environment matrix.
_THIN = 4
# A number of channels that is a multiple of this fills whole vectors.
_LANES = 16


def inline_sigmoid() -> AbstractContextManager[Any]:
    """Compute float32 sigmoids with torch's inline exponential, in place of a call to the library Sleef.

    Around each call, a loop has to move all its vectors out of the registers and back.
    """
    original = CppVecOverrides.sigmoid

    def sigmoid(x: Any) -> Any:
        if x.dtype != torch.float32:
            return original(x)
        zero, one = f"decltype({x})(0)", f"decltype({x})(1)"
        # That exponential turns NaN into a number, so the numerator has to pass it on.
        return f"({one} + {zero} * {x}) / ({one} + {x}.neg().exp_u20())"

    return mock.patch.object(CppVecOverrides, "sigmoid", staticmethod(sigmoid))


def fused_thin_products() -> AbstractContextManager[Any]:
    """Write stacks of products with a thin axis as elementwise operations and sums.

    BLAS needs their factors and results in memory, where a factor such as the features of each edge's
    neighbour is far larger than the table that it is gathered from.
    """
    return mock.patch.dict(select_decomp_table(), {aten.bmm.default: _thin_product})


def _thin_product(a: Tensor, b: Tensor) -> Any:
    _, rows, depth = a.shape
    columns = b.shape[2]
    if _is_thin(depth) and _fills_vectors(columns):
        terms = [a[:, :, k, None] * b[:, None, k] for k in range(depth)]
        return sum(terms[1:], terms[0])
    is_on_edges = not isinstance(depth * columns, int)
    if _is_thin(rows) and is_on_edges and _fills_vectors(depth) and _fills_vectors(columns):
        return torch.stack([(a[:, row, :, None] * b).sum(1) for row in range(rows)], 1)
    return NotImplemented


def _is_thin(size: Any) -> bool:
    return isinstance(size, int) and size <= _THIN


def _fills_vectors(size: Any) -> bool:
    """Tell whether a loop of this length vectorises well. One that varies is the width of a list."""
    return not isinstance(size, int) or size % _LANES == 0
