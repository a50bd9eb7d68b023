"""DPA2: initial features as in DPA1, refined by repformer layers that pass messages between atoms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa2 import DPA2Config, RepformerConfig
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Grid, ListSpec, Rows
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import Descriptor, add_to_radial, invariants
from dptrain.model.descriptors.embedding import TypedEmbedding
from dptrain.model.descriptors.messages import Merge, dots, outer, symmetrize
from dptrain.model.environment import Environment, attend
from dptrain.model.layers import LayerNorm, Linear, TypeEmbedding, take
from dptrain.model.table import Table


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


REPINIT, REPFORMER, THREE_BODY = range(3)  # the order of the lists


class DPA2(Descriptor):
    passes_messages = True

    def __init__(self, config: DPA2Config, n_types: int) -> None:
        super().__init__()
        self.config = config
        init, former = config.repinit, config.repformer
        self.channels = former.g1_dim + config.concat_output_tebd * init.tebd_dim
        self.act = activation(former.activation_function)
        self.types = TypeEmbedding(n_types, init.tebd_dim, bias=config.use_tebd_bias)

        blocks = [
            (init.rcut, init.rcut_smth, init.nsel, init.set_davg_zero),
            (former.rcut, former.rcut_smth, former.nsel, former.set_davg_zero),
            (init.three_body_rcut, init.three_body_rcut_smth, init.three_body_sel, init.set_davg_zero),
        ][: 2 + init.use_three_body]
        self.lists = tuple(
            ListSpec(rcut, capacity(sel), by_type=index == REPINIT)
            for index, (rcut, _, sel, _) in enumerate(blocks)
        )
        self.environments = nn.ModuleList(
            Environment(n_types, rcut, rcut_smth, config.env_protection, zero_mean=zero, list_index=index)
            for index, (rcut, rcut_smth, _, zero) in enumerate(blocks)
        )

        def embedding(neuron: list[int], one_side: bool) -> TypedEmbedding:
            mode, act = init.tebd_input_mode, init.activation_function
            return TypedEmbedding(
                neuron,
                init.tebd_dim,
                mode,
                act,
                resnet_dt=init.resnet_dt,
                one_side=one_side,
                smooth=config.smooth,
            )

        self.two_body = embedding(init.neuron, init.type_one_side)
        self.tabulated_nets = self.two_body.n_functions(n_types)
        self.three_body = embedding(init.three_body_neuron, False) if init.use_three_body else None
        n_in = init.neuron[-1] * init.axis_neuron + init.use_three_body * init.three_body_neuron[-1]
        self.g1_embd = None if n_in == former.g1_dim else Linear(n_in, former.g1_dim, bias=False)
        if self.g1_embd is not None:
            nn.init.xavier_uniform_(self.g1_embd.w)
        add_types = config.add_tebd_to_repinit_out
        self.tebd_transform = Linear(init.tebd_dim, former.g1_dim, bias=False) if add_types else None
        self.g2_embd = Linear(1, former.g2_dim)
        self.layers = nn.ModuleList(
            RepformerLayer(former, last=index == former.nlayers - 1) for index in range(former.nlayers)
        )

    def forward(self, graph: Graph) -> Tensor:
        types = self.types()
        own_type = take(types, graph.atype)
        g1 = self._two_body(graph, types)
        if self.three_body is not None:
            g1 = torch.cat([g1, self._three_body(self.three_body, graph, types)], -1)
        if self.g1_embd is not None:
            g1 = self.g1_embd(g1)
        if self.tebd_transform is not None:
            g1 = g1 + self.tebd_transform(own_type)
        g1 = self.act(g1)

        rows = graph.lists[REPFORMER]
        r, w, s, h = self.environment(REPFORMER)(rows, graph.atype)
        if self.config.repformer.direct_dist:
            s, h = r / self.config.repformer.rcut, rows.vector / self.config.repformer.rcut
        g2 = self.act(self.g2_embd(s[..., None]))
        near = self._neighborhood(rows, w)
        for layer in self.layers:
            g1, g2, h = layer(g1, g2, h, near)
        return torch.cat([g1, own_type], -1) if self.config.concat_output_tebd else g1

    def series(self, grid: Grid) -> Tensor:
        return self.two_body.series(Table(self.environment(REPINIT), grid), self.types())

    def environment(self, index: int) -> Environment:
        module = self.environments[index]
        assert isinstance(module, Environment)
        return module

    def _two_body(self, graph: Graph, types: Tensor) -> Tensor:
        rows, environment = graph.lists[REPINIT], self.environment(REPINIT)
        geometry = environment(rows, graph.atype)
        moment = self.two_body.moment(geometry.matrix(), geometry, environment, types, graph)
        s = take(environment.empty_slot(), graph.atype)
        moment = add_to_radial(moment, rows.empty * s[:, None] * self.two_body.of_empty_slot(s, types, graph))
        return invariants(moment / self.lists[REPINIT].capacity, self.config.repinit.axis_neuron)

    def _three_body(self, embedding: TypedEmbedding, graph: Graph, types: Tensor) -> Tensor:
        rows = graph.lists[THREE_BODY]
        geometry = self.environment(THREE_BODY)(rows, graph.atype)
        total = embedding.sum_over_pairs(
            dots(geometry.h), geometry.w, types, take(graph.atype, rows.neighbor)
        )
        return total / self.lists[THREE_BODY].capacity ** 2

    def _neighborhood(self, rows: Rows, w: Tensor) -> Neighborhood:
        size, smooth = self.lists[REPFORMER].capacity, self.config.smooth
        if smooth:
            weight, average, by_root = w, w / size, w / math.sqrt(size)
        else:
            weight = rows.live.to(w.dtype)
            count = weight.sum(1, keepdim=True)
            average, by_root = weight / (count + 1e-4), weight / (count.sqrt() + 1e-4)
        symmetric = by_root if self.config.repformer.use_sqrt_nnei else average
        return Neighborhood(rows.neighbor, rows.live, size, w if smooth else None, weight, average, symmetric)
