"""Every format gives the same frames, from files that dpdata and ASE write, as people really save them."""

import json
import re
import shutil
from pathlib import Path

import ase
import ase.io
import dpdata
import h5py
import lmdb
import msgpack
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from inputs import assert_same_run, dptrain_command, enter, train, whole_input
from models import TYPE_MAP, random_structure
from paths import STORED
from systems import write_system

from dptrain.data import find
from dptrain.data.find import find_systems
from dptrain.data.readers import converted
from dptrain.data.readers import lmdb as lmdb_reader
from dptrain.data.system import Needs
from dptrain.errors import UserError

MODEL = STORED / "format-1/se_e2_a_one_side/frozen_model.dp"
ASE_SAMPLES = Path(ase.__file__).parent / "test/testdata/vasp"
NEEDS = Needs(TYPE_MAP)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def arrays_of(n_atoms, n_frames):
    """Few enough digits that text holds them exactly. The cell is skewed and left-handed."""
    rng = np.random.default_rng(n_atoms)
    structure = random_structure(n_atoms, periodic=True, seed=n_atoms)
    virial = rng.normal(size=(n_frames, 3, 3))
    arrays = {
        "coord": structure.coord + rng.normal(0, 0.1, (n_frames, n_atoms, 3)) + structure.box[0],
        "box": np.tile((structure.box + np.diag([0.3, 0.4], 1)) * [[1], [1], [-1]], (n_frames, 1, 1)),
        "energy": rng.normal(size=n_frames),
        "force": rng.normal(size=(n_frames, n_atoms, 3)),
        "virial": virial + virial.mT,
    }
    # Sorted by type, as some of dpdata's writers would sort them.
    return {"atype": np.sort(np.arange(n_atoms) % 3)} | {
        name: values.round(5) for name, values in arrays.items()
    }


SYSTEMS = {"a": arrays_of(5, 4), "b": arrays_of(7, 3)}


def as_atoms(style):
    for data in SYSTEMS.values():
        for coord, box, energy, force, virial in zip(*list(data.values())[1:], strict=True):
            atoms = ase.Atoms([TYPE_MAP[t] for t in data["atype"]], coord, cell=box, pbc=True)
            stress = -virial / atoms.get_volume()
            if style == "ase":
                voigt = stress.ravel()[[0, 4, 8, 5, 2, 1]]
                atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=force, stress=voigt)
            else:
                tensors = {"REF_stress": stress.ravel()[[0, 4, 8, 5, 2, 1]], "REF_virials": virial}
                atoms.info = {"REF_energy": energy, style: tensors[style]}
                atoms.arrays["REF_forces"] = force
            yield atoms


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    """The paths of the same frames in each format."""
    root = tmp_path_factory.mktemp("formats") / "données brutes"
    loaded = {}
    for name, data in SYSTEMS.items():
        write_system(root / "npy" / name, type_map=TYPE_MAP, **data)
        loaded[name] = system = dpdata.LabeledSystem(str(root / "npy" / name), fmt="deepmd/npy")
        system.to("deepmd/raw", str(root / "raw" / name))
        system.to("deepmd/npy", str(root / "sets" / name), set_size=2, prec=np.float64)
        system.to("extxyz", str(root / f"dpdata-{name}.xyz"))
    both = dpdata.MultiSystems(*loaded.values())
    with h5py.File(root / "all.hdf5", "w") as file:
        for name, system in loaded.items():
            system.to("deepmd/hdf5", file.create_group(f"deep/{name}"), set_size=3, comp_prec=np.float64)
    both.to("deepmd/npy/mixed", str(root / "mixed"), prec=np.float64)
    both.to("deepmd/npy/mixed", str(root / "padded"), atom_numb_pad=8, prec=np.float64)
    both.to("deepmd/lmdb", str(root / "all.lmdb"))
    for style in ("ase", "REF_stress", "REF_virials"):
        ase.io.write(root / f"{style}.xyz", list(as_atoms(style)))
    fixed = list(as_atoms("ase"))
    fixed[0].set_constraint(FixAtoms([0]))
    ase.io.write(root / "all@1.traj", fixed)
    dptrain_command("pack", root / "raw/a", root / "all.hdf5#/deep/b", "-o", root / "packed.hdf5")
    dptrain_command("pack", root / "ase.xyz", "-o", root / "packed-xyz.h5")
    return root


