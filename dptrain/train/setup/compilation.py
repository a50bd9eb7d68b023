"""Choosing the table of a run and compiling its models, both on typical batches of its training data."""

from collections.abc import Sequence
from typing import NamedTuple

from dptrain.model.potential import most_points
from dptrain.train.run import Run
from dptrain.train.task import LabelledBatch, Task

# The compiled model is checked against eager mode on this many atoms. Eager mode needs several times the
# memory of compiled code, and must not be what ends a job.
_CHECKED_ATOMS = 64


class _Probe(NamedTuple):
    """The batch of a task that tells a check most: one with labels, and with many edges.

    Attributes:
        mean_edges: The mean number of edges in the task's batches.
    """

    batch: LabelledBatch
    mean_edges: float


def compile_run(run: Run) -> None:
    """Give the run its table, if one pays, and compile its models."""
    probes = _probes(run)
    best = max((probe.batch for probe in probes), key=_merit)
    # One table serves the run, and is checked on the task whose turn it is.
    has_one_descriptor = len({task.model.descriptor for task in run.tasks.values()}) == 1
    if not (run.config.training.enable_tabulation and has_one_descriptor):
        run.table.reset()
    elif not run.table.checks and best.has_labels and _n_edges(best):
        edges_per_batch = sum(probe.batch.task.share * probe.mean_edges for probe in probes)
        run.table.reset(limit=most_points(best.task.view, edges_per_batch))
        if run.table.is_in_use:
            run.stepper.tune_table(best, run.config.learning_rate.start_lr)
    compile_in_turn(run, probes)


def compile_in_turn(run: Run, probes: Sequence[_Probe] = ()) -> None:
    """Compile the form of the models that is in use, tabulated or exact.

    One process of each node goes first, and fills the cache for the others.
    """
    batches = sorted((probe.batch for probe in probes or _probes(run)), key=_merit, reverse=True)
    goes_first = run.ranks.job.local_rank == 0
    with run.ranks.sync_errors():
        if goes_first:
            _compile(run, batches)
    with run.ranks.sync_errors():
        if not goes_first:
            _compile(run, batches)


def _compile(run: Run, batches: Sequence[LabelledBatch]) -> None:
    examples = {}
    for batch in batches:
        task = batch.task
        inputs = task.make_batch(task.cropped(batch.frames, _CHECKED_ATOMS)).on_device()
        examples[task.objective] = inputs._replace(graph=run.table.apply(inputs.graph))
    run.runner.compile(examples)
    if any(run.runner.is_compiled(objective, tabulated=run.table.is_in_use) for objective in examples):
        run.compile_update()
    run.stepper.start_replaying(run.tasks.values())


def _probes(run: Run) -> list[_Probe]:
    with run.ranks.sync_errors():
        probes = [_probe(task) for task in run.tasks.values()]
    return probes


def _probe(task: Task) -> _Probe:
    best = None
    weighted_edges = 0.0
    total_weight = 0.0
    for frames, weight in task.training.typical_batches():
        batch = task.make_batch(frames)
        weighted_edges += weight * _n_edges(batch)
        total_weight += weight
        if best is None or _merit(batch) > _merit(best):
            best = batch
    assert best is not None
    return _Probe(best, weighted_edges / (total_weight or 1))


def _merit(batch: LabelledBatch) -> tuple[bool, int]:
    """Return a key that sorts batches by how much a check on them tells."""
    return batch.has_labels, _n_edges(batch)


def _n_edges(batch: LabelledBatch) -> int:
    return int(batch.inputs.graph.main_list.live.sum())
