"""From data to a training in two commands."""

import re
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import write
from inputs import dptrain_command, load_input, save_model, write_labelled
from models import random_structure
from paths import ROOT


def train_briefly():
    text = Path("input.yaml").read_text(encoding="utf-8")
    brief = re.sub(r"numb_(steps|minutes): .*", "numb_steps: 2\n  enable_compile: false", text)
    Path("input.yaml").write_text(brief, "utf-8")
    output = dptrain_command("train", "input.yaml")
    warnings = [line for line in output.splitlines() if "Warning" in line and "cannot fix" not in line]
    assert (
        not warnings
        and "no effect" not in output.replace("no effect on a CPU", "")
        and "Final errors" in output
    )


@pytest.mark.parametrize(
    ("symbols", "flags", "kind"),
    [
        ("OH2", [], "dpa4"),
        ("OH2", ["--time", "90s"], "dpa4c"),
        ("OH2", ["--for", "speed", "--time", "90s"], "dpa4c"),
        ("OH2", ["--for", "accuracy"], "dpa4"),
        ("OH2", ["--for", "accuracy", "--time", "1.5m"], "dpa4c"),
        ("OH2", ["--for", "deepmd"], "se_e2_a"),
        ("NoNHY", ["--for", "deepmd"], "se_atten_v2"),
    ],
)
def test_an_xyz_file_with_any_name_is_trained_on(symbols, flags, kind, scratch):
    frames = []
    name = 'å: "b" #1.xyz'
    for seed in range(12):
        frames.append(atoms := Atoms(symbols))
        atoms.positions = random_structure(len(atoms), periodic=False, seed=seed).coord
        atoms.info["dft"] = -1.0 * seed
        atoms.arrays["forces"] = np.ones((len(atoms), 3))
    write(name, frames, format="extxyz")
    dptrain_command("init", name, "--label-key", "energy=dft", *flags)
    config = load_input(Path("input.yaml"))[0]
    assert (
        sorted(config.model.type_map) == sorted(set(atoms.symbols)) and config.model.descriptor.type == kind
    )
    assert config.loss.active_terms() == ["e", "f"] and config.training.validation_fraction
    assert config.model.repulsive_core == ("deepmd" not in flags)
    assert config.training.numb_minutes == (1.5 if "--time" in flags else None)
    train_briefly()
    assert "exists" in dptrain_command("init", name, status=1)


def test_the_loss_and_the_inputs_follow_the_data(scratch):
    write_labelled("data", 9, 3, periodic=True, labels=["force", "virial", "fparam", "aparam"])
    dptrain_command("init", "data")
    config = load_input(Path("input.yaml"))[0]
    assert config.loss.active_terms() == ["f", "v"] and config.training.validation_data is None
    assert (config.model.fitting_net.numb_fparam, config.model.fitting_net.numb_aparam) == (2, 1)
    train_briefly()


@pytest.mark.parametrize(
    ("periodic", "flags", "kind"),
    [
        (True, [], "dpa4c"),
        (True, ["--for", "accuracy"], "dpa4"),
        (True, ["--for", "accuracy", "--time", "5m"], "dpa4c"),
        (False, ["--time", "5m"], "dpa4"),
        (False, ["--for", "speed"], "dpa4c"),
    ],
)
def test_the_model_follows_the_cell_the_purpose_and_the_time(periodic, flags, kind, scratch):
    write_labelled("data", 9, 3, periodic=periodic)
    dptrain_command("init", "data", *flags)
    assert load_input(Path("input.yaml"))[0].model.descriptor.type == kind


@pytest.mark.parametrize(
    ("n_frames", "labels", "weight"),
    [(499, ["energy", "force"], 0.7), (500, ["energy", "force"], 8), (499, ["energy"], 8)],
)
def test_the_energy_weighs_less_on_few_cells_with_forces(n_frames, labels, weight, scratch):
    write_labelled("data", 3, n_frames, periodic=True, labels=labels)
    dptrain_command("init", "data")
    assert load_input(Path("input.yaml"))[0].loss.limit_pref_e == weight


def caesium_slab():
    return Atoms("Cs2", positions=[[0, 0, 0], [3, 3, 3]], cell=[6, 6, 20], pbc=[True, True, False])


def boxed(atoms):
    atoms.cell, atoms.pbc = [20, 20, 20], True
    return atoms


@pytest.mark.parametrize(
    ("frames", "flags", "kind", "cutoff"),
    [
        ([boxed(molecule("CH3OH"))], [], "dpa4", 5),
        ([molecule("CO"), boxed(Atoms("C")), boxed(Atoms("O"))], [], "dpa4", 5),
        ([molecule("C6H6"), molecule("C3H8"), bulk("C")], [], "dpa4", 5),
        ([molecule("CO"), molecule("CO2"), bulk("C")], [], "dpa4c", 4.5),
        ([caesium_slab()], [], "dpa4c", 6),
        ([caesium_slab()], ["--for", "accuracy"], "dpa4", 6),
        ([molecule("Na2")], [], "dpa4c", 6),
        ([bulk("Cs", cubic=True)], [], "dpa4c", 6.5),
        ([Atoms("C65", positions=[[1.3 * i, 0, 0] for i in range(65)])], [], "dpa4c", 6),
    ],
)
def test_only_small_molecules_get_their_model_and_cutoff(frames, flags, kind, cutoff, scratch):
    for atoms in frames:
        atoms.calc = SinglePointCalculator(atoms, energy=-1.0, forces=np.full((len(atoms), 3), 0.1))
    write("data.xyz", frames)
    dptrain_command("init", "data.xyz", *flags)
    descriptor = load_input(Path("input.yaml"))[0].model.descriptor
    assert (descriptor.type, descriptor.rcut) == (kind, cutoff)


