"""Carrying a model's weights over to another `type_map`, as copies for fine-tuning or as a view.

Both go by what the modules declare about their types; see `declarations.py`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dptrain.config.retype import retyped
from dptrain.model.declarations import TypeConverter, TypeMatch, type_axes_of
from dptrain.model.potential import Potential


@torch.no_grad()
def transfer_weights(model: Potential, source: Potential, filled: set[nn.Module], *, fitting: bool) -> None:
    """Copy the descriptor of `source`, and with `fitting` its fitting net and bias, matching types by name.

    Types that `source` lacks keep their fresh weights and statistics.

    Args:
        filled: The modules that another task shares and has set. They are passed over, and those that are
            set here are added.
    """
    match = _match_types(model.config.type_map, source.config.type_map)
    if not fitting:
        _copy_module(model.descriptor, source.descriptor, match, filled)
        return
    parts = model.descriptor.parts()
    readers = [model.reader_of(index) for index in range(len(parts))]
    unset = {reader.net for reader in readers if reader and reader.net.linear_layers()[0] not in filled}
    _copy_module(model, source, match, filled)
    for part, source_part, reader in zip(parts, source.descriptor.parts(), readers, strict=True):
        if reader is not None and reader.net in unset:
            # New types may add to the capacity, which divides the descriptor that the first layer reads.
            descriptor = part.descriptor
            ratio = descriptor.capacity_ratio(source_part.descriptor, next(iter(descriptor.neighbor_lists)))
            channels = slice(reader.start, reader.start + descriptor.channels)
            reader.net.linear_layers()[0].w[..., channels, :] *= ratio**descriptor.capacity_power


def _match_types(type_map: list[str], source_type_map: list[str]) -> TypeMatch:
    common = [name for name in type_map if name in source_type_map]
    return TypeMatch(
        in_model=torch.tensor([type_map.index(name) for name in common], dtype=torch.int64),
        in_source=torch.tensor([source_type_map.index(name) for name in common], dtype=torch.int64),
        same_type_map=type_map == source_type_map,
    )


def _copy_module(module: nn.Module, source: nn.Module, match: TypeMatch, filled: set[nn.Module]) -> None:
    """Copy the stored tensors of a module and of its submodules, unless they are `filled` already."""
    if module in filled:
        return
    if isinstance(module, TypeConverter) and isinstance(source, TypeConverter):
        module.copy_types(source, match)
        filled.update(module.modules())
        return
    filled.add(module)
    for name in _own_stored_names(module):
        _copy_tensor(module, source, name, match)
    inherited = dict(source.named_children())  # the source may lack a repulsion that the module has
    for name, child in module.named_children():
        if name in inherited:
            _copy_module(child, inherited[name], match, filled)


def _copy_tensor(module: nn.Module, source: nn.Module, name: str, match: TypeMatch) -> None:
    """Copy one tensor: as a whole or, if it runs over the types, the entries of the common types."""
    tensor = getattr(module, name)
    source_tensor = getattr(source, name)
    axis = type_axes_of(module).get(name)
    if axis is None:
        tensor.copy_(source_tensor)
        return
    source_entries = type_axes_of(source)[name].entries(match.in_source)
    tensor *= axis.new_scale
    tensor[axis.entries(match.in_model)] = source_tensor[source_entries].to(tensor)


def narrowed(model: Potential, types: Sequence[int]) -> Potential:
    """Return a view that knows only these types, numbered from 0, and computes with the model's own weights.

    The work for each pair of types, which is most of a step with 118, is then done for these alone.
    No part may have a net for each type, since some entries of a parameter cannot be shared.
    """
    config = retyped(model.config, [model.config.type_map[index] for index in types])
    view = Potential(config).to(model.device)
    chosen = torch.tensor(types, device=model.device)
    for name, child in view.named_children():
        if child is not view.fitting:
            _view_module(child, model.get_submodule(name), chosen)
    view.fitting = model.fitting
    view.bias = model.bias[chosen]
    return view


def _view_module(view: nn.Module, whole: nn.Module, types: Tensor) -> None:
    """Give `view` the stored tensors of `whole`, or copies of the entries of `types` if they go by type."""
    if isinstance(view, TypeConverter) and isinstance(whole, TypeConverter):
        view.view_types(whole, types)
        return
    for name in _own_stored_names(whole):
        tensor = getattr(whole, name)
        axis = type_axes_of(whole).get(name)
        setattr(view, name, tensor if axis is None else tensor[axis.entries(types)])
    for name, child in view.named_children():
        _view_module(child, whole.get_submodule(name), types)


def _own_stored_names(module: nn.Module) -> list[str]:
    """Name the parameters and persistent buffers of a module, without those of its submodules."""
    return [name for name in module.state_dict() if "." not in name]
