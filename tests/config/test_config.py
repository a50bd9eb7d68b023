"""What an input means once it is parsed, and what a wrong one is told."""

import copy
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import pytest
from inputs import parse_input
from paths import REFERENCE
from small_inputs import DPA1, DPA2, DPA3, D, complaint, parsed, raw_input

from dptrain.config.load import parse_model
from dptrain.errors import UserError

MEANINGS = [
    ({}, "training.training_data.systems", ["data"]),
    ({}, "training.enable_compile", None),
    ({}, "optimizer.weight_decay", 0.0),
    ({"optimizer.type": "AdamW"}, "optimizer.weight_decay", 0.001),
    ({"optimizer.type": "AdamW", "optimizer.weight_decay": 0}, "optimizer.weight_decay", 0.0),
    ({"training.numb_steps": ..., "training.stop_batch": 1e6}, "training.numb_steps", 1_000_000),
    ({"training.opt_type": "AdamW"}, "optimizer.type", "AdamW"),
    ({"training.warmup_steps": 10}, "learning_rate.warmup_steps", 10),
    (
        {"training.validation_data": {"systems": "v", "numb_batch": 3}},
        "training.validation_data.numb_btch",
        3,
    ),
    (
        {"training.training_data.auto_prob_style": "prob_sys_size; 0:2:0.7; 2:3:.3"},
        "training.training_data.auto_prob",
        "prob_sys_size;0:2:0.7;2:3:.3",
    ),
    ({"training.compile_options": {"a.b": True, "_note": []}}, "training.compile_options", {"a.b": True}),
    ({"learning_rate.type": "cosine"}, "learning_rate.type", "cosine"),
    ({"loss.huber_delta": [1, 2, 3]}, "loss.huber_delta", [1.0, 2.0, 3.0]),
    ({"model.preset_out_bias": {"energy": [[-2], None]}}, "model.preset_out_bias", {"energy": [-2.0, None]}),
    ({f"{D}.type": "se_a"}, f"{D}.type", "se_e2_a"),
    ({f"{D}.precision": "default"}, f"{D}.precision", "float64"),
    ({f"{D}.activation_function": "SiLUT:10.0"}, f"{D}.activation_function", "silut:10.0"),
    ({D: DPA1}, f"{D}.type", "dpa1"),
    ({D: DPA1, f"{D}.sel": [4, 8]}, f"{D}.sel", 12),
    ({D: DPA1, f"{D}.ln_eps": None}, f"{D}.ln_eps", 1e-5),
    ({D: DPA1, f"{D}.stripped_type_embedding": True}, f"{D}.tebd_input_mode", "strip"),
    ({D: DPA1}, f"{D}.set_davg_zero", True),
    ({f"{D}.type": "se_atten_v2"}, f"{D}.set_davg_zero", False),
    ({f"{D}.type": "se_atten_v2"}, f"{D}.smooth_type_embedding", True),
    ({D: DPA2}, f"{D}.repformer.ln_eps", 1e-5),
    (
        {D: DPA3, f"{D}.repflow.skip_stat": True, f"{D}.repflow.fix_stat_std": 0},
        f"{D}.repflow.fix_stat_std",
        0.3,
    ),
]


@pytest.mark.parametrize(("edits", "path", "expected"), MEANINGS)
def test_value_has_its_meaning_and_survives_a_dump(edits: dict[str, Any], path: str, expected: Any) -> None:
    config = value = parsed(edits)
    for key in path.split("."):
        value = getattr(value, key)
    assert value == expected and type(value) is type(expected)
    assert parse_input(config.model_dump(mode="json"), "out.json") == (config, [])
    assert parse_model(config.model.deepmd_script(), "model.dp") == config.model


