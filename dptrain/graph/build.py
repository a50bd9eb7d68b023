"""From structures to the packed graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.graph import MIN_SIZE, Batch, Extra, Graph, GraphSpec, ListSpec, Rows, TypePairs
from dptrain.graph.structure import Floats, Ints, Structure, shortened

# What one more row costs a model, in slots: its moment has to be stored and added to its atom's.
_ROW_COST = 8
# In water, rows as wide as the fullest atom would pad the angles by about 100%, and these by about 12%.
TILE_WIDTH = 4


class Layout(NamedTuple):
    """`slot` is each edge's index in the flattened rows; `key` is what the edges of each row share."""

    slot: Ints
    key: Ints
    width: int


def rank_within(key: Ints) -> Ints:
    """Number the items that share a key from 0, in the order in which they come."""
    # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
    order = np.argsort(key.astype(np.min_scalar_type(key.max(initial=0))), kind="stable")
    counts = np.bincount(key)
    rank = np.empty_like(key)
    rank[order] = np.arange(len(key)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank


def one_row_each(key: Ints, n_keys: int) -> Layout:
    """Give every key one row, as wide as the fullest needs."""
    rank = rank_within(key)
    width = max(MIN_SIZE, int(rank.max(initial=0)) + 1)
    return Layout(key * width + rank, np.arange(n_keys), width)


def cheapest_width(key: Ints) -> int:
    """The width for `rows_as_needed` that costs a model least."""
    frequency = np.bincount(np.bincount(key))
    widths = np.arange(MIN_SIZE, max(MIN_SIZE + 1, len(frequency)))
    rows_at_width = -(-np.arange(len(frequency)) // widths[:, None]) @ frequency
    return int(widths[np.argmin(rows_at_width * (widths + _ROW_COST))])


def rows_as_needed(key: Ints, n_keys: int, width: int) -> Layout:
    """Give every key as many rows as it needs, perhaps none."""
    rows = -(-np.bincount(key, minlength=n_keys) // width)
    rows[-1] += max(0, MIN_SIZE - rows.sum())
    first_row = np.cumsum(rows) - rows
    return Layout(first_row[key] * width + rank_within(key), np.repeat(np.arange(n_keys), rows), width)


def tiles(key: Ints) -> tuple[Ints, Ints]:
    """Every ordered pair of rows that share a key. The keys must be sorted."""
    begin, end = np.searchsorted(key, key), np.searchsorted(key, key, side="right")
    first = np.repeat(np.arange(len(key)), end - begin)
    return first, begin[first] + rank_within(first)


_CPU = torch.device("cpu")
_TIE = 2.0**-30  # lengths are compared in steps of this, in Å


def build_batch(
    structures: Sequence[Structure],
    spec: GraphSpec,
    device: torch.device = _CPU,
    *,
    found: Sequence[Edges] | None = None,
) -> Batch:
    """Pack structures of any sizes, periodic or not, into one graph. Their edges may have been `found`."""
    sizes = [len(structure.atype) for structure in structures]
    frame = np.repeat(np.arange(len(sizes)), sizes)
    atype = np.concatenate([structure.atype for structure in structures])

    order = np.argsort(atype, kind="stable")
    position = np.argsort(order)
    order = np.resize(order, max(len(order), MIN_SIZE))  # a lone atom gets a twin that nothing reads
    atype = atype[order]

    found = found or [find_edges(structure, spec.lists[0].rcut) for structure in structures]
    edges = Edges(*map(np.concatenate, zip(*found, strict=True)))
    offset = np.repeat(np.cumsum(sizes) - sizes, [len(each.center) for each in found])
    edges = edges._replace(center=position[edges.center + offset], neighbor=position[edges.neighbor + offset])

    first_type = np.array([structure.atype[0] for structure in structures])
    extras = {
        name: torch.from_numpy(np.concatenate([_per_atom(each, name, extra) for each in structures])[order])
        for name, extra in spec.extras.items()
    }
    graph = Graph(
        _pack_lists(edges, atype, spec),
        torch.from_numpy(atype),
        torch.from_numpy(first_type[frame[order]]),
        torch.from_numpy(np.bincount(atype, minlength=spec.n_types)),
        grid=None,
        **extras,
    )
    shortest = float(edges.distance.min(initial=np.inf))
    return Batch(graph, torch.from_numpy(position), torch.from_numpy(frame), len(sizes), shortest).to(device)


def _per_atom(structure: Structure, name: str, extra: Extra) -> Floats:
    value = getattr(structure, name)
    if value is None:
        value = extra.default
    if value is None:
        raise UserError(
            f"{structure.origin}: the model needs {name} (width {extra.width}), and none is given."
        )
    if name == "charge_spin" and not (-100 <= int(value[0]) < 100 and 0 <= int(value[1]) < 100):
        raise UserError(
            f"{structure.origin}: charge_spin is [{value[0]:g}, {value[1]:g}]; "
            "the charge must be from -100 to 99 and the spin from 0 to 99."
        )
    return np.broadcast_to(np.asarray(value, np.float64), (len(structure.atype), extra.width))


def _pack_lists(edges: Edges, atype: Ints, spec: GraphSpec) -> tuple[Rows, ...]:
    # Ranks come before exclusions: an excluded edge has used up its place in a list that is cut.
    rank = None
    if spec.truncate:
        edges, rank = _cut(edges, atype, spec)
    pair = atype[edges.center] * spec.n_types + atype[edges.neighbor]
    occupied = ~_pair_table(spec.removed_pairs, spec.n_types)[pair]
    live = occupied & ~_pair_table(spec.silent_pairs, spec.n_types)[pair]

    lists: list[Rows] = []
    main_slot = np.zeros_like(pair)
    for each in spec.lists:
        member = edges.distance < each.rcut if each.open_cutoff else edges.distance <= each.rcut
        if rank is not None:
            member &= rank < each.capacity
        chosen = np.flatnonzero(member & live)
        empty = _count_empty(edges, member & occupied, atype, each)
        rows, layout = _lay_out(edges.select(chosen), empty, atype, each, spec)
        if not lists:
            main_slot[chosen] = layout.slot
        if each.angles:
            rows = rows._replace(link=_fill(layout, main_slot[chosen], 0))
        lists.append(rows)
    return tuple(lists)


def _cut(edges: Edges, atype: Ints, spec: GraphSpec) -> tuple[Edges, Ints]:
    """Keep the nearest edges that the main list has room for; return them and their ranks.

    Only the edges of atoms that overfill some list are sorted. All others get the rank 0.
    """
    main, rank = spec.lists[0], np.zeros_like(edges.center)
    empty = [_count_empty(edges, edges.distance <= each.rcut, atype, each) for each in spec.lists]
    crowded = np.flatnonzero(np.concatenate(empty, axis=1).min(axis=1)[edges.center] < 0)
    if not len(crowded):
        return edges, rank
    crowded = crowded[_nearest_first(edges.select(crowded))]
    center, neighbor_type = edges.center[crowded], atype[edges.neighbor[crowded]]
    rank[crowded] = rank_within(center)
    keep = rank < main.capacity
    if not isinstance(main.sel, int):
        keep[crowded] &= (
            rank_within(center * spec.n_types + neighbor_type) < np.array(main.sel)[neighbor_type]
        )
    return edges.select(keep), rank[keep]


def _nearest_first(edges: Edges) -> Ints:
    """Order by centre and distance. Neither rounding nor the order of the search settles a tie."""
    steps = np.round(edges.distance / _TIE).astype(np.int64)
    key = edges.center * (steps.max() + 1) + steps
    order = np.argsort(key)
    if np.diff(key[order]).all():
        return order
    return np.lexsort((*np.round(edges.vector / _TIE).T, key))


def _pair_table(pairs: TypePairs, n_types: int) -> NDArray[np.bool_]:
    table = np.zeros((n_types, n_types), bool)
    for first, second in pairs:
        table[first, second] = table[second, first] = True
    return table.ravel()


def _count_empty(edges: Edges, occupied: NDArray[np.bool_], atype: Ints, spec: ListSpec) -> Ints:
    sel = np.atleast_1d(spec.sel)
    key = edges.center if isinstance(spec.sel, int) else edges.center * len(sel) + atype[edges.neighbor]
    return sel - np.bincount(key[occupied], minlength=len(atype) * len(sel)).reshape(len(atype), len(sel))


def _lay_out(edges: Edges, empty: Ints, atype: Ints, each: ListSpec, spec: GraphSpec) -> tuple[Rows, Layout]:
    n_atoms, indices = len(atype), {}
    if each.by_type:
        key = atype[edges.neighbor] * n_atoms + edges.center
        layout = rows_as_needed(key, spec.n_types * n_atoms, cheapest_width(key))
        neighbor_type, center = np.divmod(layout.key, n_atoms)
        group_sizes = np.bincount(neighbor_type * spec.n_types + atype[center], minlength=spec.n_types**2)
        indices = {"center": center, "neighbor_type": neighbor_type, "group_sizes": group_sizes}
    elif each.angles:
        layout = rows_as_needed(edges.center, n_atoms, TILE_WIDTH)
        first, second = tiles(layout.key)
        indices = {"center": layout.key, "first": first, "second": second}
    else:
        layout = one_row_each(edges.center, n_atoms)
    # A zero vector in a dead slot would give NaN gradients, however the result is masked.
    vector = _fill(layout, edges.vector, (each.rcut + 1, 0, 0)).numpy().mT
    rows = Rows(
        # By NumPy, since torch would start a team of threads for each thread that builds batches.
        vector=torch.from_numpy(vector.astype(f"f{spec.dtype.itemsize}", order="C")),
        neighbor=_fill(layout, edges.neighbor, 0),
        live=_fill(layout, np.ones(len(layout.slot), bool), False),
        empty=torch.from_numpy(empty),
        **{name: torch.from_numpy(index) for name, index in indices.items()},
    )
    return rows, layout


def _fill(layout: Layout, values: NDArray[np.generic], dead: float | tuple[float, ...]) -> Tensor:
    """Put one value per edge into rows, and `dead` into the other slots."""
    source = np.full(len(layout.key) * layout.width, len(values))
    source[layout.slot] = np.arange(len(values))
    padded = np.concatenate([values, np.array([dead], values.dtype)])
    return torch.from_numpy(padded.take(source.reshape(-1, layout.width), axis=0))


def crop(structures: Sequence[Structure], n_atoms: int) -> list[Structure]:
    """The leading structures, up to `n_atoms` in all. The last may be cut to a ball of atoms."""
    kept = []
    for structure in structures:
        offsets = structure.coord - structure.coord[0]
        if structure.box is not None:
            offsets = shortened(offsets, structure.box, structure.pbc)
        near = np.sort(np.argsort(np.linalg.norm(offsets, axis=1))[:n_atoms])
        aparam = None if structure.aparam is None else structure.aparam[near]
        kept.append(
            replace(structure, coord=structure.coord[near], atype=structure.atype[near], aparam=aparam)
        )
        if (n_atoms := n_atoms - len(near)) == 0:
            break
    return kept
