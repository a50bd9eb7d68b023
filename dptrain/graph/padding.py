"""Rounding the sizes of a graph up to few distinct values."""

from dptrain.graph.graph import MIN_SIZE


def round_up(size: int) -> int:
    """Return the least of 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `size`."""
    size = max(size, MIN_SIZE)
    step = 1 << max(0, size.bit_length() - 2)
    return -(-size // step) * step
