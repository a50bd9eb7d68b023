"""Validating a run on its whole validation sets, for the judge."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from dptrain.config.validating import ValidatingConfig
from dptrain.data.digest import digests_of
from dptrain.data.sampling import Sampler
from dptrain.data.source import BIT
from dptrain.data.system import System
from dptrain.errors import UserError
from dptrain.train.judge import AVERAGE
from dptrain.train.reporting.examination import QUANTITIES, Result, examine
from dptrain.train.run import Run
from dptrain.train.task import Task

log = logging.getLogger(__name__)


Results = dict[str, dict[str, Result]]
"""By kind of weights, and then by task."""


def basis_of(config: ValidatingConfig, tasks: Mapping[str, Task]) -> str:
    """Refuse a metric that the data cannot give. Return a digest of all that its values depend on."""
    letter = config.validation_metric[0]
    label = QUANTITIES[letter].label
    digest = hashlib.sha256(config.validation_metric.encode())
    small_data = hashlib.sha256()
    for name, task in sorted(tasks.items()) if config.active else ():
        systems = [] if task.validation is None or not task.share else task.validation.systems
        n_counted = sum(_frames_that_count(system, letter) for system in systems)
        if systems and not n_counted:
            whose = f" of {name}" if name else ""
            cell = {"V": " and a cell", "S": " and a cell that is periodic in all directions"}.get(letter, "")
            raise UserError(
                f'validating.validation_metric is "{config.validation_metric}", but no validation frame'
                f"{whose} has {label}{cell}. Choose another."
            )
        # Checkpoints of 0.2.0 hold ranks by a metric that left out excluded atoms, and took every virial.
        has_excluded_atoms = bool(task.config.model.atom_exclude_types) and letter != "S"
        if has_excluded_atoms or n_counted < sum(system.count(label) for system in systems):
            digest.update(b"as in dptrain test")
        of_sample, of_whole = digests_of({system.source: system.convention for system in systems})
        digest.update(of_sample.encode())
        small_data.update(of_whole.encode())
        for system in systems:
            digest.update(system.rows.tobytes())
    return digest.hexdigest() + small_data.hexdigest()


def _frames_that_count(system: System, letter: str) -> int:
    """Count the frames in which `metrics.compare` will find this quantity, without reading them."""
    contents = system.source.contents[system.rows]
    counts = contents & BIT[QUANTITIES[letter].label] > 0
    if letter in ("V", "S"):
        counts &= contents & BIT["box"] > 0
    if letter == "S":
        counts &= contents & BIT["pbc"] == 0  # only a cell that is partly periodic has this field
    return int(counts.sum())


def validate_whole(run: Run, interrupted: Callable[[], bool]) -> Results | None:
    """Measure, and tell the judge, unless it is `interrupted`. Of several tasks, each counts by its share."""
    run.settle()
    results: Results = {kind: {} for kind in run.judge.standings}
    for kind, by_task in results.items():
        for name, task in run.tasks.items():
            if task.validation is not None:
                if (result := examine_weights(run, kind, task, task.validation, interrupted)) is None:
                    return None
                by_task[name] = result
    name, metrics = run.config.validating.validation_metric, {}
    for kind, by_task in results.items():
        shares = {task: run.tasks[task].share for task in sorted(by_task) if run.tasks[task].share}
        total = sum(share * by_task[task].errors.get(name, math.nan) for task, share in shares.items())
        metrics[kind] = total / sum(shares.values())
    run.judge.note(run.step, metrics)
    for kind, standing in run.judge.standings.items():
        verdict = "the best so far" if standing.idle == 0 else f"no gain for {standing.idle}"
        log.info(
            f"step {run.step}, whole validation set{', moving average' * (kind == AVERAGE)}: "
            f"{name} {1000 * metrics[kind]:.4g} {QUANTITIES[name[0]].unit} ({verdict})"
        )
    return results


def examine_weights(
    run: Run, kind: str, task: Task, data: Sampler, interrupted: Callable[[], bool], budget: float = math.inf
) -> Result | None:
    """Measure the weights of this `kind`, the plain or the average."""
    with run.learner.optimizer.average.in_place_of_the_weights() if kind == AVERAGE else nullcontext():
        return examine(task.head, data, run.learner, run.ranks, interrupted, budget)
