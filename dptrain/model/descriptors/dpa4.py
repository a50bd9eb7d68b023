"""DPA4: spherical features of the atoms, updated by blocks of messages and feed-forward nets.

`dpa4_messages.py` has what happens on the edges, and `dpa4_atoms.py` what happens within an atom.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa4 import EPS, DPA4Config
from dptrain.config.fitting.energy import gated_width
from dptrain.graph.graph import Graph, Rows
from dptrain.model.activations import activation
from dptrain.model.descriptors.base import invariants
from dptrain.model.descriptors.dpa4_atoms import (
    Degrees,
    EquivariantNorm,
    FeedForward,
    ProductGrid,
    ScalarFeedForward,
    filled,
    rms_scaled,
)
from dptrain.model.descriptors.dpa4_messages import Convolution, EdgeInputs, local_layout
from dptrain.model.descriptors.radial import (
    LEAST_MASS,
    ChargeSpinTables,
    TypeTable,
    UnlimitedDescriptor,
    envelope,
)
from dptrain.model.environment import Ghosts, length, with_ghosts
from dptrain.model.harmonics import frame_along, rotation_recursion, rotation_rows
from dptrain.model.layers import Linear, take
from dptrain.model.zbl import Bridge

_NORM_EPS = 1e-5
# How far the surroundings can scale and shift the type's vector in a fresh model.
_FIRST_STRENGTH = 0.01


class _Geometry(NamedTuple):
    """The edges as the nets see them.

    Attributes:
        r: (atoms, width) the distance in Å, which a bridge keeps from getting short.
        direction: (atoms, 3, width) of length 1, from the neighbour to the centre. DPA4 tells a structure
            from its mirror image, so the sign matters.
        envelope: (atoms, width) 0 in dead slots.
        weight: (atoms, width) the envelope, times the bridge's gate of the neighbour.
        basis: (atoms, width, functions) the radial basis, times an envelope of its own.
        norm: (atoms, 1, 1) divides a sum over an atom's edges.
    """

    r: Tensor
    direction: Tensor
    envelope: Tensor
    weight: Tensor
    basis: Tensor
    norm: Tensor


class EnvironmentSeed(nn.Module):
    """Scales and shifts the type's vector by a small descriptor like DPA1's.

    Attributes:
        strengths: The logarithms of the largest change of the scale, and of the largest shift.
        norms: With `edge_norm`, the scales of the norms before those two are bounded.
    """

    def __init__(self, config: DPA4Config, n_types: int) -> None:
        super().__init__()
        channels = config.channels
        embedding = min(channels, 128)
        type_channels = min(32, max(8, channels // 4))
        radial = max(32, embedding - 2 * type_channels)
        joined = radial + 2 * type_channels
        hidden = min(256, max(2 * embedding, joined))
        self.act = activation(config.activation_function)
        self.axis_neuron = min(4 if embedding < 64 else 8, max(1, embedding - 1))
        self.types = TypeTable(n_types, type_channels)
        self.radial_hidden = Linear(config.n_radial, radial, bias=False)
        self.radial_output = Linear(radial, radial, bias=False)
        self.hidden = Linear(joined, hidden, bias=False)
        self.embedding = Linear(hidden, embedding, bias=False)
        self.output = Linear(embedding * self.axis_neuron, 2 * channels, bias=False)
        nn.init.zeros_(self.output.w)
        self.strengths = nn.ParameterList(filled(math.log(_FIRST_STRENGTH), 1) for _ in range(2))
        self.norms = nn.ParameterList(filled(1.0, channels) for _ in range(2 if config.edge_norm else 0))

    def forward(self, vector: Tensor, geometry: _Geometry, graph: Graph, ghosts: Ghosts | None) -> Tensor:
        """Return the first scalars, (atoms, channels), given the vector of each atom's type."""
        type_vectors = self.types()
        sizes = [self.radial_output.w.shape[1], type_vectors.shape[1], type_vectors.shape[1]]
        of_radial, of_neighbor, of_center = self.hidden.w.split(sizes)
        neighbors = take(type_vectors, graph.atype if ghosts is None else ghosts.atype)
        joined = [self.act(self.radial_hidden(geometry.basis)), take(neighbors, graph.main_list.neighbor)]
        hidden = torch.cat(joined, 2) @ torch.cat([self.radial_output.w @ of_radial, of_neighbor])
        hidden = self.act(hidden + take(type_vectors @ of_center, graph.atype)[:, None])

        s = (geometry.weight / geometry.r)[:, None]
        environment = torch.cat([s, s * geometry.direction], 1)
        moment = self.embedding(environment @ hidden) * geometry.norm
        logits = self.output(invariants(moment, self.axis_neuron)).chunk(2, 1)
        if self.norms:
            logits = [rms_scaled(part, norm, EPS) for part, norm in zip(logits, self.norms, strict=True)]
        scale, shift = (
            log.exp() * torch.tanh(part) for log, part in zip(self.strengths, logits, strict=True)
        )
        return vector * (1 + scale) + shift


