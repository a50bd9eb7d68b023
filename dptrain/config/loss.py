"""The `loss` section."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dptrain.config.findings import Findings
from dptrain.config.section import ForeignKeys, Inert, Problems, Section, Unsupported
from dptrain.config.values import Expect, NonNegative, Positive

TERMS = ("e", "f", "v", "ae", "pf")

HuberDelta = Annotated[
    Positive | Annotated[list[Positive], Field(min_length=3, max_length=3)],
    Expect("a number > 0 or a list of three"),
]


class LossConfig(Section):
    """A term's weight moves from its start value towards its limit as the learning rate falls."""

    place: ClassVar[str] = "loss"
    type_aliases: ClassVar[dict[str, str]] = {"ener_hess": "ener"}
    other_types: ClassVar[tuple[str, ...]] = ("ener_spin", "dens", "dos", "population", "property", "tensor")
    foreign: ClassVar[ForeignKeys] = {
        "start_pref_h": Unsupported("the Hessian loss", 0.0),
        "limit_pref_h": Unsupported("the Hessian loss", 0.0),
        "start_pref_gf": Unsupported("generalised forces", 0.0),
        "limit_pref_gf": Unsupported("generalised forces", 0.0),
        "numb_generalized_coord": Inert("it acts only with start_pref_gf and limit_pref_gf", 0),
    }

    type: Literal["ener"] = Field("ener", description="The kind of loss.")
    start_pref_e: NonNegative = Field(0.02, description="Weight of the energy at start_lr.")
    limit_pref_e: NonNegative = Field(1.0, description="Its limit as the rate goes to 0.")
    start_pref_f: NonNegative = Field(1000.0, description="Weight of the forces at start_lr.")
    limit_pref_f: NonNegative = Field(1.0, description="Its limit as the rate goes to 0.")
    start_pref_v: NonNegative = Field(0.0, description="Weight of the virial at start_lr.")
    limit_pref_v: NonNegative = Field(0.0, description="Its limit as the rate goes to 0.")
    start_pref_ae: NonNegative = Field(0.0, description="Weight of the atomic energies at start_lr.")
    limit_pref_ae: NonNegative = Field(0.0, description="Its limit as the rate goes to 0.")
    start_pref_pf: NonNegative = Field(
        0.0, description="Weight of the forces weighted by atom_pref at start_lr."
    )
    limit_pref_pf: NonNegative = Field(0.0, description="Its limit as the rate goes to 0.")
    loss_func: Literal["mse", "mae"] = Field("mse", description="Square the errors, or take their size.")
    use_huber: bool = Field(False, description="With mse, grow linearly beyond huber_delta.")
    huber_delta: HuberDelta = Field(0.01, description="That error; a list is for energy, force and virial.")
    intensive_ener_virial: bool = Field(
        False, description="With mse, divide energy and virial terms by N², not N."
    )
    f_use_norm: bool = Field(False, description="With Huber or mae, use the length of each force error.")
    relative_f: Positive | None = Field(
        None, description="Divide a force error by the label's length plus this."
    )
    use_default_pf: bool = Field(False, description="Take a missing atom_pref as 1.")
    enable_atom_ener_coeff: bool = Field(
        False, description="Weight atomic energies by atom_ener_coeff in the sum."
    )

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        if keys.get("loss_func") == "mae" and keys.get("use_huber") is True:
            del keys["use_huber"]
            findings.notes.append('loss.use_huber has no effect: loss_func is "mae"')

    def prefactors(self, term: str) -> tuple[float, float]:
        """The start and limit weights of one of `TERMS`."""
        return getattr(self, f"start_pref_{term}"), getattr(self, f"limit_pref_{term}")

    def active_terms(self) -> list[str]:
        """As in DeePMD-kit's PyTorch backend, a term needs both of its weights."""
        return [term for term in TERMS if all(self.prefactors(term))]

    def problems(self) -> Problems:
        if not self.active_terms():
            key = "limit_pref_f" if self.start_pref_f else "start_pref_f"
            yield key, "nothing is left to train on; a term needs both start_pref and limit_pref above 0"
        if self.use_huber and "pf" in self.active_terms():
            yield "use_huber", "cannot be combined with start_pref_pf and limit_pref_pf"
        if self.use_huber and self.relative_f is not None:
            yield "use_huber", "cannot be combined with relative_f"
        if self.f_use_norm and not (self.use_huber or self.loss_func == "mae"):
            yield "f_use_norm", 'needs use_huber or the loss_func "mae"'

    def notes(self) -> Iterator[str]:
        for term in TERMS:
            start, limit = self.prefactors(term)
            if bool(start) != bool(limit):
                given, zero = ("start", "limit") if start else ("limit", "start")
                yield f"loss.{given}_pref_{term} has no effect: the term is off while {zero}_pref_{term} is 0"
