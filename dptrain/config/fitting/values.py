"""Options of the fitting nets that give a dipole, a polarisability, a density of states or a property."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field

from dptrain.config.fitting.energy import GatedWidths, PlainNetConfig, gated_width
from dptrain.config.marks import FreeOnFinetune, Untraced
from dptrain.config.section import Problems
from dptrain.config.values import Count, Expect, Positive, Width
from dptrain.targets import DIPOLE, DOS, POLARIZABILITY, PROPERTY, Observable

SelectedTypes = Annotated[list[Count] | Count, Expect("a type index or a list of them")]
Scale = Annotated[
    Positive | list[Positive],
    Expect("a number > 0 or a list of one per type"),
    # A file has a list in any case, and has to compare as equal to the input.
    AfterValidator(lambda scale: scale[0] if isinstance(scale, list) and len(set(scale)) == 1 else scale),
]
PropertyName = Annotated[
    str, Field(pattern=r"^\w[\w.+-]{0,99}$"), Expect("a name of letters, digits and the signs _ . + -")
]

# Data has files or keys of these names for other things.
_TAKEN_NAMES = {
    *("coord", "box", "fparam", "aparam", "charge_spin", "real_atom_types", "source_frame", "descriptor"),
    *("lattice", "properties", "pbc", "labels", "origin", "force", "virial", "stress", "weight"),
}


class ValueFittingConfig(PlainNetConfig):
    """A net that gives each atom another value than an energy."""

    deepmd_lacks: ClassVar[tuple[str, ...]] = ()
    """The keys that DeePMD-kit does not take in this section, beside those that only its energy nets have."""

    @property
    def observable(self) -> Observable:
        raise NotImplementedError

    def problems(self) -> Problems:
        yield from super().problems()
        if self.atom_ener:
            yield "atom_ener", "is for energy models"

    def deepmd_script(self) -> dict[str, Any]:
        left_out = {"atom_ener", "use_aparam_as_mask", *self.foreign, *self.deepmd_lacks}
        return {key: value for key, value in super().deepmd_script().items() if key not in left_out}


class TensorFittingConfig(ValueFittingConfig):
    """A net whose outputs weight the vectors that the descriptor gives each atom."""

    reads_vectors: ClassVar[bool] = True
    loss_type: ClassVar[str] = "tensor"
    deepmd_lacks: ClassVar[tuple[str, ...]] = ("trainable", "rcond")

    sel_type: Annotated[SelectedTypes | None, FreeOnFinetune, Untraced] = Field(
        None,
        exclude=True,  # a stored model has atom_exclude_types
        description="The types whose atoms have a tensor. All others are added to model.atom_exclude_types.",
    )


class DipoleFittingConfig(TensorFittingConfig):
    """A vector for each atom, such as the way to its Wannier centroid."""

    aliases: ClassVar[dict[str, str]] = TensorFittingConfig.aliases | {"dipole_type": "sel_type"}

    type: Literal["dipole"] = Field("dipole", description="Selects this net.")

    @property
    def observable(self) -> Observable:
        return DIPOLE


class PolarFittingConfig(TensorFittingConfig):
    """A symmetric 3 × 3 tensor for each atom."""

    aliases: ClassVar[dict[str, str]] = TensorFittingConfig.aliases | {"pol_type": "sel_type"}

    type: Literal["polar"] = Field("polar", description="Selects this net.")
    fit_diag: bool = Field(
        True, description="Weight each of the descriptor's vectors, and not each pair of them."
    )
    scale: Annotated[Scale, Untraced] = Field(1.0, description="A factor on the tensors of each type.")
    shift_diag: bool = Field(True, description="Add the data's mean of the diagonal to that of each tensor.")

    @property
    def observable(self) -> Observable:
        return POLARIZABILITY


class DosFittingConfig(ValueFittingConfig):
    """A density of states for each atom, on a grid of energies."""

    loss_type: ClassVar[str] = "dos"

    type: Literal["dos"] = Field("dos", description="Selects this net.")
    numb_dos: Width = Field(300, description="Number of points of the grid.")

    @property
    def observable(self) -> Observable:
        return DOS.with_width(self.numb_dos)


class PropertyFittingConfig(ValueFittingConfig):
    """Any numbers that belong to a whole frame, such as its band gap."""

    loss_type: ClassVar[str] = "property"
    deepmd_lacks: ClassVar[tuple[str, ...]] = ("rcond",)

    type: Literal["property"] = Field("property", description="Selects this net.")
    neuron: GatedWidths = Field(
        [120, 120, 120],
        description="Widths of the hidden layers. With DPA4, 0 means 8/3 of the net's input, rounded up to a "
        "multiple of 32.",
    )
    property_name: Annotated[PropertyName, FreeOnFinetune, Untraced] = Field(
        description="The name of the label: that of its .npy file, or of its key in XYZ."
    )
    task_dim: Width = Field(1, description="Number of values for each frame.")
    intensive: bool = Field(False, description="A frame has the mean of its atoms' values, not their sum.")
    distinguish_types: bool = Field(True, description="Give each type a bias of its own.")

    @property
    def observable(self) -> Observable:
        named = PROPERTY.with_width(self.task_dim).with_key(self.property_name)
        return named._replace(is_averaged=self.intensive)

    def problems(self) -> Problems:
        yield from super().problems()
        if self.property_name.lower() in _TAKEN_NAMES or self.property_name.startswith("atom_"):
            yield "property_name", "has another meaning in data; rename the label"

    def with_widths(self, channels: int) -> Self:
        """Return the options with a number for each automatic width, given the width of the descriptor."""
        n_in = self.input_width(channels) + self.dim_case_embd
        return self.model_copy(update={"neuron": [width or gated_width(n_in) for width in self.neuron]})
