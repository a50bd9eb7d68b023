"""Deciding how a job starts, and making the first state of one that resumes a run."""

import json
import logging
import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dptrain.config.differences import Difference, differences_outside_model
from dptrain.config.input import Input, Plan
from dptrain.config.multi_task import of_task
from dptrain.data.convention import Convention
from dptrain.data.digest import is_same_data
from dptrain.errors import UserError
from dptrain.formats.any_model import POINTER, locate_model
from dptrain.formats.checkpoint import Checkpoint, DeepmdCheckpointError, read_checkpoint
from dptrain.formats.run_state import UNKNOWN_DIGEST, BestState, TaskState
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.train.checkpoints import CheckpointManager, CheckpointStore, named_by
from dptrain.train.datasets import TaskData, check_coverage, count_neighbors, task_steps, total_steps
from dptrain.train.optim import Schedule
from dptrain.train.setup.changes import another_run_error, breaking_changes, input_changes, task_change
from dptrain.train.setup.inherit import inherited_config, inherited_models
from dptrain.train.setup.start import (
    Finetune,
    Fresh,
    InitModel,
    NewRun,
    Origin,
    OriginMode,
    Resume,
    Start,
    TrainFlags,
    is_origin,
    origins_of,
)

log = logging.getLogger(__name__)


def find_start(plan: Plan, flags: TrainFlags, checkpoints: CheckpointManager) -> Start:
    """Decide from the flags and the folder's checkpoints how this job starts.

    A folder that holds a run goes on with it. Whatever would overwrite that run, or pass another run off as
    this one, is refused.
    """
    try:
        newest = checkpoints.store.newest()
    except DeepmdCheckpointError as error:
        raise UserError(f"{error} Do so in another folder, or with another training.save_ckpt.") from None
    start: Start
    if newest is not None:
        start = _resume_own(plan, flags, checkpoints.store, newest.path, newest.checkpoint)
    elif flags.restart is not None:
        start = _restart_from_elsewhere(plan, flags.restart)
    else:
        _announce_another_run(plan)
        start = _new_run(plan, flags)
    checkpoints.refuse_foreign(None if newest is None else newest.checkpoint)
    return start


def _new_run(plan: Plan, flags: TrainFlags) -> NewRun:
    mode = OriginMode.asked_by(flags, plan)
    if flags.init_model is not None:
        return InitModel(flags.init_model, flags.branch, Origin.of_file(flags.init_model, mode))
    if flags.finetune is not None:
        return Finetune(flags.finetune, flags.branch, Origin.of_file(flags.finetune, mode))
    return Fresh()


def _restart_from_elsewhere(plan: Plan, named: Path) -> Resume:
    path = locate_model(named, first_suffix=".pt")
    checkpoint = read_checkpoint(path)
    _check_restart(plan, path, checkpoint)
    origins = [*origins_of(checkpoint), Origin.of_file(named, OriginMode())]
    return Resume(path, checkpoint, origins, is_own=False, is_restart=True)


def _resume_own(
    plan: Plan, flags: TrainFlags, store: CheckpointStore, path: Path, checkpoint: Checkpoint
) -> Resume:
    """Go on from the folder's newest checkpoint, if the command means the run that this belongs to."""
    is_restart = flags.restart is not None
    if is_restart or not checkpoint.run:
        _check_restart(plan, path, checkpoint)
    origins = origins_of(checkpoint)
    named = flags.restart or flags.init_model or flags.finetune
    if flags.restart is not None and _names_the_newest(flags.restart, path, store):
        # A later job with the same command must know the file, which will no longer be the newest.
        if _without_following_link(flags.restart) not in _names_for_newest(store):
            origins.append(Origin.of_file(flags.restart, OriginMode()))
    elif named is not None and not is_origin(named, OriginMode.asked_by(flags, plan), origins):
        flag = "--restart" if flags.restart else "--finetune" if flags.finetune else "--init-model"
        raise UserError(
            f"{path} belongs to an earlier run, which {flag} {named} would overwrite. Continue that run with "
            f"--restart {plan.common.training.save_ckpt}, move its checkpoints away, or train in another "
            "folder."
        )
    if not is_restart and (changes := breaking_changes(plan, flags, checkpoint)):
        raise another_run_error(plan.common, path, changes)
    return Resume(path, checkpoint, origins, is_own=True, is_restart=is_restart)


