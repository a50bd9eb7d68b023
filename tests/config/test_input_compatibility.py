"""Inputs as users of DeePMD-kit have them: its defaults, its old layouts, and keys without effect."""

import json
import math
import re
from operator import attrgetter

import pytest
from inputs import load_input, parse_input
from small_inputs import DPA1, DPA2, D, complaint, parsed, raw_input

from dptrain.config.section import Unsupported, all_sections
from dptrain.train.optim import Schedule

NO_STOP = {"learning_rate.stop_lr": ...}

MEANINGS = [
    (NO_STOP, "learning_rate.stop_lr", 5e-8),
    ({"learning_rate.stop_lr": None, "learning_rate.stop_lr_ratio": None}, "learning_rate.stop_lr", 5e-8),
    (NO_STOP | {"learning_rate.stop_lr_ratio": 0.1}, "learning_rate.stop_lr", None),
    ({"learning_rate.stop_lr": 0}, "learning_rate.stop_lr", 0),
    ({"training.training_data.batch_size": "mix:64"}, "training.training_data.batch_size", "atoms:64"),
    ({"training.seed": -1}, "training.seed", 2**32 - 1),
    ({"model.type_map": []}, "model.type_map", []),
    ({"model.preset_out_bias": {}}, "model.preset_out_bias", None),
    ({"training.opt_type": "HybridMuon", "training.muon_momentum": 0.5}, "optimizer.momentum", 0.5),
]


@pytest.mark.parametrize(("edits", "path", "expected"), MEANINGS)
def test_value_is_deepmd_kits(edits, path, expected):
    config = parsed(edits)
    assert attrgetter(path)(config) == expected
    assert parse_input(config.model_dump(mode="json"), "out.json")[0] == config


@pytest.mark.parametrize("kind", ["exp", "cosine", "wsd"])
def test_every_schedule_ends_at_the_default_rate(kind):
    schedule = Schedule(parsed(NO_STOP | {"learning_rate.type": kind}).learning_rate, 100)
    assert schedule(0) == pytest.approx(1e-3)
    assert schedule(100) == pytest.approx(5e-8, rel=1e-9, abs=0)


def test_the_default_rate_is_the_floor_of_a_given_decay():
    edits = NO_STOP | {"learning_rate.decay_rate": 0.5, "learning_rate.decay_steps": 2}
    schedule = Schedule(parsed(edits).learning_rate, 100)
    assert [schedule(step) for step in (4, 99)] == [1e-3 / 4, 5e-8]


def test_a_start_below_the_default_rate_is_noted():
    config, notes = parse_input(raw_input({"learning_rate": {"start_lr": 1e-8}}), "in.json")
    assert notes == ["learning_rate.stop_lr (5e-08) is above start_lr, so the rate stays at stop_lr"]
    assert {Schedule(config.learning_rate, 100)(step) for step in (0, 50, 99)} == {5e-8}


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("training.zero_stage", 3),
        ("training.profiling", True),
        ("training.enable_profiler", True),
        ("training.load_ckpt", "model.ckpt"),
        ("validating.ema_full_validation", True),
        ("loss.numb_generalized_coord", 2),
        ("model.fitting_net.coord_norm", True),
        ("model.fitting_net.type_fitting_net", False),
    ],
)
def test_key_without_effect_is_accepted_with_a_note(path, value):
    config, notes = parse_input(raw_input({path: value}), "in.json")
    assert config == parsed({})
    assert [note.partition(":")[0] for note in notes] == [f"{path} has no effect"]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("$schema", "input.schema.json"),
        (f"{D}.$schema", "descriptor.json"),
        ("nvnmd", {"enable": False, "net_size": 128}),
        ("model.bridging_method", "none"),
        ("model.fitting_net.layer_name", [None] * 4),
    ],
)
def test_key_that_asks_for_nothing_is_accepted_in_silence(path, value):
    assert parse_input(raw_input({path: value}), "in.json") == (parsed({}), [])


@pytest.mark.parametrize("name", ["in.json", "in.yaml"])
def test_key_may_be_repeated_with_the_same_value(tmp_path, name):
    text = json.dumps(raw_input({})).replace('"numb_steps": 100', '"numb_steps": 100, "numb_steps": 100')
    (tmp_path / name).write_text(text)
    assert load_input(tmp_path / name) == (parsed({}), [])


def test_version_0_layout_is_read():
    flat = {"use_smooth": True, "sel_a": [4, 8], "rcut": 5, "rcut_smth": 1, "filter_neuron": [4, 8]}
    flat |= {"filter_resnet_dt": True, "n_axis_neuron": 3, "fitting_neuron": [7], "fitting_resnet_dt": False}
    flat |= {"systems": ["a"], "batch_size": 2, "stop_batch": 100, "seed": 5, "limit_pref_e": 8}
    flat |= {"start_lr": 1, "decay_steps": 50, "decay_rate": 0.5, "numb_test": 4, "load_ckpt": "model.ckpt"}
    descriptor = {"type": "se_e2_a", "sel": [4, 8], "rcut": 5, "rcut_smth": 1, "neuron": [4, 8]}
    modern = {
        "model": {
            "descriptor": descriptor | {"resnet_dt": True, "axis_neuron": 3, "seed": 5},
            "fitting_net": {"neuron": [7], "resnet_dt": False, "seed": 5},
        },
        "learning_rate": {"start_lr": 1, "stop_lr": math.pow(0.5, 2), "decay_steps": 50},
        "loss": {"limit_pref_e": 8},
        "training": {"training_data": {"systems": ["a"], "batch_size": 2}, "numb_steps": 100, "seed": 5},
    }
    assert parse_input(flat, "in.json")[0] == parse_input(modern, "in.json")[0]


def test_no_refusal_of_a_feature_advises_dropping_its_key():
    tried = 0
    for section in all_sections():
        for key, rule in section.foreign.items():
            if isinstance(rule, Unsupported):
                edits = {D: DPA1} if section.place == D else {}
                if section.__name__ == "DPA4Config":
                    edits = {"model.type": "dpa4", D: {}}
                message = complaint(edits | {f"{section.place}.{key}".lstrip("."): {"enable": True}})
                assert "does not support" in message
                assert not re.search("remove|delete|drop this|leave (it )?out", message, re.IGNORECASE)
                tried += 1
    assert tried > 15


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"model.spin": {"use_spin": [True]}}, "without this key the input would train another model"),
        ({"nvnmd": {"enable": True}}, "NVNMD"),
        ({"model.fitting_net.layer_name": ["a", None, None, None]}, "sharing layers by name"),
        ({f"{D}.type": "se_r", f"{D}.axis_neuron": 4}, "unknown key for this type; it belongs to"),
        ({f"{D}.attn_layer": 2}, "unknown key for this type; it belongs to dpa1"),
        ({D: DPA2, f"{D}.tebd_dim": 2}, "it belongs in model.descriptor.repinit"),
        ({"learning_rate.stop_batch": 5}, "it belongs in training"),
    ],
)
def test_refusal_names_the_cause(edits, words):
    assert words in complaint(edits)
