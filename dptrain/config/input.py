"""The whole input of one task (`Input`), and the tasks of a run with what they share (`Plan`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field

from dptrain.config.findings import Findings
from dptrain.config.legacy import modernise
from dptrain.config.loss import LossConfig
from dptrain.config.marks import PerTask
from dptrain.config.model import ModelConfig, names_dpa4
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
from dptrain.config.value_loss import AnyLossConfig, select_loss

SINGLE_TASK = ""
"""The name of the only task of an input without `model_dict`, and of its branch in a checkpoint."""

DATA_KEYS = tuple(key for key in TrainingConfig.model_fields if PerTask in TrainingConfig.marks_of(key))
"""The keys of `training` in which the tasks of a run differ, besides their numbers of epochs."""


def task_prefix(task: str) -> str:
    """Return the start of a message about one task: "NAME: ", or nothing for the single task."""
    return "" if task == SINGLE_TASK else f"{task}: "


def task_suffix(task: str) -> str:
    """Return the words that say whose something is: " of NAME", or nothing for the single task."""
    return "" if task == SINGLE_TASK else f" of {task}"


def _is_disabled(section: Any) -> bool:
    return isinstance(section, dict) and section.get("enable", False) is False


def _move_tf32(keys: dict[str, Any], findings: Findings) -> None:
    """Set `training.enable_tf32` from the key that DeePMD-kit has under `model`. DPA4 has it by default."""
    model = keys.get("model")
    training = keys.get("training")
    if not (isinstance(model, dict) and isinstance(training, dict)):
        return
    if "enable_tf32" in model:
        asked = model["enable_tf32"]
        if not isinstance(asked, bool):
            findings.refuse("model.enable_tf32", asked, "must be true or false")
            return
        # The out.json of DeePMD-kit has both keys, with different defaults.
        if training.get("enable_tf32", asked) != asked:
            findings.notes.append("training.enable_tf32 has no effect: model.enable_tf32 decides")
        keys["training"] = training | {"enable_tf32": asked}
    elif names_dpa4(model):
        keys["training"] = {"enable_tf32": True} | training


class Input(Section):
    """The top level of an input file."""

    foreign: ClassVar[ForeignKeys] = {
        "loss_dict": Unsupported(ONLY_WITH_TASKS, advice=NAME_THE_TASKS),
        "nvnmd": Unsupported("NVNMD", is_off=_is_disabled),
    }

    model: ModelConfig = Field(description="The model that is trained.")
    learning_rate: LearningRateConfig = Field(description="The learning rate at each step.")
    loss: Annotated[AnyLossConfig, BeforeValidator(select_loss)] = Field(
        default_factory=LossConfig, description="The loss that is minimised. Its `type` decides its keys."
    )
    optimizer: OptimizerConfig = Field(
        default_factory=OptimizerConfig, description="The rule that updates the weights."
    )
    training: TrainingConfig = Field(description="The data and the run.")
    validating: ValidatingConfig = Field(
        default_factory=ValidatingConfig, description="Validation on the whole set, and early stopping."
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        modernise(keys, findings)
        _move_tf32(keys, findings)
        validating = keys.get("validating")
        training = keys.get("training")
        if not (isinstance(validating, dict) and isinstance(training, dict)):
            return  # the schema says what is wrong, if anything
        if validating.get("ema_full_validation") is True and not training.get("enable_ema"):
            keys["validating"] = validating | {"ema_full_validation": False}
            findings.notes.append(
                "validating.ema_full_validation has no effect: training.enable_ema is false"
            )

    def problems(self) -> Problems:
        fitting = self.model.fitting_net
        if self.loss.type != fitting.loss_type:
            yield "loss.type", f'must be "{fitting.loss_type}" for a fitting_net of type {fitting.type}'
        steps = self.training.numb_steps
        if steps and self.learning_rate.warmup_steps >= steps:
            yield "learning_rate.warmup_steps", f"must be less than training.numb_steps ({steps})"
        logs = [self.validating.log_file(of_average=False), self.validating.log_file(of_average=True)]
        if self.validating.active and Path(self.training.disp_file) in logs:
            yield "validating.full_val_file", "needs another name than training.disp_file"


class Link(NamedTuple):
    """A part of the model that several tasks share, as an entry of `shared_dict` declares it.

    Attributes:
        name: The key of the entry.
        part: "descriptor" or "fitting_net".
        levels: For each task that names it, 0 to share all its weights, or 1 for the type embedding only.
    """

    name: str
    part: str
    levels: dict[str, int]


@dataclass(frozen=True)
class Plan:
    """The tasks of a run, and what they share.

    Attributes:
        tasks: A whole input for each task, by its name. They differ only in the model, the loss and the data.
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
        """An input from which to read the keys that all tasks have alike."""
        return next(iter(self.tasks.values()))

    @property
    def models(self) -> dict[str, ModelConfig]:
        """The `model` section of each task, in a new dict."""
        return {task: config.model for task, config in self.tasks.items()}

    def with_models(self, models: Mapping[str, ModelConfig]) -> "Plan":
        """Return a copy in which the tasks have these `model` sections."""
        tasks = {
            task: config.model_copy(update={"model": models[task]}) for task, config in self.tasks.items()
        }
        return replace(self, tasks=tasks)

    def descriptor_groups(self) -> list[list[str]]:
        """Group the tasks by the `descriptor` section that they have in common."""
        groups = [list(link.levels) for link in self.links if link.part == "descriptor"]
        alone = [task for task in self.tasks if not any(task in group for group in groups)]
        return groups + [[task] for task in alone]

    def as_input(self) -> dict[str, Any]:
        """Return plain data that reads back as this plan, as `out.json` holds it."""
        dumps = {task: config.model_dump(mode="json") for task, config in self.tasks.items()}
        for task, model in self.models.items():
            if model.finetune_head:  # a dump leaves it out
                dumps[task]["model"]["finetune_head"] = model.finetune_head
        if not self.is_multi_task:
            return dumps[SINGLE_TASK]

        # What differs between the tasks is taken out of their dumps. Then any of them holds the rest.
        model_dict = {}
        loss_dict = {}
        data_dict = {}
        epochs = {}
        for task, dump in dumps.items():
            model_dict[task] = dump.pop("model")
            loss_dict[task] = dump.pop("loss")
            data_dict[task] = {key: dump["training"].pop(key) for key in DATA_KEYS}
            epochs[task] = dump["training"].pop("numb_epoch")
        common = next(iter(dumps.values()))
        common["training"]["data_dict"] = data_dict
        if any(epochs.values()):
            common["training"]["num_epoch_dict"] = epochs
        else:
            common["training"]["model_prob"] = self.model_prob
        shared_dict = self._move_shared_parts(model_dict)
        return {
            "model": {"shared_dict": shared_dict, "model_dict": model_dict},
            "loss_dict": loss_dict,
            **common,
        }

    def _move_shared_parts(self, model_dict: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Replace the shared parts in `model_dict` by names, and return the `shared_dict` that has them."""
        shared_dict = {"type_map": self.common.model.type_map}
        for model in model_dict.values():
            model["type_map"] = "type_map"
        for link in self.links:
            entry = "type_map_" if link.name == "type_map" else link.name  # that name is taken
            for task, level in link.levels.items():
                shared_dict[entry] = model_dict[task][link.part]
                model_dict[task][link.part] = f"{entry}:{level}" if level else entry
        return shared_dict
