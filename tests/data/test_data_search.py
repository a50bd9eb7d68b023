"""What a search of a folder takes for reference data, and what it says of the rest."""

import gzip
import json
import re
from pathlib import Path

import ase.io
import dft_outputs as made
import numpy as np
import pytest
from inputs import dptrain_command, load_input, whole_input
from models import TYPE_MAP
from paths import STORED
from systems import write_system

from dptrain.ase import Calculator
from dptrain.data.find import find_systems
from dptrain.data.system import Needs

MODEL = STORED / "format-1/se_e2_a_one_side/frozen_model.dp"
XYZ = "2\nProperties=species:S:1:pos:R:3:forces:R:3 energy=-7.0\nO 0 0 0 1 0 0\nH 1 0 0 -1 0 0\n"

pytestmark = pytest.mark.usefixtures("scratch")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def frames_of(path, patterns=None):
    """The number of frames that each file gives."""
    return {system.name: system.n_frames for system in find_systems([path], Needs(TYPE_MAP), patterns)}


def log_of(path):
    Path("input.json").write_text(json.dumps(whole_input([path], validation_data=None)))
    return dptrain_command("check", "input.json")


@pytest.mark.parametrize("entry", ["data", "data/*"])
def test_each_calculation_is_read_once_and_the_rest_is_named(entry):
    taken = {
        "data/OUTCAR": made.outcar("c"),
        "data/OUTCAR.600K": made.outcar("cc"),
        "data/OUTCAR.relax.gz": made.outcar("ccc"),
        "data/a.xyz": XYZ,
        "data/b.xyz.gz": XYZ,
        "data/run/vasprun.xml.1.gz": made.vasprun("c"),
    }
    named = {
        "data/OUTCAR.last": made.outcar("c"),
        "data/OUTCAR.bak": made.outcar("cu"),
        "data/a.xyz.gz": XYZ,
        "data/a.xyz~": XYZ,
        "data/more.db": "SQLite",
        "data/run/OUTCAR.1": made.outcar("c"),
        "data/run/vaspout.h5": "HDF",
    }
    unnamed = {"data/outcar_to_xyz.py": "pass", "data/slurm-1.out": "done", "data/._a.xyz": "\0"}
    write(taken | named | unnamed | {"data/run/.ipynb_checkpoints/a-checkpoint.xyz": XYZ})
    assert list(frames_of(entry)) == list(taken)
    passed_over = re.findall(
        r"data/\S+(?=[,.](?:\s|$))", "\n".join(re.findall("Passed over.*", log_of(entry)))
    )
    assert sorted(passed_over) == sorted([*named, "data/run/.ipynb_checkpoints"])


def test_dft_output_beside_a_system_is_named():
    write_system("data/water", atype=[0, 1, 1], coord=made.POSITIONS, energy=np.zeros(3), type_map=TYPE_MAP)
    write({"data/qe/01.out": "     Program PWSCF v.7.2 starts", "data/qe/slurm-1.out": "done"})
    assert "which are read only if named: data/qe/01.out." in dptrain_command("pack", "data", "-o", "a.h5")


@pytest.mark.parametrize(
    ("n_complete", "taken"), [(0, "data/OUTCAR"), (1, "data/OUTCAR"), (3, "data/vasprun.xml")]
)
def test_an_outcar_is_taken_if_the_vasprun_is_cut_short_before_its_last_step(n_complete, taken):
    steps = made.vasprun("ccc").split("</calculation>")[:n_complete]
    write({"data/vasprun.xml": "".join(f"{step}</calculation>" for step in steps)})
    write({"data/OUTCAR": made.outcar("ccc")})
    assert frames_of("data") == {taken: 3}


def test_a_search_says_how_to_read_an_outcar_that_joins_several_runs():
    write({"data/OUTCAR": made.outcar("ccc") + made.outcar("c"), "data/vasprun.xml": made.vasprun("c")})
    assert "(name an OUTCAR that joins several runs): data/OUTCAR." in log_of("data")
    assert frames_of("data/OUTCAR") == {"data/OUTCAR": 4}


def test_what_a_search_passes_over_is_read_if_asked_for():
    write({".old/a.xyz": XYZ, "OUTCAR": made.outcar("c"), "vasprun.xml": made.vasprun("c")})
    write({"OUTCAR.bak": made.outcar("cc")})
    assert frames_of(".") == {"vasprun.xml": 1}
    assert frames_of(".", ["OUTCAR"]) == {"OUTCAR": 1}
    assert frames_of(".old") == {".old/a.xyz": 1}
    assert frames_of("OUTCAR.bak") == {"OUTCAR.bak": 2}


