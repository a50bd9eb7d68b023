"""From data to a training in two commands."""

from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import write
from inputs import dptrain_command, load_input, save_model, write_labelled
from models import random_structure
from paths import ROOT


def train_briefly():
    text = Path("input.yaml").read_text(encoding="utf-8")
    Path("input.yaml").write_text(
        text.replace("numb_steps: 2000", "numb_steps: 2\n  enable_compile: false"), "utf-8"
    )
    output = dptrain_command("train", "input.yaml")
    assert "Warning" not in output and "no effect" not in output and "Final errors" in output


@pytest.mark.parametrize(("symbols", "kind"), [("OH2", "se_e2_a"), ("NoNHY", "se_atten_v2")])
def test_an_xyz_file_with_any_name_is_trained_on(symbols, kind, scratch):
    frames = []
    name = 'å: "b" #1.xyz'
    for seed in range(12):
        frames.append(atoms := Atoms(symbols))
        atoms.positions = random_structure(len(atoms), periodic=False, seed=seed).coord
        atoms.info["dft"] = -1.0 * seed
        atoms.arrays["forces"] = np.ones((len(atoms), 3))
    write(name, frames, format="extxyz")
    dptrain_command("init", name, "--label-key", "energy=dft")
    config = load_input(Path("input.yaml"))[0]
    assert (
        sorted(config.model.type_map) == sorted(set(atoms.symbols)) and config.model.descriptor.type == kind
    )
    assert config.loss.active_terms() == ["e", "f"] and config.training.validation_fraction
    train_briefly()
    assert "exists" in dptrain_command("init", name, status=1)


def test_the_loss_and_the_inputs_follow_the_data(scratch):
    write_labelled("data", 9, 3, periodic=True, labels=["force", "virial", "fparam", "aparam"])
    dptrain_command("init", "data")
    config = load_input(Path("input.yaml"))[0]
    assert config.loss.active_terms() == ["f", "v"] and config.training.validation_data is None
    assert (config.model.fitting_net.numb_fparam, config.model.fitting_net.numb_aparam) == (2, 1)
    train_briefly()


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
