"""Both programs on the same models and data. These tests run where DeePMD-kit's `dp` is on the PATH."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, mixed_systems, whole_input
from models import model_section, random_model, random_structure, randomized
from random_options import DRAW, random_section

import dptrain
from dptrain.config.load import parse_model, parse_plan
from dptrain.deploy.predictor import Predictor
from dptrain.formats.any_model import read_model
from dptrain.formats.checkpoint import Checkpoint, write_checkpoint
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.job import Job
from dptrain.model.potential import Potential
from dptrain.train.distributed import Ranks
from dptrain.train.setup.build import build_run
from dptrain.train.setup.start import Fresh, TrainFlags

DP = shutil.which("dp")
PYTHON = DP and Path(DP).resolve().with_name("python")
pytestmark = [
    pytest.mark.skipif(DP is None, reason="needs DeePMD-kit's dp"),
    pytest.mark.usefixtures("scratch"),
]

CELL = random_structure(8, periodic=True, seed=5, spacing=2.1)
ALL_LABELS = ("energy", "force", "virial", "atom_ener", "fparam", "aparam")
ALL_TERMS = {f"{when}_pref_{term}": 0.5 for when in ("start", "limit") for term in ("v", "ae")}

# Each descriptor comes with another loss, schedule and optimiser.
RECIPES = {
    "se_e2_a": {"model": model_section("se_e2_a", descriptor={"sel": "auto"})},
    "se_e2_r": {
        "model": model_section(
            "se_e2_r",
            descriptor={"sel": "auto", "exclude_types": [[0, 1]], "env_protection": 0.1, "resnet_dt": True},
        )
    },
    "dpa1_attention": {
        "loss": ALL_TERMS | {"use_huber": True, "huber_delta": [0.1, 1.0, 0.1], "f_use_norm": True},
        "learning_rate": {
            "type": "cosine",
            "start_lr": 1e-2,
            "stop_lr_ratio": 0.01,
            "warmup_steps": 4,
            "warmup_start_factor": 0.1,
        },
        "optimizer": {"type": "AdamW", "weight_decay": 0.1, "adam_beta1": 0.8},
    },
    "dpa2": {
        "loss": ALL_TERMS | {"loss_func": "mae"},
        "learning_rate": {"type": "wsd", "start_lr": 1e-2, "stop_lr": 1e-4, "decay_phase_ratio": 0.5},
        "optimizer": {"type": "Adam", "weight_decay": 0.01},
    },
    "dpa3_dynamic": {
        "loss": ALL_TERMS | {"relative_f": 0.5, "intensive_ener_virial": True},
        "learning_rate": {"start_lr": 1e-2, "stop_lr": 1e-4, "decay_steps": 4, "smooth": True},
    },
}


def other_side(*arguments):
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("other_side.py"), *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def evaluate_there(task, *paths):
    np.savez("cell.npz", coord=CELL.coord, box=CELL.box, atype=CELL.atype)
    other_side(task, "cell.npz", *paths)
    return [np.load(f"{path}.npz") for path in paths]


def assert_same_outputs(model, theirs, note=""):
    # A few random models blow up, and then answer the last bit of a coordinate with a visible change.
    # No two programs can agree better than that. For all others it adds next to nothing to the tolerance.
    ours, nudged = (
        model.predict(CELL.coord * scale, CELL.atype, CELL.box, atom_virial=True) for scale in (1, 1 + 4e-16)
    )
    for name in theirs.keys() & vars(ours).keys():
        value = np.ravel(getattr(ours, name))
        rounding = 10 * np.abs(np.ravel(getattr(nudged, name)) - value).max()
        np.testing.assert_allclose(
            value, theirs[name].ravel(), rtol=1e-11, atol=1e-9 + rounding, err_msg=f"{name} {note}"
        )


def repeat_steps(run, steps, tolerance=1e-6, negligible=1e-12):
    """Take the steps that DeePMD-kit has recorded, on the same frames, and compare the losses.

    One frame's error can be near zero by chance, so it may also be off by what is `negligible`.
    """
    task = run.tasks[""]
    frames = [frame for system in task.training.systems for frame in system.all_frames()]
    by_energy = {float(frame.labels["energy"]): frame for frame in frames}
    assert len(steps) == 20
    # DeePMD-kit rounds the loss's prefactors to float32, which is most of the usual tolerance.
    for number, theirs in enumerate(steps):
        batch = task.make_batch([by_energy[energy] for energy in theirs["energies"]])
        errors = run.stepper([batch], batch.counts, run.schedule(number), number).errors
        assert errors["rmse"].item() ** 2 == pytest.approx(theirs["loss"], rel=tolerance), f"step {number}"
        assert {name: error.item() for name, error in errors.items()} == pytest.approx(
            {name: theirs[name] for name in errors}, rel=tolerance, abs=negligible
        )


def train_in_both(raw):
    """Train there; then here, from the same weights on the same batches. Return our model."""
    raw["training"] |= {"numb_steps": 20, "disp_freq": 100, "save_freq": 100, "gradient_max_norm": 30.0}
    del raw["training"]["validation_data"], raw["training"]["enable_compile"]
    raw["model"]["data_stat_nbatch"] = 100  # all the data, so that the samples are the same
    Path("there").mkdir()
    Path("there/input.json").write_text(json.dumps(raw))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("there")
        other_side("train")

    raw["model"]["truncate_neighbors"] = True
    plan, _ = parse_plan(raw, "input")
    run = build_run(plan, TrainFlags(), Fresh(), Ranks(Job()))
    task = run.tasks[""]
    fresh = read_model(Path("there/fresh.dp")).model
    assert task.model.graph_spec == fresh.graph_spec
    statistics = (dict(model.named_buffers()) for model in (task.model, fresh))
    torch.testing.assert_close(*statistics, rtol=1e-9, atol=1e-11)

    task.model.load_state_dict(fresh.state_dict())
    steps = json.loads(Path("there/steps.json").read_text())
    repeat_steps(run, steps)
    return Checkpoint({"": StoredModel(task.model, task.neighbor_stats, "a test", len(steps))})


@pytest.mark.parametrize("name", RECIPES)
def test_training_takes_the_same_steps_and_models_move_both_ways(name, scratch):
    raw = whole_input(mixed_systems(scratch, labels=ALL_LABELS), model_section(name)) | RECIPES[name]
    write_checkpoint(Path("model.ckpt.pt"), train_in_both(raw))
    Path("checkpoint").write_text("model.ckpt.pt")
    dptrain_command("freeze", "-o", "ours.pth")
    dptrain_command("convert", "there/theirs.pth", "theirs.dp")

    ours, theirs = evaluate_there("evaluate", "ours.pth", "there/theirs.pth")
    assert_same_outputs(dptrain.load("model.ckpt.pt"), ours)
    assert_same_outputs(dptrain.load("theirs.dp"), theirs)
    if name == "se_e2_a":
        assert_same_outputs(dptrain.load("there/model.ckpt.pt"), theirs)


def test_statistics_and_steps_agree_with_parameters_and_exclusions(scratch):
    model = model_section(
        "dpa1_plain",
        descriptor={"exclude_types": [[0, 1]], "sel": 12, "env_protection": 0.1},
        fitting={"numb_fparam": 2, "numb_aparam": 1},
        pair_exclude_types=[[1, 2]],
        atom_exclude_types=[2],
        preset_out_bias={"energy": [-4.0, None, None]},
    )
    train_in_both(whole_input(mixed_systems(scratch, labels=ALL_LABELS), model))


def test_a_tensorflow_model_keeps_its_bias_or_is_refused():
    if subprocess.run([PYTHON, "-c", "import tensorflow"], capture_output=True).returncode:
        pytest.skip("needs DeePMD-kit with TensorFlow")
    model = random_model("se_e2_a", descriptor={"sel": [30, 30, 30]})
    write_dp(Path("model.dp"), StoredModel(model, NeighborStats(), "a test", 0))
    dptrain_command("convert", "model.dp", "ours.pb")
    assert_same_outputs(Predictor(model), *evaluate_there("evaluate", "ours.pb"))

    subprocess.run([DP, "convert-backend", "model.dp", "theirs.pb"], check=True, capture_output=True)
    assert "energies are off" in dptrain_command("show", "theirs.pb", status=1)


def test_a_radial_model_without_slots_for_a_type_is_kept_from_deepmd(monkeypatch):
    model = random_model("se_e2_r", descriptor={"sel": [30, 30, 0]})
    write_dp(Path("marked.dp"), StoredModel(model, NeighborStats(), "a test", 0))
    with pytest.raises(AssertionError, match="version"):
        evaluate_there("evaluate_portable", "marked.dp")

    monkeypatch.setattr("dptrain.formats.dp.descriptors.se_e2.se_e2_r_objection", lambda descriptor: None)
    write_dp(Path("plain.dp"), StoredModel(model, NeighborStats(), "a test", 0))
    assert np.isnan(evaluate_there("evaluate_portable", "plain.dp")[0]["energy"]).all()


@pytest.mark.parametrize("kind", DRAW)
def test_random_combinations_of_options_agree(kind):
    rng = random.Random(0)
    sections = [
        random_section(kind, rng) for _ in range(30 if kind in ("dpa4", "se_e3", "se_e3_tebd") else 60)
    ]
    models = [randomized(Potential(parse_model(section, kind))) for section in sections]
    paths = [Path(f"{index}.dp") for index in range(len(models))]
    for path, model in zip(paths, models, strict=True):
        write_dp(path, StoredModel(model, NeighborStats(), "a test", 0))
    for section, model, theirs in zip(
        sections, models, evaluate_there("evaluate_portable", *paths), strict=True
    ):
        assert_same_outputs(Predictor(model), theirs, str(section))
