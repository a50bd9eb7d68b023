"""The order in which frames are drawn."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dptrain.data.frame import Frame
from dptrain.data.shares import resolve_batch_sizes, resolve_probabilities
from dptrain.data.system import System
from dptrain.graph.structure import Ints

_CHOOSING, _SHUFFLING, _STATISTICS = range(3)
_DRAWS_PER_BLOCK = 1024


class Sampler:
    """An endless, seeded sequence of batches, each from one system.

    Every random number is a function of the seed and of counters, so those are the whole state.

    Attributes:
        systems: Those given, less any that `filter:N` removes.
        batch_sizes: Frames per batch for each system. The last batch of a pass may be short.
        probabilities: The chance that a batch comes from each system.
    """

    _choices: list[int]  # the systems of the current block of draws
    _orders: dict[int, Ints]  # each system's frames, shuffled for its current pass

    def __init__(
        self,
        systems: Sequence[System],
        batch_size: int | list[int] | str,
        auto_prob: str = "prob_sys_size",
        sys_probs: list[float] | None = None,
        *,
        seed: int,
    ) -> None:
        self.systems, self.batch_sizes = resolve_batch_sizes(systems, batch_size)
        self._n_batches = [
            math.ceil(system.n_frames / size)
            for system, size in zip(self.systems, self.batch_sizes, strict=True)
        ]
        self.probabilities: list[float] = resolve_probabilities(
            self._n_batches, auto_prob, sys_probs, n_filtered=len(systems) - len(self.systems)
        ).tolist()
        cumulative = np.cumsum(self.probabilities)
        self._cumulative = cumulative / cumulative[-1]
        self._start_at(seed, [0] * len(self.systems))

    def next_batch(self) -> list[Frame]:
        """Draw a system by its probability and return its next shuffled batch."""
        block, place = divmod(self._draws, _DRAWS_PER_BLOCK)
        if place == 0 or not self._choices:
            uniform = self._generator(_CHOOSING, block).random(_DRAWS_PER_BLOCK)
            self._choices = np.searchsorted(self._cumulative, uniform, side="right").tolist()
        chosen = self._choices[place]

        system, size = self.systems[chosen], self.batch_sizes[chosen]
        passes, batch = divmod(self._taken[chosen], self._n_batches[chosen])
        if batch == 0 or chosen not in self._orders:
            self._orders[chosen] = self._generator(_SHUFFLING, chosen, passes).permutation(system.n_frames)
        self._draws += 1
        self._taken[chosen] += 1
        return system.frames(self._orders[chosen][batch * size : (batch + 1) * size].tolist())

    def steps_for_epochs(self, epochs: float) -> int:
        """Return the steps in which every system that can be drawn expects `epochs` passes or more."""
        epoch = max(n / p for n, p in zip(self._n_batches, self.probabilities, strict=True) if p > 0)
        return _ceil(epochs * _ceil(epoch))

    def statistics_sample(self, batches_per_system: int) -> Iterator[list[Frame]]:
        """Yield that many random batches of each system, or all it has. `next_batch` is unaffected."""
        for number, (system, size) in enumerate(zip(self.systems, self.batch_sizes, strict=True)):
            count = min(batches_per_system * size, system.n_frames)
            chosen = self._generator(_STATISTICS, number).choice(system.n_frames, count, replace=False)
            for start in range(0, count, size):
                yield system.frames(chosen[start : start + size].tolist())

    def state(self) -> dict[str, Any]:
        """Return the position in the sequence as plain data."""
        return {"data": self._fingerprint(), "seed": self._seed, "batches_taken": list(self._taken)}

    def restore(self, state: dict[str, Any]) -> bool:
        """Continue from `state`, under its seed.

        Returns False, and starts from the beginning, if it was saved for other systems or batch sizes.
        """
        if state.get("data") != self._fingerprint():
            self._start_at(self._seed, [0] * len(self.systems))
            return False
        self._start_at(state["seed"], list(state["batches_taken"]))
        return True

    def _start_at(self, seed: int, taken: list[int]) -> None:
        self._seed = seed
        self._taken = taken
        self._draws = sum(taken)
        self._choices = []
        self._orders = {}

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _fingerprint(self) -> str:
        # Only the last part of each path counts, so that moving the data does not reset the order.
        facts = [(Path(system.name).name, system.n_atoms, system.n_frames) for system in self.systems]
        return hashlib.sha256(ascii((facts, self.batch_sizes)).encode()).hexdigest()


def _ceil(value: float) -> int:
    # n / (n / total) can come out a rounding error above the total, which must not add a step.
    return math.ceil(value * (1 - 1e-13))
