"""Reading and writing a whole `.dp` file."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch

from dptrain.config.findings import shown
from dptrain.config.load import parse_stored_model
from dptrain.config.model import BRIDGING_KEYS, ModelConfig
from dptrain.data.faults import cause
from dptrain.data.readers.hdf5 import H5PY_ERRORS
from dptrain.errors import UserError
from dptrain.formats.dp import fitting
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

# The types of a file's model. DeePMD-kit does not know the last two, and so refuses what it would get wrong.
_STANDARD = "standard"
_DPA4 = "SeZM"
_WITH_ZBL = "dptrain_with_zbl"
_WITH_CORE = "dptrain_with_repulsive_core"


def write_dp(path: Path, stored: StoredModel, *, for_tensorflow: bool = False) -> None:
    """Write a model as a `.dp` file.

    With `for_tensorflow`, the bias goes into the fitting net: only there does it survive in a `.pb`.
    """
    node = describe_atomic_model(stored.model)
    if for_tensorflow:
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
        "model_def_script": config.deepmd_script(),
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
    return MAPPINGS[model.config.descriptor.type].objection(model.descriptor)


def add_fitting_bias(model: Potential, filled: Tree) -> None:
    """Add the fitting net's bias, from a tree that has been filled, to the model's.

    Files that began in TensorFlow keep the whole bias there.
    """
    model.bias += filled["fitting"]["@variables"]["bias_atom_e"].tensor[:, 0]


def describe_atomic_model(model: Potential) -> Tree:
    """Return the file's object for a model without ZBL. Its variables are the model's own tensors."""
    config = model.config
    bias = model.bias[None, :, None]
    return tagged(
        "Model",
        2,
        type=_STANDARD,
        **config.model_dump(mode="json", include={"type_map", "atom_exclude_types", "pair_exclude_types"}),
        rcond=None,
        preset_out_bias=None,
        descriptor=MAPPINGS[config.descriptor.type].describe(model.descriptor, config.type_map),
        fitting=fitting.describe(model),
        **variables(out_bias=bias, out_std=torch.ones_like(bias)),
    )


def _describe_core(core: RepulsiveCore) -> Tree:
    """Return the object that goes around the rest of a model, under its key "model"."""
    return tagged("Model", 1, type=_WITH_CORE, **variables(closest=core.closest, crowding=core.crowding))


def _enclosed(node: Tree, config: ModelConfig) -> Tree:
    """Return the object that a file has for a whole model, given the one from `describe_atomic_model`."""
    bridging = {key: getattr(config, key) for key in BRIDGING_KEYS}
    if config.descriptor.type == "dpa4":
        pairs = config.deepmd_script()["pair_exclude_types"]
        node["descriptor"]["config"]["exclude_types"] = pairs
        node["@variables"]["dens_force_rmsd"] = Constant(torch.ones((), dtype=torch.float64))
        node |= {"type": "sezm_atomic", "@version": 3, "pair_exclude_types": pairs, "active_mode": "ener"}
        bridging["bridging_method"] = config.bridging_method or "NONE"
        return tagged("Model", 1, type=_DPA4, atomic_model=node, **bridging)
    if config.bridging_method is not None:
        return tagged("Model", 1, type=_WITH_ZBL, atomic_model=node, **bridging)
    return node


def _unenclosed(node: Tree) -> tuple[Tree, Tree]:
    """Undo `_enclosed`. Return the inner object, and the options that were around it."""
    kind = node.get("type", _STANDARD)
    if kind == _STANDARD:
        return node, {}
    if kind not in (_DPA4, _WITH_ZBL):
        raise FormatError(f'it holds a model of type {shown(kind)}; dptrain reads "standard" ones and DPA4')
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
    options = _read_options(node) | outer_options
    options["truncate_neighbors"] = ours.get("truncate_neighbors", True)
    options["lone_atom_energies"] = ours.get("lone_atom_energies")
    options["repulsive_core"] = has_core
    config = parse_stored_model(options, str(path))
    with WeightLimit(path, n_bytes):
        model = Potential(config)

    template = describe_atomic_model(model)
    if not node.get("@variables"):
        del template["@variables"]
    fill(template, node, "model")
    add_fitting_bias(model, template)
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


def _read_options(node: Tree) -> Tree:
    """Return the `model` section of an input that builds this model."""
    descriptor = node["descriptor"]
    if descriptor["type"] not in MAPPINGS:
        raise FormatError(f"its descriptor is {shown(descriptor['type'])}; dptrain has {', '.join(MAPPINGS)}")
    for feature in ("use_econf_tebd", "spin"):
        if descriptor.get(feature) or node["fitting"].get(feature):
            raise FormatError(f"it uses {feature}, which dptrain does not have")
    excluded = node.get("atom_exclude_types", [])
    if not set(node["fitting"].get("exclude_types", [])) <= set(excluded):
        raise FormatError("its fitting net has exclude_types of its own, which dptrain does not have")
    return {
        "type_map": node["type_map"],
        "atom_exclude_types": excluded,
        "pair_exclude_types": node.get("pair_exclude_types", []),
        "descriptor": MAPPINGS[descriptor["type"]].read_options(descriptor),
        "fitting_net": fitting.read_options(node["fitting"]),
    }
