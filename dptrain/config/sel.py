"""Fitting the capacities of the neighbour lists to the training data."""

import math
from typing import Any, TypeVar

from dptrain.config.descriptors import DescriptorConfig, ListRequest
from dptrain.config.findings import shown
from dptrain.config.model import ModelConfig
from dptrain.config.section import Section
from dptrain.config.values import AUTO_RATIO, auto_ratio
from dptrain.errors import UserError

S = TypeVar("S", bound=Section)

MULTIPLE = 4  # a capacity that dptrain chooses is rounded up to a multiple of this


def capacity(sel: int | list[int] | str) -> int:
    """Return the number of slots of a list whose `sel` has been resolved."""
    if isinstance(sel, str):
        raise UserError(f'sel is still "{sel}": it needs the neighbour counts of the training data')
    return sel if isinstance(sel, int) else sum(sel)


def resolve_sel(model: ModelConfig, largest: dict[str, list[int]] | None) -> tuple[ModelConfig, list[str]]:
    """Return the model with numbers for all capacities, and a line on each that is not as it was given.

    Args:
        model: A capacity in it that is below the count is raised to what "auto" would give, unless the model
            has `truncate_neighbors`.
        largest: For each key of `neighbor_lists()`, the most neighbours of any atom in the training data:
            a number per neighbour type if the list is `per_type`, else one. None if they were not counted.
    """
    descriptor = model.descriptor
    notes = []
    for key, request in descriptor.neighbor_lists().items():
        if request.is_unlimited or key.startswith(model.frozen_prefixes()):
            continue
        path = f"{descriptor.place}.{key}"
        if largest is None:
            if isinstance(request.sel, str):
                raise UserError(
                    f"{path} = {shown(request.sel)} needs the neighbour counts of the data: "
                    "give numbers, or leave out --skip-neighbor-stat"
                )
            continue
        counts = [int(count) for count in largest[key]]
        sizes, note = _fit(request, counts, model.truncate_neighbors)
        descriptor = replaced(descriptor, key, _as_sel(sizes, request))
        if note:
            seen = _as_sel(counts, request)
            notes.append(
                f"{path} {note}: the training data has up to {seen} neighbours within {request.rcut} Å"
            )
    descriptor = _keep_order(descriptor, model, notes)
    return model.model_copy(update={"descriptor": descriptor}), notes


def _fit(request: ListRequest, counts: list[int], truncate: bool) -> tuple[list[int], str]:
    """Return the capacities of one list, and what to say about them, which may be nothing."""
    if isinstance(request.sel, str):
        sizes = [_with_margin(count, auto_ratio(request.sel)) for count in counts]
        if request.slots_for_all or not any(sizes):  # the capacity divides the sums, so 0 will not do
            sizes = [size or MULTIPLE for size in sizes]
        return sizes, f"is set to {_as_sel(sizes, request)}"
    given = request.sel if isinstance(request.sel, list) else [request.sel]
    sizes = [
        size if size >= count else _with_margin(count, AUTO_RATIO)
        for size, count in zip(given, counts, strict=True)
    ]
    if sizes == given:
        return given, ""
    if truncate:
        return given, f"= {request.sel} drops neighbours, as model.truncate_neighbors asks"
    return sizes, f"is raised from {request.sel} to {_as_sel(sizes, request)}"


def _as_sel(sizes: list[int], request: ListRequest) -> int | list[int]:
    """Return numbers in the form that the list's key takes: one for each type, or a single one."""
    return sizes if request.per_type else sizes[0]


def _with_margin(count: int, ratio: float) -> int:
    return _rounded_up(max(count, int(count * ratio)))


def _rounded_up(size: int) -> int:
    return MULTIPLE * math.ceil(size / MULTIPLE)


def _keep_order(descriptor: DescriptorConfig, model: ModelConfig, notes: list[str]) -> DescriptorConfig:
    """Raise the capacity of each outer list until it holds its inner ones, and add to `notes`."""
    asked = model.descriptor.neighbor_lists()
    # From the shortest cutoff outwards, so that a raise reaches all the lists beyond it.
    for rule in sorted(descriptor.nestings(), key=lambda rule: asked[rule.outer].rcut):
        lists = descriptor.neighbor_lists()
        inner = capacity(lists[rule.inner].sel)
        outer = capacity(lists[rule.outer].sel)
        if outer >= inner + rule.margin:
            continue
        path = f"{descriptor.place}.{rule.outer}"
        need = f"it must be {'above' if rule.margin else 'at least'} {rule.inner} ({inner})"
        if model.truncate_neighbors and not isinstance(asked[rule.outer].sel, str):
            raise UserError(f"{path} = {outer}: {need}, and model.truncate_neighbors forbids raising it")
        size = _rounded_up(inner + rule.margin)
        descriptor = replaced(descriptor, rule.outer, size)
        notes.append(f"{path} is raised from {outer} to {size}: {need}")
    return descriptor


def replaced(section: S, path: str, value: object) -> S:
    """Return a copy of a section with another value at a dotted path. The value is not checked."""
    return section if section.value_at(path) == value else _with_value(section, path, value)


def _with_value(owner: Any, path: str, value: object) -> Any:
    """Return a copy of a section or a list with another value at a dotted path."""
    key, _, inner_path = path.partition(".")
    if inner_path:
        value = _with_value(
            owner[int(key)] if isinstance(owner, list) else getattr(owner, key), inner_path, value
        )
    if isinstance(owner, list):
        return [value if index == int(key) else entry for index, entry in enumerate(owner)]
    return owner.model_copy(update={key: value})
