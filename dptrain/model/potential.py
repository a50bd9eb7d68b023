"""The whole model: a descriptor, a fitting net, an energy bias for each type, and perhaps a repulsion."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dptrain.config.model import ModelConfig
from dptrain.graph.graph import Graph, GraphSpec, TypePairs
from dptrain.model.core import RepulsiveCore
from dptrain.model.declarations import DeclaringModule, TypeAxis
from dptrain.model.descriptors import DESCRIPTORS
from dptrain.model.environment import Ghosts
from dptrain.model.fitting import make_fitting
from dptrain.model.layers import take
from dptrain.model.zbl import ZBL, Bridge


class Potential(DeclaringModule):
    """The model that `config` describes, with fresh weights and neutral statistics.

    Attributes:
        bias: (types,) in eV, always in float64: it can be a million times the errors that matter.
        counted: (types,) false for the types whose atoms have no energy.
        repulsion: The term that is added to the learned energies, or None.
        core: What takes the place of the learned energies beyond the limits of the data, or None.
        graph_spec: What the graphs that it takes must be built with.
    """

    bias: Tensor
    counted: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        n_types = len(config.type_map)
        with _seeded(config.descriptor.seed, stream=0):
            self.descriptor = DESCRIPTORS[config.descriptor.type](config.descriptor, n_types)
        with _seeded(config.fitting_net.seed, stream=1):
            self.fitting = make_fitting(
                config.fitting_net,
                self.descriptor.channels,
                n_types,
                per_type=not self.descriptor.knows_types,
            )
        self.fitting.head.w.data *= config.initial_output_scale
        dtype = getattr(torch, config.descriptor.precision)
        self.descriptor.to(dtype)
        self.fitting.to(getattr(torch, config.fitting_net.precision))
        if not config.descriptor.trainable:
            self.descriptor.requires_grad_(False)

        self.register_buffer("bias", torch.zeros(n_types, dtype=torch.float64))
        self.type_axes = {"bias": TypeAxis(n_types)}
        counted = [index not in config.atom_exclude_types for index in range(n_types)]
        self.register_buffer("counted", torch.tensor(counted), persistent=False)
        self.repulsion = None
        if config.bridging_method is not None:
            # DeePMD-kit cuts the repulsion off, and has it only for DPA4.
            fade_end = None if config.descriptor.type == "dpa4" else config.cutoff
            self.repulsion = ZBL(config.type_map, self.counted, fade_end)
            self.descriptor.yield_to(Bridge(config.bridging_r_inner, config.bridging_r_outer))
        self.core = None
        if config.repulsive_core:
            adds_zbl = self.repulsion is None
            self.core = RepulsiveCore(config.type_map, config.cutoff, self.counted, dtype, adds_zbl=adds_zbl)
        self.graph_spec = GraphSpec(
            n_types=n_types,
            neighbor_lists=self.descriptor.neighbor_lists,
            truncate=config.truncate_neighbors and config.has_capacity,
            removed_pairs=_pairs(config.pair_exclude_types),
            silent_pairs=_pairs(config.descriptor.exclude_types),
            extras=self.descriptor.extras | self.fitting.extras,
            dtype=dtype,
            lists_types=self.descriptor.reads_present_types,
        )

    @property
    def device(self) -> torch.device:
        return self.bias.device

    @property
    def obstacle_to_ranks(self) -> str | None:
        """Why the model cannot be right on several ranks of an MD engine, or None if it can."""
        if not self.descriptor.reads_first_type():
            return None
        return (
            "it was trained with set_davg_zero false, which makes its energy depend on the type of the "
            "frame's first atom, and a rank does not know that atom"
        )

    def as_seen(self, graph: Graph, ghosts: Ghosts | None) -> Graph:
        """Return the graph that the descriptor gets, which differs only where a repulsive core acts."""
        return graph if self.core is None or graph.without_core else self.core.as_seen(graph, ghosts)

    def forward(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the energies, (atoms,) in eV and float64, and the descriptors, (atoms, channels).

        `Descriptor.forward` describes the arguments. The `edge_sums` are those of `as_seen`.
        """
        seen = self.as_seen(graph, ghosts)
        descriptor = self.descriptor(seen, ghosts, edge_sums)
        energy = self.fitting(descriptor, graph).double()
        if self.core is not None and not graph.without_core:
            energy = self.core(energy, graph, seen, ghosts)
        energy = energy + take(self.bias, graph.atype)
        if self.repulsion is not None:
            energy = energy + self.repulsion(graph, ghosts)
        return energy * take(self.counted, graph.atype), descriptor


@contextmanager
def _seeded(seed: int | None, stream: int) -> Iterator[None]:
    """Draw weights from `seed`, or afresh if it is None, and leave the process's generator as it was.

    Inputs often give every part the same seed; `stream` keeps their draws apart.
    """
    with torch.random.fork_rng(devices=[]):
        state = np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1)
        torch.default_generator.manual_seed(int(state[0]))
        yield


def _pairs(pairs: Sequence[Sequence[int]]) -> TypePairs:
    return tuple((first, second) for first, second in pairs)
