"""Activation functions.

They are written from elementary operations, for two reasons. The fused `silu_backward` has no derivative,
which a force loss needs. And on a CPU `torch.tanh` costs about three times `torch.sigmoid`.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dptrain.model.silut import silut

Activation = Callable[[Tensor], Tensor]


def _tanh(x: Tensor) -> Tensor:
    return 2 * torch.sigmoid(2 * x) - 1


def _gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x > 20, x, torch.log1p(torch.exp(x.clamp(max=20))))


def _silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def _identity(x: Tensor) -> Tensor:
    return x


_PLAIN: dict[str, Activation] = {
    "tanh": _tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "relu6": torch.nn.functional.relu6,
    "silu": _silu,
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
        return partial(silut, threshold=float(threshold or 3.0), order=0)
    return _PLAIN[kind]
