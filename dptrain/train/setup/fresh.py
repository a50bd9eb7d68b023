"""The state of a run at step 0, as a checkpoint. The leading rank makes it for all.

Beside what the steps change, it records facts. Of the run: `origins` (see `train/setup/start.py`) and the
`seed` that draws the tasks. Of each task: a digest of its `data`, whether every frame of that is `surveyed`,
and the `n_steps` that it asks for.

DeePMD-kit drops the neighbours beyond `sel`, and dptrain trains on them all. So `freeze` widens a `sel` that
is too small for the training frames, and refuses a `.pth` or `.pb` where that would change the model.
"""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace

from dptrain.config.input import Plan
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import of_task
from dptrain.config.sel import replaced, resolve_sel
from dptrain.data.sampling import Position, order_state
from dptrain.errors import UserError
from dptrain.formats.capacity import CannotWidenError, describe_overflow, with_room
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.potential import Potential
from dptrain.model.sharing import linked_models, mark_cases
from dptrain.model.statistics import set_statistics
from dptrain.model.widen import can_widen
from dptrain.train.datasets import (
    TaskData,
    check_coverage,
    glance_at_systems,
    survey_systems,
    task_steps,
    total_steps,
)
from dptrain.train.optim import Schedule
from dptrain.train.setup import finetune
from dptrain.train.setup.finetune import PretrainedBranch
from dptrain.train.setup.inherit import OF_A_NEW_RUN, inherited_config, inherited_models
from dptrain.train.setup.start import TrainFlags
from dptrain.train.table import Tabulation

log = logging.getLogger(__name__)


def fresh_state(
    plan: Plan,
    start: TrainFlags,
    parents: Mapping[str, PretrainedBranch],
    data: Mapping[str, TaskData],
    per_step: int,
) -> Checkpoint:
    """Without the facts of the run. `parents` is empty unless the command names a model to start from."""
    lengths = {name: task_steps(config, data[name], per_step) for name, config in plan.tasks.items()}
    rate = plan.common.learning_rate
    schedule = Schedule(rate, total_steps(plan, lengths))  # it may object, and should at once
    if "decay_steps" in rate.model_fields_set and schedule.span and schedule.interval != rate.decay_steps:
        log.info(
            f"learning_rate.decay_steps has no effect: the decay has only {schedule.span} steps, so the rate "
            f"drops every {schedule.interval}."
        )
    configs = plan.models
    for name, parent in parents.items():
        if start.finetune is None:
            stored = parent.model.config
            configs[name] = inherited_config(configs[name], stored, parent.name, free=OF_A_NEW_RUN)
        else:
            wanted = (
                finetune.with_script_of(parent, configs[name]) if start.pretrain_script else configs[name]
            )
            configs[name] = finetune.tuned_config(wanted, parent)

    surveys, surveyed = {name: NeighborStats() for name in configs}, dict.fromkeys(configs, False)
    for group in plan.descriptor_groups():
        survey = surveys[group[0]]
        for name in group:
            surveys[name] = survey
            if not start.skip_neighbor_stat:
                surveyed[name] = survey_systems(survey, data[name].training.systems, configs[name])
        largest = None if start.skip_neighbor_stat else survey.largest
        if start.finetune is not None:
            configs |= {
                name: finetune.with_new_slots(configs[name], parents[name], largest) for name in group
            }
        elif not parents:
            resolved, notes = resolve_sel(configs[group[0]], largest)
            configs |= {
                name: configs[name].model_copy(update={"descriptor": resolved.descriptor}) for name in group
            }
            for note in notes:
                log.info(f"{note}.")
        check_coverage(configs[group[0]], survey, inherited=bool(parents))

    if start.init_model is not None:
        models = inherited_models(plan, configs, {name: each.model for name, each in parents.items()})
    else:
        models = _new_models(plan, configs, parents, data)
    tasks = {
        name: {
            "data": each.digest,
            "surveyed": surveyed[name],
            "n_steps": lengths[name],
            "training_order": order_state(each.training, Position(0, 0, per_step)),
            "validation_order": {},
            "recent_errors": {},
        }
        for name, each in data.items()
    }
    state = {
        "tasks": tasks,
        "turns": 0,
        "optimizer": {},
        "average": {},
        "table": asdict(Tabulation()),
        "judge": {},
    }
    branches = {name: StoredModel(model, surveys[name], THIS_PROGRAM, 0) for name, model in models.items()}
    return Checkpoint(branches, state, plan.links)


