"""The base class of the descriptors, and the operations on moments that several of them use.

An atom's *moment*, (components, channels), is the sum over its edges of the environment matrix times the
embedding. Its first component is the radial one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from dptrain.graph.graph import BLOCK, ExtraInput, Graph, Grid, ListSpec
from dptrain.model.descriptors.widening import NotExactError, OutputCorrection
from dptrain.model.environment import Ghosts
from dptrain.model.zbl import Bridge

# The name of the list in a descriptor that has only one.
ONLY_LIST = "sel"


class Part(NamedTuple):
    """One of the descriptors that a hybrid joins. Any other descriptor is its own only part.

    Attributes:
        prefix: The start of the names that its lists have in the whole graph.
        dtype: That of its weights, if the whole graph may have another.
    """

    descriptor: "Descriptor"
    prefix: str = ""
    dtype: torch.dtype | None = None

    def view(self, graph: Graph) -> Graph:
        """Return the graph as the part would have it alone."""
        if not self.prefix:
            return graph
        neighbor_lists = {
            name.removeprefix(self.prefix): rows._replace(vector=rows.vector.to(self.dtype))
            for name, rows in graph.neighbor_lists.items()
            if name.startswith(self.prefix)
        }
        return graph._replace(neighbor_lists=neighbor_lists)


class Descriptor(nn.Module):
    """Maps a `Graph` to (atoms, channels). It is built in float64 and converted afterwards.

    Attributes:
        config: Its section of the input.
        neighbor_lists: The lists that it reads, with the names and in the order of its config's.
        extras: The inputs that it reads beside the geometry.
        channels: Width of the output.
        vector_channels: How many vectors `equivariant` gives each atom.
        knows_types: Whether the output tells the centre's type, so that one fitting net serves all. Such a
            descriptor has an embedding named `types`.
        shared_with_types: The modules that tasks have in common if they share only the type embedding.
        exchanges: How many times a forward pass calls `with_ghosts`.
        tabulated_nets: How many functions a graph's table would stand in for; 0 if it would be ignored.
        table_has_no_reach: Whether its table covers every distance, so that the exact form is never needed.
        has_bfloat16_form: Whether training on a GPU is to set `Graph.in_bfloat16`.
        reads_present_types: Whether a batch is to have `Graph.present_types`.
        capacity_power: With a capacity for each type, the power of their sum that divides the output.
        widening_keeps_vectors: Whether `compensate_widening` restores the vectors too, where the output needs
            no correction.
    """

    config: Any
    neighbor_lists: dict[str, ListSpec]
    channels: int
    vector_channels = 0
    knows_types = True
    shared_with_types: tuple[str, ...] = ("types",)
    exchanges = 0
    tabulated_nets = 0
    table_has_no_reach = False
    has_bfloat16_form = False
    reads_present_types = False
    capacity_power = 2
    widening_keeps_vectors = False

    def __init__(self) -> None:
        super().__init__()
        self.extras: dict[str, ExtraInput] = {}

    def forward(self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None) -> Tensor:
        """Return the descriptors, (atoms, channels).

        Args:
            ghosts: None if every neighbour is an atom of the graph.
            edge_sums: The result of `sum_edges`, from a caller that has chosen between the table and the
                exact form itself.
        """
        raise NotImplementedError

    def equivariant(
        self, graph: Graph, ghosts: Ghosts | None = None, edge_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return what `forward` does, and (atoms, 3, vector_channels) vectors that turn with the atoms."""
        raise NotImplementedError

    def parts(self) -> list[Part]:
        """Return the descriptors whose outputs make up this one's, in their order."""
        return [Part(self)]

    def capacity(self, list_name: str) -> int:
        """Return the number of slots that DeePMD-kit gives an atom in one of the lists."""
        return self.neighbor_lists[list_name].capacity

    def sum_edges(self, graph: Graph) -> Tensor:
        """Return the sums over the embeddings of the edges, for each atom or for each row.

        This is the only part that depends on the graph's table. It reads the main list alone, and no
        features of other atoms.
        """
        raise NotImplementedError

    def reads_first_type(self) -> bool:
        """Tell whether the output, with the present statistics, depends on `Graph.first_type`."""
        return False

    def series(self, grid: Grid) -> Tensor:
        """Return the coefficients, (tabulated_nets, points, channels), that stand in for the nets."""
        raise NotImplementedError

    def table_tail(self, grid: Grid) -> Tensor:
        """Return the relative size of a table's last coefficients, for the worst of all nets, used or not."""
        series = self.series(grid)
        return (series[:, -BLOCK:].norm(dim=(1, 2)) / series.norm(dim=(1, 2))).max()

    def table_error(self, grid: Grid, finer: Grid) -> Tensor:
        """Return a bound on the relative error of the worst net, over the whole range of a table.

        The series on the finer grid is taken as exact. No polynomial of a series exceeds 1, so the
        differences of the coefficients add up to a bound.
        """
        coarse = self.series(grid).double()
        fine = self.series(finer).double()
        difference = fine - nn.functional.pad(coarse, (0, 0, 0, fine.shape[1] - coarse.shape[1]))
        return (difference.norm(dim=2).sum(1) / fine.norm(dim=2).sum(1).clamp(min=1e-300)).max()

    def frozen_buffers(self, grid: Grid | None) -> dict[str, Tensor]:
        """Return, by their names, values for buffers that spare work once the weights no longer change.

        Their shapes do not depend on the size of the grid.
        """
        return {}

    def calibrated_scale(self) -> float:
        """Return the size that the data is to give the outputs of its `Calibration`, if it has one."""
        return 1.0

    def yield_to(self, bridge: Bridge) -> None:
        """Leave close pairs to an added repulsion from now on. Most descriptors go on seeing them."""

    def compensate_widening(self, narrow: Self) -> OutputCorrection | None:
        """Change the weights, which are those of `narrow`, so that the larger capacities change no result.

        Returns:
            The correction that the output still needs, if any.

        Raises:
            NotExactError: If no weights can make up for the capacities.
        """
        raise NotExactError("dptrain has no rule for this descriptor")

    def capacity_ratio(self, narrow: Self, list_name: str) -> float:
        """Return how many times the slots of `narrow` this descriptor has in one of the lists."""
        return self.capacity(list_name) / narrow.capacity(list_name)


def describe(
    descriptor: Descriptor,
    graph: Graph,
    ghosts: Ghosts | None,
    edge_sums: Sequence[Tensor | None] | None,
    *,
    with_vectors: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run the parts of a descriptor, and join their outputs and, if asked, their vectors.

    Args:
        edge_sums: That argument of `Descriptor.forward` for each part.
    """
    parts = descriptor.parts()
    outputs = []
    vectors = []
    for part, sums in zip(parts, edge_sums or [None] * len(parts), strict=True):
        if with_vectors and part.descriptor.vector_channels:
            output, own_vectors = part.descriptor.equivariant(part.view(graph), ghosts, sums)
            vectors.append(own_vectors)
        else:
            output = part.descriptor(part.view(graph), ghosts, sums)
        outputs.append(output)
    return _joined(outputs), _joined(vectors) if with_vectors else None


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, -1)


def invariants(moment: Tensor, axis_neuron: int) -> Tensor:
    """Contract (atoms, components, channels) with its own leading channels; those run fastest."""
    return (moment.mT @ moment[..., :axis_neuron]).flatten(1)


def add_to_radial(moment: Tensor, term: Tensor) -> Tensor:
    """Add (atoms, channels) to the first component of (atoms, components, channels)."""
    return moment + nn.functional.pad(term[:, None], (0, 0, 0, moment.shape[1] - 1))
