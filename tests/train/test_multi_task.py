"""Several tasks in one run."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import (
    assert_same_run,
    dptrain_command,
    enter,
    multi_task_input,
    terminate,
    train,
    weights,
    whole_input,
    write_labelled,
)
from models import model_section, random_structure

import dptrain
from dptrain.config.load import parse_plan
from dptrain.errors import UserError
from dptrain.formats.checkpoint import read_checkpoint


@pytest.fixture
def data(systems):
    return {"water": systems[:3], "ice": systems[3:]}


def same(first, second, part):
    return all(torch.equal(first[name], second[name]) for name in first if name.startswith(part))


@pytest.mark.parametrize("share_fitting", [False, True])
def test_each_frozen_head_is_its_branch_and_shares_what_the_input_says(share_fitting, data):
    train(multi_task_input(data, model_section("dpa1_plain"), share_fitting=share_fitting))
    assert "branches water, ice" in dptrain_command("show", ".")
    assert "branches water, ice" in dptrain_command("freeze", status=1)
    assert 'and not "steam"' in dptrain_command("freeze", "--head", "steam", status=1)
    cell = random_structure(9, periodic=True)
    forces = []
    for name in data:
        dptrain_command("freeze", "--head", name, "-o", f"{name}.dp")
        models = dptrain.load(f"{name}.dp"), dptrain.load("model.ckpt.pt", head=name)
        frozen, branch = (predictor.predict(cell.coord, cell.atype, cell.box) for predictor in models)
        assert frozen.energy == branch.energy and (frozen.force == branch.force).all()
        forces.append(frozen.force)
    water = weights("water.dp")
    ice = weights("ice.dp")
    assert same(water, ice, "descriptor") and same(water, ice, "fitting.net") == share_fitting
    assert not same(water, ice, "bias") and not np.allclose(*forces)
    if share_fitting:
        assert [state["fitting.case_embd"].tolist() for state in (ice, water)] == [[1, 0], [0, 1]]
    assert Path("lcurve.out").read_text().split()[2:4] == ["rmse_val_water", "rmse_trn_water"]
    report = dptrain_command("test", "-m", ".", "--head", "ice", "--valid-data", "input.json")
    assert re.findall("testing system : (.*)", report) == data["ice"]


def test_a_task_that_has_every_step_is_trained_as_if_alone(systems, scratch):
    """Both tasks have the same data, whole in the sample, so that the pooled statistics are the same too."""
    model = model_section("dpa2", data_stat_nbatch=100)
    config = multi_task_input({"a": systems, "b": systems}, model, model_prob={"a": 1})
    config["model"]["data_stat_nbatch"] = 100
    config["loss_dict"]["b"] = {"loss_func": "mae"}
    train(config)
    enter("alone")
    train(whole_input(systems, model))
    torch.testing.assert_close(weights("..", "a"), weights(), rtol=1e-7, atol=1e-9)
    enter(scratch / "fresh")
    train(whole_input(systems, model, numb_steps=0))
    assert same(weights("..", "b"), weights(), "fitting")


@pytest.mark.slow
def test_one_compiled_graph_gives_every_head_the_eager_gradients(data, scratch):
    """Adam's mean gradients tell, at a rate too small to let rounding grow. Half the types are absent."""
    model = model_section("dpa1_concat", type_map=["Al", "O", "B", "F", "H", "C"])
    moments = []
    for compiled in (False, True):
        config = multi_task_input(data, model, enable_compile=compiled, model_prob={"water": 1, "ice": 1})
        config["learning_rate"] = {"start_lr": 1e-7, "stop_lr": 1e-7}
        config["model"]["model_dict"]["ice"] |= {"atom_exclude_types": [5], "pair_exclude_types": [[1, 5]]}
        enter(scratch / str(compiled))
        output = train(config)
        state = read_checkpoint(Path("model.ckpt.pt")).run["optimizer"]
        moments.append({name: of_weight["exp_avg"] for name, of_weight in state.items()})
    assert output.count("match eager mode") == 1 and "no recompilation" in output
    assert {name.partition("/")[0] for name in state if "fitting" in name} == set(data)
    for name, expected in moments[0].items():
        assert (moments[1][name] - expected).norm() < 1e-9 * expected.norm(), name


def test_level_1_shares_the_type_embedding_alone(data):
    config = multi_task_input(data, model_section("dpa1_plain"))
    config["model"]["model_dict"]["water"]["descriptor"] = "trunk:1"
    train(config)
    water, ice = (weights(head=name) for name in data)
    assert same(water, ice, "descriptor.types") and not same(water, ice, "descriptor.embedding")


def draws():
    return {
        name: task["training_order"]["draws"]
        for name, task in read_checkpoint(Path("model.ckpt.pt")).run["tasks"].items()
    }


def test_tasks_are_drawn_by_their_weights_or_for_their_epochs(scratch):
    data = {
        name: [write_labelled(scratch / name, 2, frames, periodic=False)]
        for name, frames in (("a", 8), ("b", 32))
    }
    train(
        multi_task_input(
            data,
            model_section("se_e2_a"),
            numb_steps=100,
            save_freq=100,
            disp_freq=100,
            model_prob={"a": 4, "b": 1},
        )
    )
    assert 68 <= draws()["a"] <= 92 and sum(draws().values()) == 100
    enter("epochs")
    config = multi_task_input(
        data, model_section("se_e2_a"), numb_steps=None, num_epoch_dict={"a": 3, "b": 2.25}
    )
    assert "a 25.0%, b 75.0%" in train(config) and sum(draws().values()) == 12
    assert "is finished" in train(json.loads(Path("out.json").read_text()))


