"""The length of a run that the input gives in minutes, which follows from the speed of its steps.

The length is estimated again and again, so that the learning rate reaches its end with the time. Each
estimate moves the rate only by as much as the speed has changed since the last.
"""

import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

log = logging.getLogger(__name__)

# The first steps are slower than the rest, and are not timed.
_FIRST_TIMED_STEP = 4
_ESTIMATES_PER_DOUBLING = 16
# The share of the time that is kept for the last checkpoint and the final errors, and its most seconds.
_RESERVED_SHARE = 0.02
_MOST_RESERVED = 120.0
# A job's start and compilation take no more than this share of the time that is left, however long they are.
_MOST_FOR_START = 0.5


class _Mark(NamedTuple):
    """A step, and the time at which it was reached."""

    step: int
    time: float


class TimeBudget:
    """Counts the time of all the jobs of a run against its `minutes`. With None it does nothing."""

    def __init__(self, minutes: float | None) -> None:
        self._seconds = None if minutes is None else 60 * minutes
        self._earlier_seconds = 0.0
        self._job_start = time.monotonic()
        self._first_mark: _Mark | None = None

    def begin_job(self, started: float) -> None:
        """Count this job from the time at which it has `started`. Call this just before its first step."""
        self._job_start = started
        if self._seconds is None:
            return
        spent = time.monotonic() - started
        allowed = _MOST_FOR_START * max(self._seconds - self._earlier_seconds, 0)
        if spent > allowed:
            self._job_start += spent - allowed
            log.info(
                f"Starting and compiling took {spent:.0f} s, which is over half of the time that was left. "
                f"The run will exceed training.numb_minutes by {spent - allowed:.0f} s."
            )

    def is_due(self, step: int, n_steps: int) -> bool:
        """Tell whether to estimate the length at this step. All ranks get the same answer."""
        if self._seconds is None or not _FIRST_TIMED_STEP <= step < n_steps:
            return False
        interval = max(2 ** (step.bit_length() - 1) // _ESTIMATES_PER_DOUBLING, _FIRST_TIMED_STEP)
        return step % interval == 0

    def affordable_steps(self, step: int) -> int | None:
        """Return how many more steps fit in the time, or None if this job has timed none yet."""
        assert self._seconds is not None
        now = time.monotonic()
        if self._first_mark is None or self._first_mark.step >= step:
            self._first_mark = _Mark(step, now)
            return None
        seconds_per_step = (now - self._first_mark.time) / (step - self._first_mark.step)
        reserved = min(_RESERVED_SHARE * self._seconds, _MOST_RESERVED)
        return int((self._seconds - reserved - self._used_seconds()) / seconds_per_step)

    def state_dict(self) -> dict[str, float]:
        # A run of a fixed length stores no time, so that equal runs have equal checkpoints.
        return {} if self._seconds is None else {"seconds": self._used_seconds()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._earlier_seconds = state.get("seconds", 0.0)

    def _used_seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._job_start
