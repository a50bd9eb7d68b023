"""From data to a training in two commands."""

from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.io import write
from inputs import dptrain_command, load_input, write_labelled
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
    frames, name = [], 'å: "b" #1.xyz'
    for seed in range(12):
        frames.append(atoms := Atoms(symbols))
        atoms.positions = random_structure(len(atoms), periodic=False, seed=seed).coord
        atoms.info["dft"], atoms.arrays["forces"] = -1.0 * seed, np.ones((len(atoms), 3))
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
