"""The `optimizer` and `learning_rate` sections."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from dptrain.config.findings import Findings, joined
from dptrain.config.section import ForeignKeys, Inert, Problems, Section
from dptrain.config.values import BelowOne, Count, Fraction, NonNegative, Number, Positive, Share, Size

DEFAULT_WEIGHT_DECAY = 0.001  # of AdamW and HybridMuon
MUON_BETA2 = 0.95
DEFAULT_STOP_LR = 5e-8
DEFAULT_DECAY_STEPS = 5000


@dataclass(frozen=True)
class OnlyFor:
    """Marks a key of a `_TypedSection` that only one value of `type` takes."""

    type: str


class _TypedSection(Section):
    """A section that has the keys of several types. Those of other types are refused, and never dumped."""

    type: str

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        chosen = keys.get("type", cls.model_fields["type"].default)
        for key, owner in cls._keys_of_other_types(chosen).items():
            if key in keys:
                reason = f'belongs to the type "{owner}", not "{chosen}"'
                findings.refuse(joined(cls.place, key), keys.pop(key), reason)

    @classmethod
    def _keys_of_other_types(cls, chosen: str) -> dict[str, str]:
        """Return the keys that the chosen type does not take, each with the type that does."""
        return {
            key: mark.type
            for key, field in cls.model_fields.items()
            for mark in field.metadata
            if isinstance(mark, OnlyFor) and mark.type != chosen
        }

    @model_serializer(mode="wrap")
    def _without_keys_of_other_types(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        dropped = self._keys_of_other_types(self.type)
        return {key: value for key, value in handler(self).items() if key not in dropped}


class OptimizerConfig(_TypedSection):
    """The rule that turns gradients into steps."""

    place: ClassVar[str] = "optimizer"
    aliases: ClassVar[dict[str, str]] = {"muon_momentum": "momentum"}
    other_types: ClassVar[tuple[str, ...]] = ("LKF", "AdaMuon")
    foreign: ClassVar[ForeignKeys] = {
        "flash_muon": Inert("it only picks a GPU kernel", True),
    }

    type: Literal["Adam", "AdamW", "HybridMuon"] = Field(
        "Adam",
        description="The optimiser. AdamW applies the weight decay separately from the gradient. HybridMuon "
        "uses Muon for the matrices, and Adam for the other weights. Of those, only DPA4's weights of "
        "attention decay.",
    )
    adam_beta1: BelowOne = Field(0.9, description="Decay rate of Adam's moving average of the gradient.")
    adam_beta2: BelowOne = Field(
        0.999,
        description="Decay rate of Adam's moving average of the squared gradient. For HybridMuon the default "
        f"is {MUON_BETA2}.",
    )
    weight_decay: NonNegative = Field(
        0.0,
        description="Strength of the pull of the weights towards 0. For HybridMuon and AdamW the default is "
        f"{DEFAULT_WEIGHT_DECAY}. DeePMD-kit 3.2.0 documents that default for AdamW too, but uses 0.",
    )
    momentum: Annotated[BelowOne, OnlyFor("HybridMuon")] = Field(
        0.95, description="HybridMuon only. Decay rate of the moving average of a matrix's gradient."
    )
    lr_adjust: Annotated[Number, OnlyFor("HybridMuon")] = Field(
        0.0,
        description="HybridMuon only. If this is above 0, the step of an m × n matrix is scaled by √max(1, "
        "m/n), and Adam's learning rate is divided by this number.",
    )
    lr_adjust_coeff: Annotated[Positive, OnlyFor("HybridMuon")] = Field(
        0.18,
        description="HybridMuon only. Unless lr_adjust is above 0, the step of an m × n matrix is scaled by "
        "this number times √max(m, n).",
    )
    muon_mode: Annotated[Literal["slice", "2d", "flat"], OnlyFor("HybridMuon")] = Field(
        "slice",
        description="HybridMuon only. How a weight of three axes is treated. Only DPA4 has such weights, and "
        "dptrain has only slice for it, which takes each degree's matrix by itself.",
    )
    enable_gram: Annotated[bool, OnlyFor("HybridMuon")] = Field(
        True,
        description="HybridMuon only. Orthogonalise matrices that are not square in 5 cheaper iterations "
        "instead of 10.",
    )
    magma_muon: Annotated[bool, OnlyFor("HybridMuon")] = Field(
        True,
        description="HybridMuon only. Damp the steps of matrices whose gradients keep changing direction.",
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        super().prepare(keys, findings)
        chosen = keys.get("type", "Adam")
        if chosen != "Adam":
            keys.setdefault("weight_decay", DEFAULT_WEIGHT_DECAY)
        if chosen == "HybridMuon":
            keys.setdefault("adam_beta2", MUON_BETA2)


class LearningRateConfig(_TypedSection):
    """An optional linear warm-up, then a decay from `start_lr` to `stop_lr`."""

    place: ClassVar[str] = "learning_rate"
    foreign: ClassVar[ForeignKeys] = {
        "scale_by_worker": Inert("the rate does not depend on the number of processes", "linear")
    }

    type: Literal["exp", "cosine", "wsd"] = Field(
        "exp", description="Shape of the decay. wsd (warm-up, stable, decay) holds the rate before it decays."
    )
    start_lr: Positive = Field(description="Rate at the end of the warm-up.")
    stop_lr: NonNegative | None = Field(
        None, description=f"Final rate. If stop_lr_ratio is not given either, it is {DEFAULT_STOP_LR:g}."
    )
    stop_lr_ratio: NonNegative | None = Field(None, description="Final rate as a multiple of start_lr.")
    warmup_steps: Count = Field(0, description="Length of the warm-up in steps.")
    warmup_ratio: BelowOne | None = Field(None, description="Length of the warm-up as a share of all steps.")
    warmup_start_factor: Fraction = Field(
        0.0, description="Rate at the start of the warm-up, as a multiple of start_lr."
    )
    decay_steps: Annotated[Size, OnlyFor("exp")] = Field(
        DEFAULT_DECAY_STEPS,
        description="exp only. Steps between two drops of the rate. If the run is too short for a drop and "
        "decay_rate is null, the rate drops every 100 steps, or more often.",
    )
    decay_rate: Annotated[Positive | None, OnlyFor("exp")] = Field(
        None,
        description="exp only. Factor by which each drop multiplies the rate. Null picks the factor that "
        "reaches stop_lr at the end.",
    )
    smooth: Annotated[bool, OnlyFor("exp")] = Field(
        False, description="exp only. Lower the rate a little at every step, instead of in drops."
    )
    decay_phase_ratio: Annotated[Share, OnlyFor("wsd")] = Field(
        0.1, description="wsd only. Share of all steps spent decaying."
    )
    decay_type: Annotated[Literal["inverse_linear", "cosine", "linear"], OnlyFor("wsd")] = Field(
        "inverse_linear", description="wsd only. Shape of the final decay."
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        if keys.get("stop_lr") is None and keys.get("stop_lr_ratio") is None:
            keys["stop_lr"] = DEFAULT_STOP_LR
        super().prepare(keys, findings)

    def problems(self) -> Problems:
        stop_key = "stop_lr" if self.stop_lr_ratio is None else "stop_lr_ratio"
        if self.stop_lr is not None and self.stop_lr_ratio is not None:
            yield stop_key, "give only one of stop_lr and stop_lr_ratio"
        elif self.type == "wsd" and self.decay_type == "inverse_linear" and getattr(self, stop_key) == 0:
            yield stop_key, 'must be above 0 with the decay_type "inverse_linear"'
        if self.warmup_steps and self.warmup_ratio is not None:
            yield "warmup_ratio", "give only one of warmup_steps and warmup_ratio"

    def notes(self) -> Iterator[str]:
        if self.stop_lr is not None and self.stop_lr > self.start_lr:
            effect = "stays at stop_lr" if self.type == "exp" else "rises"
            yield f"learning_rate.stop_lr ({self.stop_lr:g}) is above start_lr, so the rate {effect}"
