"""se_e2_r in a `.dp` file, which calls it `se_r`."""

from dptrain.config.descriptors.se_e2 import SeE2RConfig
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import FormatError, Tree, tagged
from dptrain.model.descriptors.se_e2 import SeE2R

_OPTIONS = (
    "rcut rcut_smth sel neuron resnet_dt set_davg_zero activation_function precision trainable exclude_types "
    "env_protection"
)
_OURS_ONLY = 1002  # a version that DeePMD-kit refuses


def read_options(node: Tree) -> Tree:
    if node["@version"] != _OURS_ONLY:
        blocks.require_version(node, (1, 2, 3))
    if not node["type_one_side"]:
        raise FormatError("its se_e2_r has a net for each pair of types, which dptrain does not have")
    return blocks.known_options(node, SeE2RConfig)


def objection(descriptor: SeE2R) -> str | None:
    if descriptor.slots.all():
        return None
    return 'its se_e2_r gives NaN if an entry of sel is 0; "auto" or any larger number works'


def describe(descriptor: SeE2R, type_map: list[str]) -> Tree:
    networks = [blocks.embedding_network(descriptor.nets, index) for index in range(len(type_map))]
    return tagged(
        "Descriptor",
        _OURS_ONLY if objection(descriptor) else 2,
        type="se_r",
        **blocks.options(descriptor.config, _OPTIONS),
        **blocks.environment(descriptor.environment, descriptor.lists[0].capacity),
        embeddings=blocks.collection("embedding_network", len(type_map), 1, networks),
        type_one_side=True,
        type_map=type_map,
        spin=None,
    )
