"""se_e2_a and se_e2_r, which have an embedding net for each neighbour type, or for each pair of types."""

from typing import Self

import torch
from torch import Tensor

from dptrain.config.descriptors.se_e2 import SeE2AConfig, SeE2RConfig
from dptrain.graph.graph import Graph, Grid, ListSpec
from dptrain.model.declarations import TypeAxis
from dptrain.model.descriptors.base import ONLY_LIST, Descriptor, add_to_radial, invariants
from dptrain.model.descriptors.widening import OutputCorrection, compensate_moment
from dptrain.model.environment import Environment, Ghosts, at_centers, sum_rows
from dptrain.model.grouped import grouped_matmul
from dptrain.model.layers import Net, RowGroups, take
from dptrain.model.table import Table

# Fine-tuning scales the fresh nets of a new type by this. That type's empty slots pass through them, which
# at full size would spoil the descriptor of every structure, also of those without the type.
_NEW_NET_SCALE = 0.01
# DeePMD-kit divides se_e2_r by this constant, besides the capacity.
_RADIAL_DIVISOR = 5


class SeE2A(Descriptor):
    """The invariants of the moment Σ_slots R ⊗ N(s) / S, for the environment matrix R and S slots in all.

    Attributes:
        nets: The embedding nets N, stacked by neighbour type and, within that, by centre type.
    """

    knows_types = False
    widening_keeps_vectors = True

    def __init__(self, config: SeE2AConfig, n_types: int) -> None:
        super().__init__()
        assert isinstance(config.sel, list), "sel must be resolved first"
        self.config = config
        self.n_types = n_types
        self.neighbor_lists = {ONLY_LIST: ListSpec(config.rcut, tuple(config.sel), by_type=True)}
        self.channels = config.neuron[-1] * config.axis_neuron
        self.vector_channels = config.neuron[-1]
        self.environment = Environment(
            ONLY_LIST,
            n_types,
            config.rcut,
            config.rcut_smth,
            config.env_protection,
            zero_mean=config.set_davg_zero,
        )
        stack = TypeAxis(n_types, pairs=not config.type_one_side, new_scale=_NEW_NET_SCALE)
        self.nets = Net(1, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=stack)
        self.tabulated_nets = stack.size

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return self.equivariant(graph, ghosts, edge_sums)[0]

    def equivariant(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        moment = self.sum_edges(graph) if edge_sums is None else edge_sums
        per_slot = take(self._empty_slot_terms(), graph.atype)
        moment = add_to_radial(moment, (graph.neighbor_lists[ONLY_LIST].empty[..., None] * per_slot).sum(1))
        moment = moment / self.capacity(ONLY_LIST)
        return invariants(moment, self.config.axis_neuron), moment[:, 1:]

    def sum_edges(self, graph: Graph) -> Tensor:
        rows = graph.neighbor_lists[ONLY_LIST]
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        net = rows.neighbor_type
        if not self.config.type_one_side:
            net = net * self.n_types + at_centers(rows, graph.atype)
        geometry = self.environment(rows, graph.atype)
        if graph.grid is None:
            per_row = geometry.matrix() @ self.nets(geometry.s[..., None], RowGroups(net, rows.group_sizes))
        else:
            projected = Table(self.environment, graph.grid).project(geometry.matrix(), geometry.s)
            per_row = grouped_matmul(projected, self.series(graph.grid), rows.group_sizes, False)
        return sum_rows(per_row, rows, graph.atype.shape[0])

    def series(self, grid: Grid) -> Tensor:
        table = Table(self.environment, grid)
        return table.coefficients(self.nets(table.points()[:, None].expand(self.tabulated_nets, -1, 1)))

    def compensate_widening(self, narrow: Self) -> OutputCorrection | None:
        ratio = self.capacity_ratio(narrow, ONLY_LIST)
        return compensate_moment(self.environment, self.nets, ratio, self.channels)

    def _empty_slot_terms(self) -> Tensor:
        """Return what one empty slot adds to the radial moment, (centre types, neighbour types, channels)."""
        n_types = self.n_types
        s = self.environment.empty_slot().expand(n_types, n_types)
        embedding = self.nets(s[..., None] if self.config.type_one_side else s.reshape(n_types**2, 1, 1))
        return (s[..., None] * embedding.reshape(n_types, n_types, -1)).transpose(0, 1)


class SeE2R(Descriptor):
    """The radial descriptor Σ_slots N_t(s) / 5S, for a net N_t for each neighbour type and S slots in all.

    A slot with an excluded neighbour has s = 0. So every slot is first given N_t(0), and edges and empty
    slots add their difference from that.

    Attributes:
        slots: (types,) the capacity for each neighbour type.
    """

    knows_types = False
    capacity_power = 1

    slots: Tensor

    def __init__(self, config: SeE2RConfig, n_types: int) -> None:
        super().__init__()
        assert isinstance(config.sel, list), "sel must be resolved first"
        self.config = config
        self.neighbor_lists = {ONLY_LIST: ListSpec(config.rcut, tuple(config.sel), by_type=True)}
        self.channels = config.neuron[-1]
        self.environment = Environment(
            ONLY_LIST,
            n_types,
            config.rcut,
            config.rcut_smth,
            config.env_protection,
            zero_mean=config.set_davg_zero,
            angular=False,
        )
        stack = TypeAxis(n_types, new_scale=_NEW_NET_SCALE)
        self.nets = Net(1, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=stack)
        self.tabulated_nets = stack.size
        self.register_buffer("slots", torch.tensor(config.sel, dtype=torch.float64), persistent=False)

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        rows = graph.neighbor_lists[ONLY_LIST]
        assert rows.neighbor_type is not None
        per_row = self.sum_edges(graph) if edge_sums is None else edge_sums
        at_zero = self._through_every_net(per_row.new_zeros(1)).squeeze(1)
        n_edges = rows.live.to(per_row.dtype).sum(1, keepdim=True)
        from_edges = per_row - n_edges * take(at_zero, rows.neighbor_type)
        # (centre types, neighbour types, channels)
        per_empty_slot = self._through_every_net(self.environment.empty_slot()).transpose(0, 1) - at_zero
        total = (
            (self.slots[:, None] * at_zero).sum(0)
            + sum_rows(from_edges, rows, graph.atype.shape[0])
            + (rows.empty[..., None] * take(per_empty_slot, graph.atype)).sum(1)
        )
        return total / (_RADIAL_DIVISOR * self.capacity(ONLY_LIST))

    def sum_edges(self, graph: Graph) -> Tensor:
        rows = graph.neighbor_lists[ONLY_LIST]
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        s = self.environment(rows, graph.atype).s
        live = rows.live.to(s.dtype)[:, None]
        if graph.grid is None:
            per_row = live @ self.nets(s[..., None], RowGroups(rows.neighbor_type, rows.group_sizes))
        else:
            projected = Table(self.environment, graph.grid).project(live, s)
            per_row = grouped_matmul(projected, self.series(graph.grid), rows.group_sizes, False)
        return per_row.squeeze(1)

    def series(self, grid: Grid) -> Tensor:
        table = Table(self.environment, grid)
        return table.coefficients(self._through_every_net(table.points()))

    def compensate_widening(self, narrow: Self) -> OutputCorrection:
        """Return the correction that takes back the terms of the new empty slots, and the larger divisor."""
        new_slots = self.slots - narrow.slots
        # (neighbour types, centre types, channels)
        per_slot = self._through_every_net(self.environment.empty_slot())
        added = (new_slots[:, None, None] * per_slot).sum(0) / (_RADIAL_DIVISOR * self.capacity(ONLY_LIST))
        ratio = self.capacity_ratio(narrow, ONLY_LIST)
        return OutputCorrection(self.channels, ratio, shift=-ratio * added)

    def _through_every_net(self, s: Tensor) -> Tensor:
        """Map (values,) to (neighbour types, values, channels)."""
        return self.nets(s[:, None].expand(self.tabulated_nets, -1, 1))
