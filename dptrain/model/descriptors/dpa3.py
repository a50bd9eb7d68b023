"""DPA3: features of atoms, edges and angles that update one another in repflow layers.

As in the input's keys, the feature of an atom is called `node`. The short edges that form angles are the
*arms*. They have a list of their own, in which each pair of rows with one centre is a tile of angles.

A linear map of joined features, such as [centre, neighbour, edge], is the sum of one map for each part.
Each part is therefore multiplied where it lives, per atom or per edge, and only then spread out.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa3 import DPA3Config, RepflowConfig
from dptrain.config.sel import capacity
from dptrain.graph.graph import ExtraInput, Graph, ListSpec, Rows
from dptrain.graph.structure import CHARGES, SPINS
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.descriptors.messages import Merge, symmetrize
from dptrain.model.descriptors.widening import NotExactError
from dptrain.model.environment import (
    Environment,
    Geometry,
    Ghosts,
    exponential_switch,
    length,
    polynomial_switch,
    with_ghosts,
)
from dptrain.model.layers import Linear, OneHotEmbedding, TypeEmbedding, take

# The names of the neighbour lists.
EDGES = "repflow.e_sel"
ARMS = "repflow.a_sel"

# DeePMD-kit adds this to an arm's length before it divides by it, and shrinks each cosine by this share.
_ANGLE_EPS = 1e-6


class RepflowFeatures(NamedTuple):
    """What the layers update.

    Attributes:
        node: (atoms, n_dim)
        all_nodes: The nodes as the layer found them, with the ghosts' rows. Neighbours are read from it.
        edge: (atoms, width, e_dim)
        angle: (tiles, arms, arms, a_dim), where `arms` is the width of a row of arms.
    """

    node: Tensor
    all_nodes: Tensor
    edge: Tensor
    angle: Tensor


class RepflowNeighborhood(NamedTuple):
    """What stays the same from layer to layer.

    Attributes:
        neighbor: (atoms, width) the neighbour of each edge.
        average: (atoms, width, 1) each edge's weight in its centre's messages.
        directions: (atoms, 3, width) for symmetrisation.
        is_arm: (atoms, width, 1) whether an edge forms angles.
        link, center, first, second: Those of the `Rows` of the arms.
        arm_live: (rows, arms, 1) 1 for an arm and 0 in a dead slot.
        arm_weight: (rows, arms, 1) an angle's weight is the product of its two arms' weights.
    """

    neighbor: Tensor
    average: Tensor
    directions: Tensor
    is_arm: Tensor
    link: Tensor
    center: Tensor
    first: Tensor
    second: Tensor
    arm_live: Tensor
    arm_weight: Tensor


def _arms_to_edges(values: Tensor, link: Tensor, like: Tensor) -> Tensor:
    """Put (rows, arms, channels), zero in dead slots, at their places among (atoms, width, ...) edges."""
    flat = values.new_zeros(like.shape[0] * like.shape[1], values.shape[2])
    return flat.index_add(0, link.flatten(), values.flatten(0, 1)).view(*like.shape[:2], -1)


class RepflowLayer(nn.Module):
    """Updates the features of atoms, edges and angles once.

    Attributes:
        layers_after: The number of layers that follow. Updates that none of them would read are skipped.
        node_part, edge_part: How many channels of an atom and of an edge an angle reads.
    """

    def __init__(self, config: RepflowConfig, act: str, *, layers_after: int) -> None:
        super().__init__()
        self.config = config
        self.act = activation(act)
        self.layers_after = layers_after
        n_dim = config.n_dim
        e_dim = config.e_dim
        a_dim = config.a_dim
        self.node_self_mlp = Linear(n_dim, n_dim)
        self.node_sym_linear = Linear(config.axis_neuron * (e_dim + n_dim), n_dim)
        self.node_edge_linear = Linear(2 * n_dim + e_dim, config.n_multi_edge_message * n_dim)
        self.edge_self_linear = Linear(2 * n_dim + e_dim, e_dim)

        rate = config.a_compress_rate
        self.node_part = a_dim // rate if rate else n_dim
        self.edge_part = config.a_compress_e_rate * a_dim // (2 * rate) if rate else e_dim
        # Compression either projects the features, or just takes their leading channels.
        projects = config.update_angle and rate and not config.a_compress_use_split
        self.a_compress_n_linear = Linear(n_dim, self.node_part, bias=False) if projects else None
        self.a_compress_e_linear = Linear(e_dim, self.edge_part, bias=False) if projects else None
        if config.update_angle:
            joined_channels = a_dim + self.node_part + 2 * self.edge_part
            self.edge_angle_linear1 = Linear(joined_channels, e_dim)
            self.edge_angle_linear2 = Linear(e_dim, e_dim)
            self.angle_self_linear = Linear(joined_channels, a_dim)

        n_angle_updates = int(config.update_angle)
        self.node_merge = Merge(n_dim, 2 + config.n_multi_edge_message, config)
        self.edge_merge = Merge(e_dim, 1 + n_angle_updates, config)
        self.angle_merge = Merge(a_dim, n_angle_updates, config)

    def forward(
        self, features: RepflowFeatures, neighborhood: RepflowNeighborhood, *, last_edges_are_read: bool
    ) -> RepflowFeatures:
        if self.config.sequential_update:
            return self._update_in_sequence(features, neighborhood)
        # An angle's update reaches the edges in the next layer, and the atoms in the one after that.
        readers_after = self.layers_after + last_edges_are_read
        edge = features.edge
        if readers_after >= 1:
            updates = [self._on_edges(self.edge_self_linear, features, neighborhood)]
            if self.config.update_angle:
                updates.append(self._edge_from_angles(features, neighborhood))
            edge = self.edge_merge(edge, updates)
        angle = features.angle
        if readers_after >= 2 and self.config.update_angle:
            angle = self._new_angle(features, neighborhood)
        return features._replace(node=self._new_node(features, neighborhood), edge=edge, angle=angle)

    def compensate_widening(self, edge_ratio: float, arm_ratio: float) -> None:
        """Make up for capacities of the two lists that have grown by these ratios."""
        config = self.config
        if edge_ratio > 1:
            if config.update_style != "res_residual":
                raise NotExactError(
                    f"with the update_style {config.update_style} no weight scales the messages"
                )
            self.node_sym_linear.w.mul_(edge_ratio)
            for gain in list(self.node_merge.gains)[-config.n_multi_edge_message :]:
                gain.mul_(edge_ratio)
        reads_angles = config.update_angle and (self.layers_after > 0 or config.sequential_update)
        if arm_ratio > 1 and reads_angles:
            if not config.smooth_edge_update:
                raise NotExactError("without smooth_edge_update one layer reads both sums and single edges")
            self.edge_angle_linear2.w.mul_(arm_ratio**0.5)

    def _update_in_sequence(
        self, features: RepflowFeatures, neighborhood: RepflowNeighborhood
    ) -> RepflowFeatures:
        """Update edges, angles, edges again and atoms, each from the results of the updates before it."""
        self_gain, angle_gain = self.edge_merge.gains
        self_update = self._on_edges(self.edge_self_linear, features, neighborhood)
        features = features._replace(edge=features.edge + self_gain * self_update)
        features = features._replace(angle=self._new_angle(features, neighborhood))
        angle_update = self._edge_from_angles(features, neighborhood)
        features = features._replace(edge=features.edge + angle_gain * angle_update)
        return features._replace(node=self._new_node(features, neighborhood))

    def _new_node(self, features: RepflowFeatures, neighborhood: RepflowNeighborhood) -> Tensor:
        per_edge = [features.edge, take(features.all_nodes, neighborhood.neighbor)]
        invariants = torch.cat(
            [symmetrize(part, neighborhood.directions, self.config.axis_neuron) for part in per_edge], -1
        )
        messages = self._on_edges(self.node_edge_linear, features, neighborhood)
        averaged = (messages * neighborhood.average).sum(1)
        updates = [
            self.act(self.node_self_mlp(features.node)),
            self.act(self.node_sym_linear(invariants)),
            *averaged.chunk(self.config.n_multi_edge_message, -1),
        ]
        return self.node_merge(features.node, updates)

    def _new_angle(self, features: RepflowFeatures, neighborhood: RepflowNeighborhood) -> Tensor:
        update = self._on_angles(self.angle_self_linear, features, neighborhood)
        return self.angle_merge(features.angle, [update])

    def _on_edges(
        self, linear: Linear, features: RepflowFeatures, neighborhood: RepflowNeighborhood
    ) -> Tensor:
        """Return act(linear([centre, neighbour, edge])) for each edge."""
        config = self.config
        w_center, w_neighbor, w_edge = linear.w.split([config.n_dim, config.n_dim, config.e_dim])
        from_center = (features.node @ w_center + linear.b)[:, None]
        from_atoms = from_center + take(features.all_nodes @ w_neighbor, neighborhood.neighbor)
        return self.act(features.edge @ w_edge + from_atoms)

    def _on_angles(
        self, linear: Linear, features: RepflowFeatures, neighborhood: RepflowNeighborhood
    ) -> Tensor:
        """Return act(linear([angle, centre, second arm, first arm])) for each angle."""
        node = features.node
        arm = take(features.edge.flatten(0, 1), neighborhood.link.flatten())
        if self.a_compress_n_linear is not None and self.a_compress_e_linear is not None:
            node = self.a_compress_n_linear(node)
            arm = self.a_compress_e_linear(arm)
        node = node[:, : self.node_part]
        arm = arm[:, : self.edge_part]
        w_angle, w_center, w_second, w_first = linear.w.split(
            [self.config.a_dim, self.node_part, self.edge_part, self.edge_part]
        )
        as_first = (arm @ w_first).unflatten(0, neighborhood.link.shape)
        as_second = (arm @ w_second).unflatten(0, neighborhood.link.shape)
        as_first = as_first + take(node @ w_center + linear.b, neighborhood.center)[:, None]
        from_first = take(as_first, neighborhood.first)[:, :, None]
        from_arms = from_first + take(as_second, neighborhood.second)[:, None]
        return self.act(features.angle @ w_angle + from_arms)

    def _edge_from_angles(self, features: RepflowFeatures, neighborhood: RepflowNeighborhood) -> Tensor:
        """Return the update of each edge from the angles of which it is the first arm."""
        per_angle = self._on_angles(self.edge_angle_linear1, features, neighborhood)
        weight = neighborhood.arm_weight
        per_tile = (per_angle * take(weight, neighborhood.second)[:, None]).sum(2)
        zeros = weight.new_zeros(*weight.shape[:2], per_angle.shape[3])
        per_arm = weight * zeros.index_add(0, neighborhood.first, per_tile)
        if not self.config.smooth_edge_update:
            per_edge = _arms_to_edges(per_arm, neighborhood.link, features.edge)
            per_edge = torch.where(neighborhood.is_arm, per_edge, features.edge)
            return self.act(self.edge_angle_linear2(per_edge))
        # Edges that form no angles all get the same update, so the layer need not run on them.
        assert self.edge_angle_linear2.b is not None
        arm_update = self.act(self.edge_angle_linear2(per_arm)) * neighborhood.arm_live
        per_edge = _arms_to_edges(arm_update, neighborhood.link, features.edge)
        return torch.where(neighborhood.is_arm, per_edge, self.act(self.edge_angle_linear2.b))


class ChargeSpin(nn.Module):
    """Embeds a frame's total charge and its spin."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.charge = OneHotEmbedding(len(CHARGES), channels, bias=False)
        self.spin = OneHotEmbedding(len(SPINS), channels, bias=False)
        self.mix = Linear(2 * channels, channels)

    def forward(self, charge_spin: Tensor) -> Tensor:
        charge, spin = charge_spin.long().unbind(1)
        charge_vector = take(self.charge(), charge + abs(CHARGES.start))
        return self.mix(torch.cat([charge_vector, take(self.spin(), spin)], -1))


