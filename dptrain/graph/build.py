"""Building the packed graph of some structures: sorting atoms, and cutting and laying out neighbour lists."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.graph import MIN_SIZE, Batch, ExtraInput, Graph, GraphSpec, ListSpec, Rows, TypePairs
from dptrain.graph.layout import RowLayout, cheapest_width, one_row_each, rank_within, rows_as_needed, tiles
from dptrain.graph.structure import CHARGES, SPINS, Floats, Ints, Structure

# The width of a list that forms angles. In water, rows as wide as the fullest atom would pad the angles by
# about 100%, and these by about 12%.
_TILE_WIDTH = 4
# Where a list is cut, lengths are compared in steps of this, in Å.
_LENGTH_STEP = 2.0**-30
_CPU = torch.device("cpu")


def build_batch(
    structures: Sequence[Structure],
    spec: GraphSpec,
    device: torch.device = _CPU,
    *,
    found: Sequence[Edges] | None = None,
) -> Batch:
    """Pack structures of any sizes, periodic or not, into one graph.

    Args:
        found: The edges of each structure within `spec.rcut`, if they have been searched already.
    """
    sizes = [len(structure.atype) for structure in structures]
    frame = np.repeat(np.arange(len(sizes)), sizes)
    atype = np.concatenate([structure.atype for structure in structures])

    order = np.argsort(atype, kind="stable")
    position = np.argsort(order)
    order = np.resize(order, max(len(order), MIN_SIZE))  # a lone atom gets a twin that nothing reads
    atype = atype[order]

    found = found or [find_edges(structure, spec.rcut) for structure in structures]
    edges = Edges(*map(np.concatenate, zip(*found, strict=True)))
    offset = np.repeat(np.cumsum(sizes) - sizes, [len(frame_edges.center) for frame_edges in found])
    edges = edges._replace(center=position[edges.center + offset], neighbor=position[edges.neighbor + offset])

    extras = {}
    for name, extra in spec.extras.items():
        values = np.concatenate([_per_atom(structure, name, extra) for structure in structures])
        extras[name] = torch.from_numpy(values[order])
    first_type = np.array([structure.atype[0] for structure in structures])
    graph = Graph(
        neighbor_lists=_pack_lists(edges, atype, spec),
        atype=torch.from_numpy(atype),
        first_type=torch.from_numpy(first_type[frame[order]]),
        group_sizes=torch.from_numpy(np.bincount(atype, minlength=spec.n_types)),
        grid=None,
        **extras,
    )
    shortest = float(edges.distance.min(initial=np.inf))
    return Batch(graph, torch.from_numpy(position), torch.from_numpy(frame), len(sizes), shortest).to(device)


def _per_atom(structure: Structure, name: str, extra: ExtraInput) -> Floats:
    """Return a structure's extra input, or else its default, as (atoms, width)."""
    value = getattr(structure, name)
    if value is None:
        value = extra.default
    if value is None:
        raise UserError(
            f"{structure.origin}: the model needs {name} (width {extra.width}), and none is given."
        )
    if name == "charge_spin" and not (int(value[0]) in CHARGES and int(value[1]) in SPINS):
        raise UserError(
            f"{structure.origin}: charge_spin is [{value[0]:g}, {value[1]:g}]; the charge must be from "
            f"{min(CHARGES)} to {max(CHARGES)} and the spin from {min(SPINS)} to {max(SPINS)}."
        )
    return np.broadcast_to(np.asarray(value, np.float64), (len(structure.atype), extra.width))


def _pack_lists(edges: Edges, atype: Ints, spec: GraphSpec) -> dict[str, Rows]:
    """Choose the edges of each list from those within the longest cutoff, and lay them out."""
    # Ranks come before exclusions: an excluded edge has used up its place in a list that is cut.
    rank = None
    if spec.truncate:
        edges, rank = _cut(edges, atype, spec)
    pair = atype[edges.center] * spec.n_types + atype[edges.neighbor]
    occupied = ~_pair_table(spec.removed_pairs, spec.n_types)[pair]
    live = occupied & ~_pair_table(spec.silent_pairs, spec.n_types)[pair]

    neighbor_lists: dict[str, Rows] = {}
    main_slot = np.zeros_like(pair)
    for name, list_spec in spec.neighbor_lists.items():
        within = np.less if list_spec.open_cutoff else np.less_equal
        member = within(edges.distance, list_spec.rcut)
        if rank is not None:
            member &= rank < list_spec.capacity
        chosen = np.flatnonzero(member & live)
        empty = _count_empty(edges, member & occupied, atype, list_spec)
        rows, layout = _lay_out(edges.select(chosen), empty, atype, list_spec, spec)
        is_main_list = not neighbor_lists
        if is_main_list:
            main_slot[chosen] = layout.slot
        if list_spec.angles:
            rows = rows._replace(link=layout.fill(main_slot[chosen], 0))
        neighbor_lists[name] = rows
    return neighbor_lists


