"""se_e3 and se_e3_tebd, which embed the angles between the edges of each atom.

An *angle* here is θ = h_j · h_k, the scalar product of the angular parts of two edges' environment matrices.
An empty slot has no angular part, and so adds nothing.
"""

from typing import Self

import torch
from torch import Tensor

from dptrain.config.descriptors.se_e3 import SeE3Config, SeE3TebdConfig
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Grid, ListSpec, pair_index
from dptrain.model.declarations import TypeAxis
from dptrain.model.descriptors.base import ONLY_LIST, Descriptor
from dptrain.model.descriptors.embedding import TypedEmbedding
from dptrain.model.descriptors.messages import dots
from dptrain.model.descriptors.widening import NotExactError, OutputCorrection
from dptrain.model.environment import Environment, Ghosts, neighbor_types
from dptrain.model.grouped import grouped_matmul
from dptrain.model.layers import Net, RowGroups, TypeEmbedding, take
from dptrain.model.table import Table


def _environment(config: SeE3Config | SeE3TebdConfig, n_types: int) -> Environment:
    return Environment(
        ONLY_LIST,
        n_types,
        config.rcut,
        config.rcut_smth,
        config.env_protection,
        zero_mean=config.set_davg_zero,
    )


class SeE3(Descriptor):
    """The sum Σ θ N_ab(θ) / (S_a S_b) over the pairs of edges whose types are a ≤ b, with S slots for a type.

    Edges of one type count in both orders, and each with itself.

    Attributes:
        nets: The embedding nets N, stacked by `pair_index`.
        slots: (types,) the capacity for each neighbour type, and at least 1.
    """

    knows_types = False
    capacity_power = 0

    slots: Tensor

    def __init__(self, config: SeE3Config, n_types: int) -> None:
        super().__init__()
        assert isinstance(config.sel, list), "sel must be resolved first"
        self.config = config
        self.neighbor_lists = {ONLY_LIST: ListSpec(config.rcut, tuple(config.sel), by_type=True, angles=True)}
        self.channels = config.neuron[-1]
        self.environment = _environment(config, n_types)
        stack = TypeAxis(n_types, pairs=True, unordered=True)
        self.nets = Net(1, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=stack)
        self.tabulated_nets = stack.size
        slots = torch.tensor(config.sel, dtype=torch.float64).clamp(min=1)
        self.register_buffer("slots", slots, persistent=False)

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return self.sum_edges(graph) if edge_sums is None else edge_sums

    def sum_edges(self, graph: Graph) -> Tensor:
        rows = graph.neighbor_lists[ONLY_LIST]
        assert rows.first is not None and rows.second is not None and rows.center is not None
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        h = self.environment(rows, graph.atype).h
        angle = (take(h, rows.first).mT @ take(h, rows.second)).flatten(1)
        first_type = take(rows.neighbor_type, rows.first)
        second_type = take(rows.neighbor_type, rows.second)
        if graph.grid is None:
            groups = RowGroups(pair_index(first_type, second_type), rows.group_sizes)
            per_tile = angle[:, None] @ self.nets(angle[..., None], groups)
        else:
            projected = Table(self.environment, graph.grid, of_angles=True).project(angle[:, None], angle)
            per_tile = grouped_matmul(projected, self.series(graph.grid), rows.group_sizes, False)
        # The list has a tile of two rows of one type only once, and the sum has it in both orders.
        n_orders = 1 + ((first_type == second_type) & (rows.first != rows.second))
        weight = n_orders / (take(self.slots, first_type) * take(self.slots, second_type))
        total = per_tile.new_zeros(graph.atype.shape[0], self.channels)
        return total.index_add(0, take(rows.center, rows.first), per_tile.squeeze(1) * weight[:, None])

    def series(self, grid: Grid) -> Tensor:
        table = Table(self.environment, grid, of_angles=True)
        return table.coefficients(self.nets(table.points()[:, None].expand(self.tabulated_nets, -1, 1)))

    def compensate_widening(self, narrow: Self) -> OutputCorrection | None:
        ratios = (self.slots / narrow.slots).unique()
        if len(ratios) > 1:
            raise NotExactError("se_e3 divides the sum of each pair of types by their own capacities")
        return OutputCorrection(self.channels, ratios.item() ** 2)


class SeE3Tebd(Descriptor):
    """The mean of θ N(θ, a, b) over all pairs of slots, with one net that also reads the edges' types."""

    def __init__(self, config: SeE3TebdConfig, n_types: int) -> None:
        super().__init__()
        self.config = config
        self.neighbor_lists = {ONLY_LIST: ListSpec(config.rcut, capacity(config.sel))}
        self.channels = config.neuron[-1] + (config.tebd_dim if config.concat_output_tebd else 0)
        self.environment = _environment(config, n_types)
        self.types = TypeEmbedding(n_types, config.tebd_dim, bias=config.use_tebd_bias)
        self.embedding = TypedEmbedding(
            config.neuron,
            config.tebd_dim,
            config.tebd_input_mode,
            config.activation_function,
            resnet_dt=config.resnet_dt,
            one_side=False,
            smooth=config.smooth,
        )

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        rows = graph.neighbor_lists[ONLY_LIST]
        type_vectors = self.types()
        geometry = self.environment(rows, graph.atype)
        total = self.embedding.sum_over_pairs(
            dots(geometry.h), geometry.switch, type_vectors, neighbor_types(rows, graph.atype, ghosts)
        )
        out = total / self.capacity(ONLY_LIST) ** 2
        return (
            torch.cat([out, take(type_vectors, graph.atype)], -1) if self.config.concat_output_tebd else out
        )

    def compensate_widening(self, narrow: Self) -> OutputCorrection:
        return OutputCorrection(self.config.neuron[-1], self.capacity_ratio(narrow, ONLY_LIST) ** 2)
