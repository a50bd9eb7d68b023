"""The chemical elements, for the few keys that need more of a type than its name."""

from collections.abc import Sequence
from functools import cache


@cache
def atomic_numbers() -> dict[str, int]:
    """Return the atomic number of each element, by its symbol."""
    from ase.data import atomic_numbers  # ASE is slow to import, and most inputs do without it

    return {symbol: number for symbol, number in atomic_numbers.items() if number}


def non_elements(type_map: Sequence[str]) -> list[str]:
    """Return the names that are not the symbol of an element."""
    return [name for name in type_map if name not in atomic_numbers()]
