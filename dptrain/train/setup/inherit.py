"""Starting from a stored model, under an input that must describe it.

In this module, `wanted` is the `model` section of the input and `stored` is that of the stored model. The
marks in `config/marks.py` say in which keys the two may differ.
"""

import logging
from collections.abc import Mapping, Set

import torch

from dptrain.config.differences import Difference, differences
from dptrain.config.input import Plan
from dptrain.config.load import parse_model
from dptrain.config.marks import Changeable, FreeOnInitModel, InitOnly, Mark
from dptrain.config.model import ModelConfig
from dptrain.config.retype import has_slots_per_type, retyped, with_types_of
from dptrain.config.sel import replaced
from dptrain.errors import UserError
from dptrain.model.lone_atoms import bias_to_store
from dptrain.model.potential import Potential
from dptrain.model.sharing import linked_models

log = logging.getLogger(__name__)

_MAX_LISTED = 10
# In eV. A smaller move of a bias may be the rounding of float32.
_NOTABLE_MOVE = 1e-4


def with_stored_nets(wanted: ModelConfig, stored: ModelConfig, own: Set[str]) -> ModelConfig:
    """Return the section that `--use-pretrain-script` makes of an input and a stored model.

    It has the stored options, apart from `trainable` and the keys of `model` that `own` names.
    """
    type_map = wanted.type_map or stored.type_map
    begins_stored_types = type_map == stored.type_map[: len(type_map)]
    if not begins_stored_types or not has_slots_per_type(stored):
        # `inherited_config` refuses this type_map later, if it is not the stored one.
        stored = replaced(stored, "type_map", type_map)
    elif wanted.type_map:
        wanted = retyped(wanted, stored.type_map)

    from_input = ["descriptor.trainable", "fitting_net.trainable", "finetune_head", *own]
    if "truncate_neighbors" in wanted.model_fields_set:
        from_input.append("truncate_neighbors")
    if wanted.lone_atom_energies is not None:
        from_input.append("lone_atom_energies")
    return _with_keys_of(wanted, stored, from_input)


def inherited_config(
    wanted: ModelConfig,
    stored: ModelConfig,
    source: str,
    remedy: str = "`dptrain show` prints the input that does.",
    free: type[Mark] = Changeable,
) -> ModelConfig:
    """Return the stored section with the input's values for the keys that may change, and log the changes.

    Args:
        source: Names the stored model in messages.
        remedy: Ends the error that is raised if the input describes another model.
        free: Keys with this mark follow the input, as those marked `Changeable` always do.
    """
    for key, sel in _kept_capacities(with_types_of(wanted, stored), stored).items():
        log.info(f"model.descriptor.{key} is {sel}, as in {source}.")
    wanted = _completed(wanted, stored)
    changes = differences(wanted, stored.model_dump(mode="json"))

    if refused := [change for change in changes if not change.has_mark(InitOnly, Changeable, free)]:
        listed = "".join(f"\n  {change}" for change in refused[:_MAX_LISTED])
        raise UserError(f"The input does not describe the model in {source}:{listed}\n{remedy}")
    for change in changes:
        if not change.has_mark(InitOnly):
            log.info(f"{change}.")
    for change in changes:
        if not change.has_mark(Changeable, free):
            log.info(f"{change}. The new value has no effect, since it acts only on a fresh model.")

    inherited = _with_keys_of(wanted, stored, wanted.marked_keys(Changeable, free))
    return parse_model(inherited.model_dump(mode="json"), source)


def inherited_models(
    plan: Plan, configs: Mapping[str, ModelConfig], stored: Mapping[str, Potential]
) -> dict[str, Potential]:
    """Build a model for each task, with the weights, statistics and biases of its stored one."""
    models = linked_models(configs, plan.links)
    for task, model in models.items():
        model.load_state_dict(stored[task].state_dict())
        _report_lone_atoms(model)

    # A shared part now holds the values of the last task that loaded it, which must suit the others too.
    sharing_tasks = {task for link in plan.links for task in link.levels}
    for task in sharing_tasks:
        stored_tensors = stored[task].state_dict()
        for name, tensor in models[task].state_dict().items():
            if not torch.equal(tensor, stored_tensors[name]):
                raise UserError(
                    f"The input has {task} share {name} with a task whose stored one differs. Share only "
                    "what the stored branches share, or start from them with --finetune."
                )
    return models


