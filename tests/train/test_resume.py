"""Running the same command again, and what stops a run without losing it."""

import errno
import json
import os
import re
import shutil
import signal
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

from dptrain.formats.checkpoint import read_checkpoint
from dptrain.train.runner import ModelRunner


def files():
    return {
        path: path.read_bytes() for path in Path().iterdir() if path.is_file() and path.name != "input.json"
    }


def steps_saved():
    return sorted(int(path.stem.partition("-")[2]) for path in Path().glob("model.ckpt-*.pt"))


@pytest.mark.parametrize(("tabulated", "batches"), [(False, 1), (True, 1), (False, 3)])
def test_the_same_command_gives_the_unbroken_run(systems, tabulated, batches):
    systems = [write_labelled(Path("big").absolute(), 64, 7, periodic=True)] if tabulated else systems
    keys = {"disp_avg": True, "disp_freq": 3, "numb_steps": 22, "accumulate_batches": batches}
    config = whole_input(systems, model_section("se_e2_a_one_side"), **keys)
    enter("unbroken")
    assert ("is tabulated" in train(config)) == tabulated

    shutil.copytree(".", "../moved", symlinks=True)
    os.chdir("../moved")
    for step in (16, 20, 22):
        Path(f"model.ckpt-{step}.pt").unlink()  # which leaves the link dangling
    Path("model.ckpt-8.pt").touch()  # the newest file is not the highest step
    output = train(config)
    assert "at step 12 of 22" in output and "Counting neighbours" not in output
    assert_same_run(".", "../unbroken")
    before = files()
    assert "is finished" in train(config) and "is finished" in train(config, "--restart", "model.ckpt")
    assert files() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_step_in_hand(systems, in_step, number):
    config = whole_input(systems)
    train(config)
    enter("stopped")
    in_step[6] = lambda: signal.raise_signal(number)
    assert f"{number.name} after step 6 of 12" in train(config, status=75)
    flags = ["--restart", "model.ckpt"] if number == signal.SIGINT else []
    train(config, *flags)
    assert_same_run(".", "..")


def test_a_run_without_seeds_goes_on_with_those_that_it_drew(systems, in_step):
    config = whole_input(systems, model_section("se_e2_a", descriptor={"seed": None}), seed=None)
    in_step[3] = terminate
    enter("first")
    train(config, status=75)
    shutil.copytree(".", "../second", symlinks=True)
    for folder in ("first", "second"):
        os.chdir(f"../{folder}")
        train(config)
    assert_same_run(".", "../first")


@pytest.mark.parametrize("flag", ["--init-model", "--restart"])
def test_a_command_that_names_its_source_can_be_repeated(systems, in_step, flag):
    train(whole_input(systems, numb_steps=4))
    shutil.copy("model.ckpt.pt", "source.pt")
    command = whole_input(systems), flag, "../source.pt"
    enter("unbroken")
    train(*command)
    enter("../stopped")
    in_step |= {6: terminate, 9: terminate}
    train(*command, status=75)
    assert "earlier run" in train(command[0], flag, "../unbroken/model.ckpt", status=1)
    assert "at step 6" in train(*command, status=75)
    Path("../source.pt").unlink()
    assert "at step 9" in train(*command)
    assert_same_run(".", "../unbroken")


def test_more_steps_continue_and_say_what_happens_to_the_schedule(systems):
    train(whole_input(systems))
    output = train(whole_input(systems, numb_steps=24, disp_freq=1))
    rate = float(
        re.search(r"spans 24 steps in place of 12, so the learning rate goes on from (\S+)\. ", output)[1]
    )
    curve = np.loadtxt("lcurve.out")
    assert curve[:, 0].tolist() == [1, 2, 4, 6, 8, 10, *range(12, 25)]
    assert curve[7, -1] == pytest.approx(rate, rel=0.05)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("learning_rate.start_lr", 0.02),
        ("loss.limit_pref_v", 2.0),
        ("model.descriptor.rcut", 3.5),
        ("model.descriptor.seed", 99),
        ("training.seed", 4),
        ("training.numb_steps", 10),
        ("training.training_data.batch_size", 1),
    ],
)
def test_another_input_is_not_taken_for_the_same_run(systems, key, value):
    config = whole_input(systems)
    train(config)
    before = files()
    (*parents, name) = key.split(".")
    section = json.loads(json.dumps(config))
    changed = section
    for parent in parents:
        section = section[parent]
    section[name] = value
    output = train(changed, status=1)
    assert f"{key} is {value}, but was" in output
    assert all(way in output for way in ("--restart model.ckpt", "--finetune", "start afresh"))
    assert files() == before