def _announce_another_run(plan: Plan) -> None:
    """Warn that this job does not continue a run that the folder holds under another name."""
    # A job that was stopped before its first checkpoint has already set the earlier run's pointer aside.
    set_aside = sorted(Path().glob(f"{POINTER}.[0-9]*"), key=lambda path: (len(path.name), path.name))
    named = [path for path in map(named_by, [*set_aside, Path(POINTER)]) if path and path.is_file()]
    if not named:
        return
    earlier = named[-1]
    options = plan.common.training
    with suppress(UserError):  # it is damaged or DeePMD-kit's, so no run of ours could go on from it
        if state := read_checkpoint(earlier).run:
            earlier_name = next(iter(state["tasks"].values()))["input"]["training"]["save_ckpt"]
            log.warning(
                f"This job begins another run, at step 0: training.save_ckpt is "
                f"{json.dumps(options.save_ckpt)}, a new name without checkpoints.\n"
                f"The earlier run keeps its own, up to {earlier}. Its other files, where they are in the "
                f"way, get the next free number, as in {options.disp_file}.1.\n"
                f"To continue it, set save_ckpt back to {json.dumps(earlier_name)}. To do so under a name "
                f"that has no checkpoints yet, add --restart {shlex.quote(str(earlier))}."
            )


def _check_restart(plan: Plan, path: Path, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that not even `--restart` can go on from."""
    if not checkpoint.run:
        raise UserError(f"{path} holds only weights, and no run. Start from them with --init-model.")
    if change := task_change(plan, checkpoint):
        raise UserError(f"The run in {path} cannot go on: {change}. Start from it with --finetune.")


def _names_for_newest(store: CheckpointStore) -> set[Path]:
    """Return the ways to say "the newest checkpoint", whichever that is at the time."""
    link = store.link.parent.resolve() / store.link.name
    return {link, link.with_suffix(""), link.parent, Path.cwd(), Path(POINTER).resolve()}


def _names_the_newest(named: Path, newest: Path, store: CheckpointStore) -> bool:
    if _without_following_link(named) in _names_for_newest(store):
        return True
    return any(path.is_file() and newest.samefile(path) for path in (named, Path(f"{named}.pt")))


def _without_following_link(path: Path) -> Path:
    """Return the absolute path, with links resolved unless the path itself is a link to a file."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def resumed_state(
    plan: Plan, flags: TrainFlags, start: Resume, data: Mapping[str, TaskData], batches_per_step: int
) -> Checkpoint:
    """Return the checkpoint of `start`, brought into line with the present input and data."""
    checkpoint = start.checkpoint
    for name, wanted in plan.models.items():
        was_held = checkpoint.models[name].config.held_energies()
        if was_held and wanted.lone_atom_energies is None and not start.is_restart:
            change = "neither atom_ener nor the data gives the energies of lone atoms that the run holds"
            raise another_run_error(plan.common, start.path, [of_task(name, "model") + f": {change}"])
    state = checkpoint.state.copy()
    state["origins"] = [origin.to_stored() for origin in start.origins]
    state["tasks"] = {
        name: _resumed_task(name, config, start, data[name], batches_per_step)
        for name, config in plan.tasks.items()
    }
    if not start.is_own:  # the best checkpoints stay in their folder, and this one gets its own
        state["judge"] = BestState(step=state["judge"]["step"], basis=UNKNOWN_DIGEST, standings={})
    configs = {
        name: inherited_config(wanted, checkpoint.models[name].config, str(start.path))
        for name, wanted in plan.models.items()
    }
    models = inherited_models(plan, configs, checkpoint.models)
    branches = {
        name: StoredModel(model, checkpoint.branches[name].neighbor_stats, THIS_PROGRAM, checkpoint.steps)
        for name, model in models.items()
    }

    n_steps = total_steps(plan, {name: task["n_steps"] for name, task in state["tasks"].items()})
    if checkpoint.steps < n_steps:
        log.info(f"Continuing from {start.path}, at step {checkpoint.steps} of {n_steps}.")
        _report_changes(plan, checkpoint, data, n_steps)
        for name, task in state["tasks"].items():
            stats = branches[name].neighbor_stats
            # Large data is never counted whole, and another sample of the same data would add nothing.
            may_be_new = start.is_restart or not stats.largest
            if may_be_new and not task["surveyed"] and not flags.skip_neighbor_stat:
                task["surveyed"] = count_neighbors(stats, data[name].training.systems, configs[name])
            check_coverage(configs[name], stats, inherited=True)
    return Checkpoint(branches, state, plan.links)


