"""The keys and checks that descriptors have in common, and how they declare their neighbour lists."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from dptrain.config.limits import MAX_CAPACITY, AtMost
from dptrain.config.marks import Changeable, FreeOnFinetune, InitOnly, Untraced
from dptrain.config.section import ForeignKeys, Problems, Section, Unsupported
from dptrain.config.values import (
    Activation,
    AutoSel,
    Capacity,
    Count,
    Cutoff,
    Expect,
    NonNegative,
    Positive,
    Precision,
    Seed,
    TypePairs,
    Width,
    Widths,
)

LN_EPS = 1e-5

TebdMode = Literal["concat", "strip"]
UpdateStyle = Literal["res_avg", "res_incr", "res_residual"]
ResidualInit = Literal["norm", "const"]
LnEps = Annotated[Positive, BeforeValidator(lambda value: LN_EPS if value is None else value)]
SelPerType = Annotated[
    list[Count] | AutoSel,
    Expect('a list of one integer per type, "auto" or "auto:RATIO"'),
    AtMost(MAX_CAPACITY),
]
ChargeAndSpin = Annotated[list[float], Field(min_length=2, max_length=2), Expect("a list of two numbers")]


def _summed(sel: Any) -> Any:
    """Add up a `sel` that is given for each type, for a descriptor that has one list for all."""
    with suppress(ValidationError):
        return sum(_COUNTS.validate_python(sel))
    return sel


_COUNTS = TypeAdapter(list[Count], config={"strict": True})
SelOfAll = Annotated[
    Capacity, BeforeValidator(_summed), Expect('an integer ≥ 1, a list to be summed, "auto" or "auto:RATIO"')
]

TYPE_EMBEDDING_KEYS: ForeignKeys = {
    "use_econf_tebd": Unsupported("type embeddings from electron configurations", False),
}


@dataclass(frozen=True)
class ListRequest:
    """A neighbour list that a descriptor needs.

    Attributes:
        rcut: The cutoff, in Å.
        sel: The capacity as the input gives it, which may be "auto" or "auto:RATIO".
        per_type: Whether each type of neighbour has a capacity of its own.
        slots_for_all: Whether "auto" gives slots even to a type that is never a neighbour.
        is_unlimited: Whether the list holds every neighbour, and the input has no key for its capacity.
    """

    rcut: float
    sel: int | list[int] | str
    per_type: bool = False
    slots_for_all: bool = False
    is_unlimited: bool = False


@dataclass(frozen=True)
class Nesting:
    """The capacity under the key `outer` must exceed the one under `inner` by `margin` or more."""

    inner: str
    outer: str
    margin: int = 0


class DescriptorBase(Section):
    """The keys that all descriptors have."""

    place: ClassVar[str] = "model.descriptor"
    has_vectors: ClassVar[bool] = False
    """Whether it gives each atom vectors that turn with the structure, as a dipole needs."""

    type: str  # declared here so that it is the first key of every descriptor
    precision: Annotated[Precision, FreeOnFinetune] = Field(
        "float64", description='Type of the weights; "default" means float64.'
    )
    trainable: Annotated[bool, Changeable] = Field(
        True, description="False freezes the descriptor's weights."
    )
    seed: Annotated[Seed | None, InitOnly, FreeOnFinetune, Untraced] = Field(
        None, description="Seed of the initial weights."
    )
    exclude_types: TypePairs = Field(
        [],
        description="Pairs of types that add nothing to the descriptor. Such neighbours still take up a "
        "slot.",
    )

    def neighbor_lists(self) -> dict[str, ListRequest]:
        """Return the lists in use, the main one first, under the dotted keys of their capacities."""
        raise NotImplementedError

    def nestings(self) -> list[Nesting]:
        """List the rules by which the capacity of one list must hold that of another."""
        return []

    def parts(self) -> dict[str, Self]:
        """Return the descriptors that this one joins, under the starts of their keys' paths."""
        return {"": self}

    def notices_far_neighbors(self) -> str | None:
        """Say what makes a neighbour beyond the cutoff count in DeePMD-kit, if it is given a slot."""
        return "exclude_types" if self.exclude_types else None

    def problems(self) -> Problems:
        lists = self.neighbor_lists()
        for key, request in lists.items():
            if isinstance(request.sel, list) and not any(request.sel):
                yield key, "must leave room for at least one neighbour"
        for rule in self.nestings():
            inner = lists[rule.inner].sel
            outer = lists[rule.outer].sel
            if isinstance(inner, int) and isinstance(outer, int) and inner + rule.margin > outer:
                bound = "be less than" if rule.margin else "not exceed"
                yield rule.inner, f"must {bound} {rule.outer} ({outer})"

    def deepmd_script(self) -> dict[str, Any]:
        script = super().deepmd_script()
        if self.seed is None:
            del script["seed"]
        return script


class EnvironmentDescriptor(DescriptorBase):
    """A descriptor that reads its neighbours through an environment matrix."""

    env_protection: NonNegative = Field(
        0.0, description="Added to each distance before dividing by it, in Å."
    )


class EmbeddingDescriptor(EnvironmentDescriptor):
    """A descriptor made from one embedding of each neighbour within one cutoff."""

    rcut: Cutoff = Field(6.0, description="Distance at which neighbours stop counting, in Å.")
    rcut_smth: NonNegative = Field(0.5, description="Distance at which neighbours begin to fade, in Å.")
    neuron: Widths = Field([10, 20, 40], description="Widths of the embedding net's layers.")
    activation_function: Activation = Field("tanh", description="Activation of the embedding net.")
    resnet_dt: bool = Field(False, description="Learn a scale for each layer that has a skip connection.")

    def problems(self) -> Problems:
        yield from super().problems()
        yield from fade_problems(self, "rcut_smth", "rcut")


class MomentDescriptor(EmbeddingDescriptor):
    """A descriptor that weights the embeddings by direction, and multiplies their sum by a part of itself."""

    aliases: ClassVar[dict[str, str]] = {"n_axis_neuron": "axis_neuron"}
    has_vectors: ClassVar[bool] = True

    axis_neuron: Width = Field(
        4,
        description="Number of leading channels of the embedding that enter one side of the descriptor's "
        "matrix product.",
    )
    type_one_side: bool = Field(False, description="The embedding ignores the centre's type.")

    def problems(self) -> Problems:
        yield from super().problems()
        yield from axis_problems(self.axis_neuron, self.neuron[-1], "the last width of neuron")


def fade_problems(section: Section, start: str, cutoff: str) -> Problems:
    """Require the key `start` to be below the key `cutoff`, since the switch needs a width."""
    if getattr(section, start) >= getattr(section, cutoff):
        yield start, f"must be less than {cutoff} ({getattr(section, cutoff)})"


def charge_spin_problems(default: list[float] | None) -> Problems:
    """Require `default_chg_spin` to be within the embeddings' tables."""
    if default is not None:
        charge, spin = map(int, default)
        if not (-100 <= charge <= 99 and 0 <= spin <= 99):
            yield "default_chg_spin", "needs a charge from -100 to 99 and a spin from 0 to 99"


def axis_problems(axis_neuron: int, width: int, width_name: str) -> Problems:
    """Require `axis_neuron` to fit in `width`, since it counts the leading channels of such a feature."""
    if axis_neuron > width:
        yield "axis_neuron", f"must not exceed {width_name} ({width})"
