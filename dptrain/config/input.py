"""The whole input of a training, and its tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from dptrain.config.findings import Findings
from dptrain.config.legacy import modernise
from dptrain.config.loss import LossConfig
from dptrain.config.model import ModelConfig
from dptrain.config.optimizer import LearningRateConfig, OptimizerConfig
from dptrain.config.section import (
    NAME_THE_TASKS,
    ONLY_WITH_TASKS,
    ForeignKeys,
    Problems,
    Section,
    Unsupported,
)
from dptrain.config.training import TrainingConfig, ValidatingConfig

SINGLE_TASK = ""
"""The name of the only task of an input without `model_dict`, and of its branch in a checkpoint."""


def task_prefix(task: str) -> str:
    """Return the start of a message about one task: "NAME: ", or nothing for the single task."""
    return "" if task == SINGLE_TASK else f"{task}: "


def task_suffix(task: str) -> str:
    """Return the words that say whose something is: " of NAME", or nothing for the single task."""
    return "" if task == SINGLE_TASK else f" of {task}"


def _is_disabled(section: Any) -> bool:
    return isinstance(section, dict) and section.get("enable", False) is False


class Input(Section):
    """The top level of an input file."""

    foreign: ClassVar[ForeignKeys] = {
        "loss_dict": Unsupported(ONLY_WITH_TASKS, advice=NAME_THE_TASKS),
        "nvnmd": Unsupported("NVNMD", is_off=_is_disabled),
    }

    model: ModelConfig = Field(description="What is trained.")
    learning_rate: LearningRateConfig = Field(description="The rate at each step.")
    loss: LossConfig = Field(default_factory=LossConfig, description="What is minimised.")
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig, description="How it is minimised.")
    training: TrainingConfig = Field(description="The data and the run.")
    validating: ValidatingConfig = Field(
        default_factory=ValidatingConfig, description="Validation on the whole set, and early stopping."
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        modernise(keys, findings)
        validating, training = keys.get("validating"), keys.get("training")
        if not (isinstance(validating, dict) and isinstance(training, dict)):
            return  # the schema says what is wrong, if anything
        if validating.get("ema_full_validation") is True and not training.get("enable_ema"):
            keys["validating"] = validating | {"ema_full_validation": False}
            findings.notes.append(
                "validating.ema_full_validation has no effect: training.enable_ema is false"
            )

    def problems(self) -> Problems:
        steps = self.training.numb_steps
        if steps and self.learning_rate.warmup_steps >= steps:
            yield "learning_rate.warmup_steps", f"must be less than training.numb_steps ({steps})"
        logs = [self.validating.log_file(of_average=each) for each in (False, True)]
        if self.validating.active and Path(self.training.disp_file) in logs:
            yield "validating.full_val_file", "needs another name than training.disp_file"


DATA_KEYS = ("training_data", "validation_data", "validation_fraction", "validation_seed")


class Link(NamedTuple):
    """An entry of `shared_dict`.

    Attributes:
        part: "descriptor" or "fitting_net".
        levels: For each task that names it, 0 to share all its weights, or 1 for the type embedding only.
    """

    name: str
    part: str
    levels: dict[str, int]


@dataclass(frozen=True)
class Plan:
    """Each task has a whole input of its own. They differ only in the model, the loss and the data.

    Attributes:
        model_prob: The weight with which each task is drawn; empty if that is left to the data.
    """

    tasks: dict[str, Input]
    links: list[Link] = field(default_factory=list)
    model_prob: dict[str, float] = field(default_factory=dict)

    @property
    def is_multi_task(self) -> bool:
        """Whether the input has a `model_dict`, even one that names only one task."""
        return SINGLE_TASK not in self.tasks

    @property
    def common(self) -> Input:
        """For the keys that all tasks have alike."""
        return next(iter(self.tasks.values()))

    @property
    def models(self) -> dict[str, ModelConfig]:
        return {name: config.model for name, config in self.tasks.items()}

    def with_models(self, models: Mapping[str, ModelConfig]) -> "Plan":
        tasks = {name: each.model_copy(update={"model": models[name]}) for name, each in self.tasks.items()}
        return replace(self, tasks=tasks)

    def descriptor_groups(self) -> list[list[str]]:
        """The tasks, grouped by the `descriptor` section that they have in common."""
        groups = [list(link.levels) for link in self.links if link.part == "descriptor"]
        return groups + [[name] for name in self.tasks if not any(name in group for group in groups)]

    def as_input(self) -> dict[str, Any]:
        """Plain data that reads back as this plan."""
        dumps = {name: config.model_dump(mode="json") for name, config in self.tasks.items()}
        for name, model in self.models.items():
            dumps[name]["model"] |= {"finetune_head": model.finetune_head} if model.finetune_head else {}
        if not self.is_multi_task:
            return dumps[SINGLE_TASK]
        models = {name: dump.pop("model") for name, dump in dumps.items()}
        shared = {"type_map": self.common.model.type_map}
        for model in models.values():
            model["type_map"] = "type_map"
        for link in self.links:
            key = f"{link.name}_" if link.name == "type_map" else link.name
            for name, level in link.levels.items():
                shared[key] = models[name][link.part]
                models[name][link.part] = f"{key}:{level}" if level else key
        losses = {name: dump.pop("loss") for name, dump in dumps.items()}
        data = {name: {key: dump["training"].pop(key) for key in DATA_KEYS} for name, dump in dumps.items()}
        epochs = {name: dump["training"].pop("numb_epoch") for name, dump in dumps.items()}
        whole = next(iter(dumps.values()))
        mix = {"num_epoch_dict": epochs} if any(epochs.values()) else {"model_prob": self.model_prob}
        whole["training"] |= {"data_dict": data, **mix}
        return {"model": {"shared_dict": shared, "model_dict": models}, "loss_dict": losses, **whole}
