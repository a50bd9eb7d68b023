"""`dptrain change-bias`"""

from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, multi_task_input, save_model, train, weights, write_labelled
from models import model_section, random_model
from shifted import SHIFTS, shifted_data

from dptrain.data.system import Frame
from dptrain.graph.structure import Structure
from dptrain.model.statistics import refit_bias


def test_the_shift_of_each_element_is_found_and_absent_ones_stay(scratch):
    save_model("old.dp", "dpa2")
    shifted_data("old.dp", ["C", "O"])
    dptrain_command("change-bias", "old.dp", "-s", "data")
    old = weights("old.dp")
    new = weights("old_updated.dp")
    assert (new.pop("bias") - old.pop("bias")).tolist() == pytest.approx(
        [SHIFTS["O"], 0, SHIFTS["C"]], abs=1e-9
    )
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_set_fits_the_energies_of_the_frames_that_are_asked_for(scratch):
    save_model("old.dp")
    system = Path(write_labelled("data", 9, 6, periodic=True))
    dptrain_command("change-bias", "old.dp", "-s", system, "-m", "set", "-n", 2, "-o", "new.dp")
    counts = np.bincount(np.loadtxt(system / "type.raw", dtype=int), minlength=3)
    assert counts @ weights("new.dp")["bias"].numpy() == pytest.approx(
        np.load(system / "set.000/energy.npy")[[0, 3]].mean()
    )


def test_many_frames_of_one_formula_give_the_smallest_bias():
    """Past a thousand, the rows are folded as they come. Rounding must not pass for a second formula."""
    model = random_model("se_e2_a")
    water = Structure(np.eye(3), np.array([0, 1, 1]))
    energies = np.random.default_rng(0).normal(-450, 1, (50, 100))
    refit_bias(
        model,
        ([Frame(water, {"energy": energy}, ("", 0)) for energy in row] for row in energies),
        residual=False,
    )
    assert model.bias[:2].tolist() == pytest.approx([energies.mean() / 5, 2 * energies.mean() / 5], rel=1e-10)


def test_values_go_into_one_branch_of_a_checkpoint_that_can_go_on(systems):
    config = multi_task_input({"a": systems, "b": systems}, model_section("se_e2_a"), numb_steps=2)
    train(config)
    command = "change-bias", "model.ckpt.pt", "--model-branch", "b"
    assert "needs 3 numbers" in dptrain_command(*command, "-b", -1, -2, status=1)
    assert "the model itself" in dptrain_command(*command, "-b", "1,2,3", "-o", "model.ckpt-2.pt", status=1)
    dptrain_command(*command, "-b", -1.5, 2, "-.3e1", "-v", "ERROR")
    assert weights("model.ckpt_updated.pt", "b")["bias"].tolist() == [-1.5, 2, -3]
    torch.testing.assert_close(weights("model.ckpt_updated.pt", "a"), weights(head="a"), rtol=0, atol=0)