SAME_GROUPING = [
    *("raw", "sets", "mixed", "all.hdf5", "all.hdf5#/deep", "all.lmdb", "dpdata-*.xyz", "ase.xyz"),
    *("REF_stress.xyz", "REF_virials.xyz", "all@1.traj", "packed.hdf5", "packed-xyz.h5"),
]


def read(path, needs=NEEDS, **keys):
    return [frame for system in find_systems([str(path)], needs, None, keys) for frame in system.all_frames()]


def assert_original(frames, names="ab"):
    expected = [(SYSTEMS[name], k) for name in names for k in range(len(SYSTEMS[name]["energy"]))]
    for frame, (data, k) in zip(frames, expected, strict=True):
        np.testing.assert_array_equal(frame.structure.atype, data["atype"], strict=True)
        values = {"coord": frame.structure.coord, "box": frame.structure.box, **frame.labels}
        assert values.keys() == data.keys() - {"atype"}
        for name, value in values.items():
            np.testing.assert_allclose(value, np.array(data[name][k]), atol=1e-10, strict=True)


def totals(path, *options, model=MODEL):
    return (
        dptrain_command("test", "-m", model, "-s", path, *options)
        .split("number of systems")[1]
        .split("\n", 1)[1]
    )


@pytest.mark.parametrize("name", [*SAME_GROUPING, "padded"])
def test_every_format_gives_the_same_frames_and_errors(formats, name):
    assert_original(read(formats / name))
    assert "Stress RMSE" in (errors := totals(formats / name))
    assert errors == totals(formats / "npy")


@pytest.mark.parametrize("batch_size", [2, "atoms:15"])
def test_every_format_gives_the_same_training(formats, scratch, batch_size):
    for number, name in enumerate(
        ["npy", "raw", "mixed", "all.hdf5", "all.lmdb", "REF_virials.xyz", "packed.hdf5"]
    ):
        enter(scratch / str(number))
        data = {"systems": str(formats / name), "batch_size": batch_size}
        train(
            whole_input([], training_data=data, validation_data=None, validation_fraction=0.3, numb_steps=4)
        )
        assert_same_run(".", "../0")


@pytest.mark.parametrize("name", ["npy", "mixed", "padded", "all.hdf5", "molecules with parameters"])
def test_deepmd_kit_layouts_survive_packing(formats, name, tmp_path):
    path = formats / name
    needs = NEEDS
    if name == "molecules with parameters":
        parameters = {"fparam": np.arange(8.0).reshape(4, 2), "aparam": np.arange(60.0).reshape(4, 5, 3)}
        path = write_system(tmp_path / name, **SYSTEMS["a"] | parameters | {"box": None})
        needs = Needs(TYPE_MAP, numb_fparam=2, numb_aparam=3)
    dptrain_command("pack", path, "-o", tmp_path / "packed.hdf5")
    for first, second in zip(read(path, needs), read(tmp_path / "packed.hdf5", needs), strict=True):
        np.testing.assert_equal(
            vars(first.structure) | {"origin": ""}, vars(second.structure) | {"origin": ""}
        )
        np.testing.assert_equal(first.labels, second.labels)


