"""Validating a run on its whole validation sets, for the judge."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np

from dptrain.config.training import ValidatingConfig
from dptrain.data.digest import digests_of
from dptrain.data.sample import FRAME_COST, work_of
from dptrain.data.sampling import Sampler
from dptrain.data.source import BIT
from dptrain.data.system import Frame, System
from dptrain.errors import UserError
from dptrain.graph.structure import Floats
from dptrain.metrics import ErrorSums, compare
from dptrain.model.device import memory_errors_explained
from dptrain.model.forces import Prediction
from dptrain.train.distributed import Ranks
from dptrain.train.early_stopping import AVERAGE, PLAIN
from dptrain.train.loader import Head
from dptrain.train.run import Run, Task
from dptrain.train.step import TrainStep

log = logging.getLogger(__name__)


class Quantity(NamedTuple):
    """What a letter of a metric stands for.

    Attributes:
        name: Its name in `metrics.py`.
        label: The label that a frame needs for it.
        unit: That in which it is shown, a thousandth of ours.
    """

    name: str
    label: str
    unit: str


QUANTITIES = {
    "E": Quantity("e_peratom", "energy", "meV/atom"),
    "F": Quantity("f", "force", "meV/Å"),
    "V": Quantity("v_peratom", "virial", "meV/atom"),
    "S": Quantity("s", "virial", "meV/Å³"),
}
_FEWEST_ATOMS = 32  # in a batch of small frames


class Result(NamedTuple):
    """Errors in eV and Å, under names such as "F:RMSE"."""

    n_frames: int
    errors: dict[str, float]


class _FrameOutput(NamedTuple):
    energy: Floats
    atom_energy: Floats
    force: Floats
    virial: Floats


def evaluate(
    head: Head,
    data: Sampler,
    learner: TrainStep,
    ranks: Ranks,
    interrupted: Callable[[], bool],
    budget: float = math.inf,
) -> Result | None:
    """Measure the exact model on all the data, or on frames spread evenly over it, up to `budget` atoms.

    Every rank calls it, and gets the same result: None if any was `interrupted`.
    """
    sums = ErrorSums()
    failure = None
    try:
        with memory_errors_explained(
            "in measuring the errors", "Ask for more, or lower the data's batch_size."
        ):
            for system, indices in islice(_batches(data, budget), ranks.job.rank, None, ranks.size):
                if interrupted():
                    break
                lesson = head.lesson(system.frames(indices)).on_device()
                outputs = _by_frame(learner.predict(lesson), lesson.frames)
                for frame, output in zip(lesson.frames, outputs, strict=True):
                    sums.add(compare(frame, output), frame.structure.atype)
    except (UserError, OSError) as error:
        failure = error
    stopped, *vector = ranks.all_gather([interrupted(), *sums.to_vector()], failure).sum(0).tolist()
    if stopped:
        return None
    total = ErrorSums.from_vector(vector)
    errors = {}
    for letter, quantity in QUANTITIES.items():
        if quantity.name in total:
            errors[f"{letter}:MAE"] = total.mae(quantity.name)
            errors[f"{letter}:RMSE"] = total.rmse(quantity.name)
    return Result(total.frames, errors)


def _batches(data: Sampler, budget: float) -> Iterator[tuple[System, list[int]]]:
    """No larger than those that the input asks for, unless those are tiny."""
    n_frames = sum(system.n_frames for system in data.systems)
    stride = max(1, math.ceil((work_of(data.systems) - FRAME_COST * n_frames) / budget))
    passed = 0
    for system, size in zip(data.systems, data.batch_sizes, strict=True):
        chosen = range(-passed % stride, system.n_frames, stride)
        passed, size = passed + system.n_frames, max(size, _FEWEST_ATOMS // system.n_atoms)
        for start in range(0, len(chosen), size):
            yield system, list(chosen[start : start + size])


def _by_frame(prediction: Prediction, frames: Sequence[Frame]) -> Iterator[_FrameOutput]:
    """Split the prediction of a batch into arrays for each of its frames."""
    starts = np.cumsum([len(frame.structure.atype) for frame in frames[:-1]], dtype=np.int64)
    return map(
        _FrameOutput,
        prediction.energy.cpu().numpy(),
        np.split(prediction.atom_energy.cpu().numpy(), starts),
        np.split(prediction.force.cpu().numpy(), starts),
        prediction.virial.cpu().numpy(),
    )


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
                if (result := evaluate_weights(run, kind, task, task.validation, interrupted)) is None:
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


def evaluate_weights(
    run: Run, kind: str, task: Task, data: Sampler, interrupted: Callable[[], bool], budget: float = math.inf
) -> Result | None:
    """Measure the weights of this `kind`, the plain or the average."""
    with run.learner.optimizer.average.in_place_of_the_weights() if kind == AVERAGE else nullcontext():
        return evaluate(task.head, data, run.learner, run.ranks, interrupted, budget)


# The most atoms on which the last table spends time that the input has not asked for.
FINAL_ATOMS = {"training": 4_000, "validation": 40_000}


def final_table(run: Run, known: Results, interrupted: Callable[[], bool]) -> Iterator[str]:
    """Yield nothing if it is `interrupted`. The validation results of the last step may be `known`."""
    rows: dict[str, tuple[str, dict[str, float]]] = {}
    for kind in (PLAIN, AVERAGE) if run.config.training.enable_ema else (PLAIN,):
        for name, task in run.tasks.items():
            for part, data in (("training", task.training), ("validation", task.validation)):
                if data is None or (kind, part, task.validation is None) == (AVERAGE, "training", False):
                    continue
                result = known.get(kind, {}).get(name) if part == "validation" else None
                result = result or evaluate_weights(run, kind, task, data, interrupted, FINAL_ATOMS[part])
                if result is None:
                    return
                total = sum(system.n_frames for system in data.systems)
                frames = str(total) if result.n_frames == total else f"{result.n_frames} of {total}"
                rows[f"{name} {part}{', moving average' * (kind == AVERAGE)}".strip()] = frames, result.errors
    names = [f"{letter}:{mean}" for letter in "EFV" for mean in ("MAE", "RMSE")]
    names = [name for name in names if any(name in errors for _, errors in rows.values())]
    table = [["Final errors", "frames", *names], ["", "", *(QUANTITIES[name[0]].unit for name in names)]]
    for title, (frames, errors) in rows.items():
        table.append(
            [f"  {title}", frames, *(f"{1000 * errors[n]:.4g}" if n in errors else "-" for n in names)]
        )
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for title, *cells in table:
        yield "  ".join([title.ljust(first), *map(str.rjust, cells, widths)])
