"""What a run leaves behind when its updates wreck the weights."""

import re
from pathlib import Path

import pytest
import torch
from inputs import enter, train, weights, whole_input, with_edits
from models import model_section, random_structure

from dptrain.formats.any_model import read_model
from dptrain.graph.build import build_batch
from dptrain.model.forces import differentiate
from dptrain.train.optim import Schedule


def assert_predicts_modestly(path):
    model = read_model(Path(path)).model
    graph = build_batch([random_structure(30, periodic=True, seed=1)], model.graph_spec).graph
    for term in differentiate(model, graph, training=False):
        assert term.abs().max() < 1e5, path


def last_good(output):
    return re.search(r"The last good checkpoint is (\S+)\.$", output, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("precision", "rate", "keys"),
    [
        ("float32", 1e30, {"save_freq": 1, "max_ckpt_keep": 1}),
        ("float32", 1e39, {"save_freq": 100}),
        ("float32", 1e30, {"numb_steps": 1}),
        ("float64", 1e200, {"save_freq": 100}),
        ("float64", 1e100, {"save_freq": 1}),
    ],
)
@pytest.mark.slow
def test_a_huge_rate_leaves_a_sound_checkpoint_and_the_advice_works(systems, precision, rate, keys):
    model = model_section("se_e2_a", descriptor={"precision": precision}, fitting={"precision": precision})
    config = whole_input(systems, model, enable_ema=True, **keys)
    output = train(with_edits(config, {"learning_rate.start_lr": rate}), status=1)
    assert "has diverged" in output and "exclude_frames" not in output
    for path in (last_good(output), ".", "model.ckpt.pt", "model_ema.ckpt.pt"):
        assert_predicts_modestly(path)

    train(config, *re.search(r"continue with (--restart) (\S+)\.", output).groups())
    enter("unbroken")
    train(config)
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=0)


def test_a_gradual_explosion_goes_back_past_the_checkpoints_that_it_pushed_out(systems, monkeypatch):
    config = whole_input(systems, numb_steps=20, save_freq=1, max_ckpt_keep=2, enable_ema=True)
    config["validating"] = {"full_validation": True, "validation_freq": 2, "full_val_start": 0}
    config["validating"]["max_best_ckpt"] = 4
    with monkeypatch.context() as patch:
        rates = [1e-3] * 5 + [1e5] * 4 + [1e200] * 11
        patch.setattr(Schedule, "__call__", lambda _, step: rates[step])
        config["loss"] = {f"start_pref_{term}": 1 for term in "ef"}  # so that the rate leaves the loss alone
        output = train(config, status=1)
    assert last_good(output) == "model.ckpt-5.pt"
    assert Path("model.ckpt-9.pt.diverged").exists()
    for path in Path().glob("*.pt"):
        assert_predicts_modestly(path)
    assert "at step 5 of 20" in train(config)


def test_a_restart_that_diverges_leaves_the_earlier_checkpoints_as_they_were(systems):
    train(whole_input(systems))
    before = {path: path.read_bytes() for path in Path().glob("*.pt")}
    config = with_edits(whole_input(systems, numb_steps=30), {"learning_rate.start_lr": 1e200})
    assert last_good(train(config, "--restart", "model.ckpt", status=1)) == "model.ckpt-12.pt"
    assert {path: path.read_bytes() for path in Path().glob("*.pt")} == before
