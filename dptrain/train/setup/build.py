"""Making a run on every rank, from the input, the data and the way it starts. Nothing is written."""

import logging
import secrets
from collections.abc import Mapping

import torch

from dptrain.config.input import SINGLE_TASK, Plan
from dptrain.config.load import parse_model
from dptrain.config.multi_task import of_task, problems_between
from dptrain.config.retype import has_slots_per_type
from dptrain.config.sel import replaced
from dptrain.data.datasets import with_type_map
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint, checkpoint_from_bytes, checkpoint_to_bytes
from dptrain.formats.dp.model import deepmd_objection
from dptrain.model.device import describe_device
from dptrain.model.loss import Loss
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
from dptrain.train.isolated_atoms import with_isolated_atoms
from dptrain.train.loader import Loader
from dptrain.train.optim import Schedule
from dptrain.train.run import Run
from dptrain.train.setup.capacity import check_capacities
from dptrain.train.setup.finetune import Pretrained, PretrainedBranch, with_pretrained_options
from dptrain.train.setup.fresh import fresh_state
from dptrain.train.setup.resume import resumed_state
from dptrain.train.setup.start import (
    Finetune,
    Fresh,
    InitModel,
    Resume,
    Start,
    TrainFlags,
    tasks_with_new_fitting,
)
from dptrain.train.task import Task
from dptrain.train.validation import metric_fingerprint
from dptrain.train.virials.check import check_virials

log = logging.getLogger(__name__)

# A CPU takes far longer to compute with a batch than to make it, and a GPU far less.
_MOST_WORKERS = {"cpu": 2, "cuda": 12}
# With no more types than this, leaving some out gains little.
_FEW_TYPES = 4


def build_run(plan: Plan, flags: TrainFlags, start: Start | None, ranks: Ranks) -> Run:
    """Return a run that is ready to be compiled.

    The main rank, which alone is given the `start`, makes the first state as a checkpoint. All ranks then
    load that, so a new run and a resumed one take the same path from there on.
    """
    options = plan.common.training
    if flags.for_deepmd and any(model.repulsive_core for model in plan.models.values()):
        raise UserError(
            "--pt aims at a .pth, which cannot hold model.repulsive_core. Remove that key, or leave --pt out "
            "and freeze a .pt2."
        )
    batches_per_step = ranks.size * options.accumulate_batches
    sets_truncation = any("truncate_neighbors" in model.model_fields_set for model in plan.models.values())
    seed = ranks.broadcast_json(secrets.randbits(32) if options.seed is None else options.seed)
    pretrained: dict[str, PretrainedBranch] = {}
    with ranks.sync_errors():
        if start is not None:
            pretrained = _pretrained_branches(plan, start)
            for name, branch in pretrained.items():
                branch.check_kind(plan.models[name], is_whole=isinstance(start, InitModel))
            plan = _completed(plan, flags, start, pretrained)
    plan = _with_models_of_main_rank(plan, ranks)

    first = None
    with ranks.sync_errors():
        data = {
            name: open_data(plan.tasks[name], seed + 2 * number, name)
            for number, name in enumerate(sorted(plan.tasks))
        }
        type_map = next(iter(data.values())).type_map
        plan = plan.with_models({name: with_type_map(model, type_map) for name, model in plan.models.items()})
        plan = _with_lone_atoms(plan, data)
        if start is not None:
            _check_data(plan, flags, start, data)
            if isinstance(start, Resume):
                first = resumed_state(plan, flags, start, data, batches_per_step)
            else:
                first = fresh_state(plan, flags, start, pretrained, data, batches_per_step, seed)
            first = check_capacities(plan, flags, start, first, data, sets_truncation=sets_truncation)
    if ranks.size > 1:
        first = checkpoint_from_bytes(ranks.broadcast_bytes(checkpoint_to_bytes(first) if first else b""))
    assert first is not None

    run = _load_run(plan, first, data, ranks, batches_per_step)
    _describe(first.models, ranks, batches_per_step)
    if options.enable_tf32 and ranks.device.type != "cuda":
        log.info("training.enable_tf32 has no effect on a CPU.")
    for task in run.tasks.values():
        if task.model.descriptor.has_bfloat16_form and not task.objective.is_mixed:
            reason = "with float64" if ranks.device.type == "cuda" else "on a CPU"
            log.info(of_task(task.name, f"model.descriptor.use_amp: mixed precision is off {reason}."))
    return run


