"""What all descriptors have in common."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from dptrain.config.section import ForeignKeys, Problems, Section, Unsupported
from dptrain.config.values import Count, NonNegative, Positive, Precision, TypePairs

TebdMode = Literal["concat", "strip"]
UpdateStyle = Literal["res_avg", "res_incr", "res_residual"]
ResidualInit = Literal["norm", "const"]
LN_EPS = 1e-5
LnEps = Annotated[Positive, BeforeValidator(lambda value: LN_EPS if value is None else value)]

TYPE_EMBEDDING_KEYS: ForeignKeys = {
    "use_econf_tebd": Unsupported("type embeddings from electron configurations", False),
}


@dataclass(frozen=True)
class ListRequest:
    """A neighbour list that a descriptor needs: its cutoff in Å and its capacity."""

    rcut: float
    sel: int | list[int] | str
    per_type: bool = False


@dataclass(frozen=True)
class Nesting:
    """The capacity under the key `outer` must exceed the one under `inner` by `margin` or more."""

    inner: str
    outer: str
    margin: int = 0


class DescriptorBase(Section):
    """The keys that all descriptors have."""

    place: ClassVar[str] = "model.descriptor"

    type: str  # declared here so that it is the first key of every descriptor
    precision: Precision = Field("float64", description='Type of the weights; "default" means float64.')
    trainable: bool = Field(True, description="False freezes the descriptor's weights.")
    seed: Count | None = Field(None, description="Seed of the initial weights.")
    exclude_types: TypePairs = Field([], description="Pairs of types that keep their slot but add nothing.")
    env_protection: NonNegative = Field(
        0.0, description="Added to each distance before dividing by it, in Å."
    )

    def neighbor_lists(self) -> dict[str, ListRequest]:
        """The lists in use, the main one first, under the dotted keys of their capacities."""
        raise NotImplementedError

    def nestings(self) -> list[Nesting]:
        """The order that the capacities must keep."""
        return []

    def problems(self) -> Problems:
        lists = self.neighbor_lists()
        for rule in self.nestings():
            inner, outer = lists[rule.inner].sel, lists[rule.outer].sel
            if isinstance(inner, int) and isinstance(outer, int) and inner + rule.margin > outer:
                bound = "be less than" if rule.margin else "not exceed"
                yield rule.inner, f"must {bound} {rule.outer} ({outer})"

    def deepmd_script(self) -> dict[str, Any]:
        script = super().deepmd_script()
        if self.seed is None:
            del script["seed"]
        return script


def fade_problems(section: Section, start: str, cutoff: str) -> Problems:
    """The switch needs a width: the key `start` must be below the key `cutoff`."""
    if getattr(section, start) >= getattr(section, cutoff):
        yield start, f"must be less than {cutoff} ({getattr(section, cutoff)})"


def axis_problems(axis_neuron: int, width: int, width_name: str) -> Problems:
    """The axis channels are the leading ones of a feature of `width` channels."""
    if axis_neuron > width:
        yield "axis_neuron", f"must not exceed {width_name} ({width})"
