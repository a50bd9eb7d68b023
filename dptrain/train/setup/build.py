"""Setting up a run on every rank, and compiling it. Nothing is written."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from dptrain.config.input import Plan
from dptrain.config.load import parse_model
from dptrain.config.multi_task import problems_between
from dptrain.config.sel import replaced
from dptrain.data.datasets import with_type_map
from dptrain.data.sampling import resume_order
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint, checkpoint_from_bytes, checkpoint_to_bytes
from dptrain.formats.dp.model import deepmd_objection
from dptrain.model.device import describe_device
from dptrain.model.potential import Potential
from dptrain.train.datasets import (
    TaskData,
    check_geometry,
    check_labels,
    open_data,
    total_steps,
    types_in_use,
)
from dptrain.train.distributed import Ranks
from dptrain.train.early_stopping import BestTracker
from dptrain.train.loader import Head, LabelledBatch, Loader, TaskStream
from dptrain.train.loss import Loss
from dptrain.train.optim import Schedule
from dptrain.train.run import Averages, Run, Task, default_lag
from dptrain.train.setup.finetune import Pretrained, PretrainedBranch, with_script_of
from dptrain.train.setup.fresh import fresh_state, settle_capacities
from dptrain.train.setup.resume import Beginning, resumed_state
from dptrain.train.setup.start import TrainFlags, new_fittings, with_new_fittings
from dptrain.train.step import TrainStep
from dptrain.train.table import Tabulation
from dptrain.train.validation import basis_of
from dptrain.train.virials.check import check_virials

log = logging.getLogger(__name__)

_MOST_WORKERS = 4
_FEW_TYPES = 4  # with no more, leaving some out gains little


def assemble(plan: Plan, first: Checkpoint, data: Mapping[str, TaskData], ranks: Ranks, per_step: int) -> Run:
    models, state = {name: model.to(ranks.device) for name, model in first.models.items()}, first.run
    plan = plan.with_models(
        {
            name: replaced(models[name].config, "finetune_head", each.finetune_head)
            for name, each in plan.models.items()
        }
    )
    lengths = {name: each["n_steps"] for name, each in state["tasks"].items()}
    heads, shares = _heads(plan, models, data), _shares(plan, data, lengths)
    tasks, supplies = {}, {}
    for name, config in plan.tasks.items():
        (training, validation, _), own = data[name], state["tasks"][name]
        groups, same_order = resume_order(training, own["training_order"], per_step)
        if not same_order:
            whose = f" of {name}" if name else ""
            log.info(f"The training data{whose} or its batch sizes have changed, so its order starts afresh.")
        if validation is not None:
            validation.restore(own["validation_order"])
        facts = {key: own[key] for key in ("data", "surveyed", "n_steps")}
        survey, recent = first.branches[name].survey, Averages(own["recent_errors"])
        tasks[name] = Task(config, heads[name], training, validation, shares[name], survey, facts, recent)
        make = partial(heads[name].lesson, surveyed=not own["surveyed"])
        supplies[name] = TaskStream(groups, make, shares[name])

    learner = TrainStep(models, plan.common, ranks)
    learner.optimizer.restore(state["optimizer"])
    learner.optimizer.average.restore(state["average"])
    learner.table = Tabulation(**state["table"])
    n_steps, validating = total_steps(plan, lengths), plan.common.validating
    own_batches = slice(ranks.job.rank, None, ranks.size)
    return Run(
        plan,
        ranks,
        tasks,
        learner,
        Schedule(plan.common.learning_rate, n_steps),
        Loader(supplies, own_batches, _workers(ranks), state["seed"], state["turns"]),
        BestTracker(validating, n_steps, basis_of(validating, tasks), state["judge"]),
        facts={name: state[name] for name in ("origins", "seed")},
        step=first.steps,
        lag=default_lag(ranks.device),
    )


def _heads(plan: Plan, models: Mapping[str, Potential], data: Mapping[str, TaskData]) -> dict[str, Head]:
    """All that are narrowed have the same types, so that one compiled graph serves them."""
    n_types, types = len(plan.common.model.type_map), None
    if n_types > _FEW_TYPES and any(model.descriptor.knows_types for model in models.values()):
        used = types_in_use(data.values(), n_types)
        types = used if len(used) < n_types else None
    return {
        name: Head(model, plan.tasks[name].loss, types if model.descriptor.knows_types else None)
        for name, model in models.items()
    }


def _shares(plan: Plan, data: Mapping[str, TaskData], lengths: Mapping[str, int]) -> dict[str, float]:
    weights: Mapping[str, float] = lengths
    if plan.common.training.numb_epoch is None:
        weights = plan.model_prob or {name: len(each.training.systems) for name, each in data.items()}
    shares = {name: weights[name] / sum(weights.values()) for name in plan.tasks}
    if "" not in shares:
        log.info(f"Shares of the steps: {', '.join(f'{name} {each:.1%}' for name, each in shares.items())}.")
    return shares


def _workers(ranks: Ranks) -> int:
    """Threads for making lessons. On a CPU they would only take turns with the model's."""
    busy = torch.get_num_threads() if ranks.device.type == "cpu" else 1
    return min(_MOST_WORKERS, max(ranks.job.cores() - busy, ranks.device.type != "cpu"))


