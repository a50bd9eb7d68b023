"""Options of the DPA4 descriptor, which DeePMD-kit also calls SeZM."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from dptrain.config.descriptors.dpa4c import RadialBasisDescriptor
from dptrain.config.limits import MAX_DEGREE, MAX_ENVELOPE_EXPONENT, MAX_LAYERS, MAX_WIDTH, AtMost, MaxEntries
from dptrain.config.marks import Changeable
from dptrain.config.section import ForeignKeys, Inert, Problems, Unsupported
from dptrain.config.values import Activation, Count, Expect, Size, Width, WidthOrZero, lower_case

EPS = 1e-7

Depth = Annotated[Size, AtMost(MAX_LAYERS)]
Exponents = Annotated[
    list[Size],
    Field(min_length=2, max_length=2),
    Expect("a list of two integers ≥ 1"),
    AtMost(MAX_ENVELOPE_EXPONENT),
]
RadialWidths = Annotated[
    list[Count],
    Field(min_length=1),
    Expect("a list of one or more integers ≥ 0"),
    MaxEntries(MAX_LAYERS),
    AtMost(MAX_WIDTH),
]
FourFlags = Annotated[
    list[bool], Field(min_length=4, max_length=4), Expect("a list of four of true or false")
]
Branches = Annotated[
    list[Count],
    Field(min_length=3, max_length=3),
    BeforeValidator(lambda value: [value] * 3 if type(value) is int else value),
    Expect("an integer ≥ 0, or a list of three"),
    AtMost(MAX_WIDTH),
]


def _repeated_entry(value: Any) -> Any:
    """Return the entry of a list whose entries are all equal, and else None."""
    is_uniform = isinstance(value, list) and value and all(entry == value[0] for entry in value)
    return value[0] if is_uniform else None


def _exotic(feature: str, default: Any, *keys: str) -> ForeignKeys:
    """Refuse keys unless they have their default. That may also stand in each entry of a list."""
    rule = Unsupported(f"{feature} in DPA4", default, lambda value: _repeated_entry(value) == default)
    return dict.fromkeys(keys, rule)


class DPA4Config(RadialBasisDescriptor):
    """Equivariant message passing, in which each message is computed in the frame of its edge."""

    type_aliases: ClassVar[dict[str, str]] = dict.fromkeys(("DPA4", "SeZM", "sezm"), "dpa4")
    aliases: ClassVar[dict[str, str]] = {"so2_layers": "mixing_layers"}
    foreign: ClassVar[ForeignKeys] = {
        "sel": Inert("DPA4 keeps every neighbour", 256),
        "random_gamma": Inert("a roll about an edge changes no result", True),
        "l_schedule": Unsupported("degrees that differ between DPA4's blocks", None),
        **_exotic("orders other than 1", 1, "mmax"),
        "m_schedule": Unsupported(
            "orders other than 1 in DPA4", None, lambda value: _repeated_entry(value) == 1
        ),
        **_exotic("atoms of a higher degree than the messages", 0, "extra_node_l"),
        **_exotic("Cartesian products", False, "edge_cartesian"),
        **_exotic("Cartesian products", "none", "node_cartesian"),
        **_exotic("attention over the depth", "none", "so2_attn_res", "full_attn_res", "block_attn_res"),
        **_exotic("several heads of attention, or none,", 1, "n_atten_head"),
        **_exotic("further maps around the attention", False, "atten_f_mix", "atten_v_proj", "atten_o_proj"),
        **_exotic(
            "these grid products", False, "node_wise_s2", "node_wise_so3", "message_node_s2", "grid_mlp"
        ),
        **_exotic("these scales, norms and biases", False, "layer_scale", "so2_norm", "mlp_bias"),
        **_exotic("grids other than Lebedev's", True, "lebedev_quadrature"),
        **_exotic("nets without gates", True, "glu_activation"),
        **_exotic("other uses of the sphere's grid", [False, True], "s2_activation"),
        **_exotic("another guard against division by zero", EPS, "eps"),
    }

    type: Literal["dpa4"] = Field("dpa4", description="Selects this descriptor.")
    channels: Width = Field(64, description="Channels of each spherical coefficient of an atom.")
    lmax: Annotated[Size, AtMost(MAX_DEGREE)] = Field(
        3,
        description="Highest angular degree. An l_schedule whose entries are equal sets this and n_blocks.",
    )
    n_blocks: Depth = Field(3, description="Number of blocks, each with one round of messages.")
    env_exp: Exponents = Field(
        [7, 5], description="Exponents of the envelopes of the radial basis and of the edges' weights."
    )
    radial_mlp: RadialWidths = Field(
        [0], validate_default=True, description="Hidden widths of the radial net; 0 means channels."
    )
    edge_norm: bool = Field(
        True, description="Normalise within the radial net, the start of the atoms and the choice of a focus."
    )
    use_env_seed: bool = Field(True, description="Start each atom from its neighbours, not only its type.")
    mixing_layers: Depth = Field(4, description="Number of layers that a message passes in its edge's frame.")
    radial_so2_mode: Annotated[Literal["none", "degree", "degree_channel"], BeforeValidator(lower_case)] = (
        Field(
            "degree_channel",
            description="How the distance enters a message: as a factor (none), by mixing the degrees "
            "(degree), or by mixing them differently in each channel.",
        )
    )
    radial_so2_rank: WidthOrZero = Field(
        1, description="With degree_channel, the number of mixtures that the channels combine."
    )
    n_focus: Depth = Field(1, description="Number of stacks of mixing layers that run side by side.")
    focus_dim: WidthOrZero = Field(0, description="Channels of each such stack; 0 means channels.")
    message_node_so3: bool = Field(
        False, description="Add the product of an atom's summed messages with its own features."
    )
    ffn_blocks: Depth = Field(1, description="Number of feed-forward nets in a block.")
    ffn_neurons: WidthOrZero = Field(
        0,
        description="Hidden channels of those nets; 0 means 8/3 of channels, rounded up to a multiple of 32.",
    )
    ffn_so3_grid: bool = Field(
        False, description="Those nets multiply functions of a rotation, and not only of a direction."
    )
    kmax: Annotated[Count, AtMost(1)] = Field(
        1, description="Highest frequency of such functions along the roll."
    )
    grid_branch: Branches = Field(
        [0, 0, 0],
        description="With 1 as the last entry, the feed-forward nets mix their channels around the product. "
        "The second entry does the same for message_node_so3. More branches are refused.",
    )
    sandwich_norm: FourFlags = Field(
        [False, True, True, False],
        description="Whether to normalise before and after the messages, and before and after each "
        "feed-forward net.",
    )
    so3_readout: Annotated[Literal["none", "glu", "mlp"], BeforeValidator(lower_case)] = Field(
        "none",
        description="The last net reads the scalars (none), or the product of all degrees without (glu) or "
        "with (mlp) a mixing of channels around it.",
    )
    readout_layers: Depth = Field(1, description="Number of such last nets.")
    activation_function: Activation = Field("silu", description="Activation of the scalars.")
    use_amp: Annotated[bool, Changeable] = Field(
        True, description="On CUDA, train with the messages in bfloat16, if the precision is float32."
    )

    @classmethod
    def expand(cls, keys: dict[str, Any]) -> None:
        if (degree := _repeated_entry(keys.get("l_schedule"))) is not None:
            keys |= {"lmax": degree, "n_blocks": len(keys.pop("l_schedule"))}
        if keys.get("mmax", 1) is None:  # null means lmax here, and elsewhere the default
            keys["mmax"] = keys.get("lmax", cls.model_fields["lmax"].default)

    @field_validator("radial_mlp")
    @classmethod
    def _spell_out_widths(cls, widths: list[int], info: ValidationInfo) -> list[int]:
        """Give the widths as a `.dp` file has them, so that the two compare as equal."""
        return [width or info.data.get("channels", 0) for width in widths]

    def problems(self) -> Problems:
        yield from super().problems()
        if self.radial_so2_mode == "degree_channel" and self.radial_so2_rank == 0:
            yield (
                "radial_so2_rank",
                "dptrain does not support a full mixture for each channel; give 1 or more",
            )
        _, of_messages, of_nets = self.grid_branch
        if of_nets > 1 or (of_messages > 1 and self.message_node_so3):
            yield "grid_branch", "dptrain does not support more than one branch"
