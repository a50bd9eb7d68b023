"""The hybrid descriptor, which joins the outputs of others, and a pair table in the form of a descriptor."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.hybrid import HybridConfig, PairTableConfig
from dptrain.config.sel import capacity
from dptrain.graph.graph import Graph, Grid, ListSpec
from dptrain.model.descriptors.base import ONLY_LIST, Descriptor, Part, describe
from dptrain.model.environment import Ghosts
from dptrain.model.pair_table import PairTable
from dptrain.model.zbl import Bridge


class PairEnergy(Descriptor):
    """A part of a linear model. Its one channel is an atom's energy from a table of pairs."""

    knows_types = False
    capacity_power = 0

    def __init__(self, config: PairTableConfig, n_types: int) -> None:
        super().__init__()
        self.config = config
        self.neighbor_lists = {ONLY_LIST: ListSpec(config.rcut, capacity(config.sel))}
        self.channels = 1
        self.table = PairTable(config.tab_file, n_types, config.rcut)

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return self.table(graph, ghosts)[:, None]

    def compensate_widening(self, narrow: "PairEnergy") -> None:
        return None


class Hybrid(Descriptor):
    """The outputs of its members, side by side. Each has its own lists and its own precision.

    Args:
        shares_list: Whether DeePMD-kit deals the members their neighbours from one list, as in a hybrid, and
            not from a list for each, as in a linear model.
    """

    def __init__(self, config: HybridConfig, members: Sequence[Descriptor], *, shares_list: bool) -> None:
        super().__init__()
        self.config = config
        self.members = nn.ModuleList(members)
        pool = _shared_capacity(members) if shares_list else None
        lists = {}
        for (prefix, options), member in zip(config.parts().items(), members, strict=True):
            silent_pairs = tuple((first, second) for first, second in options.exclude_types)
            for name, spec in member.neighbor_lists.items():
                lists[prefix + name] = replace(spec, part=prefix, silent_pairs=silent_pairs, pool=pool)
            self.extras |= member.extras
        self.neighbor_lists = {name: lists[name] for name in config.neighbor_lists()}
        self.channels = sum(member.channels for member in members)
        self.vector_channels = sum(member.vector_channels for member in members)
        self.exchanges = sum(member.exchanges for member in members)
        self.tabulated_nets = sum(member.tabulated_nets for member in members)
        self.knows_types = any(member.knows_types for member in members)
        self.table_has_no_reach = all(member.table_has_no_reach for member in self._tabulated())
        self.has_bfloat16_form = any(member.has_bfloat16_form for member in members)
        self.reads_present_types = any(member.reads_present_types for member in members)

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        return describe(self, graph, ghosts, None)[0]

    def parts(self) -> list[Part]:
        members = (member for member in self.members if isinstance(member, Descriptor))
        return [
            Part(member, prefix, getattr(torch, options.precision))
            for (prefix, options), member in zip(self.config.parts().items(), members, strict=True)
        ]

    def reads_first_type(self) -> bool:
        return any(part.descriptor.reads_first_type() for part in self.parts())

    def table_tail(self, grid: Grid) -> Tensor:
        return torch.stack([member.table_tail(grid).double() for member in self._tabulated()]).max()

    def table_error(self, grid: Grid, finer: Grid) -> Tensor:
        return torch.stack([member.table_error(grid, finer).double() for member in self._tabulated()]).max()

    def frozen_buffers(self, grid: Grid | None) -> dict[str, Tensor]:
        return {
            f"members.{index}.{name}": tensor
            for index, part in enumerate(self.parts())
            for name, tensor in part.descriptor.frozen_buffers(grid).items()
        }

    def yield_to(self, bridge: Bridge) -> None:
        for part in self.parts():
            part.descriptor.yield_to(bridge)

    def _tabulated(self) -> list[Descriptor]:
        return [part.descriptor for part in self.parts() if part.descriptor.tabulated_nets]


def _shared_capacity(members: Sequence[Descriptor]) -> int:
    """Return the number of slots in the list from which DeePMD-kit serves all members of a hybrid."""
    main_lists = [next(iter(member.neighbor_lists.values())) for member in members]
    by_type = [spec.sel for spec in main_lists if isinstance(spec.sel, tuple)]
    if len(by_type) < len(main_lists):
        return max(spec.capacity for spec in main_lists)
    return sum(map(max, zip(*by_type, strict=True)))
