"""The whole input of a training."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from dptrain.config.learning_rate import LearningRateConfig
from dptrain.config.legacy import modernise
from dptrain.config.loss import LossConfig
from dptrain.config.model import ModelConfig
from dptrain.config.optimizer import OptimizerConfig
from dptrain.config.report import Findings
from dptrain.config.section import (
    NAME_THE_TASKS,
    ONLY_WITH_TASKS,
    ForeignKeys,
    Problems,
    Section,
    Unsupported,
)
from dptrain.config.training import TrainingConfig
from dptrain.config.validating import ValidatingConfig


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
