"""The labels of dipoles, polarisabilities, densities of states and properties, in each format of data."""

import json
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest
from inputs import dptrain_command, save_model
from models import TYPE_MAP, VALUES, random_structure
from systems import write_system

pytestmark = pytest.mark.usefixtures("scratch")

CELL = random_structure(6, periodic=True)
COORD = CELL.coord + np.random.default_rng(0).normal(0, 0.1, (3, 6, 3))
LABELS = {"dipole": ("dipole", 3), "polar": ("polarizability", 9), "dos": ("dos", 5), "property": ("gap", 2)}


def labels_of(kind):
    """Return random labels of the frames and of the atoms, by their keys."""
    key, width = LABELS[kind]
    rng = np.random.default_rng(1)
    return {key: rng.normal(size=(3, width)), f"atom_{key}": rng.normal(size=(3, 6, width))}


def write_npy(name, labels):
    return write_system(name, atype=CELL.atype, coord=COORD, box=CELL.box, type_map=TYPE_MAP, **labels)


def write_xyz(name, labels):
    frames = [ase.Atoms(np.take(TYPE_MAP, CELL.atype), coord, cell=CELL.box, pbc=True) for coord in COORD]
    for key, values in labels.items():
        for atoms, value in zip(frames, values, strict=True):
            (atoms.arrays if values.ndim == 3 else atoms.info)[key] = value
    ase.io.write(name, frames, format="extxyz")
    return name


def errors(data, *flags, status=0):
    """Return what `test` finds of model.dp for the frames and for the atoms."""
    found = {}
    for atomic in ([], ["-a"]):
        output = dptrain_command(
            "test", "-m", "model.dp", "-s", data, "--json", "out.json", *atomic, *flags, status=status
        )
        if status:
            return output
        found |= json.loads(Path("out.json").read_text())["total"]
    return {name: found[name]["rmse"] for name in found.keys() - {"frames", "atoms", "elements"}}


@pytest.mark.parametrize("kind", VALUES)
def test_every_format_gives_the_same_errors(kind):
    save_model("model.dp", fitting=VALUES[kind][0])
    labels = labels_of(kind)
    expected = errors(write_npy("npy", labels))
    assert len(expected) >= 2
    respelled = {key.replace("atom_", "atomic_"): values for key, values in labels.items()}
    prefixed = {f"REF_{key}": values for key, values in labels.items()}
    others = [
        write_npy("respelled", respelled),
        write_xyz("plain.xyz", labels),
        write_xyz("ref.xyz", prefixed),
    ]
    for source in ("npy", "plain.xyz"):
        named = ["--label-key", "property=gap"] if kind == "property" else []
        dptrain_command("pack", source, "-o", f"{source}.hdf5", *named)
        others.append(f"{source}.hdf5")
    for other in others:
        assert errors(other) == pytest.approx(expected, rel=1e-6), other


def test_a_key_of_the_users_own_is_read_when_named():
    save_model("model.dp", fitting=VALUES["dipole"][0])
    labels = labels_of("dipole")
    write_xyz("own.xyz", {"mu": labels["dipole"], "centroid": labels["atom_dipole"]})
    assert "has no dipole or atom_dipole" in errors("own.xyz", status=1)
    named = errors("own.xyz", "--label-key", "dipole=mu", "--label-key", "atom_dipole=centroid")
    assert named == pytest.approx(errors(write_npy("npy", labels)), rel=1e-6)


def test_rows_for_the_selected_atoms_alone_are_put_in_their_places():
    save_model("model.dp", fitting=VALUES["dipole"][0] | {"sel_type": [0, 2]})
    labels = labels_of("dipole")
    compact = labels | {"atom_dipole": labels["atom_dipole"][:, CELL.atype != 1]}
    assert 1 in CELL.atype
    assert errors(write_npy("compact", compact)) == errors(write_npy("whole", labels))


def test_a_label_of_another_width_is_refused():
    save_model("model.dp", fitting=VALUES["dos"][0] | {"numb_dos": 4})
    assert "the model gives 4 values" in errors(write_npy("npy", labels_of("dos")), status=1)
    assert "frame 0 has 5 values of dos" in errors(write_xyz("dos.xyz", labels_of("dos")), status=1)


def test_pack_names_the_arrays_that_it_leaves_out():
    output = dptrain_command("pack", write_npy("npy", labels_of("property")), "-o", "gap.hdf5")
    assert "left out: atom_gap, gap." in output


def test_a_packed_property_is_not_taken_for_another():
    dptrain_command(
        "pack", write_npy("npy", labels_of("property")), "-o", "gap.hdf5", "--label-key", "property=gap"
    )
    save_model("model.dp", fitting=VALUES["property"][0] | {"property_name": "homo"})
    assert "holds the property gap, and not homo" in errors("gap.hdf5", status=1)
