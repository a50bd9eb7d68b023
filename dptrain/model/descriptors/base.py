"""The base class of the descriptors, and the operations on moments that several of them use.

An atom's *moment*, (components, channels), is the sum over its edges of the environment matrix times the
embedding. Its first component is the radial one.
"""

from typing import Self

from torch import Tensor, nn

from dptrain.graph.graph import BLOCK, ExtraInput, Graph, Grid, ListSpec
from dptrain.model.descriptors.widening import NotExactError, OutputCorrection
from dptrain.model.environment import Ghosts
from dptrain.model.zbl import Bridge

# The name of the list in a descriptor that has only one.
ONLY_LIST = "sel"


class Descriptor(nn.Module):
    """Maps a `Graph` to (atoms, channels). It is built in float64 and converted afterwards.

    Attributes:
        neighbor_lists: The lists that it reads, with the names and in the order of its config's.
        extras: The inputs that it reads beside the geometry.
        channels: Width of the output.
        knows_types: Whether the output tells the centre's type, so that one fitting net serves all. Such a
            descriptor has an embedding named `types`.
        shared_with_types: The modules that tasks have in common if they share only the type embedding.
        exchanges: How many times a forward pass calls `with_ghosts`.
        tabulated_nets: How many functions a graph's table would stand in for; 0 if it would be ignored.
        table_has_no_reach: Whether its table covers every distance, so that the exact form is never needed.
        has_bfloat16_form: Whether training on a GPU is to set `Graph.in_bfloat16`.
        reads_present_types: Whether a batch is to have `Graph.present_types`.
        capacity_power: With a capacity for each type, the power of their sum that divides the output.
    """

    neighbor_lists: dict[str, ListSpec]
    channels: int
    knows_types = True
    shared_with_types: tuple[str, ...] = ("types",)
    exchanges = 0
    tabulated_nets = 0
    table_has_no_reach = False
    has_bfloat16_form = False
    reads_present_types = False
    capacity_power = 2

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


def invariants(moment: Tensor, axis_neuron: int) -> Tensor:
    """Contract (atoms, components, channels) with its own leading channels; those run fastest."""
    return (moment.mT @ moment[..., :axis_neuron]).flatten(1)


def add_to_radial(moment: Tensor, term: Tensor) -> Tensor:
    """Add (atoms, channels) to the first component of (atoms, components, channels)."""
    return moment + nn.functional.pad(term[:, None], (0, 0, 0, moment.shape[1] - 1))
