"""`dptrain train`, as a user runs it."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from inputs import dptrain_command, enter, mixed_systems, train, weights, whole_input, write_labelled
from models import model_section

from dptrain.compile.errors import CompileError
from dptrain.formats.any_model import read_model
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.graph.build import build_batch


def test_a_run_leaves_deepmds_files(systems):
    output = train(whole_input(systems, max_ckpt_keep=2))
    names = {"lcurve.out", "out.json", "checkpoint", "model.ckpt.pt", "model.ckpt-8.pt", "model.ckpt-12.pt"}
    assert {path.name for path in Path().iterdir()} == names | {"data", "input.json"}
    assert (
        Path("model.ckpt.pt").readlink() == Path(Path("checkpoint").read_text()) == Path("model.ckpt-12.pt")
    )
    assert "Device: C" in output and "step 12/12" in output and "\r" not in output

    header, _, first, *_ = Path("lcurve.out").read_text().splitlines()
    assert header == (
        "# step       rmse_val    rmse_trn    rmse_e_val  rmse_e_trn    rmse_f_val  rmse_f_trn    "
        "rmse_v_val  rmse_v_trn   lr      "
    )
    step, *errors, lr = map(float, first.split())
    assert first == ("%7d" + "   %11.2e %11.2e" * 4 + "   %8.1e") % (step, *errors, lr)
    assert np.loadtxt("lcurve.out")[:, 0].tolist() == [1, 2, 4, 6, 8, 10, 12]


def test_out_json_repeats_the_run(systems):
    train(whole_input(systems, model_section("dpa1_concat", descriptor={"sel": "auto"})))
    resolved = json.loads(Path("out.json").read_text())
    assert isinstance(resolved["model"]["descriptor"]["sel"], int)
    enter("again")
    train(resolved)
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=0)


@pytest.mark.slow
def test_systems_of_different_sizes_train_compiled_as_they_do_eagerly(systems, monkeypatch):
    shapes = set()

    def recorded(*arguments, **keys):
        batch = build_batch(*arguments, **keys)
        shapes.add((batch.n_frames, len(batch.position), int(batch.graph.main_list.live.sum())))
        return batch

    config = whole_input(systems, numb_steps=30)
    config["training"]["training_data"]["batch_size"] = "auto"
    config["training"]["training_data"]["systems"].append(
        write_labelled(Path("lone").absolute(), 1, 33, periodic=False)
    )
    config["training"]["training_data"]["auto_prob"] = "prob_uniform"
    train(config)
    enter("compiled")
    monkeypatch.setattr("dptrain.model.objective.build_batch", recorded)
    output = train(config | {"training": config["training"] | {"enable_compile": True}})

    assert "match eager mode" in output and "no recompilation" in output
    frames, atoms, edges = map(set, zip(*shapes, strict=True))
    assert 1 in frames and 1 in atoms and 0 in edges
    assert min(len(frames), len(atoms), len(edges)) > 3
    assert Path("lcurve.out").read_text() == Path("../lcurve.out").read_text()
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=1e-7, atol=1e-8)


@pytest.mark.slow
def test_without_a_compiler_training_is_eager_unless_compilation_was_asked_for(systems):
    for asked, status, message in [(True, 1, "cannot be trained compiled"), (None, 0, "Training eagerly")]:
        Path("input.json").write_text(json.dumps(whole_input(systems, enable_compile=asked)))
        command = [sys.executable, "-m", "dptrain", "train", "input.json"]
        variables = {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("empty").absolute())}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == status
        assert message in done.stderr and "no C++ compiler" in done.stderr and "Traceback" not in done.stderr
        assert Path("model.ckpt.pt").exists() == (status == 0)


def test_a_graph_that_fails_its_check_is_never_trained_on(systems, monkeypatch):
    def fail(*_):
        raise CompileError("it disagrees")

    monkeypatch.setattr(
        "dptrain.train.runner.CompiledObjective", lambda *_, **__: SimpleNamespace(is_borrowed=False)
    )
    monkeypatch.setattr("dptrain.train.runner.check_against_eager", fail)
    assert "it disagrees" in train(whole_input(systems, enable_compile=True), status=1)
    assert not Path("lcurve.out").exists()
    assert "Training eagerly, which is slower" in train(whole_input(systems, enable_compile=None))


def test_a_table_that_cannot_keep_its_bound_gives_way_to_the_exact_form(scratch):
    systems = [write_labelled(scratch / "big", 64, 7, periodic=True)]
    config = whole_input(systems, model_section("se_e2_a_one_side", activation="relu"))
    assert "nets are computed exactly" in train(config)
    enter("exact")
    train(config | {"training": config["training"] | {"enable_tabulation": False}})
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"save_ckpt": "input.json/model"}, "cannot be saved"),
        ({"save_dir": "checkpoint"}, "cannot be saved"),
        ({"save_ckpt": "folder/"}, "needs a name"),
        ({"disp_file": "input.json"}, "overwrite the input"),
        ({"compile_options": {"max_fusion": 4}}, "not an Inductor option"),
    ],
)
def test_a_run_that_could_not_end_well_does_not_start(systems, keys, message):
    assert message in train(whole_input(systems, **keys), status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["data", "input.json"]


def test_a_gpu_that_torch_cannot_use_is_named_as_the_cause(systems, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "suits the driver" in train(whole_input(systems), status=1)


def test_a_pipe_is_not_replaced_by_a_file(systems):
    os.mkfifo("pipe")
    assert "pipe is a device or a pipe" in train(whole_input(systems, disp_file="pipe"), status=1)
    assert Path("pipe").is_fifo()


def test_a_bad_validation_frame_costs_no_steps(systems):
    config = whole_input(systems, save_freq=1000)
    bad = write_labelled("bad", 6, 1, periodic=False)
    np.save("bad/set.000/coord.npy", np.zeros((1, 18)))
    config["training"]["validation_data"]["systems"] = [bad]
    assert "same place" in train(config, status=1)
    assert not Path("lcurve.out").exists()
    assert "same place" in train(config, "--skip-neighbor-stat", status=1)
    assert Path("model.ckpt-1.pt").exists()


def test_an_inherited_model_says_what_it_keeps(systems):
    first = model_section("se_e2_a", descriptor={"sel": [2, 2, 2]}, truncate_neighbors=True)
    train(whole_input(systems, first))
    enter("next")
    second = model_section("se_e2_a", descriptor={"sel": [2, 2, 2], "set_davg_zero": True})
    output = train(whole_input(systems, second), "-i", "..")
    assert "The surplus is dropped" in output
    assert "set_davg_zero is true, but was false. The new value has no effect" in output
    assert read_model(Path()).model.config == read_model(Path("..")).model.config


def test_an_element_without_data_is_reported(systems):
    model = model_section("dpa1_concat", type_map=["O", "H", "C", "N"])
    assert "No training frame has N." in train(whole_input(systems, model))


def test_a_radial_model_has_slots_for_an_absent_type_or_is_kept_from_deepmd(systems):
    model = model_section("se_e2_r", descriptor={"sel": "auto"}, type_map=["O", "H", "C", "N"])
    assert "Only dptrain" not in train(whole_input(systems, model, numb_steps=0))
    assert read_model(Path()).model.config.descriptor.sel[-1] == 4

    enter("given")
    model["descriptor"]["sel"] = [20, 20, 20, 0]
    assert "NaN if an entry of sel is 0" in train(whole_input(systems, model, numb_steps=0))
    assert "Only dptrain will load" in dptrain_command("freeze")


def test_init_model_takes_weights_and_capacities_but_not_the_step(systems):
    config = whole_input(systems, model_section("se_e2_a", descriptor={"sel": "auto"}))
    train(config)
    enter("next")
    train(whole_input(systems[1:], config["model"], numb_steps=0), "--init-model", "../model.ckpt")
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=0)
    first, second = (read_checkpoint(Path(folder, "model.ckpt.pt")) for folder in ("..", "."))
    assert second.models[""].config == first.models[""].config
    assert (second.steps, second.run["optimizer"]) == (0, {})

    enter("other")
    config["model"]["descriptor"]["rcut"] = 3.5
    assert "model.descriptor.rcut is 3.5, but was 4.0" in train(config, "-i", "../model.ckpt", status=1)


def test_a_small_sel_is_raised_unless_the_cut_is_asked_for(systems):
    def run(folder, *flags, **keys):
        os.chdir(Path(systems[0]).parent)
        enter(folder)
        output = train(
            whole_input(systems, model_section("dpa1_concat", descriptor={"sel": 6}, **keys)), *flags
        )
        return json.loads(Path("out.json").read_text())["model"]["descriptor"][
            "sel"
        ], output + dptrain_command("freeze")

    sel, output = run("raised")
    assert sel > 20 and "is raised from 6" in output and "Warning" not in output
    assert run("cut", truncate_neighbors=True)[0] == 6
    sel, output = run("skipped", "--skip-neighbor-stat")
    assert sel == 6 and "sel is 6, but" in output and "gets more slots" in output


def test_frozen_parts_stay_as_they_are(systems):
    model = model_section(
        "dpa1_attention", descriptor={"trainable": False}, fitting={"trainable": [False, True, True]}
    )
    train(whole_input(systems, model))
    early = weights("model.ckpt-4.pt")
    late = weights()
    changed = {name.rpartition(".")[0] for name in late if not torch.equal(early[name], late[name])}
    assert changed == {"fitting.net.layers.1", "fitting.head"}


def test_a_decay_interval_that_the_run_is_too_short_for_is_reported(systems):
    assert "decay_steps has no effect" in train(whole_input(systems, numb_steps=3))
    enter("longer")
    assert "decay_steps" not in train(whole_input(systems, numb_steps=4))


def test_terms_without_labels_are_reported(scratch):
    assert "no training frame has virial" in train(whole_input(mixed_systems("a", labels=["force"])))
    assert np.isnan(np.loadtxt("lcurve.out")[:, [3, 4, 7, 8]]).all()
    enter("none")
    assert "nothing to learn from" in train(whole_input(mixed_systems("b", labels=[])), status=1)


def test_save_dir_epochs_and_the_keep_ratio(systems):
    config = whole_input(systems, save_dir="kept", save_freq=2, ckpt_keep_ratio=0.25, numb_epoch=1)
    del config["training"]["numb_steps"]
    train(config)  # 5 + 3 + 3 + 2 batches
    assert sorted(path.name for path in Path("kept").iterdir()) == ["model.ckpt-12.pt", "model.ckpt-13.pt"]
    assert Path("model.ckpt.pt").readlink() == Path("kept/model.ckpt-13.pt")
    assert "kept/model.ckpt-13.pt" in dptrain_command("freeze")


def test_a_wrong_input_is_refused_before_torch_is_imported(systems):
    Path("input.json").write_text(json.dumps(whole_input(systems, disp_frq=5)))
    command = [sys.executable, "-X", "importtime", "-m", "dptrain", "train", "input.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "training.disp_frq" in done.stderr and "disp_freq" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and "torch" not in imported


def test_bench_reports_on_a_run_and_writes_nothing(systems):
    Path("input.json").write_text(json.dumps(whole_input(systems)))
    report = dptrain_command("bench", "input.json", "--seconds", 0)
    assert "(median of 5;" in report and "for 12 steps" in report and "peak memory" in report
    assert float(re.search(r"(\S+) GFLOP a step", report)[1]) > 0
    assert sorted(path.name for path in Path().iterdir()) == ["data", "input.json"]


def test_accumulated_batches_are_one_large_batch(scratch):
    systems = [write_labelled(scratch / "data", 9, 12, periodic=True)]
    for folder, size, batches in (("whole", 6, 1), ("parts", 2, 3)):
        enter(scratch / folder)
        config = whole_input(systems, accumulate_batches=batches, numb_steps=5)
        config["training"]["training_data"]["batch_size"] = size
        train(config)
    assert Path("lcurve.out").read_text() == Path("../whole/lcurve.out").read_text()
    torch.testing.assert_close(weights(), weights("../whole/model.ckpt.pt"), rtol=1e-8, atol=1e-10)


def test_lessons_made_ahead_and_late_verdicts_change_nothing(systems, monkeypatch):
    train(whole_input(systems))
    enter("ahead")
    monkeypatch.setattr("dptrain.train.setup.build._n_workers", lambda ranks: 2)
    monkeypatch.setattr("dptrain.train.run.default_lag", lambda device: 1)
    train(whole_input(systems))
    for name in ("model.ckpt-8.pt", "model.ckpt-12.pt"):
        ours, theirs = (read_checkpoint(Path(folder, name)) for folder in (".", ".."))
        assert ours.run["tasks"][""]["training_order"] == theirs.run["tasks"][""]["training_order"]
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=0)


def test_a_worker_that_dies_changes_nothing(systems, monkeypatch, in_step):
    train(whole_input(systems))
    enter("ahead")
    monkeypatch.setattr("dptrain.train.setup.build._n_workers", lambda ranks: 2)
    forked = []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: forked.append(fork()) or forked[-1])
    in_step[3] = lambda: os.kill(forked[0], signal.SIGKILL)
    in_step[4] = lambda: os.kill(forked[1], signal.SIGTERM)  # which is for the trainer to act on
    assert train(whole_input(systems)).count("A process that made batches has ended") == 1
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=0)


def test_training_goes_on_if_no_worker_can_start(systems, monkeypatch):
    monkeypatch.setattr("dptrain.train.setup.build._n_workers", lambda ranks: 2)
    monkeypatch.delattr(os, "memfd_create")  # as in the Python of conda-forge
    monkeypatch.setattr(os, "fork", mock.Mock(side_effect=OSError(errno.ENOMEM, "no memory")))
    assert "Only 0 of 2 processes for batches have started (no memory)" in train(whole_input(systems))


def test_tensorboard_shows_each_step_once_after_a_resume(systems):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = whole_input(systems, tensorboard=True, tensorboard_log_dir="board", tensorboard_freq=2)
    train(config)
    Path("model.ckpt-12.pt").unlink()
    train(config)
    board = events.EventAccumulator("board").Reload()
    curve = np.loadtxt("lcurve.out")
    for tag, column in {"lr": -1, "rmse_f_val": 5, "rmse_f": 6}.items():
        points = [(event.step, event.value) for event in board.Scalars(f"Default/{tag}")]
        np.testing.assert_allclose(points, curve[:, [0, column]], rtol=0.05)