REFUSALS = [
    ({f"{D}.rcutt": 5}, 'model.descriptor.rcutt = 5: unknown key; did you mean "rcut"?'),
    ({"training.numb_steps": ..., "training.numb_stpes": 5}, 'did you mean "numb_steps"?'),
    ({"training.start_lr": 1}, "it belongs in learning_rate"),
    ({"learning_rate.start_lr": ...}, "learning_rate.start_lr is required"),
    ({"training.stop_batch": 5}, "training.stop_batch = 5: means the same as numb_steps"),
    ({"training.numb_epoch": 2}, "exactly one of numb_steps, numb_epoch and numb_minutes"),
    ({"training.numb_steps": True}, "training.numb_steps = true: must be an integer"),
    ({"training.numb_steps": 1.5}, "must be an integer"),
    ({"training.seed": 1e30}, "must be an integer"),
    ({"training.disp_avg": 1}, "must be true or false"),
    ({"training.change_bias_after_training": True}, "training = true: dptrain does not support"),
    ({"optimizer.momentum": 0.9}, 'belongs to the type "HybridMuon"'),
    ({"validating.patience": 2}, "needs full_validation"),
    ({"validating.validation_metric": "F:MSE"}, 'did you mean "F:RMSE"?'),
    ({"training.training_data.min_pair_dist": 0.5}, "does not support"),
    ({"training.training_data.batch_size": "mixed:0"}, '"mixed:N"'),
    ({"training.training_data.label_keys": {"spin": "mu"}}, "energy, force, virial, stress"),
    ({"training.training_data.label_keys": {"virial": "v", "stress": "s"}}, "one label"),
    ({"training.validation_fraction": 1}, "> 0 and < 1"),
    ({"training.validation_data": {}}, "one or more paths, or training.validation_fraction"),
    ({"training.validation_fraction": 0.1, "training.validation_data": {"systems": "a"}}, "takes its frames"),
    ({"training.training_data.batch_size": "auto:0"}, "must be an integer ≥ 1"),
    ({"training.training_data.auto_prob": "prob_unifrom"}, 'did you mean "prob_uniform"?'),
    ({"training.training_data.auto_prob": "prob_sys_size;2:1:1"}, 'the block "2:1:1"'),
    ({"training.training_data.sys_probs": [0.5, 0.2]}, "must sum to 1"),
    ({"training.compile_options.backend": "eager"}, "compile_options.backend"),
    ({"training.compile_options.triton.cudagraphs": True}, 'write "triton.cudagraphs"'),
    ({"validating.full_validation": True}, "needs training.validation_data"),
    ({"optimizer": {"type": "LKF", "kf_blocksize": 1}}, 'optimizer.type = "LKF": dptrain does not support'),
    ({"optimizer.type": "adamw"}, 'did you mean "AdamW"?'),
    ({"loss.start_pref_h": 1}, "Hessian"),
    ({"loss.start_pref_f": float("nan")}, "loss.start_pref_f = NaN: must be a finite number"),
    ({"loss.start_pref_f": True}, "must be a finite number"),
    ({"loss.f_use_norm": True}, "needs use_huber"),
    ({"loss": {"start_pref_e": 0, "start_pref_f": 0}}, "nothing is left to train on"),
    ({"learning_rate.type": "cosine", "learning_rate.decay_steps": 5}, 'belongs to the type "exp"'),
    ({"learning_rate.stop_lr_ratio": 0.1}, "only one of stop_lr and stop_lr_ratio"),
    ({"learning_rate.warmup_steps": 100}, "less than training.numb_steps"),
    ({"loss_dict": {"a": {}}}, "without model.model_dict"),
    ({"model.spin": {"use_spin": [True]}}, "spin models"),
    ({"model.type_map": ["O", "O"]}, "names O more than once"),
    ({"model.pair_exclude_types": [[0, 2]]}, "type_map has no type 2"),
    ({"model.fitting_net.trainable": [True]}, "needs 4 entries"),
    ({"model.fitting_net.type": "population"}, "does not support"),
    ({D: []}, "must be a table"),
    ({f"{D}.type": "se_e2a"}, 'did you mean "se_e2_a"?'),
    ({f"{D}.type": "se_a_mask"}, "does not support"),
    ({f"{D}.type": "se_r", f"{D}.axis_neuron": 4}, "unknown key"),
    ({f"{D}.sel": [4]}, "needs 2 entries"),
    ({f"{D}.neuron": [8, -1]}, "(item 1 is -1)"),
    ({f"{D}.axis_neuron": 41}, "must not exceed the last width"),
    ({f"{D}.rcut_smth": 6}, "must be less than rcut"),
    ({f"{D}.precision": "float16"}, "half precision"),
    ({f"{D}.activation_function": "than"}, 'did you mean "tanh"?'),
    ({f"{D}.activation_function": "silut:nan"}, "threshold must be a number"),
    ({D: DPA1, f"{D}.lmax": 5}, "from 1 to 4"),
    ({D: DPA1, f"{D}.tebd_input_mode": "stripp"}, 'did you mean "strip"?'),
    ({D: DPA1, f"{D}.use_econf_tebd": True}, "does not support"),
    ({f"{D}.type": "se_atten_v2", f"{D}.tebd_input_mode": "concat"}, 'se_atten_v2 fixes it at "strip"'),
    ({D: DPA2, f"{D}.repformer.nsel": 40}, "must be less than repinit.nsel"),
    ({D: DPA3, f"{D}.repflow.a_sel": 41}, "must not exceed repflow.e_sel"),
    ({D: DPA3, f"{D}.repflow.use_dynamic_sel": True}, "needs smooth_edge_update"),
    ({D: DPA3, f"{D}.repflow.a_compress_rate": 3}, "must divide a_dim"),
]


