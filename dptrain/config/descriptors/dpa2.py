"""Options of the DPA2 descriptor."""

from itertools import permutations
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import (
    LN_EPS,
    TYPE_EMBEDDING_KEYS,
    EnvironmentDescriptor,
    ListRequest,
    LnEps,
    Nesting,
    ResidualInit,
    TebdMode,
    UpdateStyle,
    axis_problems,
    fade_problems,
)
from dptrain.config.limits import MAX_LAYERS, AtMost
from dptrain.config.marks import Changeable, InitOnly
from dptrain.config.section import ForeignKeys, Problems, Section
from dptrain.config.values import Activation, Capacity, Cutoff, NonNegative, Size, Width, Widths


class RepinitConfig(Section):
    """The block that makes the first per-atom features, on the main neighbour list."""

    place: ClassVar[str] = "model.descriptor.repinit"

    rcut: Cutoff = Field(description="Cutoff of the main list, in Å.")
    rcut_smth: NonNegative = Field(description="Distance at which neighbours begin to fade, in Å.")
    nsel: Capacity = Field(description="Capacity of the main list.")
    neuron: Widths = Field([25, 50, 100], description="Widths of the embedding net's layers.")
    axis_neuron: Width = Field(
        16,
        description="Number of leading channels of the embedding that enter one side of the matrix product.",
    )
    tebd_dim: Width = Field(8, description="Width of the type embedding.")
    tebd_input_mode: TebdMode = Field("concat", description="How types enter the embedding, as in DPA1.")
    set_davg_zero: Annotated[bool, InitOnly] = Field(
        True, description="Do not subtract the mean from the environment matrix."
    )
    activation_function: Activation = Field("tanh", description="Activation of the embedding nets.")
    type_one_side: bool = Field(False, description="The two-body embedding ignores the centre's type.")
    resnet_dt: bool = Field(False, description="Learn a scale for each layer that has a skip connection.")
    use_three_body: bool = Field(False, description="Add features from pairs of neighbours.")
    three_body_neuron: Widths = Field([2, 4, 8], description="Widths of the three-body net's layers.")
    three_body_rcut: Cutoff = Field(4.0, description="Cutoff of the three-body list, in Å.")
    three_body_rcut_smth: NonNegative = Field(
        0.5, description="Distance at which neighbours in the three-body list begin to fade, in Å."
    )
    three_body_sel: Capacity = Field(40, description="Capacity of the three-body list.")

    def problems(self) -> Problems:
        yield from fade_problems(self, "rcut_smth", "rcut")
        yield from axis_problems(self.axis_neuron, self.neuron[-1], "the last width of neuron")
        if self.use_three_body:
            yield from fade_problems(self, "three_body_rcut_smth", "three_body_rcut")
            if self.three_body_rcut > self.rcut:
                yield "three_body_rcut", f"must not exceed rcut ({self.rcut})"


