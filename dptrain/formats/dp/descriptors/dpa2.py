"""DPA2 in a `.dp` file."""

from dptrain.config.descriptors.dpa2 import DPA2Config
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Tree, tagged, variables
from dptrain.formats.dp.descriptors.dpa1 import typed_embedding
from dptrain.model.descriptors.dpa2 import DPA2, REPFORMER, REPINIT, THREE_BODY, RepformerLayer
from dptrain.model.descriptors.messages import ATTENTION_SHIFT

# DeePMD-kit refuses this version. It marks the models that it would load wrongly, or not at all.
_OURS_ONLY = 1003
_OPTIONS = (
    "type precision trainable exclude_types env_protection concat_output_tebd use_tebd_bias smooth "
    "add_tebd_to_repinit_out"
)
_NOT_IN_LAYERS = {
    "nsel",
    "nlayers",
    "direct_dist",
    "set_davg_zero",
    "update_residual",
    "update_residual_init",
}


def read_options(node: Tree) -> Tree:
    if node["@version"] != _OURS_ONLY:
        blocks.require_version(node, (1, 2, 3, 4))
    repformer = node["repformer_args"]
    if node["@version"] < 3:  # these options came later, and are on by default
        repformer = repformer | dict.fromkeys(("use_sqrt_nnei", "g1_out_conv", "g1_out_mlp"), False)
    sections = {"repinit": node["repinit_args"], "repformer": repformer}
    # Files from before the option always have the bias.
    return {"use_tebd_bias": True} | blocks.known_options(node, DPA2Config) | sections


def objection(descriptor: DPA2) -> str | None:
    repinit = descriptor.config.repinit
    g1_dim = descriptor.config.repformer.g1_dim
    two_body = descriptor.two_body_channels
    if repinit.use_three_body and g1_dim in (two_body, two_body + repinit.three_body_neuron[-1]):
        return (
            f"it misreads a three-body DPA2 whose repformer.g1_dim ({g1_dim}) equals the width of repinit's "
            "output, with or without the three-body part; any other g1_dim works"
        )
    return None


def describe(descriptor: DPA2, type_map: list[str]) -> Tree:
    config = descriptor.config
    n_types = len(type_map)

    def environment(list_name: str) -> Tree:
        return blocks.environment(descriptor, descriptor.environment(list_name))

    layers = [
        _layer(layer, config, n_types) for layer in descriptor.layers if isinstance(layer, RepformerLayer)
    ]
    g1_embd = tagged("Identity", 1) if descriptor.g1_embd is None else blocks.layer(descriptor.g1_embd)
    node = tagged(
        "Descriptor",
        _OURS_ONLY if objection(descriptor) else 3,
        **blocks.options(config, _OPTIONS),
        ntypes=n_types,
        type_map=type_map,
        use_econf_tebd=False,
        repinit_args=config.repinit.model_dump(mode="json"),
        repformer_args=config.repformer.model_dump(mode="json"),
        type_embedding=blocks.type_embedding(descriptor.types, type_map),
        g1_shape_tranform=g1_embd,  # DeePMD-kit's spelling
        **blocks.layers(descriptor, "tebd_transform"),
        repinit_variable=typed_embedding(descriptor.two_body, n_types) | environment(REPINIT),
        repformers_variable={
            **blocks.layers(descriptor, "g2_embd"),
            "repformer_layers": layers,
            **environment(REPFORMER),
        },
    )
    if descriptor.three_body is not None:
        three_body = typed_embedding(descriptor.three_body, n_types)
        node["repinit_three_body_variable"] = three_body | environment(THREE_BODY)
    return node


def _layer(layer: RepformerLayer, config: DPA2Config, n_types: int) -> Tree:
    repformer = config.repformer
    node = tagged("RepformerLayer", 2, **repformer.model_dump(mode="json", exclude=_NOT_IN_LAYERS))
    node |= blocks.options(config, "smooth precision") | {
        "ntypes": n_types,
        "sel": [repformer.nsel],
        "update_chnnl_2": layer.linear2 is not None,
        "update_g2_has_g1g1": layer.proj_g1g1g2 is not None,
        "update_g2_has_attn": layer.pair_values is not None,
        "update_h2": layer.h_heads is not None,
    }
    node |= blocks.layers(layer, "linear1 linear2 g1_self_mlp proj_g1g2 proj_g1g1g2")
    node |= _attention(layer, config)
    if repformer.update_style == "res_residual":
        merges = {"g1_residual": layer.g1_merge, "g2_residual": layer.g2_merge, "h2_residual": layer.h_merge}
        node |= variables(**{name: list(merge.gains) for name, merge in merges.items()})
    return node


def _attention(layer: RepformerLayer, config: DPA2Config) -> Tree:
    """Describe those kinds of attention that a layer has."""
    repformer = config.repformer
    node = {}
    pair = {"input_dim": repformer.g2_dim, "head_num": repformer.attn2_nhead, "precision": config.precision}
    softmax = {"smooth": config.smooth, "attnw_shift": ATTENTION_SHIFT}
    if layer.pair_weights is not None:
        keys = {"hidden_dim": repformer.attn2_hidden, "has_gate": repformer.attn2_has_gate}
        node["attn2g_map"] = tagged(
            "Atten2Map", 1, **pair, **softmax, **keys, **blocks.layers(layer.pair_weights, "mapqk")
        )
    if layer.pair_values is not None and layer.pair_norm is not None:
        weights = blocks.layers(layer.pair_values, "mapv head_map")
        node["attn2_mh_apply"] = tagged("Atten2MultiHeadApply", 1, **pair, **weights)
        node["attn2_lm"] = blocks.layer_norm(layer.pair_norm)
    if layer.h_heads is not None:
        node["attn2_ev_apply"] = tagged("Atten2EquiVarApply", 1, **pair, head_map=blocks.layer(layer.h_heads))
    if layer.loc_attn is not None:
        sizes = {
            "input_dim": repformer.g1_dim,
            "hidden_dim": repformer.attn1_hidden,
            "head_num": repformer.attn1_nhead,
        }
        weights = blocks.layers(layer.loc_attn, "mapq mapkv head_map")
        node["loc_attn"] = tagged("LocalAtten", 1, precision=config.precision, **sizes, **softmax, **weights)
    return node
