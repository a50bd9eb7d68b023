"""DPA3 in a `.dp` file."""

from dptrain.config.descriptors.dpa3 import DPA3Config
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Tree, tagged, variables
from dptrain.model.descriptors.dpa3 import DPA3, RepflowLayer

_OPTIONS = (
    "type precision trainable exclude_types env_protection concat_output_tebd use_tebd_bias "
    "activation_function add_chg_spin_ebd default_chg_spin"
)
_NOT_IN_LAYERS = {"nlayers", "fix_stat_std", "edge_init_use_dist", "use_exp_switch"}
_LINEAR = (
    "node_self_mlp node_sym_linear node_edge_linear edge_self_linear a_compress_n_linear a_compress_e_linear"
)
_LINEAR_WITH_ANGLES = "edge_angle_linear1 edge_angle_linear2 angle_self_linear"


def read_options(node: Tree) -> Tree:
    blocks.require_version(node, (1, 2))
    return blocks.known_options(node, DPA3Config) | {"repflow": node["repflow_args"]}


def describe(descriptor: DPA3, type_map: list[str]) -> Tree:
    config = descriptor.config
    n_types = len(type_map)
    layers = [
        _layer(layer, config, n_types) for layer in descriptor.layers if isinstance(layer, RepflowLayer)
    ]
    node = tagged(
        "Descriptor",
        2,
        **blocks.options(config, _OPTIONS),
        ntypes=n_types,
        type_map=type_map,
        use_econf_tebd=False,
        use_loc_mapping=True,
        repflow_args=config.repflow.model_dump(mode="json") | {"optim_update": True},
        type_embedding=blocks.type_embedding(descriptor.types, type_map),
        repflow_variable={
            **blocks.layers(descriptor, "edge_embd angle_embd"),
            "repflow_layers": layers,
            **blocks.environment(descriptor, descriptor.environment),
        },
    )
    if descriptor.charge_spin is not None:
        node["chg_embedding"] = blocks.type_embedding(descriptor.charge_spin.charge, None)
        node["spin_embedding"] = blocks.type_embedding(descriptor.charge_spin.spin, None)
        node["mix_cs_mlp"] = blocks.layer(descriptor.charge_spin.mix)
    return node


def _layer(layer: RepflowLayer, config: DPA3Config, n_types: int) -> Tree:
    repflow = config.repflow
    node = tagged(
        "RepFlowLayer", 2, optim_update=True, **repflow.model_dump(mode="json", exclude=_NOT_IN_LAYERS)
    )
    node |= blocks.options(config, "activation_function precision") | {
        "ntypes": n_types,
        "e_sel": [repflow.e_sel],
    }
    node |= blocks.layers(layer, f"{_LINEAR} {_LINEAR_WITH_ANGLES}" if repflow.update_angle else _LINEAR)
    if repflow.update_style == "res_residual":
        merges = {
            "n_residual": layer.node_merge,
            "e_residual": layer.edge_merge,
            "a_residual": layer.angle_merge,
        }
        node |= variables(**{name: list(merge.gains) for name, merge in merges.items()})
    return node
