"""Validation on the whole set: its errors, the best checkpoints and early stopping."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import (
    assert_same_run,
    dptrain_command,
    enter,
    terminate,
    train,
    weights,
    whole_input,
    write_labelled,
)
from models import model_section
from processes import assert_ends, folder_with, ranks

from dptrain.config.training import ValidatingConfig
from dptrain.train.checkpoints import BestFiles, CheckpointStore
from dptrain.train.early_stopping import PLAIN, BestTracker, Score
from dptrain.train.runner import ModelRunner
from dptrain.train.validation import FINAL_ATOMS


def validated(systems, training=None, **keys):
    options = {
        "full_validation": True,
        "validation_freq": 2,
        "full_val_start": 0,
        "validation_metric": "f:rmse",
    }
    return whole_input(systems, **training or {}) | {"validating": options | keys}


def best_files(pattern="best.ckpt-*.pt"):
    return sorted(path.name for path in Path().glob(pattern))


def test_the_errors_are_those_of_the_test_command(systems):
    config = validated(
        systems, {"enable_ema": True, "ema_decay": 0.9}, ema_full_validation=True, full_val_start=0.7
    )
    config["training"]["validation_data"]["systems"] = [systems[0], systems[2]]
    table = train(config).partition("Final errors")[2]
    for log, model, title in (
        ("val.log", "model.ckpt", ""),
        ("val_ema.log", "model_ema.ckpt", ", moving average"),
    ):
        rows = np.loadtxt(log)
        assert rows[:, 0].tolist() == [8, 10, 12]
        report = dptrain_command("test", "-m", model, "--valid-data", "input.json").partition(
            "weighted average"
        )[2]
        names = ("Energy {}/Natoms", "Force  {}", "Stress {}")
        expected = [
            float(re.search(rf"{n.format(m)} *: (\S+)", report)[1]) for n in names for m in ("MAE", "RMSE")
        ]
        assert rows[-1, 1:] / 1000 == pytest.approx(expected, rel=1e-5)
        frames, *shown = re.search(rf"validation{title}  +(.*)", table)[1].split()
        assert frames == "11" and list(map(float, shown[:4])) == pytest.approx(rows[-1, 1:5], rel=1e-3)


def test_a_tabulated_run_is_measured_on_a_finer_table_where_that_covers_the_batch(scratch, monkeypatch):
    cells = write_labelled("cells", 60, 2, periodic=True)
    closer = write_labelled("closer", 60, 2, periodic=True)
    coord = np.load("closer/set.000/coord.npy")
    coord[:, 3:6] = coord[:, :3] + [0.2, 0, 0]
    np.save("closer/set.000/coord.npy", coord)
    config = validated([cells], {"numb_steps": 2, "disp_training": False, "enable_tabulation": True})
    config["model"] = model_section("se_e2_a_one_side")
    config["training"]["validation_data"]["systems"] = [cells, closer]
    has_grid = set()
    predict = ModelRunner.predict

    def recording(runner, batch, factors, grid=None):
        has_grid.add((batch.inputs.shortest > 0.3, grid is not None))
        return predict(runner, batch, factors, grid)

    monkeypatch.setattr(ModelRunner, "predict", recording)
    train(config)
    assert has_grid == {(True, True), (False, False)}
    report = dptrain_command("test", "-m", "model.ckpt", "--valid-data", "input.json")
    expected = float(re.findall(r"Force  RMSE *: (\S+)", report)[-1])
    assert np.loadtxt("val.log")[4] / 1000 == pytest.approx(expected, rel=1e-5)


def test_the_last_table_of_large_data_takes_a_sample_and_says_so(systems, monkeypatch):
    monkeypatch.setitem(FINAL_ATOMS, "training", 100)
    assert re.search(r"training +8 of 24 ", train(whole_input(systems, numb_steps=1)))


def test_the_best_checkpoints_are_ranked_and_outlive_the_others(systems):
    config = validated(
        systems, {"max_ckpt_keep": 1, "numb_steps": 20}, max_best_ckpt=2, validation_metric="E:MAE"
    )
    config["learning_rate"] = {"start_lr": 0.05, "stop_lr": 0.05}
    train(config)
    rows = np.loadtxt("val.log")
    first, second = (int(step) for step in rows[rows[:, 1].argsort(), 0][:2])
    assert first != 20
    assert best_files() == sorted([f"best.ckpt-{first}.t-1.pt", f"best.ckpt-{second}.t-2.pt"])
    assert best_files("model.ckpt-*") == ["model.ckpt-20.pt"]

    dptrain_command("freeze", "-c", "best.ckpt")
    enter("again")
    train(config | {"validating": {}, "training": config["training"] | {"numb_steps": first}})
    torch.testing.assert_close(weights("../frozen_model.dp"), weights(), rtol=1e-12, atol=0)


def test_two_runs_leave_each_other_their_best_files(systems, scratch):
    first = validated(systems, {"numb_steps": 4}, save_best_dir=str(scratch / "best"))
    train(first)
    kept = {path: path.read_bytes() for path in Path("best").glob("best*")}
    second = first | {"training": first["training"] | {"save_ckpt": "ft.ckpt"}}
    train(second, "--finetune", "best.ckpt")
    assert "is finished" in train(first) and "is finished" in train(second, "--finetune", "best.ckpt")
    assert len(best_files("best/best*")) == 2 and Path("best.ft.ckpt.pt").exists()
    enter("third")
    assert "belongs to an earlier run" in train(first, status=1)
    assert kept == {path: (scratch / path).read_bytes() for path in kept}


def test_restarts_before_the_first_validation_leave_one_log(systems, in_step):
    config = validated(systems, {"numb_steps": 4}, validation_freq=4)
    in_step[1] = terminate
    train(config, status=75)
    train(config)
    assert best_files("val.log*") == ["val.log"]


def test_patience_counts_validations_without_a_sufficient_gain():
    config = ValidatingConfig(full_validation=True, patience=3, min_gain=0.1)
    tracker = BestTracker(config, 100, "some data")
    for step, metric in enumerate([10, 9.5, 11, 8.9, math.nan, 8.5], 1):
        tracker.update(step, {PLAIN: metric})
        assert not tracker.has_lost_patience
    tracker.update(7, {PLAIN: 8.4})
    assert tracker.has_lost_patience and tracker.rankings[PLAIN].ranked == [Score(8.4, 7)]

    for fingerprint in ("some data", "other data"):
        resumed = BestTracker(config, 100, fingerprint)
        resumed.load_state_dict(tracker.state_dict())
        assert resumed.has_lost_patience == (fingerprint == "some data")


@pytest.mark.slow
def test_an_early_stop_ends_the_run_on_every_rank_and_for_good(systems):
    config = validated(systems, {"numb_steps": 1000}, patience=2, min_gain=0.9)
    folder = folder_with(config, "two")
    with ranks(folder) as both:
        assert_ends(both, 0)
        assert "Stopping early, after step 6" in both[0].output() and "Final errors" in both[0].output()
    config["training"]["accumulate_batches"] = 2
    enter("one")
    train(config)
    np.testing.assert_allclose(np.loadtxt("val.log"), np.loadtxt(".." / folder / "val.log"), rtol=1e-5)
    assert "is finished: 6 of 1000" in train(config)
    config["validating"]["patience"] = 3
    assert "Stopping early, after step 8" in train(config)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("where", ["step", "validation", "before the checkpoint", "after the checkpoint"])
@pytest.mark.slow
def test_a_broken_run_ends_with_the_files_of_an_unbroken_one(where, systems, scratch, in_step, monkeypatch):
    config = validated(systems, {"disp_freq": 100}, max_best_ckpt=2)
    enter("unbroken")
    train(config)
    expected = best_files(), Path("val.log").read_text(), Path("best.ckpt.pt").readlink()

    def kill(*_):
        raise Killed

    enter(scratch / "broken")
    with monkeypatch.context() as patch:
        predict = ModelRunner.predict
        in_step[8] = {
            "step": terminate,
            "validation": lambda: patch.setattr(
                ModelRunner, "predict", lambda *a: (terminate(), predict(*a))[1]
            ),
            "before the checkpoint": lambda: patch.setattr(CheckpointStore, "save", kill),
            "after the checkpoint": lambda: patch.setattr(BestFiles, "update", kill),
        }[where]
        if where.endswith("checkpoint"):
            with pytest.raises(Killed):
                train(config)
        else:
            assert "after step 8" in train(config, status=75)
    train(config)
    assert_same_run(".", "../unbroken")
    assert (best_files(), Path("val.log").read_text(), Path("best.ckpt.pt").readlink()) == expected


def test_a_metric_without_labels_is_refused_before_the_first_step(systems):
    config = validated(systems, validation_metric="V:MAE")
    config["training"]["validation_data"]["systems"] = write_labelled(
        "few", 5, 2, periodic=True, labels=["force"]
    )
    assert "no validation frame has virial" in train(config, status=1)


@pytest.mark.parametrize("numb_btch", [None, 2])
def test_every_row_of_the_curve_is_measured_on_the_same_frames(numb_btch, systems):
    config = whole_input(systems, numb_steps=80, disp_freq=80, save_freq=80)
    config["learning_rate"] = {"start_lr": 1e-30, "stop_lr": 1e-30}
    config["training"]["validation_data"] = {"systems": systems, "batch_size": 1, "numb_btch": numb_btch}
    row = next(line for line in train(config).splitlines() if line.startswith("  validation")).split()
    names = Path("lcurve.out").read_text().split()[1:]
    (error,) = set(np.loadtxt("lcurve.out")[:, names.index("rmse_f_val")])
    assert (error == pytest.approx(float(row[5]) / 1000, rel=0.005)) == (numb_btch is None)
