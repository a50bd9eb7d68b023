"""The `loss` section of an energy model, and the terms that it can switch on."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from dptrain.config.findings import Findings
from dptrain.config.section import ForeignKeys, Inert, Problems, Section, Unsupported
from dptrain.config.values import Expect, NonNegative, Positive
from dptrain.targets import ATOM_ENERGY, ENERGY, FORCE, VIRIAL, Target


class TermSpec(NamedTuple):
    """What a term of the loss compares, and what it is called.

    Attributes:
        name: The ending of its keys (`start_pref_e`) and of its column in the learning curve (`rmse_e`).
        title: Its name in a sentence.
        huber_index: Its entry in a list of `huber_delta`; None if it cannot take the Huber form.
    """

    name: str
    target: Target
    title: str
    huber_index: int | None

    @property
    def unit(self) -> str:
        """The unit of its error in the learning curve."""
        return f"{self.target.unit}/atom" if self.target.extensive else self.target.unit


TERMS = {
    term.name: term
    for term in (
        TermSpec("e", ENERGY, ENERGY.title, huber_index=0),
        TermSpec("f", FORCE, FORCE.title, huber_index=1),
        TermSpec("v", VIRIAL, VIRIAL.title, huber_index=2),
        TermSpec("ae", ATOM_ENERGY, ATOM_ENERGY.title, huber_index=0),
        TermSpec("pf", FORCE, "weighted force", huber_index=None),
    )
}

HuberDelta = Annotated[
    Positive | Annotated[list[Positive], Field(min_length=3, max_length=3)],
    Expect("a number > 0 or a list of three"),
]


class FadingLossConfig(Section):
    """A loss in which each term has two weights, `start_pref_NAME` and `limit_pref_NAME`."""

    term_names: ClassVar[tuple[str, ...]]
    usual_term: ClassVar[str]
    """The term to which a message points if none is switched on."""

    def prefactors(self, term: str) -> tuple[float, float]:
        """Return the start and limit weights of a term."""
        return getattr(self, f"start_pref_{term}"), getattr(self, f"limit_pref_{term}")

    def active_terms(self) -> list[str]:
        """Return the names of the terms that are switched on.

        As in DeePMD-kit's PyTorch backend, a term needs both of its weights.
        """
        return [term for term in self.term_names if all(self.prefactors(term))]

    def problems(self) -> Problems:
        if not self.active_terms():
            start, _ = self.prefactors(self.usual_term)
            key = f"{'limit' if start else 'start'}_pref_{self.usual_term}"
            yield key, "nothing is left to train on; a term needs both start_pref and limit_pref above 0"

    def notes(self) -> Iterator[str]:
        for term in self.term_names:
            start, limit = self.prefactors(term)
            if bool(start) != bool(limit):
                given = "start" if start else "limit"
                zero = "limit" if start else "start"
                yield f"loss.{given}_pref_{term} has no effect: the term is off while {zero}_pref_{term} is 0"


class LossConfig(FadingLossConfig):
    """The loss of an energy model.

    A term's weight moves from its start value towards its limit as the learning rate falls.
    """

    place: ClassVar[str] = "loss"
    term_names: ClassVar[tuple[str, ...]] = tuple(TERMS)
    usual_term: ClassVar[str] = "f"
    type_aliases: ClassVar[dict[str, str]] = {"ener_hess": "ener"}
    other_types: ClassVar[tuple[str, ...]] = ("ener_spin", "dens", "population")
    foreign: ClassVar[ForeignKeys] = {
        "start_pref_h": Unsupported("the Hessian loss", 0.0),
        "limit_pref_h": Unsupported("the Hessian loss", 0.0),
        "start_pref_gf": Unsupported("generalised forces", 0.0),
        "limit_pref_gf": Unsupported("generalised forces", 0.0),
        "numb_generalized_coord": Inert("it acts only with start_pref_gf and limit_pref_gf", 0),
    }

    type: Literal["ener"] = Field("ener", description="The kind of loss.")
    start_pref_e: NonNegative = Field(0.02, description="Weight of the energy at start_lr.")
    limit_pref_e: NonNegative = Field(1.0, description="Weight of the energy as the learning rate goes to 0.")
    start_pref_f: NonNegative = Field(1000.0, description="Weight of the forces at start_lr.")
    limit_pref_f: NonNegative = Field(1.0, description="Weight of the forces as the learning rate goes to 0.")
    start_pref_v: NonNegative = Field(0.0, description="Weight of the virial at start_lr.")
    limit_pref_v: NonNegative = Field(0.0, description="Weight of the virial as the learning rate goes to 0.")
    start_pref_ae: NonNegative = Field(0.0, description="Weight of the atomic energies at start_lr.")
    limit_pref_ae: NonNegative = Field(
        0.0, description="Weight of the atomic energies as the learning rate goes to 0."
    )
    start_pref_pf: NonNegative = Field(
        0.0, description="Weight of the forces weighted by atom_pref at start_lr."
    )
    limit_pref_pf: NonNegative = Field(
        0.0, description="Weight of the forces weighted by atom_pref as the learning rate goes to 0."
    )
    loss_func: Literal["mse", "mae"] = Field("mse", description="Square the errors, or take their size.")
    use_huber: bool = Field(
        False, description="With mse, let each term grow linearly in errors beyond huber_delta."
    )
    huber_delta: HuberDelta = Field(
        0.01, description="The error at which use_huber turns linear. A list is for energy, force and virial."
    )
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

    def huber_delta_of(self, term: str) -> float:
        """Return the error beyond which the Huber form of one of `TERMS` grows linearly."""
        if isinstance(self.huber_delta, float):
            return self.huber_delta
        index = TERMS[term].huber_index
        assert index is not None
        return self.huber_delta[index]

    def problems(self) -> Problems:
        yield from super().problems()
        for term in self.active_terms():
            if self.use_huber and TERMS[term].huber_index is None:
                yield "use_huber", f"cannot be combined with start_pref_{term} and limit_pref_{term}"
        if self.use_huber and self.relative_f is not None:
            yield "use_huber", "cannot be combined with relative_f"
        if self.f_use_norm and not (self.use_huber or self.loss_func == "mae"):
            yield "f_use_norm", 'needs use_huber or the loss_func "mae"'
