"""The numbers in `atom_ener` are the energies of lone atoms, in a run and in all that it leaves."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import (
    assert_same_run,
    dptrain_command,
    enter,
    multi_task_input,
    save_model,
    terminate,
    train,
    weights,
    whole_input,
    with_edits,
    write_labelled,
)
from models import DESCRIPTORS, model_section, random_model, random_structure
from objectives import objective_of
from systems import write_system

import dptrain
from dptrain.data.system import Frame
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.model.lone_atoms import bias_to_store

ENERGIES = [-3.25, None, -1.5]
HELD = pytest.approx([-3.25, -1.5], abs=1e-11)
IGNORED = {"model.lone_atom_energies": []}


def run_input(systems, name="se_e2_a", energies=ENERGIES, **training):
    model = model_section(name, fitting={"atom_ener": energies})
    return whole_input(systems, model, **{"numb_steps": 4} | training)


def lone_energies(path, head=None, **extras):
    """Return what a model file predicts for an O atom and for a C atom."""
    model = dptrain.load(path, head=head)
    return [model.predict(np.zeros((1, 3)), [index], None, **extras).energy for index in (0, 2)]


@pytest.mark.parametrize("name", ["se_e2_a", "se_e2_r", "dpa1_concat", "dpa1_attention", "dpa2", "dpa3"])
def test_a_trained_model_gives_lone_atoms_their_energies(systems, name):
    output = train(run_input(systems, name, enable_ema=True, ema_decay=0.5))
    assert "atom_ener: a new run holds the energies of lone atoms at O -3.25 eV, C -1.5 eV" in output
    dptrain_command("freeze")
    for path in ("model.ckpt.pt", "model_ema.ckpt.pt", "frozen_model.dp"):
        assert lone_energies(path) == HELD


def test_check_says_what_becomes_of_the_numbers(systems):
    Path("input.json").write_text(json.dumps(run_input(systems)))
    assert "lone atoms at O -3.25 eV, C -1.5 eV" in dptrain_command("check", "input.json")


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_the_gradient_is_that_of_the_model_that_is_stored(name):
    model = random_model(name, lone_atom_energies=ENERGIES)
    objective = objective_of(model)
    batch, inputs = objective.pack([Frame(random_structure(6, periodic=False))])
    graph = batch.graph
    _, outputs = objective.compute(model, inputs, objective.loss.factors(1.0))
    energy = outputs.terms.energy[batch.position].sum()
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(energy, parameters, materialize_grads=True)
    generator = torch.Generator().manual_seed(0)
    direction = [torch.randn(weight.shape, generator=generator, dtype=weight.dtype) for weight in parameters]

    @torch.no_grad()
    def stored_energy_after(step):
        for parameter, move in zip(parameters, direction, strict=True):
            parameter += step * move
        model.bias.copy_(bias_to_store(model))
        return model(graph)[0][batch.position].sum().item()

    assert stored_energy_after(0) == pytest.approx(energy.item(), abs=1e-12)
    slope = (stored_energy_after(1e-6) - stored_energy_after(-2e-6)) / 2e-6
    expected = sum((gradient * move).sum() for gradient, move in zip(gradients, direction, strict=True))
    assert slope == pytest.approx(expected.item(), rel=1e-5, abs=1e-7)


def test_a_null_type_is_fitted_to_what_the_others_leave(scratch):
    coord = np.array([[[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]])
    water = write_system("water", atype=[0, 1, 1], coord=coord, energy=[-13.25], force=0 * coord)
    train(run_input([str(water)], numb_steps=0, validation_data=None))
    assert weights()["bias"][1].item() == pytest.approx(-5)


def test_the_errors_in_training_are_those_of_the_held_model(scratch):
    """Frames that are lone atoms with the given energy have no error, in a view of few types too."""
    coord = np.zeros((2, 1, 3))
    atom = write_system("atom", atype=[2], coord=coord, energy=[-1.5, -1.5], force=coord)
    config = run_input([str(atom)], "dpa1_concat", [*ENERGIES, -7.0, None])
    config["model"]["type_map"] = ["O", "H", "C", "N", "S"]
    train(config)
    curve = np.genfromtxt("lcurve.out", names=True)
    assert curve["rmse_e_trn"].max() < 1e-12 and curve["rmse_e_val"].max() < 1e-12
    assert lone_energies("model.ckpt.pt") == HELD


@pytest.mark.parametrize(("set_davg_zero", "fparams"), [(False, [[1, 2]]), (True, [[1, 2], [-3, 0]])])
def test_with_fparam_they_hold_at_its_default_or_everywhere(scratch, set_davg_zero, fparams):
    system = write_labelled("data", 8, 4, periodic=True, labels=("energy", "force", "virial", "fparam"))
    edits = {"model.fitting_net.numb_fparam": 2, "model.fitting_net.default_fparam": [1, 2]}
    output = train(with_edits(run_input([system]), edits | {"model.descriptor.set_davg_zero": set_davg_zero}))
    assert ("holds where fparam and aparam have their default" in output) != set_davg_zero
    for fparam in fparams:
        assert lone_energies("model.ckpt.pt", fparam=fparam) == HELD


def test_each_task_has_its_own_with_a_shared_net(systems):
    model = model_section("dpa1_plain", fitting={"atom_ener": ENERGIES})
    config = multi_task_input({"a": systems, "b": systems}, model, share_fitting=True, numb_steps=4)
    train(with_edits(config, {"model.model_dict.b.lone_atom_energies": [1.0, None, 2.0]}))
    assert lone_energies("model.ckpt.pt", "a") == HELD
    assert lone_energies("model.ckpt.pt", "b") == pytest.approx([1, 2], abs=1e-11)


def test_a_stopped_run_goes_on_as_the_unbroken_one(systems, in_step):
    enter("unbroken")
    train(run_input(systems))
    enter("../stopped")
    in_step[2] = terminate
    train(run_input(systems), status=75)
    assert "atom_energies is" in train(run_input(systems, energies=[-3.0, None, -1.5]), status=1)
    train(run_input(systems))
    assert_same_run(".", "../unbroken")


def test_a_run_that_began_without_them_goes_on_unchanged(systems, in_step):
    """A checkpoint that is trained with [] and then loses the key is one of release 0.2.0."""
    config = run_input(systems)
    enter("unbroken")
    assert "its numbers have no effect" in train(with_edits(config, IGNORED))
    enter("../stopped")
    in_step[2] = terminate
    train(with_edits(config, IGNORED), status=75)
    for path in Path().glob("model.ckpt-*.pt"):
        content = torch.load(path, weights_only=True)
        del content["branches"][""]["model"]["lone_atom_energies"]
        torch.save(content, path)
    assert "no effect, since it acts only on a fresh model" in train(config)
    assert_same_run(".", "../unbroken")
    assert read_checkpoint(Path("model.ckpt.pt")).models[""].config.fitting_net.atom_ener == ENERGIES


@pytest.mark.parametrize("script", [[], ["--use-pretrain-script"]])
@pytest.mark.parametrize("flag", ["--init-model", "--finetune"])
@pytest.mark.parametrize("stored", [[], [0.0, 0.0, None]])
def test_a_run_from_stored_weights_takes_them_from_its_input(systems, stored, flag, script):
    save_model("old.dp", fitting={"atom_ener": stored})
    output = train(run_input(systems), flag, "old.dp", *script)
    assert ("every atom's energy moves by O" in output) == (flag == "--init-model")
    assert lone_energies("model.ckpt.pt") == HELD
    assert "is finished" in train(run_input(systems), flag, "old.dp", *script)


@pytest.mark.parametrize("energies", [ENERGIES, []])
def test_a_frozen_model_starts_a_run_with_its_own_predictions(systems, energies):
    train(run_input(systems))
    dptrain_command("freeze")
    enter("next")
    train(run_input(systems, energies=energies, numb_steps=0), "--init-model", "../frozen_model.dp")
    torch.testing.assert_close(weights(), weights("../model.ckpt.pt"), rtol=0, atol=1e-12)


@pytest.mark.parametrize("model", ["model.ckpt.pt", "frozen_model.dp"])
def test_change_bias_fits_the_free_types_and_sets_any(systems, model):
    train(run_input(systems))
    dptrain_command("freeze")
    before = weights()["bias"]
    target = "new" + Path(model).suffix
    for mode in ("change", "set"):
        output = dptrain_command("change-bias", model, "-s", systems[0], "-m", mode, "-o", target)
        assert "The bias of O, C stays" in output
        assert lone_energies(target) == HELD and weights(target)["bias"][1] != before[1]
    dptrain_command("change-bias", model, "-b", *(before + 1).tolist(), "-o", target)
    torch.testing.assert_close(weights(target)["bias"], before + 1, rtol=0, atol=1e-12)
    assert lone_energies(target) == pytest.approx([-2.25, -0.5], abs=1e-11)


def test_another_number_in_preset_out_bias_is_refused(systems):
    config = with_edits(run_input(systems), {"model.preset_out_bias": {"energy": [-4.0, None, None]}})
    assert "gives O -3.25 eV, and model.preset_out_bias gives it -4.0 eV" in train(config, status=1)
    assert "gives O -3.25 eV" in dptrain_command("check", "input.json", status=1)
    train(with_edits(config, {"model.preset_out_bias.energy": [-3.25, -2.0, None]}))
    assert lone_energies("model.ckpt.pt") == HELD and weights()["bias"][1] == -2
