"""Reading and writing a whole `.dp` file."""

from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from dptrain.config.findings import shown
from dptrain.config.linear import deepmd_script
from dptrain.config.load import parse_stored_model
from dptrain.config.model import BRIDGING_KEYS, ModelConfig
from dptrain.data.faults import cause
from dptrain.data.readers.hdf5 import H5PY_ERRORS
from dptrain.errors import UserError
from dptrain.formats.dp import atomic
from dptrain.formats.dp.container import (
    Constant,
    FormatError,
    Tree,
    Variable,
    fill,
    read_tree,
    tagged,
    variables,
    write_tree,
)
from dptrain.formats.dp.descriptors import MAPPINGS
from dptrain.formats.stored import StoredModel, WeightLimit, stored_model
from dptrain.model.core import RepulsiveCore
from dptrain.model.potential import Potential

# The version of what we keep under the top-level key "dptrain".
FORMAT = 1

# The types of a model that encloses an atomic one.
# DeePMD-kit does not know the last two, and so refuses what it would get wrong.
_DPA4 = "SeZM"
_DPA4_PROPERTY = "SeZMProperty"
_WITH_ZBL = "dptrain_with_zbl"
_WITH_CORE = "dptrain_with_repulsive_core"
# DeePMD-kit 3.2.0 rebuilds the model of a `.pth` with this smin_alpha, whatever the input says.
_ONLY_ALPHA = 0.1


def write_dp(path: Path, stored: StoredModel, *, for_tensorflow: bool = False) -> None:
    """Write a model as a `.dp` file.

    With `for_tensorflow`, the bias goes into the fitting net: only there does it survive in a `.pb`.
    """
    node = atomic.describe(stored.model)
    if for_tensorflow and "fitting" in node:
        node["fitting"]["@variables"]["bias_atom_e"] = Variable(stored.model.bias[:, None])
        node["@variables"]["out_bias"] = Variable(torch.zeros_like(stored.model.bias)[None, :, None])
    config = stored.model.config
    node = _enclosed(node, config)
    if (core := stored.model.core) is not None:
        node = _describe_core(core) | {"model": node}
    shortest = stored.neighbor_stats.shortest
    distance = {} if shortest is None else {"min_nbor_dist": torch.tensor(shortest, dtype=torch.float64)}
    tree = {
        "software": "deepmd-kit",
        "version": "3.2.0",
        "time": str(datetime.now(UTC)),
        "backend": "PyTorch",
        "pt_version": torch.__version__,
        "model": node,
        "model_def_script": deepmd_script(config),
        **variables(**distance),
        "dptrain": {
            "format": FORMAT,
            "maker": stored.maker,
            "steps": stored.steps,
            "truncate_neighbors": config.truncate_neighbors,
            "lone_atom_energies": config.lone_atom_energies,
            "largest_neighbor_counts": stored.neighbor_stats.largest,
        },
    }
    write_tree(path, tree)


def read_dp(path: Path, *, name: Path | None = None) -> StoredModel:
    """Read a `.dp` file. If it is only a conversion of another file, errors speak of that one, `name`."""
    name = name or path
    try:
        with read_tree(path, name) as tree:
            return _read(tree, name, path.stat().st_size)
    except FormatError as error:
        raise UserError(f"{name}: {error}.") from error
    except (*H5PY_ERRORS, AttributeError, IndexError) as error:
        raise UserError(
            f"{name}: this .dp file is damaged or cut short ({type(error).__name__}: {cause(error)}). "
            "Copy or freeze it again."
        ) from error


def deepmd_objection(model: Potential) -> str | None:
    """Say why DeePMD-kit could not run this model, if there is a reason. It then refuses the model's file."""
    if model.core is not None:
        return "it has no repulsive core. LAMMPS runs this model as a .pt2"
    if model.repulsion is not None and model.config.descriptor.type != "dpa4":
        return "it adds ZBL only to DPA4"
    parts = [part.descriptor for part in model.descriptor.parts() if part.descriptor.config.type in MAPPINGS]
    if model.config.descriptor.type == "dpa4c" and model.config.fitting_net.observable is not None:
        return "it runs DPA4C only for energies"
    if model.config.fitting_net.type == "linear":
        if not all(part.knows_types for part in parts):
            return "its linear models take only descriptors with a type embedding"
        lists = sorted((spec.rcut, spec.main_list.capacity) for spec in model.graph_spec.parts())
        if any(shorter > longer for (_, shorter), (_, longer) in pairwise(lists)):
            return "in its linear models, a longer cutoff needs at least the sel of a shorter one"
    if model.short_range is not None and not model.descriptor.knows_types:
        return "its pair tables take only descriptors with a type embedding"
    return next(filter(None, (MAPPINGS[part.config.type].objection(part) for part in parts)), None)