AS_SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "spaces at the ends": lambda text: "  " + text.replace("\n", " \n  "),
}
RAW = AS_SAVED | {
    "comments": lambda text: "# written by hand\n" + text,
    "one line": lambda text: text.replace("\n", " "),
    "one column": lambda text: "\n".join(text.split()),
}
XYZ = AS_SAVED | {
    "other case": lambda text: (
        text.replace("Lattice", "lattice").replace("Prop", "prop").replace("ener", "Ener")
    ),
    "an empty value": lambda text: text.replace(" energy=", " name= energy=").replace(
        " stress", ' a="" stress'
    ),
    "keys repeated": lambda text: re.sub(r' (energy=\S+|pbc=".*?")', r" \1 \1", text),
    "no pbc": lambda text: text.replace('pbc="T T T"', ""),
    "force": lambda text: text.replace("forces", "force"),
    "spaced keys": lambda text: text.replace("=", " = "),
    "six stresses": lambda text: re.sub(
        r'stress="(.*?)"', lambda m: 'stress="{0} {4} {8} {5} {2} {1}"'.format(*m[1].split()), text
    ),
    "an equal free energy": lambda text: re.sub(r" energy=(\S+)", r" energy=\1 free_energy=\1", text),
}


def edited(original, copy, change):
    copy.write_bytes(change(original.read_text()).encode())
    return copy


@pytest.mark.parametrize("variation", RAW)
def test_raw_files_as_people_save_them(formats, tmp_path, variation):
    for path in (formats / "raw/a").iterdir():
        edited(path, tmp_path / path.name, RAW[variation])
    assert_original(read(tmp_path), "a")


@pytest.mark.parametrize("variation", XYZ)
def test_xyz_files_as_people_save_them(formats, tmp_path, variation):
    assert_original(read(edited(formats / "ase.xyz", tmp_path / "a.xyz", XYZ[variation])))


def text(change):
    return lambda path: edited(path, path, change)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])


def in_hdf5(name, value):
    def change(path):
        with h5py.File(path, "r+") as file:
            del file[name]
            file[name] = value

    return change


def unfilled(path):
    with h5py.File(path, "r+") as file:
        file["deep/b/set.000"].create_dataset("atom_ener.npy", (3, 7), "f8")


def half_filled(path):
    with h5py.File(path, "r+") as file:
        file["deep/b/set.000"].create_dataset("atom_ener.npy", (3, 7), "f8", chunks=(1, 7))[:2] = 1


def in_lmdb(change):
    def edit(path):
        with lmdb.open(str(path.parent)) as database, database.begin(write=True) as transaction:
            frame = msgpack.unpackb(transaction.pop(b"000000000005"))
            if change is not None:
                transaction.put(b"000000000005", msgpack.packb(frame | change))

    return edit


def encoded(values):
    return {"type": "float64", "shape": [len(values)], "data": np.array(values, float).tobytes()}


