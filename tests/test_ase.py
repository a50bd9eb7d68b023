"""The ASE calculator, and its neighbour list."""

from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.md.verlet import VelocityVerlet
from models import DESCRIPTORS, RCUT, TYPE_MAP, random_model, random_structure

import dptrain
from dptrain.ase import Calculator
from dptrain.deploy.predictor import Predictor
from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.neighbor_list import SkinList
from dptrain.graph.structure import Structure

REFERENCE = Path(__file__).with_name("reference")
CUT = {"truncate_neighbors": True}
# Those whose results a list with surplus edges, or in another order, would change.
SENSITIVE = {
    "cut by type": ("se_e2_a", CUT | {"descriptor": {"sel": [3, 4, 2]}}),
    "empty slots": ("dpa1_concat", {"descriptor": {"set_davg_zero": False, "exclude_types": [[0, 1]]}}),
    "rough attention": ("dpa1_concat", {"descriptor": {"attn_layer": 1, "attn": 4}}),
    "three lists": ("dpa2", {"descriptor": {"smooth": False}}),
    "cut angles": ("dpa3", CUT | {"descriptor": {"repflow": DESCRIPTORS["dpa3"]["repflow"] | {"a_sel": 4}}}),
}


def as_atoms(structure, model, **options):
    symbols = [TYPE_MAP[kind] for kind in structure.atype]
    pbc = structure.box is not None and structure.pbc
    return Atoms(
        symbols, structure.coord, cell=structure.box, pbc=pbc, calculator=Calculator(model, **options)
    )


def assert_as_fresh(atoms):
    atype = np.array([TYPE_MAP.index(symbol) for symbol in atoms.symbols])
    structure = Structure(atoms.positions, atype, atoms.cell.array, pbc=tuple(atoms.pbc))
    (fresh,) = atoms.calc.predictor.evaluate([structure])
    np.testing.assert_allclose(atoms.get_potential_energies(), fresh.atom_energy, rtol=0, atol=1e-11)
    np.testing.assert_allclose(atoms.get_forces(), fresh.force, rtol=0, atol=1e-11)


@pytest.fixture(scope="module")
def model():
    return Predictor(random_model("se_e2_a"))


@pytest.mark.parametrize(("name", "pbc"), [("se_e2_a", (True,) * 3), ("dpa3", (True, False, True))])
def test_forces_and_stress_are_ases_finite_differences(name, pbc):
    atoms = as_atoms(replace(random_structure(6, periodic=True), pbc=pbc), Predictor(random_model(name)))
    stress = atoms.get_stress()
    assert np.abs(stress).min() > 1e-6
    np.testing.assert_allclose(stress, calculate_numerical_stress(atoms, eps=1e-5), atol=1e-9)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, eps=1e-5), atol=1e-8)
    np.testing.assert_allclose(atoms.get_stresses().sum(0), stress, atol=1e-12)
    assert atoms.get_potential_energies().sum() == pytest.approx(atoms.get_potential_energy())


def test_a_model_file_gives_its_predictions_in_ases_terms():
    path = REFERENCE / "dpa2_medium/model.dp"
    cell = random_structure(8, periodic=True)
    cell = replace(cell, atype=cell.atype % 2)
    out = dptrain.load(path).predict(cell.coord, cell.atype, cell.box, atom_virial=True)
    atoms = as_atoms(cell, path)
    symmetric = (out.atom_virial + out.atom_virial.mT) / 2
    np.testing.assert_allclose(atoms.get_stresses(voigt=False), -symmetric / atoms.get_volume(), atol=1e-10)
    np.testing.assert_allclose(atoms.get_forces(), out.force, atol=1e-10)


def test_dynamics_conserve_energy_reuse_the_list_and_can_be_written(model, tmp_path):
    atoms = as_atoms(random_structure(20, periodic=True), model)
    atoms.set_velocities(np.random.default_rng(0).normal(0, 0.1, (20, 3)))
    start = atoms.get_total_energy()
    potential = atoms.get_potential_energy()
    with VelocityVerlet(atoms, 0.5 * units.fs, trajectory=str(tmp_path / "md.traj"), loginterval=100) as run:
        run.run(100)
    assert abs(atoms.get_total_energy() - start) < 1e-3 * abs(atoms.get_potential_energy() - potential)
    assert 1 < atoms.calc.neighbors.searches < 10
    np.testing.assert_allclose(ase.io.read(tmp_path / "md.traj").get_forces(), atoms.get_forces())


@pytest.mark.parametrize("case", SENSITIVE)
def test_a_reused_list_gives_the_results_of_a_fresh_one(case):
    name, options = SENSITIVE[case]
    atoms = as_atoms(random_structure(12, periodic=True), Predictor(random_model(name, **options)))
    rng = np.random.default_rng(0)
    for _ in range(8):
        atoms.positions += rng.normal(0, 0.05, (12, 3))
        assert_as_fresh(atoms)
    assert atoms.calc.neighbors.searches <= 2