def build_run(plan: Plan, start: TrainFlags, beginning: Beginning, ranks: Ranks) -> Run:
    """The leading rank, which alone knows the `beginning`, makes the first state for all."""
    options, first, parents = plan.common.training, None, {}
    per_step = ranks.size * options.accumulate_batches
    cut_is_given = any("truncate_neighbors" in model.model_fields_set for model in plan.models.values())
    seed = ranks.collect(secrets.randbits(32) if options.seed is None else options.seed)[0]
    with ranks.sync_errors():
        if ranks.is_main:
            parents = {} if beginning.checkpoint else _parents(plan, start)
            plan = _completed(plan, start, beginning, parents)
    plan = _with_models_of_the_leader(plan, ranks)
    with ranks.sync_errors():
        data = {
            name: open_data(plan.tasks[name], seed + 2 * number, name)
            for number, name in enumerate(sorted(plan.tasks))
        }
        type_map = next(iter(data.values())).training.systems[0].needs.type_map
        plan = plan.with_models({name: with_type_map(model, type_map) for name, model in plan.models.items()})
        if ranks.is_main:
            first = _first_state(plan, start, beginning, parents, data, per_step)
            may_cut = start.for_deepmd and beginning.checkpoint is None and not cut_is_given
            first = settle_capacities(plan, start, first, data, may_cut=may_cut)
            first.run["origins"] = beginning.origins
            if new := {name for name, parent in parents.items() if not parent.with_fitting}:
                first.run["origins"] = with_new_fittings(first.run["origins"], plan, new)
            first.run.setdefault("seed", seed)
    if ranks.size > 1:
        first = checkpoint_from_bytes(ranks.share(checkpoint_to_bytes(first) if first else b""))
    assert first is not None
    run = assemble(plan, first, data, ranks, per_step)
    _describe(first.models, ranks, per_step)
    if options.enable_tf32 and ranks.device.type != "cuda":
        log.info("training.enable_tf32 has no effect on a CPU.")
    return run


def _parents(plan: Plan, start: TrainFlags) -> dict[str, PretrainedBranch]:
    if start.branch is not None and "" not in plan.tasks:
        raise UserError("With model_dict, each task's finetune_head takes the place of --model-branch.")
    if start.finetune is not None:
        pretrained = Pretrained(start.finetune)
        heads = {name: each.finetune_head for name, each in plan.models.items()}
        if start.branch is not None and heads[""] not in (None, start.branch):
            log.info("model.finetune_head has no effect: --model-branch overrides it.")
        return {
            name: pretrained.for_finetune(name, start.branch or head or None) for name, head in heads.items()
        }
    if any(model.finetune_head for model in plan.models.values()):
        log.info("finetune_head has no effect without --finetune.")
    if start.init_model is None:
        return {}
    pretrained = Pretrained(start.init_model)
    return {name: pretrained.for_init_model(name, start.branch) for name in plan.tasks}


def _completed(
    plan: Plan, start: TrainFlags, beginning: Beginning, parents: Mapping[str, PretrainedBranch]
) -> Plan:
    """Fill in what the input leaves to the model that the run starts from, as far as the data needs it."""
    models = plan.models
    if start.pretrain_script:
        log.info("The options of all that is inherited are the stored ones, apart from trainable.")
    for name, wanted in models.items():
        if beginning.checkpoint is not None:
            stored, new = beginning.checkpoint.models[name].config, new_fittings(beginning.origins, plan)
            models[name] = start.completed(wanted, stored, new_fitting=name in new)
        elif start.init_model is not None:
            models[name] = start.completed(wanted, parents[name].model.config)
        elif start.pretrain_script:
            models[name] = with_script_of(parents[name], wanted)
    plan = plan.with_models(models)
    for problem in problems_between(plan) if start.pretrain_script and "" not in models else ():
        raise UserError(f"With the stored options, {problem}.")
    return plan


