"""`dptrain probe` gives the textbook results for known potentials, and finds the holes in them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.io import read, write
from inputs import dptrain_command, save_model, write_labelled
from models import RCUT, random_model

from dptrain.data.find import find_systems
from dptrain.data.system import Frame, Needs
from dptrain.deploy.predictor import Predictor
from dptrain.graph.structure import Structure
from dptrain.model.environment import length, sum_rows
from dptrain.probe.crystal import probe_crystal
from dptrain.probe.curves import probe_dimers, probe_scaling
from dptrain.probe.dynamics import probe_dynamics
from dptrain.probe.subject import Subject, choose_frames

DEPTH = 0.6
STIFFNESS = 2.0
BOND = 2.6


def morse(r):
    """It is exact up to 3 Å, and gone before the second neighbours of a close-packed crystal."""
    t = ((r - 3.0) / 0.5).clamp(0, 1)
    return (
        DEPTH * ((1 - torch.exp(-STIFFNESS * (r - BOND))) ** 2 - 1) * (1 - t**3 * (10 - 15 * t + 6 * t * t))
    )


def subject_of(pair_energy):
    """A model of copper whose energy is a sum over pairs."""
    model = random_model("se_e2_a", type_map=["Cu", "Ag", "Au"])

    def forward(graph, ghosts=None, edge_sums=None):
        rows = graph.main_list
        halves = (pair_energy(length(rows.vector).clamp(max=RCUT)) * rows.live).sum(1) / 2
        energy = sum_rows(halves, rows, len(graph.atype))
        return energy, energy[:, None]

    model.forward = forward
    return Subject(Predictor(model))


def frame_of(atoms):
    box = atoms.cell.array if atoms.pbc.any() else None
    return Frame(Structure(atoms.positions, np.zeros(len(atoms), int), box))


def crystal(repeats=2):
    return bulk("Cu", a=BOND * np.sqrt(2)).repeat(repeats)


def test_a_turned_and_strained_crystal_has_the_constants_of_central_forces():
    atoms = crystal(3)
    atoms.rotate(37, (1, 2, 3), rotate_cell=True)
    atoms.set_cell(atoms.cell @ np.array([[1.05, 0.04, 0], [0, 0.99, 0], [0, 0, 1]]), scale_atoms=True)
    atoms.rattle(0.01, seed=1)
    values = probe_crystal(subject_of(morse), frame_of(atoms)).values
    a = BOND * np.sqrt(2)
    c44 = 2 * DEPTH * STIFFNESS**2 / a / units.GPa  # the bond's spring constant over the lattice constant
    assert values["space_group"] == "Fm-3m"
    np.testing.assert_allclose(values["cell_lengths"], a, rtol=1e-4)
    expected = c44 * (np.eye(6) + np.pad(np.ones((3, 3)), (0, 3)))
    np.testing.assert_allclose(values["elastic_constants"], expected, atol=0.005 * c44)
    assert values["bulk_modulus"] == pytest.approx(4 / 3 * c44, rel=0.01)


def test_a_cell_that_shrinks_without_end_has_collapsed():
    finding = probe_crystal(subject_of(lambda r: 0.3 * (r - RCUT)), frame_of(crystal()))
    assert finding.level == "fail" and "collapses" in finding.message


def test_a_sound_potential_passes_on_stretched_squeezed_and_random_frames():
    subject = subject_of(morse)
    stretched = crystal()
    stretched.set_cell(1.21 * stretched.cell.array, scale_atoms=True)
    rattled = crystal(3)
    rattled.rattle(0.22, seed=1)
    dimers = [Atoms("Cu2", [[0, 0, 0], [r, 0, 0]]) for r in (1.9, 3.2)]
    for atoms in (stretched, rattled, *dimers):
        assert probe_scaling(subject, frame_of(atoms)).level == "pass"
    for atoms in (rattled, dimers[0]):
        assert probe_dynamics(subject, frame_of(atoms), 0.1, None).level == "pass"


def test_atoms_in_empty_cells_are_neither_crystals_nor_typical(scratch):
    write("all.xyz", [*(Atoms(name, cell=[15, 15, 15], pbc=True) for name in ("Ag", "Au")), crystal()])
    sample = choose_frames(subject_of(morse), find_systems(["all.xyz"], Needs(["Cu", "Ag", "Au"])), 4)
    assert [frame.source[1] for frame in (*sample.typical, *sample.lowest)] == [2, 2] and len(
        sample.types
    ) == 3


def test_a_liquid_is_no_crystal():
    atoms = crystal(3)
    atoms.rattle(0.4, seed=1)
    assert probe_crystal(subject_of(morse), frame_of(atoms)) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: 0, "the energy rises all the way in; the lowest is -0.6 eV at 2.60 Å"),
        (lambda r: -9000 * torch.exp(-((r / 0.8) ** 4)), "the atoms fuse"),
        (lambda r: -4000 * torch.exp(-((r / 0.4) ** 8)), "the energy falls as the atoms come closer"),
        (lambda r: -20 * torch.exp(-(((r - 2.2) / 0.2) ** 2)), "deeper than any bond"),
        (lambda r: morse(r).clamp(max=1) - morse(r), "the repulsion is only 1 eV"),
        (lambda r: 0 * (r - 0.42).sqrt(), "no finite energy at 0.40 Å"),
    ],
)
def test_the_faults_of_a_dimer_are_named(change, message):
    (finding,) = probe_dimers(subject_of(lambda r: morse(r) + change(r)), [0])
    assert message in finding.message
    assert (finding.level == "pass") == message.startswith("the energy rises") == (not finding.to_label)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: 0, "lowest at 1.00 of its size"),
        (lambda r: -4 * torch.exp(-(((r - 0.8 * BOND) / 0.1) ** 2)), "below its well, at 0.80"),
        (lambda r: -1.2 * torch.exp(-(((r - 0.8 * BOND) / 0.05) ** 2)), "falls under compression, at 0.80"),
        (lambda r: -1 * torch.exp(-(((r - 1.3 * BOND) / 0.05) ** 2)), "below its well, at 1.30"),
    ],
)
def test_the_holes_of_a_scaled_crystal_are_named(change, message):
    finding = probe_scaling(subject_of(lambda r: morse(r) + change(r)), frame_of(crystal()))
    assert message in finding.message and (finding.level == "pass") == message.startswith("lowest")


def test_dynamics_are_hotter_than_a_thermal_frame_and_hold_together():
    subject = subject_of(morse)
    # An Einstein crystal's atoms at 800 K. Independent displacements feel the same mean squared force.
    atoms = crystal(4)
    atoms.rattle(np.sqrt(units.kB * 800 / (4 * 2 * DEPTH * STIFFNESS**2)) / 1.17, seed=1)
    finding = probe_dynamics(subject, frame_of(atoms), 0.1, None)
    assert finding.level == "pass" and finding.values["thermostat"] == pytest.approx(1200, rel=0.3)


@pytest.mark.parametrize(
    ("pair_energy", "atoms", "message"),
    [
        (lambda r: morse(r) - 2 * torch.sigmoid(60 * (2.4 - r)), crystal(1), "energy has fallen"),
        (lambda r: 0.001 * morse(r), Atoms("Cu2", [[0, 0, 0], [BOND, 0, 0]]), "broken up"),
        (lambda r: 0.02 * (r - RCUT), crystal(1), "have fused"),
    ],
)
def test_dynamics_stop_at_a_fault_and_keep_what_led_to_it(pair_energy, atoms, message):
    finding = probe_dynamics(subject_of(pair_energy), frame_of(atoms), 5, 1400)
    assert finding.level == "fail" and message in finding.message and finding.to_label


def test_the_command_fails_a_model_without_a_core_and_writes_what_can_be_labelled(scratch):
    model = save_model(fitting={"numb_fparam": 2, "numb_aparam": 1})
    data = write_labelled("data", 8, 3, periodic=True, labels=["energy", "force", "fparam", "aparam"])
    output = dptrain_command("probe", model, "-s", data, "--md-time", 0.01, status=3)
    report = json.loads(Path("probe/probe.json").read_text())
    assert report["verdict"] == "fail" and "FAILS" in output and Path("probe/probe.png").exists()
    assert [len(report[kind]) for kind in ("dimers", "scaling", "dynamics")] == [6, 1, 1]
    n_structures = len(read("probe/to_label.xyz", ":"))
    assert f"Wrote {n_structures} frames" in dptrain_command(
        "predict", "-m", model, "-s", "probe/to_label.xyz", "-o", "labelled.xyz"
    )


def test_a_core_passes_the_dimers_and_needs_no_data(scratch):
    output = dptrain_command("probe", save_model(repulsive_core=True, pair_exclude_types=[[2, 1]]))
    assert "passes all 5 probes" in output and not Path("probe/to_label.xyz").exists()


def test_what_cannot_be_probed_or_written_is_refused(scratch):
    assert "OW is none" in dptrain_command("probe", save_model(type_map=["OW", "H", "C"]), status=1)
    Path("mine").mkdir()
    write("mine/to_label.xyz", crystal())
    assert "Name another folder" in dptrain_command("probe", save_model(), "-o", "mine", status=1)
    assert "--system" in dptrain_command("probe", "--temperature", 900, status=2)
