"""The *atomic models* of a `.dp` file, each of which gives every atom an energy or a value.

A standard one has a descriptor and a fitting net. A pair table is another. The linear model, and the model
that switches to a table at short range, hold a list of those two kinds, each with a bias of its own. dptrain
has one bias for the whole model, which it writes at the outermost level.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.config.findings import shown
from dptrain.config.fitting.energy import FittingBase
from dptrain.config.fitting.linear import LinearFittingConfig
from dptrain.config.fitting.values import PropertyFittingConfig
from dptrain.data.pair_table import Splines
from dptrain.formats.dp import fitting
from dptrain.formats.dp.container import Constant, FormatError, Tree, Variable, fill, tagged, variables
from dptrain.formats.dp.descriptors import describe_descriptor, read_descriptor_options
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.descriptors.hybrid import PairEnergy
from dptrain.model.fitting import Fitting
from dptrain.model.pair_table import PairTable
from dptrain.model.potential import Potential
from dptrain.model.values import PropertyReadout

STANDARD = "standard"
# DeePMD-kit 3.2.0's PyTorch backend writes the second name, and reads only the first.
LINEAR = ("linear_ener", "linear")
SWITCHED = "zbl"
_TABLE = "pairtab"
# What a table is called if the file does not say where it came from.
_UNKNOWN_FILE = "table.txt"


@dataclass
class _ForAllTypes(Variable):
    """A vector, (width,), that the file repeats for each type, as (1, types, width)."""

    n_types: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.n_types, len(self.tensor)

    def get(self) -> NDArray[Any]:
        return np.tile(super().get(), (1, self.n_types, 1))

    def set(self, array: NDArray[Any], place: str) -> None:
        if (array != array[0, 0]).any() or not array.all():
            raise FormatError(
                f"{place} differs between the types or holds a zero, which dptrain cannot reproduce"
            )
        super().set(array[0, 0], place)


def describe(model: Potential) -> Tree:
    """Return the file's object for a model without ZBL or a core. Its variables are the model's tensors."""
    config = model.config
    options = config.fitting_net
    if isinstance(options, LinearFittingConfig):
        children = []
        for index, (part, net) in enumerate(zip(model.descriptor.parts(), options.nets, strict=True)):
            descriptor = part.descriptor
            if isinstance(descriptor, PairEnergy):
                children.append(_table(descriptor.table, descriptor.config.sel, model))
            else:
                reader = model.reader_of(index)
                assert reader is not None and net is not None
                children.append(_standard(descriptor, reader.net, net, model, excluded=[]))
        return _whole(model, LINEAR[0], 3, model.bias) | {"models": children, "weights": options.weights}

    assert isinstance(model.fitting, Fitting)
    if model.short_range is None:
        node = _standard(model.descriptor, model.fitting, options, model, config.atom_exclude_types)
        return node | _whole(model, STANDARD, 2, model.bias)
    learned = _standard(model.descriptor, model.fitting, options, model, excluded=[])
    table = _table(model.short_range.table, model.graph_spec.main_list.capacity, model)
    outer_bias = model.bias
    if not config.srtab_add_bias:
        learned |= _biases(model.bias)
        outer_bias = torch.zeros_like(model.bias)
    switch = config.model_dump(include={"sw_rmin", "sw_rmax", "smin_alpha"})
    return _whole(model, SWITCHED, 2, outer_bias) | switch | {"models": [learned, table], "weights": "mean"}


def _whole(model: Potential, kind: str, version: int, bias: Tensor) -> Tree:
    """Return the keys of the outermost atomic model."""
    config = model.config
    node: Tree = _common(kind, config.type_map, bias) | {"@version": version}
    if isinstance(model.readout, PropertyReadout):
        node["@variables"]["out_std"] = _ForAllTypes(model.readout.spread, len(bias))
    return node | config.model_dump(mode="json", include={"atom_exclude_types", "pair_exclude_types"})


def _common(kind: str, type_map: list[str], bias: Tensor) -> Tree:
    keys: Tree = {"atom_exclude_types": [], "pair_exclude_types": [], "rcond": None, "preset_out_bias": None}
    return tagged("Model", 2, type=kind, type_map=type_map, **keys, **_biases(bias))


def _biases(bias: Tensor) -> Tree:
    rows = bias.view(1, len(bias), -1)
    return variables(out_bias=rows, out_std=Constant(torch.ones_like(rows)))


def _standard(
    descriptor: Descriptor, net: Fitting, options: FittingBase, model: Potential, excluded: list[int]
) -> Tree:
    type_map = model.config.type_map
    return _common(STANDARD, type_map, torch.zeros_like(model.bias)) | {
        "descriptor": describe_descriptor(descriptor, type_map),
        "fitting": fitting.describe(net, options, descriptor, type_map, excluded),
    }


def _table(table: PairTable, sel: int | str, model: Potential) -> Tree:
    """Describe a pair table. Beside the splines, the file has the rows through which they pass."""
    coefficients = table.coefficients.cpu()
    n_types, _, n_pieces, _ = coefficients.shape
    start = float(table.start)
    step = float(table.step)
    first, second = torch.triu_indices(n_types, n_types)
    pieces = coefficients[first, second]
    energies = torch.cat([pieces[..., 3], pieces[:, -1].sum(1, keepdim=True)], 1)
    distances = start + step * torch.arange(n_pieces + 1, dtype=torch.float64)
    arrays = variables(
        vdata=Constant(torch.cat([distances[None], energies]).T),
        tab_info=Constant(distances.new_tensor([start, step, n_pieces, n_types])),
        tab_data=table.coefficients.view(-1),
    )
    grid = {"rmin": start, "rmax": float(distances[-1]), "hh": step, "nspline": n_pieces}
    splines = tagged("PairTab", 1, **grid, ntypes=n_types, rcut=table.rcut, **arrays)
    node = _common(_TABLE, model.config.type_map, torch.zeros_like(model.bias))
    return node | {"tab": splines, "rcut": table.rcut, "sel": sel}


def read_options(node: Tree, script: Tree) -> Tree:
    """Return the `model` section that builds an atomic model. Only the file's `script` names its tables."""
    options = {key: node.get(key, []) for key in ("type_map", "atom_exclude_types", "pair_exclude_types")}
    kind = node.get("type", STANDARD)
    if kind not in (*LINEAR, SWITCHED):
        return options | _read_nets(node, options["atom_exclude_types"])
    children = node["models"]
    for child in children:
        has_own_types = child["type_map"] != node["type_map"]
        if has_own_types or child.get("atom_exclude_types") or child.get("pair_exclude_types"):
            raise FormatError(
                "one of its parts has a type_map or exclusions of its own, which dptrain does not have"
            )
    if kind == SWITCHED:
        net, table = children
        options |= _read_nets(net, []) | {key: node[key] for key in ("sw_rmin", "sw_rmax", "smin_alpha")}
        has_own_bias = not np.array_equal(_bias_in(net), _bias_in(table))
        return options | {
            "use_srtab": script.get("use_srtab") or _UNKNOWN_FILE,
            "srtab_add_bias": not has_own_bias,
        }

    entries = []
    scripted_entries: list[Tree] = script.get("models") or [{}] * len(children)
    for child, scripted in zip(children, scripted_entries, strict=True):
        if child["type"] == _TABLE:
            file = scripted.get("tab_file") or _UNKNOWN_FILE
            entries.append({"type": _TABLE, "tab_file": file, "rcut": child["rcut"], "sel": child["sel"]})
        else:
            entries.append(_read_nets(child, []))
    return options | {"type": "linear_ener", "models": entries, "weights": node.get("weights", "mean")}