@pytest.mark.parametrize("case", SENSITIVE)
@pytest.mark.parametrize("spacing", [1.9, RCUT / 2, RCUT / 5**0.5])
def test_so_it_does_in_a_perfect_lattice_with_its_ties_and_pairs_at_the_cutoff(case, spacing):
    name, options = SENSITIVE[case]
    sites = np.indices((2, 2, 3)).reshape(3, -1).T
    axes = spacing * np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]  # so that lengths round
    lattice = Structure(sites @ axes, np.arange(12) % 3, np.diag([2.0, 2, 3]) @ axes)
    atoms = as_atoms(lattice, Predictor(random_model(name, **options)))
    for _ in range(3):
        assert_as_fresh(atoms)
        atoms.positions += [0.1, -0.07, 0.03]


@pytest.mark.parametrize("pbc", [(True,) * 3, (True, False, True), (False,) * 3])
def test_no_edge_is_missed_while_atoms_move_the_cell_shrinks_and_atoms_are_wrapped(pbc):
    def in_order(edges):
        table = np.column_stack([edges.center, edges.neighbor, edges.vector])
        return table[np.lexsort(table.round(6).T)]

    rng = np.random.default_rng(0)
    now = replace(random_structure(10, periodic=True, spacing=2.5), pbc=pbc)
    velocity = rng.normal(0, 0.01, (10, 3))
    neighbors = SkinList(RCUT, 0.6)
    for step in range(150):
        strain = np.eye(3) + (step >= 75) * (rng.normal(0, 0.003, (3, 3)) - 0.006 * np.eye(3))
        coord = now.coord + (step < 75) * velocity + rng.integers(-1, 2, (10, 3)) * pbc @ now.box
        now = replace(now, coord=coord @ strain, box=now.box @ strain)
        listed = neighbors.update(now)
        center = np.repeat(np.arange(10), listed.length)
        vector = listed.coord[listed.neighbor] - listed.coord[center]
        edges = Edges(center, listed.owner[listed.neighbor], vector, np.linalg.norm(vector, axis=1))
        np.testing.assert_allclose(
            in_order(edges.select(edges.distance <= RCUT)), in_order(find_edges(now, RCUT)), atol=1e-10
        )
    assert 4 < neighbors.searches < 30


def test_one_calculator_follows_changes_of_size_elements_and_periodicity(model):
    atoms = as_atoms(random_structure(10, periodic=True), model)
    for change in (
        lambda: None,
        lambda: atoms.set_chemical_symbols(["H"] * 10),
        lambda: atoms.set_pbc([True, True, False]),
        lambda: atoms.pop(),
        lambda: atoms.set_cell(atoms.cell.array * 0.9),
        lambda: atoms.set_pbc(False),
    ):
        change()
        assert_as_fresh(atoms)


def test_inputs_beside_the_geometry_come_from_the_atoms_or_the_calculator():
    model = Predictor(random_model("dpa1_concat", fitting={"numb_fparam": 1, "numb_aparam": 1}))
    cell = random_structure(5, periodic=True)
    aparam = np.arange(5.0)
    atoms = as_atoms(cell, model, fparam=0.5, aparam=aparam)

    def assert_energy_of(fparam, aparam):
        out = model.predict(cell.coord, cell.atype, cell.box, fparam=[fparam], aparam=aparam[:, None])
        assert atoms.get_potential_energy() == pytest.approx(out.energy, abs=1e-11)

    assert_energy_of(0.5, aparam)
    atoms.calc.set(fparam=[1.5])
    assert_energy_of(1.5, aparam)
    atoms.info |= {"fparam": np.array([2.5]), "charge_spin": [0, 1]}  # the second is for some other model
    assert_energy_of(2.5, aparam)
    atoms.info["fparam"] += 1
    assert_energy_of(3.5, aparam)
    atoms.set_array("aparam", -aparam)
    assert_energy_of(3.5, -aparam)


def test_type_dict_names_the_type_of_an_element(model):
    coord = [[0, 0, 0], [1, 0, 0], [0, 1.1, 0]]
    atoms = Atoms("SFH", coord, calculator=Calculator(model, type_dict={"S": "O", "F": 2}))
    assert atoms.get_potential_energy() == pytest.approx(model.predict(coord, [0, 2, 1]).energy)
    with pytest.raises(PropertyNotImplementedError, match="needs a cell"):
        atoms.get_stress()


@pytest.mark.parametrize(
    ("atoms", "options", "message"),
    [
        (Atoms("Fe"), {}, "no type for Fe"),
        (Atoms(), {}, "no atoms"),
        (Atoms("H", pbc=True), {}, "lacks a vector"),
        (Atoms("H", cell=[[1, 0, 0], [2, 0, 0], [0, 0, 1]], pbc=True), {}, "too small or too flat"),
        (Atoms("H2"), {}, "in the same place"),
        (Atoms("H", [[np.nan, 0, 0]]), {}, "NaN"),
        (Atoms("H"), {"fparam": 1}, "does not take it"),
        (Atoms("H"), {"skin": -1}, "skin is -1"),
        (Atoms("H"), {"type_dict": {"H": "D"}}, "maps H to 'D'"),
    ],
)
def test_bad_input_is_named(model, atoms, options, message):
    with pytest.raises(UserError, match=message):
        Calculator(model, **options).get_potential_energy(atoms)
