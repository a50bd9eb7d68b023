"""How an input differs from that of a checkpoint, and whether that makes it another run."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from dptrain.config.differences import Difference, differences_outside_model
from dptrain.config.input import Input, Link, Plan
from dptrain.config.marks import FreeOnResume
from dptrain.config.multi_task import of_task
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.train.setup.inherit import model_changes
from dptrain.train.setup.start import TrainFlags, origins_of, tasks_with_new_fitting

# The keys for the length of a run. It stays the same run if they grow.
_LENGTH_KEYS = ("numb_steps", "numb_epoch", "numb_minutes")
# The most changes that an error lists.
_LISTED_CHANGES = 10


def breaking_changes(plan: Plan, flags: TrainFlags, checkpoint: Checkpoint) -> list[str]:
    """Return a line for each change that makes this another run. The data is compared later, by content."""
    if change := task_change(plan, checkpoint):
        return [change]
    origins = origins_of(checkpoint)
    lines = []
    free_lengths = set(_LENGTH_KEYS)
    for task, config in plan.tasks.items():
        stored = checkpoint.models[task].config
        wanted = config.model
        if flags.pretrain_script:
            wanted = flags.completed(
                wanted, stored, new_fitting=task in tasks_with_new_fitting(origins, plan)
            )
        lines += [of_task(task, line) for line in model_changes(wanted, stored, inherited=bool(origins))]
        before = checkpoint.state["tasks"][task]["input"]["training"]
        free_lengths = {
            key for key in free_lengths if _kept_or_grew(getattr(config.training, key), before.get(key))
        }

    def is_free(change: Difference) -> bool:
        return change.has_mark(FreeOnResume) or change.path.removeprefix("training.") in free_lengths

    return lines + input_changes(plan, checkpoint, is_ignored=is_free)


def task_change(plan: Plan, checkpoint: Checkpoint) -> str | None:
    """Return a line if the tasks are not those of the checkpoint."""
    now = ", ".join(sorted(plan.tasks)) or "a single one"
    before = ", ".join(sorted(checkpoint.branches)) or "a single one"
    return None if now == before else f"the tasks are {now}, but were {before}"


def input_changes(plan: Plan, checkpoint: Checkpoint, is_ignored: Callable[[Difference], bool]) -> list[str]:
    """Return a line for each key outside the models that has changed. The tasks must be the same."""
    lines = []
    for task, config in plan.tasks.items():
        found = differences_outside_model(config, checkpoint.state["tasks"][task]["input"])
        lines += [of_task(task, str(change)) for change in found if not is_ignored(change)]
    if _shared_parts(plan.links) != _shared_parts(checkpoint.links):
        lines.append("The tasks share other parts than they did")
    before = checkpoint.state["model_prob"]
    if plan.model_prob != before:
        lines.append(f"training.model_prob is {json.dumps(plan.model_prob)}, but was {json.dumps(before)}")
    return list(dict.fromkeys(lines))


def another_run_error(config: Input, path: Path, changes: Sequence[str]) -> UserError:
    """Return the error for a folder whose checkpoint, at `path`, has these breaking changes."""
    listed = "".join(f"\n  {line}" for line in changes[:_LISTED_CHANGES])
    return UserError(
        f"{path} belongs to an earlier run with another input:{listed}\n"
        f"To continue it with these changes, add --restart {config.training.save_ckpt}. To fine-tune its "
        f"weights, train in another folder with --finetune {path.resolve()}. To start afresh, train in "
        "another folder or move the checkpoints away."
    )


def _shared_parts(links: Sequence[Link]) -> list[tuple[str, list[tuple[str, int]]]]:
    """Return who shares what, whatever the entries of `shared_dict` are called."""
    return sorted((link.part, sorted(link.levels.items())) for link in links if len(link.levels) > 1)


def _kept_or_grew(now: float | None, before: float | None) -> bool:
    return now == before or (now is not None and before is not None and now > before)
