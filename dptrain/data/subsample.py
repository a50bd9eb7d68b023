"""Samples of bounded size from any amount of data, for statistics and for checks of labels.

Their *work* is counted in atoms whose neighbours are searched.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dptrain.data.source import BIT, Source
from dptrain.data.system import Frame, System, frame_chunks, together_or_alone
from dptrain.graph.structure import Ints

# A frame takes as much work as this many more atoms.
FRAME_COST = 20
# The fewest frames of a sample, and the fewest with each element.
_FEWEST = 4
_FEWEST_OF_A_SYSTEM = 24
# This size fixes the order in which statistics are summed, and so the last bits of a model's weights.
_ATOMS_AT_ONCE = 2000


class FrameChunk(NamedTuple):
    """Some frames of one system, with the number of that system and their indices in it."""

    number: int
    indices: Sequence[int]
    frames: list[Frame]


class Example(NamedTuple):
    """A frame that has one of the model's types, by the number of its system and its index there."""

    atom_type: int
    number: int
    frame: int


def work_of(systems: Sequence[System]) -> int:
    """Return the work of a pass over all frames."""
    return sum(system.n_frames * (system.n_atoms + FRAME_COST) for system in systems)


def bounded_sample(systems: Sequence[System], budget: int, rng: np.random.Generator) -> Iterator[FrameChunk]:
    """Yield every frame if that is within `budget`, and else a random choice of about that much work.

    Frames of rare elements are added to the choice, so that no element is missing.
    """
    if work_of(systems) <= budget:
        for number, system in enumerate(systems):
            yield from _read(systems, number, range(system.n_frames))
        return

    chosen = _random_choice(systems, budget, rng)
    frames_with_type: Counter[int] = Counter()
    for number in sorted(chosen):
        for chunk in _read(systems, number, sorted(chosen[number])):
            for frame in chunk.frames:
                frames_with_type.update(set(frame.structure.atype.tolist()))
            yield chunk

    n_types = len(systems[0].needs.type_map)
    if all(frames_with_type[atom_type] >= _FEWEST for atom_type in range(n_types)):
        return
    for atom_type, number, index in examples_in(systems):
        if frames_with_type[atom_type] < _FEWEST and index not in chosen[number]:
            frames_with_type[atom_type] += 1
            chosen[number].add(index)
            yield from _read(systems, number, [index])


def _random_choice(
    systems: Sequence[System], budget: int, rng: np.random.Generator
) -> defaultdict[int, set[int]]:
    """Return the indices of random frames, by the number of their system.

    Half of the choice weights all frames equally, and half all systems, so that small ones are seen too.
    """
    counts = np.array([system.n_frames for system in systems])
    costs = np.array([system.n_atoms + FRAME_COST for system in systems])
    chances = (counts / counts.sum() + 1 / len(counts)) / 2
    numbers = rng.choice(len(counts), max(_FEWEST, budget // costs.min()), p=chances)
    n_affordable = int(np.searchsorted(np.cumsum(costs[numbers]), budget))
    numbers = numbers[: max(_FEWEST, n_affordable)]
    chosen = defaultdict(set)
    for number, index in zip(numbers.tolist(), rng.integers(counts[numbers]).tolist(), strict=True):
        chosen[number].add(index)
    return chosen


def examples_in(systems: Sequence[System]) -> Iterator[Example]:
    """Yield a few frames of each source for each type that it has, from the indices alone."""
    numbers_by_source: dict[Source, list[int]] = defaultdict(list)
    for number, system in enumerate(systems):
        numbers_by_source[system.source].append(number)
    for source, numbers in numbers_by_source.items():
        # The system of each of the source's frames, or −1, and the frame's index there.
        owner = np.full(len(source.contents), -1)
        index = np.zeros(len(source.contents), np.int64)
        for number in numbers:
            owner[systems[number].rows] = number
            index[systems[number].rows] = np.arange(systems[number].n_frames)
        model_types = systems[numbers[0]].types.tolist()
        for source_type, rows in source.examples().items():
            if source_type >= len(model_types):
                continue
            for row in rows:
                if owner[row] >= 0:
                    yield Example(model_types[source_type], int(owner[row]), int(index[row]))


def _read(systems: Sequence[System], number: int, indices: Sequence[int]) -> Iterator[FrameChunk]:
    system = systems[number]
    for chunk in frame_chunks(indices, system.n_atoms, _ATOMS_AT_ONCE):
        yield FrameChunk(number, chunk, system.frames(chunk))


class Sampled(NamedTuple):
    """A frame, and the system that it is from."""

    system: System
    frame: Frame

    @property
    def row(self) -> int:
        """The frame's number in its source."""
        return self.frame.source[1]

    @property
    def from_stress(self) -> bool:
        """Whether the virial was given as a stress."""
        return bool(self.system.source.contents[self.row] & BIT["from_stress"])


def frames_with(label: str, systems: Sequence[System], budget: int | None) -> Iterator[Sampled]:
    """Yield the frames that have a label: all of them, or evenly spaced ones that take about `budget` work.

    Each system gives enough frames to be judged alone. If the budget does not last for all systems, a fixed
    random choice of them is read. Faulty frames are passed over, since other checks report them.
    """
    labelled = [system for system in systems if system.count(label)]
    work = sum(system.count(label) * (system.n_atoms + FRAME_COST) for system in labelled)
    left = work if budget is None else min(work, budget)
    share = left / max(work, 1)
    for number in np.random.default_rng(0).permutation(len(labelled)):
        system = labelled[number]
        cost = system.n_atoms + FRAME_COST
        indices = np.flatnonzero(system.has(label))
        wanted = max(_FEWEST_OF_A_SYSTEM, round(share * len(indices)))
        count = min(len(indices), wanted, max(1, left // cost))
        for frame in _readable(system, indices[np.arange(count) * len(indices) // count]):
            yield Sampled(system, frame)
        left -= count * cost
        if left <= 0:
            return


def _readable(system: System, indices: Ints) -> Iterator[Frame]:
    """Yield those of the frames that have no fault."""
    for chunk in frame_chunks(indices, system.n_atoms):
        results = together_or_alone(system.frames, chunk)
        yield from (result for result in results if isinstance(result, Frame))
