"""The ways in: from a file or from plain data to a checked config, or to one message with all problems."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from dptrain.config.findings import Findings
from dptrain.config.input import Input, Plan
from dptrain.config.legacy import with_sections
from dptrain.config.model import FittingConfig, ModelConfig
from dptrain.config.multi_task import Part, is_multi_task, problems_between, take_apart
from dptrain.config.read import plain, read_file
from dptrain.config.section import Section
from dptrain.errors import UserError

S = TypeVar("S", bound=Section)


def load_plan(path: Path, *, pretrain_script: bool = False) -> tuple[Plan, list[str]]:
    """Read a JSON or YAML input. Returns it with a line on each accepted key that has no effect."""
    return parse_plan(read_file(path), str(path), pretrain_script=pretrain_script)


def parse_plan(raw: dict[str, Any], source: str, *, pretrain_script: bool = False) -> tuple[Plan, list[str]]:
    """Check a whole input, which is left unchanged. `source` names it in errors.

    With `pretrain_script`, the descriptors are stand-ins that hold nothing of the input but `trainable`.
    """
    findings = Findings()
    raw = with_sections(plain(raw, source, "", findings), findings)
    parts, links, weights = take_apart(raw, findings) if is_multi_task(raw) else ({"": Part(raw, {})}, [], {})
    if findings.problems and is_multi_task(raw):
        raise findings.error(source)
    tasks = {}
    for name, part in parts.items():
        own = Findings()
        if (
            task := _validate(Input, _with_stand_in(part.raw) if pretrain_script else part.raw, own)
        ) is not None:
            model = task.model.with_lone_atoms()
            own.notes += model.notes_on_lone_atoms()
            tasks[name] = task.model_copy(update={"model": model})
        findings.problems += map(part.relocated, own.problems)
        findings.notes += map(part.relocated, own.notes)
    plan = Plan(tasks, links, weights)
    if not findings.problems and is_multi_task(raw):
        findings.problems += problems_between(plan, stand_ins=pretrain_script)
    elif not findings.problems and plan.common.validating.active and not plan.common.training.validation_data:
        findings.problems.append("validating needs training.validation_data or training.validation_fraction")
    if findings.problems:
        raise Findings(list(dict.fromkeys(findings.problems))).error(source)
    return plan, list(dict.fromkeys(findings.notes))


def parse_model(raw: dict[str, Any], source: str) -> ModelConfig:
    """Check the `model` section of an input, which is left unchanged. `source` names it in errors."""
    findings = Findings()
    model = _validate(ModelConfig, plain(raw, source, ModelConfig.place, findings), findings)
    if model is None or findings.problems:
        raise findings.error(source)
    return model


def parse_stored_model(raw: dict[str, Any], source: str) -> ModelConfig:
    """As `parse_model`, for a model that has weights: nothing is left for data to decide."""
    model = parse_model(raw, source)
    if not model.type_map or any(
        isinstance(each.sel, str) for each in model.descriptor.neighbor_lists().values()
    ):
        raise UserError(f"{source} is damaged: its model lacks a type_map, or numbers for its sel.")
    return model


def _validate(section: type[S], raw: Any, findings: Findings) -> S | None:
    try:
        return section.model_validate(raw, context=findings)
    except ValidationError as error:
        findings.absorb(error, section.place)
        return None


def _with_stand_in(raw: Any) -> Any:
    if not isinstance(raw, dict) or not isinstance(model := raw.get("model", {}), dict):
        return raw
    given = model.get("descriptor")
    descriptor = {
        "type": "dpa1",
        "trainable": given.get("trainable", True) if isinstance(given, dict) else True,
    }
    fitting = model.get("fitting_net", {})
    if (
        isinstance(fitting, dict)
        and isinstance(flags := fitting.get("trainable"), list)
        and "n_neuron" not in fitting
    ):
        fitting = {
            "neuron": FittingConfig().neuron[:1] * (len(flags) - 1)
        } | fitting  # the stored net decides
    return raw | {"model": model | {"descriptor": descriptor, "fitting_net": fitting}}
