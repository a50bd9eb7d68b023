"""Matrix products in which each run of rows has weights of its own.

se_e2_a has a net for each type or pair of types. As one operation, they leave a graph whose size does not
depend on the number of types, and cost nothing for types that a batch lacks. The two operations here are
each other's derivatives, so they can be differentiated any number of times.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _runs(sizes: Tensor, n_groups: int) -> Iterator[tuple[int, slice]]:
    """Yield each group that has rows, with the slice of its rows."""
    start = 0
    for group, size in enumerate(sizes.view(n_groups, -1).sum(1).tolist()):
        if size:
            yield group, slice(start, start + size)
            start += size


@torch.library.custom_op("dptrain::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    """Multiply each run of `x` (rows, ..., in) by its own matrix of `w` (groups, in, out).

    `sizes`, on the host, gives the lengths of the runs. If it has k entries for each group, k consecutive
    runs share a matrix. With `transposed`, `w` is (groups, out, in).
    """
    w = w.mT if transposed else w
    out = x.new_empty(*x.shape[:-1], w.shape[2])
    for group, run in _runs(sizes, len(w)):
        torch.mm(x[run].flatten(0, -2), w[group], out=out[run].flatten(0, -2))
    return out


@torch.library.custom_op("dptrain::grouped_outer", mutates_args=())
def _grouped_outer(x: Tensor, y: Tensor, sizes: Tensor, n_groups: int) -> Tensor:
    """Sum the outer products of the rows of `x` and `y` over each run, to (groups, in, out)."""
    runs = dict(_runs(sizes, n_groups))
    shape = (n_groups, x.shape[-1], y.shape[-1])
    every_group_has_rows = len(runs) == n_groups
    out = x.new_empty(shape) if every_group_has_rows else x.new_zeros(shape)
    for group, run in runs.items():
        torch.mm(x[run].flatten(0, -2).T, y[run].flatten(0, -2), out=out[group])
    return out


@grouped_matmul.register_fake
def _(x: Tensor, w: Tensor, sizes: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], w.shape[1 if transposed else 2])


@_grouped_outer.register_fake
def _(x: Tensor, y: Tensor, sizes: Tensor, n_groups: int) -> Tensor:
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


grouped_matmul.register_autograd(_matmul_backward, setup_context=_save_for_matmul)
_grouped_outer.register_autograd(_outer_backward, setup_context=_save_for_outer)
