"""Options of the hybrid descriptor, which joins others, and of a pair table as one of its parts."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationInfo

from dptrain.config.descriptors.base import ListRequest, Nesting, SelOfAll
from dptrain.config.descriptors.dpa1 import DPA1Config
from dptrain.config.descriptors.dpa2 import DPA2Config
from dptrain.config.descriptors.dpa3 import DPA3Config
from dptrain.config.descriptors.dpa4 import DPA4Config
from dptrain.config.descriptors.dpa4c import DPA4CConfig
from dptrain.config.descriptors.se_e2 import SeE2AConfig, SeE2RConfig
from dptrain.config.descriptors.se_e3 import SeE3Config, SeE3TebdConfig
from dptrain.config.limits import MAX_PARTS, MaxEntries
from dptrain.config.marks import Changeable, FreeOnFinetune, InitOnly, Untraced
from dptrain.config.section import Problems, Section, entries_at, select_by_type
from dptrain.config.values import Cutoff, Text

SingleDescriptorConfig = (
    SeE2AConfig
    | SeE2RConfig
    | SeE3Config
    | SeE3TebdConfig
    | DPA1Config
    | DPA2Config
    | DPA3Config
    | DPA4Config
    | DPA4CConfig
)

# The descriptors that DeePMD-kit has and dptrain lacks.
OTHER_DESCRIPTORS = ("loc_frame", "se_a_mask", "se_a_tpe", "se_a_ebd", "se_a_ebd_v2", "se_a_tpe_v2")


class PairTableConfig(Section):
    """Tabulated energies of pairs of atoms, as a part of a linear model."""

    place: ClassVar[str] = "model.models"
    # What other parts have keys for.
    precision: ClassVar[str] = "float64"
    trainable: ClassVar[bool] = False
    seed: ClassVar[None] = None
    exclude_types: ClassVar[list[list[int]]] = []
    has_vectors: ClassVar[bool] = False

    type: Literal["pairtab"] = Field("pairtab", description="Selects a pair table.")
    tab_file: Annotated[Text, InitOnly, FreeOnFinetune, Untraced] = Field(
        description="The table: evenly spaced distances in Å, and a column of energies in eV for each pair "
        "of types, in the order 0-0, 0-1, ..., 1-1, ...."
    )
    rcut: Cutoff = Field(description="Distance at which pairs stop counting, in Å.")
    sel: SelOfAll = Field(description="Capacity for the neighbours of all types together.")

    def neighbor_lists(self) -> dict[str, ListRequest]:
        return {"sel": ListRequest(self.rcut, self.sel)}

    def nestings(self) -> list[Nesting]:
        return []


PartConfig = SingleDescriptorConfig | PairTableConfig


def _select_part(raw: Any, info: ValidationInfo) -> Any:
    return select_by_type(raw, info, get_args(PartConfig), OTHER_DESCRIPTORS, default=None)


Parts = Annotated[
    list[Annotated[PartConfig, BeforeValidator(_select_part)]],
    Field(min_length=1),
    MaxEntries(MAX_PARTS),
    entries_at("model.descriptor.list"),
]
_Nestings = list[Nesting]


def cutoff_of(part: PartConfig) -> float:
    """Return the cutoff of a part's longest list, in Å."""
    return max(request.rcut for request in part.neighbor_lists().values())


class HybridConfig(Section):
    """The outputs of several descriptors, side by side. Each has its own cutoff and its own keys."""

    place: ClassVar[str] = "model.descriptor"
    exclude_types: ClassVar[list[list[int]]] = []  # each part has its own

    type: Literal["hybrid"] = Field("hybrid", description="Selects this descriptor.")
    list: Parts = Field(description="The descriptors. None of them may be a hybrid, DPA4 or DPA4C.")
    trainable: Annotated[bool, Changeable] = Field(
        True, description="dptrain only. False freezes all parts, whatever their own keys say."
    )

    @property
    def precision(self) -> str:
        """The highest precision of the parts that have weights."""
        return max((part.precision for part in self.list if part.type != "pairtab"), default="float64")

    @property
    def has_vectors(self) -> bool:
        return any(part.has_vectors for part in self.list)

    @property
    def add_chg_spin_ebd(self) -> bool:
        return bool(self._charge_defaults())

    @property
    def default_chg_spin(self) -> tuple[float, ...] | None:
        return next(iter(self._charge_defaults()), None)

    def parts(self) -> dict[str, PartConfig]:
        """Return the descriptors that this one joins, under the starts of their keys' paths."""
        return {f"list.{index}.": part for index, part in enumerate(self.list)}

    def neighbor_lists(self) -> dict[str, ListRequest]:
        longest_first = sorted(self.parts().items(), key=lambda item: -cutoff_of(item[1]))
        return {
            prefix + key: request
            for prefix, part in longest_first
            for key, request in part.neighbor_lists().items()
        }

    def nestings(self) -> _Nestings:
        return [
            replace(rule, inner=prefix + rule.inner, outer=prefix + rule.outer)
            for prefix, part in self.parts().items()
            for rule in part.nestings()
        ]

    def problems(self) -> Problems:
        if len(self._charge_defaults()) > 1:
            yield "type", "its parts that read charge and spin need the same default_chg_spin"

    def problems_under_one_net(self) -> Problems:
        """Yield what keeps the parts from feeding one fitting net, as they do outside a linear model."""
        longest = max(map(cutoff_of, self.list))
        for prefix, part in self.parts().items():
            if isinstance(part, PairTableConfig):
                yield f"{prefix}type", 'is no descriptor; it goes into the models of a "linear_ener" model'
            elif isinstance(part, DPA4Config | DPA4CConfig):
                yield f"{prefix}type", "dptrain does not support this descriptor in a hybrid"
            elif cutoff_of(part) < longest and (cause := part.notices_far_neighbors()):
                yield (
                    f"{prefix}type",
                    f"dptrain does not support a part with {cause} whose cutoff is not the longest "
                    f"({longest}), since DeePMD-kit lets it see beyond that cutoff. Change either",
                )

    def deepmd_script(self) -> dict[str, Any]:
        return {"type": self.type, "list": [part.deepmd_script() for part in self.list]}

    def _charge_defaults(self) -> set[tuple[float, ...] | None]:
        """Return the `default_chg_spin` of the parts that read a charge and a spin."""
        readers = [part for part in self.list if getattr(part, "add_chg_spin_ebd", False)]
        defaults = (getattr(part, "default_chg_spin", None) for part in readers)
        return {None if default is None else tuple(default) for default in defaults}
