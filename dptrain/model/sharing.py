"""The models of several tasks, which hold some of their parts in common."""

from collections.abc import Mapping, Sequence

from torch import nn

from dptrain.config.input import SINGLE_TASK, Link
from dptrain.config.model import ModelConfig
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.fitting import LinearFitting
from dptrain.model.potential import Potential

# What tasks share of a fitting net. The case embedding is left out, since it tells them apart.
_FITTING_PATHS = ("fitting.net", "fitting.head", "fitting.fparam", "fitting.aparam")


def linked_models(configs: Mapping[str, ModelConfig], links: Sequence[Link]) -> dict[str, Potential]:
    """Build a fresh model for each task.

    A shared part is one module, so memory grows only with what a task has of its own.
    """
    models: dict[str, Potential] = {}
    shared: dict[tuple[str, str], nn.Module] = {}  # by the link's name and the module's path
    for task, config in configs.items():
        model = Potential(config)
        for link in links:
            if task not in link.levels:
                continue
            for path in _shared_paths(model, link, task):
                model.set_submodule(path, shared.setdefault((link.name, path), model.get_submodule(path)))
        models[task] = model
    return models


def _shared_paths(model: Potential, link: Link, task: str) -> list[str]:
    """Name the modules of a task's model that a link shares."""
    if link.part != "descriptor":
        if isinstance(model.fitting, LinearFitting):
            return ["fitting"]
        present = dict(model.named_modules())
        return [path for path in _FITTING_PATHS if path in present]
    paths = []
    for path, module in model.descriptor.named_modules(prefix="descriptor"):
        if isinstance(module, Descriptor) and module.knows_types:
            paths += [
                f"{path}.{name}" for name, _ in module.named_children() if name in module.shared_with_types
            ]
    shares_whole_descriptor = link.levels[task] == 0
    if shares_whole_descriptor:
        paths.append("descriptor")
    return paths


def trained_weights(models: Mapping[str, Potential]) -> dict[str, nn.Parameter]:
    """Return each trainable weight once, under its name in the first task, in sorted order, that has it."""
    named: dict[nn.Parameter, str] = {}
    for task in sorted(models):
        for name, weight in models[task].named_parameters():
            if weight.requires_grad:
                named.setdefault(weight, name if task == SINGLE_TASK else f"{task}/{name}")
    return {name: weight for weight, name in named.items()}


def mark_cases(models: Mapping[str, Potential]) -> None:
    """Give each task a one-hot case embedding at its place among the sorted names, or at a free one.

    A task that has brought one from a pretrained model keeps it, unless another of its net has the same.
    """
    cases = {task: case for task in sorted(models) if (case := models[task].fitting.case_embd) is not None}
    owners: dict[tuple[nn.Module, tuple[float, ...]], str] = {}  # the first task with each net and embedding
    for task, case in cases.items():
        if case.any():
            owners.setdefault((models[task].fitting_nets[0].net, tuple(case.tolist())), task)
    keeping = set(owners.values())
    taken = {int(cases[task].argmax()) for task in keeping}
    for own_place, (task, case) in enumerate(cases.items()):
        if task in keeping:
            continue
        free_place = next(place for place in (own_place, *range(len(case))) if place not in taken)
        taken.add(free_place)
        case.zero_()
        case[free_place] = 1
