"""The order in which frames are drawn."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dptrain.data.orders import STATISTICS, BySystem, Pooled, generator
from dptrain.data.sample import FRAME_COST, bounded_sample, examples_in
from dptrain.data.shares import pooling_rule, resolve_batch_sizes, resolve_probabilities
from dptrain.data.system import Frame, System
from dptrain.graph.structure import Ints

# The most work that statistics take for each of `data_stat_nbatch`, in the units of `sample.py`.
STATISTICS_PER_BATCH = 6000
_ATOMS_AT_ONCE = 300
_PROBED_SYSTEMS, _PROBED_BATCHES = 50, 8


class Draw(NamedTuple):
    """A batch that has been chosen and not yet read: systems, each with indices of its frames."""

    parts: list[tuple[System, list[int]]]

    def read(self) -> list[Frame]:
        return [frame for system, indices in self.parts for frame in system.frames(indices)]

    def cost(self) -> int:
        """Roughly in edges: about 100 for an atom in bulk, and 50 for the atom itself."""
        return sum(
            len(indices) * system.n_atoms * (50 + (100 if system.periodic else min(system.n_atoms, 100)))
            for system, indices in self.parts
        )


class Sampler:
    """An endless, seeded sequence of batches.

    Every random number is a function of the seed and of the number of `draws`, so those are the whole state.

    Attributes:
        systems: Those given, less any that `filter:N` removes.
        pooling: The `batch_size`, if batches hold frames of any systems; else None.
        batch_sizes: Frames per batch for each system, or 1 with pooling. The last of a pass may be short.
        probabilities: The chance that a batch, or with pooling a frame, comes from each system.
    """

    def __init__(
        self,
        systems: Sequence[System],
        batch_size: int | list[int] | str,
        auto_prob: str = "prob_sys_size",
        sys_probs: list[float] | None = None,
        *,
        seed: int,
        count_edges: Callable[[Sequence[System]], Ints] | None = None,
    ) -> None:
        """`count_edges` gives those of each frame, system after system. Only "edges:N" needs it."""
        rule = pooling_rule(batch_size)
        self.pooling = None if rule is None else "{}:{}".format(*rule)
        self.systems, self.batch_sizes = resolve_batch_sizes(systems, batch_size if rule is None else 1)
        n_frames = [system.n_frames for system in self.systems]
        n_batches = [math.ceil(n / size) for n, size in zip(n_frames, self.batch_sizes, strict=True)]
        chances = resolve_probabilities(n_batches, auto_prob, sys_probs, len(systems) - len(self.systems))
        self.probabilities: list[float] = chances.tolist()
        self._order: BySystem | Pooled
        if rule is None:
            self._order = BySystem(n_frames, self.batch_sizes, chances)
        else:
            costs = np.ones(sum(n_frames), np.int64)
            if rule[0] != "mixed":
                costs = np.maximum(costs, np.concatenate([system.sizes() for system in systems]))
            if rule[0] == "edges":
                assert count_edges is not None
                costs = np.maximum(costs, count_edges(systems))  # lone atoms are not free
            self._order = Pooled(n_frames, costs, rule[1], chances)
        self._seed = seed
        self.seek(0)

    def draw(self) -> Draw:
        self.draws += 1
        return Draw([(self.systems[number], indices) for number, indices in self._order.take()])

    def next_batch(self) -> list[Frame]:
        return self.draw().read()

    def seek(self, draws: int) -> None:
        """Go to where that many batches have been drawn."""
        self.draws = draws
        self._order.seek(self._seed, draws)

    def steps_for_epochs(self, epochs: float) -> int:
        """Return the steps in which every system that can be drawn expects `epochs` passes or more."""
        return _ceil(epochs * _ceil(self._order.epoch()))

    def statistics_sample(self, batches_per_system: int) -> Iterator[list[Frame]]:
        """Yield that many random batches of each system, or all it has. `next_batch` is unaffected.

        Where that is too much work, a bounded sample of all the data stands in. One is added where it is
        too little: a few frames cannot speak for a system whose frames differ in their elements.
        """
        budget = STATISTICS_PER_BATCH * batches_per_system
        pairs = list(zip(self.systems, self.batch_sizes, strict=True))
        counts = [min(batches_per_system * size, system.n_frames) for system, size in pairs]
        if (
            sum(n * (each.n_atoms + FRAME_COST) for n, each in zip(counts, self.systems, strict=True))
            <= budget
        ):
            varied, types = False, set[int]()
            for number, ((system, size), count) in enumerate(zip(pairs, counts, strict=True)):
                chosen, formulas = self._some_frames(number, count), set()
                for start in range(0, count, size):
                    yield (frames := system.frames(chosen[start : start + size]))
                    formulas |= {tuple(sorted(frame.structure.atype.tolist())) for frame in frames}
                varied |= len(formulas) > 1 and count < system.n_frames
                types.update(*formulas)
            complete = len(types) == len(self.systems[0].needs.type_map)
            if not varied and (complete or all(kind in types for kind, *_ in examples_in(self.systems))):
                return
        frames, n_atoms = [], 0
        for portion in bounded_sample(self.systems, budget, generator(self._seed, STATISTICS)):
            frames += portion.frames
            n_atoms += sum(len(frame.structure.atype) for frame in portion.frames)
            if n_atoms >= _ATOMS_AT_ONCE:
                yield frames
                frames, n_atoms = [], 0
        if frames:
            yield frames

    def typical_batches(self) -> Iterator[tuple[list[Frame], float]]:
        """A few batches such as training will meet, each with a weight. `next_batch` is unaffected."""
        if isinstance(self._order, Pooled):
            for choice in self._order.first_batches(_PROBED_BATCHES):
                yield Draw([(self.systems[number], indices) for number, indices in choice]).read(), 1.0
            return
        for number, system in enumerate(self.systems[:_PROBED_SYSTEMS]):
            chosen = self._some_frames(number, min(self.batch_sizes[number], system.n_frames))
            yield system.frames(chosen), self.probabilities[number]

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the sequence as plain data."""
        return {"data": self._fingerprint, "seed": self._seed, "draws": self.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Continue from `state`, under its seed.

        Returns False, and starts from the beginning, if it was saved for other systems or batch sizes.
        """
        same = state.get("data") == self._fingerprint
        self._seed = state["seed"] if same else self._seed
        self.seek(state["draws"] if same else 0)
        return same

    state = state_dict
    restore = load_state_dict

    def _some_frames(self, number: int, count: int) -> list[int]:
        rng = generator(self._seed, STATISTICS, number)
        return rng.choice(self.systems[number].n_frames, count, replace=False).tolist()

    @cached_property
    def _fingerprint(self) -> str:
        # Only the last part of each path counts, so that moving the data does not reset the order.
        facts = [(Path(system.name).name, system.n_atoms, system.n_frames) for system in self.systems]
        return hashlib.sha256(ascii((facts, self.pooling or self.batch_sizes)).encode()).hexdigest()


def _ceil(value: float) -> int:
    # n / (n / total) can come out a rounding error above the total, which must not add a step.
    return math.ceil(value * (1 - 1e-13))


# The steps whose batches are sorted together. More would match costs better, and mix systems less evenly.
_WINDOW = 32


class Position(NamedTuple):
    """A place in the sequence: `steps` groups of `size` into the window that begins after `draws` batches."""

    draws: int
    steps: int
    size: int


class BatchGroups:
    """An endless sequence of `size` batches at a time, of about equal cost so that no rank waits for another.

    The sampler's batches are all used, and each stays within a few dozen steps of its turn.
    """

    def __init__(self, sampler: Sampler, size: int, start: Position | None = None) -> None:
        self._sampler, self._size = sampler, size
        self._window: list[list[Draw]] = []
        self._first, self._taken = sampler.draws, 0
        if start is not None and start.steps:
            # With another size, the batches that were used cannot be told apart from those that were not.
            sampler.seek(start.draws + (0 if start.size == size else _WINDOW * start.size))
            self._deal()
            self._taken = start.steps if start.size == size else 0

    def __next__(self) -> list[Draw]:
        if self._taken == len(self._window):
            self._deal()
        self._taken += 1
        return self._window[self._taken - 1]

    def position(self) -> Position:
        if self._taken == len(self._window):
            return Position(self._sampler.draws, 0, self._size)
        return Position(self._first, self._taken, self._size)

    def _deal(self) -> None:
        self._first, self._taken, size = self._sampler.draws, 0, self._size
        draws = [self._sampler.draw() for _ in range(_WINDOW * size if size > 1 else 1)]
        by_cost = sorted(range(len(draws)), key=lambda index: draws[index].cost())
        groups = sorted(sorted(by_cost[start : start + size]) for start in range(0, len(draws), size))
        self._window = [[draws[index] for index in group] for group in groups]


def order_state(sampler: Sampler, position: Position) -> dict[str, Any]:
    """The plain data from which `resume_order` goes on."""
    return sampler.state_dict() | position._asdict()


def resume_order(sampler: Sampler, state: dict[str, Any], size: int) -> tuple[BatchGroups, bool]:
    """Also return whether the order goes on. It starts afresh for other systems or batch sizes."""
    same = sampler.load_state_dict(state)
    return BatchGroups(
        sampler, size, Position(*map(state.__getitem__, Position._fields)) if same else None
    ), same


_FIRST_ROWS, _LAST_ROWS = 15, 5
_NAME_WIDTH = 48
_HEADER = ("system", "atoms", "frames", "batch", "probability", "periodic", "labels")


def describe(title: str, sampler: Sampler) -> list[str]:
    """Return the lines of a table with a row per system, or the first and last few, and the totals."""
    systems = sampler.systems
    hidden = len(systems) - _FIRST_ROWS - _LAST_ROWS
    rows: list[tuple[str, ...]] = [_HEADER]
    if hidden > 1:
        rows += [_row(sampler, number) for number in range(_FIRST_ROWS)]
        rows.append((f"... {hidden} more", *[""] * (len(_HEADER) - 1)))
        rows += [_row(sampler, number) for number in range(-_LAST_ROWS, 0)]
    else:
        rows += [_row(sampler, number) for number in range(len(systems))]

    n_frames = sum(system.n_frames for system in systems)
    label_counts: Counter[str] = Counter()
    for system in systems:
        label_counts.update(system.label_counts)
    rows.append(("total", "", str(n_frames), "", "", "", _labels(label_counts, n_frames)))

    name_width, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{title}: {len(systems)} system{'' if len(systems) == 1 else 's'}"]
    if sampler.pooling:
        lines[0] += f", drawn together in batches of {sampler.pooling}"
    for name, *cells, labels in rows:
        lines.append("  ".join(["", name.ljust(name_width), *map(str.rjust, cells, widths), labels]).rstrip())
    if n_weighted := sum(system.count("label_weights") for system in systems):
        lines.append(f"  Weights in the data scale the loss of {n_weighted} of these frames.")
    return lines


def _row(sampler: Sampler, number: int) -> tuple[str, ...]:
    system = sampler.systems[number]
    return (
        # The end of a path is what tells systems apart.
        system.name if len(system.name) <= _NAME_WIDTH else "..." + system.name[3 - _NAME_WIDTH :],
        str(system.n_atoms),
        str(system.n_frames),
        "-" if sampler.pooling else str(sampler.batch_sizes[number]),
        f"{sampler.probabilities[number]:#.3g}",
        _periodicity(system),
        _labels(system.label_counts, system.n_frames),
    )


def _periodicity(system: System) -> str:
    if system.count("box") == system.n_frames and not system.count("pbc"):
        return "yes"
    return "partly" if system.periodic else "no"


def _labels(counts: Mapping[str, int], n_frames: int) -> str:
    """List the labels, with the number of frames for any that some frames lack."""
    return ", ".join(name if n == n_frames else f"{name} ({n})" for name, n in counts.items()) or "none"
