"""SiLUT: SiLU below a threshold, and from there a tanh that takes over its value and slope.

Its two derivatives are written out. Autograd's, which go through both branches twice, take several times
the operations.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _silut(x: Tensor, threshold: float, order: int) -> Tensor:
    """The function, or its derivative of `order` 1 or 2."""
    gate = (1 + math.tanh(threshold / 2)) / 2
    rate = 2 * gate * (1 + threshold * (1 - gate))
    above = x >= threshold
    s = torch.sigmoid(torch.where(above, rate * (x - threshold), x))
    if order == 0:
        return torch.where(above, 2 * s + (threshold * gate - 1), x * s)
    slope = s * (1 - s)
    if order == 1:
        return torch.where(above, 2 * rate * slope, s + x * slope)
    assert order == 2, "SiLUT can be differentiated twice"
    bend = 1 - 2 * s
    return slope * torch.where(above, 2 * rate**2 * bend, 2 + x * bend)


silut = torch.library.custom_op("dptrain::silut", _silut, mutates_args=())

DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {torch.ops.dptrain.silut.default: _silut}


@silut.register_fake
def _(x: Tensor, threshold: float, order: int) -> Tensor:
    return torch.empty_like(x)


def _save(ctx: Any, inputs: tuple[Tensor, float, int], output: Tensor) -> None:
    x, ctx.threshold, ctx.order = inputs
    ctx.save_for_backward(x)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad * silut(*ctx.saved_tensors, ctx.threshold, ctx.order + 1), None, None


silut.register_autograd(_backward, setup_context=_save)
