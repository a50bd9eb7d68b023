"""The sampler, which draws batches in a seeded order, the dealing of them to ranks, and their table."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dptrain.data.orders import STATISTICS, Choice, PooledOrder, SystemOrder, generator
from dptrain.data.shares import PoolingRule, pooling_rule, resolve_batch_sizes, resolve_probabilities
from dptrain.data.subsample import FRAME_COST, bounded_sample, examples_in
from dptrain.data.system import Frame, System
from dptrain.graph.structure import Ints

# The most work that statistics take for each of `data_stat_nbatch`, in the units of `subsample.py`.
STATISTICS_PER_BATCH = 6000
# This size fixes the order in which statistics are summed, and so the last bits of a model's weights.
_STATISTICS_ATOMS_AT_ONCE = 300
# In `spread_batches`, a batch of small frames has at least this many atoms.
_FEWEST_ATOMS = 32
# The most systems, or with pooling the most batches, that `typical_batches` takes.
_PROBED_SYSTEMS = 50
_PROBED_BATCHES = 8
# The cost of a batch is roughly in edges: those of an atom in bulk, and some more for the atom itself.
_EDGES_IN_BULK = 100
_ATOM_COST = 50
# The steps whose batches are sorted together. More would match costs better, and mix systems less evenly.
_WINDOW = 32

# The table of `describe` shows this many systems from the start and from the end of a long list.
_FIRST_ROWS = 15
_LAST_ROWS = 5
_NAME_WIDTH = 48


class Draw(NamedTuple):
    """A batch that has been chosen and not yet read: systems, each with indices of its frames."""

    parts: list[tuple[System, list[int]]]

    def read(self) -> list[Frame]:
        return [frame for system, indices in self.parts for frame in system.frames(indices)]

    def cost(self) -> int:
        """Estimate the work of a step on this batch, without reading it."""
        cost = 0
        for system, indices in self.parts:
            edges_per_atom = _EDGES_IN_BULK if system.periodic else min(system.n_atoms, _EDGES_IN_BULK)
            cost += len(indices) * system.n_atoms * (_ATOM_COST + edges_per_atom)
        return cost


class Sampler:
    """An endless, seeded sequence of batches.

    Every random number is a function of the seed and of the number of `draws`, so those are the whole state.

    Args:
        count_edges: Gives the number of edges in each frame, system after system. Only "edges:N" needs it.

    Attributes:
        systems: The systems that were given, less any that `filter:N` removes.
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
        rule = pooling_rule(batch_size)
        self.pooling = None if rule is None else f"{rule.measure}:{rule.limit}"
        self.systems, self.batch_sizes = resolve_batch_sizes(systems, batch_size if rule is None else 1)
        n_frames = [system.n_frames for system in self.systems]
        n_batches = [math.ceil(n / size) for n, size in zip(n_frames, self.batch_sizes, strict=True)]
        chances = resolve_probabilities(n_batches, auto_prob, sys_probs, len(systems) - len(self.systems))
        self.probabilities: list[float] = chances.tolist()
        self._order: SystemOrder | PooledOrder
        if rule is None:
            self._order = SystemOrder(n_frames, self.batch_sizes, chances)
        else:
            costs = _frame_costs(systems, rule, count_edges)
            self._order = PooledOrder(n_frames, costs, rule.limit, chances)
        self._seed = seed
        self.seek(0)

    def draw(self) -> Draw:
        """Choose the next batch, without reading it."""
        self.draws += 1
        return self._draw_of(self._order.take())

    def next_batch(self) -> list[Frame]:
        """Choose the next batch and read it."""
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
        counts = [
            min(batches_per_system * size, system.n_frames)
            for system, size in zip(self.systems, self.batch_sizes, strict=True)
        ]
        work = sum(
            count * (system.n_atoms + FRAME_COST) for system, count in zip(self.systems, counts, strict=True)
        )
        if work <= budget:
            is_representative = yield from self._batches_of_each_system(counts)
            if is_representative:
                return
        yield from self._bounded_sample(budget)

    def _batches_of_each_system(self, counts: Sequence[int]) -> Generator[list[Frame], None, bool]:
        """Yield that many random frames of each system; return whether they can speak for all the data."""
        may_miss_formulas = False
        seen_types: set[int] = set()
        for number, (system, size) in enumerate(zip(self.systems, self.batch_sizes, strict=True)):
            chosen = self._random_indices(number, counts[number])
            formulas = set()
            for start in range(0, len(chosen), size):
                frames = system.frames(chosen[start : start + size])
                yield frames
                formulas |= {tuple(sorted(frame.structure.atype.tolist())) for frame in frames}
            may_miss_formulas |= len(formulas) > 1 and len(chosen) < system.n_frames
            seen_types.update(*formulas)
        if may_miss_formulas:
            return False
        if len(seen_types) == len(self.systems[0].needs.type_map):
            return True
        return all(example.atom_type in seen_types for example in examples_in(self.systems))

    def _bounded_sample(self, budget: int) -> Iterator[list[Frame]]:
        """Yield a sample of all the data, with its small chunks joined."""
        frames = []
        n_atoms = 0
        for chunk in bounded_sample(self.systems, budget, generator(self._seed, STATISTICS)):
            frames += chunk.frames
            n_atoms += sum(len(frame.structure.atype) for frame in chunk.frames)
            if n_atoms >= _STATISTICS_ATOMS_AT_ONCE:
                yield frames
                frames = []
                n_atoms = 0
        if frames:
            yield frames

    def typical_batches(self) -> Iterator[tuple[list[Frame], float]]:
        """Yield a few batches such as training will meet, each with a weight. `next_batch` is unaffected."""
        if isinstance(self._order, PooledOrder):
            for choice in self._order.first_batches(_PROBED_BATCHES):
                yield self._draw_of(choice).read(), 1.0
            return
        for number, system in enumerate(self.systems[:_PROBED_SYSTEMS]):
            chosen = self._random_indices(number, min(self.batch_sizes[number], system.n_frames))
            yield system.frames(chosen), self.probabilities[number]

    def spread_batches(self, most_atoms: float) -> Iterator[Draw]:
        """Yield all frames, or up to about `most_atoms` in frames that are spread evenly over the systems.

        The batches have the input's size unless that is tiny. `next_batch` is unaffected.
        """
        n_atoms = sum(system.n_frames * system.n_atoms for system in self.systems)
        stride = max(1, math.ceil(n_atoms / most_atoms))
        frames_passed = 0
        for system, asked_size in zip(self.systems, self.batch_sizes, strict=True):
            chosen = range(-frames_passed % stride, system.n_frames, stride)
            frames_passed += system.n_frames
            size = max(asked_size, _FEWEST_ATOMS // system.n_atoms)
            for start in range(0, len(chosen), size):
                yield Draw([(system, list(chosen[start : start + size]))])

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the sequence as plain data."""
        return {"data": self._fingerprint, "seed": self._seed, "draws": self.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Continue from `state`, under its seed.

        Returns False, and starts from the beginning, if it was saved for other systems or batch sizes.
        """
        if state.get("data") != self._fingerprint:
            self.seek(0)
            return False
        self._seed = state["seed"]
        self.seek(state["draws"])
        return True

    def _draw_of(self, choice: Choice) -> Draw:
        return Draw([(self.systems[number], indices) for number, indices in choice])

    def _random_indices(self, number: int, count: int) -> list[int]:
        rng = generator(self._seed, STATISTICS, number)
        return rng.choice(self.systems[number].n_frames, count, replace=False).tolist()

    @cached_property
    def _fingerprint(self) -> str:
        # Only the last part of each path counts, so that moving the data does not reset the order.
        facts = [(Path(system.name).name, system.n_atoms, system.n_frames) for system in self.systems]
        return hashlib.sha256(ascii((facts, self.pooling or self.batch_sizes)).encode()).hexdigest()


def _frame_costs(
    systems: Sequence[System], rule: PoolingRule, count_edges: Callable[[Sequence[System]], Ints] | None
) -> Ints:
    """Return what each frame takes of a pooled batch's limit, system after system."""
    costs = np.ones(sum(system.n_frames for system in systems), np.int64)
    if rule.measure != "mixed":
        costs = np.maximum(costs, np.concatenate([system.sizes() for system in systems]))
    if rule.measure == "edges":
        assert count_edges is not None
        costs = np.maximum(costs, count_edges(systems))  # lone atoms are not free
    return costs


def _ceil(value: float) -> int:
    # n / (n / total) can come out a rounding error above the total, which must not add a step.
    return math.ceil(value * (1 - 1e-13))


class Position(NamedTuple):
    """A position in the sequence of `BatchGroups`.

    Attributes:
        draws: The number of batches that were drawn before the current window.
        steps: The number of groups that have been taken from that window.
        size: The number of batches in a group.
    """

    draws: int
    steps: int
    size: int


class BatchGroups:
    """An endless sequence of `size` batches at a time, of about equal cost so that no rank waits for another.

    The sampler's batches are all used, and each stays within a few dozen steps of its turn.
    """

    def __init__(self, sampler: Sampler, size: int, start: Position | None = None) -> None:
        self._sampler = sampler
        self._size = size
        self._window: list[list[Draw]] = []
        self._window_start = sampler.draws
        self._taken = 0
        if start is None or not start.steps:
            return
        if start.size == size:
            sampler.seek(start.draws)
            self._deal()
            self._taken = start.steps
        else:
            # The batches that were used cannot be told apart from those that were not, so all are skipped.
            sampler.seek(start.draws + _WINDOW * start.size)
            self._deal()

    def __next__(self) -> list[Draw]:
        if self._taken == len(self._window):
            self._deal()
        self._taken += 1
        return self._window[self._taken - 1]

    def position(self) -> Position:
        """Return the position after the groups that have been taken."""
        if self._taken == len(self._window):
            return Position(self._sampler.draws, 0, self._size)
        return Position(self._window_start, self._taken, self._size)

    def _deal(self) -> None:
        """Draw the next window of batches, and group those of similar cost."""
        size = self._size
        self._window_start = self._sampler.draws
        self._taken = 0
        n_draws = _WINDOW * size if size > 1 else 1
        draws = [self._sampler.draw() for _ in range(n_draws)]
        by_cost = sorted(range(n_draws), key=lambda index: draws[index].cost())
        groups = sorted(sorted(by_cost[start : start + size]) for start in range(0, n_draws, size))
        self._window = [[draws[index] for index in group] for group in groups]


def order_state(sampler: Sampler, position: Position) -> dict[str, Any]:
    """Return the plain data from which `resume_order` goes on."""
    return sampler.state_dict() | position._asdict()


def resume_order(sampler: Sampler, state: dict[str, Any], size: int) -> tuple[BatchGroups, bool]:
    """Return the groups that follow `state`, and whether they continue its order.

    The order starts afresh if the state was saved for other systems or batch sizes.
    """
    if not sampler.load_state_dict(state):
        return BatchGroups(sampler, size), False
    return BatchGroups(sampler, size, Position(state["draws"], state["steps"], state["size"])), True


class _Row(NamedTuple):
    """A row of the table of systems. The names of the fields are the header."""

    system: str
    atoms: str = ""
    frames: str = ""
    batch: str = ""
    probability: str = ""
    periodic: str = ""
    labels: str = ""


def describe(title: str, sampler: Sampler) -> list[str]:
    """Return the lines of a table with a row per system, or the first and last few, and the totals."""
    systems = sampler.systems
    hidden = len(systems) - _FIRST_ROWS - _LAST_ROWS
    rows = [_Row(*_Row._fields)]
    if hidden > 1:
        rows += [_row(sampler, number) for number in range(_FIRST_ROWS)]
        rows.append(_Row(f"... {hidden} more"))
        rows += [_row(sampler, number) for number in range(-_LAST_ROWS, 0)]
    else:
        rows += [_row(sampler, number) for number in range(len(systems))]

    n_frames = sum(system.n_frames for system in systems)
    label_counts: Counter[str] = Counter()
    for system in systems:
        label_counts.update(system.label_counts)
    rows.append(_Row("total", frames=str(n_frames), labels=_labels(label_counts, n_frames)))

    name_width, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{title}: {len(systems)} system{'' if len(systems) == 1 else 's'}"]
    if sampler.pooling:
        lines[0] += f", drawn together in batches of {sampler.pooling}"
    for name, *cells, labels in rows:
        lines.append("  ".join(["", name.ljust(name_width), *map(str.rjust, cells, widths), labels]).rstrip())
    if n_weighted := sum(system.count("label_weights") for system in systems):
        lines.append(f"  Weights in the data scale the loss of {n_weighted} of these frames.")
    return lines


def _row(sampler: Sampler, number: int) -> _Row:
    system = sampler.systems[number]
    return _Row(
        # The end of a path is what tells systems apart.
        system=system.name if len(system.name) <= _NAME_WIDTH else "..." + system.name[3 - _NAME_WIDTH :],
        atoms=str(system.n_atoms),
        frames=str(system.n_frames),
        batch="-" if sampler.pooling else str(sampler.batch_sizes[number]),
        probability=f"{sampler.probabilities[number]:#.3g}",
        periodic=_periodicity(system),
        labels=_labels(system.label_counts, system.n_frames),
    )


def _periodicity(system: System) -> str:
    if system.count("box") == system.n_frames and not system.count("pbc"):
        return "yes"
    return "partly" if system.periodic else "no"


def _labels(counts: Mapping[str, int], n_frames: int) -> str:
    """List the labels, with the number of frames for any that some frames lack."""
    return ", ".join(name if n == n_frames else f"{name} ({n})" for name, n in counts.items()) or "none"
