"""The descriptors, which map the graph to a vector for each atom."""

from collections.abc import Callable
from typing import Any

from dptrain.model.descriptors.base import Descriptor
from dptrain.model.descriptors.dpa1 import DPA1
from dptrain.model.descriptors.dpa2 import DPA2
from dptrain.model.descriptors.dpa3 import DPA3
from dptrain.model.descriptors.dpa4 import DPA4
from dptrain.model.descriptors.dpa4c import DPA4C
from dptrain.model.descriptors.hybrid import PairEnergy
from dptrain.model.descriptors.se_e2 import SeE2A, SeE2R
from dptrain.model.descriptors.se_e3 import SeE3, SeE3Tebd

# By the input's `type`; each takes its config and the number of types.
DESCRIPTORS: dict[str, Callable[[Any, int], Descriptor]] = {
    "se_e2_a": SeE2A,
    "se_e2_r": SeE2R,
    "se_e3": SeE3,
    "se_e3_tebd": SeE3Tebd,
    "dpa1": DPA1,
    "se_atten_v2": DPA1,
    "dpa2": DPA2,
    "dpa3": DPA3,
    "dpa4": DPA4,
    "dpa4c": DPA4C,
    "pairtab": PairEnergy,
}
