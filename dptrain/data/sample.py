"""Samples of bounded size from any amount of data, in which no element is missing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dptrain.data.source import Source
from dptrain.data.system import Frame, System

# Work is counted in atoms whose neighbours are searched. A frame costs as much as this many more.
FRAME_COST = 20
_FEWEST = 4  # frames of a sample, and frames with each element
_ATOMS_AT_ONCE = 2000


class Portion(NamedTuple):
    """Some frames of the system with this number."""

    number: int
    indices: Sequence[int]
    frames: list[Frame]


def work_of(systems: Sequence[System]) -> int:
    return sum(system.n_frames * (system.n_atoms + FRAME_COST) for system in systems)


def bounded_sample(systems: Sequence[System], budget: int, rng: np.random.Generator) -> Iterator[Portion]:
    """Every frame if that is within `budget`, and else a random choice that is, and frames of rare elements.

    Half of the choice weights all frames equally, and half all systems, so that small ones are seen too.
    """
    if work_of(systems) <= budget:
        for number, system in enumerate(systems):
            yield from _portions(systems, number, range(system.n_frames))
        return

    counts = np.array([system.n_frames for system in systems])
    costs = np.array([system.n_atoms + FRAME_COST for system in systems])
    chances = (counts / counts.sum() + 1 / len(counts)) / 2
    numbers = rng.choice(len(counts), max(_FEWEST, budget // costs.min()), p=chances)
    numbers = numbers[: max(_FEWEST, int(np.searchsorted(np.cumsum(costs[numbers]), budget)))]
    chosen = defaultdict(set)
    for number, index in zip(numbers.tolist(), rng.integers(counts[numbers]).tolist(), strict=True):
        chosen[number].add(index)
    seen: Counter[int] = Counter()
    for number in sorted(chosen):
        for portion in _portions(systems, number, sorted(chosen[number])):
            seen.update(kind for frame in portion.frames for kind in set(frame.structure.atype.tolist()))
            yield portion

    if all(seen[kind] >= _FEWEST for kind in range(len(systems[0].needs.type_map))):
        return
    for kind, number, index in examples_in(systems):
        if seen[kind] < _FEWEST and index not in chosen[number]:
            seen[kind] += 1
            chosen[number].add(index)
            yield from _portions(systems, number, [index])


def examples_in(systems: Sequence[System]) -> Iterator[tuple[int, int, int]]:
    """For a few frames of each source with each type: the model's type, the system's number and the index."""
    numbers: dict[Source, list[int]] = defaultdict(list)
    for number, system in enumerate(systems):
        numbers[system.source].append(number)
    for source, own in numbers.items():
        owner, index = np.full(len(source.contents), -1), np.zeros(len(source.contents), np.int64)
        for number in own:
            owner[systems[number].rows] = number
            index[systems[number].rows] = np.arange(systems[number].n_frames)
        types = systems[own[0]].types.tolist()
        for kind, rows in source.examples().items():
            for row in rows if kind < len(types) else ():
                if owner[row] >= 0:
                    yield types[kind], int(owner[row]), int(index[row])


def _portions(systems: Sequence[System], number: int, indices: Sequence[int]) -> Iterator[Portion]:
    step = max(1, _ATOMS_AT_ONCE // systems[number].n_atoms)
    for start in range(0, len(indices), step):
        part = indices[start : start + step]
        yield Portion(number, part, systems[number].frames(part))
