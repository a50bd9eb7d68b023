"""Packing pairs of atoms into a `Graph`: sorting the atoms, and choosing and laying out each list's edges.

Training runs this code eagerly, and a package holds a trace of it. So it is written in torch operations,
and it branches on the `GraphSpec` alone, never on the values or the sizes of tensors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dptrain.graph import layout
from dptrain.graph.graph import MIN_SIZE, Graph, GraphSpec, ListSpec, Rows, TypePairs, pair_index
from dptrain.graph.layout import Runs, Slots, count_by, indices_of, pick, read_size
from dptrain.graph.structure import BORDER

# The width of a list that forms angles. In water, rows as wide as the fullest atom would pad the angles by
# about 100%, and these by about 12%.
_TILE_WIDTH = 4
# That of one that is by type too. Its lists are longer, and a tile costs a series of its own.
_TYPED_TILE_WIDTH = 8
# Where a list is cut, lengths are compared in steps of this, in Å.
_LENGTH_STEP = 2.0**-30


class Pairs(NamedTuple):
    """Candidates for edges, sorted by centre. There is at least one, and some may be beyond the cutoff.

    Attributes:
        center: (pairs,) the index of an own atom.
        neighbor: (pairs,) an index into all atoms, in which the own atoms come before the ghosts.
        vector: The x, y and z, each (pairs,), from centre to neighbour in Å and float64.
        distance: (pairs,) its length.
    """

    center: Tensor
    neighbor: Tensor
    vector: Sequence[Tensor]
    distance: Tensor


class Packed(NamedTuple):
    """A graph, and the way between its atoms and the own atoms as they were given.

    Attributes:
        order: (atoms,) the own atom at each place of the graph. Higher numbers stand for atoms of padding.
        position: (own atoms,) the place of each in the graph.
    """

    graph: Graph
    order: Tensor
    position: Tensor


class _Atoms(NamedTuple):
    """The atoms of the graph: `order` and `position` as in `Packed`, but with padding, and sorted types."""

    order: Tensor
    position: Tensor
    atype: Tensor


class _MainList(NamedTuple):
    """Which pairs the main list holds, where each of its runs begins among those, and its width."""

    member: Tensor
    begin: Tensor
    width: int


def listed_pairs(coord: Tensor, neighbors: Tensor, rcut: float) -> Pairs:
    """Return the pairs within `rcut` from an MD engine's list, after two pairs beyond it.

    Those two keep every size at `MIN_SIZE` or more, even if there are no atoms.

    Args:
        coord: (all atoms, 3) positions in Å and float64, with the ghosts at their images.
        neighbors: (own atoms, width) indices into `coord`, padded with −1. They may reach into a skin.
    """
    # A compiler vectorises each axis along the pairs, and does far worse along the three axes of one pair.
    axes = torch.cat([coord, coord.new_zeros(1, 3)]).unbind(1)
    own = torch.arange(neighbors.shape[0], device=coord.device)
    other = neighbors.clamp(min=0)
    x, y, z = (pick(axis, other) - pick(axis, own)[:, None] for axis in axes)
    is_near = (neighbors >= 0) & (x * x + y * y + z * z <= (rcut + BORDER) ** 2)

    near = indices_of(is_near.flatten())
    row = ((near.double() + 0.5) / neighbors.shape[1]).long()  # faster than a division of integers
    first_atom = near.new_zeros(MIN_SIZE)
    center = torch.cat([first_atom, row])
    neighbor = torch.cat([first_atom, pick(neighbors.flatten(), near)])
    x, y, z = (pick(axis, neighbor) - pick(axis, center) for axis in axes)
    x = torch.where(torch.arange(x.shape[0], device=coord.device) < MIN_SIZE, rcut + 1, x)
    return Pairs(center, neighbor, (x, y, z), (x * x + y * y + z * z).sqrt())


def pack(
    pairs: Pairs,
    atype: Tensor,
    n_own: int,
    spec: GraphSpec,
    *,
    first_type: Tensor | None = None,
    extras: Mapping[str, Tensor] | None = None,
    n_padding: int = MIN_SIZE,
    padded: bool = False,
) -> Packed:
    """Return the graph of the own atoms, of which there may be none.

    Its `Rows.neighbor` counts atoms as `pairs` does. A dead slot names its own centre, by `Packed.order`.

    Args:
        atype: (all atoms,) the types of the own atoms and then of the ghosts.
        first_type: (own atoms,) the type of the first atom of each one's frame; by default, `atype[0]`.
        extras: (own atoms, width) for each of `spec.extras`.
        n_padding: How many atoms without neighbours to add. They come last, and have the last type.
        padded: Whether to round the sizes of the lists up, to few distinct values. This cannot be traced.
    """
    last_type = atype.new_full((n_padding,), spec.n_types - 1)
    all_types = torch.cat([atype, last_type])
    index = torch.arange(n_own + n_padding, device=atype.device)
    own_types = torch.where(index < n_own, pick(all_types, index), spec.n_types - 1)
    sorted_types, order = own_types.sort(stable=True)
    atoms = _Atoms(order, order.argsort(stable=True), sorted_types)

    def in_graph_order(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(n_padding, *values.shape[1:])]).index_select(0, order)

    neighbor_type = pick(all_types, pairs.neighbor)
    neighbor_lists: dict[str, Rows] = {}
    for part in spec.parts():
        neighbor_lists |= _pack_lists(pairs, neighbor_type, atoms, part, padded)
    graph = Graph(
        neighbor_lists=neighbor_lists,
        atype=sorted_types,
        first_type=pick(all_types, index * 0) if first_type is None else in_graph_order(first_type),
        group_sizes=count_by(sorted_types, torch.ones_like(sorted_types), spec.n_types),
        grid=None,
        in_bfloat16=False,
        without_core=False,
        **{name: in_graph_order(values) for name, values in (extras or {}).items()},
    )
    return Packed(graph, order, pick(atoms.position, torch.arange(n_own, device=atype.device)))


def _pack_lists(
    pairs: Pairs, neighbor_type: Tensor, atoms: _Atoms, spec: GraphSpec, padded: bool
) -> dict[str, Rows]:
    """Choose the edges of each list of one part, and lay them out."""
    n_atoms = atoms.order.shape[0]
    # Ranks come before exclusions: an excluded edge has used up its place in a list that is cut.
    rank = _rank_by_distance(pairs, neighbor_type, n_atoms, spec) if spec.truncate else None
    is_kept = _is_allowed(spec.removed_pairs, pairs, neighbor_type, atoms, spec.n_types)
    is_heard = _is_allowed(spec.silent_pairs, pairs, neighbor_type, atoms, spec.n_types)

    neighbor_lists: dict[str, Rows] = {}
    main_list: _MainList | None = None
    for name, list_spec in spec.neighbor_lists.items():
        occupied = _is_within(pairs, list_spec)
        if rank is not None:
            occupied = occupied & (rank < list_spec.capacity)
        if is_kept is not None:
            occupied = occupied & is_kept
        member = occupied if is_heard is None else occupied & is_heard

        if list_spec.by_type:
            runs = layout.runs_by_type(member, pairs.center, neighbor_type, atoms.position, spec.n_types)
            lay_out = _tiles_by_type if list_spec.angles else _rows_by_type
            slots, indices = lay_out(runs, atoms, spec.n_types, padded)
        else:
            runs = layout.runs_by_center(member, pairs.center, atoms.order)
            slots, indices = _rows_of_arms(runs, padded) if list_spec.angles else _row_per_atom(runs, padded)
        if main_list is None:
            main_list = _MainList(member, runs.begin, slots.live.shape[1])
        if list_spec.angles and not list_spec.by_type:
            indices["link"] = _link(slots, main_list)

        if is_heard is None:
            empty = _count_empty(runs.length, runs.center, runs.neighbor_type, n_atoms, list_spec)
        else:
            place = pick(atoms.position, pairs.center)
            empty = _count_empty(occupied, place, neighbor_type, n_atoms, list_spec)
        center = pick(atoms.order, indices["center"]) if indices else atoms.order
        neighbor_lists[name] = Rows(
            vector=_vectors(slots, pairs, list_spec.rcut, spec.dtype),
            neighbor=torch.where(slots.live, pick(pairs.neighbor, slots.pair), center[:, None]),
            live=slots.live,
            empty=empty,
            **indices,
        )
    return neighbor_lists


def _is_within(pairs: Pairs, list_spec: ListSpec) -> Tensor:
    """Return (pairs,), true within the list's cutoff. Rounding does not decide on a pair that lies on it."""
    margin = -BORDER if list_spec.open_cutoff else BORDER
    return pairs.distance <= list_spec.rcut + margin


