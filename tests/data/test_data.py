"""Finding and reading `deepmd/npy` systems."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT
from systems import write_system

from dptrain.data import find
from dptrain.data.find import find_systems
from dptrain.data.system import Needs, System
from dptrain.errors import UserError

WATER = Needs(["O", "H"])
ATYPE = [1, 0, 1, 1]  # not sorted by type, so a reader that sorts atoms is caught

rng = np.random.default_rng(0)
ARRAYS = {
    "coord": rng.normal(size=(5, 4, 3)),
    "box": 6 * np.eye(3) + rng.normal(size=(5, 3, 3)),
    "energy": rng.normal(size=5),
    "force": rng.normal(size=(5, 4, 3)),
    "virial": rng.normal(size=(5, 3, 3)),
    "atom_ener": rng.normal(size=(5, 4)),
    "atom_pref": rng.random((5, 4)),
    "atom_ener_coeff": rng.random((5, 4)),
}

Change = Callable[[Path], object]


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_system(tmp_path / "eau salée", atype=ATYPE, type_map=["O", "H"], **ARRAYS)


def open_one(path: Path, needs: Needs = WATER) -> System:
    (system,) = find_systems([str(path)], needs)
    return system


def save(name: str, values: object) -> Change:
    return lambda path: np.save(path / "set.000" / f"{name}.npy", values)


def write(name: str, content: bytes) -> Change:
    return lambda path: (path / name).write_bytes(content)


def remove(name: str) -> Change:
    return lambda path: (path / name).unlink()


def spoil(name: str, frame: int, value: object) -> Change:
    values = ARRAYS[name].copy()
    values[frame] = value
    return save(name, values)


def cut(name: str, length: int) -> Change:
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:length])


VARIATIONS = {
    "clean": lambda path: None,
    "windows types": write("type.raw", b"\xef\xbb\xbf1\r\n0\r\n\r\n1\r\n1\r\n"),
    "windows names": write("type_map.raw", b"\xef\xbb\xbfO\r\nH\r\n"),
    "float types on one line": write("type.raw", b"# types\n1.0 0.0 1.000000e+00 1"),
    "no names": remove("type_map.raw"),
    "names in another order": lambda path: (
        write("type_map.raw", b"H O")(path),
        write("type.raw", b"0 1 0 0")(path),
    ),
    "three axes": save("coord", ARRAYS["coord"]),
    "float32": save("coord", ARRAYS["coord"].astype(np.float32)),
    "big-endian": save("force", ARRAYS["force"].astype(">f8")),
    "column order": save("force", np.asfortranarray(ARRAYS["force"])),
    "energy column": save("energy", ARRAYS["energy"][:, None]),
    "atomic spelling": lambda path: (path / "set.000/atom_ener.npy").rename(path / "set.000/atomic_ener.npy"),
    "archive beside the sets": write("set.000.tar", b""),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_frames_are_what_was_written(folder: Path, variation: str) -> None:
    VARIATIONS[variation](folder)
    system = open_one(folder)
    assert (system.name, system.n_atoms, system.n_frames, system.periodic) == (str(folder), 4, 5, True)
    indices = [3, 0, 3, 4]
    for index, frame in zip(indices, system.frames(indices), strict=True):
        structure = frame.structure
        assert structure.origin == f"{folder}/set.000 frame {index}"
        np.testing.assert_array_equal(structure.atype, np.array(ATYPE, dtype=np.int64), strict=True)
        read = {"coord": structure.coord, "box": structure.box, **frame.labels}
        assert read.keys() == ARRAYS.keys()
        for name, values in read.items():
            assert isinstance(values, np.ndarray)
            np.testing.assert_allclose(values, ARRAYS[name][index], rtol=1e-7, strict=True)


FAULTS = {
    "no coord": (remove("set.000/coord.npy"), r"coord\.npy is missing"),
    "no box": (remove("set.000/box.npy"), r"box\.npy is missing.*nopbc"),
    "no types": (remove("type.raw"), r"type\.raw is missing"),
    "no sets": (lambda path: shutil.rmtree(path / "set.000"), "no frames"),
    "no frames": (save("coord", np.zeros((0, 12))), r"coord\.npy has no frames"),
    "empty array": (write("set.000/force.npy", b""), r"force\.npy is empty"),
    "empty types": (write("type.raw", b"\n"), r"type\.raw is empty"),
    "cut header": (cut("set.000/force.npy", 40), r"force\.npy is cut short"),
    "cut values": (cut("set.000/force.npy", -8), r"force\.npy is cut short"),
    "saved twice": (
        lambda path: write("set.000/force.npy", 2 * (path / "set.000/force.npy").read_bytes())(path),
        "more than once",
    ),
    "text as array": (write("set.000/energy.npy", b"1.0\n2.0\n3.0\n"), r"not a \.npy file"),
    "pickle": (save("energy", np.array([1.0] * 5, dtype=object)), "pickled objects"),
    "fewer frames": (save("energy", np.zeros(4)), r"energy\.npy has shape \(4,\).*5 frames"),
    "more atoms": (write("type.raw", b"0 1 1 0 1"), r"coord\.npy has shape \(5, 12\).*5 atoms"),
    "transposed": (save("force", np.zeros((5, 3, 4))), r"force\.npy has shape.*\(5, 12\)"),
    "nan": (spoil("force", 3, np.nan), r"force\.npy: frame 3 holds nan"),
    "inf": (spoil("energy", 2, np.inf), r"energy\.npy: frame 2 holds inf"),
    "zero cell": (spoil("box", 1, 0), "frame 1 has no volume"),
    "flat cell": (spoil("box", 4, [[1, 2, 3], [4, 5, 6], [7, 8, 9]]), "frame 4 has no volume"),
    "unknown element": (write("type_map.raw", b"O H Na"), "names Na.*only O, H"),
    "type too high": (write("type.raw", b"0 1 2 1"), "atom 2 has type 2.*0 to 1"),
    "negative type": (write("type.raw", b"0 -1 1 1"), "atom 1 has type -1"),
    "fractional type": (write("type.raw", b"0 0.5 1 1"), r"atom 1 has type 0\.5"),
    "utf-16": (write("type.raw", "0 1 1 1".encode("utf-16")), "not UTF-8"),
    "two spellings": (save("atomic_pref", np.ones((5, 4))), r"both atom_pref\.npy and atomic_pref\.npy"),
    "broken link": (lambda path: (path / "set.001").symlink_to("gone"), r"set\.001 cannot be read"),
    "repeats": (save("numb_copy", np.ones(5, int)), r"numb_copy\.npy"),
    "spins": (save("spin", np.zeros((5, 12))), r"spin\.npy"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_on_opening(folder: Path, fault: str) -> None:
    change, message = FAULTS[fault]
    change(folder)
    with pytest.raises(UserError, match=message) as refusal:
        open_one(folder)
    assert str(folder) in str(refusal.value)


def test_large_data_is_checked_as_it_is_read(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(find, "CHECKED_ON_OPENING", 10)
    spoil("coord", 3, np.nan)(folder)
    system = open_one(folder)
    system.frames([0, 4])
    with pytest.raises(UserError, match=r"coord\.npy: frame 3 holds nan"):
        system.frames([4, 3])


def test_a_file_cut_after_opening_is_refused(folder: Path) -> None:
    system = open_one(folder)
    cut("set.000/force.npy", -8)(folder)
    with pytest.raises(UserError, match=r"force\.npy was cut short"):
        system.frames([4])


def test_frames_are_copies(folder: Path) -> None:
    system = open_one(folder)
    first, twin = system.frames([0, 0])
    first.structure.coord[:] = first.structure.atype[:] = 7
    for frame in (twin, *system.frames([0])):
        assert frame.structure.atype.tolist() == ATYPE
        np.testing.assert_array_equal(frame.structure.coord, ARRAYS["coord"][0])


def test_sets_may_differ_in_their_labels(tmp_path: Path) -> None:
    coord = ARRAYS["coord"]
    force = ARRAYS["force"]
    write_system(tmp_path, atype=ATYPE, coord=coord[2:], set_name="set.001", energy=[2, 3, 4])
    write_system(tmp_path, atype=ATYPE, coord=coord[:2], energy=[0, 1], force=force[:2])
    system = open_one(tmp_path)
    assert not system.periodic
    assert system.label_counts == {"energy": 5, "force": 2}
    frames = system.frames([4, 1, 2])
    assert [frame.labels["energy"] for frame in frames] == [4, 1, 2]
    assert ["force" in frame.labels for frame in frames] == [False, True, False]
    assert frames[0].structure.origin.endswith("set.001 frame 2")
    assert frames[0].structure.box is None


def test_one_frame_of_one_atom_keeps_its_axes(tmp_path: Path) -> None:
    write_system(tmp_path, atype=[0], coord=np.zeros((1, 1, 3)), energy=[1.0], atom_ener=[[1.0]])
    (frame,) = open_one(tmp_path).frames([0])
    assert frame.structure.coord.shape == (1, 3)
    assert {name: values.shape for name, values in frame.labels.items()} == {"energy": (), "atom_ener": (1,)}


def test_parameters_are_read_only_for_a_model_that_takes_them(folder: Path) -> None:
    fparam = np.arange(15.0).reshape(5, 3)
    aparam = np.arange(40.0).reshape(5, 4, 2)
    save("fparam", fparam)(folder)
    save("aparam", aparam.reshape(5, 8))(folder)
    assert open_one(folder).frames([1])[0].structure.fparam is None

    needs = Needs(["O", "H"], 3, 2, charge_spin=True, optional=frozenset({"charge_spin"}))
    structure = open_one(folder, needs).frames([1])[0].structure
    np.testing.assert_array_equal(structure.fparam, fparam[1], strict=True)
    np.testing.assert_array_equal(structure.aparam, aparam[1], strict=True)
    assert structure.charge_spin is None

    with pytest.raises(UserError, match=r"charge_spin\.npy is missing"):
        open_one(folder, Needs(["O", "H"], charge_spin=True))
    with pytest.raises(UserError, match="numb_fparam is 2"):
        open_one(folder, Needs(["O", "H"], numb_fparam=2))


def test_search_sorts_each_path_and_follows_links(tmp_path: Path) -> None:
    for name in ("z/b", "z/a/inner", "z/a", "z/c/d/b", "elsewhere", "first"):
        write_system(tmp_path / name, atype=ATYPE, coord=ARRAYS["coord"])
    (tmp_path / "z/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "z/c/loop").symlink_to(tmp_path / "z")

    def found(paths: list[str], patterns: list[str] | None = None) -> list[str]:
        systems = find_systems([str(tmp_path / path) for path in paths], WATER, patterns)
        return [str(Path(system.name).relative_to(tmp_path)) for system in systems]

    assert found(["z", "first"]) == ["z/a", "z/a/inner", "z/b", "z/c/d/b", "z/link", "first"]
    assert found(["z"], ["l*", "b"]) == ["z/b", "z/c/d/b", "z/link"]
    assert found(["z"], ["c/**/b"]) == ["z/c/d/b"]
    with pytest.raises(UserError, match="none matches rglob_patterns"):
        found(["z"], ["nothing"])


@pytest.mark.parametrize(
    ("existing", "given", "message"),
    [
        ("notes.txt", "absent", "does not exist"),
        ("notes.txt", "notes.txt", "is a file"),
        ("notes.txt", ".", "no system in or below"),
        ("all.hdf5", "all.hdf5#/water", "is empty"),
        ("data.mdb", ".", "missing or empty"),
        ("frames.xyz", "frames.xyz", "is empty"),
    ],
)
def test_a_path_without_systems_is_explained(tmp_path: Path, existing: str, given: str, message: str) -> None:
    (tmp_path / existing).touch()
    with pytest.raises(UserError, match=message):
        open_one(tmp_path / given)


def test_globs_and_folders_find_files(tmp_path: Path) -> None:
    for name in ("it.1/a", "it.1/a/b", "it.0/a", "other", "odd[1]"):
        write_system(tmp_path / name, atype=ATYPE, coord=ARRAYS["coord"])
    for name in ("it.0/stray.xyz", "files/b.xyz", "files/a/c.extxyz", "files/.hidden.xyz", "it.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("1\n\nO 0 0 0\n")

    def found(path: str) -> list[str]:
        return [str(Path(s.name).relative_to(tmp_path)) for s in find_systems([f"{tmp_path}/{path}"], WATER)]

    assert found("it.*") == found("it.*/**/a") == ["it.0/a", "it.1/a", "it.1/a/b"]
    assert found("files") == found("files/**/*xyz") == ["files/a/c.extxyz", "files/b.xyz"]
    assert found("odd[1]") == ["odd[1]"]
    with pytest.raises(UserError, match="does not exist"):
        found("none*")


def test_a_search_that_would_not_end_is_refused(tmp_path: Path) -> None:
    for first in range(9):
        (tmp_path / f"web/{first}").mkdir(parents=True)
        for second in range(9):
            (tmp_path / f"web/{first}/{second}").symlink_to(f"../{second}")
    with pytest.raises(UserError, match="limit of 1000 ways"):
        open_one(tmp_path / "web")
    (tmp_path / ("d/" * 102)).mkdir(parents=True)
    with pytest.raises(UserError, match="limit of 100 folders"):
        open_one(tmp_path / "d")


def test_no_file_stays_open(folder: Path) -> None:
    save("force", np.asfortranarray(ARRAYS["force"]))(folder)
    before = len(list(Path("/dev/fd").iterdir()))
    systems = find_systems([str(folder)] * 20, WATER)
    frames = [system.frames([0]) for system in systems]
    assert len(frames) == 20
    assert len(list(Path("/dev/fd").iterdir())) <= before


@pytest.mark.parametrize("split", ["train", "valid"])
def test_the_example_has_clusters_and_cells_with_virials(split: str) -> None:
    systems = find_systems([str(ROOT / "examples/water/data" / split)], WATER)
    assert {system.periodic for system in systems} == {False, True}
    for system in systems:
        labels = ["energy", "force", "virial"] if system.periodic else ["energy", "force"]
        assert system.label_counts == dict.fromkeys(labels, system.n_frames)
