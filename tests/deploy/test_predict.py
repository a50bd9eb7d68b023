"""`predict` and `eval-desc`. ASE and dpdata read what they write."""

import subprocess
import sys
from pathlib import Path

import ase.io
import dpdata
import numpy as np
import pytest
from ase import Atoms
from inputs import dptrain_command, save_model, write_labelled
from models import TYPE_MAP, random_structure
from systems import write_system

import dptrain
from dptrain.data.find import find_systems
from dptrain.data.system import Needs
from dptrain.deploy import workload
from dptrain.deploy.writers import file_names


@pytest.fixture
def model(scratch):
    return dptrain.load(save_model())


def atoms_of(symbols, seed, pbc=True):
    structure = random_structure(len(symbols), periodic=True, seed=seed)
    return Atoms(symbols, structure.coord, cell=structure.box, pbc=pbc)


def expected(model, atoms, **keys):
    atype = [TYPE_MAP.index(symbol) for symbol in atoms.symbols]
    box = None
    if atoms.pbc.any():  # a long vector stands in for one that does not repeat
        box = atoms.cell[:] * np.where(atoms.pbc, 1, 10)[:, None]
    return model.predict(atoms.positions, atype, box, descriptor=True, atom_virial=True, **keys)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa1_plain", "dpa2", "dpa4c_plain", "dpa3"])
def test_many_frames_get_a_table_and_a_closer_pair_the_exact_form(scratch, monkeypatch, name):
    monkeypatch.setattr(workload, "_ATOMS_FOR_TABLE", 4)
    model = dptrain.load(save_model(name=name))
    usual = atoms_of("OHHC", 0)
    close = usual.copy()
    close.positions[1] = close.positions[0] + [0.2, 0, 0]
    for number, atoms in enumerate([usual, close]):
        ase.io.write("given.xyz", atoms)
        log = dptrain_command("predict", "-s", "given.xyz", "-o", f"out{number}")
        assert ("The table has" in log) == (name != "dpa3")
        force = expected(model, ase.io.read("given.xyz")).force
        error = np.abs(np.load(f"out{number}/set.000/force.npy").reshape(-1, 3) - force).max()
        assert error < 1e-8 * max(np.abs(force).max(), 1)


def test_a_model_with_a_net_for_each_pair_of_many_types_gets_no_table(scratch, monkeypatch):
    monkeypatch.setattr(workload, "_ATOMS_FOR_TABLE", 4)
    ase.io.write("given.xyz", atoms_of("OHHC", 0))
    for more, has_table in ([], True), (["Li", "Be", "B", "F", "Na", "Mg", "Al", "Si"], False):
        save_model(name="dpa2", type_map=TYPE_MAP + more)
        log = dptrain_command("predict", "-s", "given.xyz", "-o", f"out{len(more)}")
        assert ("The table has" in log) == has_table


def test_xyz_keeps_the_order_of_frames_and_has_every_output(model):
    given = [atoms_of("OHHC", 0), atoms_of("H", 1, False), atoms_of("CCHO", 2), atoms_of("HO", 3, (1, 1, 0))]
    ase.io.write("given.xyz", given)
    dptrain_command("predict", "-s", "given.xyz", "-o", "predicted.xyz", "--atomic", "--descriptor")
    written = ase.io.read("predicted.xyz", ":")
    for number, (before, after) in enumerate(zip(ase.io.read("given.xyz", ":"), written, strict=True)):
        assert (list(after.symbols), list(after.pbc)) == (list(before.symbols), list(before.pbc))
        np.testing.assert_array_equal(after.positions, before.positions)
        assert after.info["labels"] == "model-labelled by frozen_model.dp"
        assert after.info["origin"] == f"given.xyz frame {number}"
        out = expected(model, before)
        pairs = [
            (after.get_potential_energy(), out.energy),
            (after.get_forces(), out.force),
            (after.arrays["atom_ener"], out.atom_energy),
            (after.arrays["atom_virial"], out.atom_virial.reshape(-1, 9)),
            (after.arrays["descriptor"], out.descriptor),
        ]
        assert ("virial" in after.info, "stress" in after.calc.results) == (after.pbc.any(), after.pbc.all())
        if after.pbc.any():
            pairs.append((after.info["virial"], out.virial))
        if after.pbc.all():
            pairs.append((after.get_stress(voigt=False), -out.virial / before.get_volume()))
        for found, value in pairs:
            np.testing.assert_allclose(found, value, atol=1e-11)


