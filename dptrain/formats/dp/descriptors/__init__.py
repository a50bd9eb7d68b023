"""The `.dp` mapping of each descriptor."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dptrain.formats.dp.container import Tree
from dptrain.formats.dp.descriptors import dpa1, dpa2, dpa3, dpa4, dpa4c, se_e2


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


_SE_E2_R = DescriptorMapping(se_e2.read_se_e2_r_options, se_e2.describe_se_e2_r, se_e2.se_e2_r_objection)
_DPA1 = DescriptorMapping(dpa1.read_options, dpa1.describe)
_DPA4 = DescriptorMapping(dpa4.read_options, dpa4.describe, is_scriptable=False)

# By the values of `type`, in an input and in a file.
MAPPINGS = {
    "se_e2_a": DescriptorMapping(se_e2.read_se_e2_a_options, se_e2.describe_se_e2_a),
    "se_e2_r": _SE_E2_R,
    "se_r": _SE_E2_R,
    "dpa1": _DPA1,
    "se_atten_v2": _DPA1,
    "dpa2": DescriptorMapping(dpa2.read_options, dpa2.describe, dpa2.objection),
    "dpa3": DescriptorMapping(dpa3.read_options, dpa3.describe),
    "dpa4": _DPA4,
    "SeZM": _DPA4,
    "dpa4c": DescriptorMapping(dpa4c.read_options, dpa4c.describe, is_scriptable=False),
}
