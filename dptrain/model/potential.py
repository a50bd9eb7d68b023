"""The whole model: a descriptor, a fitting net, a bias for each type, and any added terms or readout."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.config.descriptors.hybrid import HybridConfig
from dptrain.config.fitting.energy import FittingBase
from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.model import ModelConfig
from dptrain.graph.graph import SIZES, Graph, GraphSpec, TypePairs
from dptrain.model.core import RepulsiveCore
from dptrain.model.declarations import DeclaringModule, TypeAxis
from dptrain.model.descriptors import DESCRIPTORS
from dptrain.model.descriptors.base import Descriptor, describe
from dptrain.model.descriptors.hybrid import Hybrid
from dptrain.model.environment import Ghosts
from dptrain.model.fitting import Fitting, LinearFitting, make_fitting
from dptrain.model.forces import AtomTerms, EnergyFunction, differentiate
from dptrain.model.layers import take
from dptrain.model.pair_table import PairTable, ShortRange
from dptrain.model.values import READOUTS, AtomValues, Readout
from dptrain.model.zbl import ZBL, Bridge

# A table that would have to stay below this many points is not begun.
_LEAST_LIMIT = 64


class Reader(NamedTuple):
    """The fitting net that reads a part of the descriptor, and where that part begins in its input."""

    net: Fitting
    start: int


class Potential(DeclaringModule):
    """The model that `config` describes, with fresh weights and neutral statistics.

    Attributes:
        bias: (types,) in eV, always in float64: it can be a million times the errors that matter. A model of
            a value has (types, width).
        counted: (types,) false for the types whose atoms have no energy or value.
        readout: Makes a value of the fitting net's outputs. It is None in an energy model.
        short_range: The table that takes the place of the learned energies at short range, or None.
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
        self.descriptor = _make_descriptor(config)
        self.readout = None
        if config.fitting_net.observable is not None:
            make_readout = READOUTS[config.fitting_net.type]
            self.readout = make_readout(config.fitting_net, n_types, self.descriptor.vector_channels)
        n_outputs = None if self.readout is None else self.readout.n_inputs
        self.fitting = _make_fitting(config, self.descriptor, n_outputs)
        dtype = getattr(torch, config.descriptor.precision)

        bias_shape = (n_types,) if self.readout is None else (n_types, self.readout.width)
        self.register_buffer("bias", torch.zeros(bias_shape, dtype=torch.float64))
        self.type_axes = {"bias": TypeAxis(n_types)}
        counted = [index not in config.atom_exclude_types for index in range(n_types)]
        self.register_buffer("counted", torch.tensor(counted), persistent=False)
        self.repulsion = None
        if config.bridging_method is not None:
            # DeePMD-kit cuts the repulsion off, and has it only for DPA4.
            fade_end = None if config.descriptor.type == "dpa4" else config.cutoff
            self.repulsion = ZBL(config.type_map, self.counted, fade_end)
            self.descriptor.yield_to(Bridge(config.bridging_r_inner, config.bridging_r_outer))
        self.short_range = None if config.use_srtab is None else ShortRange(config)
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
            idle_types=() if self.readout is None else tuple(config.atom_exclude_types),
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

    @property
    def ignores_idle_edges(self) -> bool:
        """Whether some types have no value, and no messages carry what their atoms see to the others."""
        return bool(self.graph_spec.idle_types) and not self.descriptor.exchanges

    @property
    def fitting_nets(self) -> list[Fitting]:
        """The fitting net, or all those of a linear model."""
        return [module for module in self.fitting.modules() if isinstance(module, Fitting)]

    @property
    def pair_tables(self) -> list[PairTable]:
        return [module for module in self.modules() if isinstance(module, PairTable)]

    def limits_of_tables(self) -> str:
        """Return a sentence for each pair table, with a space before it, for a result that is not finite."""
        return "".join(
            f" The pair table {table.file} has no energy below {float(table.start):g} Å."
            for table in self.pair_tables
        )

    def reader_of(self, part: int) -> Reader | None:
        """Return what reads one of the descriptor's parts, or None if that part is an energy already."""
        if isinstance(self.fitting, LinearFitting):
            net = self.fitting.net_of(part)
            return None if net is None else Reader(net, 0)
        return Reader(self.fitting, sum(each.descriptor.channels for each in self.descriptor.parts()[:part]))

    def as_seen(self, graph: Graph, ghosts: Ghosts | None) -> Graph:
        """Return the graph that the descriptor gets, which differs only where a repulsive core acts."""
        return graph if self.core is None or graph.without_core else self.core.as_seen(graph, ghosts)

    def forward(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Sequence[Tensor | None] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the energies, (atoms,) in eV and float64, and the descriptors, (atoms, channels).

        A model of a value returns those, (atoms, ...), in place of the energies.
        `describe` explains the arguments. The `edge_sums` are those of `as_seen`.
        """
        seen = self.as_seen(graph, ghosts)
        with_vectors = self.config.fitting_net.reads_vectors
        descriptor, vectors = describe(self.descriptor, seen, ghosts, edge_sums, with_vectors=with_vectors)
        if self.readout is not None:
            return self._values(self.readout, descriptor, vectors, graph), descriptor

        energy = self.fitting(descriptor, graph).double()
        bias = take(self.bias, graph.atype)
        if self.core is not None and not graph.without_core:
            energy = self.core(energy, graph, seen, ghosts)
        if self.short_range is not None:
            energy = self.short_range(energy, bias, graph, ghosts)
        energy = energy + bias
        if self.repulsion is not None:
            energy = energy + self.repulsion(graph, ghosts)
        return energy * take(self.counted, graph.atype), descriptor

    def _values(self, readout: Readout, descriptor: Tensor, vectors: Tensor | None, graph: Graph) -> Tensor:
        """Return the value of each atom. The fitting net passes over the atoms that are not `selected`."""
        if graph.selected is not None:
            own_vectors = None if vectors is None else take(vectors, graph.selected)
            own = self._values(readout, take(descriptor, graph.selected), own_vectors, graph.of_selected())
            return own.new_zeros(graph.atype.shape[0], *readout.shape).index_add(0, graph.selected, own)
        value = readout(self.fitting(descriptor, graph), vectors, take(self.bias, graph.atype), graph.atype)
        return value * take(self.counted, graph.atype).view(-1, *(1 for _ in readout.shape))

    def atom_terms(
        self, graph: Graph, *, training: bool = False, stand_in: EnergyFunction | None = None
    ) -> AtomTerms | AtomValues:
        """Return all results for each atom. With `training`, they can be differentiated by the weights.

        Args:
            stand_in: Is called in place of the model, which a trace does to pass the weights as arguments.
        """
        if self.readout is None:
            return differentiate(stand_in or self, graph, training=training)
        with torch.set_grad_enabled(training):
            return AtomValues((stand_in or self)(graph)[0])

    def as_terms(self, tensors: Iterable[Tensor]) -> AtomTerms | AtomValues:
        """Return a result of `atom_terms`, given its fields."""
        return AtomTerms(*tensors) if self.readout is None else AtomValues(*tensors)


def most_points(model: Potential, edges_per_batch: float) -> int:
    """Return the size up to which a table is faster than the nets, or 0 if batches are too small for one."""
    n_nets = model.descriptor.tabulated_nets
    limit = min(SIZES[-1], int(edges_per_batch / (3 * n_nets))) if n_nets else 0
    return limit if limit >= _LEAST_LIMIT else 0


def _make_descriptor(config: ModelConfig) -> Descriptor:
    """Return a fresh descriptor, in its precision."""

    def make(options: Any, stream: int) -> Descriptor:
        with _seeded(options.seed, stream):
            part = DESCRIPTORS[options.type](options, len(config.type_map))
        if not (options.trainable and config.descriptor.trainable):
            part.requires_grad_(False)
        return part.to(getattr(torch, options.precision))

    if not isinstance(config.descriptor, HybridConfig):
        return make(config.descriptor, stream=0)
    members = [make(options, stream=2 * index) for index, options in enumerate(config.descriptor.list)]
    return Hybrid(config.descriptor, members, shares_list=config.fitting_net.type != "linear")


def _make_fitting(
    config: ModelConfig, descriptor: Descriptor, n_outputs: int | None
) -> Fitting | LinearFitting:
    """Return a fresh fitting for the descriptor, in its precision."""

    def make(options: FittingBase, read: Descriptor, stream: int) -> Fitting:
        with _seeded(options.seed, stream):
            net = make_fitting(
                options,
                read.channels,
                len(config.type_map),
                per_type=not read.knows_types,
                n_outputs=n_outputs,
            )
        net.head.w.data *= config.initial_output_scale
        return net.to(getattr(torch, options.precision))

    options = config.fitting_net
    if not isinstance(options, LinearFittingConfig):
        return make(options, descriptor, stream=1)
    parts = [part.descriptor for part in descriptor.parts()]
    nets = [
        None if net is None else make(net, parts[index], stream=2 * index + 1)
        for index, net in enumerate(options.nets)
    ]
    fitting = LinearFitting(nets, [part.channels for part in parts], options.weights)
    return fitting if options.trainable else fitting.requires_grad_(False)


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