def test_npy_has_a_system_for_each_composition(model):
    given = [atoms_of("HOH", 0), atoms_of("CH", 1, False), atoms_of("OHH", 2), atoms_of("OOH", 3)]
    ase.io.write("given.traj", given)
    dptrain_command("predict", "-s", "given.traj", "-o", "out", "--descriptor", "-a")
    # Each system's frames, with the order that their atoms must take.
    systems = {
        "given.traj_2-atoms-nopbc": {1: [0, 1]},
        "given.traj_3-atoms_O1H2": {0: [0, 1, 2], 2: [1, 0, 2]},
        "given.traj_3-atoms_O2H1": {3: [0, 1, 2]},
    }
    assert sorted(path.name for path in Path("out").iterdir()) == list(systems)
    for name, frames in systems.items():
        data = dpdata.LabeledSystem(f"out/{name}", fmt="deepmd/npy")
        assert np.load(f"out/{name}/set.000/source_frame.npy").tolist() == list(frames)
        assert Path(f"out/{name}/labels.txt").read_text().startswith("model-labelled by frozen_model.dp")
        for row, (number, order) in enumerate(frames.items()):
            out = expected(model, atoms := given[number][order])
            assert [data["atom_names"][kind] for kind in data["atom_types"]] == list(atoms.symbols)
            assert data.nopbc != atoms.pbc.any() == data.has_virial()
            np.testing.assert_array_equal(data["coords"][row], atoms.positions)
            np.testing.assert_allclose(data["energies"][row], out.energy)
            np.testing.assert_allclose(data["forces"][row], out.force, atol=1e-11)
            for file, value in {"descriptor": out.descriptor, "atom_ener": out.atom_energy}.items():
                np.testing.assert_allclose(np.load(f"out/{name}/set.000/{file}.npy")[row], value, atol=1e-11)


@pytest.mark.parametrize("output", ["out.extxyz", "new/data.000"])
def test_the_output_is_data_with_parameters_on_which_the_model_has_no_error(scratch, output):
    save_model(name="dpa1_concat", fitting={"numb_fparam": 2, "numb_aparam": 1})
    write_labelled("data", 5, 70, periodic=True, labels=["fparam", "aparam", "energy"])
    np.save("data/set.000/energy.npy", np.full(70, np.nan))  # labels that are replaced need not be sound
    np.save("data/set.000/force.npy", np.zeros(4))
    dptrain_command("predict", "-s", "data", "-o", output, "-a")
    assert "xyz" in output or Path(output, "type.raw").is_file()
    text = dptrain_command("test", "-s", output, "-a").partition("number of systems")[2]
    errors = [float(line.split()[-2]) for line in text.splitlines()[1:]]
    assert len(errors) == 14 and max(errors) < 1e-12