def test_isolated_atoms_need_no_forces(scratch):
    write_stressed("cells.xyz", 0.001)
    atom = Atoms("O")
    atom.calc = SinglePointCalculator(atom, energy=-1.0)
    write("atom.xyz", atom)
    assert "Warning" not in dptrain_command("init", "cells.xyz", "atom.xyz")
    text = Path("input.yaml").read_text(encoding="utf-8")
    Path("input.yaml").write_text(re.sub(r"(start|limit)_pref_v: .*", "", text), "utf-8")
    train_briefly()


def test_the_cutoff_follows_the_density(scratch):
    cutoffs = []
    for side in (4.4, 5.43, 40):
        atoms = bulk("Si", a=side, cubic=True)
        atoms.calc = SinglePointCalculator(atoms, energy=-1.0, forces=np.zeros((8, 3)))
        write(f"{side}.xyz", atoms)
        dptrain_command("init", f"{side}.xyz", "-o", f"{side}.yaml")
        cutoffs.append(load_input(Path(f"{side}.yaml"))[0].model.cutoff)
    assert cutoffs == [5.0, 6.5, 6.5]


def test_types_that_are_no_elements_get_no_core(scratch):
    Path(write_labelled("data", 20, 3, periodic=True), "type_map.raw").unlink()
    assert "no repulsive core" in dptrain_command("init", "data", "-t", "OW,HW,C")
    train_briefly()


def test_a_validation_file_takes_the_place_of_held_out_frames(scratch):
    write_stressed("a.xyz", 0.001)
    write_stressed("b.xyz", 1.0)
    assert "both trained on" in dptrain_command("init", "*.xyz", "--valid", "b.xyz", status=1)
    dptrain_command("init", "a.xyz", "--valid", "b.xyz", "--stress-unit", "b.xyz=kbar")
    training = load_input(Path("input.yaml"))[0].training
    assert training.validation_data.systems == ["b.xyz"] and training.validation_fraction is None
    assert (training.training_data.stress_unit, training.validation_data.stress_unit) == (
        None,
        {"b.xyz": "kbar"},
    )


def test_data_without_labels_or_names_is_refused(scratch):
    write_labelled("bare", 5, 3, periodic=True, labels=[])
    assert "--label-key" in dptrain_command("init", "bare", status=1)
    Path(write_labelled("numbered", 5, 3, periodic=True), "type_map.raw").unlink()
    assert "--type-map" in dptrain_command("init", "numbered", status=1)
    assert not Path("input.yaml").exists()
    dptrain_command("init", "numbered", "-t", "O,H,C")


def test_the_shipped_recipe_is_what_init_writes_for_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/water")
    dptrain_command("init", "data/train", "-o", tmp_path / "quick.yaml")
    assert (tmp_path / "quick.yaml").read_text() == (ROOT / "configs/quick.yaml").read_text()


def write_stressed(name, stress):
    """Write cells whose stress has this number on its diagonal."""
    frames = []
    for seed in range(3):
        cell = random_structure(4, periodic=True, seed=seed)
        atoms = Atoms("O4", cell.coord, cell=cell.box, pbc=True)
        atoms.calc = SinglePointCalculator(
            atoms, energy=-1.0 * seed, forces=np.ones((4, 3)), stress=stress * np.eye(3)
        )
        frames.append(atoms)
    write(name, frames, format="extxyz")


def test_a_convention_can_be_given_for_each_file(scratch):
    write_stressed("T=300.xyz", 1.0)
    write_stressed("b.xyz", 0.001)
    signs = ["--virial-sign", "T=300.xyz=as_given", "--virial-sign", "b.xyz=opposite"]
    flags = ["--stress-unit", "T=300.xyz=kbar", *signs]
    dptrain_command("init", "T=300.xyz", "b.xyz", *flags)
    data = load_input(Path("input.yaml"))[0].training.training_data
    assert data.stress_unit == {"T=300.xyz": "kbar"}
    assert data.virial_sign == {"T=300.xyz": "as_given", "b.xyz": "opposite"}

    dptrain_command("test", "-m", save_model(), "-s", "*.xyz", "-d", "detail", *flags)
    labels = np.loadtxt("detail.s.out")[:, 0]
    np.testing.assert_allclose(sorted(labels), [-0.001] * 3 + [0.1 / 160.21766] * 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["kbar", "a.xyz=GPa"], "one value for all the data"),
        (["kbar", "GPa"], "one value for all the data"),
        (["a.xyz=kbar", "a.xyz=GPa"], "once for each path"),
        (["a.xyz=psi"], "--stress-unit must be one of"),
    ],
)
def test_conventions_that_clash_or_are_unknown_are_refused(scratch, values, message):
    flags = [f"--stress-unit={value}" for value in values]
    assert message in dptrain_command("init", "a.xyz", *flags, status=2)
