"""The state of a new run at step 0, as a checkpoint. The main rank makes it for all."""

import logging
from collections.abc import Mapping

from dptrain.config.input import Plan
from dptrain.config.marks import FreeOnInitModel
from dptrain.config.model import ModelConfig
from dptrain.config.optimizer import LearningRateConfig
from dptrain.config.sel import resolve_sel
from dptrain.data.pair_table import check_start
from dptrain.data.sampling import Position, order_state
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.run_state import RunState, TaskState
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.potential import Potential
from dptrain.model.sharing import linked_models, mark_cases
from dptrain.model.statistics import set_statistics
from dptrain.train.datasets import TaskData, check_coverage, count_neighbors, task_steps, total_steps
from dptrain.train.isolated_atoms import report_undetermined
from dptrain.train.optim import Schedule
from dptrain.train.setup import finetune
from dptrain.train.setup.finetune import PretrainedBranch
from dptrain.train.setup.inherit import inherited_config, inherited_models
from dptrain.train.setup.start import Finetune, Fresh, InitModel, NewRun, Origin, TrainFlags, finetune_origins
from dptrain.train.task import stored_input

log = logging.getLogger(__name__)


def fresh_state(
    plan: Plan,
    flags: TrainFlags,
    start: NewRun,
    pretrained: Mapping[str, PretrainedBranch],
    data: Mapping[str, TaskData],
    batches_per_step: int,
    seed: int,
) -> Checkpoint:
    """Count the neighbours, make the models, and put each task at the start of its data.

    Args:
        pretrained: What each task inherits. It is empty for a `Fresh` start.
    """
    lengths = {name: task_steps(config, data[name], batches_per_step) for name, config in plan.tasks.items()}
    _check_schedule(plan.common.learning_rate, total_steps(plan, lengths))
    configs = _inherited_configs(plan, flags, start, pretrained)

    neighbor_stats = {}
    is_fully_counted = dict.fromkeys(configs, False)
    for group in plan.descriptor_groups():
        stats = NeighborStats()  # the tasks of one descriptor have the same capacities
        for name in group:
            neighbor_stats[name] = stats
            if not flags.skip_neighbor_stat:
                is_fully_counted[name] = count_neighbors(stats, data[name].training.systems, configs[name])
        largest = None if flags.skip_neighbor_stat else stats.largest
        configs |= _with_capacities({name: configs[name] for name in group}, start, pretrained, largest)
        check_coverage(configs[group[0]], stats, inherited=not isinstance(start, Fresh))

    if isinstance(start, InitModel):
        models = inherited_models(plan, configs, {name: branch.model for name, branch in pretrained.items()})
    else:
        models = _new_models(plan, flags, configs, pretrained, data)
    for name, model in models.items():
        for table in model.pair_tables:
            check_start(table.file, float(table.start), model.config, neighbor_stats[name].shortest)
    first_position = Position(draws=0, steps=0, size=batches_per_step)
    tasks = {
        name: TaskState(
            input=stored_input(plan.tasks[name]),
            data=opened.digest,
            surveyed=is_fully_counted[name],
            n_steps=lengths[name],
            training_order=order_state(opened.training, first_position),
            recent_errors={},
        )
        for name, opened in data.items()
    }
    origins = [origin.to_stored() for origin in _origins(plan, start, pretrained)]
    state = RunState(origins=origins, seed=seed, model_prob=plan.model_prob, tasks=tasks)
    branches = {
        name: StoredModel(model, neighbor_stats[name], THIS_PROGRAM, 0) for name, model in models.items()
    }
    return Checkpoint(branches, state, plan.links)


def _check_schedule(config: LearningRateConfig, n_steps: int) -> None:
    """Refuse a schedule that does not fit the run's length, before any time goes into the data."""
    schedule = Schedule(config, n_steps)
    is_overruled = schedule.decay_span and schedule.decay_interval != config.decay_steps
    if "decay_steps" in config.model_fields_set and is_overruled:
        log.info(
            f"learning_rate.decay_steps has no effect: the decay has only {schedule.decay_span} steps, so "
            f"the rate drops every {schedule.decay_interval}."
        )


