"""The `.dp` mapping of each descriptor."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dptrain.config.findings import shown
from dptrain.formats.dp.container import FormatError, Tree, tagged
from dptrain.formats.dp.descriptors import dpa1, dpa2, dpa3, dpa4, dpa4c, se_e2, se_e3
from dptrain.model.descriptors.base import Descriptor


class DescriptorMapping(NamedTuple):
    """The functions that translate between one kind of descriptor and its object in a file.

    Attributes:
        read_options: Turns the file's object into the input's `descriptor` section.
        describe: Returns that object for a descriptor and a `type_map`.
        objection: Says why DeePMD-kit could not run a descriptor, or returns None if it can.
        is_scriptable: Whether DeePMD-kit can make a `.pth` or a `.pb` of it.
    """

    read_options: Callable[[Tree], Tree]
    describe: Callable[[Any, list[str]], Tree]
    objection: Callable[[Any], str | None] = lambda descriptor: None
    is_scriptable: bool = True


def read_descriptor_options(node: Tree) -> Tree:
    """Turn a file's descriptor of any type into the input's `descriptor` section."""
    if node["type"] not in MAPPINGS:
        raise FormatError(f"its descriptor is {shown(node['type'])}; dptrain has {', '.join(MAPPINGS)}")
    for feature in ("use_econf_tebd", "spin"):
        if node.get(feature):
            raise FormatError(f"it uses {feature}, which dptrain does not have")
    return MAPPINGS[node["type"]].read_options(node)


def describe_descriptor(descriptor: Descriptor, type_map: list[str]) -> Tree:
    return MAPPINGS[descriptor.config.type].describe(descriptor, type_map)


def _read_hybrid_options(node: Tree) -> Tree:
    return {"type": "hybrid", "list": [read_descriptor_options(part) for part in node["list"]]}


def _describe_hybrid(descriptor: Descriptor, type_map: list[str]) -> Tree:
    parts = [describe_descriptor(part.descriptor, type_map) for part in descriptor.parts()]
    return tagged("Descriptor", 1, type="hybrid", list=parts)


_SE_E2_R = DescriptorMapping(se_e2.read_se_e2_r_options, se_e2.describe_se_e2_r, se_e2.se_e2_r_objection)
_DPA1 = DescriptorMapping(dpa1.read_options, dpa1.describe)
_DPA4 = DescriptorMapping(dpa4.read_options, dpa4.describe, is_scriptable=False)

# By the values of `type`, in an input and in a file.
MAPPINGS = {
    "se_e2_a": DescriptorMapping(se_e2.read_se_e2_a_options, se_e2.describe_se_e2_a),
    "se_e2_r": _SE_E2_R,
    "se_r": _SE_E2_R,
    "se_e3": DescriptorMapping(se_e3.read_se_e3_options, se_e3.describe_se_e3, se_e3.se_e3_objection),
    "se_e3_tebd": DescriptorMapping(se_e3.read_se_e3_tebd_options, se_e3.describe_se_e3_tebd),
    "hybrid": DescriptorMapping(_read_hybrid_options, _describe_hybrid),
    "dpa1": _DPA1,
    "se_atten_v2": _DPA1,
    "dpa2": DescriptorMapping(dpa2.read_options, dpa2.describe, dpa2.objection),
    "dpa3": DescriptorMapping(dpa3.read_options, dpa3.describe),
    "dpa4": _DPA4,
    "SeZM": _DPA4,
    "dpa4c": DescriptorMapping(dpa4c.read_options, dpa4c.describe, is_scriptable=False),
}