def test_data_is_known_by_its_content(systems):
    train(whole_input(systems))
    shutil.move("data", "elsewhere")
    moved = [system.replace("/data/", "/elsewhere/") for system in systems]
    assert "afresh" not in train(whole_input(moved, numb_steps=13))
    np.save(path := f"{moved[1]}/set.000/energy.npy", np.load(path) + 1)
    assert "holds other frames" in train(whole_input(moved, numb_steps=13), status=1)
    assert "holds other frames" in train(whole_input(moved[:3], numb_steps=14), status=1)
    excluding = whole_input(moved, numb_steps=14)
    excluding["training"]["training_data"]["exclude_frames"] = {moved[0]: [1]}
    assert "holds other frames" in train(excluding, status=1)
    assert "starts afresh" in train(whole_input(moved[:3], numb_steps=14), "-r", "model.ckpt")


def test_an_earlier_run_is_never_overwritten(systems):
    config = whole_input(systems)
    train(config)
    before = files()
    assert "earlier run" in train(config, "--init-model", "model.ckpt", status=1)
    assert "earlier run" in train(config, "--restart", "model.ckpt-4", status=1)
    assert files() == before

    train(whole_input(systems, save_ckpt="second", numb_steps=1))
    for name in ("lcurve.out", "out.json", "checkpoint"):
        assert Path(f"{name}.1").read_bytes() == before[Path(name)]


def test_a_link_that_was_copied_counts_as_a_checkpoint(systems):
    train(whole_input(systems, numb_steps=8))
    Path("model.ckpt-8.pt").replace("model.ckpt.pt")
    assert "earlier run" in train(whole_input(systems), "-r", "model.ckpt-4.pt", status=1)
    assert "at step 8 of 12" in train(whole_input(systems))


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(systems, damage):
    config = whole_input(systems)
    train(config)
    enter("damaged")
    train(config)
    path = Path("model.ckpt-12.pt")
    content = bytearray(path.read_bytes())
    content[content.index(weights()["bias"].numpy().tobytes())] ^= 1
    path.write_bytes(content := content[: {"empty": 0, "cut": 5000, "flipped": None}[damage]])
    flags = ["-r", "model.ckpt"] if damage == "cut" else []
    output = train(config, *flags)
    assert "model.ckpt-12.pt is damaged" in output and "at step 8" in output
    assert Path("model.ckpt-12.pt.damaged").read_bytes() == content
    assert_same_run(".", "..")

    for path in Path().glob("model.ckpt-*.pt"):
        path.write_bytes(b"")
    assert "No checkpoint of this run is sound" in train(config, status=1)


def test_checkpoints_by_the_clock_do_not_push_out_the_regular_ones(systems, in_step):
    config = whole_input(systems, save_minutes=1e-9, max_ckpt_keep=2, numb_steps=18)
    in_step[15] = terminate
    train(config, status=75)
    assert steps_saved() == [8, 12, 14, 15]
    train(config)
    assert steps_saved() == [16, 17, 18]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_loss_that_is_not_finite_reaches_no_weight_and_its_frame_can_be_left_out(scratch, monkeypatch, lag):
    monkeypatch.setattr("dptrain.train.run.default_lag", lambda device: lag)
    config = whole_input(
        [write_labelled(scratch / "huge", 8, 30, periodic=True)], disp_freq=50, numb_steps=40
    )
    del config["training"]["validation_data"]
    config["training"]["training_data"]["exclude_frames"] = {str(scratch / "huge"): [0]}
    force = np.load("huge/set.000/force.npy")
    force[4, 0] = 1e200
    np.save("huge/set.000/force.npy", force)
    output = train(config, status=1)
    step = int(re.search(r"In step (\d+), .* not finite on \S*huge/set.000 frame 4\. ", output)[1])
    assert step > 2 and f"last good checkpoint is model.ckpt-{step - 1}.pt" in output
    moments = read_checkpoint(Path("model.ckpt.pt")).run["optimizer"].values()
    assert all(
        of_weight["step"] == step - 1 and of_weight["exp_avg"].isfinite().all() for of_weight in moments
    )
    assert all(tensor.isfinite().all() for tensor in weights().values())

    config["training"]["training_data"] |= json.loads("{" + re.search(r'"exclude_frames".*', output)[0] + "}")
    assert "[0, 4]" in output and f"at step {step - 1} of 40" in train(config)


@pytest.mark.parametrize(
    ("excluded", "message"), [({"nowhere": [0]}, "none of the systems"), ({"data/s5": [9]}, "from 0 to 8")]
)
def test_an_exclusion_that_names_no_frame_is_refused(systems, excluded, message):
    config = whole_input(systems)
    config["training"]["training_data"]["exclude_frames"] = excluded
    assert message in train(config, status=1)


