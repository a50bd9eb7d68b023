"""The frames with the largest errors."""

import heapq
from itertools import count
from typing import NamedTuple

import numpy as np

from dptrain.data.frame import Frame
from dptrain.metrics import Pair

_RANKED = ("e_peratom", "f", "v_peratom", "s")


class Miss(NamedTuple):
    """A frame's error in one quantity.

    Attributes:
        error: The root mean square over its components, in eV and Å.
        source, frame: Its folder or file and its number there, as `exclude_frames` takes them.
        atom, atom_error: For forces, the atom whose error is the longest vector, and that length.
    """

    error: float
    source: str
    frame: int
    atom: int | None = None
    atom_error: float = 0.0


class Worst:
    """Keeps `size` frames for each quantity. Of equal ones, the first stays."""

    def __init__(self, size: int) -> None:
        self._size, self._arrivals = size, count()
        self._heaps: dict[str, list[tuple[float, int, Miss]]] = {name: [] for name in _RANKED}

    def add(self, frame: Frame, pairs: dict[str, Pair]) -> None:
        for name in pairs.keys() & _RANKED:
            squares = (pairs[name].prediction - pairs[name].label) ** 2
            miss = Miss(float(np.sqrt(squares.mean())), *frame.source)
            if name == "f":
                lengths = np.sqrt(squares.sum(1))
                miss = miss._replace(atom=int(lengths.argmax()), atom_error=float(lengths.max()))
            heap = self._heaps[name]
            push = heapq.heappush if len(heap) < self._size else heapq.heappushpop
            push(heap, (miss.error, -next(self._arrivals), miss))

    def ranked(self) -> dict[str, list[Miss]]:
        """The worst first, for each quantity that has any."""
        return {
            name: [miss for *_, miss in sorted(heap, reverse=True)]
            for name, heap in self._heaps.items()
            if heap
        }
