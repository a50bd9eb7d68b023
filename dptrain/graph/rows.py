"""Laying a flat list of edges out in rows."""

from typing import NamedTuple

import numpy as np

from dptrain.graph.graph import MIN_SIZE
from dptrain.graph.structure import Ints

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
