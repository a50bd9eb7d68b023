"""The `model` section: all that defines a model, apart from its weights."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer

from dptrain.config.combinations import problems_between_nets, switch_problems
from dptrain.config.descriptors import DescriptorConfig, select_descriptor
from dptrain.config.descriptors.dpa4 import DPA4Config
from dptrain.config.elements import non_elements
from dptrain.config.findings import Findings
from dptrain.config.fitting import FittingConfig, select_fitting
from dptrain.config.fitting.energy import AtomEnergies, GatedFittingConfig
from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.fitting.values import TensorFittingConfig
from dptrain.config.limits import MAX_TYPES, MaxEntries
from dptrain.config.marks import Changeable, FreeOnFinetune, FreeOnInitModel, InitOnly, Untraced
from dptrain.config.section import (
    NAME_THE_TASKS,
    ONLY_WITH_TASKS,
    ForeignKeys,
    Inert,
    Problems,
    Section,
    Unsupported,
)
from dptrain.config.values import (
    Cutoff,
    Expect,
    NonNegative,
    Positive,
    Share,
    Size,
    Text,
    TypeIndices,
    TypePairs,
)
from dptrain.errors import UserError

BRIDGING_KEYS = ("bridging_method", "bridging_r_inner", "bridging_r_outer")
SWITCH_KEYS = ("use_srtab", "smin_alpha", "sw_rmin", "sw_rmax", "srtab_add_bias")


def names_dpa4(model: Any) -> bool:
    """Tell whether a `model` section that is not checked yet asks for DPA4, by its own type or its parts'."""
    if not isinstance(model, dict):
        return False
    tables = (model, model.get("descriptor"), model.get("fitting_net"))
    names = [*DPA4Config.type_names(), *GatedFittingConfig.type_names()]
    return any(isinstance(table, dict) and table.get("type") in names for table in tables)


def _bridging_method(name: Any) -> Any:
    """Give DeePMD-kit's names one spelling each."""
    if not isinstance(name, str):
        return name
    return None if name.lower() in ("none", "") else name.upper()


def _scalar(bias: Any) -> Any:
    """Unwrap an energy that is given as a vector of one component, which DeePMD-kit also takes."""
    return bias[0] if isinstance(bias, list) and len(bias) == 1 else bias


def _exclude_unselected(keys: dict[str, Any]) -> None:
    """Add the types that a `sel_type` leaves out to `atom_exclude_types`. Later checks refuse bad values."""
    fitting = keys.get("fitting_net")
    excluded = keys.get("atom_exclude_types", [])
    type_map = keys.get("type_map")
    if not (isinstance(fitting, dict) and isinstance(excluded, list) and isinstance(type_map, list)):
        return
    for key in ("sel_type", "dipole_type", "pol_type"):
        if (selected := fitting.get(key)) is not None:
            kept = [*excluded, *(selected if isinstance(selected, list) else [selected])]
            keys["atom_exclude_types"] = excluded + [
                index for index in range(len(type_map)) if index not in kept
            ]


TypeMap = Annotated[
    list[Text], Field(min_length=1), Expect("a list of one or more names"), MaxEntries(MAX_TYPES)
]
PresetBias = Annotated[
    dict[Annotated[str, Field(pattern="^energy$")], list[Annotated[float | None, BeforeValidator(_scalar)]]],
    Field(min_length=1),
    Expect('{"energy": [one number or null per type]}'),
]


