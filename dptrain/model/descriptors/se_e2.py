"""se_e2_a and se_e2_r: an embedding net for each neighbour type, or each pair of types.

With a net N_t for each neighbour type and S slots in all, D = Σ_slots N_t(s) / 5S. A slot with an excluded
neighbour has s = 0. So every slot is first given N_t(0), and edges and empty slots add their difference.
"""

import torch
from torch import Tensor

from dptrain.config.descriptors.se_e2 import SeE2AConfig, SeE2RConfig
from dptrain.graph.graph import Graph, Grid, ListSpec
from dptrain.model.descriptors.base import Descriptor, add_to_radial, invariants
from dptrain.model.environment import Environment, at_centers, sum_rows
from dptrain.model.grouped import grouped_matmul
from dptrain.model.layers import Groups, Net, take
from dptrain.model.table import Table


class SeE2A(Descriptor):
    knows_types = False

    def __init__(self, config: SeE2AConfig, n_types: int) -> None:
        super().__init__()
        assert isinstance(config.sel, list), "sel must be resolved first"
        self.config, self.n_types = config, n_types
        self.lists = (ListSpec(config.rcut, tuple(config.sel), by_type=True),)
        self.channels = config.neuron[-1] * config.axis_neuron
        self.environment = Environment(
            n_types, config.rcut, config.rcut_smth, config.env_protection, zero_mean=config.set_davg_zero
        )
        # Stacked by neighbour type and, within that, by centre type.
        self.tabulated_nets = stack = n_types if config.type_one_side else n_types**2
        self.nets = Net(1, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=stack)

    def forward(self, graph: Graph) -> Tensor:
        (rows,) = graph.lists
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        net = rows.neighbor_type
        if not self.config.type_one_side:
            net = net * self.n_types + at_centers(rows, graph.atype)
        geometry = self.environment(rows, graph.atype)
        if graph.grid is None:
            per_row = geometry.matrix() @ self.nets(geometry.s[..., None], Groups(net, rows.group_sizes))
        else:
            projected = Table(self.environment, graph.grid).project(geometry.matrix(), geometry.s)
            per_row = grouped_matmul(projected, self.series(graph.grid), rows.group_sizes, False)
        moment = sum_rows(per_row, rows, graph.atype.shape[0])

        per_slot = take(self._empty_slot_terms(), graph.atype)
        moment = add_to_radial(moment, (rows.empty[..., None] * per_slot).sum(1))
        return invariants(moment / self.lists[0].capacity, self.config.axis_neuron)

    def series(self, grid: Grid) -> Tensor:
        table = Table(self.environment, grid)
        return table.coefficients(self.nets(table.points()[:, None].expand(self.tabulated_nets, -1, 1)))

    def _empty_slot_terms(self) -> Tensor:
        """(centre types, neighbour types, channels): what one empty slot adds to the radial moment."""
        n = self.n_types
        s = self.environment.empty_slot().expand(n, n)
        embedding = self.nets(s[..., None] if self.config.type_one_side else s.reshape(n * n, 1, 1))
        return (s[..., None] * embedding.reshape(n, n, -1)).transpose(0, 1)


_DIVISOR = 5


class SeE2R(Descriptor):
    knows_types = False
    capacity_power = 1

    slots: Tensor

    def __init__(self, config: SeE2RConfig, n_types: int) -> None:
        super().__init__()
        assert isinstance(config.sel, list), "sel must be resolved first"
        self.config, self.channels, self.tabulated_nets = config, config.neuron[-1], n_types
        self.lists = (ListSpec(config.rcut, tuple(config.sel), by_type=True),)
        self.environment = Environment(
            n_types,
            config.rcut,
            config.rcut_smth,
            config.env_protection,
            zero_mean=config.set_davg_zero,
            angular=False,
        )
        self.nets = Net(
            1, config.neuron, config.activation_function, resnet_dt=config.resnet_dt, stack=n_types
        )
        self.register_buffer("slots", torch.tensor(config.sel, dtype=torch.float64), persistent=False)

    def forward(self, graph: Graph) -> Tensor:
        (rows,) = graph.lists
        assert rows.neighbor_type is not None and rows.group_sizes is not None
        s = self.environment(rows, graph.atype).s
        live = rows.live.to(s.dtype)[:, None]
        if graph.grid is None:
            per_row = live @ self.nets(s[..., None], Groups(rows.neighbor_type, rows.group_sizes))
        else:
            projected = Table(self.environment, graph.grid).project(live, s)
            per_row = grouped_matmul(projected, self.series(graph.grid), rows.group_sizes, False)

        at_zero = self._of_each_net(s.new_zeros(1)).squeeze(1)
        edges = per_row.squeeze(1) - live.sum(2) * take(at_zero, rows.neighbor_type)
        # (centre types, neighbour types, channels)
        per_empty_slot = self._of_each_net(self.environment.empty_slot()).transpose(0, 1) - at_zero
        total = (
            (self.slots[:, None] * at_zero).sum(0)
            + sum_rows(edges, rows, graph.atype.shape[0])
            + (rows.empty[..., None] * take(per_empty_slot, graph.atype)).sum(1)
        )
        return total / (_DIVISOR * self.lists[0].capacity)

    def series(self, grid: Grid) -> Tensor:
        table = Table(self.environment, grid)
        return table.coefficients(self._of_each_net(table.points()))

    def _of_each_net(self, s: Tensor) -> Tensor:
        """From (values,) to (neighbour types, values, channels)."""
        return self.nets(s[:, None].expand(self.tabulated_nets, -1, 1))
