"""Tiny models with random weights, and structures to try them on.

A descriptor joins the common tests by a line in `DESCRIPTORS`.
"""

import numpy as np
import torch

from dptrain.config.load import parse_model
from dptrain.graph.structure import Structure
from dptrain.model.environment import Environment
from dptrain.model.layers import Calibration
from dptrain.model.potential import Potential
from dptrain.model.values import PropertyReadout

RCUT = 4.0
TYPE_MAP = ["O", "H", "C"]

_RADIAL = {"rcut": RCUT, "rcut_smth": 1.0, "neuron": [3, 6]}
_LOCAL = _RADIAL | {"axis_neuron": 2}
_REPINIT = _LOCAL | {"nsel": 40, "tebd_dim": 2}
_THREE_BODY = {
    "use_three_body": True,
    "three_body_neuron": [2, 4],
    "three_body_sel": 16,
    "three_body_rcut": 2.6,
}
_REPFORMER = {
    "rcut": 3.0,
    "rcut_smth": 1.0,
    "nsel": 20,
    "nlayers": 2,
    "g1_dim": 7,
    "g2_dim": 4,
    "axis_neuron": 2,
}
_REPFORMER |= {"attn1_hidden": 3, "attn1_nhead": 2, "attn2_hidden": 3, "attn2_nhead": 2}
_REPFLOW = {"e_rcut": RCUT, "e_rcut_smth": 1.0, "e_sel": 40, "a_rcut": 3.0, "a_rcut_smth": 1.0, "a_sel": 20}
_REPFLOW |= {"n_dim": 6, "e_dim": 5, "a_dim": 4, "nlayers": 3, "axis_neuron": 2, "smooth_edge_update": True}
_DPA4 = {"type": "dpa4", "rcut": RCUT, "channels": 4, "n_radial": 5, "ffn_neurons": 3, "mixing_layers": 2}
_DPA4_PRESET = {
    "message_node_so3": True,
    "ffn_so3_grid": True,
    "grid_branch": [0, 0, 1],
    "so3_readout": "mlp",
}

# All of these are smooth at their cutoffs.
DESCRIPTORS = {
    "se_e2_a": {"type": "se_e2_a", "sel": [14, 14, 12], **_LOCAL},
    "se_e2_a_one_side": {
        "type": "se_e2_a",
        "sel": [14, 14, 12],
        "type_one_side": True,
        "resnet_dt": True,
        **_LOCAL,
    },
    "se_e2_r": {"type": "se_e2_r", "sel": [14, 14, 12], **_RADIAL},
    "se_e3": {"type": "se_e3", "sel": [14, 14, 12], **_RADIAL},
    "se_e3_tebd": {"type": "se_e3_tebd", "sel": 40, "tebd_dim": 2, **_RADIAL},
    "dpa1_plain": {"type": "se_atten_v2", "sel": 40, "attn_layer": 0, "lmax": 3, **_LOCAL},
    "dpa1_concat": {"type": "dpa1", "sel": 40, "attn_layer": 0, **_LOCAL},
    "dpa1_attention": {"type": "se_atten_v2", "sel": 40, "attn_layer": 1, "attn": 5, **_LOCAL},
    "dpa2": {
        "type": "dpa2",
        "repinit": _REPINIT | _THREE_BODY,
        "repformer": _REPFORMER | {"update_h2": True},
    },
    "dpa2_plain": {
        "type": "dpa2",
        "repinit": _REPINIT | {"tebd_input_mode": "strip"},
        "repformer": _REPFORMER
        | dict.fromkeys(("update_g1_has_attn", "update_g2_has_attn", "g1_out_conv"), False),
    },
    "dpa3": {"type": "dpa3", "repflow": _REPFLOW | {"sequential_update": True, "nlayers": 1}},
    "dpa3_dynamic": {"type": "dpa3", "repflow": _REPFLOW | {"use_dynamic_sel": True, "a_compress_rate": 1}},
    "dpa4_preset": _DPA4 | _DPA4_PRESET | {"lmax": 2, "n_blocks": 2, "edge_norm": False},
    "dpa4_foci": _DPA4 | {"lmax": 3, "n_blocks": 1, "n_focus": 2, "focus_dim": 3, "radial_so2_rank": 2},
    "dpa4c_plain": {"type": "dpa4c", "rcut": RCUT, "channels": 8, "n_radial": 5},
    "dpa4c_modes": {
        "type": "dpa4c",
        "rcut": RCUT,
        "channels": 16,
        "n_radial": 5,
        "lmax": 4,
        "radial_modes": 2,
    },
}
DESCRIPTORS["hybrid"] = {
    "type": "hybrid",
    "list": [
        DESCRIPTORS["se_e3"] | {"rcut": 2.8},
        DESCRIPTORS["se_e2_a"] | {"exclude_types": [[0, 1]]},
        DESCRIPTORS["dpa1_plain"] | {"rcut": 3.5, "lmax": 1},
    ],
}

# Those that have nets and slots for each type.
PER_TYPE = ("se_e2_a", "se_e2_a_one_side", "se_e2_r", "se_e3", "hybrid")

