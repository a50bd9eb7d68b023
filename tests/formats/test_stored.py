"""Files written by released versions have to open, whole, in every later one.

`stored/format-N/` holds a checkpoint and a frozen model of each descriptor, and their predictions.
`stored/tasks-N.pt` is a run of two tasks. When the format changes, raise its number, add a migration, and
add both with `PYTHONPATH=tests python tests/formats/test_stored.py`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, multi_task_input, train, whole_input, write_labelled
from models import model_section, random_structure
from paths import STORED

import dptrain
from dptrain.formats import checkpoint

NAMES = ["se_e2_a_one_side", "dpa1_attention", "dpa2", "dpa3_dynamic"]


def run_input(name, steps):
    systems = [write_labelled("data", 6, 4, periodic=True)]
    return whole_input(systems, model_section(name), numb_steps=steps)


def layout(value):
    """The keys of nested dictionaries, and the shapes of their tensors."""
    if isinstance(value, dict):
        return {key: layout(inner) for key, inner in value.items() if key not in ("model", "input")}
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("format-*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_released_files_give_their_results_and_train_on(folder, scratch):
    expected = json.loads((folder / "expected.json").read_text())
    for name in ("model.ckpt.pt", "frozen_model.dp"):
        out = dptrain.load(folder / name).predict(expected["coord"], expected["atype"], expected["box"])
        np.testing.assert_allclose(out.force, expected["force"], rtol=1e-9, atol=1e-12)
        assert out.energy == pytest.approx(expected["energy"], rel=1e-12)

    train(run_input(folder.name, 3), "--restart", folder / "model.ckpt.pt")
    moments = checkpoint.read_checkpoint(Path("model.ckpt.pt")).run["optimizer"]
    assert {of_weight["step"].item() for of_weight in moments.values()} == {3}


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*/dpa2")), ids=lambda path: path.parent.name)
def test_a_released_run_is_taken_up_by_its_own_command_at_its_place_in_the_data(folder, scratch):
    shutil.copy(folder / "model.ckpt.pt", "model.ckpt-2.pt")
    assert "is finished" in train(run_input(folder.name, 2))
    output = train(run_input(folder.name, 3))
    assert "at step 2 of 3" in output and "afresh" not in output and "was null" not in output
    assert checkpoint.read_checkpoint(Path("model.ckpt.pt")).run["tasks"][""]["training_order"]["draws"] == 3


def test_the_gaps_of_format_1_are_filled_in_a_file_that_carried_them_into_format_3(scratch):
    # This is what `change-bias` of 0.2.0 wrote for a checkpoint of format 1.
    content = torch.load(STORED / "format-3" / "dpa2" / "model.ckpt.pt")
    content["run"] |= {"origins": None, "curves": {"": None}, "judge": {}}
    content["run"]["tasks"][""] |= {"data": None, "n_steps": None}
    torch.save(content, "model.ckpt-2.pt")
    Path("lcurve.out").write_text("      2   an earlier row\n")
    assert "at step 2 of 3" in train(run_input("dpa2", 3))
    assert "an earlier row" in Path("lcurve.out").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_the_format_does_not_change_without_a_new_number(name, scratch):
    train(run_input(name, 2))
    paths = Path("model.ckpt.pt"), STORED / f"format-{checkpoint.FORMAT}" / name / "model.ckpt.pt"
    now, then = (layout(torch.load(path)) for path in paths)
    assert now == then


def tasks_input(steps):
    """Return an input with all that a checkpoint can hold beside one model and Adam."""
    data = {name: [write_labelled(name, size, 4, periodic=True)] for name, size in (("a", 6), ("b", 7))}
    config = multi_task_input(
        data, model_section("dpa1_plain"), share_fitting=True, numb_steps=steps, enable_ema=True
    )
    return config | {"optimizer": {"type": "HybridMuon"}, "validating": {"full_validation": True}}


@pytest.mark.parametrize("path", sorted(STORED.glob("tasks-*.pt")), ids=lambda path: path.name)
def test_a_released_run_of_several_tasks_goes_on_with_its_whole_state(path, scratch):
    shutil.copy(path, "model.ckpt-4.pt")
    assert "is finished" in train(tasks_input(4))
    assert "afresh" not in train(tasks_input(5))
    before, after = (checkpoint.read_checkpoint(file).run for file in (path, Path("model.ckpt.pt")))
    assert layout(after["optimizer"]) == layout(before["optimizer"]) and after["turns"] == 5
    torch.testing.assert_close(after["average"], before["average"], rtol=0, atol=1e-4)
    assert after["judge"]["standings"]["plain"]["record"] <= before["judge"]["standings"]["plain"]["record"]


def test_nor_does_the_format_of_several_tasks(scratch):
    train(tasks_input(4))
    now, then = (
        layout(torch.load(path)) for path in ("model.ckpt.pt", STORED / f"tasks-{checkpoint.FORMAT}.pt")
    )
    assert now == then


def store(name):
    folder = STORED / f"format-{checkpoint.FORMAT}" / name
    folder.mkdir(parents=True)
    train(run_input(name, 2))
    shutil.copy("model.ckpt.pt", folder)
    dptrain_command("freeze", "-o", folder / "frozen_model.dp")
    cell = random_structure(4, periodic=True)
    out = dptrain.load("model.ckpt.pt").predict(cell.coord, cell.atype, cell.box)
    arrays = {
        "coord": cell.coord,
        "atype": cell.atype,
        "box": cell.box,
        "energy": out.energy,
        "force": out.force,
    }
    (folder / "expected.json").write_text(json.dumps({key: value.tolist() for key, value in arrays.items()}))


if __name__ == "__main__":
    for descriptor in NAMES:
        os.chdir(tempfile.mkdtemp())
        store(descriptor)
    os.chdir(tempfile.mkdtemp())
    train(tasks_input(4))
    shutil.copy("model.ckpt.pt", STORED / f"tasks-{checkpoint.FORMAT}.pt")
