"""Softmax over the neighbours of an atom."""

import torch
from torch import Tensor

SHIFT = 20.0
_FAR_BELOW = -1e9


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
        z = torch.exp(logits - _largest(logits)) * live
        return z / (z.sum(-1, keepdim=True) + (n_live == 0))

    exponent = torch.where(live, (logits + SHIFT) * switch, _FAR_BELOW)
    # An unused slot has the exponent 0. Without one, a shift by 0 could let every term underflow.
    top = _largest(exponent)
    top = torch.where(n_live == capacity, top, top.clamp(min=0))
    z = torch.exp(exponent - top)
    total = z.sum(-1, keepdim=True) + (capacity - n_live) * torch.exp(-top.clamp(min=0))
    # With more neighbours than `capacity` the sum can reach zero. NaN makes the callers stop.
    return switch * z / (total * torch.where(total > 0, 1.0, torch.nan).to(total.dtype))


def _largest(x: Tensor) -> Tensor:
    """About the largest value, as a constant: any shift leaves a softmax unchanged.

    The trip through integers stops the gradient. `detach` would not, since tracing removes it.
    """
    return x.amax(-1, keepdim=True).long().to(x.dtype)
