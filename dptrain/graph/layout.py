"""Laying edges out in rows of equal width, so that sums over neighbours become batched matrix products.

The edges of a list are first divided into *runs*, such as the edges of one centre. Only edges of one run
share a row. Every slot then finds its edge by a gather, which a compiler can fuse with what reads the slot.

This code also runs under a trace, so it may not branch on the values or the sizes of tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dptrain.graph.graph import MIN_SIZE
from dptrain.graph.padding import PADDED_WIDTHS, round_up

# What one more row costs a model, in slots: its moment has to be stored and added to its atom's.
_ROW_COST = 8
# The choice of a width takes longer runs to be this long, which bounds its time.
_LONGEST_RUN = 256
# More pairs than any memory holds.
_MOST_PAIRS = 2**40


class Runs(NamedTuple):
    """The edges of a list, in runs that follow the order of the rows.

    Attributes:
        pair: Indices of pairs, at least one. The edges of a run are adjacent in it.
        begin: (runs,) where each run begins in `pair`.
        length: (runs,) how many edges it has, perhaps none.
        center: (runs,) the place of its centre in the graph.
        neighbor_type: (runs,) the type of its neighbours, in a list by type.
    """

    pair: Tensor
    begin: Tensor
    length: Tensor
    center: Tensor
    neighbor_type: Tensor | None = None


class Slots(NamedTuple):
    """Rows of equal width.

    Attributes:
        pair: (rows, width) the pair in each live slot, and any pair in a dead one.
        live: (rows, width) whether the slot holds an edge.
        run: (rows,) the run of each row. Rows of padding come last, and belong to the last run.
    """

    pair: Tensor
    live: Tensor
    run: Tensor


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, for flat values and an index of one or two axes that is not negative.

    Eager indexing takes three times as long, and a flattened index leaves divisions in compiled loops.
    """
    if index.dim() == 1:
        return values.gather(0, index)
    return values.expand(index.shape[0], -1).gather(1, index)


def indices_of(mask: Tensor) -> Tensor:
    """Return the places at which a flat mask is true."""
    index = mask.nonzero().flatten()
    # Without a bound, Inductor 2.13 asserts one on later sizes that is "too big to convert to int64_t".
    _promise(index.shape[0] <= _MOST_PAIRS)
    return index


def count_by(key: Tensor, weight: Tensor, n_keys: int) -> Tensor:
    """Add up integer or boolean weights by key. Unlike `bincount`, this has a size that a trace knows."""
    return key.new_zeros(n_keys).index_add_(0, key, weight.long())


def read_size(count: Tensor, *, padded: bool = False) -> int:
    """Return the size of an axis that has room for `count` items. In a trace, it is a new symbol."""
    size: int = count.clamp(min=MIN_SIZE).item()  # type: ignore[assignment]
    _promise(size >= MIN_SIZE)
    return round_up(size) if padded else size


def _promise(condition: bool) -> None:
    """Tell a trace something about a size that it has read from the data."""
    if isinstance(condition, torch.SymBool):
        # The first line tells the compiler, which reads only the graph, and the second tells this trace.
        torch.ops.aten._assert_scalar.default(condition, "a size of the graph is out of range")
        torch._check(condition)


def runs_by_center(member: Tensor, center: Tensor, order: Tensor) -> Runs:
    """Return one run for each atom of the graph.

    Args:
        member: (pairs,) which of the pairs are edges of the list.
        center: (pairs,) their centres, which are sorted.
        order: (atoms,) the centre at each place of the graph.
    """
    n_atoms = order.shape[0]
    length = count_by(center, member, n_atoms)
    pair = torch.cat([indices_of(member), center.new_zeros(1)])
    place = torch.arange(n_atoms, device=order.device)
    return Runs(pair, pick(length.cumsum(0) - length, order), pick(length, order), place)


