"""DPA2: initial features as in DPA1, refined by repformer layers that pass messages between atoms.

The features have the names that the input's keys give them. `g1` is (atoms, channels) and belongs to the
atoms. `g2` is (atoms, width, channels) and `h` is (atoms, 3, width); they are the edges' invariant and
equivariant features. The submodules have DeePMD-kit's names, under which their weights are stored.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa2 import DPA2Config, RepformerConfig
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Grid, ListSpec, Rows
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import Descriptor, add_to_radial, invariants
from dptrain.model.descriptors.embedding import TypedEmbedding
from dptrain.model.descriptors.messages import Merge, attend, dots, outer, symmetrize
from dptrain.model.descriptors.widening import SMOOTH_ATTENTION, NotExactError, compensate_moment
from dptrain.model.environment import Environment, Ghosts, neighbor_types, with_ghosts
from dptrain.model.layers import LayerNorm, Linear, TypeEmbedding, take
from dptrain.model.table import Table

# The names of the neighbour lists.
REPINIT = "repinit.nsel"
REPFORMER = "repformer.nsel"
THREE_BODY = "repinit.three_body_sel"

# A model that is not smooth adds this to an atom's count of neighbours before it divides by it.
_COUNT_EPS = 1e-4


class RepformerNeighborhood(NamedTuple):
    """What stays the same from layer to layer. Each tensor is (atoms, width).

    Attributes:
        neighbor, live: Those of the list's `Rows`.
        switch: None if the model is not smooth.
        weight: The switch, or 1 if there is none; 0 in dead slots.
        average: The weight, divided by the capacity or the neighbour count.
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
    """Computes the attention weights between the edges of each atom."""

    def __init__(self, channels: int, hidden: int, heads: int, *, gate: bool) -> None:
        super().__init__()
        self.hidden = hidden
        self.heads = heads
        self.gate = gate
        self.mapqk = Linear(channels, 2 * hidden * heads, bias=False)

    def forward(self, g2: Tensor, h: Tensor, neighborhood: RepformerNeighborhood) -> Tensor:
        """Return the weights, (atoms, heads, width, width)."""
        maps = self.mapqk.w.unflatten(1, (self.hidden, 2, self.heads))
        query = _per_head(g2, maps[:, :, 0])
        key = _per_head(g2, maps[:, :, 1])
        cosine = dots(h)[:, None]
        logits = query @ key.mT / math.sqrt(self.hidden)
        switch = None if neighborhood.switch is None else outer(neighborhood.switch)[:, None]
        if self.gate:
            logits = logits * cosine
        weights = attend(logits, neighborhood.live[:, None, None], switch, neighborhood.capacity)
        return weights * cosine / math.sqrt(3)


