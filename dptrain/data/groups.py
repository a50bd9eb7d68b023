"""Dealing a sampler's batches into steps, for several ranks or accumulated gradients."""

from typing import Any, NamedTuple

from dptrain.data.sampling import Draw, Sampler

# The steps whose batches are sorted together. More would match costs better, and mix systems less evenly.
_WINDOW = 32


class Position(NamedTuple):
    """A place in the sequence: `steps` groups of `size` into the window that begins after `draws` batches."""

    draws: int
    steps: int
    size: int


class Groups:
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
    return sampler.state() | position._asdict()


def resume_order(sampler: Sampler, state: dict[str, Any], size: int) -> tuple[Groups, bool]:
    """Also return whether the order goes on. It starts afresh for other systems or batch sizes."""
    same = sampler.restore(state)
    return Groups(sampler, size, Position(*map(state.__getitem__, Position._fields)) if same else None), same
