"""Options of the DPA3 descriptor."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import (
    TYPE_EMBEDDING_KEYS,
    DescriptorBase,
    ListRequest,
    Nesting,
    ResidualInit,
    UpdateStyle,
    axis_problems,
    fade_problems,
)
from dptrain.config.findings import Findings, joined
from dptrain.config.limits import MAX_LAYERS, AtMost
from dptrain.config.marks import FreeOnFinetune, InitOnly, Untraced
from dptrain.config.section import ForeignKeys, Inert, Problems, Section
from dptrain.config.values import (
    Activation,
    Capacity,
    Count,
    Cutoff,
    Expect,
    NonNegative,
    Positive,
    Size,
    Width,
)

FIXED_STD = 0.3

ChargeAndSpin = Annotated[list[float], Field(min_length=2, max_length=2), Expect("a list of two numbers")]


class RepflowConfig(Section):
    """The layers that update features of atoms (n), edges (e) and angles (a)."""

    place: ClassVar[str] = "model.descriptor.repflow"
    aliases: ClassVar[dict[str, str]] = {
        "edge_use_dist": "edge_init_use_dist",
        "use_env_envelope": "use_exp_switch",
    }
    foreign: ClassVar[ForeignKeys] = {"optim_update": Inert("both settings give the same model", True)}
    folded: ClassVar[dict[str, str]] = {"skip_stat": f"True sets fix_stat_std to {FIXED_STD}."}

    e_rcut: Cutoff = Field(description="Cutoff of the edges, in Å.")
    e_rcut_smth: NonNegative = Field(description="Distance at which edges begin to fade, in Å.")
    e_sel: Capacity = Field(description="Capacity of the edge list.")
    a_rcut: Cutoff = Field(description="Cutoff of the edges that form angles, in Å; at most e_rcut.")
    a_rcut_smth: NonNegative = Field(description="Distance at which angles begin to fade, in Å.")
    a_sel: Capacity = Field(description="Capacity of the angle list; at most e_sel.")
    n_dim: Width = Field(128, description="Channels of an atom.")
    e_dim: Width = Field(64, description="Channels of an edge.")
    a_dim: Width = Field(64, description="Channels of an angle.")
    nlayers: Annotated[Size, AtMost(MAX_LAYERS)] = Field(6, description="Number of layers.")
    axis_neuron: Width = Field(4, description="Leading channels used in the symmetrised terms.")
    a_compress_rate: Count = Field(0, description="If c > 0, angles read a_dim/c channels of their atom.")
    a_compress_e_rate: Size = Field(1, description="They then read this times a_dim/2c channels of an edge.")
    a_compress_use_split: bool = Field(False, description="Take the leading channels instead of projecting.")
    n_multi_edge_message: Width = Field(1, description="Messages that an edge sends to its centre.")
    update_angle: bool = Field(True, description="Use angles.")
    update_style: UpdateStyle = Field("res_residual", description="How a feature and its updates are merged.")
    update_residual: Annotated[NonNegative, InitOnly] = Field(
        0.1, description="Initial size of the res_residual weights."
    )
    update_residual_init: Annotated[ResidualInit, InitOnly] = Field(
        "const", description="Draw those weights, or set all to it."
    )
    fix_stat_std: Annotated[NonNegative, InitOnly] = Field(
        FIXED_STD, description="Scale of the environment matrix; 0 takes it from the data."
    )
    smooth_edge_update: bool = Field(False, description="Keep the energy continuous at a_rcut.")
    edge_init_use_dist: bool = Field(
        False, description="Start edges from the distance, not from its inverse."
    )
    use_exp_switch: bool = Field(False, description="Fade by a double exponential instead of a polynomial.")
    use_dynamic_sel: bool = Field(False, description="Normalise sums by capacity / sel_reduce_factor.")
    sel_reduce_factor: Positive = Field(10.0, description="See use_dynamic_sel.")
    sequential_update: bool = Field(False, description="Each update in a layer reads the newest values.")

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        skip = keys.pop("skip_stat", False)
        if skip is True:
            keys["fix_stat_std"] = FIXED_STD
        elif skip is not False:
            findings.refuse(joined(cls.place, "skip_stat"), skip, "must be true or false")

    def problems(self) -> Problems:
        for start, cutoff in ("e_rcut_smth", "e_rcut"), ("a_rcut_smth", "a_rcut"):
            yield from fade_problems(self, start, cutoff)
            if self.use_exp_switch and getattr(self, start) == 0:
                yield start, "must be above 0 with use_exp_switch, which divides by it"
        if self.a_rcut > self.e_rcut:
            yield "a_rcut", f"must not exceed e_rcut ({self.e_rcut})"
        yield from axis_problems(self.axis_neuron, min(self.n_dim, self.e_dim), "n_dim or e_dim")
        if self.use_dynamic_sel and not self.smooth_edge_update:
            yield "use_dynamic_sel", "needs smooth_edge_update"
        if self.sequential_update and not (self.update_style == "res_residual" and self.update_angle):
            yield "sequential_update", 'needs update_angle and the update_style "res_residual"'
        if self.a_compress_rate:
            yield from self._compression_problems()

    def deepmd_script(self) -> dict[str, Any]:
        return super().deepmd_script() | {"skip_stat": False}

    def _compression_problems(self) -> Problems:
        half, remainder = divmod(self.a_dim, 2 * self.a_compress_rate)
        atom, edge = 2 * half, self.a_compress_e_rate * half
        if remainder:
            yield "a_compress_rate", f"twice this must divide a_dim ({self.a_dim})"
        elif self.update_angle and self.a_compress_use_split and (atom > self.n_dim or edge > self.e_dim):
            yield "a_compress_use_split", f"needs n_dim ≥ {atom} and e_dim ≥ {edge}, the channels it takes"


class DPA3Config(DescriptorBase):
    """Message passing between atoms, edges and angles."""

    foreign: ClassVar[ForeignKeys] = TYPE_EMBEDDING_KEYS | {
        "use_loc_mapping": Inert("both settings give the same model", True)
    }

    type: Literal["dpa3"] = Field("dpa3", description="Selects this descriptor.")
    repflow: RepflowConfig = Field(description="The message-passing layers.")
    activation_function: Activation = Field("silu", description="Activation of the layers.")
    concat_output_tebd: bool = Field(False, description="Append the centre's type embedding to the output.")
    add_chg_spin_ebd: bool = Field(False, description="Embed each frame's charge and spin.")
    default_chg_spin: Annotated[ChargeAndSpin | None, FreeOnFinetune, Untraced] = Field(
        None, description="Charge and spin of frames that lack them."
    )
    use_tebd_bias: bool = Field(False, description="Give the type embedding a bias.")

    def neighbor_lists(self) -> dict[str, ListRequest]:
        flow = self.repflow
        return {
            "repflow.e_sel": ListRequest(flow.e_rcut, flow.e_sel),
            "repflow.a_sel": ListRequest(flow.a_rcut, flow.a_sel),
        }

    def nestings(self) -> list[Nesting]:
        return [Nesting("repflow.a_sel", "repflow.e_sel")]

    def problems(self) -> Problems:
        yield from super().problems()
        if self.default_chg_spin is not None:
            charge, spin = map(int, self.default_chg_spin)
            if not (-100 <= charge <= 99 and 0 <= spin <= 99):
                yield "default_chg_spin", "needs a charge from -100 to 99 and a spin from 0 to 99"