def _with_models_of_the_leader(plan: Plan, ranks: Ranks) -> Plan:
    dumps = {
        name: model.model_dump(mode="json", exclude=None if model.type_map else {"type_map"})
        for name, model in plan.models.items()
    }
    theirs = ranks.collect(dumps if ranks.is_main else None)[0]
    with ranks.sync_errors():
        if not ranks.is_main:
            plan = plan.with_models({name: parse_model(each, "the input") for name, each in theirs.items()})
    return plan


def _first_state(
    plan: Plan,
    start: TrainFlags,
    beginning: Beginning,
    parents: Mapping[str, PretrainedBranch],
    data: Mapping[str, TaskData],
    per_step: int,
) -> Checkpoint:
    for name, config in plan.tasks.items():
        validation = data[name].validation
        held_out = [] if validation is None else validation.systems
        check_labels(Loss(config.loss), data[name].training, held_out, name)
        if beginning.checkpoint is None or start.restart is not None:
            check_virials(config, data[name].training.systems, held_out, name)
        if validation is not None and beginning.checkpoint is None and not start.skip_neighbor_stat:
            check_geometry(validation.systems, config.model)
    if beginning.checkpoint is None:
        return fresh_state(plan, start, parents, data, per_step)
    return resumed_state(plan, start, beginning, data, per_step)


def _describe(models: Mapping[str, Potential], ranks: Ranks, per_step: int) -> None:
    for objection in filter(None, dict.fromkeys(map(deepmd_objection, models.values()))):
        log.warning(f"Only dptrain will be able to run this model, not DeePMD-kit: {objection}.")
    count = sum(each.numel() for each in {each for model in models.values() for each in model.parameters()})
    descriptors = [model.config.descriptor for model in models.values()]
    kinds, precisions = (
        " and ".join(sorted({getattr(each, key) for each in descriptors})) for key in ("type", "precision")
    )
    heads = f" with {len(models)} heads" * (len(models) > 1)
    log.info(f"Model: {kinds}{heads}, {count:,} parameters, {precisions}.")
    processes = f", in each of {ranks.size} processes" if ranks.size > 1 else ""
    batches = f" A step takes {per_step} batches." if per_step > 1 else ""
    log.info(f"Device: {describe_device(ranks.device)}{processes}.{batches}")


class _Probe(NamedTuple):
    """The batch of a task that tells a check most: one with labels, and with many edges."""

    lesson: LabelledBatch
    merit: tuple[bool, int]
    mean_edges: float


def compile_run(run: Run) -> None:
    learner, probes = run.learner, _probes(run)
    best = max(probes, key=lambda probe: probe.merit)
    # One table serves the run, and is checked on the task whose turn it is.
    one_descriptor = len({task.head.model.descriptor for task in run.tasks.values()}) == 1
    if not (run.config.training.enable_tabulation and one_descriptor):
        learner.table = Tabulation()
    elif not learner.table.checks and all(best.merit):
        edges = sum(
            task.share * each.mean_edges for task, each in zip(run.tasks.values(), probes, strict=True)
        )
        learner.table = Tabulation.suited_to(best.lesson.head.view, edges)
        if learner.table.points:
            learner.tune_table(best.lesson.on_device(), run.config.learning_rate.start_lr)
    compile_in_turn(run, probes)


def compile_in_turn(run: Run, probes: Sequence[_Probe] = ()) -> None:
    """On CPUs, one process of each node compiles for the others. A program for a GPU serves that one only."""
    by_merit = sorted(probes or _probes(run), key=lambda probe: probe.merit, reverse=True)
    compiles = run.ranks.job.local_rank == 0 or run.ranks.device.type != "cpu"
    for first in (True, False):
        with run.ranks.sync_errors():
            if first == compiles:
                run.learner.compile([probe.lesson for probe in by_merit])


def _probes(run: Run) -> list[_Probe]:
    with run.ranks.sync_errors():
        probes = [_probe(task) for task in run.tasks.values()]
    return probes


def _probe(task: Task) -> _Probe:
    best, merit, edges, share = None, (False, -1), 0.0, 0.0
    for frames, chance in task.training.typical_batches():
        lesson = task.head.lesson(frames)
        size = int(lesson.batch.graph.lists[0].live.sum())
        edges, share = edges + chance * size, share + chance
        if (any(lesson.counts), size) > merit:
            best, merit = lesson, (any(lesson.counts), size)
    assert best is not None
    return _Probe(best, merit, edges / (share or 1))
