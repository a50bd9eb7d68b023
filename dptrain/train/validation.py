"""Measuring a run's errors on whole data sets: for the choice of the best step, and for the final table."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from dptrain.config.input import task_suffix
from dptrain.config.training import ValidatingConfig
from dptrain.data.digest import digests_of
from dptrain.data.sampling import Sampler
from dptrain.data.system import LISTED_GROUPS, config_type_counts
from dptrain.errors import UserError, one_line
from dptrain.graph.structure import Floats
from dptrain.metrics import BY_LETTER, ErrorSums, FramePrediction, Quantity, Unit, by_letter, compare
from dptrain.model.device import memory_errors_explained
from dptrain.model.forces import AtomTerms, collect
from dptrain.model.values import AtomValues, Values
from dptrain.train.early_stopping import AVERAGE, PLAIN
from dptrain.train.run import Run
from dptrain.train.task import LabelledBatch, Task

log = logging.getLogger(__name__)

# The most atoms on which the final table spends time that the input has not asked for.
FINAL_ATOMS = {"training": 4_000, "validation": 40_000}


class Evaluation(NamedTuple):
    """The errors of a model on a data set.

    Attributes:
        errors: In eV and Å, under the names of metrics, such as "F:RMSE".
        groups: Those of each config_type, if the data has several.
    """

    n_frames: int
    errors: dict[str, float]
    groups: "dict[str, Evaluation]"


Evaluations = dict[str, dict[str, Evaluation]]
"""Those of the validation sets, by kind of weights and then by task."""


class _FramePrediction(NamedTuple):
    energy: Floats
    atom_energy: Floats
    force: Floats
    virial: Floats


class _FinalRow(NamedTuple):
    title: str
    frames: str
    errors: dict[str, float]


def metric_names(letters: str) -> list[str]:
    """Return the names of the two metrics of each quantity, such as "F:MAE" and "F:RMSE" for "F"."""
    return [f"{letter}:{mean}" for letter in letters for mean in ("MAE", "RMSE")]


def metric_unit(metric: str) -> Unit:
    """Return the unit in which a metric such as "F:RMSE" is shown. A value has that of its labels."""
    quantity = BY_LETTER.get(metric.partition(":")[0])
    return Unit("") if quantity is None else quantity.milli_unit


def _quantity_of(metric: str, task: Task) -> Quantity | None:
    """Return what a metric measures in a task, or None if its model does not give that."""
    return by_letter(task.model.config.fitting_net.observable).get(metric.partition(":")[0])


def validate_whole(run: Run, is_interrupted: Callable[[], bool]) -> Evaluations | None:
    """Measure the whole validation sets, and rank the step by them. Return None if that is interrupted."""
    run.check_finite()
    evaluations: Evaluations = {kind: {} for kind in run.best.rankings}
    for kind, by_task in evaluations.items():
        for name, task in run.tasks.items():
            if task.validation is None:
                continue
            evaluation = evaluate(run, kind, task, task.validation, is_interrupted)
            if evaluation is None:
                return None
            by_task[name] = evaluation

    metric = run.config.validating.validation_metric
    values = {kind: _mean_over_tasks(metric, by_task, run.tasks) for kind, by_task in evaluations.items()}
    run.best.update(run.step, values)
    unit = metric_unit(metric)
    for kind, ranking in run.best.rankings.items():
        gain = "the best so far" if ranking.idle == 0 else f"no gain for {ranking.idle}"
        log.info(
            f"step {run.step}, whole validation set{_kind_suffix(kind)}: "
            f"{metric} {unit.shown(values[kind])} ({gain})"
        )
        for task_name, evaluation in evaluations[kind].items():
            by_group = [
                f"{one_line(name)} {unit.factor * group.errors[metric]:.4g}"
                for name, group in evaluation.groups.items()
                if metric in group.errors
            ]
            if by_group:
                log.info(f"  by config_type{task_suffix(task_name)}: {', '.join(by_group)}")
    return evaluations


def _mean_over_tasks(metric: str, evaluations: Mapping[str, Evaluation], tasks: Mapping[str, Task]) -> float:
    """Average a metric over the tasks that have it, each weighted by its share of the steps."""
    ranked = [name for name in sorted(evaluations) if tasks[name].share and _quantity_of(metric, tasks[name])]
    shares = {name: tasks[name].share for name in ranked}
    total = sum(share * evaluations[name].errors.get(metric, math.nan) for name, share in shares.items())
    return total / sum(shares.values())


def _kind_suffix(kind: str) -> str:
    return ", moving average" if kind == AVERAGE else ""


def evaluate(
    run: Run,
    kind: str,
    task: Task,
    data: Sampler,
    is_interrupted: Callable[[], bool],
    most_atoms: float = math.inf,
) -> Evaluation | None:
    """Measure a task's model on all the data, or on up to `most_atoms` in frames spread evenly over it.

    Every rank calls it, and gets the same result. That is None if any rank was interrupted.

    Args:
        kind: Which weights are measured, `PLAIN` or `AVERAGE`.
    """
    task.update_core()
    names = config_type_counts(data.systems)
    sums = ErrorSums()
    group_sums = {name: ErrorSums() for name in names} if 1 < len(names) <= LISTED_GROUPS else {}
    failure = None
    advice = "Ask for more, or lower the data's batch_size."
    weights = run.ema.applied() if kind == AVERAGE else nullcontext()
    try:
        with weights, memory_errors_explained("in measuring the errors", advice):
            for draw in islice(data.spread_batches(most_atoms), run.ranks.rank, None, run.ranks.size):
                if is_interrupted():
                    break
                batch = task.make_batch(draw.read())
                factors = task.loss_factors(run.config.learning_rate.start_lr)
                grid = run.table.reference_grid(batch.inputs, task.model.device)
                terms = run.runner.predict(batch, factors, grid).terms
                predictions = _by_frame(task.view.as_terms(term.cpu() for term in terms), batch)
                for frame, prediction in zip(batch.frames, predictions, strict=True):
                    pairs = compare(frame, prediction, atomic=task.model.readout is not None)
                    sums.add(pairs, frame.structure.atype)
                    if group_sums:
                        group_sums[frame.config_type].add(pairs, frame.structure.atype)
    except (UserError, OSError) as error:
        failure = error
    vectors = [value for each in (sums, *group_sums.values()) for value in each.to_vector()]
    gathered = run.ranks.all_gather_fields({"interrupted": [is_interrupted()], "sums": vectors}, failure)
    if gathered["interrupted"].any():
        return None
    of_all, *of_groups = (
        _evaluation(vector, task) for vector in gathered["sums"].sum(0).view(1 + len(group_sums), -1).tolist()
    )
    groups = {name: group for name, group in zip(group_sums, of_groups, strict=True) if group.n_frames}
    return of_all._replace(groups=groups)


def _evaluation(vector: Sequence[float], task: Task) -> Evaluation:
    """Return the errors that a vector of `ErrorSums` stands for."""
    total = ErrorSums.from_vector(vector)
    errors = {}
    for letter, quantity in by_letter(task.model.config.fitting_net.observable).items():
        if quantity.name in total:
            errors[f"{letter}:MAE"] = total.mae(quantity.name)
            errors[f"{letter}:RMSE"] = total.rmse(quantity.name)
    return Evaluation(total.frames, errors, {})


def _by_frame(terms: AtomTerms | AtomValues, batch: LabelledBatch) -> Iterator[FramePrediction | Values]:
    """Split the results of a batch, on the host, into arrays for each of its frames."""
    atypes = [frame.structure.atype for frame in batch.frames]
    starts = np.cumsum([len(atype) for atype in atypes[:-1]], dtype=np.int64)
    if isinstance(terms, AtomValues):
        of_atoms = np.split(terms.value[batch.inputs.position].numpy(), starts)
        return map(partial(Values.of_atoms, batch.task.model.config), of_atoms, atypes)
    prediction = collect(terms, batch.inputs)
    return map(
        _FramePrediction,
        prediction.energy.numpy(),
        np.split(prediction.atom_energy.numpy(), starts),
        np.split(prediction.force.numpy(), starts),
        prediction.virial.numpy(),
    )


def metric_fingerprint(config: ValidatingConfig, tasks: Mapping[str, Task]) -> str:
    """Return a digest of all that the metric depends on, or refuse a metric that the data cannot give."""
    digest = hashlib.sha256(config.validation_metric.encode())
    digest_of_small_data = hashlib.sha256()
    validated = {
        name: task for name, task in tasks.items() if config.active and task.validation and task.share
    }
    if validated and not any(_quantity_of(config.validation_metric, task) for task in validated.values()):
        letters = by_letter(next(iter(validated.values())).model.config.fitting_net.observable)
        raise UserError(
            f'validating.validation_metric is "{config.validation_metric}", which the model does not give. '
            f"Choose one of {', '.join(metric_names(''.join(letters)))}."
        )
    for name in sorted(tasks) if config.active else ():
        task = tasks[name]
        if (quantity := _quantity_of(config.validation_metric, task)) is None:
            continue
        systems = [] if task.validation is None or not task.share else task.validation.systems
        n_counted = sum(quantity.count_frames(system) for system in systems)
        if systems and not n_counted:
            raise UserError(
                f'validating.validation_metric is "{config.validation_metric}", but no validation frame'
                f"{task_suffix(name)} has {quantity.requirement}. Choose another."
            )
        # Checkpoints of 0.2.0 hold ranks by a metric that left out excluded atoms, and took every virial.
        has_excluded_atoms = bool(task.config.model.atom_exclude_types) and quantity.per != "volume"
        n_labelled = sum(system.count(quantity.target.name) for system in systems)
        if has_excluded_atoms or n_counted < n_labelled:
            digest.update(b"as in dptrain test")
        of_sample, of_whole = digests_of({system.source: system.convention for system in systems})
        digest.update(of_sample.encode())
        digest_of_small_data.update(of_whole.encode())
        for system in systems:
            digest.update(system.rows.tobytes())
    return digest.hexdigest() + digest_of_small_data.hexdigest()


def final_table(run: Run, known: Evaluations, is_interrupted: Callable[[], bool]) -> list[str]:
    """Return the lines of the table of errors that ends a run, or none if it is interrupted.

    Args:
        known: What the validation of the last step has measured already.
    """
    rows = []
    kinds = [PLAIN, AVERAGE] if run.config.training.enable_ema else [PLAIN]
    for kind in kinds:
        for name, task in run.tasks.items():
            for part, data in _final_data(task, kind).items():
                evaluation = known.get(kind, {}).get(name) if part == "validation" else None
                evaluation = evaluation or evaluate(run, kind, task, data, is_interrupted, FINAL_ATOMS[part])
                if evaluation is None:
                    return []
                total = sum(system.n_frames for system in data.systems)
                frames = str(total) if evaluation.n_frames == total else f"{evaluation.n_frames} of {total}"
                rows.append(
                    _FinalRow(f"{name} {part}{_kind_suffix(kind)}".strip(), frames, evaluation.errors)
                )
                # The training frames are a thin sample, which says little of a group.
                groups = evaluation.groups if part == "validation" else {}
                for group_name, group in groups.items():
                    rows.append(_FinalRow(f"  {one_line(group_name)}", str(group.n_frames), group.errors))
    return _format_final_table(rows)


def _final_data(task: Task, kind: str) -> dict[str, Sampler]:
    """Return the data sets that get a row in the final table."""
    if task.validation is None:
        return {"training": task.training}
    # The average is judged on held-out frames. Its training error is shown only if there are none.
    if kind == AVERAGE:
        return {"validation": task.validation}
    return {"training": task.training, "validation": task.validation}


def _format_final_table(rows: Sequence[_FinalRow]) -> list[str]:
    metrics = [metric for metric in metric_names("EFVGA") if any(metric in row.errors for row in rows)]
    units = {metric: metric_unit(metric) for metric in metrics}
    table = [["Final errors", "frames", *metrics]]
    if any(unit.name for unit in units.values()):
        table.append(["", "", *(unit.name for unit in units.values())])
    for row in rows:
        cells = [
            f"{unit.factor * row.errors[metric]:.4g}" if metric in row.errors else "-"
            for metric, unit in units.items()
        ]
        table.append([f"  {row.title}", row.frames, *cells])
    title_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([title.ljust(title_width), *map(str.rjust, cells, widths)]) for title, *cells in table]
