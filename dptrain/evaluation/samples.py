"""What a picture needs of any number of labels and predictions, in bounded memory."""

from typing import TYPE_CHECKING

import numpy as np

from dptrain.graph.structure import Floats, Ints

if TYPE_CHECKING:
    from dptrain.metrics import Pair

RANDOM_POINTS, WORST_POINTS = 10_000, 500
_BINS = 4096


class Histogram:
    """Exact counts in equal bins around zero. The bins double in width whenever a value lies outside."""

    def __init__(self) -> None:
        self._width, self._counts = 2.0**-60, np.zeros(_BINS, np.int64)

    def add(self, values: Floats) -> None:
        largest = np.abs(values).max()
        while largest >= self._width * (_BINS // 2):
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
            self._width *= 2
        bins = np.floor(values / self._width).astype(np.int64) + _BINS // 2
        self._counts += np.bincount(bins, minlength=_BINS)

    def bars(self, most: int) -> tuple[Ints, Floats]:
        """The counts and edges of at most about this many bars, from the first value to the last."""
        first, last = np.flatnonzero(self._counts)[[0, -1]]
        merged = (last - first) // most + 1
        starts = np.arange(first, last + 1, merged)
        edges = (np.append(starts, starts[-1] + merged) - _BINS // 2) * self._width
        return np.add.reduceat(self._counts, starts), edges


class Points:
    """Of one quantity: a histogram of all errors, a random sample of points, and the worst points."""

    def __init__(self, n_tags: int) -> None:
        self.count = 0
        self._histogram, self._random = Histogram(), np.random.default_rng(0)
        # Rows of a random key, the label, the prediction and the tags: those kept, then new ones. It is one
        # block, because small arrays that outlive the model's large ones would fragment the heap.
        self._rows = np.empty((2 * RANDOM_POINTS + WORST_POINTS, 3 + n_tags))
        self._n_kept = self._n_rows = 0

    def add(self, label: Floats, prediction: Floats, tags: Floats | Ints) -> None:
        """`tags` has a row for each point."""
        new = np.column_stack([self._random.random(label.size), label.ravel(), prediction.ravel(), tags])
        self.count += len(new)
        for start in range(0, len(new), RANDOM_POINTS):
            part = new[start : start + RANDOM_POINTS]
            if self._n_rows + len(part) > len(self._rows):
                self._thin()
            self._rows[self._n_rows : self._n_rows + len(part)] = part
            self._n_rows += len(part)

    def sample(self) -> tuple[Floats, Floats, Floats]:
        """Labels, predictions and tags, in random order so that no element or system hides the others."""
        self._thin()
        rows = self._rows[: self._n_kept]
        return rows[:, 1], rows[:, 2], rows[:, 3:]

    def histogram(self) -> Histogram:
        self._thin()
        return self._histogram

    def _thin(self) -> None:
        if self._n_kept == self._n_rows:
            return
        rows = self._rows[: self._n_rows]
        self._histogram.add(rows[self._n_kept :, 2] - rows[self._n_kept :, 1])
        rows = rows[np.argsort(rows[:, 0])]
        kept = np.arange(len(rows)) < RANDOM_POINTS
        kept[np.argsort(np.abs(rows[:, 2] - rows[:, 1]))[-WORST_POINTS:]] = True
        self._n_kept = self._n_rows = int(kept.sum())
        self._rows[: self._n_kept] = rows[kept]


class Samples(dict[str, Points]):
    """The points of each quantity. Energies are tagged with each type's share, and atoms with their type."""

    def __init__(self, n_types: int) -> None:
        super().__init__()
        self._n_types = n_types

    def add(self, pairs: dict[str, "Pair"], atype: Ints) -> None:
        tags: dict[str, Floats | Ints] = {
            "e_peratom": np.bincount(atype, minlength=self._n_types)[None] / len(atype),
            "f": atype.repeat(3)[:, None],
            "v_peratom": np.empty((9, 0)),
            "s": np.empty((9, 0)),
            "ae": atype[:, None],
        }
        for name in pairs.keys() & tags.keys():
            if name not in self:
                self[name] = Points(tags[name].shape[1])
            self[name].add(pairs[name].label, pairs[name].prediction, tags[name])
