"""What the message-passing descriptors share: merging updates, and symmetrising edge features."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from dptrain.model.layers import normal


class Merge(nn.Module):
    """Combines a feature with `n_updates` updates to it, in one of the ways that `update_style` names.

    Attributes:
        gains: One learned vector per update with `res_residual`, and else none.
    """

    def __init__(self, channels: int, n_updates: int, style: str, gain: float, init: str) -> None:
        super().__init__()
        self.style = style
        spread = {"mean": gain, "std": 0.0} if init == "const" else {"std": gain}
        n_gains = n_updates if style == "res_residual" else 0
        self.gains = nn.ParameterList(normal(channels, **spread) for _ in range(n_gains))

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
    """(atoms, width) to the products over pairs of edges, (atoms, width, width)."""
    return x[:, :, None] * x[:, None]


def dots(x: Tensor) -> Tensor:
    """(atoms, 3, width) to the scalar products over pairs of edges, (atoms, width, width)."""
    return x.mT @ x
