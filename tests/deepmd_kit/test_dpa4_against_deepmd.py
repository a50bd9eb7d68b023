"""DPA4 and DPA4C in both programs: their steps, statistics and checkpoints."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.data import chemical_symbols
from inputs import dptrain_command, enter, mixed_systems, multi_task_input, train, whole_input
from models import model_section
from test_against_deepmd import ALL_LABELS, DP, other_side, repeat_steps

from dptrain.config.load import parse_plan
from dptrain.formats.any_model import read_model
from dptrain.job import Job
from dptrain.model.potential import Potential
from dptrain.model.statistics import set_statistics
from dptrain.train.distributed import Ranks
from dptrain.train.setup.build import build_run
from dptrain.train.setup.start import Fresh, TrainFlags

pytestmark = pytest.mark.skipif(DP is None, reason="needs DeePMD-kit's dp")

# The loss of DeePMD-kit's examples for these models.
LOSS = {"loss_func": "mae", "f_use_norm": True} | {
    f"{end}_pref_{term}": weight
    for end in ("start", "limit")
    for term, weight in zip("efv", (20, 20, 5), strict=True)
}
ZBL = {"bridging_method": "ZBL", "bridging_r_inner": 1.0, "bridging_r_outer": 1.9}
MODELS = {
    "dpa4": ("--pt", model_section("dpa4_preset", "silu", type="dpa4", **ZBL)),
    "dpa4_foci": (
        "--pt",
        model_section("dpa4_foci", "silu", descriptor={"message_node_so3": True}, type="dpa4"),
    ),
    "dpa4c": ("--pt-expt", model_section("dpa4c_modes", "silu")),
}


def trained_there(name, scratch, optimizer):
    """Let DeePMD-kit take 20 steps from random weights, and return a run of ours at the same start."""
    backend, model = MODELS[name]
    systems = mixed_systems(scratch, labels=ALL_LABELS)
    if backend == "--pt-expt":  # Its statistics fail on clusters, and give every system as many batches.
        systems = systems[:1]
    # That many batches take each frame equally often, and are few enough for DeePMD-kit to use them all.
    raw = whole_input(systems, model | {"data_stat_nbatch": 15})
    raw |= {
        "loss": LOSS,
        "optimizer": optimizer,
        "learning_rate": {"type": "wsd", "start_lr": 3e-3, "stop_lr": 1e-4},
    }
    raw["training"] |= {"numb_steps": 20, "disp_freq": 100, "save_freq": 100, "gradient_max_norm": 5.0}
    del raw["training"]["validation_data"], raw["training"]["enable_compile"]
    Path("input.json").write_text(json.dumps(raw))
    other_side("train_from_random_weights", backend)
    run = build_run(parse_plan(raw, "input")[0], TrainFlags(), Fresh(), Ranks(Job()))
    run.tasks[""].model.load_state_dict(read_model(Path("start.dp")).model.state_dict())
    return run


@pytest.mark.parametrize("name", ["dpa4", "dpa4c"])
def test_the_statistics_the_losses_of_20_steps_and_the_checkpoint_agree(name, scratch):
    run = trained_there(name, scratch, {"type": "Adam"})
    repeat_steps(run, json.loads(Path("steps.json").read_text()))

    fresh = read_model(Path("fresh.dp")).model
    ours = Potential(fresh.config)
    ours.load_state_dict(dict(fresh.named_parameters()), strict=False)
    set_statistics([(ours, [list(system.all_frames()) for system in run.tasks[""].training.systems])])
    torch.testing.assert_close(ours.state_dict(), fresh.state_dict(), rtol=1e-8, atol=1e-12)

    from_checkpoint, exported = (read_model(Path(path)).model for path in ("model.ckpt.pt", "end.dp"))
    torch.testing.assert_close(from_checkpoint.state_dict(), exported.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dpa4_foci", "dpa4c"])
def test_muon_and_the_weight_decay_take_the_same_weights(name, scratch):
    """DeePMD-kit's Muon iterates in half precision. A weight under another rule would be off by far more."""
    run = trained_there(name, scratch, {"type": "HybridMuon", "weight_decay": 3.0})
    repeat_steps(run, json.loads(Path("steps.json").read_text()), tolerance=2e-2, negligible=5e-3)
    start, end = (dict(read_model(Path(path)).model.named_parameters()) for path in ("start.dp", "end.dp"))
    for key, weight in run.tasks[""].model.named_parameters():
        assert (weight - end[key]).norm() <= 0.1 * (end[key] - start[key]).norm(), key


def test_a_branch_of_dpa4_with_118_elements_keeps_its_forces_under_three(systems, scratch):
    fitting = {"type": "dpa4_ener", "case_film_embd": True}
    model = model_section("dpa4_preset", "silu", fitting=fitting, type_map=chemical_symbols[1:119])
    config = multi_task_input({"a": systems[:2], "b": systems[2:]}, model, share_fitting=True, numb_steps=8)
    for branch in config["model"]["model_dict"].values():
        branch["type"] = "dpa4"
    del config["training"]["enable_compile"]
    Path("theirs.json").write_text(json.dumps(config))
    for arguments in (
        ["train", "theirs.json"],
        ["test", "-m", "model.ckpt.pt", "--head", "b", "-s", systems[0], "-d", "theirs"],
    ):
        done = subprocess.run([DP, "--pt", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    enter("tuned")
    tuned = whole_input(
        systems, {"type_map": ["H", "C", "O"], "descriptor": {}, "fitting_net": {}}, numb_steps=0
    )
    train(tuned, "--finetune", scratch / "model.ckpt.pt", "--model-branch", "b", "--use-pretrain-script")
    dptrain_command("test", "-m", "model.ckpt.pt", "-s", systems[0], "-d", "ours")
    theirs = np.loadtxt(scratch / "theirs.f.out")
    assert np.abs(theirs[:, 3:]).max() > 1e-4
    np.testing.assert_allclose(np.loadtxt("ours.f.out"), theirs, rtol=0, atol=1e-10)