class ModelConfig(Section):
    """The atom types, the descriptor and the fitting net."""

    place: ClassVar[str] = "model"
    foreign: ClassVar[ForeignKeys] = {
        "type": Unsupported(
            "models other than the standard one, dpa4 and linear_ener",
            "standard",
            is_off=lambda name: name in DPA4Config.type_names(),
            reshapes_section=True,
        ),
        "use_compile": Inert("dptrain compiles unless training.enable_compile is false", False),
        "lora": Unsupported("LoRA"),
        "shared_dict": Unsupported(ONLY_WITH_TASKS, advice=NAME_THE_TASKS, reshapes_section=True),
        "spin": Unsupported("spin models"),
        "modifier": Unsupported("long-range modifiers"),
        "compress": Unsupported("training compressed models"),
        "type_embedding": Unsupported(
            "TensorFlow's model-level type embedding, and nor does `dp --pt`",
            advice="DPA1 has a linear one, whose width is descriptor.tebd_dim, but that is another model",
        ),
        "data_bias_nsample": Inert("the bias is fitted on the sample of data_stat_nbatch", 10),
        "model_branch_alias": Inert("it only labels a multi-task branch", []),
        "info": Inert("it only labels a multi-task branch", {}),
    }
    folded: ClassVar[dict[str, str]] = {
        "enable_tf32": "Sets training.enable_tf32. For DPA4 it is true by default."
    }

    type_map: Annotated[TypeMap, Untraced] = Field(
        [],
        description="Name of each atom type, in the order of the type indices. If it is left out, the names "
        "come from the model that --init-model or --restart names, or else from the elements in the training "
        "data.",
    )
    descriptor: Annotated[DescriptorConfig, BeforeValidator(select_descriptor)] = Field(
        description="How an atom's surroundings are described. Its `type` decides which other keys it takes."
    )
    fitting_net: Annotated[FittingConfig, BeforeValidator(select_fitting)] = Field(
        description="The net from the descriptor to the energy or another value. "
        "Its `type` decides which other keys it takes."
    )
    bridging_method: Annotated[Literal["ZBL"] | None, BeforeValidator(_bridging_method), FreeOnFinetune] = (
        Field(
            None,
            description='ZBL adds the repulsion of screened nuclei to every pair within the cutoff. "none" '
            "means null. DeePMD-kit runs such a model only if it is DPA4.",
        )
    )
    bridging_r_inner: Annotated[Cutoff, FreeOnFinetune] = Field(
        0.5,
        description="With ZBL, DPA4 sees no distance below this, in Å, and the other atoms do not hear a "
        "pair that is so close.",
    )
    bridging_r_outer: Annotated[Cutoff, FreeOnFinetune] = Field(
        0.8, description="With ZBL, the distance in Å from which DPA4 sees pairs as they are."
    )
    repulsive_core: Annotated[bool, FreeOnFinetune] = Field(
        False,
        description="dptrain only. Mute the nets for atoms that come closer than in the training data, and "
        "let ZBL repel them. LAMMPS runs such a model as a .pt2, and DeePMD-kit refuses it in other formats.",
    )
    use_srtab: Annotated[Text | None, InitOnly, FreeOnFinetune, Untraced] = Field(
        None,
        description="A table of pair energies, in the layout of a pairtab's tab_file. It takes the place of "
        "the net for an atom whose nearest neighbour is close.",
    )
    smin_alpha: Annotated[Positive, FreeOnFinetune] = Field(
        0.1, description="With use_srtab, the softness of the minimum that finds that neighbour, in Å."
    )
    sw_rmin: Annotated[NonNegative | None, FreeOnFinetune] = Field(
        None,
        description="With use_srtab, the distance in Å below which an atom has the table's energy alone.",
    )
    sw_rmax: Annotated[Positive | None, FreeOnFinetune] = Field(
        None, description="With use_srtab, the distance in Å from which an atom has the net's energy alone."
    )
    srtab_add_bias: Annotated[bool, FreeOnFinetune] = Field(
        True, description="With use_srtab, add the bias of an atom's type to the table's energy too."
    )
    pair_exclude_types: Annotated[TypePairs, FreeOnFinetune, Untraced] = Field(
        [], description="Pairs of types that do not see each other."
    )
    atom_exclude_types: Annotated[TypeIndices, FreeOnFinetune, Untraced] = Field(
        [], description="Types whose atoms count as neighbours, but have no energy or value of their own."
    )
    preset_out_bias: Annotated[PresetBias | None, InitOnly, FreeOnFinetune, Untraced] = Field(
        None,
        description="The energy bias of each type, in eV. Only the types with null have theirs fitted to the "
        "data.",
    )
    lone_atom_energies: Annotated[
        AtomEnergies | None, InitOnly, FreeOnInitModel, FreeOnFinetune, Untraced
    ] = Field(
        None,
        description="dptrain only. The energy, in eV, that a new run keeps fixed for an atom of each type "
        "without neighbours. Null takes these energies from fitting_net.atom_ener, or else from the isolated "
        "atoms in the training data. With [] none is held, and atom_ener acts as in `dp --pt`: its numbers "
        "are ignored, and the net's output for a zero descriptor is subtracted.",
    )
    initial_output_scale: Annotated[Share, InitOnly, FreeOnFinetune, Untraced] = Field(
        1.0,
        description="dptrain only. A factor on the random weights with which the fitting net's last layer "
        "starts. With 0.1, a fresh model has almost no forces to unlearn.",
    )
    data_stat_nbatch: Annotated[Size, InitOnly, FreeOnFinetune, Untraced] = Field(
        10, description="Number of batches from each system on which the statistics are computed."
    )
    data_stat_protect: Annotated[Positive, InitOnly, FreeOnFinetune, Untraced] = Field(
        0.01, description="Lower bound on the standard deviations by which fparam and aparam are divided."
    )
    truncate_neighbors: Annotated[bool, Changeable] = Field(
        False,
        description="dptrain only. Keep sel as given and drop neighbours beyond it, as DeePMD-kit does.",
    )
    finetune_head: Annotated[str, Expect("a string")] | None = Field(
        None,
        exclude=True,  # it belongs to a command, and not to the model that is stored
        description='The branch from which --finetune starts. "RANDOM" takes only a descriptor, and makes a '
        "new fitting net.",
    )

    @classmethod
    def expand(cls, keys: dict[str, Any]) -> None:
        _exclude_unselected(keys)
        if keys.get("type") in DPA4Config.type_names():
            for part, kind in (("descriptor", "dpa4"), ("fitting_net", "dpa4_ener")):
                if isinstance(keys.get(part), dict):
                    keys[part] = {"type": kind} | keys[part]
        if names_dpa4(keys):
            # DPA4 has no slots, so its two kinds of exclusion are one. DeePMD-kit stores it under both keys.
            descriptor = keys.get("descriptor")
            pairs = descriptor.get("exclude_types") if isinstance(descriptor, dict) else None
            if pairs and keys.get("pair_exclude_types", []) in ([], pairs):
                keys["pair_exclude_types"] = pairs
                keys["descriptor"] = keys["descriptor"] | {"exclude_types": []}

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        keys.pop("enable_tf32", None)  # `Input` has read it
        for key, empty in (("type_map", []), ("preset_out_bias", {})):
            if keys.get(key) == empty:
                del keys[key]

    @property
    def cutoff(self) -> float:
        """The cutoff of the longest neighbour list, in Å."""
        return max(request.rcut for request in self.descriptor.neighbor_lists().values())

    @property
    def has_capacity(self) -> bool:
        """Whether DeePMD-kit gives the atoms a limited number of slots for their neighbours."""
        return not all(request.is_unlimited for request in self.descriptor.neighbor_lists().values())

    @property
    def precision(self) -> str:
        """The lower of the precisions of the descriptor and the fitting net."""
        return min(self.fitting_net.precision, *(part.precision for part in self.descriptor.parts().values()))

    @property
    def has_type_embedding(self) -> bool:
        """Whether any part of the descriptor learns a vector for each type."""
        return any(
            part.type != "pairtab" and not any(request.per_type for request in part.neighbor_lists().values())
            for part in self.descriptor.parts().values()
        )

    def frozen_prefixes(self) -> tuple[str, ...]:
        """Return the starts of the keys of those parts of the descriptor that come from a model's file."""
        files = self.fitting_net.model_files if isinstance(self.fitting_net, LinearFittingConfig) else []
        return tuple(prefix for prefix, file in zip(self.descriptor.parts(), files, strict=False) if file)

    @property
    def is_only_joined(self) -> bool:
        """Whether this is a linear model whose nets all come from files, and bring their bias along."""
        return isinstance(self.fitting_net, LinearFittingConfig) and not self.fitting_net.has_fresh_net

    def with_terms_of(self, stored: "ModelConfig") -> Self:
        """Inherit what a stored model has beside its nets, and without which they would predict otherwise.

        That is ZBL, the repulsive core, a short-range table, the `exclude_types` of a DPA4, and the types
        that have no value. The input's keys stay.
        """
        terms = [*BRIDGING_KEYS, *SWITCH_KEYS, "repulsive_core"]
        if self.fitting_net.observable:
            is_same_value = self.fitting_net.type == stored.fitting_net.type
            terms = ["atom_exclude_types"] if is_same_value and stored.atom_exclude_types else []
        keys = [key for key in terms if key not in self.model_fields_set]
        if stored.descriptor.type == "dpa4" and not self.pair_exclude_types:
            keys.append("pair_exclude_types")
        return self.model_copy(update={key: getattr(stored, key) for key in keys})

    def preset_energies(self) -> dict[int, float]:
        """Return the entries of `preset_out_bias` that are not null, in eV, by the index of their type."""
        energies = self.preset_out_bias["energy"] if self.preset_out_bias else []
        return {index: energy for index, energy in enumerate(energies) if energy is not None}

    def check_lone_atoms(self) -> None:
        """Refuse a new model that has two energies for one type. A run that continues uses neither key."""
        preset = self.preset_energies()
        for index, energy in self.held_energies().items():
            if preset.get(index, energy) != energy:
                raise UserError(
                    f"model.fitting_net.atom_ener gives {self.type_map[index]} {energy} eV, and "
                    f"model.preset_out_bias gives it {preset[index]} eV. Write the energy of the lone atom "
                    'in both. Or add "lone_atom_energies": [] to model, to ignore the numbers in atom_ener '
                    "as `dp --pt` does."
                )

    def held_energies(self) -> dict[int, float]:
        """Return the energy of a lone atom, in eV, by the index of each type for which it is held."""
        return {
            index: energy
            for index, energy in enumerate(self.lone_atom_energies or [])
            if energy is not None and index not in self.atom_exclude_types
        }

    def with_lone_atoms(self) -> Self:
        """Turn the numbers that an input has in `atom_ener` into `lone_atom_energies`.

        Stored models do not pass through here. In them, `atom_ener` has DeePMD-kit's meaning: it subtracts
        the net's output for a zero descriptor.
        """
        energies = self.fitting_net.atom_ener
        if self.lone_atom_energies is not None or all(energy is None for energy in energies):
            return self
        # The subtraction costs a second pass through the net, and DeePMD-kit 3.2.0 cannot evaluate a .pth
        # that has it. It stays only where it holds a lone atom's energy for all values of fparam and aparam.
        fitting = self.fitting_net
        if not (self._has_fitting_inputs() and self._lone_descriptor_is_zero()):
            fitting = fitting.model_copy(update={"atom_ener": []})
        return self.model_copy(update={"lone_atom_energies": energies, "fitting_net": fitting})

    def notes_on_lone_atoms(self) -> Iterator[str]:
        """Say what a new run does with the energies of lone atoms."""
        held = self.held_energies()
        names = dict(enumerate(self.type_map))
        if held:
            listed = ", ".join(f"{names.get(index, f'type {index}')} {held[index]} eV" for index in held)
            yield f"model.fitting_net.atom_ener: a new run holds the energies of lone atoms at {listed}"
        elif any(energy is not None for energy in self.fitting_net.atom_ener):
            yield "model.fitting_net.atom_ener: its numbers have no effect, since lone_atom_energies is given"
        for index, energy in enumerate(self.lone_atom_energies or []):
            if energy is not None and index not in held:
                yield f"model.fitting_net.atom_ener.{index} has no effect: the type is in atom_exclude_types"
        if held and self._has_fitting_inputs() and not self.fitting_net.atom_ener:
            yield (
                "model.fitting_net.atom_ener holds where fparam and aparam have their default, or else their "
                "mean in the training data"
            )
        if held and getattr(self.descriptor, "add_chg_spin_ebd", False):
            yield "model.fitting_net.atom_ener holds at default_chg_spin, or else at charge 0 and spin 1"

    def _has_fitting_inputs(self) -> bool:
        """Return whether the fitting net reads fparam or aparam."""
        fitting = self.fitting_net
        return bool(fitting.numb_fparam or (fitting.numb_aparam and not fitting.use_aparam_as_mask))

    def _lone_descriptor_is_zero(self) -> bool:
        return self.descriptor.type == "se_e2_a" and self.descriptor.set_davg_zero

    def keys_by_type(self) -> list[str]:
        """List the keys whose meaning depends on the order of `type_map`."""
        with_indices = [key for key, indices in self._type_indices().items() if indices]
        parts = self.descriptor.parts().items()
        tables = [f"descriptor.{prefix}tab_file" for prefix, part in parts if part.type == "pairtab"]
        return [*with_indices, *self._lists_by_type(), *tables, *(["use_srtab"] if self.use_srtab else [])]

    def notes(self) -> Iterator[str]:
        if self.truncate_neighbors and not self.has_capacity:
            yield f"model.truncate_neighbors has no effect: {self.descriptor.type} keeps every neighbour"
        if self.bridging_method is None or self.descriptor.type != "dpa4":
            for key in BRIDGING_KEYS[1:]:
                if getattr(self, key) != type(self).model_fields[key].default:
                    yield f"model.{key} has no effect: it acts only on DPA4 with bridging_method"
        if self.use_srtab is None:
            for key in SWITCH_KEYS[1:]:
                if getattr(self, key) != type(self).model_fields[key].default:
                    yield f"model.{key} has no effect: it acts only with use_srtab"

    def problems(self) -> Problems:
        yield from problems_between_nets(self)
        if self.preset_out_bias and self.is_only_joined:
            yield "preset_out_bias", "would have no effect, since the frozen models bring their bias along"
        if self.use_srtab is not None:
            yield from switch_problems(self)
        if self.bridging_method is not None:
            if self.bridging_r_inner >= self.bridging_r_outer:
                yield "bridging_r_inner", f"must be less than bridging_r_outer ({self.bridging_r_outer})"
            if self.descriptor.type == "dpa4" and self.bridging_r_outer >= self.cutoff:
                yield "bridging_r_outer", f"must be less than the cutoff ({self.cutoff})"
        for key in ("bridging_method", "repulsive_core"):
            if getattr(self, key) and (unknown := non_elements(self.type_map)):
                yield key, f"needs the symbols of elements in type_map, and {unknown[0]} is none"
        n_types = len(self.type_map)
        if n_types == 0:
            if self._selected_types():
                yield "fitting_net.sel_type", "needs model.type_map"
            return  # the section is checked again once the data has given the types
        if repeated := [name for name, count in Counter(self.type_map).items() if count > 1]:
            yield "type_map", f"names {', '.join(repeated)} more than once"
        for key, indices in self._type_indices().items():
            if indices and max(indices) >= n_types:
                yield key, f"type_map has no type {max(indices)}; its indices run from 0 to {n_types - 1}"
        if set(self.atom_exclude_types) >= set(range(n_types)):
            yield (
                "atom_exclude_types",
                f"leaves no type with {'a value' if self.fitting_net.observable else 'an energy'}",
            )
        for key, length in self._lists_by_type().items():
            if length != n_types:
                yield key, f"needs {n_types} entries, one for each name in type_map"

    def _selected_types(self) -> list[int]:
        selected = self.fitting_net.sel_type if isinstance(self.fitting_net, TensorFittingConfig) else None
        return [selected] if isinstance(selected, int) else selected or []

    def _type_indices(self) -> dict[str, list[int]]:
        """Return the indices of types that each key names."""
        return {
            "pair_exclude_types": [index for pair in self.pair_exclude_types for index in pair],
            **{
                f"descriptor.{prefix}exclude_types": [index for pair in part.exclude_types for index in pair]
                for prefix, part in self.descriptor.parts().items()
            },
            "fitting_net.sel_type": self._selected_types(),
            "atom_exclude_types": self.atom_exclude_types,
        }

    def _lists_by_type(self) -> dict[str, int]:
        """Return the length of each list that has an entry for each type."""
        per_type: dict[str, object] = {
            f"descriptor.{key}": request.sel for key, request in self.descriptor.neighbor_lists().items()
        }
        per_type["fitting_net.atom_ener"] = self.fitting_net.atom_ener or None
        per_type["fitting_net.scale"] = getattr(self.fitting_net, "scale", None)
        per_type["lone_atom_energies"] = self.lone_atom_energies or None
        per_type["preset_out_bias"] = self.preset_out_bias and self.preset_out_bias["energy"]
        return {key: len(entries) for key, entries in per_type.items() if isinstance(entries, list)}

    def deepmd_script(self) -> dict[str, Any]:
        script = super().deepmd_script()
        del script["truncate_neighbors"], script["initial_output_scale"]
        script.pop("lone_atom_energies", None)
        script.pop("repulsive_core", None)
        script.setdefault("srtab_add_bias", True)
        if self.bridging_method is None:
            script |= {key: getattr(self, key) for key in BRIDGING_KEYS} | {"bridging_method": "None"}
        if self.descriptor.type == "dpa4":
            pairs = self.pair_exclude_types + self.descriptor.exclude_types
            script["descriptor"]["exclude_types"] = pairs
            return script | {"type": "dpa4", "pair_exclude_types": pairs}
        del script["use_compile"]
        return script

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the keys of the features that the model does not use."""
        keys: dict[str, Any] = handler(self)
        if self.lone_atom_energies is None:
            keys.pop("lone_atom_energies", None)
        if not self.repulsive_core:
            keys.pop("repulsive_core", None)
        if self.bridging_method is None:
            for key in BRIDGING_KEYS:
                keys.pop(key, None)
        if self.use_srtab is None:
            for key in SWITCH_KEYS:
                keys.pop(key, None)
        return keys
