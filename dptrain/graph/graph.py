"""The packed graph, which holds the atoms and edges of any number of frames as tensors, and its spec.

A neighbour list is named by the input key of its capacity, such as `sel` or `repformer.nsel`. A model's first
list is its *main list*: it has the longest cutoff, and every other list is a part of it. The lists of a
hybrid descriptor come in *parts*, each with a main list of its own. Their names have the part's prefix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.config.limits import MAX_CAPACITY

TypePairs = tuple[tuple[int, int], ...]

# Tracing takes a size of 0 or 1 for a constant, so every axis that varies is padded to this.
MIN_SIZE = 2

# The number of a table's points is a multiple of `BLOCK`, and `SIZES` are the numbers that are tried.
BLOCK = 8
SIZES = (24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384)
# A table reaches to this share of the shortest distance met, so that it is seldom outgrown.
REACH = 0.85

# The axes that change size from batch to batch, for the fields in which that is not just the first axis.
_VARYING_AXES: dict[str, tuple[int, ...]] = {
    "vector": (0, 2),
    "neighbor": (0, 1),
    "live": (0, 1),
    "group_sizes": (),
    "fit": (0, 1),
    "slope": (0, 1),
    "reach": (),
}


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


class TableSize(NamedTuple):
    """The size of an embedding table: its number of points, and the shortest distance it covers, in Å."""

    points: int
    reach: float


@lru_cache(maxsize=4)
def make_grid(points: int, reach: float, device: torch.device) -> Grid:
    """Return the grid of a table. The number of `points` is a multiple of 8, from 16."""
    index = np.arange(points)
    angle = (index[:, None] + 0.5) * np.pi / points
    low = index % BLOCK
    high = index - low
    fit = np.linalg.inv(np.cos(high * angle) * np.cos(low * angle))
    slopes = sum(n * np.sin(n * angle) for n in (high + low, high - low)) / (2 * np.sin(angle))
    slope = np.round(2 * fit @ slopes) / 2  # its entries are whole or half numbers

    def tensor(array: object) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float64, device=device)

    return Grid(
        nodes=tensor(np.cos(angle[:, 0])),
        fit=tensor(fit),
        slope=tensor(slope),
        orders=tensor(index[::BLOCK]),
        reach=tensor([reach]),
    )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device without waiting for it, which takes pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pair_index(first: Tensor, second: Tensor) -> Tensor:
    """Number the pairs of types without regard to their order: 0-0, 0-1, 1-1, 0-2, 1-2, and so on."""
    higher = torch.maximum(first, second)
    return higher * (higher + 1) // 2 + torch.minimum(first, second)


class Rows(NamedTuple):
    """A neighbour list, as rows of equal width. A slot that holds an edge is *live*, and the rest are *dead*.

    A list has one of three layouts:

    - By default, row i holds the edges of atom i.
    - In a list *by type*, a row holds edges of one centre to one neighbour type. An atom has as many rows as
      it needs, and the rows are sorted by neighbour type and then by centre.
    - A list that forms *angles* also gives an atom as many rows as it needs, at a fixed small width. Each
      pair of rows with one centre is a *tile* of width × width angles.

    A list that is both by type and forms angles has each tile in only one order, with the lower type first.
    Its tiles are sorted by `pair_index` of their two types.

    Attributes:
        vector: (rows, 3, width) from centre to neighbour in Å; beyond the cutoff in dead slots. With the
            components last, the compiler could not vectorise the geometry.
        neighbor: (rows, width) the atom at the end of each edge, and the centre in dead slots. It is a place
            in the graph after `build_batch`, and an index into own atoms and ghosts after `pack` alone.
        live: (rows, width) false in dead slots.
        empty: (atoms, 1), or (atoms, types) with a capacity per type: how many slots DeePMD-kit would
            leave empty. Negative where an atom has more neighbours than that.
        center: (rows,) the atom of each row, unless it is atom i for row i.
        neighbor_type: (rows,) by type only.
        group_sizes: (types²,) rows per neighbour type and centre type, by type only. With angles too, it has
            the number of tiles for each pair of types.
        link: (rows, width) each edge's place in the flattened main list, with angles and not by type.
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

    @property
    def forms_angles(self) -> bool:
        return self.first is not None


