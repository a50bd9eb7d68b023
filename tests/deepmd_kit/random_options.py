"""Model sections with options drawn at random."""

from models import TYPE_MAP

ACTIVATIONS = [
    "tanh",
    "sigmoid",
    "relu",
    "relu6",
    "silu",
    "gelu",
    "gelu_tf",
    "softplus",
    "silut",
    "silut:0.5",
    "linear",
]


def _flags(rng, names):
    return {name: rng.random() < 0.5 for name in names.split()}


def _embedding(rng):
    return {
        "rcut": 4.0,
        "rcut_smth": rng.choice([0.5, 2.5]),
        "neuron": rng.choice([[2, 4, 4], [3, 5], [5, 10], [3, 6], [6]]),
        "axis_neuron": rng.choice([1, 3]),
        "activation_function": rng.choice(ACTIVATIONS),
        **_flags(rng, "resnet_dt type_one_side set_davg_zero"),
    }


def _merging(rng):
    return {
        "update_style": rng.choice(["res_avg", "res_incr", "res_residual"]),
        "nlayers": rng.choice([1, 2, 3]),
    }


def _se_e2_a(rng):
    return {"type": "se_e2_a", "sel": rng.choice([[20, 20, 20], [6, 9, 3]]), **_embedding(rng)}


def _se_e2_r(rng):
    section = _se_e2_a(rng) | {"type": rng.choice(["se_e2_r", "se_r"])}
    return {key: value for key, value in section.items() if key != "axis_neuron"}


def _se_e3(rng):
    section = _se_e2_a(rng) | {"type": "se_e3"}
    return {key: value for key, value in section.items() if key not in ("axis_neuron", "type_one_side")}


def _se_e3_tebd(rng):
    return _se_e3(rng) | {
        "type": "se_e3_tebd",
        "sel": rng.choice([18, 50]),
        "tebd_dim": rng.choice([1, 2, 3]),
        "tebd_input_mode": rng.choice(["concat", "strip"]),
        **_flags(rng, "concat_output_tebd smooth use_tebd_bias"),
    }


def _dpa1(rng):
    section = {
        "type": rng.choice(["se_atten", "se_atten", "se_atten_v2"]),
        "sel": rng.choice([18, 50]),
        "tebd_dim": rng.choice([1, 2, 3, 6]),
        "attn": 5,
        "attn_layer": rng.choice([0, 1, 2]),
        "scaling_factor": rng.choice([1.0, 2.0]),
        "lmax": rng.choice([1, 2, 3, 4]),
        **rng.choice([{}, {"temperature": 0.7}, {"ln_eps": 1e-3}]),
        **_embedding(rng),
        **_flags(rng, "concat_output_tebd attn_dotr normalize use_tebd_bias"),
    }
    if section["type"] == "se_atten":
        section |= {
            "tebd_input_mode": rng.choice(["concat", "strip"]),
            **_flags(rng, "smooth_type_embedding"),
        }
    return section


def _dpa2(rng):
    outer, middle, inner = rng.choice([(50, 30, 20), (18, 8, 5)])
    repinit = _embedding(rng) | _flags(rng, "use_three_body")
    repinit |= {
        "nsel": outer,
        "tebd_dim": rng.choice([2, 3]),
        "tebd_input_mode": rng.choice(["concat", "strip"]),
    }
    repinit |= {
        "three_body_neuron": rng.choice([[5, 10], [2, 4, 4, 5]]),
        "three_body_rcut": 2.7,
        "three_body_sel": inner,
    }
    repformer = {"rcut": 3.2, "rcut_smth": 2.0, "nsel": middle, "g1_dim": 7, "g2_dim": 4, "axis_neuron": 2}
    repformer |= {
        "attn1_hidden": 3,
        "attn1_nhead": rng.choice([1, 2]),
        "attn2_hidden": 5,
        "attn2_nhead": rng.choice([1, 3]),
    }
    repformer |= _merging(rng) | {"activation_function": rng.choice(ACTIVATIONS)}
    repformer |= _flags(
        rng,
        "direct_dist update_g1_has_conv update_g1_has_drrd update_g1_has_grrg update_g1_has_attn "
        "update_g2_has_g1g1 update_g2_has_attn update_h2 attn2_has_gate use_sqrt_nnei g1_out_conv "
        "g1_out_mlp set_davg_zero",
    )
    repformer["update_g1_has_grrg"] |= repformer["g1_out_mlp"] and not repformer["update_g1_has_drrd"]
    flags = _flags(rng, "smooth concat_output_tebd add_tebd_to_repinit_out use_tebd_bias")
    return {"type": "dpa2", "repinit": repinit, "repformer": repformer, **flags}


