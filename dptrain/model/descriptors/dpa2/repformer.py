"""One repformer layer: it updates each atom's g1, and each edge's g2 and h."""

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa2 import RepformerConfig
from dptrain.model.activations import activation
from dptrain.model.descriptors.dpa2.attention import LocalAttention, Neighborhood, PairAttention, PairValues
from dptrain.model.descriptors.messages import Merge, symmetrize
from dptrain.model.layers import LayerNorm, Linear, take


class RepformerLayer(nn.Module):
    """The last layer updates g1 only, since nothing would read the rest."""

    def __init__(self, config: RepformerConfig, *, last: bool) -> None:
        super().__init__()
        self.config, self.act = config, activation(config.activation_function)
        c, g1, g2 = config, config.g1_dim, config.g2_dim
        conv_apart = c.update_g1_has_conv and c.g1_out_conv
        joined = (
            g1 * (not c.g1_out_mlp)
            + g2 * (c.update_g1_has_conv and not c.g1_out_conv)
            + c.axis_neuron * (g2 * c.update_g1_has_grrg + g1 * c.update_g1_has_drrd)
        )
        conv_widths = (g2, g1) if c.g1_out_conv else (g1, g2)
        self.linear1 = Linear(joined, g1)
        self.g1_self_mlp = Linear(g1, g1) if c.g1_out_mlp else None
        self.proj_g1g2 = Linear(*conv_widths, bias=False) if c.update_g1_has_conv else None
        self.loc_attn = LocalAttention(g1, c.attn1_hidden, c.attn1_nhead) if c.update_g1_has_attn else None

        g1g1, attn, h2 = (on and not last for on in (c.update_g2_has_g1g1, c.update_g2_has_attn, c.update_h2))
        heads = c.attn2_nhead
        self.linear2 = None if last else Linear(g2, g2)
        self.proj_g1g1g2 = Linear(g1, g2, bias=False) if g1g1 else None
        self.pair_weights = (
            PairAttention(g2, c.attn2_hidden, heads, gate=c.attn2_has_gate) if attn or h2 else None
        )
        self.pair_values = PairValues(g2, heads) if attn else None
        self.pair_norm = LayerNorm(g2, c.ln_eps, trainable=c.trainable_ln) if attn else None
        self.h_heads = Linear(heads, 1, bias=False) if h2 else None

        style = c.update_style, c.update_residual, c.update_residual_init
        self.g1_merge = Merge(g1, 1 + c.g1_out_mlp + conv_apart + c.update_g1_has_attn, *style)
        self.g2_merge = Merge(g2, (not last) + g1g1 + attn, *style)
        self.h_merge = Merge(1, int(h2), *style)

    def forward(self, g1: Tensor, g2: Tensor, h: Tensor, near: Neighborhood) -> tuple[Tensor, Tensor, Tensor]:
        """Update g1 (atoms, channels), g2 (atoms, width, channels) and h (atoms, 3, width)."""
        neighbors = take(g1, near.neighbor)
        g2_updates, h_updates = [], []
        if self.linear2 is not None:
            g2_updates.append(self.act(self.linear2(g2)))
        if self.proj_g1g1g2 is not None:
            g2_updates.append(self.proj_g1g1g2(g1[:, None] * neighbors) * near.weight[..., None])
        if self.pair_weights is not None:
            weights = self.pair_weights(g2, h, near)
            if self.pair_values is not None and self.pair_norm is not None:
                g2_updates.append(self.pair_norm(self.pair_values(weights, g2)))
            if self.h_heads is not None:
                h_updates.append(h @ (weights * self.h_heads.w[..., None]).sum(1).mT)
        g1 = self.g1_merge(g1, self._g1_updates(g1, neighbors, g2, h, near))
        return g1, self.g2_merge(g2, g2_updates), self.h_merge(h, h_updates)

    def _g1_updates(
        self, g1: Tensor, neighbors: Tensor, g2: Tensor, h: Tensor, near: Neighborhood
    ) -> list[Tensor]:
        config, updates, joined = self.config, [], []
        if self.g1_self_mlp is None:
            joined.append(g1)
        else:
            updates.append(self.act(self.g1_self_mlp(g1)))
        if self.proj_g1g2 is not None:
            averaged = g2 * near.average[..., None]
            if config.g1_out_conv:
                updates.append((self.proj_g1g2(averaged) * neighbors).sum(1))
            else:
                joined.append((averaged * take(self.proj_g1g2(g1), near.neighbor)).sum(1))
        directions = h * near.symmetric[:, None]
        if config.update_g1_has_grrg:
            joined.append(symmetrize(g2, directions, config.axis_neuron))
        if config.update_g1_has_drrd:
            joined.append(symmetrize(neighbors, directions, config.axis_neuron))
        updates.append(self.act(self.linear1(torch.cat(joined, -1))))
        if self.loc_attn is not None:
            updates.append(self.loc_attn(g1, neighbors, near))
        return updates
