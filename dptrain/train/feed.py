"""The lessons of each step for one rank, made ahead of time where there are cores to spare."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dptrain.data.frame import Frame
from dptrain.data.groups import Groups, Position
from dptrain.train.lesson import Lesson

Make = Callable[[Sequence[Frame]], Lesson]


class Feed:
    """Of each group of batches, makes those in `share` into lessons, in `workers` threads or on demand.

    Attributes:
        position: That of the next step. Lessons made ahead do not count.
    """

    def __init__(self, groups: Groups, share: slice, make: Make, workers: int) -> None:
        self.position: Position = groups.position()
        self._groups, self._share, self._make = groups, share, make
        self._pool, self._depth = ThreadPoolExecutor(workers) if workers else None, 1 + 2 * workers
        self._ahead: deque[tuple[Callable[[], list[Lesson]], Position]] = deque()

    def take(self) -> tuple[Callable[[], list[Lesson]], Position]:
        """Return a function that gives the next step's lessons, or raises, and the position after them.

        `position` stays as it is until the caller, having used them, sets it.
        """
        while len(self._ahead) < self._depth:
            draws = next(self._groups)[self._share]
            work = partial(lambda own: [self._make(draw.read()) for draw in own], draws)
            result = work if self._pool is None else self._pool.submit(work).result
            self._ahead.append((result, self._groups.position()))
        return self._ahead.popleft()
