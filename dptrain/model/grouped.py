"""Matrix products in which each run of rows has weights of its own.

se_e2_a has a net for each type or pair of types. As one operation, they leave a graph whose size does not
depend on the number of types, and cost nothing for types that a batch lacks. The two operations here are
each other's derivatives, so they can be differentiated any number of times.

On a CPU, a loop takes the runs one by one. A GPU would stall while the host read their lengths, so there the
rows are cut into a fixed number of `_Blocks`, and one batched product takes them all.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dptrain.model.operators import declare_operator

# The least number of pieces into which a GPU cuts the rows. Each piece gets a copy of its matrix. Edges are
# many and their matrices small, so they can fill the device; atoms are few and their matrices large.
_PIECES_OF_EDGES = 64
_PIECES_OF_ATOMS = 8


def _runs(sizes: Tensor, n_groups: int) -> Iterator[tuple[int, slice]]:
    """Yield each group that has rows, with the slice of its rows."""
    start = 0
    for group, size in enumerate(sizes.view(n_groups, -1).sum(1).tolist()):
        if size:
            yield group, slice(start, start + size)
            start += size


def _matmul_in_runs(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    """Multiply each run of `x` (rows, ..., in) by its own matrix of `w` (groups, in, out).

    `sizes` gives the lengths of the runs, which add up to the rows. If it has k entries for each group, k
    consecutive runs share a matrix. With `transposed`, `w` is (groups, out, in).
    """
    w = w.mT if transposed else w
    out = x.new_empty(*x.shape[:-1], w.shape[2])
    for group, run in _runs(sizes, len(w)):
        torch.mm(x[run].flatten(0, -2), w[group], out=out[run].flatten(0, -2))
    return out


def _outer_in_runs(x: Tensor, y: Tensor, sizes: Tensor, n_groups: int) -> Tensor:
    """Sum the outer products of the rows of `x` and `y` over each run, to (groups, in, out)."""
    runs = dict(_runs(sizes, n_groups))
    shape = (n_groups, x.shape[-1], y.shape[-1])
    every_group_has_rows = len(runs) == n_groups
    out = x.new_empty(shape) if every_group_has_rows else x.new_zeros(shape)
    for group, run in runs.items():
        torch.mm(x[run].flatten(0, -2).T, y[run].flatten(0, -2), out=out[group])
    return out


class _Blocks:
    """The vectors of `x` (rows, ..., channels), as blocks of equal length that each serve one group.

    The vectors are cut into pieces of that length. A piece in which several groups meet is repeated for each
    of them, so vector i of group g lies in block i // length + g. There are at least two pieces for each
    group, so the repeats add at most a half to the work. No shape depends on the values of `sizes`.

    Attributes:
        group: (blocks,) the group that each block serves.
    """

    def __init__(self, x: Tensor, sizes: Tensor, n_groups: int) -> None:
        n_pieces = max(2 * n_groups, _PIECES_OF_ATOMS if x.dim() == 2 else _PIECES_OF_EDGES)
        self._n_vectors = math.prod(x.shape[:-1])
        self._length = self._n_vectors // n_pieces + 2  # tracing would take a length of 1 for a constant
        counts = sizes.view(n_groups, -1).sum(1) * math.prod(x.shape[1:-1])
        self._ends = counts.cumsum(0)
        self._starts = self._ends - counts

        blocks = torch.arange(n_pieces + n_groups, device=x.device)
        first_blocks = self._starts // self._length + blocks[:n_groups]
        self.group = torch.searchsorted(first_blocks, blocks, right=True) - 1
        slots = torch.arange(self._length, device=x.device)
        self._vector = (blocks - self.group)[:, None] * self._length + slots

    def cut(self, x: Tensor) -> Tensor:
        """Return (blocks, length, channels). Slots beyond the last vector repeat it."""
        return x.flatten(0, -2)[self._vector.clamp(0, self._n_vectors - 1)]

    def is_own(self) -> Tensor:
        """Return (blocks, length): whether a slot holds a vector of its block's group."""
        return (self._vector >= self._starts[self.group, None]) & (
            self._vector < self._ends[self.group, None]
        )

    def join(self, blocks: Tensor) -> Tensor:
        """Return (vectors, channels), each vector from the block of its own group."""
        vectors = torch.arange(self._n_vectors, device=blocks.device)
        group = torch.searchsorted(self._starts, vectors, right=True) - 1
        return blocks.flatten(0, 1)[vectors + group * self._length]


def _matmul_in_blocks(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    if len(w) == 1:
        return x @ (w[0].T if transposed else w[0])
    blocks = _Blocks(x, sizes, len(w))
    matrices = w[blocks.group]
    products = torch.bmm(blocks.cut(x), matrices.mT if transposed else matrices)
    return blocks.join(products).unflatten(0, x.shape[:-1])


def _outer_in_blocks(x: Tensor, y: Tensor, sizes: Tensor, n_groups: int) -> Tensor:
    if n_groups == 1:
        return (x.flatten(0, -2).T @ y.flatten(0, -2))[None]
    blocks = _Blocks(x, sizes, n_groups)
    own_y = torch.where(blocks.is_own()[..., None], blocks.cut(y), 0)
    products = torch.bmm(blocks.cut(x).mT, own_y)
    return x.new_zeros(n_groups, x.shape[-1], y.shape[-1]).index_add(0, blocks.group, products)


def _empty_matmul(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], w.shape[1 if transposed else 2])


def _empty_outer(x: Tensor, y: Tensor, sizes: Tensor, n_groups: int) -> Tensor:
    return x.new_empty(n_groups, x.shape[-1], y.shape[-1])


def _save_for_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, sizes, transposed = inputs
    ctx.save_for_backward(x, w, sizes)
    ctx.transposed = transposed


def _save_for_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, sizes, _ = inputs
    ctx.save_for_backward(x, y, sizes)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, sizes = ctx.saved_tensors
    left, right = (grad, x) if ctx.transposed else (x, grad)
    grad_x = grouped_matmul(grad, w, sizes, not ctx.transposed) if ctx.needs_input_grad[0] else None
    grad_w = _grouped_outer(left, right, sizes, w.shape[0]) if ctx.needs_input_grad[1] else None
    return grad_x, grad_w, None, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, y, sizes = ctx.saved_tensors
    grad_x = grouped_matmul(y, grad, sizes, transposed=True)
    grad_y = grouped_matmul(x, grad, sizes, transposed=False)
    return grad_x, grad_y, None, None


grouped_matmul = declare_operator(
    "grouped_matmul",
    _matmul_in_runs,
    on_gpu=_matmul_in_blocks,
    fake=_empty_matmul,
    save=_save_for_matmul,
    backward=_matmul_backward,
)
_grouped_outer = declare_operator(
    "grouped_outer",
    _outer_in_runs,
    on_gpu=_outer_in_blocks,
    fake=_empty_outer,
    save=_save_for_outer,
    backward=_outer_backward,
)

# What the compiler puts in place of the operators on a GPU, once it has taken their derivatives.
DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    grouped_matmul: _matmul_in_blocks,
    _grouped_outer: _outer_in_blocks,
}
