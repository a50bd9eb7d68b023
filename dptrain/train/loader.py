"""Choosing the task of each step and making its batches, ahead of time where there are cores to spare."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from dptrain.data.orders import TASKS, generator
from dptrain.data.sampling import Position
from dptrain.train.task import BatchRequest, LabelledBatch, Task
from dptrain.train.workers import Worker, start_workers


class LoaderState(NamedTuple):
    """A place in the data of a run.

    Attributes:
        draws: How many times a task has been drawn. That decides which is drawn next.
        positions: Where each task is in its training data.
    """

    draws: int
    positions: dict[str, Position]


class PendingStep(NamedTuple):
    """A step whose batches have been chosen.

    Attributes:
        read: Returns this rank's batches, or raises the error that reading them has met.
        after: The place in the data once they are used.
    """

    task: Task
    read: Callable[[], list[LabelledBatch]]
    after: LoaderState


class _QueuedStep(NamedTuple):
    """A step that has been drawn ahead, and the worker that is making its batches, if there is one."""

    request: BatchRequest
    worker: Worker | None
    after: LoaderState


class Loader:
    """Hands out this rank's batches, step by step. Every rank draws the same tasks and the same batches."""

    def __init__(self, tasks: Mapping[str, Task], own_batches: slice, workers: int, seed: int) -> None:
        """Make a loader that begins where the tasks are.

        Args:
            own_batches: Which of the batches of a step are this rank's.
            workers: How many processes make batches ahead. With 0, they are made when they are read.
        """
        self._tasks = [tasks[name] for name in sorted(tasks)]
        self._own_batches = own_batches
        self._seed = seed
        self._idle_workers = start_workers(self._tasks, workers)
        self._queue: deque[_QueuedStep] = deque()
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
        if not self._queue:
            self._draw_step()
        self._occupy_workers()
        request, worker, after = self._queue.popleft()
        if worker is None:
            return PendingStep(request.task, request.make_batches, after)
        made = worker.finish(request.task)
        self._idle_workers.append(worker)
        self._occupy_workers()
        return PendingStep(request.task, request.make_batches if made is None else lambda: made, after)

    def state_dict(self) -> int:
        """Return the number of draws. Each task saves its own position."""
        return self._used_draws

    def load_state_dict(self, draws: int) -> None:
        self._used_draws = self._queued_draws = draws

    def _occupy_workers(self) -> None:
        while self._idle_workers:
            self._draw_step()

    def _draw_step(self) -> None:
        """Add a step to the queue, and hand it to a worker if one is idle."""
        chosen = self._draw_task()
        self._queued_draws += 1
        request = chosen.request(next(chosen.groups)[self._own_batches])
        worker = self._idle_workers.pop() if self._idle_workers else None
        if worker is not None:
            worker.begin(request)
        positions = {task.name: task.groups.position() for task in self._tasks}
        self._queue.append(_QueuedStep(request, worker, LoaderState(self._queued_draws, positions)))

    def _draw_task(self) -> Task:
        if len(self._tasks) == 1:
            return self._tasks[0]
        shares = np.array([task.share for task in self._tasks])
        return self._tasks[generator(self._seed, TASKS, self._queued_draws).choice(len(shares), p=shares)]