def _inherited_configs(
    plan: Plan, flags: TrainFlags, start: NewRun, pretrained: Mapping[str, PretrainedBranch]
) -> dict[str, ModelConfig]:
    """Return each task's model section, brought into line with the model that it inherits, if any."""
    configs = plan.models
    for name, branch in pretrained.items():
        wanted = configs[name]
        if isinstance(start, InitModel):
            configs[name] = inherited_config(wanted, branch.model.config, branch.name, free=FreeOnInitModel)
        else:
            if flags.pretrain_script:
                wanted = finetune.with_pretrained_options(branch, wanted)
            configs[name] = finetune.tuned_config(wanted, branch)
    return configs


def _with_capacities(
    group: dict[str, ModelConfig],
    start: NewRun,
    pretrained: Mapping[str, PretrainedBranch],
    largest: dict[str, list[int]] | None,
) -> dict[str, ModelConfig]:
    """Resolve `sel` for the tasks of one descriptor, from the `largest` neighbour counts, if known."""
    if isinstance(start, InitModel):
        return group
    if isinstance(start, Finetune):
        return {
            name: finetune.with_new_slots(config, pretrained[name], largest) for name, config in group.items()
        }
    resolved, notes = resolve_sel(next(iter(group.values())), largest)
    for note in notes:
        log.info(f"{note}.")
    return {
        name: config.model_copy(update={"descriptor": resolved.descriptor}) for name, config in group.items()
    }


def _new_models(
    plan: Plan,
    flags: TrainFlags,
    configs: Mapping[str, ModelConfig],
    pretrained: Mapping[str, PretrainedBranch],
    data: Mapping[str, TaskData],
) -> dict[str, Potential]:
    """Make models with random weights and the data's statistics, and give them what is `pretrained`."""
    if pretrained:
        _check_shared_parts(plan, configs)
    models = linked_models(configs, plan.links)
    for name, model in models.items():
        finetune.fill_pair_tables(name, model, pretrained[name] if flags.pretrain_script else None)
    compositions = set_statistics(
        (model, data[name].training.statistics_sample(model.config.data_stat_nbatch))
        for name, model in models.items()
    )
    for name, of_task in zip(models, compositions, strict=True):
        report_undetermined(models[name].config, of_task, name)
        if not (name in pretrained and pretrained[name].with_fitting):
            finetune.take_frozen_parts(name, models[name], data[name].training)
    if pretrained:
        finetune.take_weights(models, pretrained)
    if plan.is_multi_task:
        mark_cases(models)
    for name, branch in pretrained.items():
        knows_all_types = set(configs[name].type_map) <= set(branch.model.config.type_map)
        if not (branch.continues_branch and knows_all_types):
            finetune.adapt_bias(name, models[name], data[name].training)
    return models


def _check_shared_parts(plan: Plan, configs: Mapping[str, ModelConfig]) -> None:
    """Refuse tasks that share a part, but have inherited different options for it."""
    for link in plan.links:
        first = next(iter(link.levels), None)
        options = {name: getattr(configs[name], link.part).model_dump() for name in link.levels}
        for name in link.levels:
            if first is not None and options[name] != options[first]:
                raise UserError(
                    f"{first} and {name} share model.shared_dict.{link.name}, but start from "
                    f"branches whose {link.part} differs. Give them a finetune_head with the same options."
                )


def _origins(plan: Plan, start: NewRun, pretrained: Mapping[str, PretrainedBranch]) -> list[Origin]:
    if isinstance(start, Fresh):
        return []
    if isinstance(start, InitModel):
        return [start.origin]
    new_fitting = {name for name, branch in pretrained.items() if not branch.with_fitting}
    return finetune_origins(start.origin, plan, new_fitting)
