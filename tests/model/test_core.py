"""The repulsive core changes nothing within the data, and is a wall of ZBL beyond it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, enter, mixed_systems, train, whole_input, write_labelled
from models import RCUT, TYPE_MAP, model_section, random_model, random_structure
from systems import write_system
from test_zbl import faded, opened

import dptrain
from dptrain.data.find import find_systems
from dptrain.data.system import Needs
from dptrain.deploy.predictor import Predictor
from dptrain.formats.any_model import read_model
from dptrain.graph.build import build_batch
from dptrain.graph.edges import find_edges
from dptrain.graph.ghosts import engine_inputs
from dptrain.graph.graph import make_grid
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Structure
from dptrain.model.prediction import PredictionFunction

NAMES = ["se_e2_a", "se_e2_r", "dpa1_attention", "dpa2", "dpa3_dynamic", "dpa4_preset", "dpa4c_modes"]
SEEN = random_structure(27, periodic=True)


def with_core(name, seen=(SEEN,), **keys):
    model = random_model(name, repulsive_core=True, **keys)
    stats = NeighborStats()
    for structure in seen:
        stats.add_proximity(structure, find_edges(structure, RCUT), TYPE_MAP, RCUT)
    model.core.admit(stats)
    return model


def predict(predictor, structure, scale=1.0):
    return predictor.predict(structure.coord * scale, structure.atype, structure.box * scale)


def pair(predictor, r, types=(0, 2)):
    return predictor.predict(np.array([[0, 0, 0], [r, 0, 0]]), types)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_core_is_idle_within_the_data_and_zbl_far_inside_it(name, tmp_path):
    cored = opened(with_core(name), tmp_path / "model.dp")
    plain = Predictor(random_model(name))
    for scale in (0.98, 1.0, 1.3):
        assert predict(cored, SEEN, scale).energy == predict(plain, SEEN, scale).energy
        np.testing.assert_allclose(
            predict(cored, SEEN, scale).force, predict(plain, SEEN, scale).force, rtol=0, atol=1e-12
        )
    for r in (0.05, 0.3, 0.7):
        output = pair(cored, r)
        rise = faded(8, 6, r) - faded(8, 6, 0.8)
        assert output.energy - pair(cored, 0.8).energy == pytest.approx(rise, rel=1e-4)
        slope = (faded(8, 6, r + 1e-6) - faded(8, 6, r - 1e-6)) / 2e-6
        assert output.force[0, 0] == pytest.approx(slope, rel=1e-4)


def test_zbl_is_not_counted_twice_beside_the_bridge():
    alone, bridged = (Predictor(with_core("se_e2_a", **keys)) for keys in ({}, {"bridging_method": "ZBL"}))
    np.testing.assert_allclose(pair(bridged, 0.4).force, pair(alone, 0.4).force, rtol=1e-9, atol=1e-9)


def test_a_compressed_crystal_is_muted_although_no_pair_is_too_close():
    crystal = Structure(np.zeros((1, 3)), np.array([0]), 2.2 * (1 - np.eye(3)) / np.sqrt(2))
    dimer = Structure(np.array([[0, 0, 0], [1.5, 0, 0]]), np.array([0, 0]))
    model = with_core("se_e2_a", seen=[crystal, dimer])
    squeezed = replace(crystal, box=0.7 * crystal.box)
    distances = find_edges(squeezed, RCUT).distance
    assert distances.min() > 1.5
    expected = float(model.bias[0]) + 5 + faded(8, 8, distances).sum() / 2
    assert predict(Predictor(model), squeezed).energy == pytest.approx(expected, rel=1e-3)


def test_two_elements_may_come_as_close_as_each_does_to_itself():
    dimers = [Structure(np.array([[0, 0, 0], [r, 0, 0]]), np.array([k, k])) for k, r in ((0, 1.0), (2, 1.4))]
    cored = Predictor(with_core("se_e2_a", seen=dimers))
    plain = Predictor(random_model("se_e2_a"))
    assert pair(cored, 1.2).energy == pair(plain, 1.2).energy
    assert pair(cored, 1.0).energy > pair(plain, 1.0).energy + 1


@pytest.mark.parametrize("name", ["se_e2_a", "dpa3_dynamic"])
@pytest.mark.parametrize("scale", [0.85, 0.8, 0.75])
def test_forces_and_virials_are_the_slopes_while_the_core_takes_over(name, scale):
    cored = Predictor(with_core(name))
    squeezed = replace(SEEN, coord=SEEN.coord * scale, box=SEEN.box * scale)
    output = predict(cored, squeezed)
    assert abs(output.energy - predict(Predictor(random_model(name)), squeezed).energy) > 0.01
    direction = np.random.default_rng(0).normal(size=SEEN.coord.shape)
    ahead, behind = (
        predict(cored, replace(squeezed, coord=squeezed.coord + step * direction)).energy
        for step in (1e-6, -1e-6)
    )
    assert (behind - ahead) / 2e-6 == pytest.approx(np.vdot(output.force, direction), rel=1e-6)
    larger, smaller = (predict(cored, squeezed, 1 + step).energy for step in (1e-6, -1e-6))
    assert (smaller - larger) / 2e-6 == pytest.approx(np.trace(output.virial), rel=1e-6)


def test_a_table_is_read_at_the_distances_that_the_nets_see():
    model = with_core("se_e2_a")
    squeezed = replace(SEEN, coord=SEEN.coord * 0.87, box=SEEN.box * 0.87)
    inputs = engine_inputs([squeezed], model.graph_spec, model.device)
    exact, tabulated = (
        PredictionFunction(model, grid)(inputs) for grid in (None, make_grid(64, 0.8, model.device))
    )
    assert model.core.depth(build_batch([squeezed], model.graph_spec).graph) > 1
    torch.testing.assert_close(tabulated[:3], exact[:3], rtol=0, atol=1e-6)


def test_the_force_has_no_jump_from_the_cutoff_inwards():
    cored = Predictor(with_core("se_e2_a"))

    def largest_change(n_points):
        coord = np.zeros((n_points, 2, 3))
        coord[:, 1, 0] = np.linspace(0.9, RCUT + 0.1, n_points)
        return np.abs(np.diff(cored.predict(coord, [0, 2]).force[:, 0, 0], 2)).max()

    # Second differences fall with the square of the spacing only if the force and its slope are continuous.
    assert largest_change(1600) < largest_change(400) / 12


def write_close_pair(path, distance=0.6):
    coord = np.array([[[0, 0, 0], [distance, 0, 0]]])
    labels = {"energy": np.array([-20.0]), "force": np.zeros((1, 2, 3))}
    return str(write_system(path, atype=np.array([0, 2]), coord=coord, box=None, type_map=TYPE_MAP, **labels))


def nets_alone(path):
    model = read_model(Path(path)).model
    model.core = None
    return Predictor(model)


@pytest.mark.parametrize("flags", [[], ["--skip-neighbor-stat"]])
@pytest.mark.parametrize("type_map", [TYPE_MAP, [*TYPE_MAP, "N", "S", "P"]])
def test_a_trained_core_passes_every_training_frame_and_costs_the_weights_nothing(flags, type_map, scratch):
    systems = [*mixed_systems(scratch), write_close_pair(scratch / "pair")]
    sections = [model_section("dpa4c_plain", type_map=type_map, repulsive_core=on) for on in (False, True)]
    states = []
    for number, section in enumerate(sections):
        enter(scratch / f"run{number}")
        config = whole_input(systems, section, numb_steps=30)
        config["training"]["training_data"]["auto_prob"] = "prob_uniform"
        train(config, *flags)
        states.append((Path("lcurve.out").read_text(), read_model(Path("model.ckpt.pt")).model.state_dict()))
    # Without the count before step 1, the core learns of a frame only once it has been trained on.
    assert (states[0][0] == states[1][0]) == (not flags)
    torch.testing.assert_close({key: states[1][1][key] for key in states[0][1]}, states[0][1], rtol=0, atol=0)

    dptrain_command("freeze")
    cored = dptrain.load("frozen_model.dp")
    structures = [
        frame.structure for system in find_systems(systems, Needs(type_map)) for frame in system.all_frames()
    ]
    expected = [output.energy for output in nets_alone("frozen_model.dp").evaluate(structures)]
    assert [output.energy for output in cored.evaluate(structures)] == expected
    assert pair(cored, 0.3).energy > pair(cored, 0.6).energy + 100


def test_validation_sees_the_core_as_a_test_does(systems, scratch):
    config = whole_input(systems, model_section("se_e2_a", repulsive_core=True), numb_steps=2)
    config["training"]["validation_data"] = {"systems": [write_close_pair(scratch / "pair")]}
    row = next(line for line in train(config).splitlines() if line.startswith("  validation"))
    tested = pair(dptrain.load("model.ckpt.pt"), 0.6)
    assert tested.energy > 20
    assert float(row.split()[2]) == pytest.approx(1000 * (tested.energy + 20) / 2, rel=1e-3)


@pytest.mark.parametrize("source_has_core", [False, True])
def test_fine_tuning_keeps_the_old_limits_and_adds_the_new(source_has_core, scratch):
    old = [write_close_pair(scratch / "old"), write_labelled(scratch / "cell", 8, 3, periodic=True)]
    enter(scratch / "first")
    train(whole_input(old, model_section("dpa4c_plain", repulsive_core=source_has_core), numb_steps=2))
    enter(scratch / "second")
    section = model_section("dpa4c_plain", type_map=["C", "N", "H", "O"], repulsive_core=True)
    new = [write_labelled(scratch / "new", 20, 2, periodic=True)]
    train(whole_input(new, section, numb_steps=2), "--finetune", "../first/model.ckpt.pt")
    muted = pair(dptrain.load("model.ckpt.pt"), 0.6, (3, 0)).energy
    assert (muted == pair(nets_alone("model.ckpt.pt"), 0.6, (3, 0)).energy) == source_has_core


def test_formats_that_cannot_hold_a_core_are_refused_early(systems, scratch, dp):
    opened(with_core("se_e2_a"), scratch / "model.dp")
    assert ".pt2" in dptrain_command("convert", "model.dp", "model.pth", status=1)
    config = whole_input(systems, model_section("se_e2_a", repulsive_core=True), numb_steps=0)
    train(config)
    assert "repulsive_core" in dptrain_command("--pt", "train", "input.json", status=1)
    config["model"]["type_map"] = ["OW", "H", "C"]
    assert "OW is none" in train(config, status=1)
