"""Timing a run's steps without running it."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import torch

from dptrain.config.input import Input
from dptrain.train.memory import keep_freed_memory
from dptrain.train.start import Start, prepare
from dptrain.train.warm_up import warm_up

_UNTIMED_STEPS, _FEWEST_STEPS = 2, 5


def bench(config: Input, seconds: float) -> Iterator[str]:
    """Train a fresh model for about `seconds`, write no files, and yield the lines of a report."""
    keep_freed_memory()
    begun = time.perf_counter()
    run = prepare(config, Start())
    warm_up(run)
    start_up, on_cuda = time.perf_counter() - begun, run.learner.model.device.type == "cuda"

    times: list[float] = []
    while len(times) < _UNTIMED_STEPS + _FEWEST_STEPS or sum(times) < seconds:
        before = run.clock()
        run.advance(config.learning_rate.start_lr)
        if on_cuda:
            torch.cuda.synchronize()
        times.append(run.clock() - before)
    times = times[_UNTIMED_STEPS:]

    low, median, high = (1000 * each for each in statistics.quantiles(times))
    n_steps = run.schedule.n_steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    device = f", and {torch.cuda.max_memory_reserved() / 2**30:.2f} GB on the device" if on_cuda else ""
    yield f"step         {median:.1f} ms (median of {len(times)}; quartiles {low:.1f} and {high:.1f})"
    yield f"start-up     {start_up:.0f} s, of which compiling {run.learner.engine.seconds:.0f} s"
    yield f"peak memory  {peak / 2**30:.2f} GB{device}"
    length = timedelta(seconds=round(n_steps * statistics.mean(times)))
    yield f"whole run    about {length} for {n_steps} steps, without validation and checkpoints"
