"""DPA2's two kinds of attention: between pairs of edges, and from an atom to its neighbours."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.model.descriptors.messages import dots, outer
from dptrain.model.layers import Linear
from dptrain.model.softmax import attend


class Neighborhood(NamedTuple):
    """What stays the same from layer to layer. Unless noted, each is (atoms, width).

    Attributes:
        switch: None if the model is not smooth.
        weight: The switch, or 1 if there is none; 0 in dead slots.
        average: (atoms, width) the weight, divided by the capacity or the neighbour count.
        symmetric: The weight of each edge in a symmetrisation.
    """

    neighbor: Tensor
    live: Tensor
    capacity: int
    switch: Tensor | None
    weight: Tensor
    average: Tensor
    symmetric: Tensor


class PairAttention(nn.Module):
    """Weights between the edges of one atom."""

    def __init__(self, channels: int, hidden: int, heads: int, *, gate: bool) -> None:
        super().__init__()
        self.hidden, self.heads, self.gate = hidden, heads, gate
        self.mapqk = Linear(channels, 2 * hidden * heads, bias=False)

    def forward(self, g2: Tensor, h: Tensor, near: Neighborhood) -> Tensor:
        """Return (atoms, heads, width, width)."""
        maps = self.mapqk.w.unflatten(1, (self.hidden, 2, self.heads))
        query, key = (per_head(g2, maps[:, :, which]) for which in (0, 1))
        cosine = dots(h)[:, None]
        logits = query @ key.mT / math.sqrt(self.hidden)
        switch = None if near.switch is None else outer(near.switch)[:, None]
        weights = attend(
            logits * cosine if self.gate else logits, near.live[:, None, None], switch, near.capacity
        )
        return weights * cosine / math.sqrt(3)


class PairValues(nn.Module):
    """Mixes the edges' features by the weights of `PairAttention`."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.mapv = Linear(channels, channels * heads, bias=False)
        self.head_map = Linear(channels * heads, channels)

    def forward(self, weights: Tensor, g2: Tensor) -> Tensor:
        mixed = weights @ per_head(g2, self.mapv.w.unflatten(1, (-1, self.heads)))
        return self.head_map(mixed.permute(0, 2, 3, 1).flatten(2))


class LocalAttention(nn.Module):
    """An atom attends to the features of its neighbours."""

    def __init__(self, channels: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.hidden, self.heads = hidden, heads
        self.mapq = Linear(channels, hidden * heads, bias=False)
        self.mapkv = Linear(channels, (hidden + channels) * heads, bias=False)
        self.head_map = Linear(channels * heads, channels)

    def forward(self, g1: Tensor, neighbors: Tensor, near: Neighborhood) -> Tensor:
        # Keys and values are linear in the neighbours, so their maps are applied per atom, not per edge.
        maps = self.mapkv.w.unflatten(1, (-1, self.heads))
        query = self.mapq(g1).unflatten(1, (self.hidden, self.heads))
        probe = torch.einsum("akh,gkh->ahg", query, maps[:, : self.hidden]) / math.sqrt(self.hidden)
        switch = None if near.switch is None else near.switch[:, None]
        weights = attend(probe @ neighbors.mT, near.live[:, None], switch, near.capacity)
        return self.head_map(
            torch.einsum("ahg,gch->ahc", weights @ neighbors, maps[:, self.hidden :]).flatten(1)
        )


def per_head(edge: Tensor, maps: Tensor) -> Tensor:
    """Apply (in, out, heads) to (atoms, width, in), giving (atoms, heads, width, out)."""
    return (edge @ maps.mT.flatten(1)).unflatten(2, (maps.shape[2], -1)).transpose(1, 2).contiguous()
