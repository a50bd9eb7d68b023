"""Sources of which some frames are left out, while the others keep their numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dptrain.data.source import Group, Record, Source
from dptrain.errors import UserError
from dptrain.graph.structure import Ints


class Subset(Source):
    """Frames that are numbered as in the user's file. Those left out have no contents, and no system.

    Args:
        stored: What holds the frames that are kept; None if none is.
        stored_rows: (frames,) each frame's row in `stored`, rising, or −1 if the frame is left out.
        predicted: The numbers of the frames whose labels are a model's predictions.
    """

    def __init__(self, name: str, stored: Source | None, stored_rows: Ints, predicted: Ints) -> None:
        self.name = name
        self.predicted = predicted
        self._stored = stored
        self._stored_rows = stored_rows
        self.elements = [] if stored is None else stored.elements
        self.declared = stored is not None and stored.declared
        self.contents = np.zeros(len(stored_rows), np.uint16 if stored is None else stored.contents.dtype)
        if stored is not None:
            kept = stored_rows >= 0
            self.contents[kept] = stored.contents[stored_rows[kept]]

    def read(self, rows: Sequence[int]) -> list[Record]:
        stored_rows = [self._stored_rows.item(row) for row in rows]
        if self._stored is None or -1 in stored_rows:
            raise UserError(f"{self.name}: frame {rows[stored_rows.index(-1)]} is left out.")
        return self._stored.read(stored_rows)

    def groups(self) -> list[Group]:
        if self._stored is None:
            return []
        numbers = self._numbers(self._stored)
        groups = []
        for name, n_atoms, stored_rows in self._stored.groups():
            rows = numbers[stored_rows]
            if (rows >= 0).any():
                groups.append(Group(name, n_atoms, rows[rows >= 0]))
        return groups

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        assert self._stored is not None
        return self._stored.sizes(self._stored_rows[rows])

    def examples(self) -> Mapping[int, Sequence[int]]:
        if self._stored is None:
            return {}
        numbers = self._numbers(self._stored)
        return {
            kind: [numbers.item(row) for row in stored_rows if numbers[row] >= 0]
            for kind, stored_rows in self._stored.examples().items()
        }

    def _numbers(self, stored: Source) -> Ints:
        """Return the frame number of each row of `stored`, or −1."""
        kept = np.flatnonzero(self._stored_rows >= 0)
        numbers = np.full(len(stored.contents), -1)
        numbers[self._stored_rows[kept]] = kept
        return numbers