def _is_allowed(
    excluded: TypePairs, pairs: Pairs, neighbor_type: Tensor, atoms: _Atoms, n_types: int
) -> Tensor | None:
    """Return (pairs,), false where the two types are `excluded` in either order, or None if none are."""
    if not excluded:
        return None
    both_orders = {*excluded, *((second, first) for first, second in excluded)}
    entries = neighbor_type.new_tensor(sorted(first * n_types + second for first, second in both_orders))
    allowed = count_by(entries, torch.ones_like(entries), n_types**2) == 0
    center_type = pick(pick(atoms.atype, atoms.position), pairs.center)
    return pick(allowed, center_type * n_types + neighbor_type)


def _count_empty(
    n_edges: Tensor, center: Tensor, neighbor_type: Tensor | None, n_atoms: int, list_spec: ListSpec
) -> Tensor:
    """Return `Rows.empty`, if each entry of `center` and `neighbor_type` takes `n_edges` of the slots."""
    if isinstance(list_spec.sel, int):
        return list_spec.sel - count_by(center, n_edges, n_atoms)[:, None]
    assert neighbor_type is not None, "a list with a capacity for each type is laid out by type"
    n_types = len(list_spec.sel)
    used = count_by(center * n_types + neighbor_type, n_edges, n_atoms * n_types)
    return used.new_tensor(list_spec.sel) - used.view(n_atoms, n_types)


