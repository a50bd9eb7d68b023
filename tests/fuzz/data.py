"""Data. What is accepted must give the frames that NumPy, h5py, msgpack or ASE read from the same files."""

import io
import json
import os
from functools import partial

import ase
import ase.io
import h5py
import lmdb
import msgpack
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from systems import write_system

from dptrain.data.find import find_systems
from dptrain.data.pack import pack
from dptrain.data.subsample import examples_in
from dptrain.data.system import Needs
from fuzz import mutations

ELEMENTS = ["O", "H"]
ATYPE = np.array([1, 0, 1, 1, 0])
FRAMES = 4
_rng = np.random.default_rng(0)
ARRAYS = {
    "coord": _rng.normal(size=(FRAMES, 15)),
    "box": 6 * np.eye(3).ravel() + _rng.normal(size=(FRAMES, 9)),
    "energy": _rng.normal(size=FRAMES),
    "force": _rng.normal(size=(FRAMES, 15)),
    "virial": _rng.normal(size=(FRAMES, 9)),
}
MIXED = {"real_atom_types": np.array([ATYPE, ATYPE[::-1], [0, 1, 1, -1, -1], ATYPE])}
XYZ_WORDS = ["Z", "S", "I", "L", "pos", "species", "forces", "energy", ' a="" ', " a= ", " a=5' ", "_JSON "]
XYZ_WORDS += [" a=[[1, 2], [3, 4]] ", " a=[[1], ", " weight=2 ", " config_weight="]


def read(path):
    """Each frame, in the order of the file, as its elements and flat arrays."""
    systems = find_systems([str(path)], Needs(ELEMENTS))
    list(examples_in(systems))
    frames = sorted((frame for system in systems for frame in system.all_frames()), key=lambda f: f.source)
    assert sum(system.sizes().sum() for system in systems) == sum(len(f.structure.atype) for f in frames)
    return [
        {"elements": [ELEMENTS[kind] for kind in frame.structure.atype], "coord": frame.structure.coord}
        | ({} if frame.structure.box is None else {"box": frame.structure.box})
        | frame.labels
        for frame in frames
    ]


def assert_same(frames, expected):
    assert len(frames) == len(expected), "frames are lost or made up"
    for frame, other in zip(frames, expected, strict=True):
        assert frame.keys() == other.keys(), (list(frame), list(other))
        for name in frame:
            values = np.ravel(other[name]).astype(str if name == "elements" else float)
            np.testing.assert_array_equal(np.ravel(frame[name]), values, name)


def frames_of(types, names, arrays):
    """The frames of one set, from its whole arrays."""
    count = arrays["coord"].size // (3 * len(types))
    rows = {name: np.reshape(values, (count, -1)) for name, values in arrays.items()}
    for number, own in enumerate(rows.pop("real_atom_types", [types] * count)):
        frame = {name: values[number] for name, values in rows.items()}
        for name in frame.keys() & {"coord", "force"}:
            frame[name] = frame[name].reshape(-1, 3)[own != -1]
        yield frame | {"elements": [names[int(kind)] for kind in own if kind != -1]}


def words(path):
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return [word for line in lines for word in line.split("#")[0].replace("\ufeff", "").split()]


def on_disk(folder, load, files):
    names = words(folder / "type_map.raw") if (folder / "type_map.raw").exists() else ELEMENTS
    types = np.array(words(folder / "type.raw"), float)
    return frames_of(types, names, {path.stem: load(path) for path in files if path.stem in ARRAYS | MIXED})


def load_whole(path):
    with path.open("rb") as file:
        array = np.load(file)
        assert not file.read(), "the file holds more than was read"
    return array


def npy(rng, folder):
    arrays = ARRAYS | rng.choice([{}, MIXED])
    for name in ("set.000", "set.001"):
        write_system(folder, atype=ATYPE, type_map=ELEMENTS, set_name=name, **arrays)
    path = rng.choice(sorted(folder.rglob("*.[nr][pa][yw]")))
    kind = rng.randrange(10)
    if kind == 0:
        path.unlink()
    elif path.suffix == ".raw":
        path.write_bytes(mutations.of_text(rng, path.read_text()))
    elif kind < 4:
        np.save(path, mutations.of_array(rng, np.load(path)))
    elif kind < 7:
        array = np.load(path)
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": list(array.shape)}
        mutations.of_tree(rng, header)
        text = repr({key: tuple(v) if isinstance(v, list) else v for key, v in header.items()}).encode()[
            :60000
        ]
        path.write_bytes(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + array.tobytes())
    else:
        path.write_bytes(mutations.of_bytes(rng, path.read_bytes()))
    frames = read(folder)
    sets = sorted(folder.glob("set.*"))
    assert_same(
        frames, [frame for frame_set in sets for frame in on_disk(folder, load_whole, frame_set.iterdir())]
    )


