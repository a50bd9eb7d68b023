"""DPA3: features of atoms, edges and angles that update one another in repflow layers.

A linear map of joined features, such as [centre, neighbour, edge], is the sum of one map for each part.
Each part is therefore multiplied where it lives, per atom or per edge, and only then spread out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa3 import DPA3Config, RepflowConfig
from dptrain.config.sel import capacity
from dptrain.graph.graph import ExtraInput, Graph, ListSpec, Rows
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.descriptors.messages import Merge, symmetrize
from dptrain.model.environment import Environment, Geometry, exponential_switch, length, polynomial_switch
from dptrain.model.layers import Linear, TypeEmbedding, take


class Features(NamedTuple):
    """`node` is (atoms, n_dim), `edge` (atoms, width, e_dim), and `angle` (tiles, near, near, a_dim)."""

    node: Tensor
    edge: Tensor
    angle: Tensor


class Surroundings(NamedTuple):
    """What stays the same from layer to layer. `near` is the width of the list of edges that form angles.

    Attributes:
        neighbor: (atoms, width)
        average: (atoms, width, 1) each edge's weight in its centre's messages.
        directions: (atoms, 3, width) for symmetrisation.
        link, center, first, second: Those of that list's `Rows`.
        near_live: (rows, near, 1)
        is_near: (atoms, width, 1) whether an edge forms angles.
        near_weight: (rows, near, 1) an angle's weight is the product of its edges'.
    """

    neighbor: Tensor
    average: Tensor
    directions: Tensor
    link: Tensor
    center: Tensor
    first: Tensor
    second: Tensor
    near_live: Tensor
    is_near: Tensor
    near_weight: Tensor


def spread(values: Tensor, link: Tensor, like: Tensor) -> Tensor:
    """Put (rows, near, channels), zero in dead slots, at their places among (atoms, width, ...) edges."""
    flat = values.new_zeros(like.shape[0] * like.shape[1], values.shape[2])
    return flat.index_add(0, link.flatten(), values.flatten(0, 1)).view(*like.shape[:2], -1)


class RepflowLayer(nn.Module):
    """`after` is the number of layers that follow. Updates that none of them would read are skipped."""

    def __init__(self, config: RepflowConfig, act: str, *, after: int) -> None:
        super().__init__()
        self.config, self.act, self.after = config, activation(act), after
        n, e, a, messages = config.n_dim, config.e_dim, config.a_dim, config.n_multi_edge_message
        self.node_self_mlp = Linear(n, n)
        self.node_sym_linear = Linear(config.axis_neuron * (e + n), n)
        self.node_edge_linear = Linear(2 * n + e, messages * n)
        self.edge_self_linear = Linear(2 * n + e, e)

        rate = config.a_compress_rate
        self.n_part, self.e_part = (a // rate, config.a_compress_e_rate * a // (2 * rate)) if rate else (n, e)
        project = config.update_angle and rate and not config.a_compress_use_split
        self.a_compress_n_linear = Linear(n, self.n_part, bias=False) if project else None
        self.a_compress_e_linear = Linear(e, self.e_part, bias=False) if project else None
        if config.update_angle:
            joined = a + self.n_part + 2 * self.e_part
            self.edge_angle_linear1 = Linear(joined, e)
            self.edge_angle_linear2 = Linear(e, e)
            self.angle_self_linear = Linear(joined, a)

        style = config.update_style, config.update_residual, config.update_residual_init
        self.node_merge = Merge(n, 2 + messages, *style)
        self.edge_merge = Merge(e, 1 + config.update_angle, *style)
        self.angle_merge = Merge(a, int(config.update_angle), *style)

    def forward(self, old: Features, around: Surroundings) -> Features:
        if self.config.sequential_update:
            return self._in_sequence(old, around)
        edge, angle = old.edge, old.angle
        if self.after >= 1:
            updates = [self._on_edges(self.edge_self_linear, old, around)]
            if self.config.update_angle:
                updates.append(self._edge_from_angles(old, around))
            edge = self.edge_merge(edge, updates)
        if self.after >= 2 and self.config.update_angle:
            angle = self.angle_merge(angle, [self._on_angles(self.angle_self_linear, old, around)])
        return Features(self._new_node(old, around), edge, angle)

    def _in_sequence(self, now: Features, around: Surroundings) -> Features:
        self_gain, angle_gain = self.edge_merge.gains
        now = now._replace(edge=now.edge + self_gain * self._on_edges(self.edge_self_linear, now, around))
        now = now._replace(
            angle=self.angle_merge(now.angle, [self._on_angles(self.angle_self_linear, now, around)])
        )
        now = now._replace(edge=now.edge + angle_gain * self._edge_from_angles(now, around))
        return now._replace(node=self._new_node(now, around))

    def _new_node(self, now: Features, around: Surroundings) -> Tensor:
        parts = now.edge, take(now.node, around.neighbor)
        invariants = torch.cat(
            [symmetrize(part, around.directions, self.config.axis_neuron) for part in parts], -1
        )
        messages = (self._on_edges(self.node_edge_linear, now, around) * around.average).sum(1)
        updates = [self.act(self.node_self_mlp(now.node)), self.act(self.node_sym_linear(invariants))]
        return self.node_merge(now.node, [*updates, *messages.chunk(self.config.n_multi_edge_message, -1)])

    def _on_edges(self, linear: Linear, now: Features, around: Surroundings) -> Tensor:
        """act(linear([centre, neighbour, edge]))"""
        center, neighbor, edge = linear.w.split([self.config.n_dim, self.config.n_dim, self.config.e_dim])
        per_atom = (now.node @ center + linear.b)[:, None] + take(now.node @ neighbor, around.neighbor)
        return self.act(now.edge @ edge + per_atom)

    def _on_angles(self, linear: Linear, now: Features, around: Surroundings) -> Tensor:
        """act(linear([angle, centre, second edge, first edge]))"""
        node, edge = now.node, take(now.edge.flatten(0, 1), around.link.flatten())
        if self.a_compress_n_linear is not None and self.a_compress_e_linear is not None:
            node, edge = self.a_compress_n_linear(node), self.a_compress_e_linear(edge)
        node, edge = node[:, : self.n_part], edge[:, : self.e_part]
        angle, center, second, first = linear.w.split(
            [self.config.a_dim, self.n_part, self.e_part, self.e_part]
        )
        per_first, per_second = ((edge @ w).unflatten(0, around.link.shape) for w in (first, second))
        per_first = per_first + take(node @ center + linear.b, around.center)[:, None]
        per_edge = take(per_first, around.first)[:, :, None] + take(per_second, around.second)[:, None]
        return self.act(now.angle @ angle + per_edge)

    def _edge_from_angles(self, now: Features, around: Surroundings) -> Tensor:
        update, weight = self._on_angles(self.edge_angle_linear1, now, around), around.near_weight
        per_tile = (update * take(weight, around.second)[:, None]).sum(2)
        summed = weight * weight.new_zeros(*weight.shape[:2], update.shape[3]).index_add(
            0, around.first, per_tile
        )
        if not self.config.smooth_edge_update:
            summed = torch.where(around.is_near, spread(summed, around.link, now.edge), now.edge)
            return self.act(self.edge_angle_linear2(summed))
        # Edges that form no angles all get the same update, so the layer need not run on them.
        assert self.edge_angle_linear2.b is not None
        near = spread(self.act(self.edge_angle_linear2(summed)) * around.near_live, around.link, now.edge)
        return torch.where(around.is_near, near, self.act(self.edge_angle_linear2.b))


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
            self.extras["charge_spin"] = ExtraInput(2, None if default is None else tuple(default))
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
