"""Print inputs that try every key of DeePMD-kit's argument schema, each with what DeePMD-kit makes of it.

It runs in DeePMD-kit's Python. The output is a JSON list of the inputs that DeePMD-kit accepts.
"""

import json
from copy import deepcopy
from functools import cache

from dargs.dargs import ArgumentError, isinstance_annotation
from deepmd.utils import argcheck
from deepmd.utils.compat import update_deepmd_input

argcheck.gen_args = cache(argcheck.gen_args)  # building the schema takes longer than checking an input

SMALLEST = {
    "model": {"type_map": ["O", "H"], "descriptor": {"type": "se_e2_a"}, "fitting_net": {}},
    "learning_rate": {"start_lr": 0.001},
    "loss": {},
    "training": {
        "training_data": {"systems": ["a"]},
        "validation_data": {"systems": ["b"]},
        "numb_steps": 9000,
    },
}
SUPPORTED = {
    *("standard", "ener", "dpa4", "dpa4_ener"),
    *("se_e2_a", "se_e2_r", "se_atten", "se_atten_v2", "dpa2", "dpa3", "dpa4c"),
    *("se_e3", "se_e3_tebd", "hybrid", "dipole", "polar", "dos", "property", "tensor"),
    *("exp", "cosine", "wsd", "Adam", "AdamW", "HybridMuon"),
}
# What a type needs beside its name.
REQUIRED = {
    "hybrid": {"list": [{"type": "se_e2_a"}, {"type": "se_e2_r"}]},
    "dpa2": {
        "repinit": {"rcut": 6.0, "rcut_smth": 0.5, "nsel": 90},
        "repformer": {"rcut": 4.0, "rcut_smth": 3.5, "nsel": 40},
    },
    "dpa3": {
        "repflow": {
            "e_rcut": 6.0,
            "e_rcut_smth": 5.0,
            "e_sel": 90,
            "a_rcut": 4.0,
            "a_rcut_smth": 3.0,
            "a_sel": 40,
        }
    },
}
# The fitting nets that give a value and their losses, which need each other.
TENSOR_LOSS = {"type": "tensor", "pref": 1.0, "pref_atomic": 1.0}
VALUES = [
    ({"type": "dipole"}, TENSOR_LOSS),
    ({"type": "polar"}, TENSOR_LOSS),
    ({"type": "dos"}, {"type": "dos"}),
    ({"type": "property", "property_name": "gap"}, {"type": "property"}),
]
# One value of each kind. A key is tried with each that is of its kind, unless it has a value of that kind.
SAMPLES = [None, 2, 0.5, "auto", [2, 2], [0.5, 0.5], [None, None], ["a", "b"], [[0, 1]], {}]
# For keys that those do not suit.
OWN_SAMPLES = {
    "trainable": [[True, False, True, True]],
    "sel_type": [None, 1, [0]],
    "scale": [[0.5, 2.0]],
    "huber_delta": [[0.1, 0.2, 0.3]],
    "sys_probs": [[0.5, 0.5]],
    "warmup_ratio": [0.5],
    "default_fparam": [[]],
    "preset_out_bias": [{}, {"energy": [-1.0, None]}],
}

VERSION_0 = {
    **{"use_smooth": True, "sel_a": [4, 8], "rcut_smth": 1.0, "rcut": 6.0, "filter_neuron": [4, 8]},
    **{"filter_resnet_dt": True, "n_axis_neuron": 3, "n_neuron": [5, 5], "resnet_dt": False, "seed": 7},
    **{"coord_norm": True, "type_fitting_net": False, "systems": ["a"], "set_prefix": "set"},
    **{"stop_batch": 9000, "batch_size": 3, "start_lr": 0.002, "decay_steps": 300, "decay_rate": 0.9},
    **{"start_pref_e": 3, "limit_pref_e": 4, "start_pref_f": 5, "limit_pref_f": 6, "disp_freq": 10},
    **{"numb_test": 4, "save_freq": 20, "save_ckpt": "x", "load_ckpt": "x", "profiling": False},
    **{"disp_training": True, "time_training": False},
}


def edited(config, path, keys, without=None):
    """Return a copy in which the table at `path` has these keys too."""
    config = deepcopy(config)
    table = config
    for name in path:
        table = table.setdefault(name, {})
    table.pop(without, None)
    table.update(keys)
    return config


