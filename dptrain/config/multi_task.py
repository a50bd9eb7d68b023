"""Taking a multi-task input apart into an ordinary input for each task."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dptrain.config.findings import Findings, joined, one_of
from dptrain.config.input import DATA_KEYS, Link, Plan
from dptrain.config.retype import has_slots_per_type
from dptrain.config.training import TrainingConfig

NEW_FITTING = "RANDOM"
MAX_TASKS = 256

_SHAREABLE = ("type_map", "descriptor", "fitting_net")
_PER_TASK = (*DATA_KEYS, "stat_file", "stat_file_mode")
_EPOCHS = ("numb_epoch", *(key for key, main in TrainingConfig.aliases.items() if main == "numb_epoch"))


class Part(NamedTuple):
    """One task's input, and for some of its dotted paths, where the user wrote them."""

    raw: dict[str, Any]
    places: dict[str, str]

    def relocated(self, line: str) -> str:
        """A problem or note, which begins with a path, in the terms of the whole input."""
        for path in sorted(self.places, key=len, reverse=True):
            if re.match(rf"{re.escape(path)}\b", line):
                return self.places[path] + line.removeprefix(path)
        return line


def of_task(task: str, line: str) -> str:
    """A line that begins with a path of an ordinary input, with the path that it has for this task."""
    return Part({}, _places(task)).relocated(line) if task else line


def _places(task: str) -> dict[str, str]:
    places = {"model": joined("model.model_dict", task), "loss": joined("loss_dict", task)}
    places["training.numb_epoch"] = joined("training.num_epoch_dict", task)
    return places | {f"training.{key}": joined("training.data_dict", task, key) for key in _PER_TASK}


def is_multi_task(raw: Any) -> bool:
    return isinstance(raw, dict) and isinstance(raw.get("model"), dict) and "model_dict" in raw["model"]


def take_apart(
    raw: dict[str, Any], findings: Findings
) -> tuple[dict[str, Part], list[Link], dict[str, float]]:
    """Return the tasks, what they share, and `model_prob`. They mean nothing if there are problems."""
    rest, defaults = dict(raw), dict(raw["model"])
    training = _table(rest, "training", "", findings)
    branches = _table(defaults, "model_dict", "model", findings)
    shared = _table(defaults, "shared_dict", "model", findings)
    if not 0 < len(branches) <= MAX_TASKS:
        findings.refuse("model.model_dict", branches, f"must name from 1 to {MAX_TASKS} tasks")
        return {}, [], {}
    names = list(branches)
    losses = _by_task(rest, "loss_dict", "", names, findings)
    data = _by_task(training, "data_dict", "training", names, findings)
    weights, epochs = _mix(training, names, findings)
    if "loss" in rest:
        findings.refuse("loss", rest["loss"], "with model_dict, each task has its own, in loss_dict")
    for key in (key for key in _PER_TASK if key in training):
        findings.refuse(f"training.{key}", training[key], "with model_dict, it goes in data_dict.TASK")

    parts, links = {}, dict[tuple[str, str], Link]()
    for name in names:
        if name == NEW_FITTING or not re.fullmatch(r"[^\s/]+", name) or not name.isprintable():
            reason = f'a task needs a name without spaces or slashes, other than "{NEW_FITTING}"'
            findings.refuse("model.model_dict", name, reason)
        own = _table(branches, name, "model.model_dict", findings)
        model, own_data = defaults | own, _table(data, name, "training.data_dict", findings)
        places = _places(name) | {f"model.{key}": f"model.{key}" for key in defaults.keys() - own.keys()}
        for key in own_data.keys() - set(_PER_TASK):
            reason = f"unknown key here; a task has {', '.join(DATA_KEYS)}"
            findings.refuse(joined("training.data_dict", name, key), own_data[key], reason)
        for part in (part for part in _SHAREABLE if isinstance(model.get(part), str)):
            entry, level = _reference(model[part], part, shared, joined(places["model"], part), findings)
            model[part], places[f"model.{part}"] = shared.get(entry), joined("model.shared_dict", entry)
            links.setdefault((entry, part), Link(entry, part, {})).levels[name] = level
        if epochs:
            own_data["numb_epoch"] = epochs.get(name)
        loss = {"loss": losses[name]} if name in losses else {}
        parts[name] = Part(rest | {"model": model, "training": training | own_data} | loss, places)
    for entry in shared.keys() - {entry for entry, _ in links}:
        findings.notes.append(f"{joined('model.shared_dict', entry)} has no effect: no task names it")
    return parts, [link for link in links.values() if link.part != "type_map"], weights


