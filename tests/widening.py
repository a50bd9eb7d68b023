"""Models whose `sel` is far too small for a test cell, and which of them can be widened."""

from copy import deepcopy
from typing import NamedTuple

from inputs import with_edits
from models import DESCRIPTORS, model_section, random_structure, randomized

from dptrain.config.load import parse_model
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.potential import Potential

CELL = random_structure(20, periodic=True, spacing=1.8)

_PER_TYPE = {"sel": [3, 30, 2]}
_ZERO_MEAN = {"set_davg_zero": True}
_DPA2 = {"repinit.nsel": 9, "repformer.nsel": 5, "repinit.three_body_sel": 3}
_NO_ATTENTION = {"repformer.update_g1_has_attn": False, "repformer.update_g2_has_attn": False}
_DPA3 = {"repflow.e_sel": 9, "repflow.a_sel": 5}
_PARTS = [DESCRIPTORS["se_e2_r"] | _PER_TYPE, DESCRIPTORS["se_e2_a"] | _PER_TYPE | _ZERO_MEAN]
_SKIP_FIRST = {"neuron": [2, 4]}  # an embedding net that begins with a skip connection; 8 channels


class Case(NamedTuple):
    """A name in `models.DESCRIPTORS`, edits of that descriptor, and options of the fitting net."""

    name: str
    edits: dict
    fitting: dict


class InexactCase(NamedTuple):
    """The fields of a `Case` that cannot be widened, and a word of the reason that the refusal gives."""

    name: str
    edits: dict
    fitting: dict
    reason: str


EXACT = {
    "se_e2_a": Case("se_e2_a", _PER_TYPE | _ZERO_MEAN | {"exclude_types": [[0, 1]]}, {}),
    "se_e2_a, skips": Case("se_e2_a_one_side", _PER_TYPE | _ZERO_MEAN | _SKIP_FIRST, {"neuron": [8, 16, 5]}),
    "se_e2_r": Case("se_e2_r", _PER_TYPE | {"exclude_types": [[0, 1]]}, {}),
    "se_e2_r, skips": Case("se_e2_r", _PER_TYPE, {"neuron": [6, 12]}),
    "se_e3": Case("se_e3", {"sel": [4, 1, 7]}, {}),  # all three grow fourfold
    "se_e3_tebd": Case("se_e3_tebd", {"sel": 9}, {}),
    "hybrid": Case("hybrid", {"list": _PARTS}, {}),
    "dpa1, strip": Case("dpa1_plain", {"sel": 9} | _ZERO_MEAN, {}),
    "dpa1, concat": Case("dpa1_concat", {"sel": 9}, {}),
    "dpa1, rough attention": Case("dpa1_concat", {"sel": 9, "attn_layer": 2, "attn": 5}, {}),
    "dpa2, no attention": Case("dpa2", _DPA2 | _NO_ATTENTION | {"repformer.update_h2": False}, {}),
    "dpa2, joint terms": Case(
        "dpa2_plain",
        _DPA2 | {"repinit.neuron": [2, 4], "repformer.use_sqrt_nnei": False, "repformer.g1_out_mlp": False},
        {},
    ),
    "dpa2, rough": Case("dpa2", _DPA2 | {"smooth": False, "repformer.set_davg_zero": False}, {}),
    "dpa2, only repinit": Case(
        "dpa2",
        {"repinit.nsel": 10, "repformer.nsel": 9, "repformer.rcut": 2.0, "repinit.use_three_body": False},
        {},
    ),
    "dpa3": Case("dpa3", _DPA3 | {"repflow.n_multi_edge_message": 2}, {}),
    "dpa3, dynamic": Case("dpa3_dynamic", _DPA3, {}),
    "dpa3, rough edges": Case(
        "dpa3_dynamic",
        {"repflow.e_sel": 9, "repflow.a_sel": 9, "repflow.a_rcut": 2.0}
        | {"repflow.smooth_edge_update": False, "repflow.use_dynamic_sel": False},
        {},
    ),
}
INEXACT = {
    "se_e2_a": InexactCase("se_e2_a", _PER_TYPE, {}, "set_davg_zero"),
    "se_e2_r": InexactCase("se_e2_r", _PER_TYPE, {"neuron": [6], "resnet_dt": False}, "resnet_dt"),
    "se_e3": InexactCase("se_e3", _PER_TYPE, {}, "capacities"),
    "dpa1, mean": InexactCase("dpa1_plain", {"sel": 9}, {}, "set_davg_zero"),
    "dpa1, attention": InexactCase("dpa1_attention", {"sel": 9} | _ZERO_MEAN, {}, "attention"),
    "dpa2, mean": InexactCase("dpa2_plain", _DPA2 | {"repinit.set_davg_zero": False}, {}, "set_davg_zero"),
    "dpa2, attention": InexactCase("dpa2", _DPA2, {}, "attention"),
    "dpa3, style": InexactCase(
        "dpa3_dynamic", _DPA3 | {"repflow.update_style": "res_avg"}, {}, "update_style"
    ),
    "dpa3, rough angles": InexactCase(
        "dpa3_dynamic",
        _DPA3 | {"repflow.smooth_edge_update": False, "repflow.use_dynamic_sel": False},
        {},
        "smooth_edge_update",
    ),
}


def crowded_model(name, edits, fitting, **keys):
    """Return a random model, stored as if it had been trained on `CELL`."""
    section = deepcopy(model_section(name, fitting=fitting, **keys))
    section["descriptor"] = with_edits(section["descriptor"], edits)
    model = randomized(Potential(parse_model(section, name)))
    neighbor_stats = NeighborStats()
    neighbor_stats.add(CELL, model.config.descriptor.neighbor_lists(), len(model.config.type_map))
    return StoredModel(model, neighbor_stats, "a test", 1)