def _resumed_task(
    name: str, config: Input, start: Resume, data: TaskData, batches_per_step: int
) -> TaskState:
    """Return the state from which a task goes on. Other data is refused, unless `--restart` asks for it."""
    state = start.checkpoint.state["tasks"][name].copy()
    before = state["input"]["training"]
    same_files = is_same_data(state["data"], data.digest)
    same_order = _has_same_order(state, data)
    same_data = same_files and same_order
    exclusions = config.training.training_data.exclude_frames
    only_exclusions_differ = same_files and exclusions != before["training_data"]["exclude_frames"]
    if not (start.is_restart or same_data or only_exclusions_differ):
        raise another_run_error(config, start.path, _data_changes(name, config, state, data))

    epochs = config.training.numb_epoch
    keeps_epoch_length = same_data or not start.is_restart
    if keeps_epoch_length and state["n_steps"] and epochs and before["numb_epoch"]:
        # Another number of ranks, or a few frames less, must not change the length of an epoch in mid-run.
        state["n_steps"] = math.ceil(round(state["n_steps"] * epochs / before["numb_epoch"], 6))
    elif (minutes := config.training.numb_minutes) and before.get("numb_minutes"):
        state["n_steps"] = math.ceil(state["n_steps"] * (minutes / before["numb_minutes"]))
    else:
        # A first guess at the steps of numb_minutes is one of those that are still to come.
        done = start.checkpoint.steps if minutes else 0
        state["n_steps"] = done + task_steps(config, data, batches_per_step)
    state["data"] = data.digest
    state["surveyed"] = same_data and state["surveyed"]
    return state


def _has_same_order(state: TaskState, data: TaskData) -> bool:
    """Tell whether the systems and batch sizes are those whose order the state holds."""
    return bool(state["training_order"]["data"] == data.training.state_dict()["data"])


def _data_changes(task: str, config: Input, state: TaskState, data: TaskData) -> list[str]:
    """Say that the data differs, and how it can differ although its files are the same."""
    lines = [of_task(task, "training.training_data.systems holds other frames or labels than it did")]
    convention_keys = tuple(f"training.training_data.{key}" for key in Convention._fields)
    changes = differences_outside_model(config, state["input"])
    # A key may be a table, with a value for each file.
    causes = [change for change in changes if change.path.startswith(convention_keys)]
    if causes:
        lines += [of_task(task, f"{change}; that key changes how virials are read") for change in causes]
    elif len(state["data"]) < len(data.digest):
        lines.append(
            "(A dptrain up to 0.2.0 began the run. It ignored the weights in XYZ files, held frames out "
            "without regard to their config_type, and read VASP's output in another way, with unconverged "
            "and machine-learned steps.)"
        )
    return lines


def _report_changes(plan: Plan, checkpoint: Checkpoint, data: Mapping[str, TaskData], n_steps: int) -> None:
    """Log how the input differs from the checkpoint's, and what follows from that."""

    def is_reported_elsewhere(change: Difference) -> bool:
        return change.path == "training.seed" or change.path.endswith("_data.systems")

    for line in input_changes(plan, checkpoint, is_ignored=is_reported_elsewhere):
        log.info(f"{line}.")
    tasks = checkpoint.state["tasks"]
    before = next(iter(tasks.values()))["input"]["training"]
    keeps_an_order = any(_has_same_order(tasks[name], opened) for name, opened in data.items())
    if keeps_an_order and plan.common.training.seed != before["seed"]:
        log.info("training.seed has no effect: the batches go on in the order of the checkpoint.")
    lengths = [task["n_steps"] for task in tasks.values()]
    n_steps_before = lengths[0] if before["numb_epoch"] is None else sum(lengths)
    if n_steps_before not in (0, n_steps):
        lr = Schedule(plan.common.learning_rate, n_steps)(checkpoint.steps)
        log.info(
            f"The schedule now spans {n_steps} steps in place of {n_steps_before}, so the learning rate "
            f"goes on from {lr:.2e}. The loss follows it."
        )
