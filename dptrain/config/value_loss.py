"""The `loss` sections of the models that give another value than an energy, and the choice among all."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field, ValidationInfo

from dptrain.config.loss import FadingLossConfig, LossConfig
from dptrain.config.section import Problems, Section, select_by_type
from dptrain.config.values import Expect, NonNegative

Measure = Literal["smooth_mae", "mae", "mse", "rmse", "mape"]
Measures = Annotated[
    list[Measure], Field(min_length=1), Expect(f"a list of one or more of {', '.join(get_args(Measure))}")
]


class TensorLossConfig(Section):
    """The squared errors of a dipole or a polarisability. A frame counts in the terms whose labels it has."""

    place: ClassVar[str] = "loss"

    type: Literal["tensor"] = Field("tensor", description="Selects this loss.")
    pref: NonNegative = Field(description="Weight of the tensors of whole frames.")
    pref_atomic: NonNegative = Field(description="Weight of the tensors of atoms.")
    enable_atomic_weight: bool = Field(
        False, description="Multiply each atom's error by its atom_weight, which is 1 where a frame has none."
    )

    def problems(self) -> Problems:
        if not (self.pref or self.pref_atomic):
            yield "pref", "nothing is left to train on; pref or pref_atomic must be above 0"

    def notes(self) -> Iterator[str]:
        if self.enable_atomic_weight and not self.pref_atomic:
            yield "loss.enable_atomic_weight has no effect: pref_atomic is 0"


def _weight(default: float, subject: str, when: str) -> Any:
    return Field(default, description=f"Weight of {subject} {when}.")


_AT_START = "at start_lr"
_AT_LIMIT = "as the learning rate goes to 0"


class DosLossConfig(FadingLossConfig):
    """The squared errors of a density of states, and of its running sum over the grid."""

    place: ClassVar[str] = "loss"
    term_names: ClassVar[tuple[str, ...]] = ("dos", "cdf", "ados", "acdf")
    usual_term: ClassVar[str] = "ados"

    type: Literal["dos"] = Field("dos", description="Selects this loss.")
    start_pref_dos: NonNegative = _weight(0.0, "a frame's DOS", _AT_START)
    limit_pref_dos: NonNegative = _weight(0.0, "a frame's DOS", _AT_LIMIT)
    start_pref_cdf: NonNegative = _weight(0.0, "its running sum", _AT_START)
    limit_pref_cdf: NonNegative = _weight(0.0, "its running sum", _AT_LIMIT)
    start_pref_ados: NonNegative = _weight(1.0, "an atom's DOS", _AT_START)
    limit_pref_ados: NonNegative = _weight(1.0, "an atom's DOS", _AT_LIMIT)
    start_pref_acdf: NonNegative = _weight(0.0, "its running sum", _AT_START)
    limit_pref_acdf: NonNegative = _weight(0.0, "its running sum", _AT_LIMIT)


class PropertyLossConfig(Section):
    """The errors of a property. One that is not intensive is first divided by the number of atoms."""

    place: ClassVar[str] = "loss"

    type: Literal["property"] = Field("property", description="Selects this loss.")
    loss_func: Measure = Field(
        "smooth_mae",
        description="What is minimised. All but mape measure the errors in standard deviations of the data. "
        "smooth_mae, mae and mse are sums over the batch.",
    )
    metric: Measures = Field(["mae"], description="The columns of the learning curve, in the label's unit.")
    beta: NonNegative = Field(1.0, description="The error at which smooth_mae turns from square to linear.")

    def notes(self) -> Iterator[str]:
        if self.beta != 1 and "smooth_mae" not in (self.loss_func, *self.metric):
            yield "loss.beta has no effect: it acts only on smooth_mae"


AnyLossConfig = LossConfig | TensorLossConfig | DosLossConfig | PropertyLossConfig


def select_loss(raw: Any, info: ValidationInfo) -> Any:
    """Check `raw` as the loss that its `type` names."""
    return select_by_type(raw, info, get_args(AnyLossConfig), LossConfig.other_types, default="ener")