@pytest.mark.parametrize(("edits", "words"), REFUSALS)
def test_one_mistake_gives_one_line(edits: dict[str, Any], words: str) -> None:
    message = complaint(edits)
    assert message.startswith("in.json: ") and "\n" not in message
    assert words in message


def test_all_problems_come_in_one_message() -> None:
    edits = {f"{D}.rcut": "6", f"{D}.nueron": [4], "loss.type": "dens", "training.disp_avg": 1}
    message = complaint(edits)
    assert "4 problems" in message
    assert all(path in message for path in edits)


@pytest.mark.parametrize("descriptor", [{"type": "se_e2_a"}, DPA1, DPA2, DPA3], ids=lambda d: d["type"])
def test_no_value_at_any_key_gives_a_traceback(descriptor: dict[str, Any]) -> None:
    def paths(table: dict[str, Any], prefix: str) -> list[str]:
        nested = [paths(item, f"{prefix}{key}.") for key, item in table.items() if isinstance(item, dict)]
        return [prefix + key for key in table] + [path for group in nested for path in group]

    for path in paths(parsed({D: descriptor}).model_dump(), ""):
        for value in (None, -1, 0, 10**400, "", [], [[]], {"x": None}):
            with suppress(UserError):
                parsed({D: descriptor, path: value})


def test_keys_without_effect_are_noted_once_and_dropped() -> None:
    edits = {"training.stat_file": "s.h5", "training.numb_test": 1, "learning_rate.scale_by_worker": "sqrt"}
    silent = {"training.tensorboard": False, "training.ema_decay": 0.999, "validating": {"save_best": True}}
    config, notes = parse_input(raw_input(edits | silent | {"_comment": "x", f"{D}._why": {}}), "in.json")
    assert config == parsed({})
    assert sorted(note.split()[0] for note in notes) == sorted(edits)


def test_se_e2_r_takes_the_default_that_deepmd_kit_writes_out() -> None:
    config, notes = parse_input(raw_input({D: {"type": "se_r", "type_one_side": False}}), "in.json")
    assert config == parsed({D: {"type": "se_r"}})
    assert [note.split()[0] for note in notes] == [f"{D}.type_one_side"]


def test_loss_term_with_one_zero_weight_is_off_and_says_so() -> None:
    config, notes = parse_input(raw_input({"loss.limit_pref_v": 1}), "in.json")
    assert config.loss.active_terms() == ["e", "f"]
    assert notes == ["loss.limit_pref_v has no effect: the term is off while start_pref_v is 0"]


def test_version_1_layout_is_read_without_changing_the_callers_data() -> None:
    training = {"systems": ["a"], "batch_size": 2, "set_prefix": "set", "stop_batch": 100}
    raw = raw_input(
        {"training": training, "learning_rate": {"start_lr": 1, "decay_rate": 0.5, "decay_steps": 50}}
    )
    before = copy.deepcopy(raw)
    config, _ = parse_input(raw, "in.json")
    assert (config.training.training_data.systems, config.training.training_data.batch_size) == (["a"], 2)
    assert (config.learning_rate.stop_lr, config.learning_rate.decay_rate) == (0.25, None)
    assert raw == before


@pytest.mark.parametrize("path", sorted(REFERENCE.glob("*/model.dp")), ids=lambda path: path.parent.name)
def test_script_has_the_keys_and_defaults_of_deepmd(path: Path) -> None:
    def comparable(script: dict[str, Any]) -> dict[str, Any]:
        """We write these two defaults as their values, and always the default of optim_update."""
        ours = {
            ("precision", "default"): "float64",
            ("ln_eps", "None"): 1e-5,
            ("optim_update", "False"): True,
        }
        return {
            key: comparable(item) if isinstance(item, dict) else ours.get((key, str(item)), item)
            for key, item in script.items()
        }

    with h5py.File(path) as file:
        theirs = json.loads(file.attrs["json"])["model_def_script"]
    model = parse_model(json.loads(path.with_name("input.json").read_text())["model"], "input.json")
    expected = comparable(theirs)
    if model.descriptor.type == "se_e2_r":  # `dp --pt` ignores its default, and builds what true means
        expected["descriptor"]["type_one_side"] = True
    if model.descriptor.type == "dpa4":  # We spell out the widths, and have TF32 under `training`.
        expected["descriptor"]["radial_mlp"] = model.descriptor.radial_mlp
        expected["fitting_net"]["neuron"] = model.fitting_net.neuron
        expected["descriptor"]["grid_branch"] = model.descriptor.grid_branch
        del expected["enable_tf32"], expected["lora"]
    if model.descriptor.type != "hybrid":  # whose parts have the keys that the other cases compare
        assert model.deepmd_script() == expected
    assert parse_model(theirs, "model.dp") == model


def test_checking_an_input_imports_no_array_library() -> None:
    code = "import sys, dptrain.config.load; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