def model_changes(wanted: ModelConfig, stored: ModelConfig, *, inherited: bool) -> list[str]:
    """Return a line for each key with which the input would have given a run another model than it has.

    Args:
        inherited: Whether the run began from a stored model. Keys that act only on a fresh model then had no
            effect on it.
    """
    wanted = _completed(wanted, stored)
    # A run that began while the numbers in atom_ener had no effect goes on without them.
    same_numbers = stored.fitting_net.atom_ener == wanted.lone_atom_energies
    if stored.lone_atom_energies is None and (inherited or same_numbers):
        wanted = replaced(wanted, "lone_atom_energies", None)

    if wanted.lone_atom_energies is None:  # they may be from the data, so `resumed_state` compares them
        wanted = replaced(wanted, "lone_atom_energies", stored.lone_atom_energies)

    def had_no_effect(change: Difference) -> bool:
        return inherited and change.has_mark(InitOnly) and not change.has_mark(FreeOnInitModel)

    changes = differences(wanted, stored.model_dump(mode="json"))
    return [str(change) for change in changes if not had_no_effect(change)]


def _with_keys_of(source: ModelConfig, model: ModelConfig, paths: list[str]) -> ModelConfig:
    """Return a copy of `model` that has the values of `source` at these dotted paths."""
    for path in paths:
        model = replaced(model, path, source.value_at(path))
    return model


def _completed(wanted: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Return the input's section, with all that it leaves open taken from the stored one."""
    wanted = with_types_of(wanted, stored)
    left_open = [f"descriptor.{key}" for key in _kept_capacities(wanted, stored)]
    if wanted.lone_atom_energies is not None:
        # Whether the net subtracts its output for a zero descriptor is then for the stored one to say.
        left_open.append("fitting_net.atom_ener")
    if not wanted.type_map:
        left_open.append("type_map")
    if "truncate_neighbors" not in wanted.model_fields_set:
        left_open.append("truncate_neighbors")
    return _with_keys_of(stored, wanted, left_open)


def _kept_capacities(wanted: ModelConfig, stored: ModelConfig) -> dict[str, int | list[int] | str]:
    """Return the stored capacities that take the place of the input's, by their keys in the descriptor.

    A capacity divides the sums, so it cannot change. But the first run may have chosen or raised it, so the
    input may say "auto" or give less.
    """
    if wanted.descriptor.type != stored.descriptor.type:
        return {}
    stored_lists = stored.descriptor.neighbor_lists()
    kept = {}
    for key, request in wanted.descriptor.neighbor_lists().items():
        if key not in stored_lists:
            continue
        stored_sel = stored_lists[key].sel
        if request.sel != stored_sel and _fits_within(request.sel, stored_sel):
            kept[key] = stored_sel
    return kept


def _fits_within(sel: int | list[int] | str, stored_sel: int | list[int] | str) -> bool:
    """Return whether `sel` is automatic, or asks for no more slots than `stored_sel` has."""
    if isinstance(sel, list) and isinstance(stored_sel, list):
        return all(asked <= given for asked, given in zip(sel, stored_sel, strict=False))
    if isinstance(sel, int) and isinstance(stored_sel, int):
        return sel <= stored_sel
    return isinstance(sel, str)


def _report_lone_atoms(model: Potential) -> None:
    """Say how far the stored model is from the energies at which its lone atoms will be held."""
    if not model.config.held_energies():
        return
    moves = zip(model.config.type_map, (bias_to_store(model) - model.bias).tolist(), strict=True)
    if listed := ", ".join(f"{name} {move:+.6g}" for name, move in moves if abs(move) > _NOTABLE_MOVE):
        log.warning(
            f"To give lone atoms their given energies, every atom's energy moves by {listed} eV. "
            '"lone_atom_energies": [] in model would keep the stored energies.'
        )
