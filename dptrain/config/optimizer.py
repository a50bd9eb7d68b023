"""The `optimizer` section."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from dptrain.config.report import Findings
from dptrain.config.section import Section
from dptrain.config.values import BelowOne, NonNegative

ADAMW_DECAY = 0.001


class OptimizerConfig(Section):
    """The rule that turns gradients into steps."""

    place: ClassVar[str] = "optimizer"
    other_types: ClassVar[tuple[str, ...]] = ("LKF", "AdaMuon", "HybridMuon")

    type: Literal["Adam", "AdamW"] = Field(
        "Adam", description="AdamW decays weights apart from the gradient."
    )
    adam_beta1: BelowOne = Field(0.9, description="Memory of the mean gradient.")
    adam_beta2: BelowOne = Field(0.999, description="Memory of the mean squared gradient.")
    weight_decay: NonNegative = Field(
        0.0,
        description=f"Pull of the weights towards 0. AdamW defaults to {ADAMW_DECAY}, "
        "which DeePMD-kit 3.2.0 documents but replaces by 0.",
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        if keys.get("type") == "AdamW":
            keys.setdefault("weight_decay", ADAMW_DECAY)
