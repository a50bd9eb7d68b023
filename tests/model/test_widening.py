"""What `freeze` writes is the model that was trained, also where DeePMD-kit cuts its lists at `sel`."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, enter, save_model, train, whole_input
from models import TYPE_MAP, model_section, random_structure
from systems import write_system
from widening import CELL, EXACT, INEXACT, crowded_model

from dptrain.config.sel import replaced
from dptrain.deploy.predictor import Predictor
from dptrain.formats.any_model import read_model
from dptrain.formats.dp.model import write_dp
from dptrain.model.potential import Potential
from dptrain.train import datasets


def results(model, structure=CELL):
    output = Predictor(model).predict(structure.coord, structure.atype, structure.box)
    return np.concatenate([output.atom_energy, output.force.ravel(), output.virial.ravel()])


def with_cut(path):
    """Return the model in a file as DeePMD-kit runs it."""
    model = read_model(Path(path)).model
    cut = Potential(replaced(model.config, "truncate_neighbors", True))
    cut.load_state_dict(model.state_dict())
    return cut


@pytest.mark.parametrize("case", EXACT)
def test_a_widened_model_gives_the_trained_results_with_its_lists_cut(dp, case):
    stored = crowded_model(*EXACT[case])
    write_dp(Path("trained.dp"), stored)
    expected = results(stored.model)
    assert np.abs(results(with_cut("trained.dp")) - expected).max() > 1e-7
    for target in "wide.pth", "wide.dp":
        assert "Warning" not in dptrain_command("convert", "trained.dp", target)
        np.testing.assert_allclose(results(with_cut(target)), expected, rtol=1e-9, atol=1e-10)


def test_single_precision_is_widened_too(dp):
    stored = crowded_model(*EXACT["dpa1, concat"], precision="float32")
    write_dp(Path("trained.dp"), stored)
    dptrain_command("convert", "trained.dp", "wide.pth")
    np.testing.assert_allclose(results(with_cut("wide.pth")), results(stored.model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", INEXACT)
def test_what_cannot_be_widened_is_refused_on_every_path(dp, case):
    inexact = INEXACT[case]
    options = (inexact.name, inexact.edits, inexact.fitting)
    write_dp(Path("trained.dp"), crowded_model(*options))
    assert "only with dptrain" in dptrain_command("freeze", "-c", "trained.dp")
    for command in (
        ["freeze", "-c", "trained.dp", "-o", "out.pth"],
        ["convert", "frozen_model.dp", "out.pb"],
        ["compress", "-i", "frozen_model.dp", "-o", "out.pth"],
        ["change-bias", "trained.dp", "-b", 1, 2, 3, "-o", "out.pth"],
    ):
        output = dptrain_command(*command, status=1)
        assert inexact.reason in output and "truncate_neighbors: true" in output
    assert not list(Path().glob("*out.*"))

    write_dp(Path("cut.dp"), crowded_model(*options, truncate_neighbors=True))
    assert "Warning" not in dptrain_command("convert", "cut.dp", "out.pth")


def write_cells(path, spacings):
    """Write a frame of 20 atoms for each spacing."""
    cells = [random_structure(20, periodic=True, spacing=spacing) for spacing in spacings]
    write_system(
        path,
        atype=cells[0].atype,
        coord=np.array([cell.coord for cell in cells]),
        box=np.array([cell.box for cell in cells]),
        type_map=TYPE_MAP,
        energy=np.ones(len(cells)),
        force=np.zeros((len(cells), 20, 3)),
    )
    return str(Path(path).absolute())


def small_input(data, sel, **keys):
    model = model_section("se_e2_a", descriptor={"sel": sel}, **keys)
    return whole_input([data], model, numb_steps=1, validation_data=None) | {"loss": {}}


def test_train_announces_a_refusal_and_the_way_out_works(dp):
    data = write_cells("dense", [1.8, 1.9])
    Path("input.json").write_text(json.dumps(small_input(data, [3, 3, 3])))
    output = dptrain_command("train", "input.json", "--skip-neighbor-stat")
    assert "`freeze` will refuse a .pth" in output.partition("Model:")[0]
    source = dptrain_command("--pt", "freeze", status=1).partition("--init-model ")[2].partition(";")[0]
    enter("adapted")
    train(small_input(data, [3, 3, 3], truncate_neighbors=True), "--init-model", source)
    dptrain_command("--pt", "freeze")


@pytest.mark.parametrize(
    ("flags", "keys", "freezes"),
    [(["--pt"], {}, True), (["--pt"], {"truncate_neighbors": False}, False), ([], {}, False)],
)
def test_an_inherited_sel_that_denser_data_overfills(dp, flags, keys, freezes):
    train(small_input(write_cells("sparse", [2.6]), "auto"))
    enter("next")
    Path("input.json").write_text(json.dumps(small_input(write_cells("dense", [1.8]), "auto", **keys)))
    command = [*flags, "train", "input.json", "--init-model", "../model.ckpt"]
    output = dptrain_command(*command)
    assert ("`freeze` will refuse" in output) != freezes
    assert "is finished" in dptrain_command(*command)
    dptrain_command("--pt", "freeze", status=int(not freezes))
    if freezes:
        trained = read_model(Path("model.ckpt.pt")).model
        np.testing.assert_allclose(results(with_cut("frozen_model.pth")), results(trained), atol=1e-12)


def test_the_next_iteration_starts_from_a_widened_file_with_the_same_input(dp):
    config = small_input(write_cells("dense", [1.8]), [3, 3, 3])
    config["model"]["descriptor"]["set_davg_zero"] = True
    assert "refuse" not in train(config, "--skip-neighbor-stat")
    dptrain_command("--pt", "freeze")
    enter("next")
    train(config, "--skip-neighbor-stat", "--init-frz-model", "../frozen_model.pth")
    dptrain_command("--pt", "freeze")


@pytest.mark.parametrize("oddity", ["small cell", "cluster in a cell", "cluster", "crowd of a rare type"])
def test_auto_finds_the_one_dense_frame_of_large_data(scratch, monkeypatch, oddity):
    monkeypatch.setattr(datasets, "SAMPLED_WORK", 200)
    monkeypatch.setattr(datasets, "DENSEST_WORK", 800)
    rng = np.random.default_rng(0)
    sites = 3.0 * np.indices((4, 4, 4)).reshape(3, -1).T
    coord = sites + rng.uniform(-0.05, 0.05, (300, 64, 3))
    boxes = np.tile(12 * np.eye(3), (300, 1, 1))
    atype = np.zeros(64, int)
    atype[[0, 2, 8, 10, 32, 34, 40, 42]] = 1
    if oddity == "small cell":
        coord[211] *= 0.85
        boxes[211] *= 0.85
    elif oddity == "crowd of a rare type":
        coord[211, [2, 8, 32, 1, 4, 16]] = coord[211, [1, 4, 16, 2, 8, 32]]
    else:
        corner = (sites < 7).all(1)
        coord[211, corner] = 3 + 0.6 * (coord[211, corner] - 3)
    box = None if oddity == "cluster" else boxes
    write_system("big", atype=atype, coord=coord, box=box, type_map=TYPE_MAP, energy=np.ones(300))
    counts = dptrain_command("neighbor-stat", "-s", "big", "-r", 4).partition("max_nbor_size: ")[2].strip()
    assert f"Most neighbours: {counts.replace(' ', ', ')}" in train(small_input("big", "auto"))


@pytest.mark.parametrize(
    "command",
    [
        ["freeze", "-c", "model.dp", "-o", "out.dp"],
        ["convert", "model.dp", "out.pth"],
        ["compress", "-i", "model.dp", "-o", "out.pth"],
    ],
)
@pytest.mark.slow
def test_a_full_disk_gives_a_message_and_leaves_the_old_file(dp, command):
    save_model("model.dp")
    Path(command[-1]).write_text("earlier")
    before = sorted(Path().iterdir())
    done = subprocess.run(
        [sys.executable, "-m", "dptrain", *command],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )
    assert done.returncode == 1 and "File too large" in done.stderr and len(done.stderr.splitlines()) == 1
    assert sorted(Path().iterdir()) == before and Path(command[-1]).read_text() == "earlier"
