"""The `bench` command: timing a few steps of a run, and projecting the whole from them."""

import math
import os
import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from dptrain.compile.objective import check_options
from dptrain.config.input import Plan
from dptrain.job import Job
from dptrain.model.device import memory_errors_explained
from dptrain.model.potential import Potential
from dptrain.stop import MAX_TIME
from dptrain.train.agreement import Requests, StepInput
from dptrain.train.distributed import process_group
from dptrain.train.run import Run
from dptrain.train.setup.build import build_run
from dptrain.train.setup.compilation import compile_run
from dptrain.train.setup.start import Fresh, TrainFlags
from dptrain.train.task import LabelledBatch

_UNTIMED_STEPS = 2
_FEWEST_TIMED_STEPS = 5


class _StepTime(NamedTuple):
    """The seconds of a step: in all, and of those for reading data and for the other ranks."""

    total: float
    data: float
    collectives: float


def bench(plan: Plan, job: Job, seconds: float) -> list[str]:
    """Train a fresh model for about `seconds`, write no files, and return the lines of a report."""
    check_options(plan.common.training.compile_options)
    begun = time.perf_counter()
    with process_group(job) as ranks, memory_errors_explained():
        run = build_run(plan, TrainFlags(), Fresh() if ranks.is_main else None, ranks)
        compile_run(run)
        lines = list(_report(run, time.perf_counter() - begun, seconds))
    return lines if ranks.is_main else []


def _time_steps(run: Run, seconds: float) -> tuple[list[_StepTime], StepInput]:
    """Take steps for about `seconds`. Return their times, and the input of one more step."""
    ranks = run.ranks
    times: list[_StepTime] = []
    while True:
        start = run.clock()
        collectives_before = ranks.collective_seconds
        has_enough_steps = len(times) >= _UNTIMED_STEPS + _FEWEST_TIMED_STEPS
        is_time_up = has_enough_steps and sum(step.total for step in times) >= seconds
        step_input = run.next_batches(Requests(stop=MAX_TIME if is_time_up else None))
        if step_input.requests.stop is not None:
            break
        data = run.clock() - start - (ranks.collective_seconds - collectives_before)
        run.train_step(step_input, run.config.learning_rate.start_lr)
        times.append(_StepTime(run.clock() - start, data, ranks.collective_seconds - collectives_before))
    run.check_finite()
    return times[_UNTIMED_STEPS:], step_input


def _report(run: Run, start_up_seconds: float, seconds: float) -> Iterator[str]:
    n_steps = run.n_steps
    run.schedule.n_steps = 2**62  # there is data for every step, however short the input's run
    times, spare_input = _time_steps(run, seconds)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    memory = f"{peak_bytes / 2**30:.2f} GB"
    if run.ranks.device.type == "cuda":
        memory += f", and {torch.cuda.max_memory_reserved() / 2**30:.2f} GB on the device"

    totals = [step.total for step in times]
    low, median, high = (1000 * quartile for quartile in statistics.quantiles(totals))
    yield f"step         {median:.1f} ms (median of {len(times)}; quartiles {low:.1f} and {high:.1f})"
    waiting = f"{sum(step.data for step in times) / sum(totals):.0%} for data"
    if run.ranks.size > 1:
        waiting += f", {sum(step.collectives for step in times) / sum(totals):.0%} for the other processes"
    yield f"waiting      {waiting}"
    gigaflops = flops_per_step(run, spare_input.batches) / 1e9
    yield (
        f"arithmetic   {gigaflops:.3g} GFLOP a step, at {1000 * gigaflops / median:.0f} GFLOP/s; "
        f"a large matrix product reaches {matrix_product_rate(spare_input.task.model) / 1e9:.0f}"
    )
    yield f"start-up     {start_up_seconds:.0f} s, of which compiling {run.runner.compile_seconds:.0f} s"
    yield f"peak memory  {memory}"
    if minutes := run.config.training.numb_minutes:
        n_steps = round(60 * minutes / statistics.mean(totals))
    length = timedelta(seconds=round(n_steps * statistics.mean(totals)))
    yield f"whole run    about {length} for {n_steps} steps, without validation and checkpoints"


def flops_per_step(run: Run, batches: Sequence[LabelledBatch]) -> float:
    """Count the operations of the matrix products and series that a step really runs, padding included."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        for batch in batches:
            inputs = batch.on_device()
            inputs = inputs._replace(graph=run.table.apply(inputs.graph))
            factors = batch.task.loss.factors(1.0).to(batch.task.model.device)
            run.runner.differentiate(batch.task.objective, inputs, factors)
    return sum(2 * _multiplications(event.name, event.input_shapes) for event in profile.events() or ())


def _multiplications(name: str, shapes: Any) -> int:
    """Count the multiplications in one call of an operator, from the shapes of its arguments."""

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
    """Measure the operations per second in a product of two large matrices, in the model's precision."""
    on_cuda = model.device.type == "cuda"
    size = 8192 if on_cuda else 1500
    matrix = torch.rand(size, size, dtype=model.graph_spec.dtype, device=model.device)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])  # reading it waits for a device
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
