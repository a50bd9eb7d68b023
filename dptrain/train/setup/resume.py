"""Deciding where a run starts: afresh, from a file that the command names, or from its own checkpoint."""

import json
import logging
import math
import shlex
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dptrain.config.input import Input, Link, Plan
from dptrain.config.multi_task import of_task
from dptrain.config.training import ValidatingConfig
from dptrain.data.digest import is_same_data
from dptrain.errors import UserError
from dptrain.formats.any_model import POINTER, locate_model
from dptrain.formats.checkpoint import Checkpoint, DeepmdCheckpointError, read_checkpoint
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.train.checkpoints import CheckpointStore, named_by
from dptrain.train.datasets import TaskData, check_coverage, survey_systems, task_steps, total_steps
from dptrain.train.optim import Schedule
from dptrain.train.setup.inherit import differing_keys, inherited_config, inherited_models, model_changes
from dptrain.train.setup.start import Origins, TrainFlags, is_origin, manner, new_fittings, origin

log = logging.getLogger(__name__)

# The keys that may change between the jobs of a run. The data is compared by content, not by path.
_FREE = {
    *("disp_file", "disp_freq", "disp_training", "time_training", "disp_avg", "validation_data"),
    *("save_ckpt", "save_freq", "save_minutes", "save_dir", "max_ckpt_keep", "ckpt_keep_ratio"),
    *("tensorboard", "tensorboard_log_dir", "tensorboard_freq"),
    *("enable_compile", "compile_options", "enable_tabulation", "accumulate_batches"),
    *("enable_ema", "ema_decay", "ema_ckpt_keep", *ValidatingConfig.model_fields),
    *("systems", "rglob_patterns", "exclude_frames"),
    *("stress_unit", "virial_sign", "shear_order"),
}


def another_run(config: Input, path: Path, changes: list[str]) -> UserError:
    listed = "".join(f"\n  {line}" for line in changes[:10])
    return UserError(
        f"{path} belongs to an earlier run with another input:{listed}\n"
        f"To continue it with these changes, add --restart {config.training.save_ckpt}. To fine-tune its "
        f"weights, train in another folder with --finetune {path.resolve()}. To start afresh, train in "
        "another folder or move the checkpoints away."
    )


def input_changes(plan: Plan, checkpoint: Checkpoint, ignored: Set[str]) -> list[str]:
    """A line for each key outside the models that differs from the checkpoint's, whose tasks are the same."""
    lines = []
    for task, config in plan.tasks.items():
        then = checkpoint.run["tasks"][task]["input"]
        for name, section in config.model_dump(mode="json", exclude={"model"}).items():
            lines += [
                of_task(task, line)
                for line in differing_keys(section, then.get(name, section), name, ignored)
            ]
    if _sharing(plan.links) != _sharing(checkpoint.links):
        lines.append("The tasks share other parts than they did")
    if plan.model_prob != (before := checkpoint.run["model_prob"]):
        lines.append(f"training.model_prob is {json.dumps(plan.model_prob)}, but was {json.dumps(before)}")
    return list(dict.fromkeys(lines))


def other_tasks(plan: Plan, checkpoint: Checkpoint) -> list[str]:
    now, then = (", ".join(sorted(each)) or "a single one" for each in (plan.tasks, checkpoint.branches))
    return [f"the tasks are {now}, but were {then}"] * (now != then)


def breaking_changes(plan: Plan, start: TrainFlags, checkpoint: Checkpoint) -> list[str]:
    """A line for each change that makes this another run."""
    if changes := other_tasks(plan, checkpoint):
        return changes
    longer, origins = {"numb_steps", "numb_epoch"}, checkpoint.run["origins"]
    for task, config in plan.tasks.items():
        stored, then = checkpoint.models[task].config, checkpoint.run["tasks"][task]["input"]["training"]
        wanted = config.model
        if start.pretrain_script:
            wanted = start.completed(wanted, stored, new_fitting=task in new_fittings(origins, plan))
        changes += [of_task(task, line) for line in model_changes(wanted, stored, inherited=origins != [])]
        longer -= {key for key in longer if not _kept_or_grew(getattr(config.training, key), then[key])}
    return changes + input_changes(plan, checkpoint, _FREE | longer)


def _sharing(links: Sequence[Link]) -> list[Any]:
    return sorted((link.part, sorted(link.levels.items())) for link in links if len(link.levels) > 1)


def _kept_or_grew(now: Any, then: Any) -> bool:
    return now == then or (now is not None and then is not None and now > then)