# The fitting net of each model of a value, with its loss.
VALUES = {
    "dipole": ({"type": "dipole"}, {"type": "tensor", "pref": 1.0, "pref_atomic": 2.0}),
    "polar": ({"type": "polar", "fit_diag": False}, {"type": "tensor", "pref": 0.5, "pref_atomic": 1.0}),
    "dos": (
        {"type": "dos", "numb_dos": 5},
        {"type": "dos"}
        | {f"start_pref_{term}": 2.0 for term in ("dos", "cdf", "ados", "acdf")}
        | {f"limit_pref_{term}": 0.5 for term in ("dos", "cdf", "ados", "acdf")},
    ),
    "property": (
        {"type": "property", "property_name": "gap", "task_dim": 2},
        {"type": "property", "metric": ["mae", "mse", "rmse", "mape", "smooth_mae"], "beta": 0.5},
    ),
}


def model_section(name, activation="tanh", precision="float64", fitting=None, descriptor=None, **keys):
    shared = {"precision": precision, "seed": 1}
    act = {"activation_function": activation}
    section = DESCRIPTORS[name] | shared
    if section["type"] == "dpa2":
        section |= {part: section[part] | act for part in ("repinit", "repformer")}
    elif section["type"] == "hybrid":
        section = {"type": "hybrid", "list": [part | shared | act for part in section["list"]]}
    elif section["type"] != "dpa4c":
        section |= act
    fitting_net = {"neuron": [8, 8], **shared, **act, **(fitting or {})}
    return {
        **({"type": "dpa4"} if section["type"] == "dpa4" else {}),
        "type_map": TYPE_MAP,
        "descriptor": section | (descriptor or {}),
        "fitting_net": fitting_net,
        **keys,
    }


def write_pair_table(path="table.txt", n_types=3, start=0.2, end=5.0):
    """Write smooth repulsions that differ from pair to pair, and return the path."""
    r = np.arange(start, end, 0.02)
    strengths = 1 + np.arange(n_types * (n_types + 1) // 2)
    np.savetxt(path, np.column_stack([r, strengths * (np.exp(-r) / r)[:, None]]))
    return str(path)


def switched_section(name="dpa1_plain", **keys):
    """A model that yields to a table at distances that the random structures have."""
    return model_section(name, **{"use_srtab": write_pair_table(), "sw_rmin": 1.5, "sw_rmax": 2.1} | keys)


def linear_section(*names, weights="sum", table_cutoff=4.5, table_sel=70, **keys):
    """A linear model of these nets and, last, a table."""
    nets = [{part: model_section(name)[part] for part in ("descriptor", "fitting_net")} for name in names]
    table = {"type": "pairtab", "tab_file": write_pair_table(), "rcut": table_cutoff, "sel": table_sel}
    return {"type": "linear_ener", "type_map": TYPE_MAP, "models": [*nets, table], "weights": weights, **keys}


def model_of(section):
    return randomized(Potential(parse_model(section, "a test")))


def random_model(name, **options):
    return randomized(Potential(parse_model(model_section(name, **options), name)))


def randomized(model):
    """Move weights well away from zero, where second-order terms vanish and a broken graph would pass."""
    generator = torch.Generator().manual_seed(0)

    def draw(tensor):
        return torch.randn(tensor.shape, generator=generator, dtype=torch.float64)

    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * draw(weight)
        model.bias += draw(model.bias)
        for table in model.pair_tables:
            table.read(model.config.type_map)
        if isinstance(model.readout, PropertyReadout):
            model.readout.spread.copy_(0.5 + draw(model.readout.spread).abs())
            if not model.config.fitting_net.distinguish_types:
                model.bias.copy_(model.bias.mean(0))
        for module in model.modules():
            if isinstance(module, Environment):
                module.std.copy_(0.1 + 0.02 * draw(module.std).abs())
                if not module.zero_mean:
                    module.mean.copy_(0.05 * draw(module.mean).abs())
            if isinstance(module, Calibration):
                module.mean.copy_(0.2 * draw(module.mean))
                module.std.copy_(1 + draw(module.std).abs())
    return model


def random_structure(n_atoms, *, periodic, seed=0, spacing=2.0):
    """Put atoms on rattled sites of a skewed lattice, so that none come very close."""
    rng = np.random.default_rng(seed)
    side = int(np.ceil(n_atoms ** (1 / 3)))
    box = side * spacing * (np.eye(3) + rng.uniform(-0.1, 0.1, (3, 3)))
    sites = rng.permutation(np.indices((side,) * 3).reshape(3, -1).T)[:n_atoms]
    coord = (sites + rng.uniform(-0.2, 0.2, sites.shape)) / side @ box
    return Structure(coord, rng.integers(len(TYPE_MAP), size=n_atoms), box if periodic else None)


def awkward_batches():
    """Return batches that differ in frames, atoms, edges and angles, down to the sizes of 0 and 1.

    Tracing treats those two sizes apart.
    """
    lone = Structure(np.zeros((1, 3)), np.array([1]))
    apart = Structure(np.array([[0.0, 0, 0], [9, 0, 0], [0, 9, 0]]), np.array([0, 1, 1]))
    pair = Structure(np.array([[0.0, 0, 0], [0.3, 1.1, 0]]), np.array([0, 2]))
    return [
        [random_structure(20, periodic=True)],
        [random_structure(n, periodic=n % 2 == 0, seed=n) for n in (5, 8, 11)] + [lone, apart],
        [lone],
        [apart],
        [pair],
        [random_structure(1, periodic=True, spacing=2.7)],
        [random_structure(90, periodic=True, seed=3)],
    ]
