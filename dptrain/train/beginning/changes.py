"""How an input differs from that of a checkpoint's run."""

import json
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

from dptrain.config.input import Input
from dptrain.config.multi_task import of_task
from dptrain.config.plan import Link, Plan
from dptrain.config.validating import ValidatingConfig
from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint
from dptrain.train.beginning.command import Start
from dptrain.train.beginning.inherit import differing_keys, model_changes
from dptrain.train.beginning.origins import new_fittings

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


def breaking_changes(plan: Plan, start: Start, checkpoint: Checkpoint) -> list[str]:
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