class Beginning(NamedTuple):
    """Where a job starts.

    Attributes:
        path, checkpoint: What it goes on from; None at step 0.
        own: Whether that is the newest checkpoint of this folder.
        origins: Those of the run; None if a checkpoint did not record them.
    """

    path: Path | None
    checkpoint: Checkpoint | None
    own: bool
    origins: Origins | None


AFRESH = Beginning(None, None, False, [])


def find_beginning(plan: Plan, start: TrainFlags, store: CheckpointStore) -> Beginning:
    """Refuse whatever would overwrite an earlier run, or pass another run off as this one."""
    config = plan.common
    try:
        newest = store.newest()
    except DeepmdCheckpointError as error:
        raise UserError(f"{error} Do so in another folder, or with another training.save_ckpt.") from None
    if newest is None:
        if start.restart is None:
            _announce_another_run(plan)
            return Beginning(
                None, None, False, [origin(start.source) + manner(start, plan)] if start.source else []
            )
        path = locate_model(start.restart, first_suffix=".pt")
        checkpoint = read_checkpoint(path)
        _check_restart(plan, path, checkpoint)
        return Beginning(path, checkpoint, False, [*(checkpoint.run["origins"] or []), origin(start.restart)])

    path, checkpoint = newest
    if start.restart is not None or not checkpoint.run:
        _check_restart(plan, path, checkpoint)
    origins, named = checkpoint.run["origins"], start.restart or start.source
    if start.restart is not None and _names_the_newest(start.restart, path, store):
        if _unlinked(start.restart) not in _standing_names(store):
            origins = [*(origins or []), origin(start.restart)]
    elif named is not None and not is_origin(named, manner(start, plan), origins):
        flag = "--restart" if start.restart else "--finetune" if start.finetune else "--init-model"
        raise UserError(
            f"{path} belongs to an earlier run, which {flag} {named} would overwrite. Continue that run with "
            f"--restart {config.training.save_ckpt}, move its checkpoints away, or train in another folder."
        )
    if start.restart is None and (changes := breaking_changes(plan, start, checkpoint)):
        raise another_run(config, path, changes)
    return Beginning(path, checkpoint, True, origins)


def _announce_another_run(plan: Plan) -> None:
    """If the folder holds a run under another name, say that this job does not continue it."""
    # A job that was stopped before its first checkpoint has already set the earlier run's pointer aside.
    set_aside = sorted(Path().glob(f"{POINTER}.[0-9]*"), key=lambda path: (len(path.name), path.name))
    named = [path for path in map(named_by, [*set_aside, Path(POINTER)]) if path and path.is_file()]
    if not named:
        return
    options, earlier = plan.common.training, named[-1]
    with suppress(UserError):  # it is damaged or DeePMD-kit's, so no run of ours could go on from it
        if run := read_checkpoint(earlier).run:
            before = next(iter(run["tasks"].values()))["input"]["training"]["save_ckpt"]
            log.warning(
                f"This job begins another run, at step 0: training.save_ckpt is "
                f"{json.dumps(options.save_ckpt)}, a new name without checkpoints.\n"
                f"The earlier run keeps its own, up to {earlier}. Its other files, where they are in the "
                f"way, get the next free number, as in {options.disp_file}.1.\n"
                f"To continue it, set save_ckpt back to {json.dumps(before)}. To do so under a name that "
                f"has no checkpoints yet, add --restart {shlex.quote(str(earlier))}."
            )


def _check_restart(plan: Plan, path: Path, checkpoint: Checkpoint) -> None:
    if not checkpoint.run:
        raise UserError(f"{path} holds only weights, and no run. Start from them with --init-model.")
    if changes := other_tasks(plan, checkpoint):
        raise UserError(f"The run in {path} cannot go on: {changes[0]}. Start from it with --finetune.")


def _standing_names(store: CheckpointStore) -> set[Path]:
    """The ways to say "the newest checkpoint", whichever that is at the time."""
    link = store.link.parent.resolve() / store.link.name
    return {link, link.with_suffix(""), link.parent, Path.cwd(), Path(POINTER).resolve()}


def _names_the_newest(named: Path, newest: Path, store: CheckpointStore) -> bool:
    if _unlinked(named) in _standing_names(store):
        return True
    return any(Path(each).is_file() and newest.samefile(each) for each in (named, f"{named}.pt"))


def _unlinked(path: Path) -> Path:
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def resumed_state(
    plan: Plan, start: TrainFlags, beginning: Beginning, data: Mapping[str, TaskData], per_step: int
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
    config: Input, state: dict[str, Any], data: TaskData, per_step: int, start: TrainFlags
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
