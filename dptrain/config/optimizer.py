"""The `optimizer` and `learning_rate` sections."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from dptrain.config.findings import Findings, joined
from dptrain.config.section import ForeignKeys, Inert, Problems, Section
from dptrain.config.values import BelowOne, Count, Fraction, NonNegative, Number, Positive, Share, Size

DECAY, MUON_BETA2 = 0.001, 0.95
_MUON_KEYS = ("momentum", "lr_adjust", "lr_adjust_coeff", "enable_gram", "magma_muon")


class OptimizerConfig(Section):
    """The rule that turns gradients into steps."""

    place: ClassVar[str] = "optimizer"
    aliases: ClassVar[dict[str, str]] = {"muon_momentum": "momentum"}
    other_types: ClassVar[tuple[str, ...]] = ("LKF", "AdaMuon")
    foreign: ClassVar[ForeignKeys] = {
        "muon_mode": Inert("no weight of these models has more than two axes", "slice"),
        "flash_muon": Inert("it only picks a GPU kernel", True),
    }

    type: Literal["Adam", "AdamW", "HybridMuon"] = Field(
        "Adam",
        description="AdamW decays weights apart from the gradient. HybridMuon is Muon for the matrices, and "
        "Adam without decay for the rest.",
    )
    adam_beta1: BelowOne = Field(0.9, description="Memory of the mean gradient.")
    adam_beta2: BelowOne = Field(
        0.999, description=f"Memory of the mean squared gradient. HybridMuon defaults to {MUON_BETA2}."
    )
    weight_decay: NonNegative = Field(
        0.0,
        description=f"Pull of the weights towards 0. HybridMuon and AdamW default to {DECAY}. For AdamW, "
        "DeePMD-kit 3.2.0 documents that value but replaces it by 0.",
    )
    momentum: BelowOne = Field(0.95, description="HybridMuon only. Memory of a matrix's mean gradient.")
    lr_adjust: Number = Field(
        0.0,
        description="HybridMuon only. Above 0, an m × n step is scaled by √max(1, m/n), and Adam's rate is "
        "divided by this.",
    )
    lr_adjust_coeff: Positive = Field(
        0.18, description="HybridMuon only. Otherwise the step is scaled by this times √max(m, n)."
    )
    enable_gram: bool = Field(
        True, description="HybridMuon only. Orthogonalise oblong matrices in 5 cheaper iterations, not 10."
    )
    magma_muon: bool = Field(
        True, description="HybridMuon only. Damp the steps of matrices whose gradients keep turning."
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        chosen = keys.get("type", "Adam")
        if chosen != "Adam":
            keys.setdefault("weight_decay", DECAY)
        if chosen == "HybridMuon":
            keys.setdefault("adam_beta2", MUON_BETA2)
            return
        for key in [key for key in _MUON_KEYS if key in keys]:
            reason = f'belongs to the type "HybridMuon", not "{chosen}"'
            findings.refuse(joined(cls.place, key), keys.pop(key), reason)

    @model_serializer(mode="wrap")
    def _without_keys_of_other_types(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        dropped = () if self.type == "HybridMuon" else _MUON_KEYS
        return {key: item for key, item in handler(self).items() if key not in dropped}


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
