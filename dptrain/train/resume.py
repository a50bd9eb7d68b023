"""Deciding where a run starts: afresh, from a file that the command names, or from its own last checkpoint.

A checkpoint records its run's *origins*, the files that `--init-model` and `--restart` have named, so that a
command that still carries the flag is known for the same run.
"""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dptrain.config.input import Input
from dptrain.errors import UserError
from dptrain.formats.any_model import POINTER, locate_model
from dptrain.formats.checkpoint import Checkpoint, DeepmdCheckpointError, read_checkpoint
from dptrain.train.inherit import differing_keys, model_changes
from dptrain.train.store import CheckpointStore

log = logging.getLogger(__name__)

# The keys that may change between the jobs of a run. The data is compared by content, not by path.
_FREE = {
    *("disp_file", "disp_freq", "disp_training", "time_training", "disp_avg", "validation_data"),
    *("save_ckpt", "save_freq", "save_minutes", "save_dir", "max_ckpt_keep", "ckpt_keep_ratio"),
    *("tensorboard", "tensorboard_log_dir", "tensorboard_freq"),
    *("enable_compile", "compile_options", "enable_tabulation", "accumulate_batches"),
    *("systems", "rglob_patterns", "exclude_frames"),
}


@dataclass(frozen=True)
class Start:
    """What the command line adds to an input."""

    restart: Path | None = None
    init_model: Path | None = None
    skip_neighbor_stat: bool = False
    output: Path = Path("out.json")


class Beginning(NamedTuple):
    """Where a job starts.

    Attributes:
        path, checkpoint: What it goes on from; None at step 0.
        own: Whether that is the newest checkpoint of this folder.
        origins: Those of the run, by name and SHA-256; None if an old checkpoint did not record them.
    """

    path: Path | None
    checkpoint: Checkpoint | None
    own: bool
    origins: list[list[str]] | None


def find_beginning(config: Input, start: Start, store: CheckpointStore) -> Beginning:
    """Refuse whatever would overwrite an earlier run, or pass another run off as this one."""
    try:
        newest = store.newest()
    except DeepmdCheckpointError as error:
        raise UserError(f"{error} Do so in another folder, or with another training.save_ckpt.") from None
    if newest is None:
        if start.restart is None:
            return Beginning(None, None, False, [_origin(start.init_model)] if start.init_model else [])
        path = locate_model(start.restart, first_suffix=".pt")
        checkpoint = read_checkpoint(path)
        return Beginning(
            path, checkpoint, False, [*(checkpoint.run["origins"] or []), _origin(start.restart)]
        )

    path, checkpoint = newest
    origins, named = checkpoint.run["origins"], start.restart or start.init_model
    if start.restart is not None and _names_the_newest(start.restart, path, store):
        if _unlinked(start.restart) not in _standing_names(store):
            origins = [*(origins or []), _origin(start.restart)]
    elif named is not None and not _is_origin(named, origins):
        flag = "--init-model" if start.restart is None else "--restart"
        raise UserError(
            f"{path} belongs to an earlier run, which {flag} {named} would overwrite. Continue that run with "
            f"--restart {config.training.save_ckpt}, move its checkpoints away, or train in another folder."
        )
    if start.restart is None and (changes := _changes(config, checkpoint, inherited=origins != [])):
        raise another_run(config, path, changes)
    return Beginning(path, checkpoint, True, origins)


def another_run(config: Input, path: Path, changes: list[str]) -> UserError:
    listed = "".join(f"\n  {line}" for line in changes[:10])
    return UserError(
        f"{path} belongs to an earlier run with another input:{listed}\n"
        f"To continue it with these changes, add --restart {config.training.save_ckpt}. To fine-tune its "
        f"weights, train in another folder with --init-model {path.resolve()}. To start afresh, train in "
        "another folder or move the checkpoints away."
    )


def _changes(config: Input, checkpoint: Checkpoint, *, inherited: bool) -> list[str]:
    now, then = config.model_dump(mode="json", exclude={"model"}), checkpoint.run["input"]
    longer = {
        key for key in ("numb_steps", "numb_epoch") if _grew(now["training"][key], then["training"][key])
    }
    changes = model_changes(config.model, checkpoint.stored.model.config, inherited=inherited)
    return changes + [
        line for name in now for line in differing_keys(now[name], then[name], name, _FREE | longer)
    ]


def _grew(now: Any, then: Any) -> bool:
    return now is not None and then is not None and now > then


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


def _origin(named: Path) -> list[str]:
    with locate_model(named, first_suffix=".pt").open("rb") as file:
        return [str(named), hashlib.file_digest(file, "sha256").hexdigest()]


def _is_origin(named: Path, origins: list[list[str]] | None) -> bool:
    """By content or, if the file is gone, by name."""
    if origins is None:
        return False
    try:
        digest = _origin(named)[1]
    except UserError:
        return any(name == str(named) for name, _ in origins)
    return any(known == digest for _, known in origins)
