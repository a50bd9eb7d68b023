"""se_e2_a and se_e2_r in a `.dp` file, which calls the second `se_r`."""

from dptrain.config.descriptors.se_e2 import SeE2AConfig, SeE2RConfig
from dptrain.formats.dp import blocks
from dptrain.formats.dp.container import FormatError, Tree, tagged
from dptrain.model.descriptors.se_e2 import SeE2A, SeE2R

# The options that se_e2_a has in common with DPA1.
MOMENT_OPTIONS = (
    "type rcut rcut_smth neuron axis_neuron resnet_dt set_davg_zero activation_function type_one_side "
    "precision trainable exclude_types env_protection"
)
_SE_E2_R_OPTIONS = (
    "rcut rcut_smth sel neuron resnet_dt set_davg_zero activation_function precision trainable exclude_types "
    "env_protection"
)
# DeePMD-kit refuses this version. It marks the se_e2_r models for which it would give NaN.
_OURS_ONLY = 1002


def read_se_e2_a_options(node: Tree) -> Tree:
    blocks.require_version(node, (1, 2, 3))
    return blocks.known_options(node, SeE2AConfig)


def describe_se_e2_a(descriptor: SeE2A, type_map: list[str]) -> Tree:
    n_type_axes = 1 if descriptor.config.type_one_side else 2
    return tagged(
        "Descriptor",
        2,
        **blocks.options(descriptor.config, MOMENT_OPTIONS + " sel"),
        **blocks.environment(descriptor, descriptor.environment),
        embeddings=blocks.embedding_collection(descriptor.nets, len(type_map), n_type_axes),
        type_map=type_map,
        spin=None,
    )


def read_se_e2_r_options(node: Tree) -> Tree:
    if node["@version"] != _OURS_ONLY:
        blocks.require_version(node, (1, 2, 3))
    if not node["type_one_side"]:
        raise FormatError("its se_e2_r has a net for each pair of types, which dptrain does not have")
    return blocks.known_options(node, SeE2RConfig)


def se_e2_r_objection(descriptor: SeE2R) -> str | None:
    if descriptor.slots.all():
        return None
    return 'its se_e2_r gives NaN if an entry of sel is 0; "auto" or any larger number works'


def describe_se_e2_r(descriptor: SeE2R, type_map: list[str]) -> Tree:
    return tagged(
        "Descriptor",
        _OURS_ONLY if se_e2_r_objection(descriptor) else 2,
        type="se_r",
        **blocks.options(descriptor.config, _SE_E2_R_OPTIONS),
        **blocks.environment(descriptor, descriptor.environment),
        embeddings=blocks.embedding_collection(descriptor.nets, len(type_map), n_type_axes=1),
        type_one_side=True,
        type_map=type_map,
        spin=None,
    )
