"""The fitting nets in a `.dp` file."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.config.findings import shown
from dptrain.config.fitting.energy import FittingBase, GatedFittingConfig, PlainFittingConfig, PlainNetConfig
from dptrain.config.fitting.values import (
    DipoleFittingConfig,
    DosFittingConfig,
    PolarFittingConfig,
    PropertyFittingConfig,
)
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import FormatError, Tree, Variable, tagged, variables
from dptrain.model.descriptors.base import Descriptor
from dptrain.model.fitting import Fitting, GatedFitting, PlainFitting

_OPTIONS = (
    "neuron activation_function precision numb_fparam numb_aparam dim_case_embd default_fparam "
    "use_aparam_as_mask rcond"
)
# By the `type` in a file.
_CONFIGS: dict[str, type[FittingBase]] = {
    "ener": PlainFittingConfig,
    "sezm_ener": GatedFittingConfig,
    "dipole": DipoleFittingConfig,
    "polar": PolarFittingConfig,
    "dos": DosFittingConfig,
    "property": PropertyFittingConfig,
}


@dataclass
class Zeros(Variable):
    """An array that DeePMD-kit's PyTorch backend leaves at 0, and for which dptrain has no place."""

    def set(self, array: NDArray[Any], place: str) -> None:
        if np.any(array):
            raise FormatError(f"{place} is not zero, which dptrain cannot reproduce")


def read_options(node: Tree) -> Tree:
    """Turn the file's fitting net into the input's `fitting_net` section."""
    kind = node["type"]
    if kind not in _CONFIGS:
        raise FormatError(f"its fitting net is of type {shown(kind)}; dptrain has {', '.join(_CONFIGS)}")
    section = blocks.known_options(node, _CONFIGS[kind])
    flags = section.get("trainable")
    if isinstance(flags, list) and len(set(flags)) == 1:
        section["trainable"] = flags[0]
    if kind == "polar":
        scale = node["@variables"]["scale"]
        if scale.size != len(node["type_map"]):
            raise FormatError("its fitting net has not one scale for each type")
        section["scale"] = scale[()].astype(float).ravel().tolist()
    elif kind == "dos":
        section["numb_dos"] = node["dim_out"]
    elif kind == "property":
        # Files from before the option have one bias for all types.
        section = {"distinguish_types": False, "property_name": node["var_name"]} | section
    return {key: value for key, value in section.items() if value is not None}


def describe(
    fitting: Fitting, config: FittingBase, descriptor: Descriptor, type_map: list[str], excluded: list[int]
) -> Tree:
    """Describe a fitting net. Its own bias is zero, since the file keeps ours with the model."""
    n_types = len(type_map)
    if isinstance(config, GatedFittingConfig):
        assert isinstance(fitting, GatedFitting)
        own_keys = _gated_keys(fitting, config, descriptor.channels, n_types)
    else:
        assert isinstance(fitting, PlainFitting) and isinstance(config, PlainNetConfig)
        own_keys = _plain_keys(fitting, config, n_types)
    arrays: dict[str, Any] = {"case_embd": fitting.case_embd}
    for name, module in (("fparam", fitting.fparam), ("aparam", fitting.aparam)):
        arrays[f"{name}_avg"] = None if module is None else module.mean
        arrays[f"{name}_inv_std"] = None if module is None else module.inv_std
    bias = torch.zeros(n_types, fitting.head.w.shape[-1], dtype=torch.float64)
    arrays["bias_atom_e"] = bias if config.type in ("ener", "dpa4_ener", "dos") else Zeros(bias)
    if isinstance(config, PolarFittingConfig):
        arrays["scale"] = torch.tensor(config.scale, dtype=torch.float64).expand(n_types)[:, None].clone()
        arrays["constant_matrix"] = Zeros(bias.new_zeros(n_types))
    node = tagged(
        "Fitting",
        4,
        **own_keys,
        ntypes=n_types,
        type_map=type_map,
        dim_descrpt=descriptor.channels,
        **blocks.options(config, _OPTIONS),
        mixed_types=not fitting.per_type,
        exclude_types=excluded,
        trainable=[layer.w.requires_grad for layer in fitting.linear_layers()],
        tot_ener_zero=False,
        layer_name=None,
        spin=None,
        **variables(**arrays),
    )
    return node | _keys_of_output(config, descriptor)


def _keys_of_output(config: FittingBase, descriptor: Descriptor) -> Tree:
    """Return the keys that say what a net gives."""
    of_tensor = {"var_name": config.type, "embedding_width": descriptor.vector_channels}
    match config:
        case DipoleFittingConfig():
            return of_tensor | {"r_differentiable": True, "c_differentiable": True}
        case PolarFittingConfig():
            return of_tensor | {"@version": 5, **blocks.options(config, "fit_diag shift_diag")}
        case DosFittingConfig():
            return {"var_name": "dos", "dim_out": config.numb_dos, "atom_ener": None}
        case PropertyFittingConfig():
            options = blocks.options(config, "task_dim intensive distinguish_types")
            named = {"var_name": config.property_name, "dim_out": config.task_dim, "atom_ener": None}
            return {"@version": 6, **options, **named}
    return {"var_name": "energy", "dim_out": 1, **blocks.options(config, "atom_ener")}


def _plain_keys(fitting: PlainFitting, config: PlainNetConfig, n_types: int) -> Tree:
    indices = range(n_types) if fitting.per_type else [None]
    networks = []
    for index in indices:
        keys = blocks.net_keys(fitting.net, config.precision, index)
        keys["layers"].append(blocks.layer(fitting.head, index=index))
        networks.append(tagged("FittingNetwork", 1, out_dim=fitting.head.w.shape[-1], bias_out=True, **keys))
    nets = blocks.collection("fitting_network", n_types, int(fitting.per_type), networks)
    return {"type": config.type, "resnet_dt": config.resnet_dt, "nets": nets}


def _gated_keys(fitting: GatedFitting, config: GatedFittingConfig, channels: int, n_types: int) -> Tree:
    *hidden_layers, head = fitting.linear_layers()
    arrays: dict[str, Tensor | None] = {"output_layer.matrix": head.w}
    for number, layer in enumerate(hidden_layers):
        arrays[f"hidden_layers.{number}.linear.matrix"] = layer.w
        arrays[f"hidden_layers.{number}.linear.bias"] = layer.b
    if (modulation := fitting.net.modulation) is not None:
        arrays["case_film.case_layer1.matrix"] = modulation.hidden.w
        arrays["case_film.case_layer2.matrix"] = modulation.code.w
        arrays["case_film.adam_case_film_scale_strength_log"] = modulation.scale_strength
        arrays["case_film.adam_case_film_shift_strength_log"] = modulation.shift_strength
        for number, weight in enumerate(modulation.outputs.parameters()):
            arrays[f"case_film.projectors.{number}"] = weight
    shared = {"resnet_dt": False, "case_film_embd": config.modulates}
    network = tagged(
        "GLUFittingNet",
        1,
        in_dim=fitting.net.widths[0],
        out_dim=1,
        bias_out=False,
        descriptor_dim=channels,
        **blocks.options(config, "neuron activation_function precision dim_case_embd"),
        **shared,
        **variables(**arrays),
    )
    return {
        "type": "sezm_ener",
        **shared,
        "nets": blocks.collection("sezm_fitting_network", n_types, 0, [network]),
    }
