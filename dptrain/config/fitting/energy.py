"""The keys that all fitting nets have, and the options of those that give an energy."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from dptrain.config.limits import MAX_LAYERS, MAX_WIDTH, AtMost, MaxEntries
from dptrain.config.marks import Changeable, FreeOnFinetune, InitOnly, Untraced
from dptrain.config.section import ForeignKeys, Inert, Problems, Section, Unsupported
from dptrain.config.values import (
    Activation,
    Count,
    Expect,
    NonNegative,
    Numbers,
    Precision,
    Seed,
    Size,
    WidthOrZero,
)
from dptrain.targets import Observable

HiddenWidths = Annotated[
    list[Size], Expect("a list of integers ≥ 1"), MaxEntries(MAX_LAYERS), AtMost(MAX_WIDTH)
]
Trainable = Annotated[bool | list[bool], Expect("true, false or a list of them")]
AtomEnergies = Annotated[list[float | None], Expect("a list of one number or null per type")]
GatedWidths = Annotated[
    list[Count], Expect("a list of integers ≥ 0"), MaxEntries(MAX_LAYERS), AtMost(MAX_WIDTH)
]


def gated_width(n_in: int) -> int:
    """Return the usual width of a gated layer: 8/3 of its input, rounded up to a multiple of 32."""
    return 32 * math.ceil(n_in / 12)


def _names_no_layer(names: Any) -> bool:
    return isinstance(names, list) and all(name is None for name in names)


class FittingBase(Section):
    """The keys that all fitting nets have."""

    place: ClassVar[str] = "model.fitting_net"
    aliases: ClassVar[dict[str, str]] = {"n_neuron": "neuron"}
    foreign: ClassVar[ForeignKeys] = {
        "layer_name": Unsupported("sharing layers by name", is_off=_names_no_layer),
        **dict.fromkeys(("coord_norm", "type_fitting_net"), Inert("only DeePMD-kit 0 read it")),
    }
    other_types: ClassVar[tuple[str, ...]] = ("population",)
    reads_vectors: ClassVar[bool] = False
    """Whether it needs a descriptor that `has_vectors`."""
    loss_type: ClassVar[str] = "ener"

    type: str  # declared here so that it is the first key
    neuron: GatedWidths  # each kind of net declares it again
    precision: str  # likewise
    trainable: Annotated[Trainable, Changeable] = Field(
        True,
        description="False freezes the net's weights. A list has an entry for each hidden layer, and one for "
        "the output layer.",
    )
    seed: Annotated[Seed | None, InitOnly, FreeOnFinetune, Untraced] = Field(
        None, description="Seed of the initial weights."
    )
    numb_fparam: WidthOrZero = Field(
        0, description="Number of extra inputs for each frame, which are read from fparam.npy."
    )
    default_fparam: Annotated[Numbers | None, FreeOnFinetune, Untraced] = Field(
        None, description="The values of fparam for frames that lack them."
    )
    numb_aparam: WidthOrZero = Field(
        0, description="Number of extra inputs for each atom, which are read from aparam.npy."
    )
    use_aparam_as_mask: bool = Field(False, description="Leave aparam out of the net's input.")
    dim_case_embd: WidthOrZero = Field(
        0, description="Width of the stored vector that marks a multi-task branch."
    )
    atom_ener: AtomEnergies = Field(
        [],
        description="The energy of a lone atom of each type, in eV. Null leaves a type free. These numbers "
        "set model.lone_atom_energies, unless that is given.",
    )
    rcond: Annotated[NonNegative | None, InitOnly, FreeOnFinetune, Untraced] = Field(
        None,
        description="The fit of the energy bias ignores singular values below this share of the largest one.",
    )

    @property
    def observable(self) -> Observable | None:
        """What the model gives, if that is not an energy."""
        return None

    def input_width(self, channels: int) -> int:
        """Return the width of the net's input, given that of the descriptor."""
        return channels + self.numb_fparam + (0 if self.use_aparam_as_mask else self.numb_aparam)

    def problems(self) -> Problems:
        n_layers = len(self.neuron) + 1
        if isinstance(self.trainable, list) and len(self.trainable) != n_layers:
            yield "trainable", f"needs {n_layers} entries, one per hidden layer and one for the output layer"
        if self.default_fparam is not None and len(self.default_fparam) != self.numb_fparam:
            yield "default_fparam", f"needs as many entries as numb_fparam ({self.numb_fparam})"

    def deepmd_script(self) -> dict[str, Any]:
        script = super().deepmd_script()
        if self.seed is None:
            del script["seed"]
        return script


class PlainNetConfig(FittingBase):
    """A net with skip connections."""

    neuron: HiddenWidths = Field([120, 120, 120], description="Widths of the hidden layers.")
    activation_function: Activation = Field("tanh", description="Activation of the hidden layers.")
    resnet_dt: bool = Field(True, description="Learn a scale for each layer that has a skip connection.")
    precision: Annotated[Precision, FreeOnFinetune] = Field(
        "float64", description='Type of the weights; "default" means float64.'
    )


class PlainFittingConfig(PlainNetConfig):
    """The net for the energy, with all descriptors but DPA4."""

    type: Literal["ener"] = Field("ener", description="The quantity that is fitted.")


class GatedFittingConfig(FittingBase):
    """The fitting net of DPA4, whose hidden layers are gated."""

    type_aliases: ClassVar[dict[str, str]] = {"sezm_ener": "dpa4_ener"}
    foreign: ClassVar[ForeignKeys] = FittingBase.foreign | {
        "resnet_dt": Inert("this net has no skip connections", False)
    }

    type: Literal["dpa4_ener"] = Field(
        "dpa4_ener", description="Selects this net. It is the default if model.type is dpa4."
    )
    neuron: GatedWidths = Field(
        [0],
        description="Widths of the hidden layers. 0 means 8/3 of the net's input, rounded up to a multiple "
        "of 32.",
    )
    activation_function: Activation = Field("silu", description="Activation of the gates.")
    precision: Annotated[Precision, FreeOnFinetune] = Field("float32", description="Type of the weights.")
    case_film_embd: bool = Field(
        False,
        description="Let the vector of a multi-task branch scale and shift each layer, not join the input.",
    )

    @property
    def modulates(self) -> bool:
        """Whether the case embedding scales and shifts the layers."""
        return self.case_film_embd and self.dim_case_embd > 0

    def problems(self) -> Problems:
        yield from super().problems()
        if isinstance(self.trainable, list) and len(set(self.trainable)) > 1:
            yield "trainable", "must be the same for all layers of this net"

    def with_widths(self, channels: int) -> Self:
        """Return the options with a number for each automatic width, given the width of the descriptor."""
        n_in = self.input_width(channels) + (0 if self.case_film_embd else self.dim_case_embd)
        return self.model_copy(update={"neuron": [width or gated_width(n_in) for width in self.neuron]})
