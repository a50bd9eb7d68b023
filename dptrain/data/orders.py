"""The two ways of drawing batches. In both, a batch is a function of the seed and of its number."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dptrain.graph.structure import Floats, Ints

Choice = list[tuple[int, list[int]]]
"""A batch: the numbers of systems, each with indices of its frames."""

# The keys of the independent streams of random numbers that one seed gives.
CHOOSING, SHUFFLING, STATISTICS, POOLING, TASKS = range(5)
_DRAWS_PER_BLOCK = 1024
_FRAMES_PER_ROUND = 2**14


def generator(seed: int, *key: int) -> np.random.Generator:
    """Return the random numbers that belong to this seed and key."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class SystemOrder:
    """An order in which each batch is the next of one system, and that system is chosen at random."""

    _choices: list[int]  # the systems of the current block of draws
    _shuffled: dict[int, Ints]  # each system's frames, in the order of its current pass

    def __init__(self, n_frames: Sequence[int], batch_sizes: Sequence[int], probabilities: Floats) -> None:
        self._n_frames = n_frames
        self._batch_sizes = batch_sizes
        self._probabilities = probabilities
        self._n_batches = [math.ceil(n / size) for n, size in zip(n_frames, batch_sizes, strict=True)]
        cumulative = np.cumsum(probabilities)
        self._cumulative = cumulative / cumulative[-1]

    def seek(self, seed: int, draws: int) -> None:
        """Go to where that many batches have been drawn."""
        self._seed = seed
        self._draws = draws
        self._choices = []
        self._shuffled = {}
        self._batches_taken = np.zeros(len(self._n_frames), np.int64)
        for block, first in enumerate(range(0, draws, _DRAWS_PER_BLOCK)):
            np.add.at(self._batches_taken, self._choose(block)[: draws - first], 1)

    def take(self) -> Choice:
        """Return the next batch."""
        block, offset = divmod(self._draws, _DRAWS_PER_BLOCK)
        if offset == 0 or not self._choices:
            self._choices = self._choose(block).tolist()
        number = self._choices[offset]

        size = self._batch_sizes[number]
        passes, batch = divmod(int(self._batches_taken[number]), self._n_batches[number])
        if batch == 0 or number not in self._shuffled:
            rng = generator(self._seed, SHUFFLING, number, passes)
            self._shuffled[number] = rng.permutation(self._n_frames[number])
        self._draws += 1
        self._batches_taken[number] += 1
        return [(number, self._shuffled[number][batch * size : (batch + 1) * size].tolist())]

    def epoch(self) -> float:
        """Return the number of batches in which every system that can be drawn expects a pass."""
        return max(n / p for n, p in zip(self._n_batches, self._probabilities.tolist(), strict=True) if p > 0)

    def _choose(self, block: int) -> Ints:
        """Return the system of each draw in a block."""
        uniform = generator(self._seed, CHOOSING, block).random(_DRAWS_PER_BLOCK)
        return np.searchsorted(self._cumulative, uniform, side="right")


class _Round(NamedTuple):
    """The frames of a round in their order, and the positions where each batch starts and the last ends."""

    frames: Ints
    cuts: Ints

    @property
    def n_batches(self) -> int:
        return len(self.cuts) - 1

    def batch(self, index: int) -> Ints:
        return self.frames[self.cuts[index] : self.cuts[index + 1]]


class PooledOrder:
    """An order that shuffles the frames of all systems together, and cuts them into batches of a given cost.

    A *pass* has as many frames as the systems that can be drawn, and each system its probability's share of
    them. A *round* is one pass or, for small data, many, so that seeking far ahead takes few steps.

    Args:
        costs: An entry of 1 or more for each frame, system after system.
        budget: The most that a batch of several frames may cost.
    """

    def __init__(self, n_frames: Sequence[int], costs: Ints, budget: int, probabilities: Floats) -> None:
        counts = np.array(n_frames)
        self._starts = np.cumsum(counts) - counts
        self._costs = costs
        self._budget = min(budget, 2**53)
        self._pool = np.flatnonzero((probabilities > 0).repeat(counts))
        # How often a frame of each system is drawn in a pass, on average.
        turns = probabilities * len(self._pool) / counts
        self._fewest_turns = float(turns[turns > 0].min())
        is_even = np.allclose(turns[turns > 0], 1, rtol=1e-9, atol=0)
        self._turns = None if is_even else turns.repeat(counts)[self._pool]
        self._passes_per_round = math.ceil(_FRAMES_PER_ROUND / len(self._pool))

    def seek(self, seed: int, draws: int) -> None:
        """Go to where that many batches have been drawn."""
        self._seed = seed
        # This is an empty round before the first, from which `take` catches up.
        self._round_number = -1
        self._round = _Round(np.zeros(0, np.int64), np.zeros(1, np.int64))
        self._next_batch = draws

    def take(self) -> Choice:
        """Return the next batch."""
        while self._next_batch >= self._round.n_batches:
            self._next_batch -= self._round.n_batches
            self._round_number += 1
            self._round = self._make_round(self._round_number)
        self._next_batch += 1
        return self._by_system(self._round.batch(self._next_batch - 1))

    def first_batches(self, count: int) -> list[Choice]:
        """Return the first batches of the order, without moving in it."""
        first = self._make_round(0)
        return [self._by_system(first.batch(index)) for index in range(min(count, first.n_batches))]

    def epoch(self) -> float:
        """Return the number of batches in which every system that can be drawn expects a pass."""
        return self._make_round(0).n_batches / self._passes_per_round / self._fewest_turns

    def _by_system(self, frames: Ints) -> Choice:
        """Turn numbers that run through all systems into systems and indices."""
        frames = np.sort(frames)
        numbers = np.searchsorted(self._starts, frames, side="right") - 1
        indices: dict[int, list[int]] = {}
        for number, index in zip(numbers.tolist(), (frames - self._starts[numbers]).tolist(), strict=True):
            indices.setdefault(number, []).append(index)
        return list(indices.items())

    def _make_round(self, number: int) -> _Round:
        frames = self._shuffled_frames(generator(self._seed, POOLING, number))
        pass_length = len(self._pool)
        costs = self._costs[frames]
        positions = np.arange(len(frames))
        spent = np.cumsum(costs)
        # Where a batch that began at each position would end: after one frame or more, and within its pass.
        ends = np.searchsorted(spent, spent - costs + self._budget, side="right")
        ends = np.clip(ends, positions + 1, (positions // pass_length + 1) * pass_length)
        cuts = [0]
        while cuts[-1] < len(frames):
            cuts.append(ends.item(cuts[-1]))
        return _Round(frames, np.array(cuts))

    def _shuffled_frames(self, rng: np.random.Generator) -> Ints:
        """Return the frames of one round, pass after pass."""
        length = len(self._pool)
        order = rng.permuted(np.tile(np.arange(length), (self._passes_per_round, 1)), axis=1)
        if self._turns is not None:
            # Systematic sampling: each frame gets its turns, rounded up or down at random.
            marks = np.floor(np.cumsum(self._turns[order], axis=1) + rng.random((self._passes_per_round, 1)))
            marks = np.minimum(marks, length).astype(np.int64)
            marks[:, -1] = length
            repeated = order.repeat(np.diff(marks, axis=1, prepend=0).ravel())
            order = rng.permuted(repeated.reshape(order.shape), axis=1)
        return self._pool[order.ravel()]
