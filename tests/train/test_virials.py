"""The unit, sign and shear order of virials: the bound on stresses, and the comparison with the forces."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from inputs import dptrain_command, load_input, train, whole_input
from models import model_section
from systems import write_system

from dptrain.train.datasets import open_systems

GPA = 160.21766208
FULL = [0, 5, 4, 5, 1, 3, 4, 3, 2]


@cache
def emt_frames(n_frames=16, lattice="fcc", rattle=0.1, strain=0.03):
    """Atoms, forces and the stress in Voigt order, from a potential that is no pair potential."""
    rng, frames = np.random.default_rng(0), []
    for _ in range(n_frames):
        atoms = bulk("Cu", lattice, a={"fcc": 3.85, "bcc": 2.85}[lattice], cubic=True)
        if lattice == "fcc":
            atoms.symbols[[1, 3]] = "Ag"
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, strain, (3, 3))), scale_atoms=True)
        atoms.positions += rng.normal(0, rattle, (len(atoms), 3))
        atoms.calc = EMT()
        frames.append((atoms, atoms.get_forces(), atoms.get_stress()))
    return frames


def write_xyz(path, frames, change=lambda stress: stress, mode="w"):
    with Path(path).open(mode) as file:
        for atoms, forces, stress in frames:
            cell, written = (" ".join(map(str, each)) for each in (atoms.cell.array.flat, change(stress)))
            columns = "Properties=species:S:1:pos:R:3:forces:R:3"
            file.write(f'{len(atoms)}\nLattice="{cell}" {columns} energy=0 stress="{written}"\n')
            for symbol, *row in zip(atoms.symbols, *atoms.positions.T, *forces.T, strict=True):
                file.write(f"{symbol} {' '.join(map(str, row))}\n")


def input_for(systems, **keys):
    config = whole_input(systems, model_section("se_e2_a") | {"type_map": ["Cu", "Ag", "Au"]}, numb_steps=2)
    del config["training"]["validation_data"]
    config["training"]["training_data"] |= keys
    return config


def check(config, status=0):
    Path("input.json").write_text(json.dumps(config))
    return dptrain_command("check", "input.json", status=status)


def advice(text, after):
    """The keys on the line that follows some words."""
    return json.loads("{" + re.search(rf'{after}.*\n[^"]*(".*)', text)[1] + "}")


def virials_read():
    systems = open_systems(load_input(Path("input.json"))[0])[1]
    return np.array([frame.labels["virial"] for system in systems for frame in system.all_frames()])


def true_virials(frames):
    return np.array([-atoms.get_volume() * stress[FULL].reshape(3, 3) for atoms, _, stress in frames])


MISTAKES = {
    "sign": (lambda stress: -stress, {"virial_sign": "opposite"}),
    "VASP's order": (lambda stress: stress[[0, 1, 2, 5, 3, 4]], {"shear_order": "xy yz xz"}),
    "LAMMPS's order": (lambda stress: stress[[0, 1, 2, 5, 4, 3]], {"shear_order": "xy xz yz"}),
    "both": (
        lambda stress: -stress[[0, 1, 2, 4, 5, 3]],
        {"virial_sign": "opposite", "shear_order": "xz xy yz"},
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_wrong_virials_stop_the_run_and_the_advice_gives_the_true_ones(scratch, mistake):
    change, keys = MISTAKES[mistake]
    write_xyz("data.xyz", emt_frames(), change)
    text = train(input_for(["data.xyz"]), status=1)
    assert advice(text, "To correct them") == keys
    assert not list(scratch.glob("model.ckpt*"))

    check(input_for(["data.xyz"], **advice(text, "If they are right")))
    train(input_for(["data.xyz"], **keys))
    np.testing.assert_allclose(virials_read(), true_virials(emt_frames()), atol=1e-12)


def test_a_wrong_correction_is_corrected(scratch):
    write_xyz("data.xyz", emt_frames(), MISTAKES["VASP's order"][0])
    text = check(input_for(["data.xyz"], shear_order="zx, xy, yz", virial_sign="opposite"), status=1)
    assert advice(text, "To correct them") == {"virial_sign": "as_given", "shear_order": "xy yz xz"}


def test_the_advice_leaves_the_sound_files_alone(scratch):
    write_xyz("sound.xyz", emt_frames())
    write_xyz("too few.xyz", emt_frames()[:2])
    write_xyz("wrong.xyz", emt_frames(), lambda stress: -stress)
    systems = ["sound.xyz", "too few.xyz", "wrong.xyz"]
    keys = advice(check(input_for(systems), status=1), "To correct them")
    assert keys == {"virial_sign": {"wrong.xyz": "opposite"}}
    check(input_for(systems, **keys))
    frames = [*emt_frames(), *emt_frames()[:2], *emt_frames()]
    np.testing.assert_allclose(virials_read(), true_virials(frames), atol=1e-12)


def test_many_small_systems_are_judged_together(scratch):
    for number, (atoms, forces, _) in enumerate(emt_frames()):
        write_system(
            f"data/{number}",
            atype=[0, 1, 0, 1],
            type_map=["Cu", "Ag"],
            coord=[atoms.positions],
            box=atoms.cell.array,
            force=[forces],
            virial=-true_virials(emt_frames())[[number]],
        )
    assert advice(check(input_for(["data"]), status=1), "To correct them") == {"virial_sign": "opposite"}


def write_one_frame_each(folder, frames, change=lambda stress: stress):
    for number, frame in enumerate(frames):
        Path(folder, str(number)).mkdir(parents=True)
        write_xyz(Path(folder, str(number), "frame.xyz"), [frame], change)


def test_small_files_with_the_mistake_of_a_large_one_are_corrected_too(scratch):
    frames = emt_frames(72)
    for name, part in (("big.xyz", frames[:60]), ("small.xyz", frames[60:63]), ("valid.xyz", frames[63:66])):
        write_xyz(name, part, lambda stress: -stress)
    config = input_for(["big.xyz", "small.xyz"], virial_sign={"big.xyz": "opposite"})
    config["training"]["validation_data"] = {"systems": "valid.xyz"}
    text = check(config, status=1)
    assert advice(text, "set in training.training_data") == {"virial_sign": "opposite"}
    assert advice(text, "set in training.validation_data") == {"virial_sign": "opposite"}


@pytest.mark.parametrize("n_sound", [1, 8, 30])
def test_sound_small_files_among_wrong_ones_keep_their_labels(scratch, n_sound):
    frames = emt_frames(72)
    write_one_frame_each("data/old", frames[:30], lambda stress: -stress)
    write_one_frame_each("data/old/sound", frames[30 : 30 + n_sound])
    keys = advice(check(input_for(["data"]), status=1), "To correct them")
    check(input_for(["data"], **keys))
    traces = [
        np.sort(np.trace(each, 0, 1, 2)) for each in (virials_read(), true_virials(frames[: 30 + n_sound]))
    ]
    np.testing.assert_allclose(*traces, atol=1e-12)


def test_a_file_whose_frames_alternate_in_sign_is_refused(scratch):
    for number, frame in enumerate(emt_frames(72)):
        write_xyz("data.xyz", [frame], lambda stress, sign=(-1) ** number: sign * stress, mode="a")
    assert "have the opposite sign" in check(input_for(["data.xyz"]), status=1)


def test_a_file_that_was_joined_from_two_conventions_is_refused(scratch):
    frames = emt_frames(72)
    write_xyz("data.xyz", frames[:48])
    write_xyz("data.xyz", frames[48:], MISTAKES["VASP's order"][0], mode="a")
    assert "frames 48 to 71 of data.xyz have their shear terms" in check(input_for(["data.xyz"]), status=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rattle": 0},  # no forces at all
        {"strain": 0},
        {"n_frames": 40, "lattice": "bcc", "strain": 0},  # a fit to these forces alone has the wrong sign
    ],
    ids=str,
)
def test_correct_virials_pass(scratch, options):
    write_xyz("data.xyz", emt_frames(**options))
    assert "No problems found" in check(input_for(["data.xyz"]))


def test_virials_that_the_loss_does_not_use_are_not_compared(scratch):
    write_xyz("data.xyz", emt_frames(), lambda stress: -stress)
    assert "No problems found" in check(input_for(["data.xyz"]) | {"loss": {}})


def test_stresses_above_the_bound_need_their_unit(scratch):
    write_xyz("data.xyz", emt_frames(), lambda stress: 10 * GPA * stress)
    assert '"stress_unit": "kbar"' in check(input_for(["data.xyz"]), status=1)
    assert "above the bound of 3 eV/Å³" in train(input_for(["data.xyz"]), status=1)
    check(input_for(["data.xyz"], stress_unit="eV/A^3"))
    train(input_for(["data.xyz"], stress_unit="kBar"))
    np.testing.assert_allclose(virials_read(), true_virials(emt_frames()), atol=1e-12)


def test_init_stops_at_the_bound_and_writes_the_flags_into_the_input(scratch):
    write_xyz("data.xyz", emt_frames(), lambda stress: -10 * GPA * stress)
    assert "--stress-unit" in dptrain_command("init", "data.xyz", status=1)
    assert "--stress-unit must be one of" in dptrain_command(
        "init", "data.xyz", "--stress-unit=psi", status=2
    )
    dptrain_command("init", "data.xyz", "--stress-unit", "kbar", "--virial-sign", "opposite")
    assert "No problems found" in dptrain_command("check", "input.yaml")


def test_the_test_command_takes_the_conventions_as_flags(scratch):
    write_xyz("right.xyz", emt_frames())
    write_xyz("vasp.xyz", emt_frames(), lambda stress: -10 * GPA * stress[[0, 1, 2, 5, 3, 4]])
    train(input_for(["right.xyz"]))
    dptrain_command("test", "-m", "model.ckpt.pt", "-s", "right.xyz", "-d", "right")
    flags = ["--stress-unit=kbar", "--virial-sign=opposite", "--shear-order=xy yz xz"]
    dptrain_command("test", "-m", "model.ckpt.pt", "-s", "vasp.xyz", "-d", "vasp", *flags)
    np.testing.assert_allclose(np.loadtxt("vasp.v.out"), np.loadtxt("right.v.out"), atol=1e-9)


def test_gigapascals_below_the_bound_are_found_from_the_forces(scratch):
    frames = [(atoms, 0.03 * forces, 0.03 * stress) for atoms, forces, stress in emt_frames()]
    write_xyz("data.xyz", frames, lambda stress: GPA * stress)
    assert advice(check(input_for(["data.xyz"]), status=1), "To correct them") == {"stress_unit": "GPa"}


def test_the_unit_applies_to_stresses_only_and_survives_packing(scratch):
    write_xyz("stress.xyz", emt_frames(), lambda stress: GPA * stress)
    write_xyz("virial.xyz", [(atoms, f, -atoms.get_volume() * stress) for atoms, f, stress in emt_frames()])
    Path("virial.xyz").write_text(Path("virial.xyz").read_text().replace("stress=", "virial="))
    dptrain_command("pack", "stress.xyz", "virial.xyz", "-o", "both.hdf5")
    check(input_for(["both.hdf5"], stress_unit="GPa"))
    np.testing.assert_allclose(virials_read(), true_virials(2 * emt_frames()), atol=1e-12)
    assert "no frame has a stress from" in check(input_for(["virial.xyz"], stress_unit="GPa"), status=1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stress_unit": "psi"}, "one of eV/Å^3, GPa, kbar"),
        ({"shear_order": "xy xy yz"}, "the three shear terms"),
        ({"virial_sign": {"other.xyz": "opposite"}}, "other.xyz, which holds none of the systems"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(scratch, keys, message):
    write_xyz("data.xyz", emt_frames())
    assert message in check(input_for(["data.xyz"], **keys), status=1)


def test_a_run_goes_on_after_a_confirmation_but_not_after_a_correction(scratch):
    write_xyz("data.xyz", emt_frames()[:3])
    train(input_for(["data.xyz"]))
    assert "is finished" in train(input_for(["data.xyz"], stress_unit="eV/Å³", virial_sign="as_given"))
    assert "other frames or labels" in train(input_for(["data.xyz"], virial_sign="opposite"), status=1)


def test_one_changed_label_is_noticed_on_a_rerun(scratch):
    frames = list(emt_frames())
    write_xyz("data.xyz", frames)
    train(input_for(["data.xyz"]))
    atoms, forces, stress = frames[3]
    frames[3] = atoms, forces * 1.001, stress
    write_xyz("data.xyz", frames)
    assert "other frames or labels" in train(input_for(["data.xyz"]), status=1)
    train(input_for(["data.xyz"]), "--restart", "model.ckpt")
