"""Keeping what a parity plot needs of any number of labels and predictions, in bounded memory."""

from typing import NamedTuple

import numpy as np

from dptrain.graph.structure import Floats, Ints
from dptrain.metrics import INTENSIVE, Pair, Quantity
from dptrain.targets import ENERGY

RANDOM_POINTS = 10_000
WORST_POINTS = 500
_N_BINS = 4096
# The columns in which `Points` keeps a point. Its tags take all those from `_TAGS` on.
_RANDOM_KEY, _LABEL, _PREDICTION, _TAGS = range(4)


class Histogram:
    """Exact counts in equal bins around zero. The bins double in width whenever a value lies outside."""

    def __init__(self) -> None:
        self._bin_width = 2.0**-60
        self._counts = np.zeros(_N_BINS, np.int64)

    def add(self, values: Floats) -> None:
        largest = np.abs(values).max()
        while largest >= self._bin_width * (_N_BINS // 2):
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _N_BINS // 4)
            self._bin_width *= 2
        bins = np.floor(values / self._bin_width).astype(np.int64) + _N_BINS // 2
        self._counts += np.bincount(bins, minlength=_N_BINS)

    def bars(self, most: int) -> tuple[Ints, Floats]:
        """Return the counts and edges of at most about `most` bars, from the lowest value to the highest."""
        first, last = np.flatnonzero(self._counts)[[0, -1]]
        bins_per_bar = (last - first) // most + 1
        starts = np.arange(first, last + 1, bins_per_bar)
        edges = (np.append(starts, starts[-1] + bins_per_bar) - _N_BINS // 2) * self._bin_width
        return np.add.reduceat(self._counts, starts), edges


class PointSample(NamedTuple):
    """The points to draw: `label` and `prediction` are (points,), and `tags` has a row for each."""

    label: Floats
    prediction: Floats
    tags: Floats


class Points:
    """The points of one quantity, kept as a random sample, the worst ones, and a histogram of all errors.

    Attributes:
        count: How many points were added.
    """

    def __init__(self, n_tags: int) -> None:
        self.count = 0
        self._histogram = Histogram()
        self._rng = np.random.default_rng(0)
        # First come the rows that `_thin` has kept, and then new ones. They are one block, because small
        # arrays that outlive the model's large ones would fragment the heap.
        self._rows = np.empty((2 * RANDOM_POINTS + WORST_POINTS, _TAGS + n_tags))
        self._n_kept = 0
        self._n_rows = 0

    def add(self, label: Floats, prediction: Floats, tags: Floats | Ints) -> None:
        """Add a point for each component of `label`. `tags` has a row for each point."""
        new_rows = np.column_stack([self._rng.random(label.size), label.ravel(), prediction.ravel(), tags])
        self.count += len(new_rows)
        for start in range(0, len(new_rows), RANDOM_POINTS):
            part = new_rows[start : start + RANDOM_POINTS]
            if self._n_rows + len(part) > len(self._rows):
                self._thin()
            self._rows[self._n_rows : self._n_rows + len(part)] = part
            self._n_rows += len(part)

    def sample(self) -> PointSample:
        """Return the points that are kept, in random order so that no element or system hides the others."""
        self._thin()
        rows = self._rows[: self._n_kept]
        return PointSample(rows[:, _LABEL], rows[:, _PREDICTION], rows[:, _TAGS:])

    def histogram(self) -> Histogram:
        """Return the histogram of the errors of all points that were added."""
        self._thin()
        return self._histogram

    def _thin(self) -> None:
        """Count the new rows in the histogram; then keep those with the lowest keys or the largest errors."""
        if self._n_kept == self._n_rows:
            return
        rows = self._rows[: self._n_rows]
        errors = rows[:, _PREDICTION] - rows[:, _LABEL]
        self._histogram.add(errors[self._n_kept :])
        order = np.argsort(rows[:, _RANDOM_KEY])
        is_kept = np.arange(len(rows)) < RANDOM_POINTS
        is_kept[np.argsort(np.abs(errors[order]))[-WORST_POINTS:]] = True
        self._n_kept = int(is_kept.sum())
        self._n_rows = self._n_kept
        self._rows[: self._n_kept] = rows[order[is_kept]]


class Samples(dict[str, Points]):
    """The points of each quantity that is plotted, by its name."""

    def __init__(self, n_types: int) -> None:
        super().__init__()
        self._n_types = n_types

    def add(self, pairs: dict[str, Pair], atype: Ints, group: int = 0) -> None:
        """Add one frame, from what `compare` gives for it, the types of its atoms and its group's number."""
        for name in pairs.keys() & INTENSIVE.keys():
            pair = pairs[name]
            rows = pair.counted
            if not len(rows):
                continue
            quantity = INTENSIVE[name]
            types = atype[rows] if quantity.target.per_atom else atype
            tags = self._tags(quantity, types, group, n_components=pair.label.shape[1])
            if name not in self:
                self[name] = Points(n_tags=tags.shape[1])
            self[name].add(pair.label[rows], pair.prediction[rows], tags)

    def _tags(self, quantity: Quantity, atype: Ints, group: int, n_components: int) -> Floats | Ints:
        """Return each point's row: an atom's type, or else the group. An energy adds each type's share."""
        if quantity.target.per_atom:
            return atype.repeat(n_components)[:, None]
        if quantity.target is ENERGY:
            return np.append(group, np.bincount(atype, minlength=self._n_types) / len(atype))[None]
        return np.full((n_components, 1), group)
