"""DPA3's initial features, and its stack of repflow layers."""

import math

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa3 import DPA3Config
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Rows
from dptrain.graph.spec import Extra, ListSpec
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.descriptors.dpa3.repflow import Features, RepflowLayer, Surroundings, spread
from dptrain.model.environment import Environment, Geometry, exponential_switch, length, polynomial_switch
from dptrain.model.layers import Linear, TypeEmbedding, take


class ChargeSpin(nn.Module):
    """Embeds a frame's total charge, from −100 to 99, and its spin, from 0 to 99."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.charge = TypeEmbedding(200, channels, bias=False)
        self.spin = TypeEmbedding(100, channels, bias=False)
        self.mix = Linear(2 * channels, channels)

    def forward(self, charge_spin: Tensor) -> Tensor:
        charge, spin = charge_spin.long().unbind(1)
        return self.mix(torch.cat([take(self.charge(), charge + 100), take(self.spin(), spin)], -1))


class DPA3(Descriptor):
    passes_messages = True

    def __init__(self, config: DPA3Config, n_types: int) -> None:
        super().__init__()
        self.config, flow = config, config.repflow
        self.channels = flow.n_dim * (1 + config.concat_output_tebd)
        self.act = activation(config.activation_function)
        self.lists = (
            ListSpec(flow.e_rcut, capacity(flow.e_sel)),
            ListSpec(flow.a_rcut, capacity(flow.a_sel), open_cutoff=True, angles=True),
        )
        self.environment = Environment(
            n_types,
            flow.e_rcut,
            flow.e_rcut_smth,
            config.env_protection,
            zero_mean=True,
            exponential=flow.use_exp_switch,
            fixed_std=flow.fix_stat_std,
        )
        self.types = TypeEmbedding(n_types, flow.n_dim, bias=config.use_tebd_bias)
        self.charge_spin = ChargeSpin(flow.n_dim) if config.add_chg_spin_ebd else None
        if config.add_chg_spin_ebd:
            default = config.default_chg_spin
            self.extras["charge_spin"] = Extra(2, None if default is None else tuple(default))
        self.edge_embd = Linear(1, flow.e_dim)
        self.angle_embd = Linear(1, flow.a_dim, bias=False)
        self.layers = nn.ModuleList(
            RepflowLayer(flow, config.activation_function, after=after)
            for after in reversed(range(flow.nlayers))
        )

    def forward(self, graph: Graph) -> Tensor:
        rows, near = graph.lists
        own_type = take(self.types(), graph.atype)
        if self.charge_spin is not None:
            own_type = own_type + self.act(self.charge_spin(graph.charge_spin))
        geometry = self.environment(rows, graph.atype)
        if self.config.repflow.edge_init_use_dist:
            edge = self.edge_embd(geometry.r[..., None])
        else:
            edge = self.act(self.edge_embd(geometry.s[..., None]))
        r = length(near.vector)
        around, unit = self._surroundings(rows, geometry, near, r), near.vector / (r[:, None] + 1e-6)
        cosine = take(unit, around.first).mT @ take(unit, around.second) * ((1 - 1e-6) / math.sqrt(math.pi))

        features = Features(self.act(own_type), edge, self.angle_embd(cosine[..., None]))
        for layer in self.layers:
            features = layer(features, around)
        return torch.cat([features.node, own_type], -1) if self.config.concat_output_tebd else features.node

    def _surroundings(self, rows: Rows, geometry: Geometry, near: Rows, near_r: Tensor) -> Surroundings:
        assert near.link is not None and near.center is not None
        assert near.first is not None and near.second is not None
        flow = self.config.repflow
        # With packed lists, this is all that `use_dynamic_sel` changes.
        reduction = flow.sel_reduce_factor if flow.use_dynamic_sel else 1.0
        n_edges, n_near = (each.capacity / reduction for each in self.lists)
        if flow.use_exp_switch:
            switch = exponential_switch(near_r, flow.a_rcut_smth)
        else:
            switch = polynomial_switch(near_r, flow.a_rcut_smth, flow.a_rcut)
        w, near_live = geometry.w[..., None], near.live[..., None].to(switch.dtype)
        return Surroundings(
            neighbor=rows.neighbor,
            average=w / n_edges,
            directions=geometry.h * w.mT / math.sqrt(n_edges),
            link=near.link,
            center=near.center,
            first=near.first,
            second=near.second,
            near_live=near_live,
            is_near=spread(near_live, near.link, w) > 0,
            near_weight=switch[..., None] * near_live / n_near**0.25,
        )