class Block(nn.Module):
    """One round of messages, and then feed-forward nets. Each adds to the features, between optional norms.

    Attributes:
        norms: By their places, such as "before_messages" or "after_0" for the first net.
    """

    def __init__(self, config: DPA4Config) -> None:
        super().__init__()
        self.convolution = Convolution(config)
        n_orders = 2 * config.kmax + 1 if config.ffn_so3_grid else 1
        mixing = "branch" if config.grid_branch[2] else None
        self.nets = nn.ModuleList(
            FeedForward(config.lmax, config.channels, _hidden_channels(config), n_orders, mixing)
            for _ in range(config.ffn_blocks)
        )
        before_messages, after_messages, before_net, after_net = config.sandwich_norm
        wanted = {"before_messages": before_messages, "after_messages": after_messages}
        for number in range(config.ffn_blocks):
            wanted |= {f"before_{number}": before_net, f"after_{number}": after_net}
        self.norms = nn.ModuleDict()
        for place in filter(wanted.get, wanted):
            # This large guard lets messages fade out at the cutoff, where a true norm would scale them up.
            is_soft = place == "after_messages" and not config.edge_norm
            self.norms[place] = EquivariantNorm(config.lmax, config.channels, 1.0 if is_soft else _NORM_EPS)

    def forward(self, features: Tensor, edges: EdgeInputs, model: "DPA4", ghosts: Ghosts | None) -> Tensor:
        def normed(place: str, x: Tensor) -> Tensor:
            return self.norms[place](x, model.degrees) if place in self.norms else x

        update = self.convolution(
            normed("before_messages", features), edges, model.degrees, model.grid, ghosts
        )
        features = features + normed("after_messages", update)
        for number, net in enumerate(self.nets):
            update = net(normed(f"before_{number}", features), model.degrees, model.sphere or model.grid)
            features = features + normed(f"after_{number}", update)
        return features


def _hidden_channels(config: DPA4Config) -> int:
    return config.ffn_neurons or gated_width(config.channels)


