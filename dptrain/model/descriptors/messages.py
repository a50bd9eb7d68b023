"""What attention and message passing share: merging updates, pairs of edges, and the smooth softmax."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from dptrain.model.layers import normal

# A smooth attention adds this to its logits before the switch fades them, so that a faded term is negligible.
ATTENTION_SHIFT = 20.0
# The logit of a dead slot.
_FAR_BELOW = -1e9


class MergeOptions(Protocol):
    """The keys of a section that say how its layers merge their updates."""

    @property
    def update_style(self) -> str: ...
    @property
    def update_residual(self) -> float: ...
    @property
    def update_residual_init(self) -> str: ...


class Merge(nn.Module):
    """Combines a feature with `n_updates` updates to it, in one of the ways that `update_style` names.

    Attributes:
        gains: One learned vector per update with `res_residual`, and else none.
    """

    def __init__(self, channels: int, n_updates: int, options: MergeOptions) -> None:
        super().__init__()
        self.style = options.update_style
        if options.update_residual_init == "const":
            mean = options.update_residual
            std = 0.0
        else:
            mean = 0.0
            std = options.update_residual
        n_gains = n_updates if self.style == "res_residual" else 0
        self.gains = nn.ParameterList(normal(channels, mean=mean, std=std) for _ in range(n_gains))

    def forward(self, x: Tensor, updates: Sequence[Tensor]) -> Tensor:
        if self.style == "res_residual":
            return sum((gain * update for gain, update in zip(self.gains, updates, strict=True)), x)
        if not updates:
            return x
        total = sum(updates[1:], updates[0])
        if self.style == "res_incr":
            return x + total / math.sqrt(len(updates))
        return (x + total) / math.sqrt(len(updates) + 1)


def symmetrize(feature: Tensor, directions: Tensor, axis_neuron: int) -> Tensor:
    """Make (atoms, axis_neuron · channels) invariants from (atoms, width, channels) edge features.

    `directions` is (atoms, 3, width): each edge's `h` times its weight, zero in dead slots.
    """
    moment = directions @ feature
    return (moment[..., :axis_neuron].mT @ moment).flatten(1) / 3


def outer(x: Tensor) -> Tensor:
    """Map (atoms, width) to the products over pairs of edges, (atoms, width, width)."""
    return x[:, :, None] * x[:, None]


def dots(x: Tensor) -> Tensor:
    """Map (atoms, 3, width) to the scalar products over pairs of edges, (atoms, width, width)."""
    return x.mT @ x


def attend(logits: Tensor, live: Tensor, switch: Tensor | None, capacity: int) -> Tensor:
    """Turn logits into weights over the last axis; dead slots get none.

    Args:
        live: Broadcasts against `logits`.
        switch: Fades each term in the smooth form, and is zero in dead slots; None for a plain softmax.
        capacity: In the smooth form, each slot up to this that no live edge uses adds 1 to the denominator,
            as a neighbour at the cutoff would.
    """
    n_live = live.sum(-1, keepdim=True).to(logits.dtype)
    if switch is None:
        logits = torch.where(live, logits, _FAR_BELOW)
        terms = torch.exp(logits - _largest(logits)) * live
        return terms / (terms.sum(-1, keepdim=True) + (n_live == 0))

    exponent = torch.where(live, (logits + ATTENTION_SHIFT) * switch, _FAR_BELOW)
    # An unused slot has the exponent 0. Without one, a shift by 0 could let every term underflow.
    top = _largest(exponent)
    top = torch.where(n_live == capacity, top, top.clamp(min=0))
    terms = torch.exp(exponent - top)
    total = terms.sum(-1, keepdim=True) + (capacity - n_live) * torch.exp(-top.clamp(min=0))
    # With more neighbours than `capacity` the sum can reach zero. NaN makes the callers stop.
    return switch * terms / (total * torch.where(total > 0, 1.0, torch.nan).to(total.dtype))


def _largest(x: Tensor) -> Tensor:
    """Return about the largest value, as a constant. Any shift leaves a softmax unchanged.

    The trip through integers stops the gradient. `detach` would not, since tracing removes it.
    """
    return x.amax(-1, keepdim=True).long().to(x.dtype)