def test_a_full_disk_leaves_the_last_checkpoint_whole(systems, in_step, monkeypatch):
    def half_written(path, content):
        original(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = whole_input(systems, max_ckpt_keep=1)
    original = Path.write_bytes
    train(config)
    enter("full")
    in_step[6] = lambda: monkeypatch.setattr(Path, "write_bytes", half_written)
    output = train(config, status=1)
    assert "model.ckpt-8.pt: No space left on device.\nThe last good checkpoint is model.ckpt-4.pt" in output
    assert not list(Path().glob(".*"))
    monkeypatch.setattr(Path, "write_bytes", original)
    train(config)
    assert_same_run(".", "..")


def test_lack_of_memory_saves_the_steps_before_it(systems, in_step):
    train(whole_input(systems))
    enter("short")
    in_step[7] = lambda: torch.empty(2**60, dtype=torch.uint8)
    output = train(whole_input(systems), status=1)
    assert "memory ran out in step 7" in output and "model.ckpt-6.pt" in output
    train(whole_input(systems))
    assert_same_run(".", "..")


@pytest.mark.parametrize("time", ["90", "12:30", "soon", "-1h"])
def test_a_time_that_could_mean_two_things_is_refused(time):
    assert "HOURS:MINUTES:SECONDS" in dptrain_command("train", "input.json", "--max-time", time, status=2)


def test_a_curve_that_is_moved_away_costs_no_checkpoint(systems, in_step):
    in_step[5] = lambda: (Path("lcurve.out").rename("old"), terminate())
    assert "model.ckpt-5.pt" in train(whole_input(systems), status=75)


def test_a_run_goes_on_under_another_save_dir(systems, in_step):
    train(whole_input(systems))
    enter("moved")
    in_step[9] = terminate
    train(whole_input(systems), status=75)
    assert "at step 9" in train(whole_input(systems, save_dir="kept"))
    assert_same_run(".", "..")


def test_two_runs_that_take_turns_in_a_folder_keep_their_own_files(systems, in_step):
    train(whole_input(systems))
    enter("shared")
    in_step[5] = terminate
    train(whole_input(systems), status=75)
    train(whole_input(systems, save_ckpt="other", seed=9))
    others = [Path(name).read_bytes() for name in ("lcurve.out", "out.json", "checkpoint")]
    train(whole_input(systems))
    assert_same_run(".", "..")
    assert set(others) <= set(files().values())


def test_a_validation_that_fails_leaves_no_gap_in_the_curve(systems, in_step, monkeypatch):
    original = ModelRunner.predict
    in_step[6] = lambda: monkeypatch.setattr(ModelRunner, "predict", lambda *_: bytearray(2**60))
    assert "validation after step 6" in train(whole_input(systems), status=1)
    monkeypatch.setattr(ModelRunner, "predict", original)
    train(whole_input(systems))
    assert np.loadtxt("lcurve.out")[:, 0].tolist() == [1, 2, 4, 6, 8, 10, 12]


def test_more_epochs_are_more_steps_also_with_more_batches_in_each(systems):
    assert "model.ckpt-13.pt" in train(whole_input(systems, numb_steps=None, numb_epoch=1))
    assert "is finished" in train(whole_input(systems, numb_steps=None, numb_epoch=1, accumulate_batches=4))
    assert "step 13 of 26" in train(whole_input(systems, numb_steps=None, numb_epoch=2, accumulate_batches=4))


def test_a_run_goes_on_without_a_whole_system_but_not_with_its_elements_swapped(systems):
    config = whole_input([*systems, write_labelled("_one", 4, 1, periodic=False)])
    train(config)
    config["training"]["numb_steps"] = 13
    config["training"]["training_data"]["exclude_frames"] = {"_one": [0]}
    assert "Training data: 4 systems" in train(config)
    Path(systems[0], "type_map.raw").write_text("H O C")
    assert "holds other frames" in train(config, status=1)


def test_a_split_of_data_that_is_listed_twice_is_refused(systems):
    config = whole_input([*systems, "data/s5"], validation_fraction=0.2, validation_data=None)
    assert "same data twice" in train(config, status=1)


def test_a_new_convention_of_virials_is_named_as_the_cause_of_other_labels(systems):
    config = whole_input(systems, numb_steps=1)
    train(config)
    content = torch.load("model.ckpt-1.pt")
    task = content["run"]["tasks"][""]
    task["data"] = task["data"][:64]  # 0.2.0 stored one digest, and knew no such key
    del task["input"]["training"]["training_data"]["virial_sign"]
    torch.save(content, "model.ckpt-1.pt")

    config["training"]["training_data"]["virial_sign"] = "opposite"
    output = train(config, status=1)
    assert 'virial_sign is "opposite", but was null' in output and "--restart" in output
    assert "VASP" not in output
