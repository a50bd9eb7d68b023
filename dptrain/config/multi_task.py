"""Splitting a multi-task input into an ordinary input for each task, and the rules between the tasks."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dptrain.config.findings import Findings, joined, one_of, relocated
from dptrain.config.input import DATA_KEYS, SINGLE_TASK, Link, Plan
from dptrain.config.training import TrainingConfig

NEW_FITTING = "RANDOM"
"""The `finetune_head` with which a task takes only a descriptor, and gets a new fitting net."""
MAX_TASKS = 256

SHAREABLE_PARTS = ("type_map", "descriptor", "fitting_net")
"""The keys of a task's model that may name an entry of `shared_dict`."""
DATA_DICT_KEYS = (*DATA_KEYS, "stat_file", "stat_file_mode")
"""The keys that a task's entry of `data_dict` may have."""

_EPOCH_KEYS = ("numb_epoch", *(key for key, main in TrainingConfig.aliases.items() if main == "numb_epoch"))
_WEIGHT_LIMIT = 1e18


class RawTask(NamedTuple):
    """One task's input, in the layout of a single-task input, before it is checked.

    Attributes:
        places: For dotted paths in `keys`, the paths at which the user wrote them.
    """

    keys: dict[str, Any]
    places: dict[str, str]

    def relocated(self, line: str) -> str:
        """Rewrite the path at the start of a problem or note to the one that the user wrote."""
        return relocated(line, self.places)


class RawPlan(NamedTuple):
    """The parts of a `Plan`, with tasks that are not checked yet."""

    tasks: dict[str, RawTask]
    links: list[Link]
    model_prob: dict[str, float]


def of_task(task: str, line: str) -> str:
    """Rewrite the path at the start of a line from that of a single-task input to that of this task."""
    return line if task == SINGLE_TASK else relocated(line, _places(task))


def is_multi_task(raw: Any) -> bool:
    """Return whether an input that is not checked yet has a `model.model_dict`."""
    return isinstance(raw, dict) and isinstance(raw.get("model"), dict) and "model_dict" in raw["model"]


def split_tasks(raw: dict[str, Any], findings: Findings) -> RawPlan:
    """Split a multi-task input into its tasks. The result means nothing if problems are found."""
    # Whatever is given for each task is taken out of these three. What remains is common to all tasks.
    common = dict(raw)
    common_model = dict(raw["model"])
    common_training = _pop_table(common, "training", "", findings)

    model_dict = _pop_table(common_model, "model_dict", "model", findings)
    shared_dict = _pop_table(common_model, "shared_dict", "model", findings)
    if not 0 < len(model_dict) <= MAX_TASKS:
        findings.refuse("model.model_dict", model_dict, f"must name from 1 to {MAX_TASKS} tasks")
        return RawPlan({}, [], {})
    names = list(model_dict)
    loss_dict = _pop_by_task(common, "loss_dict", "", names, findings)
    data_dict = _pop_by_task(common_training, "data_dict", "training", names, findings)
    model_prob, epochs = _pop_task_weights(common_training, names, findings)
    _refuse_single_task_keys(common, common_training, findings)

    tasks = {}
    links: dict[tuple[str, str], Link] = {}
    for task in names:
        _check_task_name(task, findings)
        own_model = _pop_table(model_dict, task, "model.model_dict", findings)
        own_training = _pop_data(data_dict, task, findings)
        if epochs:
            own_training["numb_epoch"] = epochs.get(task)
        keys = common | {"model": common_model | own_model, "training": common_training | own_training}
        if task in loss_dict:
            keys["loss"] = loss_dict[task]
        places = _places(task)
        for key in common_model.keys() - own_model.keys():
            places[f"model.{key}"] = f"model.{key}"
        tasks[task] = RawTask(keys, places)
        _fill_in_shared_parts(task, tasks[task], shared_dict, links, findings)

    for entry in shared_dict.keys() - {link.name for link in links.values()}:
        findings.notes.append(f"{joined('model.shared_dict', entry)} has no effect: no task names it")
    links_of_weights = [link for link in links.values() if link.part != "type_map"]
    return RawPlan(tasks, links_of_weights, model_prob)


