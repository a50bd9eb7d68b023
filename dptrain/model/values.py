"""The *values* that a model can give in place of an energy, and the readouts that make them.

A value is a dipole, a polarisability, a density of states or a property. Each atom has one, and a frame has
their sum or, for an intensive property, their mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dptrain.config.fitting.values import PolarFittingConfig, PropertyFittingConfig, ValueFittingConfig
from dptrain.config.model import ModelConfig
from dptrain.graph.structure import Floats, Ints
from dptrain.model.layers import take


class AtomValues(NamedTuple):
    """The counterpart of `AtomTerms` for a model of a value.

    Attributes:
        value: (atoms, ...) in the order of the graph's atoms, and 0 for the excluded types.
    """

    value: Tensor


@dataclass(frozen=True)
class Values:
    """The results of a model of a value, in the unit of its labels.

    Each has a leading frame axis if `coord` had one.

    Attributes:
        value: That of the frame: (3,) for a dipole, (3, 3) for a polarisability, and else (width,).
        atom_value: (atoms, ...) those of its atoms.
        selected: (atoms,) false for the atoms of excluded types, whose values are 0.
        descriptor: (atoms, channels), if asked for.
    """

    value: Floats
    atom_value: Floats
    selected: NDArray[np.bool_]
    descriptor: Floats | None = None

    @classmethod
    def of_atoms(cls, config: ModelConfig, atom_value: Floats, atype: Ints) -> "Values":
        """Return the results of one frame."""
        observable = config.fitting_net.observable
        assert observable is not None
        selected = ~np.isin(atype, config.atom_exclude_types)
        divisor = max(selected.sum(), 1) if observable.is_averaged else 1
        return cls(atom_value.sum(0) / divisor, atom_value, selected)


class Readout(nn.Module):
    """Adds the bias to a net's outputs, which is all that a density of states needs.

    Attributes:
        shape: That of an atom's value.
        width: The number of its components, and of those of a type's bias.
        n_inputs: The number of the net's outputs.
    """

    def __init__(self, config: ValueFittingConfig, n_types: int, vector_channels: int) -> None:
        super().__init__()
        self.shape = config.observable.of_atom.shape
        self.width = math.prod(self.shape)
        self.n_inputs = self.width

    def forward(self, out: Tensor, vectors: Tensor | None, bias: Tensor, atype: Tensor) -> Tensor:
        """Return the values, (atoms, ...) in float64.

        Args:
            out: (atoms, n_inputs) from the net.
            vectors: (atoms, 3, vector_channels) from the descriptor, for a tensor.
            bias: (atoms, width) that of each atom's type.
        """
        return out.double() + bias

    def bias_for(self, shift: Tensor) -> Tensor:
        """Return the change of the bias, (types, width), that moves the values of each type by `shift`."""
        return shift


class DipoleReadout(Readout):
    """The sum of an atom's vectors, weighted by the net. A bias would not turn with the structure."""

    def __init__(self, config: ValueFittingConfig, n_types: int, vector_channels: int) -> None:
        super().__init__(config, n_types, vector_channels)
        self.n_inputs = vector_channels

    def forward(self, out: Tensor, vectors: Tensor | None, bias: Tensor, atype: Tensor) -> Tensor:
        assert vectors is not None
        return (vectors.to(out.dtype) * out[:, None]).sum(2).double()


class PolarReadout(Readout):
    """The tensor V M Vᵀ of an atom's vectors V and a symmetric M from the net, and an isotropic bias.

    Attributes:
        scale: (types,) multiplies both.
    """

    scale: Tensor

    def __init__(self, config: PolarFittingConfig, n_types: int, vector_channels: int) -> None:
        super().__init__(config, n_types, vector_channels)
        self._config = config
        self.n_inputs = vector_channels if config.fit_diag else vector_channels**2
        scale = torch.tensor(config.scale, dtype=torch.float64).expand(n_types).contiguous()
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, out: Tensor, vectors: Tensor | None, bias: Tensor, atype: Tensor) -> Tensor:
        assert vectors is not None
        vectors = vectors.to(out.dtype)
        if self._config.fit_diag:
            weighted = vectors * out[:, None]
        else:
            weighted = vectors @ out.unflatten(1, (vectors.shape[2], -1))
        product = (weighted @ vectors.mT).double()
        tensor = (product + product.mT) / 2
        if self._config.shift_diag:
            identity = torch.eye(3, dtype=bias.dtype, device=bias.device)
            tensor = tensor + (bias * identity.flatten()).sum(1)[:, None, None] * identity / 3
        return tensor * take(self.scale, atype)[:, None, None]

    def bias_for(self, shift: Tensor) -> Tensor:
        return shift / self.scale[:, None]


class PropertyReadout(Readout):
    """Takes the net's outputs for standard deviations from the bias.

    Attributes:
        spread: (width,) the standard deviation of the training data.
    """

    spread: Tensor

    def __init__(self, config: PropertyFittingConfig, n_types: int, vector_channels: int) -> None:
        super().__init__(config, n_types, vector_channels)
        self.register_buffer("spread", torch.ones(self.width, dtype=torch.float64))

    def forward(self, out: Tensor, vectors: Tensor | None, bias: Tensor, atype: Tensor) -> Tensor:
        return out.double() * self.spread + bias


# By the `type` of the fitting net; each takes its config, the number of types and the number of vectors.
READOUTS: dict[str, Callable[[Any, int, int], Readout]] = {
    "dipole": DipoleReadout,
    "polar": PolarReadout,
    "dos": Readout,
    "property": PropertyReadout,
}