class DPA4(UnlimitedDescriptor):
    """The scalars of the atoms' features, after the blocks and a read-out.

    Attributes:
        radial_layers, radial_norms: The net from the radial basis to the channels of each degree.
        grid: For products of functions of a rotation.
        sphere: For those of the blocks' nets, unless they use `grid`.
        recursion, selection: The matrices of `rotation_rows` and of `LocalLayout.rotation`.
    """

    shared_with_types = ("types", "charge_spin", "charge_mix")
    recursion: Tensor
    selection: Tensor

    def __init__(self, config: DPA4Config, n_types: int) -> None:
        channels = config.channels
        lmax = config.lmax
        super().__init__(config, n_types, channels, by_type=False)
        self.config = config
        self.channels = channels
        self.exchanges = config.n_blocks
        self.has_bfloat16_form = config.use_amp
        self.act = activation(config.activation_function)
        self.bridge: Bridge | None = None
        self.charge_spin = ChargeSpinTables(channels) if config.add_chg_spin_ebd else None
        self.charge_mix = Linear(2 * channels, channels) if config.add_chg_spin_ebd else None
        widths = [config.n_radial, *config.radial_mlp, (lmax + 1) * channels]
        self.radial_layers = nn.ModuleList(Linear(*pair, bias=False) for pair in pairwise(widths))
        self.radial_norms = nn.ParameterList(filled(1.0, width) for width in widths[1:-1] if config.edge_norm)
        self.seed = EnvironmentSeed(config, n_types) if config.use_env_seed else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_blocks))
        self.readout = nn.ModuleList(_readout_net(config) for _ in range(config.readout_layers))

        self.degrees = Degrees(lmax)
        self.grid = ProductGrid(lmax, 2 * config.kmax + 1)
        self.sphere = None if config.ffn_so3_grid else ProductGrid(lmax, 1, scale=1 / math.sqrt(lmax + 1))
        self.register_buffer("recursion", torch.from_numpy(rotation_recursion(lmax)), persistent=False)
        self.register_buffer("selection", torch.from_numpy(local_layout(config).rotation), persistent=False)

    def yield_to(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.exchanges += 1

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        rows = graph.main_list
        geometry = self._geometry(rows, ghosts)
        vector = self._first_vectors(graph.atype, graph.charge_spin)
        all_vectors = vector if ghosts is None else self._first_vectors(ghosts.atype, ghosts.charge_spin)
        hidden, to_degrees = self._radial_net(geometry)
        rotation = rotation_rows(frame_along(geometry.direction), self.recursion, self.config.lmax)
        to_even, *odd_orders = rotation.chunk(3, 1)

        features = self.degrees.is_scalar * vector
        if self.seed is not None:
            sums = (to_even * geometry.weight[:, None]) @ hidden * geometry.norm
            higher = self.degrees.linear(sums.transpose(0, 1), to_degrees.transpose(0, 1))
            scalars = self.seed(vector, geometry, graph, ghosts)
            features = self.degrees.is_scalar * scalars + (1 - self.degrees.is_scalar) * higher

        dtype = torch.bfloat16 if graph.in_bfloat16 else vector.dtype
        both_vectors = vector[:, None] + take(all_vectors, rows.neighbor)
        identity = torch.eye(self.channels, dtype=vector.dtype, device=vector.device)
        edges = EdgeInputs(
            neighbor=rows.neighbor,
            weight=geometry.envelope * geometry.weight,
            source=torch.cat([hidden * geometry.envelope[:, :, None], both_vectors], 2).to(dtype),
            radial_map=torch.cat([to_degrees, identity[:, None].expand(-1, to_degrees.shape[1], -1)]),
            to_local=torch.bmm(rotation.mT, self.selection.expand(rotation.shape[0], -1, -1)).to(dtype),
            to_even=to_even,
            to_odd=torch.stack(odd_orders, 2).flatten(1, 2),
        )
        for block in self.blocks:
            features = block(features, edges, self, ghosts)
        return self._read_out(features)

    def _geometry(self, rows: Rows, ghosts: Ghosts | None) -> _Geometry:
        config = self.config
        true_r = length(rows.vector)
        r = true_r if self.bridge is None else self.bridge.clamped(true_r)
        of_basis, of_edge = (envelope(r, config.rcut, exponent) * rows.live for exponent in config.env_exp)
        weight = of_edge
        if self.bridge is not None:
            gate = with_ghosts(self.bridge.gate(r, rows.live)[:, None], ghosts)
            weight = of_edge * take(gate.squeeze(1), rows.neighbor)
        norm = torch.rsqrt((of_edge * of_edge).sum(1) + LEAST_MASS)[:, None, None]
        basis = self.basis(r) * of_basis[:, :, None]
        return _Geometry(r, -rows.vector / true_r[:, None], of_edge, weight, basis, norm)

    def _first_vectors(self, atype: Tensor, charge_spin: Tensor | None) -> Tensor:
        """Return the vector of each atom's type, with that of its frame's charge and spin."""
        vectors = take(self.types(), atype)
        if self.charge_spin is None or self.charge_mix is None:
            return vectors
        return vectors + self.act(self.charge_mix(self.charge_spin(charge_spin)))

    def _radial_net(self, geometry: _Geometry) -> tuple[Tensor, Tensor]:
        """Return the last hidden layer, (atoms, width, hidden), and its map, (hidden, degrees, channels).

        That map is linear, so it is multiplied with whatever reads its result, or applied after a sum.
        """
        *hidden_layers, last_layer = self.radial_layers
        assert isinstance(last_layer, Linear)
        hidden = geometry.basis
        for number, layer in enumerate(hidden_layers):
            hidden = layer(hidden)
            if self.radial_norms:
                hidden = rms_scaled(hidden, self.radial_norms[number], EPS)
            hidden = self.act(hidden)
        return hidden, last_layer.w.unflatten(1, (-1, self.channels))

    def _read_out(self, features: Tensor) -> Tensor:
        if self.config.so3_readout == "none":
            scalars = features[0]
            for net in self.readout:
                scalars = scalars + net(scalars)
            return scalars
        *inner_nets, last_net = self.readout
        for net in inner_nets:
            features = features + net(features, self.degrees, self.grid)
        return features[0] + last_net(features, self.degrees, self.grid, only_scalars=True)


def _readout_net(config: DPA4Config) -> nn.Module:
    hidden = _hidden_channels(config)
    if config.so3_readout == "none":
        return ScalarFeedForward(config.channels, hidden, config.activation_function)
    mixing = "mlp" if config.so3_readout == "mlp" else None
    return FeedForward(config.lmax, config.channels, hidden, 2 * config.kmax + 1, mixing)