def problems_between(plan: Plan, *, stand_ins: bool = False) -> Iterator[str]:
    """Yield what is wrong between tasks that are each valid.

    Args:
        stand_ins: Whether a stored model will replace the options of the nets, which are checked then.
    """
    models = plan.models
    type_map = plan.common.model.type_map
    if not type_map or any(model.type_map != type_map for model in models.values()):
        yield "model.model_dict: all tasks need one type_map; give it in shared_dict, and name it in each"

    case_widths = {model.fitting_net.dim_case_embd for model in models.values()}
    is_too_narrow = 0 < max(case_widths) < len(models)
    if not stand_ins and (len(case_widths) > 1 or is_too_narrow):
        found = " and ".join(map(str, sorted(case_widths)))
        yield f"dim_case_embd is {found}; it must be the same in all tasks: 0, or at least {len(models)}"

    for link in plan.links:
        yield from _link_problems(link, plan)

    trained = [config for task, config in plan.tasks.items() if not plan.model_prob or plan.model_prob[task]]
    if plan.common.validating.active and not any(config.training.validation_data for config in trained):
        yield "validating: no task that is trained has validation_data or a validation_fraction"


def _link_problems(link: Link, plan: Plan) -> Iterator[str]:
    """Yield the reasons why the tasks cannot share what a link names."""
    for task, level in link.levels.items():
        if level and not plan.tasks[task].model.has_type_embedding:
            path = joined("model.model_dict", task, link.part)
            yield f"{path}: level 1 shares a type embedding, which this descriptor lacks"
    models = [plan.tasks[task].model for task in link.levels]
    if link.part == "descriptor" and models[0].descriptor.type == "dpa4":
        bridges = {(each.bridging_method, each.bridging_r_inner, each.bridging_r_outer) for each in models}
        if len(bridges) > 1:
            path = joined("model.shared_dict", link.name)
            yield f"{path}: tasks that share DPA4 need the same bridging_method and radii"
    if link.part == "fitting_net":
        have_one_descriptor = any(link.levels.keys() <= set(group) for group in plan.descriptor_groups())
        if not have_one_descriptor:
            path = joined("model.shared_dict", link.name)
            yield f"{path}: tasks that share a fitting net must name one descriptor of shared_dict too"


def _places(task: str) -> dict[str, str]:
    """Return, for paths of a single-task input, where a multi-task input has them for this task."""
    return {
        "model": joined("model.model_dict", task),
        "loss": joined("loss_dict", task),
        "training.numb_epoch": joined("training.num_epoch_dict", task),
        **{f"training.{key}": joined("training.data_dict", task, key) for key in DATA_DICT_KEYS},
    }


def _pop_table(owner: dict[str, Any], key: str, path: str, findings: Findings) -> dict[str, Any]:
    """Take a table out of `owner`, which is at `path`, and return a copy. A missing table is empty."""
    value = owner.pop(key, None)
    if not isinstance(value, dict | None):
        findings.refuse(joined(path, key), value, "must be a table of keys")
    return dict(value) if isinstance(value, dict) else {}


def _pop_by_task(
    owner: dict[str, Any], key: str, path: str, tasks: list[str], findings: Findings
) -> dict[str, Any]:
    """Take out a table whose keys must be the names of tasks."""
    table = _pop_table(owner, key, path, findings)
    for name in table:
        if name not in tasks:
            findings.refuse(joined(path, key), name, f"names no task; it {one_of(name, tasks)}")
    return table


def _pop_data(data_dict: dict[str, Any], task: str, findings: Findings) -> dict[str, Any]:
    """Take out a task's entry of `data_dict`."""
    entry = _pop_table(data_dict, task, "training.data_dict", findings)
    for key in entry.keys() - set(DATA_DICT_KEYS):
        reason = f"unknown key here; a task has {', '.join(DATA_KEYS)}"
        findings.refuse(joined("training.data_dict", task, key), entry[key], reason)
    return entry