@pytest.mark.parametrize("output", ["pred.xyz", "pred", "pred.hdf5"])
def test_predictions_are_reference_data_only_on_purpose(output):
    write({"data/dft.xyz": XYZ * 3})
    if output == "pred.hdf5":
        dptrain_command("predict", "-m", MODEL, "-s", "data", "-o", "first.xyz")
        dptrain_command("pack", "first.xyz", "-o", "first.hdf5")
        dptrain_command("pack", "first.hdf5", "-o", "data/pred.hdf5")
    else:
        dptrain_command("predict", "-m", MODEL, "-s", "data", "-o", f"data/{output}")
    assert frames_of("data") == frames_of("data/*") == {"data/dft.xyz": 3}
    assert f"Left out model-labelled frames, which dptrain predicted: data/{output} (3 of 3" in log_of("data")
    assert frames_of(f"data/{output}") == {f"data/{output}": 3}
    assert len(find_systems(["data"], Needs(TYPE_MAP, labels=False))) == 2

    Path("data/dft.xyz").unlink()
    assert frames_of("data") == {f"data/{output}": 3}
    assert "count as reference data" in log_of("data")


def test_init_leaves_out_the_predictions_that_a_shell_s_glob_names():
    write({"dft.xyz": XYZ * 3})
    dptrain_command("predict", "-m", MODEL, "-s", "dft.xyz", "-o", "pred.xyz")
    output = dptrain_command("init", "dft.xyz", "pred.xyz")
    assert "predicted: pred.xyz. To train on it too" in output and "count as reference" not in output
    assert "on 3 frames" in output
    assert load_input(Path("input.yaml"))[0].training.training_data.systems == ["dft.xyz"]
    assert "count as reference data" in dptrain_command("init", "pred.xyz", "-o", "distil.yaml")


def test_only_the_predicted_frames_of_a_joined_file_are_left_out():
    write({"dft.xyz": XYZ})
    dptrain_command("predict", "-m", MODEL, "-s", "dft.xyz", "-o", "pred.xyz")
    write({"data/all.xyz": XYZ + Path("pred.xyz").read_text() + XYZ})
    (system,) = find_systems(["data"], Needs(TYPE_MAP))
    assert [(frame.source[1], frame.labels["energy"]) for frame in system.all_frames()] == [(0, -7), (2, -7)]


def test_labels_that_were_added_to_a_prediction_are_reference_data():
    write({"dft.xyz": XYZ, "data/a.xyz": XYZ.replace("energy", "dft_energy")})
    dptrain_command("predict", "-m", MODEL, "-s", "dft.xyz", "-o", "pred.xyz")
    atoms = ase.io.read("pred.xyz")
    atoms.info["dft_energy"] = -8.0
    ase.io.write("data/b.xyz", atoms)
    systems = find_systems(["data"], Needs(TYPE_MAP), None, {"energy": "dft_energy"})
    assert [system.frames([0])[0].labels["energy"] for system in systems] == [-7, -8]


@pytest.mark.parametrize("keys", ["free_energy,energy", "dft_energy", "dft_energy,energy"])
def test_no_choice_of_keys_turns_predictions_into_reference_data(keys):
    write({"data/a.xyz": XYZ.replace("energy=-7.0", "dft_energy=-7.0 free_energy=-7.0")})
    dptrain_command("predict", "-m", MODEL, "-s", "data", "-o", "data/pred.xyz")
    systems = find_systems(["data"], Needs(TYPE_MAP), None, {"energy": keys})
    assert [system.name for system in systems] == ["data/a.xyz"]


def test_a_trajectory_of_our_calculator_is_no_reference_data():
    write({"data/dft.xyz": XYZ})
    atoms = ase.io.read("data/dft.xyz")
    atoms.calc = Calculator(MODEL)
    atoms.get_forces()
    ase.io.write("data/md.traj", atoms)
    assert list(frames_of("data")) == ["data/dft.xyz"]


def test_a_type_map_may_repeat_names():
    coord = made.POSITIONS
    write_system("data", atype=np.array([2, 1, 0]), coord=coord, type_map=["H", "O", "H"], energy=np.zeros(3))
    Path("data/nopbc").touch()
    dptrain_command("pack", "data", "-o", "packed.hdf5")
    for path in ("data", "packed.hdf5"):
        (system,) = find_systems([path], Needs(["O", "H"]))
        assert system.frames([0])[0].structure.atype.tolist() == [1, 0, 1]
