"""Options of the se_e2_a and se_e2_r descriptors."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import EmbeddingDescriptor, ListRequest, MomentDescriptor, SelPerType
from dptrain.config.marks import InitOnly
from dptrain.config.section import ForeignKeys, Inert


class SeE2AConfig(MomentDescriptor):
    """The two-body smooth descriptor, with separate embedding and fitting nets for the types."""

    type_aliases: ClassVar[dict[str, str]] = {"se_a": "se_e2_a"}

    type: Literal["se_e2_a"] = Field("se_e2_a", description="Selects this descriptor.")
    sel: SelPerType = Field("auto", description="Capacity for the neighbours of each type.")
    set_davg_zero: Annotated[bool, InitOnly] = Field(
        False, description="Do not subtract the mean from the environment matrix."
    )

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel, per_type=True)}


class SeE2RConfig(EmbeddingDescriptor):
    """The radial descriptor, which sees only distances, with separate nets for the types."""

    type_aliases: ClassVar[dict[str, str]] = {"se_r": "se_e2_r"}
    foreign: ClassVar[ForeignKeys] = {
        "type_one_side": Inert("se_e2_r has a net for each neighbour type, as with `dp --pt`", True)
    }

    type: Literal["se_e2_r"] = Field("se_e2_r", description="Selects this descriptor.")
    sel: SelPerType = Field("auto", description="Capacity for the neighbours of each type.")
    set_davg_zero: Annotated[bool, InitOnly] = Field(
        False, description="Do not subtract the mean from the environment matrix."
    )

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel, per_type=True, slots_for_all=True)}
