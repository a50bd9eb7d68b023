"""Options of the se_e2_a descriptor, most of which DPA1 shares."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import DescriptorBase, ListRequest, axis_problems, fade_problems
from dptrain.config.section import Problems
from dptrain.config.values import Activation, AutoSel, Count, Expect, NonNegative, Positive, Size, Widths

SelPerType = Annotated[
    list[Count] | AutoSel, Expect('a list of one integer per type, "auto" or "auto:RATIO"')
]


class EmbeddingDescriptor(DescriptorBase):
    """A descriptor made from one embedding of each neighbour within one cutoff."""

    aliases: ClassVar[dict[str, str]] = {"n_axis_neuron": "axis_neuron"}

    rcut: Positive = Field(6.0, description="Distance at which neighbours stop counting, in Å.")
    rcut_smth: NonNegative = Field(0.5, description="Distance at which they begin to fade, in Å.")
    neuron: Widths = Field([10, 20, 40], description="Widths of the embedding net's layers.")
    axis_neuron: Size = Field(4, description="Leading channels used on one side of the descriptor's product.")
    activation_function: Activation = Field("tanh", description="Activation of the embedding net.")
    resnet_dt: bool = Field(False, description="Learn a scale for each layer that has a skip connection.")
    type_one_side: bool = Field(False, description="The embedding ignores the centre's type.")

    def problems(self) -> Problems:
        yield from super().problems()
        yield from fade_problems(self, "rcut_smth", "rcut")
        yield from axis_problems(self.axis_neuron, self.neuron[-1], "the last width of neuron")


class SeE2AConfig(EmbeddingDescriptor):
    """The two-body smooth descriptor, with separate embedding and fitting nets for the types."""

    type_aliases: ClassVar[dict[str, str]] = {"se_a": "se_e2_a"}

    type: Literal["se_e2_a"] = Field("se_e2_a", description="Selects this descriptor.")
    sel: SelPerType = Field("auto", description="Capacity for the neighbours of each type.")
    set_davg_zero: bool = Field(False, description="Do not subtract the mean from the environment matrix.")

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel, per_type=True)}

    def problems(self) -> Problems:
        yield from super().problems()
        if isinstance(self.sel, list) and not any(self.sel):
            yield "sel", "must leave room for at least one neighbour"
