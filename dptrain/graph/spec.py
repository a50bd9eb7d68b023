"""What a model asks of its graph."""

from dataclasses import dataclass

import torch

TypePairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class ListSpec:
    """One neighbour list.

    Attributes:
        rcut: Cutoff in Å.
        sel: The capacity, or one for each neighbour type.
        by_type: Whether a row holds neighbours of one type.
        open_cutoff: Whether a neighbour at exactly `rcut` is left out.
        angles: Whether its edges form angles.
    """

    rcut: float
    sel: int | tuple[int, ...]
    by_type: bool = False
    open_cutoff: bool = False
    angles: bool = False

    @property
    def capacity(self) -> int:
        return self.sel if isinstance(self.sel, int) else sum(self.sel)


@dataclass(frozen=True)
class Extra:
    """An input beside the geometry. `default` stands in where a structure has none."""

    width: int
    default: tuple[float, ...] | None = None


@dataclass(frozen=True)
class GraphSpec:
    """Everything that decides the graph of a batch.

    Attributes:
        lists: The main list, then its sub-lists.
        truncate: Whether the lists are cut at their capacity, as in DeePMD-kit.
        removed_pairs: Type pairs whose edges become empty slots.
        silent_pairs: Type pairs whose edges add nothing but still occupy a slot.
        extras: Those of `fparam`, `aparam` and `charge_spin` that the model reads.
        dtype: That of the edge vectors.
    """

    n_types: int
    lists: tuple[ListSpec, ...]
    truncate: bool
    removed_pairs: TypePairs
    silent_pairs: TypePairs
    extras: dict[str, Extra]
    dtype: torch.dtype
