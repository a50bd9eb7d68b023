"""Bringing the content of an older checkpoint up to the present format, one number at a time."""

from typing import Any

from dptrain.config.input import SINGLE_TASK
from dptrain.formats.run_state import LEARNING_CURVE, UNKNOWN_DIGEST, BestState

Content = dict[str, Any]


def upgraded(content: Content) -> Content:
    """Change what `torch.load` has read into the present format, in place, and return it."""
    for migrate in [_to_2, _to_3, _to_4][content["dptrain_format"] - 1 :]:
        migrate(content)
    if "optimizer" in content["run"]:  # else the file holds only weights, or the state before step 1
        _fill_gaps(content["run"])
    return content


def _to_2(content: Content) -> None:
    """Upgrade format 1, which knew one batch for each step, and nothing of how its run had begun."""
    run = content["run"]
    training = run["input"]["training"]
    training |= {"accumulate_batches": 1, "save_minutes": 10.0, "enable_tf32": False}
    training |= {"tensorboard": False, "tensorboard_log_dir": "log", "tensorboard_freq": 1}
    training |= {"validation_fraction": None, "validation_seed": 0}
    for data in filter(None, (training["training_data"], training["validation_data"])):
        data |= {"exclude_frames": {}, "label_keys": {}}
    run["training_order"]["draws"] = sum(run["training_order"].pop("batches_taken"))
    run["training_order"] |= {"steps": 0, "size": 1}
    run |= {
        "origins": None,
        "curve": None,
        "data": None,
        "surveyed": False,
        "interim": [],
        "n_steps": training["numb_steps"],
    }


def _to_3(content: Content) -> None:
    """Upgrade format 2, which knew one task, no moving average and no validation on the whole set."""
    content["branches"] = {SINGLE_TASK: {key: content.pop(key) for key in ("model", "weights", "survey")}}
    content["links"] = []
    run = content["run"]
    run["input"]["training"] |= {"enable_ema": False, "ema_decay": 0.999, "ema_ckpt_keep": None}
    of_task = ("input", "data", "surveyed", "n_steps", "training_order", "validation_order", "recent_errors")
    run["tasks"] = {SINGLE_TASK: {key: run.pop(key) for key in of_task}}
    run |= {
        "model_prob": {},
        "turns": 0,
        "seed": 0,
        "average": {},
        "judge": {},
        "curves": {LEARNING_CURVE: run.pop("curve")},
    }


def _to_4(content: Content) -> None:
    """Upgrade format 3, whose learning curve drew new validation batches for each row."""
    for task in content["run"].get("tasks", {}).values():
        task.pop("validation_order", None)


def _fill_gaps(run: Content) -> None:
    """Put a value of the right type wherever an older format has recorded nothing.

    Files of format 3 can have these gaps too, because 0.2.0 carried them over when it continued an older run
    or changed its bias.
    """
    if run["origins"] is None:
        # The run may have started from another model, but no file has this empty name and digest.
        run["origins"] = [["", ""]]
    run["curves"] = {name: digest or UNKNOWN_DIGEST for name, digest in run["curves"].items()}
    run["judge"] = run["judge"] or BestState(step=0, basis=UNKNOWN_DIGEST, standings={})
    for task in run["tasks"].values():
        task["data"] = task["data"] or UNKNOWN_DIGEST
        task["n_steps"] = task["n_steps"] or 0