class RepformerConfig(Section):
    """The layers that refine features of atoms (g1) and of edges (g2), on a shorter list."""

    place: ClassVar[str] = "model.descriptor.repformer"

    rcut: Cutoff = Field(description="Cutoff of this list, in Å. It must be less than repinit.rcut.")
    rcut_smth: NonNegative = Field(description="Distance at which neighbours begin to fade, in Å.")
    nsel: Capacity = Field(description="Capacity of this list. It must be less than repinit.nsel.")
    nlayers: Annotated[Size, AtMost(MAX_LAYERS)] = Field(3, description="Number of layers.")
    g1_dim: Width = Field(128, description="Channels of an atom.")
    g2_dim: Width = Field(16, description="Channels of an edge.")
    axis_neuron: Width = Field(4, description="Leading channels used in the symmetrised terms.")
    direct_dist: bool = Field(False, description="Start edges from the distance, not from its inverse.")
    update_g1_has_conv: bool = Field(True, description="Update atoms by a convolution over neighbours.")
    update_g1_has_drrd: bool = Field(True, description="Update atoms by the symmetrised neighbour features.")
    update_g1_has_grrg: bool = Field(True, description="Update atoms by the symmetrised edge features.")
    update_g1_has_attn: bool = Field(True, description="Update atoms by attention over neighbours.")
    update_g2_has_g1g1: bool = Field(True, description="Update edges by the product of their two atoms.")
    update_g2_has_attn: bool = Field(True, description="Update edges by attention among one centre's edges.")
    use_sqrt_nnei: bool = Field(
        True,
        description="Divide the symmetrised sums by the square root of the neighbour count, and not by the "
        "count.",
    )
    g1_out_conv: bool = Field(
        True,
        description="Make the convolution a separate update of the atoms, and not an input of their joint "
        "update.",
    )
    g1_out_mlp: bool = Field(
        True,
        description="Make an atom's own features a separate update, and not an input of its joint update.",
    )
    update_h2: bool = Field(False, description="Update the edges' direction vectors too.")
    attn1_hidden: Width = Field(64, description="Width of a head of the atoms' attention.")
    attn1_nhead: Width = Field(4, description="Heads of the atoms' attention.")
    attn2_hidden: Width = Field(16, description="Width of a head of the edges' attention.")
    attn2_nhead: Width = Field(4, description="Heads of the edges' attention.")
    attn2_has_gate: bool = Field(
        False,
        description="Multiply the logits of the edges' attention by the dot product of the two edges' "
        "directions.",
    )
    activation_function: Activation = Field("tanh", description="Activation of the layers.")
    update_style: UpdateStyle = Field("res_avg", description="How a feature and its updates are merged.")
    update_residual: Annotated[NonNegative, InitOnly] = Field(
        0.001,
        description='Initial size of the weights that update_style "res_residual" gives to the updates.',
    )
    update_residual_init: Annotated[ResidualInit, InitOnly] = Field(
        "norm",
        description='How update_style "res_residual" starts its weights: "norm" draws them with the '
        'deviation update_residual, and "const" sets all to that value.',
    )
    set_davg_zero: Annotated[bool, InitOnly] = Field(
        True, description="Do not subtract the mean from the environment matrix."
    )
    trainable_ln: Annotated[bool, Changeable] = Field(
        True, description="Learn the scale and shift of the layer norms."
    )
    ln_eps: LnEps = Field(LN_EPS, description="Added to the variance in the layer norms.")

    def problems(self) -> Problems:
        yield from fade_problems(self, "rcut_smth", "rcut")
        if self.update_g1_has_grrg:
            yield from axis_problems(self.axis_neuron, self.g2_dim, "g2_dim")
        if self.update_g1_has_drrd:
            yield from axis_problems(self.axis_neuron, self.g1_dim, "g1_dim")
        joint_conv = self.update_g1_has_conv and not self.g1_out_conv
        if self.g1_out_mlp and not (joint_conv or self.update_g1_has_grrg or self.update_g1_has_drrd):
            yield "g1_out_mlp", "leaves the atoms' joint update no input; turn on update_g1_has_grrg or _drrd"


class DPA2Config(EnvironmentDescriptor):
    """A DPA1-like first block, followed by layers that pass messages between atoms."""

    aliases: ClassVar[dict[str, str]] = {"repformer_add_type_ebd_to_seq": "add_tebd_to_repinit_out"}
    has_vectors: ClassVar[bool] = True
    foreign: ClassVar[ForeignKeys] = TYPE_EMBEDDING_KEYS

    type: Literal["dpa2"] = Field("dpa2", description="Selects this descriptor.")
    repinit: RepinitConfig = Field(description="The first block.")
    repformer: RepformerConfig = Field(description="The message-passing layers.")
    smooth: bool = Field(True, description="Fade every term at its cutoff.")
    concat_output_tebd: bool = Field(True, description="Append the centre's type embedding to the output.")
    add_tebd_to_repinit_out: bool = Field(False, description="Add the type embedding to repinit's output.")
    use_tebd_bias: bool = Field(False, description="Give the type embedding a bias.")

    def neighbor_lists(self) -> dict[str, ListRequest]:
        repinit = self.repinit
        lists = {
            "repinit.nsel": ListRequest(repinit.rcut, repinit.nsel),
            "repformer.nsel": ListRequest(self.repformer.rcut, self.repformer.nsel),
        }
        if repinit.use_three_body:
            lists["repinit.three_body_sel"] = ListRequest(repinit.three_body_rcut, repinit.three_body_sel)
        return lists

    def notices_far_neighbors(self) -> None:
        return None

    def nestings(self) -> list[Nesting]:
        lists = self.neighbor_lists()
        rules = []
        for inner, outer in permutations(lists, 2):
            if lists[inner].rcut < lists[outer].rcut:
                must_be_smaller = inner == "repformer.nsel" and outer == "repinit.nsel"
                rules.append(Nesting(inner, outer, margin=1 if must_be_smaller else 0))
        return rules

    def problems(self) -> Problems:
        if self.repformer.rcut >= self.repinit.rcut:
            yield "repformer.rcut", f"must be less than repinit.rcut ({self.repinit.rcut})"
        else:
            yield from super().problems()