def problems_between(plan: Plan, *, stand_ins: bool = False) -> Iterator[str]:
    """What is wrong between tasks that are each valid. Nets that are `stand_ins` are checked later."""
    models = plan.models
    if not all(each.type_map and each.type_map == plan.common.model.type_map for each in models.values()):
        yield "model.model_dict: all tasks need one type_map; give it in shared_dict, and name it in each"
    widths = {model.fitting_net.dim_case_embd for model in models.values()}
    if not stand_ins and (len(widths) > 1 or 0 < max(widths) < len(models)):
        found = " and ".join(map(str, sorted(widths)))
        yield f"dim_case_embd is {found}; it must be the same in all tasks: 0, or at least {len(models)}"
    for link in plan.links:
        for name in (name for name, level in link.levels.items() if level):
            if has_slots_per_type(models[name]):
                path = joined("model.model_dict", name, link.part)
                yield f"{path}: level 1 shares a type embedding, which this descriptor lacks"
        if link.part == "fitting_net" and not any(
            link.levels.keys() <= set(g) for g in plan.descriptor_groups()
        ):
            path = joined("model.shared_dict", link.name)
            yield f"{path}: tasks that share a fitting net must name one descriptor of shared_dict too"
    if plan.common.validating.active and not any(
        each.training.validation_data and (not plan.model_prob or plan.model_prob[name])
        for name, each in plan.tasks.items()
    ):
        yield "validating: no task that is trained has validation_data or a validation_fraction"


def _table(owner: dict[str, Any], key: str, path: str, findings: Findings) -> dict[str, Any]:
    """Take a copy of a table out of `owner`."""
    value = owner.pop(key, None)
    if not isinstance(value, dict | None):
        findings.refuse(joined(path, key), value, "must be a table of keys")
    return dict(value) if isinstance(value, dict) else {}


def _by_task(
    owner: dict[str, Any], key: str, path: str, names: list[str], findings: Findings
) -> dict[str, Any]:
    table = _table(owner, key, path, findings)
    for name in (name for name in table if name not in names):
        findings.refuse(joined(path, key), name, f"names no task; it {one_of(name, names)}")
    return table


def _mix(
    training: dict[str, Any], names: list[str], findings: Findings
) -> tuple[dict[str, float], dict[str, float]]:
    """Take out `model_prob`, in which a task that is not named has 0, and `num_epoch_dict`."""
    weights = _by_task(training, "model_prob", "training", names, findings)
    epochs = _by_task(training, "num_epoch_dict", "training", names, findings)

    def are_numbers(table: dict[str, Any]) -> bool:
        return all(type(each) in (int, float) and 0 <= each < 1e18 for each in table.values())

    if weights and not (are_numbers(weights) and any(weights.values())):
        findings.refuse("training.model_prob", weights, "needs numbers ≥ 0, and one above 0")
    if epochs and not (are_numbers(epochs) and all(map(epochs.get, names))):
        findings.refuse("training.num_epoch_dict", epochs, "needs a number above 0 for every task")
    if epochs and weights:
        findings.refuse("training.model_prob", weights, "give only one of model_prob and num_epoch_dict")
    for key in (key for key in _EPOCHS if training.get(key) is not None):
        findings.refuse(f"training.{key}", training[key], "with model_dict, give num_epoch_dict")
    return {name: weights.get(name, 0) for name in names} if weights else {}, epochs


def _reference(
    text: str, part: str, shared: dict[str, Any], path: str, findings: Findings
) -> tuple[str, int]:
    entry, _, level = text.partition(":")
    levels = ("", "0", "1") if part == "descriptor" else ("", "0")
    if entry not in shared:
        advice = f"it {one_of(entry, list(shared))}" if shared else "there are none"
        findings.refuse(path, text, f"names no entry of model.shared_dict; {advice}")
    elif level not in levels:
        findings.refuse(path, text, f"the level after the colon must be {' or '.join(levels[1:])}")
    return entry, int(level == "1")