def runs_by_type(
    member: Tensor, center: Tensor, neighbor_type: Tensor, position: Tensor, n_types: int
) -> Runs:
    """Return a run for each neighbour type and centre that occur together.

    The runs are sorted by neighbour type and then by the centre's place in the graph.

    Args:
        member, center, neighbor_type: (pairs,) for pairs that are sorted by centre.
        position: (atoms,) the place of each centre in the graph.
    """
    # Pairs outside the list sort last. torch sorts integers by radix, in one pass for each byte.
    narrow = torch.uint8 if n_types <= torch.iinfo(torch.uint8).max else torch.int32
    sorted_type, pair = torch.where(member, neighbor_type.to(narrow), n_types).sort(stable=True)
    sorted_center = pick(center, pair)
    changes = (sorted_type[1:] != sorted_type[:-1]) | (sorted_center[1:] != sorted_center[:-1])
    outer_bound = changes.new_ones(1)
    bounds = indices_of(torch.cat([outer_bound, changes, outer_bound]))
    _promise(bounds.shape[0] >= MIN_SIZE)
    begin = bounds[:-1]

    run_type = pick(sorted_type, begin).long()
    is_listed = run_type < n_types
    length = (bounds[1:] - begin) * is_listed
    # The runs of pairs outside the list are empty, and go by the last type and the last atom.
    n_atoms = position.shape[0]
    run_center = torch.where(is_listed, pick(position, pick(sorted_center, begin)), n_atoms - 1)
    run_type = run_type.clamp(max=n_types - 1)
    by_row = (run_type * n_atoms + run_center).argsort(stable=True)
    return Runs(pair, *(pick(column, by_row) for column in (begin, length, run_center, run_type)))


def cheapest_width(count: Tensor, *, padded: bool) -> int:
    """Return the width for `rows_as_needed` that costs a model least, for runs of these lengths."""
    count = count.clamp(max=_LONGEST_RUN)
    n_lengths = read_size(count.max() + 1)
    runs_by_length = count_by(count, torch.ones_like(count), n_lengths)
    lengths = torch.arange(n_lengths, dtype=torch.float64, device=count.device)
    widths = lengths + MIN_SIZE
    if padded:
        widths = lengths.new_tensor(PADDED_WIDTHS)
    n_rows = ((lengths / widths[:, None]).ceil() * runs_by_length).sum(1)
    cheapest = (n_rows * (widths + _ROW_COST)).argmin(0, keepdim=True)
    return read_size(pick(widths, cheapest).long().squeeze(0))


def rows_for(count: Tensor, width: int) -> Tensor:
    """Return how many rows each run needs."""
    return (count.double() / width).ceil().long()


def one_row_each(runs: Runs, width: int) -> Slots:
    """Give each of the `runs_by_center` one row, of a width that the longest fits in."""
    return _slots(runs.pair, runs.begin, runs.begin + runs.length, runs.center, width)


def rows_as_needed(runs: Runs, rows_per_run: Tensor, n_rows: int, width: int) -> Slots:
    """Give every run as many rows as it needs, perhaps none, and pad the rows to `n_rows`."""
    run, rank = spread(rows_per_run, n_rows)
    begin = pick(runs.begin, run)
    return _slots(runs.pair, begin + rank * width, begin + pick(runs.length, run), run, width)


def tiles(slots: Slots, rows_per_run: Tensor, n_tiles: int) -> tuple[Tensor, Tensor]:
    """Return the first and the second row of every ordered pair of rows in one run, padded to `n_tiles`.

    The last row must be dead, since it is the first row of the tiles of padding.
    """
    first, rank = spread(pick(rows_per_run, slots.run) * slots.live[:, 0], n_tiles)
    first_row_of_run = rows_per_run.cumsum(0) - rows_per_run
    second = pick(first_row_of_run, pick(slots.run, first)) + rank
    return first, torch.where(pick(slots.live[:, 0], first), second, first)


def unordered_tiles(center: Tensor, is_live: Tensor, n_atoms: int, *, padded: bool) -> tuple[Tensor, Tensor]:
    """Return the two rows of every pair of live rows with one centre, the earlier row first.

    The last row must be dead, since the tiles of padding have it as both of their rows.
    """
    key, by_center = torch.where(is_live, center, n_atoms).sort(stable=True)
    place = torch.arange(key.shape[0], device=key.device)
    n_partners = (torch.searchsorted(key, key, right=True) - place) * (key < n_atoms)
    first, rank = spread(n_partners, read_size(n_partners.sum(), padded=padded))
    second = first + rank * (pick(key, first) < n_atoms)
    return pick(by_center, first), pick(by_center, second)


def spread(counts: Tensor, n_items: int) -> tuple[Tensor, Tensor]:
    """Deal out items in order, `counts[k]` to owner k, and return each item's owner and its rank there.

    Items that are left over go to the last owner.
    """
    begin = counts.cumsum(0) - counts
    item = torch.arange(n_items, device=counts.device)
    owner = torch.searchsorted(begin, item, right=True) - 1
    return owner, item - pick(begin, owner)


def _slots(pair: Tensor, begin: Tensor, end: Tensor, run: Tensor, width: int) -> Slots:
    """Fill each row with as many as it holds of the entries of `pair` from `begin` to `end`."""
    entry = begin[:, None] + torch.arange(width, device=pair.device)
    live = entry < end[:, None]
    return Slots(pick(pair, torch.where(live, entry, 0)), live, run)