def _rank_by_distance(pairs: Pairs, neighbor_type: Tensor, n_atoms: int, spec: GraphSpec) -> Tensor:
    """Number the edges of each centre from the nearest, so that a list holds those below its capacity.

    Only the edges of atoms that overfill some list are sorted. All others get the rank 0.
    """
    main_list = spec.main_list
    empty = [
        _count_empty(_is_within(pairs, list_spec), pairs.center, neighbor_type, n_atoms, list_spec)
        for list_spec in spec.neighbor_lists.values()
    ]
    overfills = torch.cat(empty, 1).amin(1) < 0
    crowded = indices_of(pick(overfills, pairs.center) & _is_within(pairs, main_list))
    crowded = _nearest_first(crowded, pairs, main_list.rcut)
    center = pick(pairs.center, crowded)
    rank = _rank_among_equals(center)
    if isinstance(main_list.sel, tuple):
        crowded_type = pick(neighbor_type, crowded)
        key, by_type = (center * spec.n_types + crowded_type).sort(stable=True)
        has_room = _rank_among_equals(key) < pick(key.new_tensor(main_list.sel), pick(crowded_type, by_type))
        crowded = pick(crowded, by_type)
        is_in_pool = pick(rank, by_type) < (main_list.pool or main_list.capacity)
        rank = torch.where(has_room & is_in_pool, 0, main_list.capacity)
    return count_by(crowded, rank, pairs.center.shape[0])


def _nearest_first(chosen: Tensor, pairs: Pairs, rcut: float) -> Tensor:
    """Sort indices of pairs by centre and distance, and ties by the z, y and x of the vector.

    So neither rounding nor the order of the search settles a tie.
    """
    n_steps = math.ceil((rcut + BORDER) / _LENGTH_STEP) + 1
    key = pick(pairs.center, chosen) * n_steps + _in_steps(pick(pairs.distance, chosen))
    key, by_key = key.sort(stable=True)
    chosen = pick(chosen, by_key)

    # Ties are rare outside perfect lattices, so only they go through the four further sorts.
    no_key = key.new_full((1,), -1)
    beside = torch.cat([no_key, key, no_key])
    tied = indices_of((key == beside[:-2]) | (key == beside[2:]))
    settled = tied
    for axis in pairs.vector:
        settled = pick(settled, _in_steps(pick(axis, pick(chosen, settled))).argsort(stable=True))
    settled = pick(settled, pick(key, settled).argsort(stable=True))
    return chosen.index_add(0, tied, pick(chosen, settled) - pick(chosen, tied))


def _in_steps(length: Tensor) -> Tensor:
    return (length / _LENGTH_STEP).round().long()


