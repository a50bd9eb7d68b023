"""se_e2_a: an embedding net for each neighbour type, or each pair of types."""

from torch import Tensor

from dptrain.config.descriptors.se_e2_a import SeE2AConfig
from dptrain.graph.graph import Graph
from dptrain.graph.grid import Grid
from dptrain.graph.spec import ListSpec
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
