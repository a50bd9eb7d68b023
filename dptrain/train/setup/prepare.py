"""Setting up a run on every rank, up to its compilation. Nothing is written."""

import logging
import secrets
from collections.abc import Mapping

from dptrain.config.load import parse_model
from dptrain.config.multi_task import problems_between
from dptrain.config.plan import Plan
from dptrain.data.elements import with_type_map
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint, checkpoint_from_bytes, checkpoint_to_bytes
from dptrain.formats.dp.model import deepmd_objection
from dptrain.model.device import describe_device
from dptrain.model.potential import Potential
from dptrain.train.beginning.command import Start
from dptrain.train.beginning.find import Beginning
from dptrain.train.beginning.finetune import with_script_of
from dptrain.train.beginning.origins import new_fittings, with_new_fittings
from dptrain.train.beginning.pretrained import Parent, Pretrained
from dptrain.train.data.coverage import check_geometry, check_labels
from dptrain.train.data.opening import TaskData, open_data
from dptrain.train.data.virial_check import check_virials
from dptrain.train.ranks import Ranks
from dptrain.train.run import Run
from dptrain.train.setup.assemble import assemble
from dptrain.train.setup.capacities import settle_capacities
from dptrain.train.setup.fresh import fresh_state
from dptrain.train.setup.resumed import resumed_state
from dptrain.train.step.loss import Loss

log = logging.getLogger(__name__)


def prepare(plan: Plan, start: Start, beginning: Beginning, ranks: Ranks) -> Run:
    """The leading rank, which alone knows the `beginning`, makes the first state for all."""
    options, first, parents = plan.common.training, None, {}
    per_step = ranks.size * options.accumulate_batches
    cut_is_given = any("truncate_neighbors" in model.model_fields_set for model in plan.models.values())
    seed = ranks.collect(secrets.randbits(32) if options.seed is None else options.seed)[0]
    with ranks.together():
        if ranks.leads:
            parents = {} if beginning.checkpoint else _parents(plan, start)
            plan = _completed(plan, start, beginning, parents)
    plan = _with_models_of_the_leader(plan, ranks)
    with ranks.together():
        data = {
            name: open_data(plan.tasks[name], seed + 2 * number, name)
            for number, name in enumerate(sorted(plan.tasks))
        }
        type_map = next(iter(data.values())).training.systems[0].needs.type_map
        plan = plan.with_models({name: with_type_map(model, type_map) for name, model in plan.models.items()})
        if ranks.leads:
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


def _parents(plan: Plan, start: Start) -> dict[str, Parent]:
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


def _completed(plan: Plan, start: Start, beginning: Beginning, parents: Mapping[str, Parent]) -> Plan:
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
    theirs = ranks.collect(dumps if ranks.leads else None)[0]
    with ranks.together():
        if not ranks.leads:
            plan = plan.with_models({name: parse_model(each, "the input") for name, each in theirs.items()})
    return plan


def _first_state(
    plan: Plan,
    start: Start,
    beginning: Beginning,
    parents: Mapping[str, Parent],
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
