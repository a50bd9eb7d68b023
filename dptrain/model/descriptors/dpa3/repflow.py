"""One repflow layer.

A linear map of joined features, such as [centre, neighbour, edge], is the sum of one map for each part.
Each part is therefore multiplied where it lives, per atom or per edge, and only then spread out.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa3 import RepflowConfig
from dptrain.model.activations import activation
from dptrain.model.descriptors.messages import Merge, symmetrize
from dptrain.model.layers import Linear, take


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
