"""Rewriting a model's options for another `type_map`."""

from typing import TypeVar

from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.fitting.values import PolarFittingConfig
from dptrain.config.model import ModelConfig
from dptrain.config.sel import replaced

T = TypeVar("T")


def has_slots_per_type(model: ModelConfig) -> bool:
    """Return whether each type has its own share of the capacity.

    A type then has a part in every result, even for structures in which it is absent.
    """
    return any(request.per_type for request in model.descriptor.neighbor_lists().values())


def retyped(model: ModelConfig, names: list[str]) -> ModelConfig:
    """Return the options with `names` as their `type_map`, and with each key that goes by type rearranged.

    A new type has no slots, exclusions or preset energy.
    """
    old_names = model.type_map
    new_index = {old_names.index(name): index for index, name in enumerate(names) if name in old_names}

    def renumbered_pairs(pairs: list[list[int]]) -> list[list[int]]:
        return [[new_index[a], new_index[b]] for a, b in pairs if a in new_index and b in new_index]

    def reordered(entries: list[T], for_new_type: T) -> list[T]:
        if not entries:
            return []
        return [entries[old_names.index(name)] if name in old_names else for_new_type for name in names]

    descriptor = model.descriptor
    for prefix, part in descriptor.parts().items():
        descriptor = replaced(descriptor, f"{prefix}exclude_types", renumbered_pairs(part.exclude_types))
    for key, request in descriptor.neighbor_lists().items():
        if isinstance(request.sel, list):
            descriptor = replaced(descriptor, key, reordered(request.sel, 0) or "auto")
    fitting = model.fitting_net
    nets = {"": fitting}
    if isinstance(fitting, LinearFittingConfig):
        nets = {f"nets.{index}.": net for index, net in enumerate(fitting.nets) if net is not None}
    for prefix, net in nets.items():
        fitting = replaced(fitting, f"{prefix}atom_ener", reordered(net.atom_ener, None))
    if isinstance(fitting, PolarFittingConfig):
        scale = reordered(fitting.scale, 1.0) if isinstance(fitting.scale, list) else fitting.scale
        fitting = replaced(fitting, "scale", scale)
    preset = reordered(model.preset_out_bias["energy"], None) if model.preset_out_bias else []
    lone_energies = model.lone_atom_energies
    return model.model_copy(
        update={
            "type_map": names,
            "descriptor": descriptor,
            "fitting_net": fitting,
            "pair_exclude_types": renumbered_pairs(model.pair_exclude_types),
            "atom_exclude_types": [new_index[old] for old in model.atom_exclude_types if old in new_index],
            "lone_atom_energies": None if lone_energies is None else reordered(lone_energies, None),
            "preset_out_bias": {"energy": preset} if preset else None,
        }
    )


def with_types_of(model: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Append the types of `stored` that `model` lacks, if leaving them out would change its results."""
    dropped = [name for name in stored.type_map if name not in model.type_map]
    if not (dropped and model.type_map and has_slots_per_type(stored)):
        return model
    extended = retyped(model, [*model.type_map, *dropped])

    # The input cannot name the pairs that have an appended type, so those are the stored ones.
    stored_parts = retyped(stored, extended.type_map).descriptor.parts()
    for prefix, part in extended.descriptor.parts().items():
        stored_pairs = stored_parts[prefix].exclude_types if prefix in stored_parts else []
        pairs = part.exclude_types + [pair for pair in stored_pairs if max(pair) >= len(model.type_map)]
        differ_only_in_order = sorted(map(sorted, pairs)) == sorted(map(sorted, stored_pairs))
        key = f"descriptor.{prefix}exclude_types"
        extended = replaced(extended, key, stored_pairs if differ_only_in_order else pairs)
    return extended