def unscriptable_part(model: Potential) -> str | None:
    """Name the part of a model of which DeePMD-kit can make no `.pth` or `.pb`, if there is one."""
    if model.short_range is not None and model.config.smin_alpha != _ONLY_ALPHA:
        return f"smin_alpha other than {_ONLY_ALPHA}"
    kinds = (part.type for part in model.config.descriptor.parts().values())
    return next((kind for kind in kinds if kind in MAPPINGS and not MAPPINGS[kind].is_scriptable), None)


def _describe_core(core: RepulsiveCore) -> Tree:
    """Return the object that goes around the rest of a model, under its key "model"."""
    return tagged("Model", 1, type=_WITH_CORE, **variables(closest=core.closest, crowding=core.crowding))


def _enclosed(node: Tree, config: ModelConfig) -> Tree:
    """Return the object that a file has for a whole model, given its atomic model."""
    bridging = {key: getattr(config, key) for key in BRIDGING_KEYS}
    if config.descriptor.type == "dpa4":
        pairs = config.deepmd_script()["pair_exclude_types"]
        node["descriptor"]["config"]["exclude_types"] = pairs
        node["@variables"]["dens_force_rmsd"] = Constant(torch.ones((), dtype=torch.float64))
        node |= {"type": "sezm_atomic", "@version": 3, "pair_exclude_types": pairs, "active_mode": "ener"}
        bridging["bridging_method"] = config.bridging_method or "NONE"
        kind = _DPA4 if config.fitting_net.observable is None else _DPA4_PROPERTY
        return tagged("Model", 1, type=kind, atomic_model=node, **bridging)
    if config.bridging_method is not None:
        return tagged("Model", 1, type=_WITH_ZBL, atomic_model=node, **bridging)
    return node


def _unenclosed(node: Tree) -> tuple[Tree, Tree]:
    """Undo `_enclosed`. Return the inner object, and the options that were around it."""
    kind = node.get("type", atomic.STANDARD)
    if kind in (atomic.STANDARD, *atomic.LINEAR, atomic.SWITCHED):
        return node, {}
    if kind not in (_DPA4, _DPA4_PROPERTY, _WITH_ZBL):
        raise FormatError(
            f"it holds a model of type {shown(kind)}; "
            'dptrain reads "standard", "linear" and "zbl" ones, and DPA4'
        )
    inner = node["atomic_model"]
    if node["@version"] > 1 or inner["@version"] > 3:
        raise FormatError("its model has a newer version than we read")
    if node.get("lora") or inner.get("dens_fitting"):
        raise FormatError("it uses LoRA or a denoising head, which dptrain does not have")
    # Version 3 only adds that head.
    return inner | {"@version": 2}, {key: node[key] for key in BRIDGING_KEYS}


def _read(tree: Tree, path: Path, n_bytes: int) -> StoredModel:
    """Build a fresh model from the options in a file of `n_bytes`, and fill it with the file's arrays."""
    outermost = tree["model"]
    has_core = outermost.get("type") == _WITH_CORE
    node, outer_options = _unenclosed(outermost["model"] if has_core else outermost)
    ours = tree.get("dptrain", {})
    if ours.get("format", FORMAT) > FORMAT:
        raise FormatError(f"it has format {ours['format']}, from a newer dptrain; upgrade to read it")
    # A model from DeePMD-kit has only ever seen lists that were cut at `sel`.
    options = atomic.read_options(node, tree.get("model_def_script") or {}) | outer_options
    options["truncate_neighbors"] = ours.get("truncate_neighbors", True)
    options["lone_atom_energies"] = ours.get("lone_atom_energies")
    options["repulsive_core"] = has_core
    config = parse_stored_model(options, str(path))
    with WeightLimit(path, n_bytes):
        model = Potential(config)

    atomic.fill_model(model, node)
    if model.core is not None:
        fill(_describe_core(model.core), outermost, "model")

    neighbor_stats = {"largest": ours.get("largest_neighbor_counts", {}), "shortest": _read_shortest(tree)}
    maker = ours.get("maker") or f"DeePMD-kit {tree.get('version', '')}".strip()
    return stored_model(model, neighbor_stats, maker, ours.get("steps"))


def _read_shortest(tree: Tree) -> float | None:
    """Return the shortest distance in the training data, in Å, if the file has it."""
    dataset = tree.get("@variables", {}).get("min_nbor_dist")
    if dataset is None:
        return None
    if dataset.size != 1 or not 0 <= dataset[()].item() < np.inf:
        raise FormatError("its min_nbor_dist is not a distance")
    return dataset[()].item()
