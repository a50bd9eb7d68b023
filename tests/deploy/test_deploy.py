"""`test`, `show` and `predict`, as a user calls them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, whole_input, write_labelled
from models import random_model, random_structure

import dptrain
from dptrain.config.load import parse_model
from dptrain.deploy.predictor import Predictor
from dptrain.errors import UserError
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats


@pytest.fixture
def model(scratch):
    write_dp(Path("frozen_model.dp"), StoredModel(random_model("se_e2_a"), NeighborStats(), "a test", 5))
    write_labelled("data/cell", 8, 3, periodic=True)
    write_labelled("data/cluster", 5, 4, periodic=False, labels=["energy", "force", "virial", "atom_ener"])
    return dptrain.load("frozen_model.dp")


def summary(*arguments):
    text = dptrain_command("test", *arguments).partition("weighted average of errors")[2]
    return {
        name.strip(): float(value)
        for name, value in re.findall(r"^([A-Z].{18}): (\S+) eV", text, re.MULTILINE)
    }


def predicted(model, system):
    arrays = {path.stem: np.load(path) for path in Path(system).glob("set.000/*.npy")}
    n_frames = len(arrays["coord"])
    box = arrays["box"].reshape(-1, 3, 3) if "box" in arrays else None
    return arrays, model.predict(
        arrays["coord"].reshape(n_frames, -1, 3), np.loadtxt(f"{system}/type.raw"), box
    )


def test_totals_pool_all_components_and_virials_need_a_cell(model):
    (cell, in_cell) = predicted(model, "data/cell")
    (cluster, in_cluster) = predicted(model, "data/cluster")
    energy = np.append((in_cell.energy - cell["energy"]) / 8, (in_cluster.energy - cluster["energy"]) / 5)
    force = np.append(
        in_cell.force.ravel() - cell["force"].ravel(), in_cluster.force.ravel() - cluster["force"].ravel()
    )
    virial = in_cell.virial.ravel() - cell["virial"].ravel()
    volume = abs(np.linalg.det(cell["box"][0].reshape(3, 3)))
    expected = {
        "Energy RMSE/Natoms": np.sqrt(np.mean(energy**2)),
        "Force  MAE": np.abs(force).mean(),
        "Virial MAE/Natoms": np.abs(virial).mean() / 8,
        "Stress RMSE": np.sqrt(np.mean(virial**2)) / volume,
    }
    reported = summary("-s", "data")
    assert {name: reported[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert len(reported) == 12


def test_only_labels_that_the_data_has_are_reported(model):
    write_labelled("forces", 6, 2, periodic=True, labels=["force"])
    assert list(summary("-s", "forces", "-d", "out")) == ["Force  MAE", "Force  RMSE"]
    assert [path.name for path in Path().glob("out*")] == ["out.f.out"]
    assert "Atomic ener MAE" not in summary("-s", "data")
    assert "Atomic ener MAE" in summary("-s", "data", "-a")


def test_detail_files_list_labels_beside_predictions(model):
    summary("-s", "data", "-d", "out", "-n", 2)
    cell, out = predicted(model, "data/cell")
    assert (
        Path("out.f.out")
        .read_text()
        .startswith("# data/cell: data_fx data_fy data_fz pred_fx pred_fy pred_fz\n")
    )
    assert (
        Path("out.s.out").read_text().startswith("# data/cell (eV/Å³): data_sxx data_sxy data_sxz data_syx")
    )
    forces = np.loadtxt("out.f.out")
    assert len(forces) == 2 * 8 + 2 * 5
    np.testing.assert_allclose(
        forces[:16], np.hstack([force[:2].reshape(-1, 3) for force in (cell["force"], out.force)])
    )
    np.testing.assert_allclose(
        np.loadtxt("out.e_peratom.out")[:2], np.column_stack([cell["energy"], out.energy])[:2] / 8
    )
    volume = abs(np.linalg.det(cell["box"][0].reshape(3, 3)))
    np.testing.assert_allclose(np.loadtxt("out.s.out")[:, 9:], -out.virial[:2].reshape(2, 9) / volume)


def test_every_way_to_name_the_data_finds_it(model):
    Path("list.txt").write_bytes("\ufeffdata/cell\r\n\r\ndata/cluster\r\n".encode())
    Path("data/input.json").write_text(json.dumps(whole_input(["cell", "cluster"])))
    expected = summary("-s", "data")
    for arguments in (
        ["-f", "list.txt"],
        ["--train-data", "data/input.json"],
        ["--valid-data", "data/input.json"],
        [],
    ):
        assert summary(*arguments) == expected
    shuffled = [summary("-n", 1, "--shuffle-test", "-r", seed) for seed in (1, 1, 2, 3)]
    assert shuffled[0] == shuffled[1] and any(other != shuffled[0] for other in shuffled[2:])


def test_show_prints_an_input_that_rebuilds_the_model(model):
    facts, _, section = dptrain_command("show", "frozen_model").partition("{")
    assert parse_model(json.loads("{" + section)["model"], "shown") == model.model.config
    count = sum(weight.numel() for weight in model.model.parameters())
    assert all(fact in facts for fact in ("O H C", "4 Å", "se_e2_a", f"{count:,}", "a test, in 5 steps"))


def test_predict_takes_inputs_for_each_frame_or_once():
    model = Predictor(random_model("dpa1_concat", fitting={"numb_fparam": 1, "numb_aparam": 2}))
    cell = random_structure(5, periodic=True)
    shared = {"atype": cell.atype.tolist(), "box": cell.box, "aparam": np.ones((5, 2)), "descriptor": True}
    both = model.predict(np.stack([cell.coord] * 2), fparam=[[0.0], [1.0]], **shared)
    second = model.predict(cell.coord, fparam=[1.0], **shared)
    assert (both.force.shape, both.descriptor.shape[:2], both.atom_virial) == ((2, 5, 3), (2, 5), None)
    assert both.energy[1] == pytest.approx(second.energy) != both.energy[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coord": np.zeros(6)}, r"coord has shape \(6,\)"),
        ({"coord": np.full((2, 3), np.nan)}, "coord holds NaN"),
        ({"atype": [0, 3]}, "from 0 to 2"),
        ({"atype": [0, -1]}, "from 0 to 2"),
        ({"atype": ["O", "H"]}, "atype must hold numbers"),
        ({"box": np.ones(3)}, r"give \(3, 3\)"),
        ({"fparam": None}, "needs fparam"),
        ({"charge_spin": [0, 1]}, "does not take it"),
    ],
)
def test_predict_names_what_is_wrong(change, message):
    model = Predictor(random_model("dpa1_concat", fitting={"numb_fparam": 1}))
    with pytest.raises(UserError, match=message):
        model.predict(**{"coord": [[0, 0, 0], [1, 0, 0]], "atype": [0, 1], "fparam": [1]} | change)


def test_predict_works_in_inference_mode():
    model = Predictor(random_model("se_e2_a"))
    cell = random_structure(5, periodic=True)
    with torch.inference_mode():
        inside = model.predict(cell.coord, cell.atype, cell.box)
    np.testing.assert_array_equal(inside.force, model.predict(cell.coord, cell.atype, cell.box).force)


def test_a_softmax_without_a_denominator_is_an_error():
    options = {"sel": 2, "temperature": 200.0, "normalize": True}
    model = random_model("dpa1_attention", descriptor=options).requires_grad_(False)
    projection = model.descriptor.attention[0].in_proj
    projection.w.zero_()
    projection.b.copy_(projection.b.new_tensor([1] * 5 + [-1] * 10))  # every logit is −200
    cell = random_structure(8, periodic=True)
    with pytest.raises(UserError, match="no finite result"):
        Predictor(model).predict(cell.coord, cell.atype, cell.box)
