"""Activation functions.

They are written from elementary operations, for two reasons. The fused `silu_backward` has no derivative,
which a force loss needs. And on a CPU `torch.tanh` costs about three times `torch.sigmoid`.

SiLUT, which is SiLU continued by a tanh above a threshold, is an operator whose two derivatives are written
out. Autograd's, which go through both branches twice, take several times the operations.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dptrain.model.operators import declare_operator

Activation = Callable[[Tensor], Tensor]

_DEFAULT_SILUT_THRESHOLD = 3.0


def _silut(x: Tensor, threshold: float, order: int) -> Tensor:
    """Return SiLUT of `x`, or its derivative of `order` 1 or 2."""
    # The tanh is written as a sigmoid, and meets SiLU at the threshold with the same value and slope.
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


def _save(ctx: Any, inputs: tuple[Tensor, float, int], output: Tensor) -> None:
    x, ctx.threshold, ctx.order = inputs
    ctx.save_for_backward(x)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad * silut(*ctx.saved_tensors, ctx.threshold, ctx.order + 1), None, None


silut = declare_operator(
    "silut", _silut, fake=lambda x, *_: torch.empty_like(x), save=_save, backward=_backward
)

# What a compiler puts in the place of the operator.
DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {silut: _silut}


def _tanh(x: Tensor) -> Tensor:
    return 2 * torch.sigmoid(2 * x) - 1


def _gelu(x: Tensor) -> Tensor:
    """Return the tanh approximation of GELU."""
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x > 20, x, torch.log1p(torch.exp(x.clamp(max=20))))


def silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def swiglu(x: Tensor) -> Tensor:
    """Return SiLU of the first half of the last axis, times its second half."""
    gate, value = x.chunk(2, -1)
    return silu(gate) * value


def _identity(x: Tensor) -> Tensor:
    return x


_PLAIN: dict[str, Activation] = {
    "tanh": _tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "relu6": torch.nn.functional.relu6,
    "silu": silu,
    "gelu": _gelu,
    "gelu_tf": _gelu,
    "softplus": _softplus,
    "linear": _identity,
    "none": _identity,
}


def activation(name: str) -> Activation:
    """Return the function that a checked `activation_function` names."""
    kind, _, threshold = name.partition(":")
    if kind in ("silut", "custom_silu"):
        value = float(threshold or _DEFAULT_SILUT_THRESHOLD)
        return lambda x: silut(x, value, 0)  # a model with a `partial` of an operator could not be copied
    return _PLAIN[kind]
