"""The models of several tasks, which hold some of their parts in common."""

from collections.abc import Mapping, Sequence

from torch import nn

from dptrain.config.input import Link
from dptrain.config.model import ModelConfig
from dptrain.model.potential import Potential

# Not the case embedding, which is what tells the tasks of one net apart.
_OF_A_FITTING = ("fitting.net", "fitting.head", "fitting.fparam", "fitting.aparam")


def linked_models(configs: Mapping[str, ModelConfig], links: Sequence[Link]) -> dict[str, Potential]:
    """Fresh models. A shared part is one module, so memory grows only with what a task has of its own."""
    models: dict[str, Potential] = {}
    parts: dict[tuple[str, str], nn.Module] = {}
    for task, config in configs.items():
        models[task] = model = Potential(config)
        for link in (link for link in links if task in link.levels):
            paths: Sequence[str] = _OF_A_FITTING
            if link.part == "descriptor":
                paths = ["descriptor.types"] * model.descriptor.knows_types
                paths += ["descriptor"] * (link.levels[task] == 0)
            for path in (path for path in paths if path in dict(model.named_modules())):
                model.set_submodule(path, parts.setdefault((link.name, path), model.get_submodule(path)))
    return models


def trained_weights(models: Mapping[str, Potential]) -> dict[str, nn.Parameter]:
    """Each weight once, under its name in the first task, in sorted order, that has it."""
    named: dict[nn.Parameter, str] = {}
    for task in sorted(models):
        for name, weight in models[task].named_parameters():
            if weight.requires_grad:
                named.setdefault(weight, f"{task}/{name}" if task else name)
    return {name: weight for weight, name in named.items()}


def mark_cases(models: Mapping[str, Potential]) -> None:
    """Give each task a one-hot case embedding at its place among the sorted names, or at a free one.

    A task that has brought one from a pretrained model keeps it, unless another of its net has the same.
    """
    cases = {task: case for task in sorted(models) if (case := models[task].fitting.case_embd) is not None}
    kept: dict[tuple[nn.Module, tuple[float, ...]], str] = {}
    for task, case in cases.items():
        if case.any():
            kept.setdefault((models[task].fitting.net, tuple(case.tolist())), task)
    taken = {int(cases[task].argmax()) for task in kept.values()}
    for place, (task, case) in enumerate(cases.items()):
        if task not in kept.values():
            taken.add(free := next(each for each in (place, *range(len(case))) if each not in taken))
            case.zero_()[free] = 1
