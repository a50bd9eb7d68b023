"""What DPA4 and DPA4C share: the radial basis, its envelope, and the embeddings of types and charges."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from dptrain.config.descriptors.dpa4c import RadialBasisDescriptor
from dptrain.config.limits import MAX_CAPACITY
from dptrain.graph.graph import ExtraInput, ListSpec
from dptrain.graph.structure import CHARGES, SPINS
from dptrain.model.declarations import DeclaringModule, TypeMatch
from dptrain.model.descriptors.base import ONLY_LIST, Descriptor
from dptrain.model.descriptors.widening import OutputCorrection
from dptrain.model.layers import normal, take

# Added to the sum of the squares of an atom's weights, whose root then divides its sums over the neighbours.
LEAST_MASS = 0.25


def envelope(r: Tensor, rcut: float, exponent: int) -> Tensor:
    """Return a weight that falls from 1 at r = 0 to 0 at `rcut`, with three continuous derivatives.

    With x = r / rcut, it is (1 − x)⁴ times the first `exponent` terms of the series of (1 − x)⁻⁴.
    """
    rest = ((rcut - r) / rcut).clamp(min=0)
    x = 1 - rest
    series: Tensor | int = math.comb(exponent + 2, 3)
    for power in reversed(range(exponent - 1)):
        series = math.comb(power + 3, 3) + x * series
    square = rest * rest
    return square * square * series


class RadialBasis(nn.Module):
    """Expands distances in sin(ωr)/r or in Gaussians.

    Attributes:
        knots: (functions,) the frequencies ω in 1/Å, or the Gaussians' centres in Å.
    """

    def __init__(self, config: RadialBasisDescriptor) -> None:
        super().__init__()
        self._is_bessel = config.basis_type == "bessel"
        self._width = config.rcut / max(config.n_radial - 1, 1)
        index = torch.arange(config.n_radial, dtype=torch.float64)
        knots = (index + 1) * math.pi / config.rcut if self._is_bessel else index * self._width
        self.knots = nn.Parameter(knots)

    def forward(self, r: Tensor) -> Tensor:
        """Map distances above 0, (...), to (..., functions)."""
        r = r[..., None]
        if self._is_bessel:
            return torch.sin(r * self.knots) / r
        offset = (r - self.knots) / self._width
        return torch.exp(-0.5 * offset * offset)


class VectorTable(DeclaringModule):
    """A learned vector for each of some values."""

    elementwise = ("vectors",)

    def __init__(self, n_values: int, channels: int) -> None:
        super().__init__()
        self.vectors = normal(n_values, channels, std=1 / math.sqrt(n_values + channels))


class TypeTable(VectorTable):
    """A learned vector for each atom type. It is a `TypeConverter`.

    Attributes:
        chosen: In a view of some types only, their indices among the vectors.
    """

    chosen: Tensor | None

    def __init__(self, n_types: int, channels: int) -> None:
        super().__init__(n_types, channels)
        self.register_buffer("chosen", None, persistent=False)

    def forward(self) -> Tensor:
        """Return the vectors, (types, channels)."""
        return self.vectors if self.chosen is None else take(self.vectors, self.chosen)

    def copy_types(self, source: Self, match: TypeMatch) -> None:
        self.vectors[match.in_model] = source.vectors[match.in_source].to(self.vectors)

    def view_types(self, whole: Self, types: Tensor) -> None:
        self.vectors = whole.vectors
        self.chosen = types


class ChargeSpinTables(nn.Module):
    """A learned vector for each total charge, and one for each spin."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.charge = VectorTable(len(CHARGES), channels)
        self.spin = VectorTable(len(SPINS), channels)

    def forward(self, charge_spin: Tensor) -> Tensor:
        """Map (atoms, 2) to the two vectors side by side, (atoms, 2 · channels)."""
        charge, spin = charge_spin.long().unbind(1)
        return torch.cat(
            [take(self.charge.vectors, charge - CHARGES.start), take(self.spin.vectors, spin)], 1
        )


class UnlimitedDescriptor(Descriptor):
    """A descriptor on a radial basis, whose one list has room for every neighbour."""

    capacity_power = 0

    def __init__(self, config: RadialBasisDescriptor, n_types: int, channels: int, *, by_type: bool) -> None:
        super().__init__()
        self.neighbor_lists = {ONLY_LIST: ListSpec(config.rcut, MAX_CAPACITY, by_type=by_type)}
        self.types = TypeTable(n_types, channels)
        self.basis = RadialBasis(config)
        if config.add_chg_spin_ebd:
            default = None if config.default_chg_spin is None else tuple(config.default_chg_spin)
            self.extras["charge_spin"] = ExtraInput(2, default, is_whole=True)

    def compensate_widening(self, narrow: Self) -> OutputCorrection | None:
        return None
