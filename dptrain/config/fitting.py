"""Options of the net that turns an atom's descriptor into its energy."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dptrain.config.section import ForeignKeys, Inert, Problems, Section, Unsupported
from dptrain.config.values import Activation, Count, Expect, NonNegative, Numbers, Precision, Seed, Size

HiddenWidths = Annotated[list[Size], Expect("a list of integers ≥ 1")]
Trainable = Annotated[bool | list[bool], Expect("true, false or a list of them")]
AtomEnergies = Annotated[list[float | None], Expect("a list of one number or null per type")]


def _names_no_layer(names: Any) -> bool:
    return isinstance(names, list) and all(name is None for name in names)


class FittingConfig(Section):
    """The net from an atom's descriptor to its energy."""

    place: ClassVar[str] = "model.fitting_net"
    aliases: ClassVar[dict[str, str]] = {"n_neuron": "neuron"}
    foreign: ClassVar[ForeignKeys] = {
        "layer_name": Unsupported("sharing layers by name", is_off=_names_no_layer),
        **dict.fromkeys(("coord_norm", "type_fitting_net"), Inert("only DeePMD-kit 0 read it")),
    }
    other_types: ClassVar[tuple[str, ...]] = (
        *("dipole", "polar", "dos", "property", "population"),
        *("dpa4_ener", "sezm_ener"),
    )

    type: Literal["ener"] = Field("ener", description="The quantity that is fitted.")
    neuron: HiddenWidths = Field([120, 120, 120], description="Widths of the hidden layers.")
    activation_function: Activation = Field("tanh", description="Activation of the hidden layers.")
    resnet_dt: bool = Field(True, description="Learn a scale for each layer that has a skip connection.")
    precision: Precision = Field("float64", description='Type of the weights; "default" means float64.')
    trainable: Trainable = Field(
        True, description="False freezes weights; a list covers the output layer too."
    )
    seed: Seed | None = Field(None, description="Seed of the initial weights.")
    numb_fparam: Count = Field(0, description="Extra inputs per frame, read from fparam.npy.")
    default_fparam: Numbers | None = Field(None, description="Their values for frames that lack them.")
    numb_aparam: Count = Field(0, description="Extra inputs per atom, read from aparam.npy.")
    use_aparam_as_mask: bool = Field(False, description="Leave aparam out of the net's input.")
    dim_case_embd: Count = Field(0, description="Width of the stored vector that marks a multi-task branch.")
    atom_ener: AtomEnergies = Field(
        [],
        description="The energy of a lone atom of each type, in eV; null leaves a type free. "
        "See model.lone_atom_energies, which these numbers set.",
    )
    rcond: NonNegative | None = Field(None, description="Relative cut on singular values in the bias fit.")

    def problems(self) -> Problems:
        layers = len(self.neuron) + 1
        if isinstance(self.trainable, list) and len(self.trainable) != layers:
            yield "trainable", f"needs {layers} entries, one per hidden layer and one for the output layer"
        if self.default_fparam is not None and len(self.default_fparam) != self.numb_fparam:
            yield "default_fparam", f"needs as many entries as numb_fparam ({self.numb_fparam})"

    def deepmd_script(self) -> dict[str, Any]:
        script = super().deepmd_script()
        if self.seed is None:
            del script["seed"]
        return script