def raw(rng, folder):
    (folder / "type_map.raw").write_text("O\nH\n")
    for name, values in (ARRAYS | {"type": ATYPE}).items():
        np.savetxt(folder / f"{name}.raw", values, fmt="%.9g")
    path = rng.choice(sorted(folder.iterdir()))
    path.write_bytes(mutations.of_text(rng, path.read_text()))
    frames = read(folder)
    load = lambda path: np.loadtxt(words(path), comments=None)  # noqa: E731
    assert_same(frames, list(on_disk(folder, load, folder.iterdir())))


def change_hdf5(rng, path, of_bytes):
    """Return whether it must be refused."""
    if not of_bytes:
        return mutations.of_hdf5(rng, path)[1]
    path.write_bytes(mutations.of_bytes(rng, path.read_bytes()))
    return False


def _hdf5(rng, folder, of_bytes):
    path = folder / "data.hdf5"
    with h5py.File(path, "w") as file:
        file["a/type.raw"] = ATYPE
        file["a/type_map.raw"] = np.array(ELEMENTS, "S")
        for name, values in (ARRAYS | rng.choice([{}, MIXED])).items():
            file[f"a/set.000/{name}.npy"] = values
    hollow = change_hdf5(rng, path, of_bytes)
    frames = read(path)
    assert not hollow, "values that the file does not hold were read"
    with h5py.File(path, locking=False) as file:
        (system,) = file.values()
        (part,) = (system[name] for name in system if os.fsdecode(name).startswith("set."))
        arrays = {name: part[f"{name}.npy"][()] for name in ARRAYS | MIXED if f"{name}.npy" in list(part)}
        named = "type_map.raw" in list(system)
        names = np.ravel(system["type_map.raw"][()]).astype(str) if named else ELEMENTS
        assert_same(frames, list(frames_of(np.ravel(system["type.raw"][()]).astype(float), names, arrays)))


def _packed(rng, folder, of_bytes):
    path = folder / "data.hdf5"
    hollow = False
    pack([str(write_system(folder / "a", atype=ATYPE, type_map=ELEMENTS, **ARRAYS))], path, [], {})
    if not of_bytes and rng.random() < 0.3:
        with h5py.File(path, "r+") as file:
            mutations.of_tree(rng, facts := json.loads(file.attrs["dptrain_pack"]))
            file.attrs["dptrain_pack"] = json.dumps(facts)
    else:
        hollow = change_hdf5(rng, path, of_bytes)
    frames = read(path)
    assert not hollow, "values that the file does not hold were read"
    with h5py.File(path, locking=False) as file:
        names = json.loads(file.attrs["dptrain_pack"])["elements"] or ELEMENTS
        types, *columns = np.hsplit(file["values"][()].reshape(FRAMES, -1), [5, 20, 29, 30, 45])
    arrays = dict(zip(ARRAYS, columns, strict=True)) | {"real_atom_types": types}
    assert_same(frames, list(frames_of(ATYPE, names, arrays)))


hdf5 = partial(_hdf5, of_bytes=False)
hdf5_bytes = partial(_hdf5, of_bytes=True)
packed = partial(_packed, of_bytes=False)
packed_bytes = partial(_packed, of_bytes=True)
LMDB_NAMES = {"coords": "coord", "cells": "box", "energies": "energy", "forces": "force", "virials": "virial"}