def _pretrained_branches(plan: Plan, start: Start) -> dict[str, PretrainedBranch]:
    """Open what each task inherits from the model that a new run starts from, if there is one."""
    if isinstance(start, Resume):
        return {}
    if not isinstance(start, Fresh) and start.branch is not None and plan.is_multi_task:
        raise UserError("With model_dict, each task's finetune_head takes the place of --model-branch.")
    heads = {name: model.finetune_head for name, model in plan.models.items()}
    if isinstance(start, Finetune):
        pretrained = Pretrained(start.path)
        if start.branch is not None and heads[SINGLE_TASK] not in (None, start.branch):
            log.info("model.finetune_head has no effect: --model-branch overrides it.")
        return {
            name: pretrained.for_finetune(name, start.branch or head or None).suited_to(
                plan.models[name], name
            )
            for name, head in heads.items()
        }
    if any(heads.values()):
        log.info("finetune_head has no effect without --finetune.")
    if isinstance(start, Fresh):
        return {}
    pretrained = Pretrained(start.path)
    return {name: pretrained.for_init_model(name, start.branch) for name in plan.tasks}


def _completed(
    plan: Plan, flags: TrainFlags, start: Start, pretrained: Mapping[str, PretrainedBranch]
) -> Plan:
    """Fill in what the input leaves to the model that the run starts from, as far as the data needs it."""
    if flags.pretrain_script:
        log.info("The options of all that is inherited are the stored ones, apart from trainable.")
    models = plan.models
    for name, wanted in models.items():
        match start:
            case Resume():
                new_fitting = name in tasks_with_new_fitting(start.origins, plan)
                stored = start.checkpoint.models[name].config
                models[name] = flags.completed(wanted, stored, new_fitting=new_fitting)
            case InitModel():
                models[name] = flags.completed(wanted, pretrained[name].model.config)
            case Finetune() if flags.pretrain_script:
                models[name] = with_pretrained_options(pretrained[name], wanted)
    plan = plan.with_models(models)
    if flags.pretrain_script and plan.is_multi_task:
        for problem in problems_between(plan):
            raise UserError(f"With the stored options, {problem}.")
    return plan


def _with_models_of_main_rank(plan: Plan, ranks: Ranks) -> Plan:
    dumps = {
        name: model.model_dump(mode="json", exclude=None if model.type_map else {"type_map"})
        for name, model in plan.models.items()
    }
    dumps = ranks.broadcast_json(dumps)
    with ranks.sync_errors():
        if not ranks.is_main:
            plan = plan.with_models({name: parse_model(dump, "the input") for name, dump in dumps.items()})
    return plan


def _with_lone_atoms(plan: Plan, data: Mapping[str, TaskData]) -> Plan:
    """Give each model the energies of the isolated atoms in its data, unless the input has its own."""
    models = {}
    for name, config in plan.tasks.items():
        validation = data[name].validation
        held_out = [] if validation is None else validation.systems
        models[name] = with_isolated_atoms(config, data[name].training.systems, held_out, name)
    return plan.with_models(models)


def _check_data(plan: Plan, flags: TrainFlags, start: Start, data: Mapping[str, TaskData]) -> None:
    """Check the labels, and whatever else an earlier job of the run has not checked already."""
    is_new_run = not isinstance(start, Resume)
    may_have_new_data = not isinstance(start, Resume) or start.is_restart
    for name, config in plan.tasks.items():
        training = data[name].training
        validation = data[name].validation
        held_out = [] if validation is None else validation.systems
        check_labels(Loss(config.loss, config.model.fitting_net.observable), training, held_out, name)
        if may_have_new_data:
            check_virials(config, training.systems, held_out, name)
        if validation is not None and is_new_run and not flags.skip_neighbor_stat:
            check_geometry(validation.systems, config.model)


