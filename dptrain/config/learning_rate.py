"""The `learning_rate` section."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from dptrain.config.report import Findings, joined
from dptrain.config.section import ForeignKeys, Inert, Problems, Section
from dptrain.config.values import BelowOne, Count, Fraction, NonNegative, Positive, Share, Size

DEFAULT_STOP_LR = 5e-8

_TYPE_OF_KEY = {
    "decay_steps": "exp",
    "decay_rate": "exp",
    "smooth": "exp",
    "decay_phase_ratio": "wsd",
    "decay_type": "wsd",
}


class LearningRateConfig(Section):
    """An optional linear warm-up, then a decay from `start_lr` to `stop_lr`."""

    place: ClassVar[str] = "learning_rate"
    foreign: ClassVar[ForeignKeys] = {
        "scale_by_worker": Inert("the rate does not depend on the number of processes", "linear")
    }

    type: Literal["exp", "cosine", "wsd"] = Field(
        "exp", description="Shape of the decay; wsd first holds the rate."
    )
    start_lr: Positive = Field(description="Rate at the end of the warm-up.")
    stop_lr: NonNegative | None = Field(
        None, description=f"Final rate. If stop_lr_ratio is not given either, it is {DEFAULT_STOP_LR:g}."
    )
    stop_lr_ratio: NonNegative | None = Field(None, description="Final rate as a multiple of start_lr.")
    warmup_steps: Count = Field(0, description="Length of the warm-up.")
    warmup_ratio: BelowOne | None = Field(None, description="The same as a share of all steps.")
    warmup_start_factor: Fraction = Field(0.0, description="First rate as a multiple of start_lr.")
    decay_steps: Size = Field(
        5000,
        description="exp only. Steps between two drops. If the run is too short for one, and decay_rate "
        "is null, 100 or fewer are taken.",
    )
    decay_rate: Positive | None = Field(None, description="exp only. Factor of a drop; null reaches stop_lr.")
    smooth: bool = Field(False, description="exp only. Fall at every step instead of in drops.")
    decay_phase_ratio: Share = Field(0.1, description="wsd only. Share of all steps spent decaying.")
    decay_type: Literal["inverse_linear", "cosine", "linear"] = Field(
        "inverse_linear", description="wsd only. Shape of that decay."
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        if keys.get("stop_lr") is None and keys.get("stop_lr_ratio") is None:
            keys["stop_lr"] = DEFAULT_STOP_LR
        chosen = keys.get("type", "exp")
        for key, owner in _TYPE_OF_KEY.items():
            if key in keys and owner != chosen:
                reason = f'belongs to the type "{owner}", not "{chosen}"'
                findings.refuse(joined(cls.place, key), keys.pop(key), reason)

    def problems(self) -> Problems:
        stop = "stop_lr" if self.stop_lr_ratio is None else "stop_lr_ratio"
        if self.stop_lr is not None and self.stop_lr_ratio is not None:
            yield stop, "give only one of stop_lr and stop_lr_ratio"
        elif self.type == "wsd" and self.decay_type == "inverse_linear" and getattr(self, stop) == 0:
            yield stop, 'must be above 0 with the decay_type "inverse_linear"'
        if self.warmup_steps and self.warmup_ratio is not None:
            yield "warmup_ratio", "give only one of warmup_steps and warmup_ratio"

    def notes(self) -> Iterator[str]:
        if self.stop_lr is not None and self.stop_lr > self.start_lr:
            effect = "stays at stop_lr" if self.type == "exp" else "rises"
            yield f"learning_rate.stop_lr ({self.stop_lr:g}) is above start_lr, so the rate {effect}"

    @model_serializer(mode="wrap")
    def _without_keys_of_other_types(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            key: item for key, item in handler(self).items() if _TYPE_OF_KEY.get(key) in (None, self.type)
        }
