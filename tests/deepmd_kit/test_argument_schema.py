"""Every key, alias, default and kind of value in DeePMD-kit's argument schema, against our reading of it.

`schema_probes.py` makes the inputs from the schema. These tests run where DeePMD-kit's `dp` is on the PATH.
"""

import json
import shutil
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from dptrain.config.load import parse_plan
from dptrain.errors import UserError

DP = shutil.which("dp")
pytestmark = pytest.mark.skipif(DP is None, reason="needs DeePMD-kit's dp")

LACKING = "dptrain lacks the feature, and says so"
FAILS_LATER = "the schema passes it, and `dp --pt train` then fails"

# The keys that we refuse with some value that the schema takes.
REFUSED = {
    "another type": LACKING,
    "model.spin*": LACKING,
    "model.type_embedding*": LACKING,
    "model.descriptor.attn_mask": LACKING,
    "model.descriptor.use_econf_tebd": LACKING,
    "model.descriptor.atten_*": LACKING,
    "model.descriptor.*_cartesian": LACKING,
    "model.descriptor.node_wise_*": LACKING,
    "model.descriptor.message_node_s2": LACKING,
    "model.descriptor.glu_activation": LACKING,
    "model.descriptor.grid_mlp": LACKING,
    "model.descriptor.layer_scale": LACKING,
    "model.descriptor.lebedev_quadrature": LACKING,
    "model.descriptor.m_schedule": LACKING,
    "model.descriptor.mmax": LACKING,
    "model.descriptor.mlp_bias": LACKING,
    "model.descriptor.so2_norm": LACKING,
    "model.lora*": LACKING,
    "model.fitting_net.layer_name": LACKING,
    "loss.*_pref_h": LACKING,
    "training.change_bias_after_training": LACKING,
    "model.use_srtab": FAILS_LATER,
    "model.descriptor.repflow.use_dynamic_sel": FAILS_LATER,
    "model.descriptor.default_chg_spin": FAILS_LATER,
    "model.fitting_net.trainable": FAILS_LATER,
    "loss.f_use_norm": FAILS_LATER,
    "learning_rate": FAILS_LATER,
    "training.training_data": FAILS_LATER,
}

# The only values that we read differently, as (theirs, ours).
OTHER_VALUES = {
    # Other spellings of the same thing.
    "*.precision": ("default", "float64"),
    "*.ln_eps": (None, 1e-5),
    "*.systems": ("auto", ["auto"]),
    "model.preset_out_bias": ({}, None),
    "model.descriptor.sel": ([2, 2], 4),
    "model.descriptor.repflow.skip_stat": (True, False),  # it has set fix_stat_std
    "model.descriptor.grid_branch": (0, [0, 0, 0]),
    "model.descriptor.radial_mlp": ([0], [64]),
    "model.fitting_net.neuron": ([0], [192]),
    # A schedule of two equal degrees has set the two keys below it.
    "model.descriptor.l_schedule": ([2, 2], None),
    "model.descriptor.lmax": (3, 2),
    "model.descriptor.n_blocks": (3, 2),
    # `dp --pt` reads model.enable_tf32 for DPA4, and that is true by default.
    "training.enable_tf32": (False, True),
    # We compile by default, and train eagerly if that fails.
    "training.enable_compile": (False, None),
    # Our learning curve is measured on a sample of the whole set, and not on one batch.
    "training.validation_data.numb_btch": (1, None),
    # The schema documents 0.001 for AdamW, and the conversion of old inputs overwrites that.
    "optimizer.weight_decay": (0.0, 0.001),
    # DeePMD-kit also ignores it without enable_ema.
    "validating.ema_full_validation": (True, False),
}


@pytest.fixture(scope="module")
def probes():
    script = Path(__file__).with_name("schema_probes.py")
    done = subprocess.run([Path(DP).resolve().with_name("python"), script], capture_output=True, check=True)
    found = json.loads(done.stdout)
    assert len(found) > 900
    return found


def pattern_for(name, patterns):
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern)), None)


def differences(theirs, ours, path):
    """Yield the path and both values for each of their keys that has another value in our input."""
    for key, value in theirs.items():
        own = ours.get(key)
        if isinstance(value, dict) and isinstance(own, dict):
            yield from differences(value, own, f"{path}{key}.")
        elif key == "list":  # the parts of a hybrid have the keys of descriptors
            for their_part, own_part in zip(value, own, strict=True):
                yield from differences(their_part, own_part, path)
        elif own != (pytest.approx(value, rel=1e-12, abs=0) if isinstance(value, float) else value):
            yield path + key, value, own


def test_what_the_schema_accepts_is_accepted(probes):
    unexplained = []
    used = set()
    for probe in probes:
        try:
            parse_plan(probe["input"], "input")
        except UserError as error:
            pattern = pattern_for(probe["name"], REFUSED)
            used.add(pattern)
            if pattern is None or ("does not support" in str(error)) != (REFUSED[pattern] == LACKING):
                unexplained.append(f"{probe['name']}: {error}")
    assert unexplained == []
    assert used == REFUSED.keys()


def test_every_key_has_the_same_value_and_default(probes):
    """A key without effect may differ, if the log says so."""
    unexplained = set()
    used = set()
    for probe in probes:
        try:
            plan, notes = parse_plan(probe["input"], "input")
        except UserError:
            continue
        ours = plan.common.deepmd_script()
        ours["model"]["finetune_head"] = plan.common.model.finetune_head
        ours["model"]["enable_tf32"] = plan.common.training.enable_tf32
        for path, their_value, our_value in differences(probe["meaning"], ours, ""):
            pattern = pattern_for(path, OTHER_VALUES)
            if pattern is not None and OTHER_VALUES[pattern] == (their_value, our_value):
                used.add(pattern)
            elif not is_without_effect(path, their_value, probe, notes):
                unexplained.add(f"{path} is {our_value}, and {their_value} in DeePMD-kit")
    assert unexplained == set()
    assert used == OTHER_VALUES.keys()


def test_an_input_that_deepmd_kit_has_filled_in_is_accepted(probes):
    """That is the out.json of its runs."""
    filled = [probe["meaning"] for probe in probes if probe["name"].endswith(".type")]
    assert any(raw["model"]["type"] == "dpa4" for raw in filled)
    for raw in filled:
        parse_plan(raw, "out.json")


def is_without_effect(path, value, probe, notes):
    if path.endswith("$schema") or any(note.startswith(f"{path} has no effect") for note in notes):
        return True
    if path == "model.fitting_net.layer_name":
        return not any(value)
    # The schema's default for se_e2_r is one that `dp --pt` ignores.
    if path == "model.descriptor.type_one_side":
        return probe["meaning"]["model"]["descriptor"]["type"] in ("se_e2_r", "hybrid")
    # A sel_type has become a part of atom_exclude_types.
    selects = probe["name"].endswith(("sel_type", "dipole_type", "pol_type"))
    return selects and path in ("model.fitting_net.sel_type", "model.atom_exclude_types")
