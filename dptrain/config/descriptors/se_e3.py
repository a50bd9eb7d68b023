"""Options of the se_e3 and se_e3_tebd descriptors."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import (
    TYPE_EMBEDDING_KEYS,
    EmbeddingDescriptor,
    ListRequest,
    SelOfAll,
    SelPerType,
    TebdMode,
)
from dptrain.config.marks import InitOnly
from dptrain.config.section import ForeignKeys
from dptrain.config.values import Width

_NO_RADIAL_PART = (
    "Store no mean for the radial part of the environment matrix, which this descriptor never reads."
)


class SeE3Config(EmbeddingDescriptor):
    """The three-body descriptor, with an embedding net for each pair of neighbour types."""

    type_aliases: ClassVar[dict[str, str]] = dict.fromkeys(("se_at", "se_a_3be", "se_t"), "se_e3")

    type: Literal["se_e3"] = Field("se_e3", description="Selects this descriptor.")
    sel: SelPerType = Field("auto", description="Capacity for the neighbours of each type.")
    set_davg_zero: Annotated[bool, InitOnly] = Field(False, description=_NO_RADIAL_PART)

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel, per_type=True, slots_for_all=True)}

    def notices_far_neighbors(self) -> None:
        return None


class SeE3TebdConfig(EmbeddingDescriptor):
    """The three-body descriptor with a type embedding, and one embedding net for all types."""

    foreign: ClassVar[ForeignKeys] = TYPE_EMBEDDING_KEYS

    type: Literal["se_e3_tebd"] = Field("se_e3_tebd", description="Selects this descriptor.")
    sel: SelOfAll = Field("auto", description="Capacity for the neighbours of all types together.")
    set_davg_zero: Annotated[bool, InitOnly] = Field(True, description=_NO_RADIAL_PART)
    tebd_dim: Width = Field(8, description="Width of the type embedding.")
    tebd_input_mode: TebdMode = Field(
        "concat",
        description="With concat, the embeddings of the two neighbours' types are inputs of the embedding "
        "net. With strip, they pass through a second net, whose output scales the first net's.",
    )
    smooth: bool = Field(True, description="With strip, fade the type term at the cutoff.")
    use_tebd_bias: bool = Field(True, description="Give the type embedding a bias.")
    concat_output_tebd: bool = Field(True, description="Append the centre's type embedding to the output.")

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel)}

    def notices_far_neighbors(self) -> None:
        return None