def table_at(config, path):
    for name in path:
        config = config.get(name, {})
    return config


def values_to_try(argument, given):
    usual = given.get(argument.name, argument.default)
    kinds = [kind for kind in argument.dtype if not isinstance_annotation(usual, kind)]
    values = [usual] if len(kinds) < len(argument.dtype) else []
    if isinstance(usual, bool):
        values.append(not usual)
    samples = OWN_SAMPLES.get(argument.name, SAMPLES)
    return values + [value for value in samples if any(isinstance_annotation(value, kind) for kind in kinds)]


def probes_of_section(section, config, path, label):
    """Yield the name, the value and the whole input for each key, alias and type below this section."""
    yield f"{label}.$schema", "x", edited(config, path, {"$schema": "x"})
    given = table_at(config, path)
    for key, argument in section.sub_fields.items():
        name = f"{label}.{key}"
        yield name, "left out", edited(config, path, {}, without=key)
        values = values_to_try(argument, given)
        replaced = "numb_steps" if key == "numb_epoch" else key
        for value in values:
            yield name, value, edited(config, path, {key: value}, replaced)
        for alias in argument.alias:
            yield f"{label}.{alias}", values[-1], edited(config, path, {alias: values[-1]}, replaced)
        if (argument.sub_fields or argument.sub_variants) and not argument.repeat:
            yield from probes_of_section(argument, config, [*path, key], name)
    for variant in section.sub_variants.values():
        for tag, main in ({tag: tag for tag in variant.choice_dict} | variant.choice_alias).items():
            typed = edited(config, path, {"type": tag} | REQUIRED.get(main, {}))
            for fitting, loss in VALUES:
                if main in (fitting["type"], loss["type"]):
                    typed = edited(edited(typed, ["model", "fitting_net"], fitting), ["loss"], loss)
            if main == "dpa4" and label == ".model":
                typed["model"]["descriptor"] = {}
            # DPA4's parts are supported only within its own type of model.
            is_misplaced = (
                main in ("dpa4", "dpa4_ener") and typed["model"].get("type", "standard") == "standard"
            )
            is_supported = main in SUPPORTED and not is_misplaced
            yield f"{label}.type" if is_supported else "another type", tag, typed
            if tag == main and is_supported:
                yield from probes_of_section(variant.choice_dict[tag], typed, path, label)


def probes_of_old_layouts():
    yield "version 0", "", VERSION_0
    renamed = {"axis_neuron": 2, "fitting_neuron": [6], "fitting_resnet_dt": True}
    config = {key: value for key, value in VERSION_0.items() if key not in ("n_axis_neuron", "n_neuron")}
    yield "version 0", renamed, config | renamed
    training = {"systems": ["a", "b"], "stop_batch": 9000, "numb_test": 1, "batch_size": [1, 2]}
    rate = {"start_lr": 0.001, "decay_steps": 300, "decay_rate": 0.9}
    for keys in ({}, {"auto_prob_style": "prob_uniform"}, {"sys_weights": [0.25, 0.75]}):
        yield "version 1", keys, SMALLEST | {"training": training | keys, "learning_rate": rate}
    moved = {"warmup_steps": 5, "warmup_ratio": 0.1, "warmup_start_factor": 0.5, "numb_test": 1}
    moved |= dict.fromkeys(("weight_decay", "momentum", "muon_momentum", "adam_beta1", "adam_beta2"), 0.5)
    moved |= {"lr_adjust": 2.0, "lr_adjust_coeff": 0.5}
    for key, value in moved.items():
        yield f"training.{key}", value, edited(SMALLEST, ["training"], {key: value, "opt_type": "HybridMuon"})


if __name__ == "__main__":
    whole = argcheck.Argument("input", dict, argcheck.gen_args())
    accepted = []
    for name, value, config in [*probes_of_section(whole, SMALLEST, [], ""), *probes_of_old_layouts()]:
        try:
            meaning = argcheck.normalize(update_deepmd_input(deepcopy(config), warning=False))
        except (ArgumentError, KeyError, ValueError):
            continue
        accepted.append({"name": name.removeprefix("."), "value": value, "input": config, "meaning": meaning})
    print(json.dumps(accepted))
