"""se_e3 and se_e3_tebd in a `.dp` file."""

from typing import Any

import torch

from dptrain.config.descriptors.se_e3 import SeE3Config, SeE3TebdConfig
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Constant, Tree, Variable, tagged
from dptrain.formats.dp.descriptors.dpa1 import typed_embedding
from dptrain.graph.graph import pair_index
from dptrain.model.descriptors.base import ONLY_LIST
from dptrain.model.descriptors.se_e3 import SeE3, SeE3Tebd

_OPTIONS = (
    "type rcut rcut_smth neuron resnet_dt set_davg_zero activation_function precision trainable "
    "exclude_types env_protection"
)


def read_se_e3_options(node: Tree) -> Tree:
    blocks.require_version(node, (1, 2))
    return blocks.known_options(node, SeE3Config)


def se_e3_objection(descriptor: SeE3) -> str | None:
    if all(descriptor.config.sel):
        return None
    return 'its se_e3 divides by 0 if an entry of sel is 0; "auto" or any larger number works'


def describe_se_e3(descriptor: SeE3, type_map: list[str]) -> Tree:
    """Describe se_e3. The file has a net for each ordered pair, and runs those with the lower type first."""
    n_types = len(type_map)
    types = torch.arange(n_types)
    networks = []
    for second, row in enumerate(pair_index(types[:, None], types).tolist()):
        for first, index in enumerate(row):
            network = blocks.embedding_network(descriptor.nets, index)
            networks.append(network if first <= second else _unread(network))
    return tagged(
        "Descriptor",
        2,
        **blocks.options(descriptor.config, _OPTIONS + " sel"),
        **blocks.environment(descriptor, descriptor.environment),
        embeddings=blocks.collection("embedding_network", n_types, 2, networks),
        type_map=type_map,
    )


def _unread(tree: Any) -> Any:
    """Return a tree whose arrays are written and never read."""
    if isinstance(tree, dict):
        return {key: _unread(branch) for key, branch in tree.items()}
    if isinstance(tree, list):
        return [_unread(branch) for branch in tree]
    return Constant(tree.tensor) if isinstance(tree, Variable) else tree


def read_se_e3_tebd_options(node: Tree) -> Tree:
    blocks.require_version(node, (1,))
    has_bias = node["type_embedding"].get("use_tebd_bias", True)
    return blocks.known_options(node, SeE3TebdConfig) | {"use_tebd_bias": has_bias}


def describe_se_e3_tebd(descriptor: SeE3Tebd, type_map: list[str]) -> Tree:
    return tagged(
        "Descriptor",
        1,
        **blocks.options(descriptor.config, _OPTIONS + " tebd_dim tebd_input_mode smooth concat_output_tebd"),
        **blocks.environment(descriptor, descriptor.environment),
        **typed_embedding(descriptor.embedding, len(type_map)),
        sel=[descriptor.capacity(ONLY_LIST)],
        type_embedding=blocks.type_embedding(descriptor.types, type_map),
        use_econf_tebd=False,
        ntypes=len(type_map),
        type_map=type_map,
    )
