"""ZBL is a term that is added to any model, and DPA4 yields to it at short distances."""

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list
from inputs import dptrain_command
from models import RCUT, TYPE_MAP, random_model, random_structure
from scipy.special import betainc

import dptrain
from dptrain.deploy.predictor import Predictor
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats

ZBL = {"bridging_method": "ZBL"}


def repulsion(z1, z2, r):
    """The universal potential, in eV, with the constants of the manual of LAMMPS."""
    x = r * (z1**0.23 + z2**0.23) / 0.46850
    shares, rates = [0.18175, 0.50986, 0.28022, 0.02817], [3.19980, 0.94229, 0.40290, 0.20162]
    return 14.3996 * z1 * z2 / r * (np.exp(-np.multiply.outer(x, rates)) @ shares)


def faded(z1, z2, r):
    """Over the last quarter of the cutoff, the repulsion follows the regularised incomplete beta function."""
    return repulsion(z1, z2, r) * betainc(4, 4, np.clip(4 * (1 - r / RCUT), 0, 1))


def opened(model, path) -> Predictor:
    write_dp(path, StoredModel(model, NeighborStats(), "a test", 0))
    return dptrain.load(path)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa1_plain", "dpa2", "dpa3_dynamic", "dpa4c_plain"])
def test_a_stored_model_adds_the_repulsion_of_all_pairs(name, tmp_path):
    structure = random_structure(20, periodic=True, spacing=1.3)
    plain, bridged = (
        opened(random_model(name, **keys), tmp_path / "model.dp").predict(
            structure.coord, structure.atype, structure.box
        )
        for keys in ({}, ZBL)
    )
    atoms = Atoms(np.take(TYPE_MAP, structure.atype), structure.coord, cell=structure.box, pbc=True)
    i, j, r, vector = neighbor_list("ijdD", atoms, RCUT)
    pair = atoms.numbers[i], atoms.numbers[j]
    energies = np.bincount(i, faded(*pair, r)) / 2
    slope = (faded(*pair, r + 1e-6) - faded(*pair, r - 1e-6)) / 2e-6
    forces = np.zeros((20, 3))
    np.add.at(forces, i, (slope / r)[:, None] * vector)
    assert energies.min() > 0.1
    np.testing.assert_allclose(bridged.atom_energy - plain.atom_energy, energies, rtol=1e-4)
    np.testing.assert_allclose(bridged.force - plain.force, forces, atol=1e-4 * np.abs(forces).max())


def test_the_energy_of_heavy_atoms_does_not_jump_at_the_cutoff(tmp_path):
    model = opened(random_model("se_e2_a", type_map=["W", "Ta", "Mo"], **ZBL), tmp_path / "model.dp")
    inside, outside = (
        model.predict(np.array([[0, 0, 0], [r, 0, 0]]), [0, 0]).energy for r in (RCUT - 1e-4, RCUT + 1e-4)
    )
    assert abs(inside - outside) < 1e-9 < 0.01 < repulsion(74, 74, RCUT)


def test_dpa4_sees_no_distance_below_the_bridge_and_all_beyond_it(tmp_path):
    plain, bridged = (
        opened(random_model("dpa4_preset", activation="silu", **keys), tmp_path / "model.dp")
        for keys in ({}, ZBL)
    )

    def seen(model, r):
        return model.predict(np.array([[0, 0, 0], [r, 0, 0]]), [0, 2], descriptor=True).descriptor

    assert np.abs(seen(plain, 0.3) - seen(plain, 0.45)).max() > 1e-6
    np.testing.assert_allclose(seen(bridged, 0.3), seen(bridged, 0.45), rtol=0, atol=1e-12)
    np.testing.assert_allclose(seen(bridged, 0.9), seen(plain, 0.9), rtol=0, atol=1e-12)


def test_no_pth_is_written_without_the_repulsion(scratch, dp):
    opened(random_model("se_e2_a", **ZBL), scratch / "model.dp")
    assert "ZBL" in dptrain_command("convert", "model.dp", "model.pth", status=1)
