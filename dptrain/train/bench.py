"""Timing a run's steps without running it."""

import math
import os
import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from dptrain.compile.force_field import check_options
from dptrain.config.input import Plan
from dptrain.job import Job
from dptrain.model.device import keep_freed_memory, memory_errors_explained
from dptrain.model.potential import Potential
from dptrain.train.distributed import process_group
from dptrain.train.loader import LabelledBatch
from dptrain.train.run import Run
from dptrain.train.setup.build import build_run, compile_run
from dptrain.train.setup.resume import AFRESH
from dptrain.train.setup.start import TrainFlags
from dptrain.train.step import TrainStep


def flops_per_step(learner: TrainStep, lessons: Sequence[LabelledBatch]) -> float:
    """Count those of the matrix products and series that a step really runs, padding included."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        for lesson in lessons:
            graph = learner.table.apply(lesson.on_device().batch.graph)
            terms = learner.engine(lesson.head.view, graph, training=True)
            total = torch.stack([term.sum().double() for term in terms]).sum()
            torch.autograd.grad(total, lesson.head.weights, allow_unused=True)
    return sum(2 * _multiplications(event.name, event.input_shapes) for event in profile.events() or ())


def _multiplications(name: str, shapes: Any) -> int:
    def product(a: list[int], b: list[int]) -> int:
        return math.prod(a) * b[-1] if a else 0

    match name:
        case "aten::mm" | "aten::bmm":
            return product(*shapes[:2])
        case "aten::addmm":
            return product(*shapes[1:3])
        case "dptrain_native::matmul":
            return product(*shapes[:2]) + product(*shapes[2:4])
        case "dptrain_native::grouped_outer":
            return product(*shapes[:2]) + product(*shapes[4:6])
        case "dptrain_native::grouped_matmul":
            return math.prod(shapes[0][:-1]) * math.prod(shapes[1][1:])
        case "dptrain_native::project":
            return math.prod(shapes[0]) * 8 * int(shapes[2][0])
        case "dptrain_native::evaluate":
            return product(*shapes[:2])
    return 0


def matrix_product_rate(model: Potential) -> float:
    """Operations per second in torch's product of two large matrices, in the model's precision."""
    on_cuda = model.device.type == "cuda"
    size = 8192 if on_cuda else 1500
    matrix, times = torch.rand(size, size, dtype=model.graph_spec.dtype, device=model.device), []
    for _ in range(5):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])  # reading it waits for a device
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


_UNTIMED_STEPS, _FEWEST_STEPS = 2, 5


def bench(plan: Plan, job: Job, seconds: float) -> list[str]:
    """Train a fresh model for about `seconds`, write no files, and return the lines of a report."""
    keep_freed_memory()
    check_options(plan.common.training.compile_options)
    begun = time.perf_counter()
    with process_group(job) as ranks, memory_errors_explained():
        run = build_run(plan, TrainFlags(), AFRESH, ranks)
        compile_run(run)
        lines = list(_report(run, time.perf_counter() - begun, seconds))
    return lines if ranks.is_main else []


def _report(run: Run, start_up: float, seconds: float) -> Iterator[str]:
    ranks, n_steps = run.ranks, run.schedule.n_steps
    run.schedule.n_steps = 2**62  # there is data for every step, however short the input's run
    times: list[tuple[float, float, float]] = []  # the step, and of that the data and the other ranks
    while True:
        start, talked = run.clock(), ranks.seconds
        enough = len(times) >= _UNTIMED_STEPS + _FEWEST_STEPS and sum(each[0] for each in times) >= seconds
        turn = run.next_batches([enough])
        if turn.wishes[0]:
            break
        read = run.clock() - start - (ranks.seconds - talked)
        run.advance(turn, run.config.learning_rate.start_lr)
        times.append((run.clock() - start, read, ranks.seconds - talked))
    run.settle()
    steps, reading, talking = zip(*times[_UNTIMED_STEPS:], strict=True)

    low, median, high = (1000 * each for each in statistics.quantiles(steps))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    on_cuda = ranks.device.type == "cuda"
    device = f", and {torch.cuda.max_memory_reserved() / 2**30:.2f} GB on the device" if on_cuda else ""
    yield f"step         {median:.1f} ms (median of {len(steps)}; quartiles {low:.1f} and {high:.1f})"
    others = f", {sum(talking) / sum(steps):.0%} for the other processes" if ranks.size > 1 else ""
    yield f"waiting      {sum(reading) / sum(steps):.0%} for data{others}"
    work = flops_per_step(run.learner, turn.lessons) / 1e9
    yield (
        f"arithmetic   {work:.3g} GFLOP a step, at {1000 * work / median:.0f} GFLOP/s; "
        f"a large matrix product reaches {matrix_product_rate(run.tasks[turn.task].head.model) / 1e9:.0f}"
    )
    yield f"start-up     {start_up:.0f} s, of which compiling {run.learner.engine.seconds:.0f} s"
    yield f"peak memory  {peak / 2**30:.2f} GB{device}"
    length = timedelta(seconds=round(n_steps * statistics.mean(steps)))
    yield f"whole run    about {length} for {n_steps} steps, without validation and checkpoints"
