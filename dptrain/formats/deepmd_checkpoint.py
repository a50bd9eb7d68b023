"""Reading DPA4 and DPA4C from DeePMD-kit's checkpoints, without DeePMD-kit.

Its `dp` command converts neither DPA4C's checkpoints nor single branches of DPA4's in reasonable time. But
a checkpoint has the input's `model` section, and it names the weights much as a `.dp` file does.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dptrain.config.descriptors.dpa4c import DPA4CConfig
from dptrain.config.load import parse_stored_model
from dptrain.config.model import names_dpa4
from dptrain.errors import UserError
from dptrain.formats.dp import atomic
from dptrain.formats.dp.container import Constant, FormatError, Variable, fill
from dptrain.formats.dp.descriptors import dpa4
from dptrain.formats.stored import StoredModel, WeightLimit, stored_model
from dptrain.model.potential import Potential

# DeePMD-kit's name for the only branch of a model.
_ONLY_BRANCH = "Default"
# The names of a weight differ, between its two trainers and a `.dp` file, only in these parts and spellings.
_CONTAINERS = {"@variables", "layers", "linear", "nets", "networks", "_networks", "filter_layers", "net"}
_SPELLINGS = {"matrix": "w", "bias": "b", "fitting_net": "fitting"}


def is_read_directly(weights: Mapping[str, Any], head: str | None) -> bool:
    """Tell whether a branch of a checkpoint is one for `read_branch`."""
    section = _section_of(weights, head)
    descriptor = section.get("descriptor")
    return names_dpa4(section) or (
        isinstance(descriptor, dict) and descriptor.get("type") in DPA4CConfig.type_names()
    )


def read_branch(path: Path, weights: Mapping[str, Any], head: str | None) -> StoredModel:
    """Return the model of one branch, given all that the checkpoint at `path` holds of the models."""
    config = parse_stored_model(_section_of(weights, head), str(path))
    with WeightLimit(path, path.stat().st_size):
        model = Potential(config)

    prefix = f"model.{head or _ONLY_BRANCH}."
    own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    arrays = {_plain_name(name): _as_array(value) for name, value in own.items()}
    template = atomic.describe(model)
    try:
        if config.descriptor.type == "dpa4":
            dpa4.require_version(round(float(arrays.get("atomic_model.descriptor.version_tensor", 1.0)), 3))
        for name, variable in _variables(template, "atomic_model"):
            fill(variable, arrays.get(_plain_name(name)), _plain_name(name))
        shortest = float(arrays.get("min_nbor_dist", arrays.get("_min_nbor_dist", -1)))
    except FormatError as error:
        raise UserError(f"{path}: {error}.") from error
    except TypeError as error:
        raise UserError(f"{path}: this checkpoint is damaged ({error}).") from error
    atomic.add_fitting_bias(model, template)

    neighbor_stats = {"shortest": shortest if 0 < shortest < torch.inf else None}
    return stored_model(model, neighbor_stats, "DeePMD-kit", None)


def _section_of(weights: Mapping[str, Any], head: str | None) -> dict[str, Any]:
    script = weights["_extra_state"].get("model_params", {})
    return dict(script if head is None else script["model_dict"][head])


def _as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return None
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()


def _plain_name(name: str) -> str:
    return ".".join(_SPELLINGS.get(part, part) for part in name.split(".") if part not in _CONTAINERS)


def _variables(tree: Any, name: str) -> Iterator[tuple[str, Variable]]:
    """Yield the variables of a tree that hold weights or statistics, each with its dotted path."""
    if isinstance(tree, Variable) and not isinstance(tree, Constant):
        yield name, tree
    elif isinstance(tree, dict | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _variables(branch, f"{name}.{key}")
