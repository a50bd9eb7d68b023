"""Keeping OpenMP's threads from spinning while other programs need the same cores.

A thread that has done its part of a loop spins for some milliseconds before it sleeps. On free cores that
saves a third of a small step. On crowded ones it keeps the core from the very thread that it waits for, and a
step takes several times as long as on one thread.

libgomp reads `GOMP_SPINCOUNT` only once. But it also stops spinning whenever it manages more threads than the
process has CPUs. So a watcher keeps a team of sleeping threads while the cores are crowded. The loops are
divided as before, and their results stay the same to the last bit.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

# The cores count as crowded if a thread has waited for one during this share of the watched seconds.
_CROWDED_SHARE = 0.15
_WATCHED_SECONDS = 0.1
# Waking from sleep counts as waiting too. So the threads spin again after a while, to be watched anew.
# That while grows by the factor for as long as the crowding lasts.
_FIRST_SECONDS = 0.5
_GROWTH = 1.3
_LONGEST_SECONDS = 20.0


@cache
def sleep_when_crowded() -> None:
    """Start the watcher, if there are several threads and at least one for every two CPUs.

    With fewer, the sleeping team would have to be far larger than the working one, and a job may not be
    allowed that many threads.
    """
    threads = torch.get_num_threads()
    cpus = len(os.sched_getaffinity(0))
    if threads > 1 and threads <= cpus <= 2 * threads:
        threading.Thread(target=_watch, args=(cpus - threads + 1,), name="crowding", daemon=True).start()


def _watch(n_spare: int) -> None:
    while True:
        seconds = _FIRST_SECONDS
        while waiting_share(_WATCHED_SECONDS) > _CROWDED_SHARE:
            # A team lasts as long as the thread that has started it.
            keeper = threading.Thread(target=keep_spare_threads, args=(n_spare, seconds), daemon=True)
            keeper.start()
            keeper.join()
            seconds = min(_GROWTH * seconds, _LONGEST_SECONDS)


def waiting_share(seconds: float) -> float:
    """Watch for some time, and return the largest share of it for which a thread was ready without a core."""
    before = _seconds_waited()
    time.sleep(seconds)
    after = _seconds_waited()
    return max((after[thread] - before[thread] for thread in before.keys() & after), default=0) / seconds


def _seconds_waited() -> dict[Path, float]:
    waited = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has ended, or the kernel does not count
            waited[thread] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


def keep_spare_threads(count: int, seconds: float) -> None:
    """Lead a team with `count` further threads of OpenMP's, give it nothing to do, and wait."""
    library = ctypes.CDLL(torch._C.__file__)  # its symbols lead to the OpenMP library that torch uses
    library.GOMP_parallel(library.getpid, None, 1 + count, 0)
    time.sleep(seconds)
