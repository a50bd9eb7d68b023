"""The order in which frames are drawn."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dptrain.data.frame import Frame
from dptrain.data.shares import resolve_batch_sizes, resolve_probabilities
from dptrain.data.system import System
from dptrain.graph.structure import Ints

_CHOOSING, _SHUFFLING, _STATISTICS = range(3)
_DRAWS_PER_BLOCK = 1024


class Draw(NamedTuple):
    """A batch that has been chosen and not yet read."""

    system: System
    indices: list[int]

    def read(self) -> list[Frame]:
        return self.system.frames(self.indices)

    def cost(self) -> int:
        """Roughly in edges: about 100 for an atom in bulk, and 50 for the atom itself."""
        atoms = self.system.n_atoms
        return len(self.indices) * atoms * (50 + (100 if self.system.periodic else min(atoms, 100)))


class Sampler:
    """An endless, seeded sequence of batches, each from one system.

    Every random number is a function of the seed and of the number of `draws`, so those are the whole state.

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
        self._seed = seed
        self.seek(0)

    def draw(self) -> Draw:
        """Choose a system by its probability, and its next shuffled batch."""
        block, place = divmod(self.draws, _DRAWS_PER_BLOCK)
        if place == 0 or not self._choices:
            self._choices = self._choose(block).tolist()
        chosen = self._choices[place]

        system, size = self.systems[chosen], self.batch_sizes[chosen]
        passes, batch = divmod(int(self._taken[chosen]), self._n_batches[chosen])
        if batch == 0 or chosen not in self._orders:
            self._orders[chosen] = self._generator(_SHUFFLING, chosen, passes).permutation(system.n_frames)
        self.draws += 1
        self._taken[chosen] += 1
        return Draw(system, self._orders[chosen][batch * size : (batch + 1) * size].tolist())

    def next_batch(self) -> list[Frame]:
        return self.draw().read()

    def seek(self, draws: int) -> None:
        """Go to where that many batches have been drawn."""
        self.draws, self._taken = draws, np.zeros(len(self.systems), np.int64)
        self._choices, self._orders = [], {}
        for block, first in enumerate(range(0, draws, _DRAWS_PER_BLOCK)):
            np.add.at(self._taken, self._choose(block)[: draws - first], 1)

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
        return {"data": self._fingerprint, "seed": self._seed, "draws": self.draws}

    def restore(self, state: dict[str, Any]) -> bool:
        """Continue from `state`, under its seed.

        Returns False, and starts from the beginning, if it was saved for other systems or batch sizes.
        """
        same = state.get("data") == self._fingerprint
        self._seed = state["seed"] if same else self._seed
        self.seek(state["draws"] if same else 0)
        return same

    def _choose(self, block: int) -> Ints:
        uniform = self._generator(_CHOOSING, block).random(_DRAWS_PER_BLOCK)
        return np.searchsorted(self._cumulative, uniform, side="right")

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    @cached_property
    def _fingerprint(self) -> str:
        # Only the last part of each path counts, so that moving the data does not reset the order.
        facts = [(Path(system.name).name, system.n_atoms, system.n_frames) for system in self.systems]
        return hashlib.sha256(ascii((facts, self.batch_sizes)).encode()).hexdigest()


def _ceil(value: float) -> int:
    # n / (n / total) can come out a rounding error above the total, which must not add a step.
    return math.ceil(value * (1 - 1e-13))
