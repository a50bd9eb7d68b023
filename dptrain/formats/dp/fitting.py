"""The fitting nets in a `.dp` file."""

from torch import Tensor

from dptrain.config.findings import shown
from dptrain.config.fitting import FittingBase, GatedFittingConfig, PlainFittingConfig
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import FormatError, Tree, tagged, variables
from dptrain.model.fitting import GatedFitting, PlainFitting
from dptrain.model.potential import Potential

_OPTIONS = (
    "neuron activation_function precision numb_fparam numb_aparam dim_case_embd default_fparam "
    "use_aparam_as_mask atom_ener rcond"
)
# By the `type` in a file.
_CONFIGS: dict[str, type[FittingBase]] = {"ener": PlainFittingConfig, "sezm_ener": GatedFittingConfig}


def read_options(node: Tree) -> Tree:
    """Turn the file's fitting net into the input's `fitting_net` section."""
    if node["type"] not in _CONFIGS:
        raise FormatError(
            f"its fitting net is of type {shown(node['type'])}; dptrain reads energy models only"
        )
    section = blocks.known_options(node, _CONFIGS[node["type"]])
    flags = section.get("trainable")
    if isinstance(flags, list) and len(set(flags)) == 1:
        section["trainable"] = flags[0]
    return {key: value for key, value in section.items() if value is not None}


def describe(model: Potential) -> Tree:
    """Describe the fitting net. Its own bias is zero, since the file keeps ours with the model."""
    config = model.config.fitting_net
    fitting = model.fitting
    n_types = len(model.config.type_map)
    if isinstance(config, GatedFittingConfig):
        assert isinstance(fitting, GatedFitting)
        own_keys = _gated_keys(fitting, config, model.descriptor.channels, n_types)
    else:
        assert isinstance(fitting, PlainFitting)
        own_keys = _plain_keys(fitting, config, n_types)
    statistics = {}
    for name, module in (("fparam", fitting.fparam), ("aparam", fitting.aparam)):
        statistics[f"{name}_avg"] = None if module is None else module.mean
        statistics[f"{name}_inv_std"] = None if module is None else module.inv_std
    return tagged(
        "Fitting",
        4,
        **own_keys,
        var_name="energy",
        dim_out=1,
        ntypes=n_types,
        type_map=model.config.type_map,
        dim_descrpt=model.descriptor.channels,
        **blocks.options(config, _OPTIONS),
        mixed_types=not fitting.per_type,
        exclude_types=model.config.atom_exclude_types,
        trainable=[layer.w.requires_grad for layer in fitting.linear_layers()],
        tot_ener_zero=False,
        layer_name=None,
        spin=None,
        **variables(bias_atom_e=model.bias.new_zeros(n_types, 1), case_embd=fitting.case_embd, **statistics),
    )


def _plain_keys(fitting: PlainFitting, config: PlainFittingConfig, n_types: int) -> Tree:
    indices = range(n_types) if fitting.per_type else [None]
    networks = []
    for index in indices:
        keys = blocks.net_keys(fitting.net, config.precision, index)
        keys["layers"].append(blocks.layer(fitting.head, index=index))
        networks.append(tagged("FittingNetwork", 1, out_dim=1, bias_out=True, **keys))
    nets = blocks.collection("fitting_network", n_types, int(fitting.per_type), networks)
    return {"type": "ener", "resnet_dt": config.resnet_dt, "nets": nets}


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
