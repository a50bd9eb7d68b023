"""The first state of a job that goes on from a checkpoint, under an input that may have changed."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from dptrain.config.input import Input
from dptrain.config.multi_task import of_task
from dptrain.config.plan import Plan
from dptrain.data.digest import is_same_data
from dptrain.formats.checkpoint import Checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.train.beginning.changes import another_run, input_changes
from dptrain.train.beginning.command import Start
from dptrain.train.beginning.find import Beginning
from dptrain.train.beginning.inherit import inherited_config, inherited_models
from dptrain.train.data.coverage import check_coverage, survey_systems
from dptrain.train.data.opening import TaskData
from dptrain.train.setup.length import task_steps, total_steps
from dptrain.train.step.schedule import Schedule

log = logging.getLogger(__name__)


def resumed_state(
    plan: Plan, start: Start, beginning: Beginning, data: Mapping[str, TaskData], per_step: int
) -> Checkpoint:
    path, checkpoint = beginning.path, beginning.checkpoint
    assert path is not None and checkpoint is not None
    step, before = checkpoint.steps, checkpoint.run["tasks"]
    tasks = {}
    for name, config in plan.tasks.items():
        if (state := _resumed_task(config, before[name], data[name], per_step, start)) is None:
            raise another_run(config, path, _data_changes(name, before[name]["data"], data[name]))
        tasks[name] = state
    stored = checkpoint.models
    configs = {
        name: inherited_config(model, stored[name].config, str(path)) for name, model in plan.models.items()
    }
    models = inherited_models(plan, configs, stored)

    n_steps = total_steps(plan, {name: each["n_steps"] for name, each in tasks.items()})
    if step < n_steps:
        log.info(f"Continuing from {path}, at step {step} of {n_steps}.")
        _report_changes(plan, checkpoint, data, n_steps)
        for name, state in tasks.items():
            survey = checkpoint.branches[name].survey
            # Large data is never surveyed whole, and another sample of the same data would add nothing.
            is_new = start.restart is not None or not survey.largest
            if is_new and not state["surveyed"] and not start.skip_neighbor_stat:
                state["surveyed"] = survey_systems(survey, data[name].training.systems, configs[name])
            check_coverage(configs[name], survey, inherited=True)
    run = checkpoint.run | {"tasks": tasks}
    if not beginning.own:  # the best checkpoints stay in their folder, and this one gets its own
        run["judge"] = {"step": run["judge"].get("step", 0)}
    branches = {
        name: StoredModel(model, checkpoint.branches[name].survey, THIS_PROGRAM, step)
        for name, model in models.items()
    }
    return Checkpoint(branches, run, plan.links)


def _data_changes(task: str, stored_digest: str | None, data: TaskData) -> list[str]:
    """Say that the data differs, and how it can differ although its files are the same."""
    lines = [of_task(task, "training.training_data.systems holds other frames or labels than it did")]
    if len(stored_digest or "") < len(data.digest):
        lines.append(
            "(A dptrain up to 0.2.0 began the run. It ignored the weights in XYZ files, and read VASP's "
            "output in another way, with unconverged and machine-learned steps.)"
        )
    return lines


def _resumed_task(
    config: Input, state: dict[str, Any], data: TaskData, per_step: int, start: Start
) -> dict[str, Any] | None:
    """None if the data is another, and no `--restart` says that this is meant."""
    before = state["input"]["training"]
    same_order = state["training_order"]["data"] == data.training.state()["data"]
    same_files = is_same_data(state["data"], data.digest)
    same_data = same_order and same_files
    same_exclusions = (
        config.training.training_data.exclude_frames == before["training_data"]["exclude_frames"]
    )
    if start.restart is None and not (same_files and (same_order or not same_exclusions)):
        return None
    n_steps, epochs = task_steps(config, data, per_step), config.training.numb_epoch
    if state["n_steps"] and epochs and before["numb_epoch"] and (same_data or start.restart is None):
        # Another number of ranks, or a few frames less, must not change the length of an epoch in mid-run.
        n_steps = math.ceil(round(state["n_steps"] * epochs / before["numb_epoch"], 6))
    return state | {"data": data.digest, "surveyed": same_data and state["surveyed"], "n_steps": n_steps}


def _report_changes(plan: Plan, checkpoint: Checkpoint, data: Mapping[str, TaskData], n_steps: int) -> None:
    for line in input_changes(plan, checkpoint, ignored={"seed", "systems"}):
        log.info(f"{line}.")
    tasks, config = checkpoint.run["tasks"], plan.common
    same_order = any(
        tasks[name]["training_order"]["data"] == each.training.state()["data"] for name, each in data.items()
    )
    before = next(iter(tasks.values()))["input"]["training"]
    if same_order and config.training.seed != before["seed"]:
        log.info("training.seed has no effect: the batches go on in the order of the checkpoint.")
    lengths = [each["n_steps"] or 0 for each in tasks.values()]
    if (old := lengths[0] if before["numb_epoch"] is None else sum(lengths)) not in (0, n_steps):
        log.info(
            f"The schedule now spans {n_steps} steps in place of {old}, so the learning rate goes on from "
            f"{Schedule(config.learning_rate, n_steps)(checkpoint.steps):.2e}. The loss follows it."
        )
