"""What every descriptor has to satisfy, with random weights."""

from dataclasses import replace

import numpy as np
import pytest
from models import DESCRIPTORS, RCUT, awkward_batches, random_model, random_structure

import dptrain
from dptrain.deploy.freeze import freeze
from dptrain.deploy.predictor import Predictor
from dptrain.formats.checkpoint import Checkpoint, write_checkpoint
from dptrain.formats.stored import StoredModel
from dptrain.graph.edges import find_edges
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Structure

CELL = random_structure(7, periodic=True)
FIELDS = ("energy", "force", "virial", "atom_energy", "atom_virial", "descriptor")


@pytest.fixture(scope="module", params=DESCRIPTORS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return Predictor(random_model(name))


def run(model, structure, **asked):
    return model.predict(structure.coord, structure.atype, structure.box, **asked)


def assert_close(actual, expected, tolerance=1e-10):
    assert np.abs(expected).max() > 1e3 * tolerance, "too small to tell anything"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_translation_changes_nothing(model):
    jumps = np.random.default_rng(0).integers(-3, 4, CELL.coord.shape) @ CELL.box
    before = run(model, CELL)
    after = run(model, replace(CELL, coord=CELL.coord + np.array([0.3, -7.1, 2.2]) + jumps))
    for field in FIELDS[:4]:
        assert_close(getattr(after, field), getattr(before, field))


@pytest.mark.parametrize("handedness", [1, -1])
def test_results_turn_with_the_structure(model, handedness):
    if handedness == -1 and model.model.config.descriptor.type == "dpa4":
        pytest.skip("DPA4 tells a structure from its mirror image, as in DeePMD-kit")
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    turn *= handedness * np.linalg.det(turn)
    before = run(model, CELL)
    after = run(model, replace(CELL, coord=CELL.coord @ turn, box=CELL.box @ turn))
    assert_close(after.energy, before.energy)
    assert_close(after.force, before.force @ turn)
    assert_close(after.virial, turn.T @ before.virial @ turn)


def test_results_follow_a_permutation(model):
    order = np.roll(np.arange(len(CELL.atype)), np.argmax(CELL.atype[::-1] != CELL.atype[0]) + 1)
    assert CELL.atype[order[0]] != CELL.atype[0]
    before = run(model, CELL)
    after = run(model, Structure(CELL.coord[order], CELL.atype[order], CELL.box))
    assert_close(after.atom_energy, before.atom_energy[order])
    assert_close(after.force, before.force[order])


def test_forces_are_the_slope_of_the_energy(model):
    steps = 1e-5 * np.eye(CELL.coord.size).reshape(-1, *CELL.coord.shape)
    ahead, behind = (
        model.predict(CELL.coord + sign * steps, CELL.atype, CELL.box).energy for sign in (1, -1)
    )
    assert_close(run(model, CELL).force.ravel(), (behind - ahead) / 2e-5, 1e-7)


def test_the_virial_is_the_slope_under_strain(model):
    def energies(sign):
        strains = np.eye(3) + sign * 1e-6 * np.eye(9).reshape(9, 3, 3)
        return model.predict(CELL.coord @ strains, CELL.atype, CELL.box @ strains).energy

    out = run(model, CELL, atom_virial=True)
    assert_close(out.virial.T.ravel(), (energies(-1) - energies(1)) / 2e-6, 1e-7)
    assert_close(out.atom_virial.sum(0), out.virial)


def jump_at(model, host, radius):
    """Return the jump of energy and forces as a guest atom crosses `radius` around an atom of `host`."""
    anchor = host.coord[host.coord[:, 0].argmax()]
    structures = [
        Structure(np.vstack([host.coord, anchor + np.array([radius + side, 0, 0])]), np.append(host.atype, 1))
        for side in (-1e-7, 1e-7)
    ]
    inside, outside = (len(find_edges(structure, radius).center) for structure in structures)
    assert inside == outside + 2
    inner, outer = (run(model, structure) for structure in structures)
    return max(abs(inner.energy - outer.energy), np.abs(inner.force - outer.force).max())


def test_nothing_jumps_at_a_cutoff(model):
    for spec in model.model.graph_spec.neighbor_lists.values():
        assert jump_at(model, random_structure(8, periodic=False, spacing=1.5), spec.rcut) < 1e-6


@pytest.mark.slow
def test_nothing_jumps_beyond_sel_unless_lists_are_cut(name):
    crowd = random_structure(216, periodic=False, spacing=1.05)
    model = Predictor(random_model(name))
    edges = find_edges(crowd, RCUT)
    capacity = model.model.graph_spec.expected_neighbors
    corner = crowd.coord[:, 0].argmax()
    assert np.sum(edges.center == corner) > capacity
    assert jump_at(model, crowd, RCUT) < 1e-6
    cut = Predictor(random_model(name, truncate_neighbors=True))
    difference = np.abs(run(cut, crowd).atom_energy - run(model, crowd).atom_energy).max()
    assert difference > 1e-4 if capacity else difference == 0


def test_batched_equals_separate(model):
    structures = awkward_batches()[1]
    together = model.evaluate(structures, atom_virial=True, descriptor=True)
    for structure, out in zip(structures, together, strict=True):
        alone = run(model, structure, atom_virial=True, descriptor=True)
        for field in FIELDS:
            np.testing.assert_allclose(getattr(out, field), getattr(alone, field), rtol=0, atol=1e-11)


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_frozen_equals_trained(name, precision, tmp_path):
    model = random_model(name, precision=precision)
    write_checkpoint(
        tmp_path / "model.ckpt.pt", Checkpoint({"": StoredModel(model, NeighborStats(), "a test", 1)}, {})
    )
    freeze(tmp_path / "model.ckpt", tmp_path / "frozen.dp")
    dense = random_structure(27, periodic=True, spacing=1.6)  # beyond sel, where a cut would show
    trained, frozen = (
        run(predictor, dense, atom_virial=True, descriptor=True)
        for predictor in (Predictor(model), dptrain.load(tmp_path / "frozen.dp"))
    )
    for field in FIELDS:
        np.testing.assert_array_equal(getattr(frozen, field), getattr(trained, field))


def test_float32_is_close_to_float64(name, model):
    single = run(Predictor(random_model(name, precision="float32")), CELL)
    double = run(model, CELL)
    error = np.abs(single.force - double.force).max() / np.abs(double.force).max()
    assert 1e-9 < error < 1e-4
