"""Turning a file or plain data into a checked input, or into one error that lists all its problems."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from dptrain.config.findings import Findings
from dptrain.config.fitting.energy import PlainFittingConfig
from dptrain.config.input import SINGLE_TASK, Input, Plan
from dptrain.config.legacy import from_version_0
from dptrain.config.linear import FrozenReader, from_linear
from dptrain.config.model import ModelConfig, names_dpa4
from dptrain.config.multi_task import RawPlan, RawTask, is_multi_task, problems_between, split_tasks
from dptrain.config.read import read_file, without_comments
from dptrain.config.section import Section
from dptrain.config.sel import replaced
from dptrain.config.training import TrainingConfig
from dptrain.errors import UserError

S = TypeVar("S", bound=Section)


def load_plan(
    path: Path, *, pretrain_script: bool = False, read_frozen: FrozenReader | None = None
) -> tuple[Plan, list[str]]:
    """Read a JSON or YAML input, and check it as `parse_plan` does."""
    return parse_plan(read_file(path), str(path), pretrain_script=pretrain_script, read_frozen=read_frozen)


def parse_plan(
    raw: dict[str, Any],
    source: str,
    *,
    pretrain_script: bool = False,
    read_frozen: FrozenReader | None = None,
) -> tuple[Plan, list[str]]:
    """Check a whole input, and return it with notes for the user, as on keys that have no effect.

    Args:
        raw: It is left unchanged.
        source: Names the input in errors.
        pretrain_script: Whether a stored model will give the options of the nets. The descriptors are then
            placeholders, which hold nothing of the input but `trainable`.
        read_frozen: Opens the frozen parts of a linear model.
    """
    findings = Findings()
    raw = from_version_0(without_comments(raw, source, "", findings), findings)
    if is_multi_task(raw):
        raw_plan = split_tasks(raw, findings)
        if findings.problems:
            raise findings.error(source)
    else:
        raw_plan = RawPlan({SINGLE_TASK: RawTask(raw, {})}, links=[], model_prob={})

    tasks = {}
    for task, raw_task in raw_plan.tasks.items():
        if (
            config := _parse_task(raw_task, findings, read_frozen, pretrain_script=pretrain_script)
        ) is not None:
            tasks[task] = config
    plan = Plan(_with_default_metric(tasks), raw_plan.links, raw_plan.model_prob)

    if not findings.problems:
        if plan.is_multi_task:
            findings.problems += problems_between(plan, stand_ins=pretrain_script)
        elif plan.common.validating.active and not plan.common.training.validation_data:
            findings.problems.append(
                "validating needs training.validation_data or training.validation_fraction"
            )
    # What is found in a section that the tasks have in common is found once for each of them.
    findings.drop_repeats()
    if findings.problems:
        raise findings.error(source)
    return plan, findings.notes


def parse_model(raw: dict[str, Any], source: str) -> ModelConfig:
    """Check the `model` section of an input, which is left unchanged. `source` names it in errors."""
    findings = Findings()
    keys, places = from_linear(without_comments(raw, source, ModelConfig.place, findings), findings)
    with findings.moving(places):
        model = None if places and findings.problems else _validate(ModelConfig, keys, findings)
    if model is None or findings.problems:
        raise findings.error(source)
    return model


def parse_stored_model(raw: dict[str, Any], source: str) -> ModelConfig:
    """Check the `model` section of a model that has weights, in which nothing is left for data to decide."""
    model = parse_model(raw, source)
    has_automatic_sel = any(
        isinstance(request.sel, str) for request in model.descriptor.neighbor_lists().values()
    )
    if not model.type_map or has_automatic_sel:
        raise UserError(f"{source} is damaged: its model lacks a type_map, or numbers for its sel.")
    return model


def _parse_task(
    raw_task: RawTask, findings: Findings, read_frozen: FrozenReader | None, *, pretrain_script: bool
) -> Input | None:
    """Check one task's input, and add what is found under the paths that the user wrote."""
    task_findings = Findings()
    keys = raw_task.keys
    places: dict[str, str] = {}
    if isinstance(keys, dict) and "model" in keys:
        model_keys, places = from_linear(
            keys["model"], task_findings, read_frozen, is_trained=_has_steps(keys)
        )
        keys = keys | {"model": model_keys}
    config = None
    if not task_findings.problems:
        with task_findings.moving(places):
            config = _validate(Input, _with_stand_in(keys) if pretrain_script else keys, task_findings)
    if config is not None:
        model = config.model.with_lone_atoms()
        task_findings.notes += model.notes_on_lone_atoms()
        config = config.model_copy(update={"model": model})
    findings.problems += map(raw_task.relocated, task_findings.problems)
    findings.notes += map(raw_task.relocated, task_findings.notes)
    return config


def _with_default_metric(tasks: dict[str, Input]) -> dict[str, Input]:
    """Where no task has an energy, rank checkpoints by the values of frames, unless the input chooses."""
    if any(config.model.fitting_net.observable is None for config in tasks.values()):
        return tasks
    return {
        task: config
        if "validation_metric" in config.validating.model_fields_set
        else replaced(config, "validating.validation_metric", "G:MAE")
        for task, config in tasks.items()
    }


def _has_steps(raw: dict[str, Any]) -> bool:
    """Tell whether an input that is not checked yet asks for any training."""
    training = raw.get("training")
    names = ["numb_steps", *(key for key, main in TrainingConfig.aliases.items() if main == "numb_steps")]
    return not isinstance(training, dict) or all(training.get(name) != 0 for name in names)


def _validate(section: type[S], raw: Any, findings: Findings) -> S | None:
    """Return the checked section, or None if its values are too wrong to make one."""
    try:
        return section.model_validate(raw, context=findings)
    except ValidationError as error:
        findings.add_validation_error(error, section.place)
        return None


def _with_stand_in(raw: Any) -> Any:
    """Return an input with a valid placeholder for its descriptor, which a stored model's will replace."""
    model = raw.get("model", {}) if isinstance(raw, dict) else None
    if not isinstance(model, dict):
        return raw  # the schema says what is wrong
    if isinstance(model.get("fitting_net"), dict) and model["fitting_net"].get("type") == "linear":
        return raw  # its nets need their own descriptors
    given = model.get("descriptor")
    trainable = given.get("trainable", True) if isinstance(given, dict) else True
    descriptor = {"type": "dpa4" if names_dpa4(model) else "dpa1", "trainable": trainable}

    fitting = model.get("fitting_net", {})
    if names_dpa4(model) and isinstance(fitting, dict):
        fitting = {"type": "dpa4_ener"} | fitting
    has_flag_per_layer = isinstance(fitting, dict) and isinstance(fitting.get("trainable"), list)
    if has_flag_per_layer and "n_neuron" not in fitting:
        # The stored net decides the depth. Until it is read, the placeholder has as many layers as flags.
        n_hidden_layers = len(fitting["trainable"]) - 1
        fitting = {"neuron": PlainFittingConfig().neuron[:1] * n_hidden_layers} | fitting
    return raw | {"model": model | {"descriptor": descriptor, "fitting_net": fitting}}
