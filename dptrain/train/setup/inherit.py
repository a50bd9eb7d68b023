"""Starting from a stored model, under an input that must describe it."""

import json
import logging
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch

from dptrain.config.input import Plan
from dptrain.config.load import parse_model
from dptrain.config.model import ModelConfig
from dptrain.config.retype import has_slots_per_type, retyped, with_types_of
from dptrain.config.sel import replaced
from dptrain.errors import UserError
from dptrain.model.lone_atoms import bias_to_store
from dptrain.model.potential import Potential
from dptrain.model.sharing import linked_models

log = logging.getLogger(__name__)

# These act only when a model is first made.
_SPENT = {
    *("seed", "data_stat_nbatch", "data_stat_protect", "rcond", "preset_out_bias", "set_davg_zero"),
    *("fix_stat_std", "update_residual", "update_residual_init", "lone_atom_energies"),
}
# Of those, a new run takes these from its input, even if --init-model gives it the weights.
OF_A_NEW_RUN = frozenset({"lone_atom_energies"})
# These may change from run to run.
_CHANGEABLE = {"trainable", "trainable_ln", "truncate_neighbors"}
# Tables whose keys are the user's.
_MAPPINGS = ("exclude_frames", "label_keys", "compile_options")
# In eV. A smaller move of a bias may be the rounding of float32.
_NOTABLE_MOVE = 1e-4


def with_stored_nets(wanted: ModelConfig, stored: ModelConfig, own: Set[str]) -> ModelConfig:
    """Take the options of `stored`, apart from `trainable` and the keys that are the input's `own`."""
    type_map = wanted.type_map or stored.type_map
    if type_map != stored.type_map[: len(type_map)] or not has_slots_per_type(stored):
        stored = replaced(stored, "type_map", type_map)  # to be refused, if it is another
    elif wanted.type_map:
        wanted = retyped(wanted, stored.type_map)
    for part in ("descriptor", "fitting_net"):
        stored = replaced(stored, f"{part}.trainable", getattr(wanted, part).trainable)
    kept = {"finetune_head", *own} | (wanted.model_fields_set & {"truncate_neighbors"})
    if wanted.lone_atom_energies is not None:
        kept.add("lone_atom_energies")
    return stored.model_copy(update={key: getattr(wanted, key) for key in kept})


def inherited_config(
    wanted: ModelConfig,
    stored: ModelConfig,
    source: str,
    remedy: str = "`dptrain show` prints the input that does.",
    free: Set[str] = frozenset(),
) -> ModelConfig:
    """That of `stored`, with the keys that may change, and those that are `free`, as they are wanted."""
    (section, kept), before = _as_wanted(wanted, stored), _all_keys(stored)
    for line in kept:
        log.info(f"{line}, as in {source}.")
    if differences := list(differing_keys(section, before, "model", _SPENT | _CHANGEABLE | free)):
        listed = "".join(f"\n  {line}" for line in differences[:10])
        raise UserError(f"The input does not describe the model in {source}:{listed}\n{remedy}")
    for line in differing_keys(section, before, "model", _SPENT):
        log.info(f"{line}.")
    for line in differing_keys(section, before, "model", _CHANGEABLE | free):
        log.info(f"{line}. The new value has no effect, since it acts only on a fresh model.")
    return parse_model(_with_changes(before, section, _CHANGEABLE | free), source)


def inherited_models(
    plan: Plan, configs: Mapping[str, ModelConfig], stored: Mapping[str, Potential]
) -> dict[str, Potential]:
    """Models with the weights, statistics and biases of those that are `stored`."""
    models = linked_models(configs, plan.links)
    for name, model in models.items():
        model.load_state_dict(stored[name].state_dict())
        _report_lone_atoms(model)
    for name in {name for link in plan.links for name in link.levels}:
        theirs = stored[name].state_dict()
        for key, tensor in models[name].state_dict().items():
            if not torch.equal(tensor, theirs[key]):
                raise UserError(
                    f"The input has {name} share {key} with a task whose stored one differs. Share only "
                    "what the stored branches share, or start from them with --finetune."
                )
    return models