class Graph(NamedTuple):
    """Atoms, sorted by type, and their neighbour lists. It has no frame axis.

    Attributes:
        neighbor_lists: The lists by name, the main one first.
        atype: (atoms,) the type of each atom.
        first_type: (atoms,) the type of the first atom of each atom's frame.
        group_sizes: (types,) atoms per type.
        fparam, aparam, charge_spin: (atoms, width), where the model reads them.
        present_types: The types that the atoms have, in order, where the model reads that and there are no
            ghosts. The last may be repeated.
        selected: The places, in order, of the atoms that have a value, where some types have none. A few
            other atoms may be among them. Without it, a model computes the value of every atom.
        grid: If present, a model that can tabulate its embedding does so, on this grid.
        in_bfloat16: If true, a model that has a form of mixed precision takes it.
        without_core: If true, a model that has a repulsive core gives the energies of its nets alone.
    """

    neighbor_lists: dict[str, Rows]
    atype: Tensor
    first_type: Tensor
    group_sizes: Tensor
    fparam: Tensor | None = None
    aparam: Tensor | None = None
    charge_spin: Tensor | None = None
    present_types: Tensor | None = None
    selected: Tensor | None = None
    grid: Grid | None = None
    in_bfloat16: bool = False
    without_core: bool = False

    @property
    def main_list(self) -> Rows:
        """The list with the longest cutoff, which holds the edges of all others too."""
        return next(iter(self.neighbor_lists.values()))

    def flatten(self) -> dict[str, Tensor]:
        """Return every tensor under a path. For one model, the paths and their order never change."""
        return {
            prefix + field: tensor
            for prefix, record in self._records().items()
            for field, tensor in _tensors_of(record).items()
        }

    def varying_axes(self) -> list[tuple[int, ...]]:
        """Return, for each tensor of `flatten`, the axes that change size from batch to batch."""
        axes: list[tuple[int, ...]] = []
        for record in self._records().values():
            has_fixed_width = isinstance(record, Rows) and record.forms_angles
            for field in _tensors_of(record):
                varying = _VARYING_AXES.get(field, (0,))
                axes.append(varying[:1] if has_fixed_width else varying)
        return axes

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Graph":
        """Return a graph of the same form that holds other tensors, given under the paths of `flatten`."""

        def fields(prefix: str, record: Graph | Rows | Grid) -> dict[str, Any]:
            return {field: tensors[prefix + field] for field in _tensors_of(record)}

        neighbor_lists = {
            name: Rows(**fields(f"{name}.", rows)) for name, rows in self.neighbor_lists.items()
        }
        grid = None if self.grid is None else Grid(**fields("grid.", self.grid))
        return self._replace(neighbor_lists=neighbor_lists, grid=grid, **fields("", self))

    def vectors(self) -> list[Tensor]:
        """Return the edge vectors of each list."""
        return [rows.vector for rows in self.neighbor_lists.values()]

    def with_vectors(self, vectors: Sequence[Tensor]) -> "Graph":
        """Return the graph with other edge vectors, given in the order of `vectors()`."""
        neighbor_lists = {
            name: rows._replace(vector=vector)
            for (name, rows), vector in zip(self.neighbor_lists.items(), vectors, strict=True)
        }
        return self._replace(neighbor_lists=neighbor_lists)

    def of_selected(self) -> "Graph":
        """Return what a fitting net reads of the `selected` atoms. It has no lists."""
        assert self.selected is not None
        per_atom = {name: getattr(self, name) for name in ("atype", "first_type", "fparam", "aparam")}
        own = {
            name: rows.index_select(0, self.selected) for name, rows in per_atom.items() if rows is not None
        }
        types = torch.arange(self.group_sizes.shape[0], device=self.atype.device)
        return Graph({}, group_sizes=(own["atype"][:, None] == types).sum(0), **own)

    def with_table(self, points: int, reach: float) -> "Graph":
        """Return the graph with a grid, so that a model evaluates it through a table of that size."""
        return self._replace(grid=make_grid(points, reach, self.atype.device))

    def to(self, device: torch.device) -> "Graph":
        return self.with_tensors({path: to_device(tensor, device) for path, tensor in self.flatten().items()})

    def _records(self) -> "dict[str, Graph | Rows | Grid]":
        """Return the records that hold tensors, under the prefixes of their paths."""
        records: dict[str, Graph | Rows | Grid] = {"": self}
        for name, rows in self.neighbor_lists.items():
            records[f"{name}."] = rows
        if self.grid is not None:
            records["grid."] = self.grid
        return records