def test_a_name_cannot_add_keys_or_lines_to_xyz(model):
    name = "a\" energy=5 b='\\\n%水"
    write_labelled(name, 3, 1, periodic=True)
    dptrain_command("predict", "-s", name, "-o", "predicted.xyz", "-m", save_model(f"{name}.dp"))
    atoms = ase.io.read("predicted.xyz")
    assert atoms.info.keys() == {"virial", "labels", "origin"}
    assert atoms.info["origin"] == "a%22 energy%3D5 b%3D%27%5C%0A%25水 frame 0"
    energy = pytest.approx(expected(model, atoms).energy)
    assert atoms.get_potential_energy() == energy
    assert next(iter(dpdata.MultiSystems.from_file("predicted.xyz", "extxyz")))["energies"][0] == energy
    assert find_systems(["predicted.xyz"], Needs(TYPE_MAP))[0].frames([0])[0].labels["energy"] == energy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "given.xyz"], "given.xyz exists"),
        (["-o", "."], ". exists"),
        (["-o", "out.traj"], "predict writes .xyz"),
        (["-o", "out"], "frame 1 is periodic in some directions only"),
        (["-s", "odd", "-m", "odd.dp"], 'has the type "OW", and XYZ takes only'),
    ],
)
def test_a_refusal_leaves_nothing_behind(model, arguments, message):
    ase.io.write("given.xyz", [atoms_of("OH", 0), atoms_of("OH", 1, (1, 1, 0))])
    save_model("odd.dp", type_map=["OW", "H", "C"])
    write_system("odd", atype=[0], coord=np.zeros((1, 1, 3)))
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert message in dptrain_command("predict", "-s", "given.xyz", "-o", "new.xyz", *arguments, status=1)
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


def test_eval_desc_keeps_systems_of_one_name_apart_and_marks_padding(scratch):
    model = dptrain.load(save_model(name="dpa1_concat", fitting={"numb_fparam": 1}))
    coord = np.stack([random_structure(3, periodic=False, seed=seed).coord for seed in (0, 1)])
    shared = {"coord": coord, "type_map": TYPE_MAP, "fparam": [[1.0], [2.0]]}
    write_system("data/train/water", atype=[1, 0, 1], **shared)
    write_system("data/valid/water", atype=[2, 0, 1], **shared)
    write_system("data/mixed", atype=[0, 0, 0], real_atom_types=[[0, 1, 2], [2, -1, 1]], **shared)
    dptrain_command("eval-desc", "-s", "data")

    def descriptor(coord, atype):
        return model.predict(coord, atype, fparam=[1.0], descriptor=True).descriptor

    for name, atype in {"train_water": [1, 0, 1], "valid_water": [2, 0, 1]}.items():
        np.testing.assert_allclose(
            np.load(f"desc/{name}.npy"), descriptor(coord, atype), atol=1e-12, strict=True
        )
    padded = np.load("desc/mixed.npy")[1]
    np.testing.assert_allclose(padded[:2], descriptor(coord[1, ::2], [2, 1]), atol=1e-12)
    assert np.isnan(padded[2]).all()
    assert "Replaced desc/mixed.npy" in dptrain_command("eval-desc", "-s", "data/mixed", "--dtype", "fp32")
    assert np.load("desc/mixed.npy").dtype == np.float32


def test_file_names_differ_and_stay_in_their_folder(scratch):
    systems = ["x/a/w", "y/a/w", "b/w", "d.h5#/g", "e.h5#/g", "twice", "twice", ".", "d.h5#/..", "a\nb"]
    names = file_names(systems)
    assert names[:5] == ["x_a_w", "y_a_w", "b_w", "d.h5_g", "e.h5_g"]
    assert len(set(names)) == len(systems)
    assert all(name.isprintable() and Path(name).name == name != ".." for name in names)


def test_old_labels_that_disagree_do_not_matter_and_pt_finds_a_dp(scratch):
    Path("given.xyz").write_text("2\nenergy=-3 free_energy=-3.1\nO 0 0 0\nH 1 0 0\n")
    save_model()
    dptrain_command("--pt", "predict", "-s", "given.xyz", "-o", "new.xyz")
    assert ase.io.read("new.xyz").get_potential_energy() not in (-3, -3.1)


@pytest.mark.parametrize(("name", "options"), [("se_e2_a", {}), ("dpa3", {"activation": "silut"})])
def test_a_command_that_compiles_nothing_does_not_import_dynamo(scratch, name, options):
    """That import takes as long as torch's own."""
    save_model(name=name, **options)
    write_labelled("data", 8, 2, periodic=True)
    code = (
        "import sys; from dptrain.deploy import workload; from dptrain.cli.main import main; "
        "workload._ATOMS_FOR_TABLE = 1; main(['predict', '-s', 'data', '-o', 'new'], standalone_mode=False); "
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path("new").exists()
