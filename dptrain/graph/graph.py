"""The packed graph: the atoms and edges of any number of frames, as tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 8
SIZES = (24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384)
# A table reaches to this share of the shortest distance met, so that it is seldom outgrown.
REACH = 0.85


class Grid(NamedTuple):
    """Interpolation on [−1, 1] by the polynomials φ_k = T_{8i} T_j, where k = 8i + j and T is Chebyshev's.

    They span the same space as the T_k, at one multiplication each. All tensors are float64.

    Attributes:
        nodes: (points,) Chebyshev's nodes.
        fit: (points, points) from a function's values there to its coefficients.
        slope: (points, points) from those to the coefficients of its derivative.
        orders: (points / 8,) the numbers 8i.
        reach: (1,) the shortest distance that the table has to cover, in Å.
    """

    nodes: Tensor
    fit: Tensor
    slope: Tensor
    orders: Tensor
    reach: Tensor


@lru_cache(maxsize=4)
def make_grid(points: int, reach: float, device: torch.device) -> Grid:
    """`points` is a multiple of 8, from 16."""
    index = np.arange(points)
    angle = (index[:, None] + 0.5) * np.pi / points
    high, low = index - index % BLOCK, index % BLOCK
    fit = np.linalg.inv(np.cos(high * angle) * np.cos(low * angle))
    slopes = sum(n * np.sin(n * angle) for n in (high + low, high - low)) / (2 * np.sin(angle))
    slope = np.round(2 * fit @ slopes) / 2  # its entries are whole or half numbers
    arrays = np.cos(angle[:, 0]), fit, slope, index[::BLOCK], [reach]
    return Grid(
        *(torch.tensor(np.ascontiguousarray(each), dtype=torch.float64, device=device) for each in arrays)
    )


# Tracing takes a size of 0 or 1 for a constant, so every axis that varies is padded to this.
MIN_SIZE = 2

_VARYING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("neighbor", "live", "fit", "slope"), (0, 1)),
    **{"vector": (0, 2), "group_sizes": (), "reach": ()},
}


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without waiting for it, which takes pinned memory."""
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda" and tensor.is_cpu
        else tensor.to(device)
    )


class Rows(NamedTuple):
    """A neighbour list, as rows of equal width whose spare slots are dead.

    Either row i holds the edges of atom i, or the list is *by type*: a row holds edges of one centre to
    one neighbour type, an atom has as many rows as it needs, and the rows are sorted by neighbour type
    and then by centre. A list that forms *angles* also gives an atom as many rows as it needs, at a fixed
    small width, and each pair of rows with one centre is a tile of width × width angles.

    Attributes:
        vector: (rows, 3, width) from centre to neighbour in Å; beyond the cutoff in dead slots. With the
            components last, the compiler could not vectorise the geometry.
        neighbor: (rows, width) index of the neighbour in the home cell.
        live: (rows, width) false in dead slots.
        empty: (atoms, 1), or (atoms, types) with a capacity per type: how many slots DeePMD-kit would
            leave empty. Negative where an atom has more neighbours than that.
        center: (rows,) the atom of each row, unless it is atom i for row i.
        neighbor_type: (rows,) by type only.
        group_sizes: (types²,) rows per neighbour type and centre type, by type only.
        link: (rows, width) each edge's place in the flattened main list, with angles only.
        first, second: (tiles,) the two rows of each tile, with angles only.
    """

    vector: Tensor
    neighbor: Tensor
    live: Tensor
    empty: Tensor
    center: Tensor | None = None
    neighbor_type: Tensor | None = None
    group_sizes: Tensor | None = None
    link: Tensor | None = None
    first: Tensor | None = None
    second: Tensor | None = None


class Graph(NamedTuple):
    """Atoms, sorted by type, and their neighbour lists. It has no frame axis.

    Attributes:
        atype: (atoms,)
        first_type: (atoms,) the type of the first atom of each atom's frame.
        group_sizes: (types,) atoms per type.
        fparam, aparam, charge_spin: (atoms, width), where the model reads them.
        grid: If present, a model that can tabulate its embedding does so, on this grid.
    """

    lists: tuple[Rows, ...]
    atype: Tensor
    first_type: Tensor
    group_sizes: Tensor
    fparam: Tensor | None = None
    aparam: Tensor | None = None
    charge_spin: Tensor | None = None
    grid: Grid | None = None

    def flatten(self) -> dict[str, Tensor]:
        """Name every tensor. For one model, the names and their order never change."""
        named = {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}
        for group, part in (*enumerate(self.lists), ("grid", self.grid)):
            if part is not None:
                named |= {
                    f"{group}.{name}": value for name, value in part._asdict().items() if value is not None
                }
        return named

    @classmethod
    def unflatten(cls, named: Mapping[str, Tensor]) -> "Graph":
        groups: dict[str, dict[str, Tensor]] = {}
        for path, tensor in named.items():
            group, _, name = path.rpartition(".")
            groups.setdefault(group, {})[name] = tensor
        own, grid = groups.pop(""), groups.pop("grid", None)
        lists = tuple(Rows(**fields) for fields in groups.values())
        return cls(lists, grid=Grid(**grid) if grid else None, **own)

    def varying_axes(self) -> list[tuple[int, ...]]:
        """For each tensor of `flatten`, the axes that change size from batch to batch."""
        tiled = {str(index) for index, rows in enumerate(self.lists) if rows.first is not None}
        paths = (name.rpartition(".") for name in self.flatten())
        return [(0,) if group in tiled else _VARYING.get(name, (0,)) for group, _, name in paths]

    def with_vectors(self, vectors: Sequence[Tensor]) -> "Graph":
        lists = (rows._replace(vector=vector) for rows, vector in zip(self.lists, vectors, strict=True))
        return self._replace(lists=tuple(lists))

    def with_table(self, points: int, reach: float) -> "Graph":
        return self._replace(grid=make_grid(points, reach, self.atype.device))

    def to(self, device: torch.device) -> "Graph":
        # Group sizes steer a loop on the host; on a device, reading them would stall it.
        return Graph.unflatten(
            {
                name: tensor if name.endswith("group_sizes") else send(tensor, device)
                for name, tensor in self.flatten().items()
            }
        )


class Batch(NamedTuple):
    """A graph and the way back to the structures that it was made from.

    Attributes:
        position: (real atoms,) where the graph holds each atom of the structures, taken in order.
        frame: (real atoms,) the structure of each.
        shortest: The shortest edge in Å, or infinity.
    """

    graph: Graph
    position: Tensor
    frame: Tensor
    n_frames: int
    shortest: float

    def to(self, device: torch.device) -> "Batch":
        position, frame = send(self.position, device), send(self.frame, device)
        return self._replace(graph=self.graph.to(device), position=position, frame=frame)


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
