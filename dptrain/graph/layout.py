"""Laying edges out in rows of equal width, so that sums over neighbours become batched matrix products.

Each edge has an integer *key*, such as its centre. Only edges with the same key share a row.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.graph.graph import MIN_SIZE
from dptrain.graph.structure import Ints

# What one more row costs a model, in slots: its moment has to be stored and added to its atom's.
_ROW_COST = 8


class RowLayout(NamedTuple):
    """The place of each edge in rows of equal width.

    Attributes:
        slot: (edges,) each edge's index in the flattened rows.
        key: (rows,) the key that the edges of each row share.
    """

    slot: Ints
    key: Ints
    width: int

    def fill(self, values: NDArray[np.generic], dead: float | tuple[float, ...]) -> Tensor:
        """Put (edges, ...) values into (rows, width, ...), and `dead` into the other slots."""
        source = np.full(len(self.key) * self.width, len(values))
        source[self.slot] = np.arange(len(values))
        padded = np.concatenate([values, np.array([dead], values.dtype)])
        return torch.from_numpy(padded.take(source.reshape(-1, self.width), axis=0))


def rank_within(key: Ints) -> Ints:
    """Number the items that share a key from 0, in the order in which they come."""
    # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
    order = np.argsort(key.astype(np.min_scalar_type(key.max(initial=0))), kind="stable")
    counts = np.bincount(key)
    rank = np.empty_like(key)
    rank[order] = np.arange(len(key)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank


def one_row_each(key: Ints, n_keys: int) -> RowLayout:
    """Give every key one row, as wide as the fullest needs."""
    rank = rank_within(key)
    width = max(MIN_SIZE, int(rank.max(initial=0)) + 1)
    return RowLayout(slot=key * width + rank, key=np.arange(n_keys), width=width)


def rows_as_needed(key: Ints, n_keys: int, width: int) -> RowLayout:
    """Give every key as many rows as it needs, perhaps none."""
    n_rows = _rows_for(np.bincount(key, minlength=n_keys), width)
    n_rows[-1] += max(0, MIN_SIZE - n_rows.sum())
    first_row = np.cumsum(n_rows) - n_rows
    slot = first_row[key] * width + rank_within(key)
    return RowLayout(slot=slot, key=np.repeat(np.arange(n_keys), n_rows), width=width)


def cheapest_width(key: Ints) -> int:
    """Return the width for `rows_as_needed` that costs a model least."""
    keys_by_count = np.bincount(np.bincount(key))  # how many keys have 0, 1, 2, ... edges
    widths = np.arange(MIN_SIZE, max(MIN_SIZE + 1, len(keys_by_count)))
    rows_by_width = _rows_for(np.arange(len(keys_by_count)), widths[:, None]) @ keys_by_count
    return int(widths[np.argmin(rows_by_width * (widths + _ROW_COST))])


def tiles(key: Ints) -> tuple[Ints, Ints]:
    """Return the first and the second row of every ordered pair of rows that share one of the sorted keys."""
    begin = np.searchsorted(key, key)
    end = np.searchsorted(key, key, side="right")
    first = np.repeat(np.arange(len(key)), end - begin)
    return first, begin[first] + rank_within(first)


def _rows_for(n_edges: Ints, width: int | Ints) -> Ints:
    """Divide, rounding up."""
    return -(-n_edges // width)
