"""Options of the DPA3 descriptor."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dptrain.config.descriptors.base import (
    TYPE_EMBEDDING_KEYS,
    ChargeAndSpin,
    EnvironmentDescriptor,
    ListRequest,
    Nesting,
    ResidualInit,
    UpdateStyle,
    axis_problems,
    charge_spin_problems,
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
    NonNegative,
    Positive,
    Size,
    Width,
)

FIXED_STD = 0.3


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
    a_rcut: Cutoff = Field(
        description="Cutoff of the edges that form angles, in Å. It must not exceed e_rcut."
    )
    a_rcut_smth: NonNegative = Field(description="Distance at which angles begin to fade, in Å.")
    a_sel: Capacity = Field(
        description="Capacity of the list of edges that form angles. It must not exceed e_sel."
    )
    n_dim: Width = Field(128, description="Channels of an atom.")
    e_dim: Width = Field(64, description="Channels of an edge.")
    a_dim: Width = Field(64, description="Channels of an angle.")
    nlayers: Annotated[Size, AtMost(MAX_LAYERS)] = Field(6, description="Number of layers.")
    axis_neuron: Width = Field(4, description="Leading channels used in the symmetrised terms.")
    a_compress_rate: Count = Field(
        0,
        description="With a rate c above 0, an angle reads only a_dim/c channels of its atom. With 0, "
        "nothing is compressed.",
    )
    a_compress_e_rate: Size = Field(
        1,
        description="With a_compress_rate c above 0, an angle reads this number times a_dim/(2c) channels of "
        "each edge.",
    )
    a_compress_use_split: bool = Field(
        False, description="Compress by taking the leading channels, instead of by a linear projection."
    )
    n_multi_edge_message: Width = Field(1, description="Number of messages that an edge sends to its centre.")
    update_angle: bool = Field(
        True, description="Update the edges from the features of angles, and those features too."
    )
    update_style: UpdateStyle = Field("res_residual", description="How a feature and its updates are merged.")
    update_residual: Annotated[NonNegative, InitOnly] = Field(
        0.1, description='Initial size of the weights that update_style "res_residual" gives to the updates.'
    )
    update_residual_init: Annotated[ResidualInit, InitOnly] = Field(
        "const",
        description='How update_style "res_residual" starts its weights: "norm" draws them with the '
        'deviation update_residual, and "const" sets all to that value.',
    )
    fix_stat_std: Annotated[NonNegative, InitOnly] = Field(
        FIXED_STD,
        description="Standard deviation by which the environment matrix is divided. With 0 it is computed "
        "from the data.",
    )
    smooth_edge_update: bool = Field(False, description="Keep the energy continuous at a_rcut.")
    edge_init_use_dist: bool = Field(
        False, description="Start edges from the distance, not from its inverse."
    )
    use_exp_switch: bool = Field(False, description="Fade by a double exponential instead of a polynomial.")
    use_dynamic_sel: bool = Field(
        False,
        description="Normalise the sums over neighbours by capacity / sel_reduce_factor, and not by the "
        "capacity.",
    )
    sel_reduce_factor: Positive = Field(
        10.0,
        description="With use_dynamic_sel, the factor by which the capacities are reduced in the "
        "normalisation.",
    )
    sequential_update: bool = Field(False, description="Each update in a layer reads the newest values.")

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        skip = keys.pop("skip_stat", False)
        if skip is True:
            keys["fix_stat_std"] = FIXED_STD
        elif skip is not False:
            findings.refuse(joined(cls.place, "skip_stat"), skip, "must be true or false")

    def problems(self) -> Problems:
        for start, cutoff in [("e_rcut_smth", "e_rcut"), ("a_rcut_smth", "a_rcut")]:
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
        atom_channels = 2 * half
        edge_channels = self.a_compress_e_rate * half
        takes_too_many = atom_channels > self.n_dim or edge_channels > self.e_dim
        if remainder:
            yield "a_compress_rate", f"twice this must divide a_dim ({self.a_dim})"
        elif self.update_angle and self.a_compress_use_split and takes_too_many:
            reason = f"needs n_dim ≥ {atom_channels} and e_dim ≥ {edge_channels}, the channels it takes"
            yield "a_compress_use_split", reason


class DPA3Config(EnvironmentDescriptor):
    """Message passing between atoms, edges and angles."""

    foreign: ClassVar[ForeignKeys] = TYPE_EMBEDDING_KEYS | {
        "use_loc_mapping": Inert("both settings give the same model", True)
    }
    has_vectors: ClassVar[bool] = True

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
        repflow = self.repflow
        return {
            "repflow.e_sel": ListRequest(repflow.e_rcut, repflow.e_sel),
            "repflow.a_sel": ListRequest(repflow.a_rcut, repflow.a_sel),
        }

    def notices_far_neighbors(self) -> str | None:
        return "use_exp_switch" if self.repflow.use_exp_switch else None

    def nestings(self) -> list[Nesting]:
        return [Nesting("repflow.a_sel", "repflow.e_sel")]

    def problems(self) -> Problems:
        yield from super().problems()
        yield from charge_spin_problems(self.default_chg_spin)