def _lmdb(rng, folder, of_bytes):
    def encoded(array):
        return {"type": str(array.dtype), "shape": list(array.shape), "data": array.tobytes()}

    def decoded(value):
        return np.frombuffer(value["data"], value["type"]) if isinstance(value, dict) else np.ravel(value)

    facts = {"nframes": FRAMES, "frame_idx_fmt": "012d", "type_map": list(ELEMENTS)}
    entries = {"__metadata__": facts | {"frame_system_ids": [0, 0, 1, 1]}}
    for row in range(FRAMES):
        arrays = {key: ARRAYS[name][row] for key, name in LMDB_NAMES.items()} | {"atom_types": ATYPE}
        entries[f"{row:012d}"] = {key: encoded(array) for key, array in arrays.items()}
    key = rng.choice(["__metadata__", "000000000002"])
    kind = None if of_bytes else rng.randrange(4)
    if kind:
        mutations.of_tree(rng, entries[key])
    path = folder / "data.lmdb"
    with lmdb.open(str(path), subdir=False, lock=False, sync=False) as db, db.begin(write=True) as into:
        for name, entry in entries.items():
            content = msgpack.packb(entry)
            into.put(name.encode(), mutations.of_bytes(rng, content) if (name, kind) == (key, 0) else content)
    if of_bytes:
        path.write_bytes(mutations.of_bytes(rng, path.read_bytes()))
    frames = read(path)
    expected = []
    (twin := folder / "twin").write_bytes(path.read_bytes())  # a process may open a database only once
    with lmdb.open(str(twin), subdir=False, readonly=True, lock=False) as db, db.begin() as stored:
        names = msgpack.unpackb(stored.get(b"__metadata__")).get("type_map") or ELEMENTS
        for row in range(FRAMES):
            entry = msgpack.unpackb(stored.get(b"%012d" % row))
            arrays = {
                name: decoded(entry[key]) for key, name in LMDB_NAMES.items() if entry.get(key) is not None
            }
            if not np.any(arrays.get("box", 1)):
                del arrays["box"]
            expected += frames_of(decoded(entry["atom_types"]), names, arrays)
    assert_same(frames, expected)


lmdb_entries = partial(_lmdb, of_bytes=False)
lmdb_bytes = partial(_lmdb, of_bytes=True)


def written_by_ase(kind):
    images = []
    for coord, box, energy, force, _ in zip(*ARRAYS.values(), strict=True):
        atoms = ase.Atoms(
            [ELEMENTS[t] for t in ATYPE], coord.reshape(-1, 3), cell=box.reshape(3, 3), pbc=True
        )
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=force.reshape(-1, 3))
        images.append(atoms)
    ase.io.write(buffer := io.StringIO() if kind == "extxyz" else io.BytesIO(), images, kind)
    return buffer.getvalue()


XYZ = written_by_ase("extxyz")
TRAJ = written_by_ase("traj")


def assert_as_ase_reads(frames, images):
    """Labels that ASE does not know, or loses, may come on top."""
    assert len(frames) == len(images), "frames are lost or made up"
    for frame, atoms in zip(frames, images, strict=True):
        results = {} if atoms.calc is None else dict(atoms.calc.results)
        # ASE takes a column for the energy too, and runs its value into a stray = after it.
        if "energy" in results and not isinstance(results["energy"], int | float | np.number):
            del results["energy"]
        expected = {"elements": list(atoms.symbols), "coord": atoms.positions}
        expected |= {"box": atoms.cell[:]} if atoms.pbc.all() and atoms.cell.any() else {}
        expected |= {
            name: results[key] for key, name in (("energy",) * 2, ("forces", "force")) if key in results
        }
        assert_same([{name: frame[name] for name in frame.keys() & expected.keys()}], [expected])


def xyz(rng, folder):
    path = folder / "data.xyz"
    path.write_bytes(mutations.of_text(rng, XYZ, XYZ_WORDS))
    frames = read(path)
    lines = [line for line in path.read_text("utf-8-sig", "replace").split("\n") if line.strip()]
    for frame, keys in zip(frames, lines[1::7], strict=False):
        assert "energy" in frame or not any(f" energy={energy} " in keys for energy in ARRAYS["energy"]), keys
    try:
        images = ase.io.read(io.StringIO("\n".join(lines)), ":", "extxyz")
    except Exception:  # dptrain reads more spellings than ASE; every number must still be one of the text
        numbers = set()
        for word in " ".join(lines).split():
            try:
                numbers.add(float(word))
            except ValueError:
                continue
        assert all(set(frame["coord"].ravel()) <= numbers for frame in frames)
    else:
        assert_as_ase_reads(frames, images)


def traj(rng, folder):
    path = folder / "data.traj"
    path.write_bytes(mutations.of_bytes(rng, TRAJ))
    assert_as_ase_reads(read(path), ase.io.read(path, ":"))
