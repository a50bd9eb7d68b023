"""What models of dipoles, polarisabilities, densities of states and properties have to satisfy."""

from dataclasses import replace

import numpy as np
import pytest
from models import VALUES, awkward_batches, random_model, random_structure

from dptrain.deploy import memory
from dptrain.deploy.predictor import ValuePredictor
from dptrain.graph.structure import Structure

CELL = random_structure(7, periodic=True)
WITH_VECTORS = ("se_e2_a", "dpa1_plain", "dpa1_attention", "dpa2", "dpa3")
CASES = [(kind, name) for kind in ("dipole", "polar") for name in WITH_VECTORS]
CASES += [("dos", "se_e3"), ("dos", "dpa4c_plain"), ("property", "hybrid"), ("property", "dpa4_preset")]


def value_model(kind, name="se_e2_a", fitting=None, **keys):
    return ValuePredictor(random_model(name, fitting=VALUES[kind][0] | (fitting or {}), **keys))


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def model(request):
    return value_model(*request.param)


def run(model, structure):
    return model.predict(structure.coord, structure.atype, structure.box)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("handedness", [1, -1])
def test_tensors_turn_with_the_structure_and_other_values_stay(model, handedness):
    if handedness == -1 and model.config.descriptor.type == "dpa4":
        pytest.skip("DPA4 tells a structure from its mirror image, as in DeePMD-kit")
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    turn *= handedness * np.linalg.det(turn)
    before = run(model, CELL).atom_value
    after = run(model, replace(CELL, coord=CELL.coord @ turn + 1.3, box=CELL.box @ turn)).atom_value
    kind = model.config.fitting_net.type
    expected = before @ turn if kind == "dipole" else turn.T @ before @ turn if kind == "polar" else before
    assert_close(after, expected)
    assert (np.abs(after - before).max() > 1e-6) == (kind in ("dipole", "polar"))
    if kind == "polar":
        assert_close(after, after.swapaxes(1, 2))


def test_values_follow_a_permutation(model):
    order = np.roll(np.arange(7), 3)
    after = run(model, Structure(CELL.coord[order], CELL.atype[order], CELL.box))
    assert_close(after.atom_value, run(model, CELL).atom_value[order])


def test_batched_equals_separate(model):
    structures = awkward_batches()[1]
    for structure, together in zip(structures, model.evaluate(structures), strict=True):
        assert_close(together.atom_value, run(model, structure).atom_value)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa3"])
def test_a_frame_in_domains_gets_the_values_of_the_whole(name, monkeypatch):
    cell = random_structure(300, periodic=True)
    model = value_model("polar", name, {"sel_type": [0, 1]})
    whole = run(model, cell)
    monkeypatch.setattr(memory.MemoryPlan, "domain_atoms", lambda *_: 40)
    assert_close(run(model, cell).atom_value, whole.atom_value)


@pytest.mark.parametrize("name", WITH_VECTORS)
def test_sel_type_leaves_the_other_atoms_without_a_tensor_but_in_sight(name):
    everyone = run(value_model("dipole", name), CELL)
    model = value_model("dipole", name, {"sel_type": [0, 2]})
    some = run(model, CELL)
    assert not model.predict(CELL.coord, np.ones(7, int), CELL.box).value.any()
    assert (some.selected == (CELL.atype != 1)).all() and not some.selected.all()
    assert_close(some.atom_value, everyone.atom_value * some.selected[:, None])
    assert_close(some.value, some.atom_value.sum(0))


@pytest.mark.parametrize(("intensive", "factor"), [(True, 1), (False, 2)])
def test_only_an_extensive_property_grows_with_the_cell(intensive, factor):
    model = value_model("property", fitting={"intensive": intensive})
    coord = np.vstack([CELL.coord, CELL.coord + CELL.box[0]])
    double = Structure(coord, np.tile(CELL.atype, 2), CELL.box * [[2], [1], [1]])
    assert_close(run(model, double).value, factor * run(model, CELL).value)
