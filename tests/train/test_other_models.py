"""Runs of models of values, with pair tables, and of linear ones, through the commands that follow them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import (
    assert_same_run,
    dptrain_command,
    enter,
    multi_task_input,
    parse_input,
    save_model,
    terminate,
    train,
    value_input,
    weights,
    whole_input,
    with_edits,
)
from models import (
    TYPE_MAP,
    VALUES,
    linear_section,
    model_of,
    model_section,
    random_structure,
    switched_section,
    write_pair_table,
)
from shifted import predict, shifted_data
from systems import write_system

import dptrain
from dptrain.ase import Calculator
from dptrain.errors import UserError
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.statistics import refit_bias
from dptrain.train.datasets import open_systems

pytestmark = pytest.mark.usefixtures("scratch")

CELL = random_structure(12, periodic=True)
KEYS = {"dipole": "dipole", "polar": "polarizability", "dos": "dos", "property": "gap"}


def on_cell(path):
    return dptrain.load(path).predict(CELL.coord, CELL.atype, CELL.box)


def with_table(kind, systems):
    """Return an input whose table has a path that holds in any folder."""
    text = json.dumps(switched_section() if kind == "switched" else linear_section("se_e2_a", "dpa1_plain"))
    return whole_input(systems, json.loads(text.replace("table.txt", str(Path("table.txt").absolute()))))


def systems_of(config):
    return config["training"]["training_data"]["systems"]


@pytest.mark.parametrize("kind", [*VALUES, "switched", "linear"])
def test_a_stopped_run_goes_on_exactly(kind, scratch, systems, in_step):
    config = value_input(scratch / "values", kind) if kind in VALUES else with_table(kind, systems)
    train(config)
    enter("stopped")
    in_step[6] = terminate
    train(config, status=75)
    (scratch / "table.txt").unlink(missing_ok=True)  # the checkpoint has the table
    train(config)
    assert_same_run(".", "..")
    dptrain_command("freeze", "-o", "model.dp")
    for frozen, trained in zip(
        *(vars(on_cell(path)).values() for path in ("model.dp", "model.ckpt.pt")), strict=True
    ):
        if trained is not None:
            np.testing.assert_allclose(frozen, trained, rtol=0, atol=1e-10)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("output", ["labelled", "labelled.xyz"])
def test_what_predict_writes_is_what_test_reads(kind, output, scratch):
    config = value_input(scratch / "values", kind, atom_exclude_types=[1])
    train(config)
    Path("input.json").write_text(json.dumps(config))
    dptrain_command("check", "input.json")
    system = systems_of(config)[0]
    dptrain_command("predict", "-m", "model.ckpt.pt", "-s", system, "-o", output, "-a")
    for flags in ([], ["-a"]):
        errors = []
        for data in (output, system):
            report = dptrain_command("test", "-m", "model.ckpt.pt", "-s", data, "--plot", *flags)
            errors.append([float(number) for number in re.findall(r"RMSE.*: +(\S+)", report)])
        assert errors[0] and max(errors[0]) < 1e-7 and min(errors[1]) > 1e-2
    dptrain_command("plot")
    assert len(list(Path().glob("*.png"))) >= 2


def test_a_dipole_is_learned(scratch):
    """The labels come from another model of the same form."""
    config = value_input(scratch / "values", "dipole", "dpa1_plain")
    teacher = save_model("teacher.dp", "dpa1_plain", fitting=VALUES["dipole"][0])
    dptrain_command("predict", "-m", teacher, "-s", systems_of(config)[0], "-o", "labelled", "-a")
    edits = {"training.training_data.systems": ["labelled"], "training.validation_data": ...}
    train(with_edits(config, edits | {"training.numb_steps": 150, "learning_rate.stop_lr": 2e-3}))
    local = np.genfromtxt("lcurve.out", names=True, comments="#", invalid_raise=False)[
        "rmse_local_dipole_trn"
    ]
    assert local[-5:].mean() < local[0] / 3


def test_an_energy_and_a_dipole_share_a_descriptor(scratch, systems):
    dipoles = value_input(scratch / "values", "dipole")
    config = multi_task_input({"energy": systems, "dipole": systems_of(dipoles)}, model_section("dpa1_plain"))
    config["model"]["model_dict"]["dipole"]["fitting_net"] = dipoles["model"]["fitting_net"]
    config["loss_dict"]["dipole"] = dipoles["loss"]
    train(config)
    header = Path("lcurve.out").read_text().partition("\n")[0]
    assert "rmse_f_trn_energy" in header and "rmse_local_dipole_trn_dipole" in header
    energy, dipole = (
        dptrain.load("model.ckpt.pt", head=head).predict(CELL.coord, CELL.atype, CELL.box, descriptor=True)
        for head in ("energy", "dipole")
    )
    assert dipole.value.shape == (3,) and energy.force.shape == (12, 3)
    np.testing.assert_allclose(dipole.descriptor, energy.descriptor, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", VALUES)
def test_fine_tuning_takes_the_descriptor_of_an_energy_model(kind, scratch):
    config = with_edits(value_input(scratch / "values", kind, "dpa2"), {"model.descriptor.trainable": False})
    assert "another quantity" in train(config, "--finetune", save_model("energy.dp", "dpa2"))
    pretrained, tuned = (
        {name: tensor for name, tensor in weights(path).items() if name.startswith("descriptor.")}
        for path in ("energy.dp", "model.ckpt.pt")
    )
    torch.testing.assert_close(tuned, pretrained, rtol=0, atol=0)
    assert on_cell("model.ckpt.pt").value.size > 1


@pytest.mark.parametrize(("kind", "metric"), [("polar", "A:RMSE"), ("property", "G:MAE")])
def test_the_best_checkpoint_is_chosen_by_a_value(kind, metric, scratch):
    config = value_input(scratch / "values", kind)
    validating = {"full_validation": True, "validation_freq": 4}
    assert "Choose one of G:MAE" in train(
        config | {"validating": validating | {"validation_metric": "E:MAE"}}, status=1
    )
    chosen = {} if metric == "G:MAE" else {"validation_metric": metric}
    output = train(config | {"validating": validating | chosen})
    assert f"whole validation set: {metric}" in output and list(Path().glob("best*"))


def test_frozen_models_are_joined_without_a_step(systems):
    files = [save_model("first.dp", "dpa1_plain"), save_model("second.dp", "se_e2_a")]
    parts = [{"type": "frozen", "model_file": file} for file in files]
    model = {"type": "linear_ener", "models": parts, "weights": [0.25, 0.75]}
    train(whole_input(systems, model, numb_steps=0))
    dptrain_command("freeze", "-o", "joined.dp")
    first, second = map(on_cell, files)
    for file in files:
        Path(file).unlink()
    joined = on_cell("joined.dp")
    np.testing.assert_allclose(joined.force, 0.25 * first.force + 0.75 * second.force, rtol=0, atol=1e-12)
    assert joined.energy == pytest.approx(0.25 * first.energy + 0.75 * second.energy, rel=1e-12)


def test_a_net_learns_beside_a_frozen_model_that_stays(systems):
    model = linear_section("se_e2_a")
    model["models"][1] = {"type": "frozen", "model_file": save_model("base.dp", "dpa1_plain")}
    train(whole_input(systems, model))
    first, last = weights("model.ckpt-4.pt"), weights()
    moved = {name.split(".")[2] for name in last if not torch.equal(first[name], last[name])}
    assert moved == {"0"}
    base = dptrain.load("base.dp").model.descriptor.state_dict()
    torch.testing.assert_close({name: last[f"descriptor.members.1.{name}"] for name in base}, base)


def test_a_joined_model_takes_no_energies_from_isolated_atoms(systems):
    lone = write_system("lone", atype=[0], coord=np.zeros((1, 1, 3)), type_map=TYPE_MAP, energy=[-50.0])
    model = {"type": "linear_ener", "weights": "sum"}
    model["models"] = [{"type": "frozen", "model_file": save_model("base.dp", "dpa1_plain")}]
    train(whole_input([*systems, str(lone)], model, numb_steps=0))
    assert on_cell("model.ckpt.pt").energy == pytest.approx(on_cell("base.dp").energy, rel=1e-12)


def test_a_run_goes_on_from_out_json_once_its_frozen_part_is_gone(systems, in_step):
    model = linear_section("se_e2_a")
    model["models"][1] = {"type": "frozen", "model_file": save_model("base.dp", "dpa1_plain")}
    in_step[6] = terminate
    train(whole_input(systems, model), status=75)
    Path("base.dp").unlink()
    assert "a copy of its out.json" in train(whole_input(systems, model), status=1)
    assert "at step 6 of 12" in dptrain_command("train", shutil.copy("out.json", "copy.json"))


@pytest.mark.parametrize("kind", ["switched", "linear"])
def test_an_inherited_table_follows_the_names_of_the_types(kind, scratch):
    section = switched_section() if kind == "switched" else linear_section("dpa1_plain")
    write_dp(Path("old.dp"), StoredModel(model_of(section), NeighborStats(), "a test", 0))
    Path("table.txt").unlink()
    elements = ["C", "O"]
    config = whole_input(shifted_data(scratch / "old.dp", elements), {"type_map": elements}, numb_steps=0)
    train(config, "--finetune", "old.dp", "--use-pretrain-script")
    names = np.take(elements, CELL.atype % 2)
    old, new = (predict(path, CELL, names) for path in ("old.dp", "model.ckpt.pt"))
    np.testing.assert_allclose(new.force, old.force, rtol=0, atol=1e-10)
    enter("wider")
    config["model"]["type_map"] = [*elements, "N"]
    assert "lacks N" in train(config, "--finetune", "../old.dp", "--use-pretrain-script", status=1)


def test_the_stored_script_brings_the_selected_types(scratch):
    source = save_model("old.dp", fitting=VALUES["dipole"][0] | {"sel_type": [0]})
    config = value_input(scratch / "values", "dipole")
    config["model"] = {"fitting_net": {"type": "dipole"}}
    train(config, "--finetune", source, "--use-pretrain-script")
    assert (on_cell("model.ckpt.pt").selected == (CELL.atype == 0)).all()


def test_a_start_from_another_kind_of_model_is_refused(scratch, systems):
    flags = save_model("energy.dp", "dpa1_plain"), "--use-pretrain-script"
    linear = whole_input(systems, linear_section("dpa1_plain"))
    assert '"type": "frozen"' in train(linear, "--finetune", *flags, status=1)
    assert "--finetune would" in train(value_input(scratch / "values", "dipole"), "-i", *flags, status=1)


def test_a_table_that_starts_too_late_is_named(systems):
    config = whole_input(systems, switched_section(use_srtab=write_pair_table("late.txt", start=1.4)))
    assert "late.txt starts at 1.4 Å" in train(config, status=1)
    assert "late.txt starts at 1.4 Å" in dptrain_command("check", "input.json", status=1)


def test_a_pair_below_the_table_is_explained_where_no_count_has_seen_it(systems):
    config = whole_input(systems, switched_section(use_srtab=write_pair_table("late.txt", start=1.9)))
    assert "late.txt has no energy below 1.9 Å" in train(config, "--skip-neighbor-stat", status=1)


def test_a_selection_that_the_data_lacks_is_refused(scratch):
    config = value_input(
        scratch / "values", "dipole", "dpa1_plain", {"sel_type": [0]}, type_map=["He", *TYPE_MAP]
    )
    assert "the training data has only O, H, C" in train(config, status=1)
    assert "the training data has only O, H, C" in dptrain_command("check", "input.json", status=1)


def test_the_bias_is_fitted_at_once_where_the_table_takes_its_place(systems):
    model = model_of(switched_section(srtab_add_bias=False))
    frames = [
        frame
        for system in open_systems(parse_input(whole_input(systems), "a test")[0])[1]
        for frame in system.all_frames()
    ]
    refit_bias(model, [frames])
    fitted = model.bias.clone()
    refit_bias(model, [frames])
    torch.testing.assert_close(model.bias, fitted)


def test_what_needs_an_energy_refuses_a_dipole(scratch):
    model = save_model("dipole.dp", fitting=VALUES["dipole"][0])
    system = systems_of(value_input(scratch / "values", "dipole"))[0]
    for arguments in (
        ["freeze", "-c", model, "-o", "dipole.pt2"],
        ["model-devi", "-m", model, model, "-s", system],
        ["change-bias", model, "-s", system],
        ["probe", model, "-s", system],
        ["test", "-m", model, "-s", system, "--compile"],
    ):
        assert "dipole.dp is a dipole model" in dptrain_command(*arguments, status=1)
    with pytest.raises(UserError, match="is a dipole model"):
        Calculator(model)
