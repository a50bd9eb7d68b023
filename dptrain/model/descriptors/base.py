"""What every descriptor offers."""

from torch import Tensor, nn

from dptrain.graph.graph import ExtraInput, Grid, ListSpec


class Descriptor(nn.Module):
    """Maps a `Graph` to (atoms, channels). It is built in float64 and converted afterwards.

    Attributes:
        lists: The neighbour lists that it reads, the main one first.
        extras: The inputs that it reads beside the geometry.
        channels: Width of the output.
        knows_types: Whether the output tells the centre's type, so that one fitting net serves all.
        passes_messages: Whether an atom's output depends on edges of other atoms.
        tabulated_nets: How many functions a graph's table would stand in for; 0 if it would be ignored.
        capacity_power: With a capacity for each type, the power of their sum that divides the output.
    """

    lists: tuple[ListSpec, ...]
    channels: int
    knows_types = True
    passes_messages = False
    tabulated_nets = 0
    capacity_power = 2

    def __init__(self) -> None:
        super().__init__()
        self.extras: dict[str, ExtraInput] = {}

    def series(self, grid: Grid) -> Tensor:
        """(tabulated_nets, points, channels): the coefficients that stand in for the nets on this grid."""
        raise NotImplementedError


def invariants(moment: Tensor, axis_neuron: int) -> Tensor:
    """Contract (atoms, components, channels) with its own leading channels; those run fastest."""
    return (moment.mT @ moment[..., :axis_neuron]).flatten(1)


def add_to_radial(moment: Tensor, term: Tensor) -> Tensor:
    """Add (atoms, channels) to the first component of (atoms, components, channels)."""
    return moment + nn.functional.pad(term[:, None], (0, 0, 0, moment.shape[1] - 1))
