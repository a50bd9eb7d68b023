"""Options of the DPA4C descriptor, and those that DPA4 has too."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from dptrain.config.descriptors.base import ChargeAndSpin, DescriptorBase, ListRequest, charge_spin_problems
from dptrain.config.limits import MAX_CAPACITY
from dptrain.config.marks import Changeable, FreeOnFinetune, Untraced
from dptrain.config.section import Problems
from dptrain.config.values import Cutoff, Precision, Width, WidthOrZero, lower_case


class RadialBasisDescriptor(DescriptorBase):
    """A descriptor that expands each distance in a trained basis, and has no limit on the neighbours."""

    precision: Annotated[Precision, FreeOnFinetune] = Field("float32", description="Type of the weights.")
    rcut: Cutoff = Field(6.0, description="Distance at which neighbours stop counting, in Å.")
    basis_type: Annotated[Literal["bessel", "gaussian"], BeforeValidator(lower_case)] = Field(
        "bessel", description="The radial basis: sin(ωr)/r with trained ω, or Gaussians with trained centres."
    )
    n_radial: Width = Field(16, description="Number of functions in the radial basis.")
    add_chg_spin_ebd: bool = Field(False, description="Embed each frame's charge and spin.")
    default_chg_spin: Annotated[ChargeAndSpin | None, FreeOnFinetune, Untraced] = Field(
        None, description="Charge and spin of frames that lack them."
    )

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, MAX_CAPACITY, is_unlimited=True)}

    def problems(self) -> Problems:
        yield from super().problems()
        yield from charge_spin_problems(self.default_chg_spin)
        if self.default_chg_spin and not all(value.is_integer() for value in self.default_chg_spin):
            yield "default_chg_spin", "needs whole numbers"


class DPA4CConfig(RadialBasisDescriptor):
    """Invariants of one sum over the neighbours, with one radial net for all elements."""

    type_aliases: ClassVar[dict[str, str]] = {"DPA4C": "dpa4c"}

    type: Literal["dpa4c"] = Field("dpa4c", description="Selects this descriptor.")
    channels: Literal[8, 16, 32, 64, 128] = Field(32, description="Channels of degree 0.")
    lmax: Literal[2, 3, 4] = Field(2, description="Highest angular degree.")
    radial_modes: WidthOrZero = Field(
        0, description="Number of further radial profiles, which each pair of types mixes in its own way."
    )
    use_amp: Annotated[bool, Changeable] = Field(
        False, description="On CUDA, train with the radial net in bfloat16, unless a table replaces it."
    )
