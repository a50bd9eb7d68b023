"""Choosing the task of each step and making its batches, ahead of time where there are cores to spare."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from dptrain.data.orders import TASKS, generator
from dptrain.data.sampling import Position
from dptrain.train.task import LabelledBatch, Task


class LoaderState(NamedTuple):
    """A place in the data of a run.

    Attributes:
        draws: How many times a task has been drawn. That decides which is drawn next.
        positions: Where each task is in its training data.
    """

    draws: int
    positions: dict[str, Position]


class PendingStep(NamedTuple):
    """A step whose batches have been chosen, and may still be in the making.

    Attributes:
        read: Returns this rank's batches, or raises the error that reading them has met.
        after: The place in the data once they are used.
    """

    task: Task
    read: Callable[[], list[LabelledBatch]]
    after: LoaderState


class Loader:
    """Hands out this rank's batches, step by step. Every rank draws the same tasks and the same batches."""

    def __init__(self, tasks: Mapping[str, Task], own_batches: slice, workers: int, seed: int) -> None:
        """Make a loader that begins where the tasks are.

        Args:
            own_batches: Which of the batches of a step are this rank's.
            workers: How many threads make batches ahead. With 0, they are made when they are read.
        """
        self._tasks = [tasks[name] for name in sorted(tasks)]
        self._own_batches = own_batches
        self._seed = seed
        self._pool = None
        if workers:
            # Each thread would start a team of its own for torch's operations. Asking for this thread's
            # number first fixes it, so that the workers' setting does not reach it.
            torch.get_num_threads()
            self._pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
        self._queue: deque[PendingStep] = deque()
        self._queue_length = 1 + 2 * workers
        self._used_draws = 0
        self._queued_draws = 0

    @property
    def position(self) -> LoaderState:
        """The place that a checkpoint records. It stays until the caller, having used a step, sets it."""
        return LoaderState(self._used_draws, {task.name: task.position for task in self._tasks})

    @position.setter
    def position(self, state: LoaderState) -> None:
        self._used_draws = state.draws
        for task in self._tasks:
            task.position = state.positions[task.name]

    def next_step(self) -> PendingStep:
        while len(self._queue) < self._queue_length:
            self._queue.append(self._draw_step())
        return self._queue.popleft()

    def state_dict(self) -> int:
        """Return the number of draws. Each task saves its own position."""
        return self._used_draws

    def load_state_dict(self, draws: int) -> None:
        self._used_draws = self._queued_draws = draws

    def _draw_step(self) -> PendingStep:
        chosen = self._draw_task()
        self._queued_draws += 1
        work = partial(chosen.read_batches, next(chosen.groups)[self._own_batches])
        read = work if self._pool is None else self._pool.submit(work).result
        positions = {task.name: task.groups.position() for task in self._tasks}
        return PendingStep(chosen, read, LoaderState(self._queued_draws, positions))

    def _draw_task(self) -> Task:
        if len(self._tasks) == 1:
            return self._tasks[0]
        shares = np.array([task.share for task in self._tasks])
        return self._tasks[generator(self._seed, TASKS, self._queued_draws).choice(len(shares), p=shares)]