def _dpa3(rng):
    outer, inner = rng.choice([(50, 30), (18, 6)])
    flow = {
        "e_rcut": 4.0,
        "e_rcut_smth": 3.0,
        "e_sel": outer,
        "a_rcut": 3.0,
        "a_rcut_smth": 2.4,
        "a_sel": inner,
    }
    flow |= {
        "n_dim": rng.choice([9, 12]),
        "e_dim": 10,
        "a_dim": 8,
        "axis_neuron": 2,
        "sel_reduce_factor": 2.5,
    }
    flow |= {"a_compress_rate": rng.choice([0, 1, 2]), "a_compress_e_rate": rng.choice([1, 2])}
    flow |= _merging(rng) | {"n_multi_edge_message": rng.choice([1, 2]), "update_angle": rng.random() < 0.8}
    flow |= _flags(
        rng, "a_compress_use_split smooth_edge_update edge_init_use_dist use_exp_switch use_dynamic_sel"
    )
    flow["use_dynamic_sel"] &= flow["smooth_edge_update"]
    flow["sequential_update"] = (
        flow["update_angle"] and flow["update_style"] == "res_residual" and rng.random() < 0.6
    )
    section = {"type": "dpa3", "repflow": flow, "activation_function": rng.choice(ACTIVATIONS)}
    section |= _flags(rng, "concat_output_tebd use_tebd_bias")
    return section | rng.choice([{}, {"add_chg_spin_ebd": True, "default_chg_spin": [-1.0, 2.0]}])


def _radial_basis(rng):
    section = {"rcut": 4.0, "n_radial": rng.choice([1, 5]), "basis_type": rng.choice(["bessel", "gaussian"])}
    section |= rng.choice([{}, {"add_chg_spin_ebd": True, "default_chg_spin": [-1.0, 2.0]}])
    return section | {"precision": "float64"}


def _dpa4(rng):
    section = {
        "type": "dpa4",
        "channels": rng.choice([3, 4, 8]),
        "lmax": rng.choice([1, 2, 3, 4, 5]),
        "kmax": rng.choice([0, 1, 1]),
        "env_exp": rng.choice([[7, 5], [1, 3]]),
        "radial_mlp": rng.choice([[0], [5, 3]]),
        "radial_so2_mode": rng.choice(["none", "degree", "degree_channel", "degree_channel"]),
        "focus_dim": rng.choice([0, 2]),
        "ffn_neurons": rng.choice([0, 3]),
        "grid_branch": [rng.choice([0, 1]) for _ in range(3)],
        "sandwich_norm": [rng.random() < 0.5 for _ in range(4)],
        "so3_readout": rng.choice(["none", "glu", "mlp"]),
        "activation_function": rng.choice(ACTIVATIONS),
        **_flags(rng, "edge_norm use_env_seed message_node_so3 ffn_so3_grid"),
    }
    counts = "n_blocks mixing_layers radial_so2_rank n_focus ffn_blocks readout_layers"
    return section | {name: rng.choice([1, 2]) for name in counts.split()} | _radial_basis(rng)


def _dpa4c(rng):
    sizes = {"channels": [8, 16, 32, 64, 128], "lmax": [2, 3, 4], "radial_modes": [0, 1, 4]}
    drawn = {name: rng.choice(values) for name, values in sizes.items()}
    return {"type": "dpa4c"} | drawn | _radial_basis(rng)


DRAW = {
    "se_e2_a": _se_e2_a,
    "se_e2_r": _se_e2_r,
    "se_e3": _se_e3,
    "se_e3_tebd": _se_e3_tebd,
    "dpa1": _dpa1,
    "dpa2": _dpa2,
    "dpa3": _dpa3,
    "dpa4": _dpa4,
    "dpa4c": _dpa4c,
}


def random_section(kind, rng):
    """`rng` is a `random.Random`. Some draws overflow their lists, so all ask for DeePMD-kit's cut."""
    shared = {
        "exclude_types": rng.choice([[], [], [[0, 1]]]),
        "env_protection": rng.choice([0.0, 0.05]),
        "seed": 1,
    }
    fitting = {
        "neuron": rng.choice([[6, 6], [4, 8], [5]]),
        "activation_function": rng.choice(ACTIVATIONS),
        "seed": 1,
    }
    fitting |= _flags(rng, "resnet_dt") | rng.choice(
        [{}, {"numb_fparam": 1, "default_fparam": [0.3]}, {"dim_case_embd": 2}]
    )
    own_keys = {}
    if kind in ("dpa4", "dpa4c"):
        del shared["env_protection"]
    if kind == "dpa4":
        fitting |= _flags(rng, "case_film_embd") | {"precision": "float64"}
        # The atoms of the tests' cell are 1.6 Å apart and more.
        zbl = {"bridging_method": "ZBL", "bridging_r_inner": rng.choice([1.0, 1.7]), "bridging_r_outer": 2.0}
        own_keys = {"type": "dpa4"} | rng.choice([{}, zbl])
    return {
        **own_keys,
        "type_map": TYPE_MAP,
        "descriptor": DRAW[kind](rng) | shared,
        "fitting_net": fitting,
        "pair_exclude_types": rng.choice([[], [], [[1, 2]], [[0, 1], [2, 2]]]),
        "atom_exclude_types": rng.choice([[], [], [2]]),
        "truncate_neighbors": True,
    }
