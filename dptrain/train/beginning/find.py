"""Deciding where a run starts: afresh, from a file that the command names, or from its own checkpoint."""

import json
import logging
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dptrain.config.plan import Plan
from dptrain.errors import UserError
from dptrain.formats.any_model import POINTER, locate_model
from dptrain.formats.checkpoint import Checkpoint, DeepmdCheckpointError, read_checkpoint
from dptrain.train.beginning.changes import another_run, breaking_changes, other_tasks
from dptrain.train.beginning.command import Start
from dptrain.train.beginning.origins import Origins, is_origin, manner, origin
from dptrain.train.saving.store import CheckpointStore, named_by

log = logging.getLogger(__name__)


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


def find_beginning(plan: Plan, start: Start, store: CheckpointStore) -> Beginning:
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
