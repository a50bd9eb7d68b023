"""Starting from a stored model, under an input that must describe it."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dptrain.config.load import parse_model
from dptrain.config.model import ModelConfig
from dptrain.errors import UserError
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

# These act when a model is first made, or on how it is trained. They do not change what it computes.
_FREE = {
    *(
        "seed",
        "trainable",
        "trainable_ln",
        "data_stat_nbatch",
        "data_stat_protect",
        "rcond",
        "preset_out_bias",
    ),
    *("set_davg_zero", "fix_stat_std", "update_residual", "update_residual_init", "truncate_neighbors"),
}


def inherit_model(wanted: ModelConfig, stored: Potential, source: Path) -> Potential:
    """Return a model with the weights, statistics and capacities of `stored`."""
    section = wanted.model_dump(mode="json")
    if "truncate_neighbors" not in wanted.model_fields_set:
        section["truncate_neighbors"] = stored.config.truncate_neighbors
    if wanted.descriptor.type == stored.config.descriptor.type:
        _keep_capacities(section, wanted, stored.config, source)

    if differences := list(differing_keys(section, stored.config.model_dump(mode="json"), "model", _FREE)):
        raise UserError(
            f"The input does not describe the model in {source}:\n  "
            + "\n  ".join(differences[:10])
            + f"\n`dptrain show {source}` prints the input that does."
        )
    model = Potential(parse_model(section, str(source)))
    model.load_state_dict(stored.state_dict())
    return model


def differing_keys(ours: Any, theirs: Any, path: str, ignored: set[str]) -> Iterator[str]:
    """A line for each key in which an input differs from a stored one."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ["type"] if ours.get("type") != theirs.get("type") else ours:
            if key not in ignored:
                yield from differing_keys(ours[key], theirs.get(key), f"{path}.{key}", ignored)
    elif ours != theirs:
        yield f"{path} is {json.dumps(ours)}, but was {json.dumps(theirs)}"


def _keep_capacities(section: dict[str, Any], wanted: ModelConfig, stored: ModelConfig, source: Path) -> None:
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
            log.info(f"model.descriptor.{key} is {kept[key].sel}, as in {source}.")