def _rank_among_equals(key: Tensor) -> Tensor:
    """Number the entries that share one of the sorted keys from 0."""
    return torch.arange(key.shape[0], device=key.device) - torch.searchsorted(key, key)


def _row_per_atom(runs: Runs, padded: bool) -> tuple[Slots, dict[str, Tensor]]:
    """Lay out a list with one row for each atom. Its `Rows` have no further fields."""
    return layout.one_row_each(runs, read_size(runs.length.max(), padded=padded)), {}


def _rows_by_type(runs: Runs, atoms: _Atoms, n_types: int, padded: bool) -> tuple[Slots, dict[str, Tensor]]:
    """Lay out a list by type, and return its slots and the further fields of its `Rows`."""
    assert runs.neighbor_type is not None
    width = layout.cheapest_width(runs.length, padded=padded)
    rows_per_run = layout.rows_for(runs.length, width)
    slots = layout.rows_as_needed(runs, rows_per_run, read_size(rows_per_run.sum(), padded=padded), width)
    row_type = pick(runs.neighbor_type, slots.run)
    center = pick(runs.center, slots.run)
    group = row_type * n_types + pick(atoms.atype, center)
    group_sizes = count_by(group, torch.ones_like(group), n_types**2)
    return slots, {"center": center, "neighbor_type": row_type, "group_sizes": group_sizes}


def _tiles_by_type(runs: Runs, atoms: _Atoms, n_types: int, padded: bool) -> tuple[Slots, dict[str, Tensor]]:
    """Lay out a list by type that forms angles, and return its slots and the further fields of its `Rows`."""
    assert runs.neighbor_type is not None
    rows_per_run = layout.rows_for(runs.length, _TYPED_TILE_WIDTH)
    n_rows = read_size(rows_per_run.sum(), padded=padded) + 1  # a dead row, for the tiles of padding
    slots = layout.rows_as_needed(runs, rows_per_run, n_rows, _TYPED_TILE_WIDTH)
    row_type = pick(runs.neighbor_type, slots.run)
    center = pick(runs.center, slots.run)
    first, second = layout.unordered_tiles(center, slots.live[:, 0], atoms.order.shape[0], padded=padded)
    pair, by_pair = pair_index(pick(row_type, first), pick(row_type, second)).sort(stable=True)
    return slots, {
        "center": center,
        "neighbor_type": row_type,
        "group_sizes": count_by(pair, torch.ones_like(pair), n_types * (n_types + 1) // 2),
        "first": pick(first, by_pair),
        "second": pick(second, by_pair),
    }


def _rows_of_arms(runs: Runs, padded: bool) -> tuple[Slots, dict[str, Tensor]]:
    """Lay out a list that forms angles, and return its slots and the centres and tiles of its `Rows`."""
    rows_per_run = layout.rows_for(runs.length, _TILE_WIDTH)
    n_tiles = read_size((rows_per_run * rows_per_run).sum(), padded=padded)
    # With padding, the rows get the bound of Cauchy and Schwarz, since a derived size adds no shapes.
    most_rows = math.isqrt(n_tiles * runs.length.shape[0]) if padded else read_size(rows_per_run.sum())
    n_rows = most_rows + 1  # a dead row, for the tiles of padding
    slots = layout.rows_as_needed(runs, rows_per_run, n_rows, _TILE_WIDTH)
    first, second = layout.tiles(slots, rows_per_run, n_tiles)
    return slots, {"center": slots.run, "first": first, "second": second}


def _link(arms: Slots, main_list: _MainList) -> Tensor:
    """Return the place of each arm in the flattened main list, which has one row for each atom."""
    edges_before = pick(main_list.member.cumsum(0), arms.pair) - 1
    column = edges_before - pick(main_list.begin, arms.run)[:, None]
    return (arms.run * main_list.width)[:, None] + column * arms.live


def _vectors(slots: Slots, pairs: Pairs, rcut: float, dtype: torch.dtype) -> Tensor:
    """Return `Rows.vector`."""
    # A zero vector in a dead slot would give NaN gradients, however the result is masked.
    beyond_cutoff = (rcut + 1, 0.0, 0.0)
    components = [
        torch.where(slots.live, pick(axis, slots.pair).to(dtype), dead)
        for axis, dead in zip(pairs.vector, beyond_cutoff, strict=True)
    ]
    return torch.stack(components, 1)