FORCE = "deep/b/set.000/force.npy"
FAULTS = [
    ("raw/a/force.raw", cut, r"force\.raw, line 3"),
    ("raw/a/force.raw", text(lambda t: ""), r"force\.raw is empty"),
    ("raw/a/energy.raw", text(lambda t: "1\n2\n3\n"), r"energy\.raw has shape \(3, 1\).*4 frames"),
    ("raw/a/energy.raw", text(lambda t: "1\n\n2,5\n3\n4"), r"energy\.raw, line 3.*2,5"),
    ("raw/a/energy.raw", text(lambda t: "1\n2\nNaN\n4"), r"energy\.raw: frame 2 holds nan"),
    ("raw/a/box.raw", Path.unlink, r"box\.raw is missing"),
    ("raw/a/type.raw", Path.unlink, r"type\.raw is missing"),
    ("mixed/5/set.*/real_atom_types.npy", lambda p: np.save(p, np.full((4, 5), 3)), "frame 0 has type 3"),
    ("mixed/5/set.*/real_atom_types.npy", lambda p: np.save(p, np.full((4, 5), -1)), "frame 0 has no atoms"),
    ("all.hdf5", cut, "cut short"),
    (
        "all.hdf5",
        in_hdf5(FORCE, np.full((3, 21), np.inf)),
        r"#/deep/b/set\.000/force\.npy: frame 0 holds inf",
    ),
    ("all.hdf5", in_hdf5(FORCE, np.zeros((2, 21))), r"force\.npy has shape \(2, 21\)"),
    ("all.hdf5", in_hdf5(FORCE, h5py.ExternalLink("other.hdf5", "force")), "not followed"),
    ("all.hdf5", in_hdf5("deep/b/type_map.raw", [b"O", b"H", b"Na"]), "names Na"),
    ("all.hdf5", unfilled, "never filled"),
    ("all.hdf5", half_filled, "only in part"),
    ("packed.hdf5", in_hdf5("system_atoms", [0, 7]), "index does not fit"),
    ("packed.hdf5", cut, "cut short"),
    ("packed.hdf5", in_hdf5("values", np.zeros(9)), "index does not fit"),
    ("all.lmdb/data.mdb", cut, "cut short"),
    ("all.lmdb/data.mdb", in_lmdb(None), "lacks frame 5"),
    ("all.lmdb/data.mdb", in_lmdb({"energies": encoded([np.nan])}), "frame 5 holds nan in energy"),
    ("all.lmdb/data.mdb", in_lmdb({"forces": encoded([1, 2, 3])}), "frame 5 has 3 values of force"),
    ("all.lmdb/data.mdb", in_lmdb({"forces": encoded([1]) | {"type": "O"}}), "forces of frame 5 is not"),
    ("ase.xyz", text(lambda t: t.replace(" energy=", " name='AMP energy=")), "quote .* not closed"),
    ("ase.xyz", text(lambda t: t.replace(" pbc", " energy=1 pbc")), "energy is given more than once"),
    ("ase.xyz", text(lambda t: t.replace(" pbc", ' pbc="T F T" pbc')), "pbc is given more than once"),
    ("all@1.traj", cut, "cut short"),
    ("ase.xyz", text(lambda t: t.rsplit("\n", 3)[0]), "line 47: frame 6 is cut short"),
    ("ase.xyz", text(lambda t: t[:-25]), "line 55: an atom of frame 6 has 6 columns"),
    ("ase.xyz", text(lambda t: "4" + t[1:]), "frame 0 goes on after its 4 atoms: line 7"),
    ("ase.xyz", text(lambda t: t.replace("\nC ", "\nNa ")), "frame 0 has Na, but the model's type_map"),
    ("ase.xyz", text(lambda t: re.sub(r"energy=\S+", "energy=nan", t)), "frame 0 holds nan in energy"),
    ("ase.xyz", text(lambda t: re.sub(r"energy=\S+", "energy=1,5", t)), "energy has 2 numbers"),
    ("ase.xyz", text(lambda t: re.sub(r'Lattice=".*?"', "", t)), "frame 0 has no volume"),
    ("ase.xyz", text(lambda t: t.replace(" pbc", ' virial="1 0 0 0 1 0 0 0 1" pbc')), "virial and stress"),
]


@pytest.mark.parametrize(("file", "change", "message"), FAULTS, ids=[f"{f[0]}: {f[2]}" for f in FAULTS])
def test_a_fault_is_refused_on_opening(formats, tmp_path, file, change, message):
    top = file.split("/")[0]
    (shutil.copytree if (formats / top).is_dir() else shutil.copy)(formats / top, tmp_path / top)
    change(next(tmp_path.glob(file)))
    with pytest.raises(UserError, match=message) as refusal:
        find_systems([str(tmp_path / top)], NEEDS)
    assert str(tmp_path / top) in str(refusal.value)


