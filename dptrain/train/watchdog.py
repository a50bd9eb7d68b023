"""Telling a process that hangs from one that is busy for a long time."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# How long all processes of a job may go without a sign of progress.
PATIENCE_SECONDS = 300.0
# A step may always take this many times as long as the fastest one.
_SLOWEST_STEP = 100
# Of a longer gap between two looks only this much counts, since the scheduler may have suspended the job.
_LONGEST_GAP_SECONDS = 2.0


class Watchdog:
    """Measures how long this process has gone without a sign of progress.

    Entering or leaving a collective is such a sign, and waiting in one is not. Steps take about the same
    time, so a step gives no other sign, and an endless loop in one is found too. All other work may take
    hours, so there it is a sign if the main thread or a child process, such as a compiler, is computing.

    The main thread makes it and says what it does. Another thread asks `is_overdue`.

    Attributes:
        is_waiting: Whether the process is in a collective.
    """

    def __init__(self) -> None:
        self.is_waiting = False
        self._is_timed: Callable[[], bool] = lambda: False
        self._fastest_step = math.inf
        self._quiet_seconds = 0.0
        self._last_look = time.monotonic()
        self._main_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._main_seconds = 0.0

    @contextmanager
    def collective(self) -> Iterator[None]:
        self._quiet_seconds = 0.0
        self.is_waiting = True
        try:
            yield
        finally:
            self._quiet_seconds = 0.0
            self.is_waiting = False

    @contextmanager
    def step(self, is_compiling: Callable[[], bool]) -> Iterator[None]:
        """Mark a training step. The first of a job, and one that compiles, count as other work."""
        start = time.monotonic()
        self._is_timed = lambda: math.isfinite(self._fastest_step) and not is_compiling()
        try:
            yield
        finally:
            self._is_timed = lambda: False
        self._fastest_step = min(self._fastest_step, time.monotonic() - start)

    def is_overdue(self) -> bool:
        """Tell whether the last sign of progress is too long ago. Call it about once a second."""
        now = time.monotonic()
        self._quiet_seconds += min(now - self._last_look, _LONGEST_GAP_SECONDS)
        self._last_look = now
        if not self.is_waiting:
            if self._is_timed():
                return self._quiet_seconds > max(PATIENCE_SECONDS, _SLOWEST_STEP * self._fastest_step)
            if self._main_thread_has_run() or _has_running_descendant():
                self._quiet_seconds = 0.0
        return self._quiet_seconds > PATIENCE_SECONDS

    def _main_thread_has_run(self) -> bool:
        before = self._main_seconds
        self._main_seconds = time.clock_gettime(self._main_clock)
        return self._main_seconds > before


def _has_running_descendant() -> bool:
    parents = {}
    running = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # the process has ended meanwhile
            state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            parents[int(path.name)] = int(parent)
            if state == b"R":
                running.append(int(path.name))
    for process in running:
        while process in parents:
            process = parents.pop(process)
            if process == os.getpid():
                return True
    return False