def _load_run(
    plan: Plan, first: Checkpoint, data: Mapping[str, TaskData], ranks: Ranks, batches_per_step: int
) -> Run:
    """Make this rank's run, and give it the models and the state of `first`."""
    models = {name: model.to(ranks.device) for name, model in first.models.items()}
    resolved = {
        name: replaced(models[name].config, "finetune_head", asked.finetune_head)
        for name, asked in plan.models.items()
    }
    plan = plan.with_models(resolved)
    lengths = {name: task["n_steps"] for name, task in first.state["tasks"].items()}
    shares = _shares(plan, data, lengths)
    types = _types_to_compute_with(plan, models, data)
    tasks = {
        name: Task(
            name,
            config,
            models[name],
            data[name],
            neighbor_stats=first.branches[name].neighbor_stats,
            types=None if has_slots_per_type(config.model) else types,
            share=shares[name],
            batches_per_step=batches_per_step,
        )
        for name, config in plan.tasks.items()
    }
    own_batches = slice(ranks.rank, None, ranks.size)
    loader = Loader(tasks, own_batches, _n_workers(ranks), first.state["seed"])
    schedule = Schedule(plan.common.learning_rate, total_steps(plan, lengths))
    validating = plan.common.validating
    best = BestTracker(validating, schedule.n_steps, metric_fingerprint(validating, tasks))
    run = Run(plan, ranks, tasks, loader, schedule, best, first.steps)
    run.load_state_dict(first.state)
    return run


def _types_to_compute_with(
    plan: Plan, models: Mapping[str, Potential], data: Mapping[str, TaskData]
) -> list[int] | None:
    """Return the types that the data has, or None if the models are to keep all their types.

    They are the same for all tasks, so that one compiled graph serves them.
    """
    n_types = len(plan.common.model.type_map)
    if n_types <= _FEW_TYPES or all(has_slots_per_type(model.config) for model in models.values()):
        return None
    used = types_in_use(data.values(), n_types)
    return used if len(used) < n_types else None


def _shares(plan: Plan, data: Mapping[str, TaskData], lengths: Mapping[str, int]) -> dict[str, float]:
    """Return the chance of each task to be drawn for a step."""
    weights: Mapping[str, float] = lengths
    if plan.common.training.numb_epoch is None:
        weights = plan.model_prob or {name: len(opened.training.systems) for name, opened in data.items()}
    shares = {name: weights[name] / sum(weights.values()) for name in plan.tasks}
    if plan.is_multi_task:
        listed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        log.info(f"Shares of the steps: {listed}.")
    return shares


def _n_workers(ranks: Ranks) -> int:
    """Choose how many processes make batches. Without spare cores, they would take turns with the model."""
    if ranks.device.type == "cpu":
        spare_cores = max(ranks.job.cores() - torch.get_num_threads(), 0)
    else:
        spare_cores = max(ranks.job.cores() - 1, 1)
    return min(_MOST_WORKERS[ranks.device.type], spare_cores)


def _describe(models: Mapping[str, Potential], ranks: Ranks, batches_per_step: int) -> None:
    """Log what is trained, and where."""
    for objection in dict.fromkeys(deepmd_objection(model) for model in models.values() if not model.core):
        if objection:
            log.warning(f"Only dptrain will be able to run this model, not DeePMD-kit: {objection}.")
    weights = {weight for model in models.values() for weight in model.parameters()}
    n_parameters = sum(weight.numel() for weight in weights)
    descriptors = [model.config.descriptor for model in models.values()]
    kinds = " and ".join(sorted({descriptor.type for descriptor in descriptors}))
    precisions = " and ".join(sorted({descriptor.precision for descriptor in descriptors}))
    heads = f" with {len(models)} heads" if len(models) > 1 else ""
    log.info(f"Model: {kinds}{heads}, {n_parameters:,} parameters, {precisions}.")
    processes = f", in each of {ranks.size} processes" if ranks.size > 1 else ""
    batches = f" A step takes {batches_per_step} batches." if batches_per_step > 1 else ""
    log.info(f"Device: {describe_device(ranks.device)}{processes}.{batches}")
