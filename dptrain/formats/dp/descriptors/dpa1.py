"""DPA1 in a `.dp` file."""

from dptrain.config.descriptors.dpa1 import DPA1Config
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Tree, Variable, tagged
from dptrain.formats.dp.descriptors.se_e2 import MOMENT_OPTIONS
from dptrain.model.descriptors.base import ONLY_LIST
from dptrain.model.descriptors.dpa1 import DPA1, Attention
from dptrain.model.descriptors.embedding import TypedEmbedding

_OPTIONS = (
    f"{MOMENT_OPTIONS} tebd_dim attn attn_layer attn_dotr scaling_factor normalize temperature trainable_ln "
    "ln_eps concat_output_tebd use_tebd_bias"
)


def read_options(node: Tree) -> Tree:
    blocks.require_version(node, (1, 2, 3, 4))
    # Files from before the option always have the bias.
    return {"use_tebd_bias": True} | blocks.known_options(node, DPA1Config)


def describe(descriptor: DPA1, type_map: list[str]) -> Tree:
    config = descriptor.config
    # The type se_atten_v2 fixes these two options, so its object has no keys for them.
    modes = "" if config.type == "se_atten_v2" else " tebd_input_mode smooth_type_embedding"
    node = tagged(
        "Descriptor",
        2,
        **blocks.options(config, _OPTIONS + modes),
        **blocks.environment(descriptor, descriptor.environment),
        **typed_embedding(descriptor.embedding, len(type_map)),
        sel=[descriptor.capacity(ONLY_LIST)],
        attention_layers=_attention(descriptor),
        attn_mask=False,
        type_embedding=blocks.type_embedding(descriptor.types, type_map),
        use_econf_tebd=False,
        ntypes=len(type_map),
        type_map=type_map,
        spin=None,
    )
    if descriptor.degree_gain is not None:
        node |= {"@version": 4, "lmax": config.lmax}
        node["@variables"]["degree_gain_raw"] = Variable(descriptor.degree_gain)
    return node


def typed_embedding(module: TypedEmbedding, n_types: int) -> Tree:
    """Describe the net of an embedding and, in strip mode, that of its types."""
    nets = {"embeddings": module.net, "embeddings_strip": module.strip}
    return {
        key: blocks.embedding_collection(net, n_types, n_type_axes=0)
        for key, net in nets.items()
        if net is not None
    }


def _attention(descriptor: DPA1) -> Tree:
    """Describe all layers of attention. The file repeats their options at three levels."""
    config = descriptor.config
    shared = blocks.options(config, "scaling_factor normalize temperature precision") | {
        "nnei": descriptor.capacity(ONLY_LIST),
        "embed_dim": config.neuron[-1],
        "hidden_dim": config.attn,
        "dotr": config.attn_dotr,
        "do_mask": False,
    }
    outer = shared | blocks.options(config, "trainable_ln ln_eps")
    inner = shared | {"num_heads": 1, "bias": True, "smooth": config.smooth_type_embedding}
    layers = [
        {
            **outer,
            "attn_layer_norm": blocks.layer_norm(layer.norm),
            "attention_layer": inner
            | {"in_proj": blocks.layer(layer.in_proj), "out_proj": blocks.layer(layer.out_proj)},
        }
        for layer in descriptor.attention
        if isinstance(layer, Attention)
    ]
    return tagged("NeighborGatedAttention", 1, layer_num=len(layers), attention_layers=layers, **outer)