class PairValues(nn.Module):
    """Mixes the edges' features by the weights of `PairAttention`."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.mapv = Linear(channels, channels * heads, bias=False)
        self.head_map = Linear(channels * heads, channels)

    def forward(self, weights: Tensor, g2: Tensor) -> Tensor:
        mixed = weights @ _per_head(g2, self.mapv.w.unflatten(1, (-1, self.heads)))
        return self.head_map(mixed.permute(0, 2, 3, 1).flatten(2))


class LocalAttention(nn.Module):
    """Lets each atom attend to the features of its neighbours."""

    def __init__(self, channels: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.heads = heads
        self.mapq = Linear(channels, hidden * heads, bias=False)
        self.mapkv = Linear(channels, (hidden + channels) * heads, bias=False)
        self.head_map = Linear(channels * heads, channels)

    def forward(self, g1: Tensor, neighbor_g1: Tensor, neighborhood: RepformerNeighborhood) -> Tensor:
        # Keys and values are linear in the neighbours, so their maps are applied per atom, not per edge.
        maps = self.mapkv.w.unflatten(1, (-1, self.heads))
        query = self.mapq(g1).unflatten(1, (self.hidden, self.heads))
        # The axes are atoms (a), hidden channels (k), heads (h), and the channels in (g) and out (c).
        probe = torch.einsum("akh,gkh->ahg", query, maps[:, : self.hidden]) / math.sqrt(self.hidden)
        switch = None if neighborhood.switch is None else neighborhood.switch[:, None]
        weights = attend(probe @ neighbor_g1.mT, neighborhood.live[:, None], switch, neighborhood.capacity)
        values = torch.einsum("ahg,gch->ahc", weights @ neighbor_g1, maps[:, self.hidden :])
        return self.head_map(values.flatten(1))


def _per_head(edge: Tensor, maps: Tensor) -> Tensor:
    """Apply (in, out, heads) to (atoms, width, in), giving (atoms, heads, width, out)."""
    return (edge @ maps.mT.flatten(1)).unflatten(2, (maps.shape[2], -1)).transpose(1, 2).contiguous()


def _symmetrized_channels(config: RepformerConfig) -> int:
    """Count the channels of the symmetrised terms, which come last in the input of `linear1`."""
    channels = 0
    if config.update_g1_has_grrg:
        channels += config.axis_neuron * config.g2_dim
    if config.update_g1_has_drrd:
        channels += config.axis_neuron * config.g1_dim
    return channels


class RepformerLayer(nn.Module):
    """Updates g1, g2 and h once. The `last` layer updates g1 only, since nothing would read the rest."""

    def __init__(self, config: RepformerConfig, *, last: bool) -> None:
        super().__init__()
        self.config = config
        self.act = activation(config.activation_function)
        g1_dim = config.g1_dim
        g2_dim = config.g2_dim

        # g1 itself and the convolution are each an update of their own, or else join the input of `linear1`.
        has_conv = config.update_g1_has_conv
        joined_channels = _symmetrized_channels(config)
        if not config.g1_out_mlp:
            joined_channels += g1_dim
        if has_conv and not config.g1_out_conv:
            joined_channels += g2_dim
        conv_widths = (g2_dim, g1_dim) if config.g1_out_conv else (g1_dim, g2_dim)
        self.linear1 = Linear(joined_channels, g1_dim)
        self.g1_self_mlp = Linear(g1_dim, g1_dim) if config.g1_out_mlp else None
        self.proj_g1g2 = Linear(*conv_widths, bias=False) if has_conv else None
        self.loc_attn = None
        if config.update_g1_has_attn:
            self.loc_attn = LocalAttention(g1_dim, config.attn1_hidden, config.attn1_nhead)

        has_g1g1 = config.update_g2_has_g1g1 and not last
        has_attention = config.update_g2_has_attn and not last
        updates_h = config.update_h2 and not last
        heads = config.attn2_nhead
        self.linear2 = None if last else Linear(g2_dim, g2_dim)
        self.proj_g1g1g2 = Linear(g1_dim, g2_dim, bias=False) if has_g1g1 else None
        self.pair_weights = None
        if has_attention or updates_h:
            self.pair_weights = PairAttention(g2_dim, config.attn2_hidden, heads, gate=config.attn2_has_gate)
        self.pair_values = PairValues(g2_dim, heads) if has_attention else None
        self.pair_norm = None
        if has_attention:
            self.pair_norm = LayerNorm(g2_dim, config.ln_eps, trainable=config.trainable_ln)
        self.h_heads = Linear(heads, 1, bias=False) if updates_h else None

        n_g1_updates = 1 + sum(
            [config.g1_out_mlp, has_conv and config.g1_out_conv, config.update_g1_has_attn]
        )
        n_g2_updates = sum([not last, has_g1g1, has_attention])
        self.g1_merge = Merge(g1_dim, n_g1_updates, config)
        self.g2_merge = Merge(g2_dim, n_g2_updates, config)
        self.h_merge = Merge(1, int(updates_h), config)

    def forward(
        self, g1: Tensor, all_g1: Tensor, g2: Tensor, h: Tensor, neighborhood: RepformerNeighborhood
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new g1, g2 and h. `all_g1` is g1 with the ghosts' rows, from `with_ghosts`."""
        neighbor_g1 = take(all_g1, neighborhood.neighbor)
        g2_updates = []
        h_updates = []
        if self.linear2 is not None:
            g2_updates.append(self.act(self.linear2(g2)))
        if self.proj_g1g1g2 is not None:
            g2_updates.append(self.proj_g1g1g2(g1[:, None] * neighbor_g1) * neighborhood.weight[..., None])
        if self.pair_weights is not None:
            weights = self.pair_weights(g2, h, neighborhood)
            if self.pair_values is not None and self.pair_norm is not None:
                g2_updates.append(self.pair_norm(self.pair_values(weights, g2)))
            if self.h_heads is not None:
                h_updates.append(h @ (weights * self.h_heads.w[..., None]).sum(1).mT)
        g1 = self.g1_merge(g1, self._g1_updates(g1, all_g1, neighbor_g1, g2, h, neighborhood))
        return g1, self.g2_merge(g2, g2_updates), self.h_merge(h, h_updates)

    def compensate_widening(self, ratio: float) -> None:
        """Make up for a capacity that has grown by `ratio`, in a smooth model."""
        if self.loc_attn is not None or self.pair_weights is not None:
            raise NotExactError(SMOOTH_ATTENTION)
        if self.proj_g1g2 is not None:
            self.proj_g1g2.w.mul_(ratio)
        # The symmetrised terms are squares of a sum.
        start = len(self.linear1.w) - _symmetrized_channels(self.config)
        self.linear1.w[start:].mul_(ratio if self.config.use_sqrt_nnei else ratio**2)

    def _g1_updates(
        self,
        g1: Tensor,
        all_g1: Tensor,
        neighbor_g1: Tensor,
        g2: Tensor,
        h: Tensor,
        neighborhood: RepformerNeighborhood,
    ) -> list[Tensor]:
        config = self.config
        updates = []
        joined = []  # the parts of the input of `linear1`
        if self.g1_self_mlp is None:
            joined.append(g1)
        else:
            updates.append(self.act(self.g1_self_mlp(g1)))
        if self.proj_g1g2 is not None:
            averaged = g2 * neighborhood.average[..., None]
            if config.g1_out_conv:
                updates.append((self.proj_g1g2(averaged) * neighbor_g1).sum(1))
            else:
                joined.append((averaged * take(self.proj_g1g2(all_g1), neighborhood.neighbor)).sum(1))
        directions = h * neighborhood.symmetric[:, None]
        if config.update_g1_has_grrg:
            joined.append(symmetrize(g2, directions, config.axis_neuron))
        if config.update_g1_has_drrd:
            joined.append(symmetrize(neighbor_g1, directions, config.axis_neuron))
        updates.append(self.act(self.linear1(torch.cat(joined, -1))))
        if self.loc_attn is not None:
            updates.append(self.loc_attn(g1, neighbor_g1, neighborhood))
        return updates


