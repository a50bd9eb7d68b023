"""A model's options under another `type_map`."""

from typing import TypeVar

from dptrain.config.model import ModelConfig
from dptrain.config.sel import replaced

T = TypeVar("T")


def has_slots_per_type(model: ModelConfig) -> bool:
    """Whether every type has a share of the capacity, and so of each result, even where it is absent."""
    return any(request.per_type for request in model.descriptor.neighbor_lists().values())


def retyped(model: ModelConfig, names: list[str]) -> ModelConfig:
    """The keys that go by type follow the names. A new type has no slots, exclusions or preset energy."""
    old = model.type_map
    place = {old.index(name): index for index, name in enumerate(names) if name in old}

    def pairs(given: list[list[int]]) -> list[list[int]]:
        return [[place[a], place[b]] for a, b in given if a in place and b in place]

    def entries(given: list[T], blank: T) -> list[T]:
        return [given[old.index(name)] if name in old else blank for name in names] if given else []

    descriptor = replaced(model.descriptor, "exclude_types", pairs(model.descriptor.exclude_types))
    for key, request in descriptor.neighbor_lists().items():
        if isinstance(request.sel, list):
            descriptor = replaced(descriptor, key, entries(request.sel, 0) or "auto")
    preset = entries(model.preset_out_bias["energy"], None) if model.preset_out_bias else []
    lone = model.lone_atom_energies
    return model.model_copy(
        update={
            "type_map": names,
            "descriptor": descriptor,
            "fitting_net": replaced(
                model.fitting_net, "atom_ener", entries(model.fitting_net.atom_ener, None)
            ),
            "pair_exclude_types": pairs(model.pair_exclude_types),
            "atom_exclude_types": [place[each] for each in model.atom_exclude_types if each in place],
            "lone_atom_energies": None if lone is None else entries(lone, None),
            "preset_out_bias": {"energy": preset} if preset else None,
        }
    )


def with_types_of(model: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Append the types of `stored` that `model` lacks, if leaving them out would change its results."""
    dropped = [name for name in stored.type_map if name not in model.type_map]
    if not (dropped and model.type_map and has_slots_per_type(stored)):
        return model
    longer = retyped(model, [*model.type_map, *dropped])
    theirs = retyped(stored, longer.type_map)

    def inherited(pairs: list[list[int]]) -> list[list[int]]:
        return [pair for pair in pairs if max(pair) >= len(model.type_map)]

    exclusions = longer.descriptor.exclude_types + inherited(theirs.descriptor.exclude_types)
    if sorted(map(sorted, exclusions)) == sorted(map(sorted, theirs.descriptor.exclude_types)):
        exclusions = theirs.descriptor.exclude_types
    return replaced(longer, "descriptor.exclude_types", exclusions)