def _read_nets(node: Tree, excluded: list[int]) -> Tree:
    if node.get("type", STANDARD) not in (STANDARD, "sezm_atomic"):
        raise FormatError(f"it has a part of type {shown(node['type'])}, which dptrain does not have")
    if node["fitting"].get("spin"):
        raise FormatError("it uses spin, which dptrain does not have")
    if not set(node["fitting"].get("exclude_types", [])) <= set(excluded):
        raise FormatError("its fitting net has exclude_types of its own, which dptrain does not have")
    return {
        "descriptor": read_descriptor_options(node["descriptor"]),
        "fitting_net": fitting.read_options(node["fitting"]),
    }


def _bias_in(child: Tree) -> NDArray[Any]:
    """Return the whole bias of a net or a table in a file, (types,)."""
    bias = np.zeros(len(child["type_map"]))
    for owner, name in ((child, "out_bias"), (child.get("fitting", {}), "bias_atom_e")):
        if (array := (owner.get("@variables") or {}).get(name)) is not None:
            if array.size != len(bias):
                raise FormatError(f"the {name} of one of its parts has not one number for each type")
            bias += array[()].ravel()
    return bias


def fill_model(model: Potential, node: Tree) -> None:
    """Give a model that `read_options` has described the arrays of the file's object."""
    children = node.get("models", [])
    tables = [child["tab"]["@variables"] for child in children if child["type"] == _TABLE]
    for table, arrays in zip(model.pair_tables, tables, strict=True):
        if arrays["tab_info"].shape != (4,):
            raise FormatError("the grid of its pair table is not four numbers")
        start, step, *_ = arrays["tab_info"][()].tolist()
        if not (np.isfinite(start) and 0 < step < np.inf):
            raise FormatError("the grid of its pair table is not one of distances")
        n_pieces = max(arrays["tab_data"].size // (4 * table.n_types**2), 1)
        table.assign(Splines(start, step, np.zeros((table.n_types, table.n_types, n_pieces, 4))))

    template = describe(model)
    if not node.get("@variables"):
        del template["@variables"]
    fill(template, node, "model")
    if not children:
        add_fitting_bias(model, template)
        return
    outer = (
        torch.zeros_like(model.bias)
        if "@variables" not in template
        else template["@variables"]["out_bias"].tensor
    )
    inner = [torch.from_numpy(_bias_in(child)) for child in children]
    if isinstance(options := model.config.fitting_net, LinearFittingConfig):
        model.bias += sum(weight * bias for weight, bias in zip(options.weights, inner, strict=True))
    elif model.config.srtab_add_bias:
        model.bias += inner[0]
    elif outer.any() or inner[1].any():
        raise FormatError("its net and its pair table have different biases, which dptrain cannot reproduce")
    else:
        model.bias.copy_(inner[0])


def add_fitting_bias(model: Potential, filled: Tree) -> None:
    """Add the fitting net's bias, from a standard model's tree that has been filled, to the model's.

    Files that began in TensorFlow keep the whole bias there.
    """
    options = model.config.fitting_net
    own = filled["fitting"]["@variables"]["bias_atom_e"]
    if not isinstance(own, fitting.Zeros):
        model.bias += own.tensor.view_as(model.bias)
    if isinstance(options, PropertyFittingConfig) and not options.distinguish_types:
        model.bias.copy_(model.bias[0].clone())  # DeePMD-kit reads no other row