class DPA3(Descriptor):
    """The atoms' features after the last layer. They start from the type embedding."""

    def __init__(self, config: DPA3Config, n_types: int) -> None:
        super().__init__()
        self.config = config
        repflow = config.repflow
        self.channels = 2 * repflow.n_dim if config.concat_output_tebd else repflow.n_dim
        self.vector_channels = repflow.e_dim
        self.act = activation(config.activation_function)
        self.neighbor_lists = {
            EDGES: ListSpec(repflow.e_rcut, capacity(repflow.e_sel)),
            ARMS: ListSpec(repflow.a_rcut, capacity(repflow.a_sel), open_cutoff=True, angles=True),
        }
        self.environment = Environment(
            EDGES,
            n_types,
            repflow.e_rcut,
            repflow.e_rcut_smth,
            config.env_protection,
            zero_mean=True,
            exponential=repflow.use_exp_switch,
            fixed_std=repflow.fix_stat_std,
        )
        self.types = TypeEmbedding(n_types, repflow.n_dim, bias=config.use_tebd_bias)
        self.charge_spin = ChargeSpin(repflow.n_dim) if config.add_chg_spin_ebd else None
        if config.add_chg_spin_ebd:
            default = config.default_chg_spin
            self.extras["charge_spin"] = ExtraInput(2, None if default is None else tuple(default))
        self.exchanges = repflow.nlayers - 1
        self.edge_embd = Linear(1, repflow.e_dim)
        self.angle_embd = Linear(1, repflow.a_dim, bias=False)
        self.layers = nn.ModuleList(
            RepflowLayer(repflow, config.activation_function, layers_after=layers_after)
            for layers_after in reversed(range(repflow.nlayers))
        )

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return self._run(graph, ghosts, with_vectors=False)[0]

    def equivariant(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        out, edge, directions = self._run(graph, ghosts, with_vectors=True)
        return out, directions @ edge

    def _run(
        self, graph: Graph, ghosts: Ghosts | None, *, with_vectors: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the edges' last features (right only `with_vectors`) and `directions`."""
        edges = graph.neighbor_lists[EDGES]
        arms = graph.neighbor_lists[ARMS]
        own_type = self._embed_atoms(graph.atype, graph.charge_spin)
        geometry = self.environment(edges, graph.atype)
        if self.config.repflow.edge_init_use_dist:
            edge = self.edge_embd(geometry.r[..., None])
        else:
            edge = self.act(self.edge_embd(geometry.s[..., None]))
        arm_length = length(arms.vector)
        neighborhood = self._neighborhood(edges, geometry, arms, arm_length)
        unit = arms.vector / (arm_length[:, None] + _ANGLE_EPS)
        cosine = take(unit, neighborhood.first).mT @ take(unit, neighborhood.second)
        cosine = cosine * ((1 - _ANGLE_EPS) / math.sqrt(math.pi))

        node = self.act(own_type)
        # The first nodes depend on no geometry, so those of the ghosts need no exchange.
        all_nodes = node if ghosts is None else self.act(self._embed_atoms(ghosts.atype, ghosts.charge_spin))
        features = RepflowFeatures(node, all_nodes, edge, self.angle_embd(cosine[..., None]))
        for index, layer in enumerate(self.layers):
            if index > 0:
                features = features._replace(all_nodes=with_ghosts(features.node, ghosts))
            features = layer(features, neighborhood, last_edges_are_read=with_vectors)
        out = torch.cat([features.node, own_type], -1) if self.config.concat_output_tebd else features.node
        return out, features.edge, neighborhood.directions

    def compensate_widening(self, narrow: Self) -> None:
        for layer in self.layers:
            assert isinstance(layer, RepflowLayer)
            layer.compensate_widening(self.capacity_ratio(narrow, EDGES), self.capacity_ratio(narrow, ARMS))

    def _embed_atoms(self, atype: Tensor, charge_spin: Tensor | None) -> Tensor:
        """Return the embedding of the atoms' types and, if the model reads them, of charge and spin."""
        embedded = take(self.types(), atype)
        if self.charge_spin is None:
            return embedded
        return embedded + self.act(self.charge_spin(charge_spin))

    def _neighborhood(
        self, edges: Rows, geometry: Geometry, arms: Rows, arm_length: Tensor
    ) -> RepflowNeighborhood:
        assert arms.link is not None and arms.center is not None
        assert arms.first is not None and arms.second is not None
        repflow = self.config.repflow
        # With packed lists, this is all that `use_dynamic_sel` changes.
        reduction = repflow.sel_reduce_factor if repflow.use_dynamic_sel else 1.0
        n_edges = self.capacity(EDGES) / reduction
        n_arms = self.capacity(ARMS) / reduction
        if repflow.use_exp_switch:
            arm_switch = exponential_switch(arm_length, repflow.a_rcut_smth)
        else:
            arm_switch = polynomial_switch(arm_length, repflow.a_rcut_smth, repflow.a_rcut)
        edge_switch = geometry.switch[..., None]
        arm_live = arms.live[..., None].to(arm_switch.dtype)
        return RepflowNeighborhood(
            neighbor=edges.neighbor,
            average=edge_switch / n_edges,
            directions=geometry.h * edge_switch.mT / math.sqrt(n_edges),
            is_arm=_arms_to_edges(arm_live, arms.link, edge_switch) > 0,
            link=arms.link,
            center=arms.center,
            first=arms.first,
            second=arms.second,
            arm_live=arm_live,
            arm_weight=arm_switch[..., None] * arm_live / n_arms**0.25,
        )