def _new_models(
    plan: Plan,
    configs: Mapping[str, ModelConfig],
    parents: Mapping[str, PretrainedBranch],
    data: Mapping[str, TaskData],
) -> dict[str, Potential]:
    for link in plan.links if parents else ():
        forms = {name: getattr(configs[name], link.part).model_dump() for name in link.levels}
        if odd := [name for name in forms if forms[name] != forms[next(iter(forms))]]:
            raise UserError(
                f"{next(iter(forms))} and {odd[0]} share model.shared_dict.{link.name}, but start from "
                f"branches whose {link.part} differs. Give them a finetune_head with the same options."
            )
    models = linked_models(configs, plan.links)
    set_statistics(
        (model, data[name].training.statistics_sample(model.config.data_stat_nbatch))
        for name, model in models.items()
    )
    if parents:
        finetune.take_weights(models, parents)
    if "" not in models:
        mark_cases(models)
    for name, parent in parents.items():
        if not (parent.goes_on and set(configs[name].type_map) <= set(parent.model.config.type_map)):
            finetune.adapt_bias(name, models[name], data[name].training)
    return models


def settle_capacities(
    plan: Plan, start: TrainFlags, first: Checkpoint, data: Mapping[str, TaskData], *, may_cut: bool
) -> Checkpoint:
    """Warn of a refusal that is to come, or avoid it by training with DeePMD-kit's cut.

    Args:
        may_cut: Whether a `.pth` is the aim of a new run, whose input leaves `truncate_neighbors` open.
            It is then turned on unless the input's own `sel` is seen to be too small, which the user can
            mend. A refusal would otherwise end an unattended loop such as DP-GEN's.
    """
    refusals = {}
    uncertain = []
    for name, stored in first.branches.items():
        model = stored.model
        if model.config.truncate_neighbors:
            continue
        counted_all = first.run["tasks"][name]["surveyed"]
        if not counted_all and not can_widen(model):
            if start.skip_neighbor_stat:
                counted_all = glance_at_systems(stored.survey, data[name].training.systems, model.config)
            if not counted_all:
                uncertain.append(name)
        try:
            if with_room(stored) is not stored:
                line = f"{describe_overflow(stored)}. dptrain keeps them all, and `freeze` will make room."
                log.info(of_task(name, line))
        except CannotWidenError as error:
            refusals[name] = str(error)

    if may_cut and (start.source is not None if refusals else bool(uncertain)):
        for name, reason in refusals.items():
            log.warning(of_task(name, f"{reason}."))
        log.log(
            logging.WARNING if refusals else logging.INFO,
            "After --pt, this run drops any neighbours beyond sel, as DeePMD-kit does, so that the .pth will "
            "be the model that was trained. model.truncate_neighbors: false would keep them.",
        )
        return _with_cut_lists(plan, first)

    for name, reason in refusals.items():
        line = (
            f"{reason}. So `freeze` will refuse a .pth or .pb. If you need one, set "
            "model.truncate_neighbors: true, or train a new model with a larger sel."
        )
        log.warning(of_task(name, line))
    if set(uncertain) - refusals.keys():
        log.log(
            logging.WARNING if start.skip_neighbor_stat else logging.INFO,
            "The neighbours were not counted in every frame. If training meets more than sel has room for, "
            "`freeze` will refuse a .pth or .pb; a larger sel or model.truncate_neighbors: true avoids that.",
        )
    return first


def _with_cut_lists(plan: Plan, first: Checkpoint) -> Checkpoint:
    configs = {
        name: replaced(model.config, "truncate_neighbors", True) for name, model in first.models.items()
    }
    models = inherited_models(plan, configs, first.models)
    branches = {name: replace(stored, model=models[name]) for name, stored in first.branches.items()}
    return replace(first, branches=branches)
