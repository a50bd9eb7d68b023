"""Options of the fitting of a linear model, which adds up the energies of its parts."""

from itertools import zip_longest
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from dptrain.config.fitting.energy import FittingBase, GatedFittingConfig, PlainFittingConfig
from dptrain.config.limits import MAX_PARTS, MaxEntries
from dptrain.config.marks import Changeable, FreeOnFinetune, InitOnly, Untraced
from dptrain.config.section import Problems, Section, entries_at, select_by_type
from dptrain.config.values import Expect, Numbers, Text

EnergyNetConfig = PlainFittingConfig | GatedFittingConfig


def _select_net(raw: Any, info: ValidationInfo) -> Any:
    if raw is None:
        return None
    others = ("dipole", "polar", "dos", "property", *FittingBase.other_types)
    return select_by_type(raw, info, (PlainFittingConfig, GatedFittingConfig), others, default="ener")


Nets = Annotated[
    list[Annotated[EnergyNetConfig | None, BeforeValidator(_select_net)]],
    MaxEntries(MAX_PARTS),
    entries_at("model.fitting_net.nets"),
]
ModelFiles = Annotated[list[Text | None], Expect("a list of one path or null for each part")]


class LinearFittingConfig(Section):
    """The form in which dptrain keeps a `linear_ener` model: a net for each part of a hybrid descriptor."""

    place: ClassVar[str] = "model.fitting_net"
    # What other kinds of fitting have keys for.
    observable: ClassVar[None] = None
    reads_vectors: ClassVar[bool] = False
    loss_type: ClassVar[str] = "ener"
    atom_ener: ClassVar[list[float | None]] = []
    rcond: ClassVar[None] = None
    dim_case_embd: ClassVar[int] = 0
    use_aparam_as_mask: ClassVar[bool] = False

    type: Literal["linear"] = Field("linear", description="dptrain only. Selects this form.")
    nets: Nets = Field(description="The fitting net of each part, or null for a pair table.")
    weights: Annotated[Numbers, FreeOnFinetune] = Field(description="The factor of each part's energy.")
    model_files: Annotated[ModelFiles, InitOnly, FreeOnFinetune, Untraced] = Field(
        [], description="For each part, the file from which a new run takes its weights, or null."
    )
    trainable: Annotated[bool, Changeable] = Field(
        True, description="False freezes all nets, whatever their own keys say."
    )

    @property
    def present_nets(self) -> list[EnergyNetConfig]:
        return [net for net in self.nets if net is not None]

    @property
    def has_fresh_net(self) -> bool:
        """Whether any net does not come from a model's file."""
        return any(net is not None and file is None for net, file in zip_longest(self.nets, self.model_files))

    @property
    def precision(self) -> str:
        """The lowest precision of the nets."""
        return min((net.precision for net in self.present_nets), default="float64")

    @property
    def numb_fparam(self) -> int:
        return max((net.numb_fparam for net in self.present_nets), default=0)

    @property
    def numb_aparam(self) -> int:
        return max(self._aparam_widths(), default=0)

    @property
    def default_fparam(self) -> list[float] | None:
        return next((net.default_fparam for net in self.present_nets if net.numb_fparam), None)

    def problems(self) -> Problems:
        if not self.present_nets:
            yield "type", "needs a part that is no pair table"
        for key in ("weights", "model_files"):
            entries = getattr(self, key)
            if len(entries) != len(self.nets) and (entries or key == "weights"):
                yield key, f"needs {len(self.nets)} entries, one for each part"
        fparams = [(net.numb_fparam, net.default_fparam) for net in self.present_nets if net.numb_fparam]
        if any(each != fparams[0] for each in fparams) or len(self._aparam_widths()) > 1:
            yield "type", "the parts that read fparam or aparam need the same widths and default_fparam"

    def _aparam_widths(self) -> set[int]:
        return {net.numb_aparam for net in self.present_nets if not net.use_aparam_as_mask} - {0}