class DPA2(Descriptor):
    """The last g1, which starts from two-body and, if asked, three-body embeddings of longer lists.

    Attributes:
        two_body_channels: The width of the two-body part, which comes first in repinit's output.
        g1_embd: Maps repinit's output to g1, unless the two are equally wide.
    """

    def __init__(self, config: DPA2Config, n_types: int) -> None:
        super().__init__()
        self.config = config
        repinit = config.repinit
        repformer = config.repformer
        self.channels = repformer.g1_dim + (repinit.tebd_dim if config.concat_output_tebd else 0)
        self.vector_channels = repformer.g2_dim
        self.act = activation(repformer.activation_function)
        self.types = TypeEmbedding(n_types, repinit.tebd_dim, bias=config.use_tebd_bias)

        self.neighbor_lists = {}
        self.environments = nn.ModuleList()

        def add_list(name: str, rcut: float, rcut_smth: float, sel: int, zero_mean: bool) -> None:
            self.neighbor_lists[name] = ListSpec(rcut, sel, by_type=name == REPINIT)
            self.environments.append(
                Environment(name, n_types, rcut, rcut_smth, config.env_protection, zero_mean=zero_mean)
            )

        for name, block in ((REPINIT, repinit), (REPFORMER, repformer)):
            add_list(name, block.rcut, block.rcut_smth, capacity(block.nsel), block.set_davg_zero)
        if repinit.use_three_body:
            add_list(
                THREE_BODY,
                repinit.three_body_rcut,
                repinit.three_body_rcut_smth,
                capacity(repinit.three_body_sel),
                repinit.set_davg_zero,
            )

        def embedding(neuron: list[int], *, one_side: bool) -> TypedEmbedding:
            return TypedEmbedding(
                neuron,
                repinit.tebd_dim,
                repinit.tebd_input_mode,
                repinit.activation_function,
                resnet_dt=repinit.resnet_dt,
                one_side=one_side,
                smooth=config.smooth,
            )

        self.two_body = embedding(repinit.neuron, one_side=repinit.type_one_side)
        self.two_body_channels = repinit.neuron[-1] * repinit.axis_neuron
        self.tabulated_nets = self.two_body.n_functions(n_types)
        self.three_body = None
        repinit_channels = self.two_body_channels
        if repinit.use_three_body:
            self.three_body = embedding(repinit.three_body_neuron, one_side=False)
            repinit_channels += repinit.three_body_neuron[-1]

        self.g1_embd = None
        if repinit_channels != repformer.g1_dim:
            self.g1_embd = Linear(repinit_channels, repformer.g1_dim, bias=False)
            nn.init.xavier_uniform_(self.g1_embd.w)
        self.tebd_transform = None
        if config.add_tebd_to_repinit_out:
            self.tebd_transform = Linear(repinit.tebd_dim, repformer.g1_dim, bias=False)
        self.exchanges = repformer.nlayers
        self.g2_embd = Linear(1, repformer.g2_dim)
        self.layers = nn.ModuleList(
            RepformerLayer(repformer, last=index == repformer.nlayers - 1)
            for index in range(repformer.nlayers)
        )

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return self.equivariant(graph, ghosts, edge_sums)[0]

    def equivariant(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        type_vectors = self.types()
        own_type = take(type_vectors, graph.atype)
        moment = self._two_body_moment(graph, type_vectors) if edge_sums is None else edge_sums
        g1 = self._two_body(moment, graph, type_vectors)
        if self.three_body is not None:
            g1 = torch.cat([g1, self._three_body(self.three_body, graph, ghosts, type_vectors)], -1)
        if self.g1_embd is not None:
            g1 = self.g1_embd(g1)
        if self.tebd_transform is not None:
            g1 = g1 + self.tebd_transform(own_type)
        g1 = self.act(g1)

        rows = graph.neighbor_lists[REPFORMER]
        geometry = self.environment(REPFORMER)(rows, graph.atype)
        if self.config.repformer.direct_dist:
            s = geometry.r / self.config.repformer.rcut
            h = rows.vector / self.config.repformer.rcut
        else:
            s = geometry.s
            h = geometry.h
        g2 = self.act(self.g2_embd(s[..., None]))
        neighborhood = self._neighborhood(rows, geometry.switch)
        for layer in self.layers:
            g1, g2, h = layer(g1, with_ghosts(g1, ghosts), g2, h, neighborhood)
        out = torch.cat([g1, own_type], -1) if self.config.concat_output_tebd else g1
        return out, (h * neighborhood.symmetric[:, None]) @ g2

    def sum_edges(self, graph: Graph) -> Tensor:
        return self._two_body_moment(graph, self.types())

    def reads_first_type(self) -> bool:
        return self.two_body.empty_slots_have_type(self.environment(REPINIT))

    def series(self, grid: Grid) -> Tensor:
        return self.two_body.series(Table(self.environment(REPINIT), grid), self.types())

    def environment(self, list_name: str) -> Environment:
        """Return the environment of one of the lists."""
        environment = dict(zip(self.neighbor_lists, self.environments, strict=True))[list_name]
        assert isinstance(environment, Environment)
        return environment

    def compensate_widening(self, narrow: Self) -> None:
        ratios = {name: self.capacity_ratio(narrow, name) for name in self.neighbor_lists}
        if ratios[REPINIT] > 1:
            correction = compensate_moment(
                self.environment(REPINIT), self.two_body.net, ratios[REPINIT], self.two_body_channels
            )
            if correction is not None:
                self._scale_repinit_output(slice(correction.channels), correction.factor)
        if self.three_body is not None and ratios[THREE_BODY] > 1:
            self._scale_repinit_output(slice(self.two_body_channels, None), ratios[THREE_BODY] ** 2)
        # Without `smooth`, the layers divide by the number of neighbours and never see the capacity.
        if ratios[REPFORMER] > 1 and self.config.smooth:
            for layer in self.layers:
                assert isinstance(layer, RepformerLayer)
                layer.compensate_widening(ratios[REPFORMER])

    def _scale_repinit_output(self, channels: slice, factor: float) -> None:
        if self.g1_embd is None:
            raise NotExactError("no linear layer follows repinit, whose output is as wide as g1_dim")
        self.g1_embd.w[channels].mul_(factor)

    def _two_body_moment(self, graph: Graph, type_vectors: Tensor) -> Tensor:
        """Return the moment of repinit's edges, (atoms, components, channels)."""
        environment = self.environment(REPINIT)
        geometry = environment(graph.neighbor_lists[REPINIT], graph.atype)
        return self.two_body.moment(geometry.matrix(), geometry, environment, type_vectors, graph)

    def _two_body(self, moment: Tensor, graph: Graph, type_vectors: Tensor) -> Tensor:
        """Add the empty slots to the edges' moment, and return its invariants, (atoms, channels)."""
        rows = graph.neighbor_lists[REPINIT]
        s = take(self.environment(REPINIT).empty_slot(), graph.atype)
        from_empty_slots = rows.empty * s[:, None] * self.two_body.of_empty_slot(s, type_vectors, graph)
        moment = add_to_radial(moment, from_empty_slots)
        return invariants(moment / self.capacity(REPINIT), self.config.repinit.axis_neuron)

    def _three_body(
        self, embedding: TypedEmbedding, graph: Graph, ghosts: Ghosts | None, type_vectors: Tensor
    ) -> Tensor:
        """Return the mean over all pairs of slots of the embedded angles, (atoms, channels)."""
        rows = graph.neighbor_lists[THREE_BODY]
        geometry = self.environment(THREE_BODY)(rows, graph.atype)
        total = embedding.sum_over_pairs(
            dots(geometry.h), geometry.switch, type_vectors, neighbor_types(rows, graph.atype, ghosts)
        )
        return total / self.capacity(THREE_BODY) ** 2

    def _neighborhood(self, rows: Rows, switch: Tensor) -> RepformerNeighborhood:
        n_slots = self.capacity(REPFORMER)
        if self.config.smooth:
            weight = switch
            average = switch / n_slots
            by_root = switch / math.sqrt(n_slots)
        else:
            weight = rows.live.to(switch.dtype)
            count = weight.sum(1, keepdim=True)
            average = weight / (count + _COUNT_EPS)
            by_root = weight / (count.sqrt() + _COUNT_EPS)
        return RepformerNeighborhood(
            neighbor=rows.neighbor,
            live=rows.live,
            capacity=n_slots,
            switch=switch if self.config.smooth else None,
            weight=weight,
            average=average,
            symmetric=by_root if self.config.repformer.use_sqrt_nnei else average,
        )