def test_an_unfilled_dataset_that_is_not_read_does_no_harm(formats, tmp_path):
    path = shutil.copy(formats / "all.hdf5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.create_dataset("scratch", (10,), "f8")
        file["deep/b"].create_dataset("scratch", (10,), "f8")
    assert_original(read(Path(path)))


def test_two_candidates_for_a_label_need_a_key(formats, tmp_path):
    path = edited(
        formats / "REF_virials.xyz", tmp_path / "a.xyz", lambda t: t.replace(" pbc", " energy=7 pbc")
    )
    with pytest.raises(UserError, match=r"REF_energy and energy, which differ.*label_keys"):
        read(path)
    assert totals(path, "--label-key", "energy=REF_energy") == totals(formats / "npy")
    assert read(path, energy="energy")[0].labels["energy"] == 7
    for other in (path, formats / "npy"):
        with pytest.raises(UserError, match="has dft_energy, the key given for energy"):
            read(other, energy="dft_energy")


def test_frames_of_a_file_differ_in_labels_periodicity_and_parameters(tmp_path):
    slab = ase.Atoms("OH", [[0, 0, 0], [1, 0, 9]], cell=[3, 3, 0], pbc=[1, 1, 0], info={"energy": 2.0})
    molecule = ase.Atoms("HO", [[0, 0, 0], [1, 0, 0]], cell=[9, 9, 9], info={"charge": -1, "spin": 2})
    molecule.arrays["REF_forces"] = np.ones((2, 3))
    ase.io.write(tmp_path / "a.xyz", [slab, molecule, slab])
    dptrain_command("pack", tmp_path / "a.xyz", "-o", tmp_path / "a.hdf5")
    for name, rows in (("a.xyz", [0, 2, 1]), ("a.hdf5", [0, 1, 2])):
        frames = read(tmp_path / name, Needs(TYPE_MAP, charge_spin=True, optional=frozenset({"charge_spin"})))
        assert [frame.source for frame in frames] == [(str(tmp_path / name), row) for row in rows]
        assert [list(frame.labels) for frame in frames] == [["energy"], ["energy"], ["force"]]
        assert frames[0].structure.pbc == (True, True, False) and frames[2].structure.box is None
        assert frames[2].structure.charge_spin.tolist() == [-1, 2]
        with pytest.raises(UserError, match="frame 0 has no charge_spin"):
            read(tmp_path / name, Needs(TYPE_MAP, charge_spin=True))


@pytest.mark.parametrize(
    ("sample", "name"), [("OUTCAR_example_1", "OUTCAR"), ("vasprun_pstress.xml", "vasprun.xml")]
)
def test_vasp_files_give_the_labels_that_dpdata_finds(tmp_path, sample, name):
    if not (ASE_SAMPLES / sample).exists():
        pytest.skip("this ASE comes without its sample files")
    path = Path(shutil.copy(ASE_SAMPLES / sample, tmp_path / name))
    theirs = dpdata.LabeledSystem(
        str(path), fmt="vasp/outcar" if name == "OUTCAR" else "vasp/xml", convergence_check=False
    )
    frame = read(tmp_path, Needs(theirs["atom_names"]), energy="free_energy")[0]
    np.testing.assert_allclose(frame.labels["force"], theirs["forces"][0])
    np.testing.assert_allclose(frame.labels["virial"], theirs["virials"][0], rtol=1e-5, atol=1e-6)
    assert frame.labels["energy"] == ase.io.read(path, 0).get_potential_energy(force_consistent=True)
    cut(path)
    with pytest.raises(UserError, match="cut short"):
        read(path)


@pytest.mark.skipif(not ASE_SAMPLES.is_dir(), reason="this ASE comes without its sample files")
def test_vasp_files_that_ase_would_misread(tmp_path):
    run = (ASE_SAMPLES / "OUTCAR_example_1").read_text()
    (tmp_path / "OUTCAR").write_text(run + run.replace(" Ni ", " Cu "))
    frames = read(tmp_path / "OUTCAR", Needs(["Ni", "Cu"], labels=False))
    assert [set(frame.structure.atype) for frame in frames] == [{0}, {1}]

    run = (ASE_SAMPLES / "vasprun_pstress.xml").read_text()
    step = run[run.index("<calculation>") : run.rindex("</calculation>")] + "</calculation>"
    (tmp_path / "vasprun.xml").write_text(run.replace(step, step + "\0" * 9 + step))
    with pytest.raises(UserError, match=r"damaged .*line \d+"):
        read(tmp_path / "vasprun.xml")


def test_check_lists_every_malformed_frame_of_an_xyz_file(formats, scratch):
    lines = (formats / "ase.xyz").read_text().splitlines()
    lines[2] += " 1.0"
    lines[15] = re.sub(r"energy=\S+", "energy=****", lines[15])
    lines[50] = lines[50].replace(".", ",")
    del lines[31]
    Path("a.xyz").write_text("\n".join(lines))
    Path("input.json").write_text(json.dumps(whole_input(["a.xyz"], validation_data=None)))
    output = dptrain_command("check", "input.json", status=1)
    assert re.findall(r"frame (\d)", output) == ["0", "2", "4", "6"] and "4 problems" in output


@pytest.mark.parametrize("name", ["raw/a/energy.raw", "npy/a/set.000/energy.npy"])
def test_a_file_rewritten_in_a_run_is_not_read_at_its_old_places(formats, tmp_path, name):
    folder = shutil.copytree(formats / name[:5], tmp_path / "a")
    (system,) = find_systems([str(folder)], NEEDS)
    (np.savetxt if name.endswith("raw") else np.save)(folder / name[6:], np.arange(100.0, 200.0))
    with pytest.raises(UserError, match="rewritten after it was opened"):
        system.frames([1])


def test_a_pickle_is_not_opened_under_any_name(tmp_path):
    for name in ("a.traj", "a.pkl"):
        (tmp_path / name).write_bytes(f"PickleTrajectorycos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
        with pytest.raises(UserError, match=name):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_large_file_is_parsed_once_and_again_when_it_changes(formats, tmp_path, monkeypatch, cache):
    monkeypatch.setattr(find, "PARSED_IN_MEMORY", 0)
    monkeypatch.setattr(lmdb_reader, "FRAMES_WITHOUT_CACHE", 0)
    path = Path(shutil.copy(formats / "ase.xyz", tmp_path))
    read(path), read(formats / "all.lmdb")
    with monkeypatch.context() as patch:
        patch.delattr(converted, "read_xyz")
        patch.delattr(lmdb_reader.Lmdb, "_index")
        assert_original(read(path))
        assert_original(read(formats / "all.lmdb"))
    assert_original(read(edited(formats / "dpdata-b.xyz", path, str)), "b")
    assert len([path for path in cache.rglob("*") if path.is_file() and not path.suffix]) == 2


def test_open_files_are_bounded(formats, tmp_path):
    for number in range(40):
        shutil.copy(formats / "packed.hdf5", tmp_path / f"{number}.hdf5")
        shutil.copytree(formats / "all.lmdb", tmp_path / f"{number}.lmdb")
    before = len(list(Path("/dev/fd").iterdir()))
    systems = find_systems([str(tmp_path)], NEEDS)
    assert sum(len(system.frames([0])) for system in systems) == 160
    assert len(list(Path("/dev/fd").iterdir())) <= before + 48


def test_pack_overwrites_nothing_and_names_types(formats, scratch):
    assert "exists" in dptrain_command("pack", formats / "npy", "-o", formats / "all.hdf5", status=1)
    write_system("bare", **SYSTEMS["a"])
    command = "pack", "bare", formats / "raw/b", "-o", "both.hdf5"
    assert "--type-map" in dptrain_command(*command, status=1)
    dptrain_command(*command, "-t", "O,H,C")
    assert_original(read("both.hdf5"))


def test_other_units_and_a_second_energy_are_not_passed_over(tmp_path):
    atoms = next(as_atoms("ase"))
    for unit in ("eV", "hartree"):
        atoms.info = {"energy-unit": unit}
        ase.io.write(tmp_path / f"{unit}.xyz", atoms)
    assert find_systems([str(tmp_path / "eV.xyz")], NEEDS)[0].label_counts["energy"] == 1
    with pytest.raises(UserError, match="frame 0 has energy-unit=hartree"):
        find_systems([str(tmp_path / "hartree.xyz")], NEEDS)
    assert len(read(tmp_path / "hartree.xyz", Needs(TYPE_MAP, labels=False))) == 1
    atoms.info = {"energy": 99.0}
    ase.io.write(tmp_path / "two.traj", atoms)
    with pytest.raises(UserError, match="which differ"):
        find_systems([str(tmp_path / "two.traj")], NEEDS)
