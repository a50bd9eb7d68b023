"""DPA1 in a `.dp` file."""

from dptrain.config.descriptors.dpa1 import DPA1Config
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Tree, Variable, tagged
from dptrain.formats.dp.descriptors.se_e2_a import SHARED_OPTIONS
from dptrain.model.descriptors.dpa1 import DPA1, Attention
from dptrain.model.descriptors.embedding import TypedEmbedding

_OPTIONS = (
    f"{SHARED_OPTIONS} tebd_dim attn attn_layer attn_dotr scaling_factor normalize temperature trainable_ln "
    "ln_eps concat_output_tebd use_tebd_bias"
)


def read_options(node: Tree) -> Tree:
    blocks.require_version(node, (1, 2, 3, 4))
    return {"use_tebd_bias": True} | blocks.known_options(node, DPA1Config)


def describe(descriptor: DPA1, type_map: list[str]) -> Tree:
    config, capacity = descriptor.config, descriptor.lists[0].capacity
    modes = "" if config.type == "se_atten_v2" else " tebd_input_mode smooth_type_embedding"
    node = tagged(
        "Descriptor",
        2,
        **blocks.options(config, _OPTIONS + modes),
        **blocks.environment(descriptor.environment, capacity),
        **typed_embedding(descriptor.embedding, len(type_map)),
        sel=[capacity],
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
    return {
        key: blocks.collection("embedding_network", n_types, 0, [blocks.embedding_network(net)])
        for key, net in (("embeddings", module.net), ("embeddings_strip", module.strip))
        if net is not None
    }


def _attention(descriptor: DPA1) -> Tree:
    config = descriptor.config
    shared = blocks.options(config, "scaling_factor normalize temperature precision") | {
        "nnei": descriptor.lists[0].capacity,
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
            "attn_layer_norm": blocks.layer_norm(each.norm),
            "attention_layer": inner
            | {"in_proj": blocks.layer(each.in_proj), "out_proj": blocks.layer(each.out_proj)},
        }
        for each in descriptor.attention
        if isinstance(each, Attention)
    ]
    return tagged("NeighborGatedAttention", 1, layer_num=len(layers), attention_layers=layers, **outer)
