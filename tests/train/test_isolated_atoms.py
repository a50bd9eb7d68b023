"""Isolated atoms in the data fix the energies of their elements, and the log says when nothing does."""

import json
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, train, whole_input, write_labelled
from models import TYPE_MAP, model_section
from systems import write_system

import dptrain

UNDETERMINED = "cannot fix the energies of"


def write_atom(path, kind, energies, side=None):
    coord = np.zeros((len(energies), 1, 3))
    box = None if side is None else side * np.eye(3)
    keys = {"type_map": TYPE_MAP, "energy": np.array(energies)}
    return str(write_system(path, atype=np.array([kind]), coord=coord, box=box, **keys))


def lone_energies():
    return dptrain.load("model.ckpt.pt").predict(np.zeros((3, 1, 3)), [[0], [1], [2]]).energy


@pytest.mark.parametrize("name", ["se_e2_a", "dpa2", "dpa4_preset", "dpa4c_plain"])
def test_isolated_atoms_hold_exactly_also_in_a_later_job(name, systems, scratch):
    # The second atom sits in a large cell, and the third in a crystal.
    atoms = [
        write_atom("O", 0, [-4.25]),
        write_atom("H", 1, [-9.5, -9.5], 20),
        write_atom("C", 2, [-16.0], 3),
    ]
    config = whole_input([*systems, *atoms], model_section(name, repulsive_core=True), numb_steps=3)
    assert "isolated atoms: O -4.25 eV, H -9.5 eV." in train(config)
    config["training"]["numb_steps"] = 5
    assert "lone_atom_energies is" not in train(config)
    np.testing.assert_allclose(lone_energies()[:2], [-4.25, -9.5], rtol=0, atol=1e-12)
    assert abs(lone_energies()[2] + 16) > 1e-3


def test_an_isolated_atom_that_is_held_out_holds_too(scratch):
    systems = [write_labelled("cell", 8, 2, periodic=True), write_atom("O", 0, [-4.25])]
    for seed in range(20):
        config = whole_input(systems, numb_steps=1, validation_fraction=0.3, validation_data={})
        config["training"] |= {"validation_seed": seed, "save_ckpt": f"{seed}.ckpt"}
        output = train(config)
        assert "O -4.25 eV" in output
        if "Training data: 1 system" in output:
            return
    pytest.fail("no seed holds the atom out")


def test_the_input_comes_first_and_atoms_that_disagree_are_not_held(systems, scratch):
    config = whole_input([*systems, write_atom("O", 0, [-4.25, -5.0])], numb_steps=1)
    Path("input.json").write_text(json.dumps(config))
    assert "isolated O atoms from -5 to -4.25 eV" in dptrain_command("check", "input.json")
    config["model"]["fitting_net"]["atom_ener"] = [-3.0, None, None]
    train(config)
    assert lone_energies()[0] == pytest.approx(-3.0, abs=1e-12)
    del config["model"]["fitting_net"]["atom_ener"]
    assert "the energies of lone atoms that the run holds" in train(config, status=1)


@pytest.mark.parametrize(("lone", "names"), [([], "O, H, C,"), ([0], "H, C,"), ([0, 2], None)])
def test_the_log_names_the_elements_that_the_compositions_leave_open(lone, names, scratch):
    atoms = [write_atom(f"atom{kind}", kind, [-1.0]) for kind in lone]
    output = train(whole_input([write_labelled("cell", 20, 2, periodic=True), *atoms], numb_steps=0))
    for text in (output, dptrain_command("check", "input.json")):
        assert f"{UNDETERMINED} {names}" in text if names else UNDETERMINED not in text
