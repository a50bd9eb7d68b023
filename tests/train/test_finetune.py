"""Starting from a pretrained model, with other elements and other data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import (
    assert_same_run,
    enter,
    multi_task_input,
    parse_input,
    save_model,
    terminate,
    train,
    weights,
    whole_input,
)
from models import DESCRIPTORS, PER_TYPE, TYPE_MAP, model_section, random_structure, randomized
from paths import REFERENCE
from shifted import SHIFTS, predict, shifted_data

import dptrain
from dptrain.config.load import parse_model
from dptrain.data.system import Frame
from dptrain.graph.build import build_batch
from dptrain.model.forces import collect, differentiate
from dptrain.model.potential import Potential
from dptrain.train.datasets import open_data
from dptrain.train.task import Task


def stored(name, **options):
    return Path(save_model("old.dp", name, **options)).absolute()


def assert_starts_shifted(source, elements):
    cell = random_structure(9, periodic=True, seed=50)
    names = [elements[kind % len(elements)] for kind in cell.atype]
    old, new = (predict(path, cell, names) for path in (source, "model.ckpt.pt"))
    np.testing.assert_allclose(new.force, old.force, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(
        new.atom_energy - old.atom_energy, [SHIFTS[element] for element in names], atol=1e-8
    )


@pytest.mark.parametrize("elements", [["C", "O"], ["H", "C", "O"]])
@pytest.mark.parametrize("name", DESCRIPTORS)
def test_it_starts_from_the_old_predictions_plus_the_new_bias(name, elements, scratch):
    """With 2 or 3 types, the type embeddings of 2 and 6 channels gain or lose a skip connection."""
    source = stored(name, descriptor={} if name == "hybrid" else {"exclude_types": [[0, 2]]})
    config = whole_input(
        shifted_data(source, elements), {"type_map": elements, "descriptor": {}}, numb_steps=0
    )
    train(config, "--finetune", source, "--use-pretrain-script")
    assert_starts_shifted(source, elements)
    assert dptrain.load("model.ckpt.pt").type_map[: len(elements)] == elements
    assert "is finished" in train(config, "--finetune", source, "--use-pretrain-script")


@pytest.mark.parametrize("name", ["dpa4_preset", "dpa1_plain"])
def test_the_stored_script_brings_its_zbl_unless_the_input_has_the_key(name, scratch):
    source = stored(name, bridging_method="ZBL", bridging_r_inner=0.7, bridging_r_outer=2.1)
    elements = ["C", "O"]
    config = whole_input(shifted_data(source, elements), {"descriptor": {}}, numb_steps=0)
    train(config, "--finetune", source, "--use-pretrain-script")
    assert_starts_shifted(source, elements)
    assert "is finished" in train(config, "--finetune", source, "--use-pretrain-script")

    enter("without")
    config["model"]["bridging_method"] = "none"
    assert "ZBL is dropped" in train(config, "--finetune", source, "--use-pretrain-script")


@pytest.mark.parametrize("case", ["se_e2_a_water", "se_e2_r_exclude", "dpa2_medium", "dpa3_water"])
def test_so_does_a_model_of_deepmd_kit_with_the_elements_of_the_data(case, scratch):
    source = REFERENCE / case / "model.dp"
    train(
        whole_input(shifted_data(source, ["H", "O"]), {"descriptor": {}}, numb_steps=0),
        "-t",
        source,
        "--use-pretrain-script",
    )
    assert dptrain.load("model.ckpt.pt").type_map[:2] == ["H", "O"]
    assert_starts_shifted(source, ["H", "O"])


@pytest.mark.parametrize(
    ("name", "tolerance"), [("dpa2", 1e-9), ("dpa3", 1e-9), ("se_e2_a", 0.05), ("se_e2_r", 0.05)]
)
def test_a_new_element_leaves_the_old_ones_their_forces(name, tolerance, scratch):
    source = stored(name)
    elements = ["N", "O", "H"]
    model = model_section(
        name, descriptor={"sel": "auto"} if name.startswith("se_e2") else {}, type_map=elements
    )
    config = whole_input(shifted_data(source, elements), model, numb_steps=0)
    assert "does not know N" in train(config, "--finetune", source)
    cell = random_structure(9, periodic=True, seed=50)
    old, new = (predict(path, cell, ["OH"[kind % 2] for kind in cell.atype]).force for path in (source, "."))
    assert np.linalg.norm(new - old) < tolerance * np.linalg.norm(old)

    before = predict(".", cell, "NOHNOHNOH").force
    config["training"]["numb_steps"] = 2
    assert "at step 0 of 2" in train(config, "--finetune", source)
    assert np.abs(predict(".", cell, "NOHNOHNOH").force - before).max() > 1e-4


def test_another_architecture_is_refused_by_its_keys(systems):
    source = stored("dpa1_plain")
    model = model_section("dpa1_plain", descriptor={"rcut": 3.5}, fitting={"neuron": [5]})
    output = train(whole_input(systems, model), "--finetune", source, status=1)
    assert (
        "model.descriptor.rcut is 3.5, but was 4.0" in output and "model.fitting_net.neuron is [5]" in output
    )
    assert "--use-pretrain-script" in output
    assert 'no branch "x"' in train(
        whole_input(systems, model), "-t", source, "--model-branch", "x", status=1
    )


def test_a_new_fitting_net_learns_on_a_frozen_descriptor_in_another_precision(systems):
    source = stored("dpa2")
    model = model_section(
        "dpa2", precision="float32", descriptor={"trainable": False}, fitting={"neuron": [5]}
    )
    train(whole_input(systems, model, numb_steps=2, save_freq=1), "-t", source, "--model-branch", "RANDOM")
    old = weights(source)
    first = weights("model.ckpt-1.pt")
    last = weights()
    for name in last:
        if name.startswith("descriptor"):
            assert torch.equal(last[name], old[name].float())
        elif name != "bias":
            assert not torch.equal(last[name], first[name])


def test_layers_are_frozen_one_by_one_under_the_stored_options(systems):
    source = stored("se_e2_a")
    model = {"fitting_net": {"trainable": [False, True, True]}}
    train(whole_input(systems, model, numb_steps=1), "--finetune", source, "--use-pretrain-script")
    same = [
        torch.equal(weights(source)[key], weights()[key])
        for key in (f"fitting.net.layers.{n}.w" for n in "01")
    ]
    assert same == [True, False]


def test_the_same_command_goes_on_even_if_the_source_is_gone(systems, scratch, in_step):
    source = stored("dpa1_concat")
    config = whole_input(systems, {"type_map": ["C", "H", "O"]})
    flags = "--finetune", source, "--use-pretrain-script"
    enter("unbroken")
    train(config, *flags)
    enter(scratch / "stopped")
    in_step[6] = terminate
    train(config, *flags, status=75)
    assert "earlier run" in train(config, *flags, "--model-branch", "RANDOM", status=1)
    assert "earlier run" in train(config, "--init-model", *flags[1:], status=1)
    for key, value in (("finetune_head", "RANDOM"), ("atom_exclude_types", [0])):
        assert "earlier run" in train(config | {"model": config["model"] | {key: value}}, *flags, status=1)
    source.unlink()
    train(config, *flags)
    assert_same_run(".", "../unbroken")


@pytest.mark.parametrize("asked", [True, False], ids=["asked for", "for want of a branch"])
def test_a_changed_option_of_a_new_fitting_net_is_noticed_under_the_stored_options(systems, asked):
    source = stored("se_e2_a")
    if not asked:
        train(multi_task_input({"a": systems}, model_section("se_e2_a"), numb_steps=0))
        source = Path("model.ckpt-0.pt").absolute()
    enter("run")
    flags = "--finetune", source, "--use-pretrain-script", *["--model-branch", "RANDOM"] * asked

    def run(neuron, steps, status=0):
        model = {"type_map": TYPE_MAP, "fitting_net": {"neuron": neuron}}
        return train(whole_input(systems, model, numb_steps=steps), *flags, status=status)

    run([5], 1)
    source.unlink()
    assert "model.fitting_net.neuron is [7], but was [5]" in run([7], 2, status=1)
    assert "at step 1 of 2" in run([5], 2)


def many_types(name):
    section = model_section(name, descriptor={"exclude_types": [[1, 4], [0, 4]]}, atom_exclude_types=[5])
    return section | {"type_map": ["Al", TYPE_MAP[0], "B", "F", *TYPE_MAP[1:]]}


@pytest.mark.parametrize("name", [name for name in DESCRIPTORS if name not in PER_TYPE])
def test_the_view_of_some_types_has_the_results_and_gradients_of_the_whole(name, systems):
    model = randomized(Potential(parse_model(many_types(name), name)))
    types = [1, 4, 5]
    cell = random_structure(12, periodic=True)
    cell.atype[:] = np.take(types, cell.atype)

    config, _ = parse_input(whole_input(systems, many_types(name)), name)
    data = open_data(config, seed=0)

    def results(types):
        task = Task(name, config, model, data, types=types)
        inputs = task.make_batch([Frame(cell, {}, ("", 0))]).inputs
        outputs = collect(differentiate(task.view, inputs.graph, training=True), inputs)
        total = sum(output.square().sum() for output in outputs)
        return outputs, torch.autograd.grad(total, task.weights, materialize_grads=True)

    torch.testing.assert_close(results(types), results(None), rtol=1e-9, atol=1e-10)


def test_a_run_computes_with_the_types_of_its_data_and_stores_them_all(systems, monkeypatch):
    counts = set()

    def recorded(structures, spec, **keys):
        counts.add(spec.n_types)
        return build_batch(structures, spec, **keys)

    monkeypatch.setattr("dptrain.model.objective.build_batch", recorded)
    train(whole_input(systems, many_types("dpa2"), numb_steps=2))
    assert counts == {3} and len(dptrain.load(".").type_map) == 6