def _pop_task_weights(
    training: dict[str, Any], tasks: list[str], findings: Findings
) -> tuple[dict[str, float], dict[str, float]]:
    """Take out `model_prob`, in which a task that is not named has 0, and `num_epoch_dict`."""
    weights = _pop_by_task(training, "model_prob", "training", tasks, findings)
    epochs = _pop_by_task(training, "num_epoch_dict", "training", tasks, findings)
    if weights and not (_are_weights(weights) and any(weights.values())):
        findings.refuse("training.model_prob", weights, "needs numbers ≥ 0, and one above 0")
    if epochs and not (_are_weights(epochs) and all(epochs.get(task) for task in tasks)):
        findings.refuse("training.num_epoch_dict", epochs, "needs a number above 0 for every task")
    if epochs and weights:
        findings.refuse("training.model_prob", weights, "give only one of model_prob and num_epoch_dict")
    if weights:
        weights = {task: weights.get(task, 0) for task in tasks}
    return weights, epochs


def _are_weights(table: dict[str, Any]) -> bool:
    return all(type(value) in (int, float) and 0 <= value < _WEIGHT_LIMIT for value in table.values())


def _refuse_single_task_keys(top_level: dict[str, Any], training: dict[str, Any], findings: Findings) -> None:
    """Refuse the keys that a multi-task input must give for each task."""
    for key in _EPOCH_KEYS:
        if training.get(key) is not None:
            findings.refuse(f"training.{key}", training[key], "with model_dict, give num_epoch_dict")
    if "loss" in top_level:
        findings.refuse("loss", top_level["loss"], "with model_dict, each task has its own, in loss_dict")
    for key in DATA_DICT_KEYS:
        if key in training:
            findings.refuse(f"training.{key}", training[key], "with model_dict, it goes in data_dict.TASK")


def _check_task_name(task: str, findings: Findings) -> None:
    is_one_word = re.fullmatch(r"[^\s/]+", task) and task.isprintable()
    if task == NEW_FITTING or not is_one_word:
        reason = f'a task needs a name without spaces or slashes, other than "{NEW_FITTING}"'
        findings.refuse("model.model_dict", task, reason)


def _fill_in_shared_parts(
    task: str,
    raw_task: RawTask,
    shared_dict: dict[str, Any],
    links: dict[tuple[str, str], Link],
    findings: Findings,
) -> None:
    """Replace each name of a `shared_dict` entry in a task's model by that entry, and add to `links`."""
    model = raw_task.keys["model"]
    descriptor = model.get("descriptor")
    members = descriptor.get("list") if isinstance(descriptor, dict) else None
    if isinstance(members, list) and any(isinstance(member, str) for member in members):
        reason = "dptrain does not support sharing one part of a hybrid; share the whole descriptor"
        findings.refuse(joined(raw_task.places["model"], "descriptor", "list"), members, reason)
    for part in SHAREABLE_PARTS:
        reference = model.get(part)
        if not isinstance(reference, str):
            continue
        path = joined(raw_task.places["model"], part)
        entry, level = _parse_reference(reference, part, shared_dict, path, findings)
        model[part] = shared_dict.get(entry)
        raw_task.places[f"model.{part}"] = joined("model.shared_dict", entry)
        link = links.setdefault((entry, part), Link(entry, part, {}))
        link.levels[task] = level


def _parse_reference(
    text: str, part: str, shared_dict: dict[str, Any], path: str, findings: Findings
) -> tuple[str, int]:
    """Split "ENTRY" or "ENTRY:LEVEL" into the name of an entry of `shared_dict` and the level of sharing."""
    entry, _, level = text.partition(":")
    levels = ["0", "1"] if part == "descriptor" else ["0"]
    if entry not in shared_dict:
        advice = f"it {one_of(entry, list(shared_dict))}" if shared_dict else "there are none"
        findings.refuse(path, text, f"names no entry of model.shared_dict; {advice}")
    elif level and level not in levels:
        findings.refuse(path, text, f"the level after the colon must be {' or '.join(levels)}")
    return entry, 1 if level == "1" else 0