def model_changes(wanted: ModelConfig, stored: ModelConfig, *, inherited: bool) -> list[str]:
    """A line for each key that would have given a run another model. An `inherited` one had fewer."""
    section = _as_wanted(wanted, stored)[0]
    ignored = _SPENT - OF_A_NEW_RUN if inherited else set()
    # A run that began while the numbers in atom_ener had no effect goes on without them.
    same_numbers = stored.fitting_net.atom_ener == section["lone_atom_energies"]
    if stored.lone_atom_energies is None and (inherited or same_numbers):
        ignored.add("lone_atom_energies")
    return list(differing_keys(section, _all_keys(stored), "model", ignored))


def _report_lone_atoms(model: Potential) -> None:
    """Say how far the stored model is from the energies at which its lone atoms will be held."""
    moves = zip(model.config.type_map, (bias_to_store(model) - model.bias).tolist(), strict=True)
    if listed := ", ".join(f"{name} {move:+.6g}" for name, move in moves if abs(move) > _NOTABLE_MOVE):
        log.warning(
            f"To give lone atoms the energies in atom_ener, every atom's energy moves by {listed} eV. "
            '"lone_atom_energies": [] in model would keep the stored energies.'
        )


def _all_keys(model: ModelConfig) -> dict[str, Any]:
    """Return the section as plain data, with the key that a dump leaves out when it is null."""
    return model.model_dump(mode="json") | {"lone_atom_energies": model.lone_atom_energies}


def _as_wanted(wanted: ModelConfig, stored: ModelConfig) -> tuple[dict[str, Any], list[str]]:
    """The input's section, with what it leaves open taken from the stored one, and notes on that."""
    wanted = with_types_of(wanted, stored)
    section = _all_keys(wanted)
    if wanted.lone_atom_energies is not None:
        # Whether the net subtracts its output for a zero descriptor is then for the stored one to say.
        section["fitting_net"]["atom_ener"] = stored.fitting_net.atom_ener
    section["type_map"] = wanted.type_map or stored.type_map
    if "truncate_neighbors" not in wanted.model_fields_set:
        section["truncate_neighbors"] = stored.truncate_neighbors
    same_kind = wanted.descriptor.type == stored.descriptor.type
    return section, list(_keep_capacities(section, wanted, stored)) if same_kind else []


def _with_changes(before: Any, wanted: Any, changeable: Set[str]) -> Any:
    if not isinstance(before, dict) or not isinstance(wanted, dict):
        return before
    return {
        key: wanted[key] if key in changeable else _with_changes(before[key], wanted[key], changeable)
        for key in before
    }


def differing_keys(ours: Any, theirs: Any, path: str, ignored: Set[str]) -> Iterator[str]:
    """A line for each key in which an input differs from a stored one."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and not path.endswith(_MAPPINGS):
        for key in ["type"] if ours.get("type") != theirs.get("type") else ours:
            if key not in ignored:
                yield from differing_keys(ours[key], theirs.get(key), f"{path}.{key}", ignored)
    elif ours != theirs:
        yield f"{path} is {json.dumps(ours)}, but was {json.dumps(theirs)}"


def _keep_capacities(section: dict[str, Any], wanted: ModelConfig, stored: ModelConfig) -> Iterator[str]:
    """A capacity divides the sums, so it cannot change. The first run may have chosen or raised it."""
    kept = stored.descriptor.neighbor_lists()
    for key, request in wanted.descriptor.neighbor_lists().items():
        if key not in kept or request.sel == kept[key].sel:
            continue
        asked, has = (each if isinstance(each, list) else [each] for each in (request.sel, kept[key].sel))
        if isinstance(request.sel, str) or all(a <= b for a, b in zip(asked, has, strict=False)):  # type: ignore[operator]
            *parents, name = key.split(".")
            owner = section["descriptor"]
            for parent in parents:
                owner = owner[parent]
            owner[name] = kept[key].sel
            yield f"model.descriptor.{key} is {kept[key].sel}"