def _tensors_of(record: Graph | Rows | Grid) -> dict[str, Tensor]:
    return {field: value for field, value in record._asdict().items() if isinstance(value, Tensor)}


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
        return self._replace(
            graph=self.graph.to(device),
            position=to_device(self.position, device),
            frame=to_device(self.frame, device),
        )


@dataclass(frozen=True)
class ListSpec:
    """What decides the edges and the layout of one neighbour list.

    Attributes:
        rcut: Cutoff in Å.
        sel: The capacity, or one for each neighbour type.
        by_type: Whether a row holds neighbours of one type.
        open_cutoff: Whether a neighbour at exactly `rcut` is left out.
        angles: Whether its edges form angles.
        part: The prefix of its part, in a hybrid descriptor.
        silent_pairs: Its part's own, beside those of `GraphSpec`.
        pool: With a capacity for each type, how many of the nearest neighbours compete for the slots of a
            list that is cut. By default they are as many as the slots.
    """

    rcut: float
    sel: int | tuple[int, ...]
    by_type: bool = False
    open_cutoff: bool = False
    angles: bool = False
    part: str = ""
    silent_pairs: TypePairs = ()
    pool: int | None = None

    @property
    def capacity(self) -> int:
        """The number of slots that DeePMD-kit gives an atom, for all neighbour types together."""
        return self.sel if isinstance(self.sel, int) else sum(self.sel)


@dataclass(frozen=True)
class ExtraInput:
    """An input beside the geometry.

    Attributes:
        default: Stands in where a structure has none.
        is_whole: Whether fractions are refused.
    """

    width: int
    default: tuple[float, ...] | None = None
    is_whole: bool = False


@dataclass(frozen=True)
class GraphSpec:
    """Everything that decides the graph of a batch.

    Attributes:
        neighbor_lists: The lists by name, the main one first.
        truncate: Whether the lists are cut at their capacity, as in DeePMD-kit.
        removed_pairs: Type pairs whose edges become empty slots.
        silent_pairs: Type pairs whose edges add nothing but still occupy a slot.
        extras: Those of `fparam`, `aparam` and `charge_spin` that the model reads.
        dtype: That of the edge vectors.
        lists_types: Whether a batch has `Graph.present_types`.
        idle_types: The types whose atoms a model of a value gives none. A batch then has `Graph.selected`.
    """

    n_types: int
    neighbor_lists: dict[str, ListSpec]
    truncate: bool
    removed_pairs: TypePairs
    silent_pairs: TypePairs
    extras: dict[str, ExtraInput]
    dtype: torch.dtype
    lists_types: bool = False
    idle_types: tuple[int, ...] = ()

    @property
    def main_list(self) -> ListSpec:
        """The list with the longest cutoff, which holds the edges of all others too."""
        return next(iter(self.neighbor_lists.values()))

    def parts(self) -> list["GraphSpec"]:
        """Return a spec for the lists of each part."""
        by_part: dict[str, dict[str, ListSpec]] = {}
        for name, list_spec in self.neighbor_lists.items():
            by_part.setdefault(list_spec.part, {})[name] = list_spec
        specs = [replace(self, neighbor_lists=lists) for lists in by_part.values()]
        return [replace(spec, silent_pairs=spec.silent_pairs + spec.main_list.silent_pairs) for spec in specs]

    @property
    def expected_neighbors(self) -> int:
        """The main list's capacity, which tells how dense a model's data was. It is 0 without a limit."""
        return 0 if self.main_list.capacity >= MAX_CAPACITY else self.main_list.capacity

    @property
    def rcut(self) -> float:
        """The longest cutoff in Å, up to which neighbours are searched."""
        return self.main_list.rcut
