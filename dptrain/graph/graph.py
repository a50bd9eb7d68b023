"""The packed graph: the atoms and edges of any number of frames, as tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Tracing takes a size of 0 or 1 for a constant, so every axis that varies is padded to this.
MIN_SIZE = 2


class Rows(NamedTuple):
    """A neighbour list, as rows of equal width whose spare slots are dead.

    Either row i holds the edges of atom i, or the list is *by type*: a row holds edges of one centre to
    one neighbour type, an atom has as many rows as it needs, and the rows are sorted by neighbour type
    and then by centre.

    Attributes:
        vector: (rows, 3, width) from centre to neighbour in Å; beyond the cutoff in dead slots. With the
            components last, the compiler could not vectorise the geometry.
        neighbor: (rows, width) index of the neighbour in the home cell.
        live: (rows, width) false in dead slots.
        empty: (atoms, 1), or (atoms, types) with a capacity per type: how many slots DeePMD-kit would
            leave empty. Negative where an atom has more neighbours than that.
        center: (rows,) the atom of each row, by type only.
        neighbor_type: (rows,) by type only.
        group_sizes: (types²,) rows per neighbour type and centre type, by type only.
        link: (rows, width) each edge's place in the flattened main list, if asked for.
    """

    vector: Tensor
    neighbor: Tensor
    live: Tensor
    empty: Tensor
    center: Tensor | None = None
    neighbor_type: Tensor | None = None
    group_sizes: Tensor | None = None
    link: Tensor | None = None


class Graph(NamedTuple):
    """Atoms, sorted by type, and their neighbour lists. It has no frame axis.

    Attributes:
        atype: (atoms,)
        first_type: (atoms,) the type of the first atom of each atom's frame.
        group_sizes: (types,) atoms per type.
        fparam, aparam, charge_spin: (atoms, width), where the model reads them.
        table_orders: (points,) the numbers from 0, in float64. If present, a model that can tabulate its
            embedding does so, on that many points.
        table_reach: (1,) the shortest distance that such a table has to cover, in Å.
    """

    lists: tuple[Rows, ...]
    atype: Tensor
    first_type: Tensor
    group_sizes: Tensor
    fparam: Tensor | None = None
    aparam: Tensor | None = None
    charge_spin: Tensor | None = None
    table_orders: Tensor | None = None
    table_reach: Tensor | None = None

    def flatten(self) -> dict[str, Tensor]:
        """Name every tensor. For one model, the names and their order never change."""
        named = {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}
        for index, rows in enumerate(self.lists):
            named |= {f"{index}.{name}": value for name, value in rows._asdict().items() if value is not None}
        return named

    @classmethod
    def unflatten(cls, named: Mapping[str, Tensor]) -> "Graph":
        groups: dict[str, dict[str, Tensor]] = {}
        for path, tensor in named.items():
            group, _, name = path.rpartition(".")
            groups.setdefault(group, {})[name] = tensor
        own = groups.pop("")
        return cls(tuple(Rows(**fields) for fields in groups.values()), **own)

    def with_vectors(self, vectors: Sequence[Tensor]) -> "Graph":
        lists = (rows._replace(vector=vector) for rows, vector in zip(self.lists, vectors, strict=True))
        return self._replace(lists=tuple(lists))

    def with_table(self, points: int, reach: float) -> "Graph":
        orders = torch.arange(points, dtype=torch.float64, device=self.atype.device)
        return self._replace(table_orders=orders, table_reach=orders.new_full((1,), reach))

    def to(self, device: torch.device) -> "Graph":
        # Group sizes steer a loop on the host; on a device, reading them would stall it.
        return Graph.unflatten(
            {
                name: tensor if name.endswith("group_sizes") else tensor.to(device, non_blocking=True)
                for name, tensor in self.flatten().items()
            }
        )


def varying_axes(name: str) -> tuple[int, ...]:
    """Which axes of this tensor of `Graph.flatten` change size from batch to batch."""
    special = {"vector": (0, 2), "group_sizes": (), "table_reach": ()}
    return (special | dict.fromkeys(("neighbor", "live", "link"), (0, 1))).get(name.rpartition(".")[2], (0,))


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
