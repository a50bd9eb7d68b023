"""se_e2_a in a `.dp` file."""

from dptrain.config.descriptors.se_e2 import SeE2AConfig
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import Tree, tagged
from dptrain.model.descriptors.se_e2 import SeE2A

SHARED_OPTIONS = (
    "type rcut rcut_smth neuron axis_neuron resnet_dt set_davg_zero activation_function type_one_side "
    "precision trainable exclude_types env_protection"
)


def read_options(node: Tree) -> Tree:
    blocks.require_version(node, (1, 2, 3))
    return blocks.known_options(node, SeE2AConfig)


def describe(descriptor: SeE2A, type_map: list[str]) -> Tree:
    n, ndim = len(type_map), 1 if descriptor.config.type_one_side else 2
    networks = [blocks.embedding_network(descriptor.nets, index) for index in range(n**ndim)]
    return tagged(
        "Descriptor",
        2,
        **blocks.options(descriptor.config, SHARED_OPTIONS + " sel"),
        **blocks.environment(descriptor.environment, descriptor.lists[0].capacity),
        embeddings=blocks.collection("embedding_network", n, ndim, networks),
        type_map=type_map,
        spin=None,
    )
