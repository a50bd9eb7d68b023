"""The `.dp` mapping of each descriptor.

A mapping is a module with two functions. `read_options(node)` turns the file's object into the input's
`descriptor` section, and `describe(descriptor, type_map)` returns that object for a model.
"""

from types import ModuleType

from dptrain.formats.dp.descriptors import dpa1, dpa2, dpa3, se_e2_a

MAPPINGS: dict[str, ModuleType] = {
    "se_e2_a": se_e2_a,
    "dpa1": dpa1,
    "se_atten_v2": dpa1,
    "dpa2": dpa2,
    "dpa3": dpa3,
}
