"""What a module declares about its own tensors: which run over the atom types, and which are matrices.

Fine-tuning to other elements and the Muon optimiser ask for these declarations, so they need to know no
class of module.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from dptrain.graph.graph import pair_index


@dataclass(frozen=True)
class TypeAxis:
    """The first axis of a tensor, if it has an entry for each type or for each ordered pair of types.

    Attributes:
        pairs: Whether the entries are pairs, ordered by their first type and then by their second.
        unordered: Whether a pair has one entry for both of its orders, at its `pair_index`.
        new_scale: Fine-tuning multiplies the fresh entries of types that it has not met by this.
    """

    n_types: int
    pairs: bool = False
    unordered: bool = False
    new_scale: float = 1.0

    @property
    def size(self) -> int:
        if self.unordered:
            return self.n_types * (self.n_types + 1) // 2
        return self.n_types**2 if self.pairs else self.n_types

    def entries(self, types: Tensor) -> Tensor:
        """Return the indices along the axis that belong to these types, or to the pairs among them."""
        if self.unordered:
            second, first = torch.tril_indices(len(types), len(types), device=types.device)
            return pair_index(types[first], types[second])
        return (types[:, None] * self.n_types + types).flatten() if self.pairs else types


class DeclaringModule(nn.Module):
    """A module that says what its own tensors are. Each of its submodules speaks for itself.

    A module needs this base if it has a tensor that runs over the types, or a parameter with two or more
    axes besides that of the types.

    Attributes:
        type_axes: The parameters and stored buffers whose first axis runs over the types, by name.
        matrices: The parameters whose last two axes are a linear map. Muon may update them.
        elementwise: The parameters of two or more axes that are no linear maps, and are left to Adam.
        decaying: The parameters that are left to Adam beside Muon, and still decay as the matrices do.
    """

    matrices: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[tuple[str, ...]] = ()
    decaying: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self.type_axes: dict[str, TypeAxis] = {}


class TypeMatch(NamedTuple):
    """The types that a model has in common with the source of its weights.

    Attributes:
        in_model, in_source: (common types,) their indices in the two models.
        same_type_map: Whether the two have the same types in the same order.
    """

    in_model: Tensor
    in_source: Tensor
    same_type_map: bool


@runtime_checkable
class TypeConverter(Protocol):
    """A module that converts itself, with its submodules, where picking entries of an axis would not do."""

    def copy_types(self, source: Self, match: TypeMatch) -> None:
        """Give the common types the results that they have in `source`."""

    def view_types(self, whole: Self, types: Tensor) -> None:
        """Compute from now on with the weights of `whole`, and only for these of its types."""


def type_axes_of(module: nn.Module) -> Mapping[str, TypeAxis]:
    """Return the type axes of a module's own tensors, by the tensors' names."""
    return module.type_axes if isinstance(module, DeclaringModule) else {}


def declared_decaying(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the parameters of a model that its modules list as `decaying`."""
    for module in model.modules():
        if isinstance(module, DeclaringModule):
            own = module.named_parameters(recurse=False)
            yield from (parameter for name, parameter in own if name in module.decaying)


def declared_matrices(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yield every parameter of a model that is a matrix, or a stack of matrices.

    Raises:
        TypeError: If a parameter has the axes of a matrix, and its module does not say whether it is one.
    """
    for path, module in model.named_modules():
        declarations = module if isinstance(module, DeclaringModule) else DeclaringModule
        for name, parameter in module.named_parameters(recurse=False):
            other_axes = parameter.dim() - int(name in type_axes_of(module))
            if name in declarations.matrices:
                yield parameter
            elif other_axes >= 2 and name not in (*declarations.elementwise, *declarations.decaying):
                raise TypeError(
                    f"{path}.{name} has the shape {tuple(parameter.shape)}, so {type(module).__name__} has "
                    "to be a DeclaringModule that lists it in `matrices` or in `elementwise`."
                )
