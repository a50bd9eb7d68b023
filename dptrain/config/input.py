"""The whole input of a training."""

from typing import Any, ClassVar

from pydantic import Field

from dptrain.config.learning_rate import LearningRateConfig
from dptrain.config.legacy import modernise
from dptrain.config.loss import LossConfig
from dptrain.config.model import ModelConfig
from dptrain.config.optimizer import OptimizerConfig
from dptrain.config.report import Findings
from dptrain.config.section import ForeignKeys, Problems, Section, Unsupported
from dptrain.config.training import TrainingConfig

_VALIDATING_OFF = {
    "full_validation": False,
    "ema_full_validation": False,
    "validation_freq": 5000,
    "full_val_start": 0.5,
    "validation_metric": "E:MAE",
    "full_val_file": "val.log",
    "save_best": True,
    "save_best_dir": None,
    "max_best_ckpt": 1,
    "compiled_infer": False,
    "tf32_infer": False,
    "amp_infer": False,
}


class Input(Section):
    """The top level of an input file."""

    foreign: ClassVar[ForeignKeys] = {
        "loss_dict": Unsupported("multi-task training"),
        "validating": Unsupported("validation on the whole set during training", _VALIDATING_OFF),
        "nvnmd": Unsupported("NVNMD"),
    }

    model: ModelConfig = Field(description="What is trained.")
    learning_rate: LearningRateConfig = Field(description="The rate at each step.")
    loss: LossConfig = Field(default_factory=LossConfig, description="What is minimised.")
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig, description="How it is minimised.")
    training: TrainingConfig = Field(description="The data and the run.")

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        modernise(keys, findings)

    def problems(self) -> Problems:
        steps = self.training.numb_steps
        if steps and self.learning_rate.warmup_steps >= steps:
            yield "learning_rate.warmup_steps", f"must be less than training.numb_steps ({steps})"