def _cut(edges: Edges, atype: Ints, spec: GraphSpec) -> tuple[Edges, Ints]:
    """Keep the nearest edges that the main list has room for; return them and their ranks by distance.

    Only the edges of atoms that overfill some list are sorted. All others get the rank 0.
    """
    empty = [
        _count_empty(edges, edges.distance <= list_spec.rcut, atype, list_spec)
        for list_spec in spec.neighbor_lists.values()
    ]
    overfills = np.concatenate(empty, axis=1).min(axis=1) < 0
    crowded = np.flatnonzero(overfills[edges.center])
    rank = np.zeros_like(edges.center)
    if not len(crowded):
        return edges, rank

    crowded = crowded[_nearest_first(edges.select(crowded))]
    center = edges.center[crowded]
    rank[crowded] = rank_within(center)
    keep = rank < spec.main_list.capacity
    if isinstance(spec.main_list.sel, tuple):
        neighbor_type = atype[edges.neighbor[crowded]]
        rank_in_type = rank_within(center * spec.n_types + neighbor_type)
        keep[crowded] &= rank_in_type < np.array(spec.main_list.sel)[neighbor_type]
    return edges.select(keep), rank[keep]


def _nearest_first(edges: Edges) -> Ints:
    """Order edges by centre and distance. Neither rounding nor the order of the search settles a tie."""
    steps = np.round(edges.distance / _LENGTH_STEP).astype(np.int64)
    key = edges.center * (steps.max() + 1) + steps
    order = np.argsort(key)
    has_ties = not np.diff(key[order]).all()
    if has_ties:
        return np.lexsort((*np.round(edges.vector / _LENGTH_STEP).T, key))
    return order


def _pair_table(pairs: TypePairs, n_types: int) -> NDArray[np.bool_]:
    """Return (types²,), true for each of the pairs in either order."""
    table = np.zeros((n_types, n_types), bool)
    for first, second in pairs:
        table[first, second] = table[second, first] = True
    return table.ravel()


def _count_empty(edges: Edges, occupied: NDArray[np.bool_], atype: Ints, list_spec: ListSpec) -> Ints:
    """Return `Rows.empty` for a list in which the `occupied` edges take a slot each."""
    sel = np.atleast_1d(list_spec.sel)
    key = edges.center
    if isinstance(list_spec.sel, tuple):
        key = key * len(sel) + atype[edges.neighbor]
    return sel - np.bincount(key[occupied], minlength=len(atype) * len(sel)).reshape(len(atype), len(sel))


def _lay_out(
    edges: Edges, empty: Ints, atype: Ints, list_spec: ListSpec, spec: GraphSpec
) -> tuple[Rows, RowLayout]:
    """Put the edges of one list into rows, in the layout that it asks for."""
    n_atoms = len(atype)
    if list_spec.by_type:
        key = atype[edges.neighbor] * n_atoms + edges.center
        layout = rows_as_needed(key, spec.n_types * n_atoms, cheapest_width(key))
        neighbor_type, center = np.divmod(layout.key, n_atoms)
        group_sizes = np.bincount(neighbor_type * spec.n_types + atype[center], minlength=spec.n_types**2)
        indices = {"center": center, "neighbor_type": neighbor_type, "group_sizes": group_sizes}
    elif list_spec.angles:
        layout = rows_as_needed(edges.center, n_atoms, _TILE_WIDTH)
        first, second = tiles(layout.key)
        indices = {"center": layout.key, "first": first, "second": second}
    else:
        layout = one_row_each(edges.center, n_atoms)
        indices = {}
    # A zero vector in a dead slot would give NaN gradients, however the result is masked.
    vector = layout.fill(edges.vector, dead=(list_spec.rcut + 1, 0, 0)).numpy().mT
    rows = Rows(
        # NumPy converts it, since torch would start a team of threads for each thread that builds batches.
        vector=torch.from_numpy(vector.astype(f"f{spec.dtype.itemsize}", order="C")),
        neighbor=layout.fill(edges.neighbor, dead=0),
        live=layout.fill(np.ones(len(layout.slot), bool), dead=False),
        empty=torch.from_numpy(empty),
        **{name: torch.from_numpy(index) for name, index in indices.items()},
    )
    return rows, layout
