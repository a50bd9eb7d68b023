"""Descriptors without energies or forces, which must equal those of the whole model."""

import numpy as np
import pytest
from models import DESCRIPTORS, RCUT, TYPE_MAP, VALUES, random_model, random_structure

from dptrain.deploy.descriptors import DescriptorPredictor
from dptrain.deploy.predictor import Predictor, ValuePredictor
from dptrain.graph.edges import find_edges
from dptrain.graph.graph import TableSize
from dptrain.graph.neighbor_stats import NeighborStats

STRUCTURES = [
    random_structure(12, periodic=True),
    random_structure(1, periodic=False),
    random_structure(7, periodic=False, seed=1),
]


def assert_same_descriptors(describer, whole, tolerance=1e-12):
    expected = whole.evaluate(STRUCTURES, descriptor=True)
    for ours, theirs in zip(describer.evaluate(STRUCTURES), expected, strict=True):
        np.testing.assert_allclose(ours.descriptor, theirs.descriptor, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_they_are_those_of_the_energy(name):
    whole = Predictor(random_model(name))
    assert_same_descriptors(DescriptorPredictor(whole), whole)


def test_a_repulsive_core_changes_them_alike():
    model = random_model("se_e2_a", repulsive_core=True)
    sparse = random_structure(12, periodic=True, spacing=3.0)
    stats = NeighborStats()
    stats.add_proximity(sparse, find_edges(sparse, RCUT), TYPE_MAP, RCUT)
    model.core.admit(stats)
    describer = DescriptorPredictor(Predictor(model))
    assert_same_descriptors(describer, Predictor(model))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_same_descriptors(describer, Predictor(random_model("se_e2_a")))


@pytest.mark.parametrize("kind", VALUES)
def test_atoms_without_a_value_have_them_too(kind):
    whole = ValuePredictor(random_model("se_e2_a", fitting=VALUES[kind][0], atom_exclude_types=[1]))
    assert_same_descriptors(DescriptorPredictor(whole), whole)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa2"])
def test_domains_change_nothing(name):
    whole = Predictor(random_model(name))
    describer = DescriptorPredictor(whole)
    describer.memory.batch_slots = lambda *_: 1
    describer.memory.domain_atoms = lambda *_: 4
    assert_same_descriptors(describer, whole)


def test_a_table_serves_and_a_coarse_one_shows():
    whole = Predictor(random_model("se_e2_a"))
    describer = DescriptorPredictor(whole)
    describer.tabulate(TableSize(128, 0.3))
    assert_same_descriptors(describer, whole, tolerance=1e-9)
    describer.tabulate(TableSize(16, 0.3))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_same_descriptors(describer, whole)