def test_a_stopped_run_goes_on_as_if_unbroken_and_its_resolved_input_reads_back(data, scratch, in_step):
    config = multi_task_input(
        data, model_section("dpa1_plain", descriptor={"sel": "auto"}), share_fitting=True, enable_ema=True
    )
    config |= {
        "optimizer": {"type": "HybridMuon"},
        "validating": {"full_validation": True, "validation_freq": 3},
    }
    enter("unbroken")
    train(config)
    enter(scratch / "stopped")
    in_step[7] = terminate
    train(config, status=75)
    changed = config | {"loss_dict": config["loss_dict"] | {"ice": {}}}
    assert "loss_dict.ice.start_pref_v is 0.0, but was 0.1" in train(changed, status=1)
    train(json.loads(Path("out.json").read_text()))
    assert_same_run(".", "../unbroken")
    assert Path("val.log").read_text() == Path("../unbroken/val.log").read_text()
    assert same(weights("model_ema.ckpt", "ice"), weights("../unbroken/model_ema.ckpt", "ice"), "")


def test_new_tasks_and_single_ones_start_from_its_branches(data, systems, scratch):
    model = model_section("dpa1_plain", fitting={"dim_case_embd": 4})
    config = multi_task_input(data, model, share_fitting=True)
    config["model"]["shared_dict"]["net"]["dim_case_embd"] = 4
    train(config)
    source = scratch / "model.ckpt.pt"
    ice = weights(head="ice")

    enter(scratch / "one")
    train(whole_input(systems, model, numb_steps=0), "--finetune", source, "--model-branch", "ice")
    assert same(weights(), ice, "descriptor") and same(weights(), ice, "fitting")
    enter(scratch / "new")
    assert "one of water, ice" in train(whole_input(systems, model, numb_steps=0), "--finetune", source)
    assert same(weights(), ice, "descriptor") and not same(weights(), ice, "fitting.net")

    enter(scratch / "more")
    config["training"]["numb_steps"] = 0
    config["training"]["data_dict"]["snow"] = config["training"]["data_dict"]["water"]
    config["model"]["model_dict"]["snow"] = config["model"]["model_dict"]["ice"] | {"finetune_head": "ice"}
    assert "the tasks are ice, snow, water, but were ice, water" in train(
        config, "--restart", source, status=1
    )
    assert 'no branch "snow"' in train(config, "--init-model", source, status=1)
    train(config, "--finetune", source)
    assert same(weights(head="snow"), ice, "fitting.net") and same(weights(head="ice"), ice, "")
    assert [int(weights(head=name)["fitting.case_embd"].argmax()) for name in ("ice", "water", "snow")] == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("model.model_dict.a.descriptor", "trunc", 'did you mean "trunk"?'),
        ("model.model_dict.a.descriptor", "trunk:1", "which this descriptor lacks"),
        ("model.model_dict.a.descriptor", "trunk:2", "must be 0 or 1"),
        ("model.model_dict.a.type_map", ["H", "O", "C"], "one type_map"),
        ("model.model_dict.a.fitting_net", {"neuron": 3}, "model.model_dict.a.fitting_net.neuron = 3"),
        ("model.model_dict.a.fitting_net", {"dim_case_embd": 2}, "the same in all tasks"),
        ("model.model_dict.a b", {}, "without spaces"),
        ("model.model_dict", [], "must be a table"),
        ("model.shared_dict.trunk.rcut", "6", 'in.json: model.shared_dict.trunk.rcut = "6"'),
        ("loss", {}, "in loss_dict"),
        ("loss_dict.b.start_pref_f", -1, "loss_dict.b.start_pref_f = -1"),
        ("loss_dict.c", {}, "names no task"),
        ("training.data_dict.a", {}, "training.data_dict.a.training_data is required"),
        ("training.data_dict.a.numb_steps", 1, "unknown key here"),
        ("training.model_prob", {"a": 0}, "one above 0"),
        ("training.num_epoch_dict", {"a": 1}, "for every task"),
        ("training.save_freq", 0, "in.json: training.save_freq = 0"),
    ],
)
def test_a_mistake_is_named_where_it_was_written(path, value, words):
    owner = config = json.loads(
        json.dumps(multi_task_input({"a": ["x"], "b": ["y"]}, model_section("se_e2_a")))
    )
    *parents, key = path.split(".")
    for parent in parents:
        owner = owner[parent]
    owner[key] = value
    with pytest.raises(UserError, match=re.escape(words)):
        parse_plan(config, "in.json")


def test_more_tasks_than_the_stored_net_can_tell_apart_are_refused(data):
    model = model_section("dpa1_plain")
    train(multi_task_input(data, model, share_fitting=True, numb_steps=0))
    enter("more")
    config = multi_task_input(data | {"snow": data["ice"]}, model, share_fitting=True)
    config["model"]["shared_dict"] |= {"net": {}, "trunk": {}}
    config["model"]["finetune_head"] = "ice"
    assert "dim_case_embd is 2" in train(config, "--finetune", "..", "--use-pretrain-script", status=1)
