"""Packages in DeePMD-kit's unmodified pair style and in `dp test`, where `dp` and `lmp` are on the PATH.

The contract between the two has no version, so only these tests show when it breaks. Five compiled models
hold most features between them. Ranks talk over loopback.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ase
import ase.io
import numpy as np
import pytest
import torch
from inputs import dptrain_command, save_model
from models import (
    DESCRIPTORS,
    TYPE_MAP,
    VALUES,
    linear_section,
    model_of,
    random_model,
    random_structure,
    switched_section,
)
from systems import write_system

import dptrain
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.edges import find_edges
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Structure

pytestmark = [
    pytest.mark.skipif(not (shutil.which("dp") and shutil.which("lmp")), reason="needs dp and lmp"),
    pytest.mark.slow,
    pytest.mark.xdist_group("lammps"),
    pytest.mark.timeout(1800),
    pytest.mark.usefixtures("scratch"),
]
ALL = pytest.mark.skipif(not os.environ.get("DPTRAIN_TEST_ALL"), reason="compiles for minutes")

EXAMPLE = Path(__file__).parents[2] / "examples/lammps"
REACH = 0.85  # of a table, in Å, since the files give a shortest distance of 1 Å
LOCAL = {
    "name": "se_e2_a_one_side",
    "fitting": {"numb_fparam": 2, "default_fparam": [1, 2], "numb_aparam": 1},
    "descriptor": {"exclude_types": [[2, 2]]},
    "pair_exclude_types": [[0, 2]],
}
PASSING = {
    "name": "dpa3_dynamic",
    "activation": "silut:0.4",
    "descriptor": {
        "add_chg_spin_ebd": True,
        "repflow": DESCRIPTORS["dpa3_dynamic"]["repflow"] | {"nlayers": 2},
    },
    "atom_exclude_types": [2],
}
ZBL = {"bridging_method": "ZBL", "bridging_r_inner": 0.8, "bridging_r_outer": 1.4}
BRIDGED = {
    "dpa4c": {"name": "dpa4c_modes", "activation": "silu", "repulsive_core": True},
    "dpa4": {"name": "dpa4_preset", "activation": "silu", "type": "dpa4", **ZBL},
}
# The components of an atomic virial, in the order in which the pair style gives them to LAMMPS.
COMPONENTS = ("xx", "yy", "zz", "yx", "zx", "zy", "xy", "xz", "yz")
BAR = 1.6021765e6  # LAMMPS's factor from eV/Å³

SCRIPT = """
units metal
boundary p p p
atom_modify map yes sort 0 0
processors * 1 1
read_data start.lmp
pair_style deepmd {model}
pair_coeff * * C O H
neighbor 1.0 bin
neigh_modify every 2 delay 0 check no
compute energy all pe/atom
compute stress all centroid/stress/atom NULL virial
thermo_style custom step pe pxx
thermo_modify format float %.15e
velocity all create 300 1 loop geom
fix md all nve
timestep 0.0002
dump last all custom 3 last.*.dump id x y z fx fy fz c_energy c_stress[*]
dump_modify last format float %.17e sort id
run 3
"""
TENSOR_SCRIPT = """
units metal
boundary p p p
processors * 1 1
read_data start.lmp
pair_style zero 4.0
pair_coeff * *
compute tensor all deeptensor/atom {model}
dump tensors all custom 1 tensors.dump id c_tensor[*]
dump_modify tensors format float %.17e sort id
run 0
"""


class Results(NamedTuple):
    """What LAMMPS has after three steps, between which it has built its list again."""

    coord: np.ndarray
    force: np.ndarray
    atom_energy: np.ndarray
    atom_virial: np.ndarray
    energy: float


def freeze(folder, model, stem="model"):
    """Write a model as a `.dp` and as a package, and return the package's path."""
    write_dp(folder / f"{stem}.dp", StoredModel(model, NeighborStats(shortest=1.0), "a test", 0))
    dptrain_command("convert", folder / f"{stem}.dp", folder / f"{stem}.pt2")
    return folder / f"{stem}.pt2"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return freeze(tmp_path_factory.mktemp("local"), random_model(**LOCAL))


@pytest.fixture(scope="module")
def passing(tmp_path_factory):
    return freeze(tmp_path_factory.mktemp("passing"), random_model(**PASSING))


@pytest.fixture(scope="module", params=["dpa4c", pytest.param("dpa4", marks=ALL)])
def bridged(request, tmp_path_factory):
    model = random_model(**BRIDGED[request.param])
    if model.core is not None:  # it then acts on some atoms of the liquid, and on most of the crowded one
        stats = NeighborStats()
        seen = liquid(spacing=2.2)
        stats.add_proximity(seen, find_edges(seen, model.config.cutoff), TYPE_MAP, model.config.cutoff)
        model.core.admit(stats)
    return freeze(tmp_path_factory.mktemp("bridged"), model)


def liquid(spacing=1.9):
    """Return 64 atoms in a skewed cell, in the orientation that LAMMPS wants."""
    structure = random_structure(64, periodic=True, spacing=spacing)
    box = np.tril(structure.box)
    return Structure(structure.coord @ np.linalg.inv(structure.box) % 1 @ box, structure.atype, box)


def crowded():
    """Return a liquid that overflows every `sel`, with one pair that is too close for the table."""
    structure = liquid(spacing=1.55)
    first, second = np.flatnonzero(structure.atype == 1)[:2]
    corner = np.full(3, 0.5 / 4) @ structure.box  # between the lattice's sites, in the first rank's half
    structure.coord[[first, second]] = corner + np.outer([-0.3, 0.3], [1, 0, 0])
    return structure


def droplet():
    """Return a cluster in the first half of a long box, so that the second rank has no atoms or ghosts."""
    cluster = random_structure(12, periodic=False)
    return Structure(cluster.coord + 10, cluster.atype, np.diag([60.0, 25, 25]))


def lammps(structure, model, ranks, script=SCRIPT, elements=("C", "O", "H")):
    """Run LAMMPS. By default, its types are in another order than the model's."""
    atoms = ase.Atoms(np.take(TYPE_MAP, structure.atype), structure.coord, cell=structure.box, pbc=True)
    ase.io.write("start.lmp", atoms, "lammps-data", specorder=list(elements), masses=True)
    Path("in.lammps").write_text(script.format(model=model))
    launcher = ["mpiexec", "-hosts", "127.0.0.1", "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, "lmp", "-in", "in.lammps"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)


def results_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    table = np.loadtxt("last.3.dump", skiprows=9)
    atom_virial = np.empty((len(table), 3, 3))
    for component, column in zip(COMPONENTS, table[:, 8:].T, strict=True):
        atom_virial[:, "xyz".index(component[0]), "xyz".index(component[1])] = -column / BAR
    energy = float(re.search(r"^\s+3\s+(\S+)\s+\S+\s*$", done.stdout, re.MULTILINE)[1])
    return Results(table[:, 1:4], table[:, 4:7], table[:, 7], atom_virial, energy)


def assert_as_predicted(package, structure, ranks, keywords="", **inputs):
    """Compare LAMMPS with the exact, uncompiled model on the frame that LAMMPS has reached."""
    actual = results_of(lammps(structure, f"{package} {keywords}", ranks))
    model = dptrain.load(package.with_suffix(".dp"))
    expected = model.predict(actual.coord, structure.atype, structure.box, atom_virial=True, **inputs)
    assert np.abs(expected.force).max() > 1e-3
    np.testing.assert_allclose(actual.force, expected.force, rtol=0, atol=1e-8)
    np.testing.assert_allclose(actual.atom_energy, expected.atom_energy, rtol=0, atol=1e-8)
    np.testing.assert_allclose(actual.energy, expected.energy, rtol=0, atol=1e-8)
    np.testing.assert_allclose(actual.atom_virial.sum(0), expected.virial, rtol=0, atol=1e-7)
    if not model.model.descriptor.exchanges:  # or else `predict` shares the virial out in another way
        np.testing.assert_allclose(actual.atom_virial, expected.atom_virial, rtol=0, atol=1e-8)


CASES = [(liquid, 1), (crowded, 1), (crowded, 2), (droplet, 2)]


def test_the_crowded_structure_overflows_sel_and_the_table():
    structure = crowded()
    edges = find_edges(structure, 4.0)
    assert np.bincount(edges.center).min() > 40
    assert edges.distance.min() < REACH < find_edges(liquid(), 4.0).distance.min()


@pytest.mark.parametrize(("make", "ranks"), CASES)
def test_a_local_model_gives_the_results_of_predict(local, make, ranks):
    structure = make()
    aparam = np.full((len(structure.atype), 1), 0.3)
    if ranks == 1:
        assert_as_predicted(local, structure, ranks, "aparam 0.3", aparam=aparam)
    else:
        assert_as_predicted(
            local, structure, ranks, "fparam 0.5 -1 aparam 0.3", fparam=[0.5, -1], aparam=aparam
        )


def droplet_at_the_border():
    """Return the droplet so near the middle of its box that the second rank has ghosts, but no atoms."""
    structure = droplet()
    structure.coord[:, 0] += 29.5 - structure.coord[:, 0].max()
    return structure


@pytest.mark.parametrize(("make", "ranks"), [*CASES[1:], (droplet_at_the_border, 2)])
def test_a_model_that_passes_messages_gives_the_results_of_predict(passing, make, ranks):
    assert_as_predicted(passing, make(), ranks, "charge_spin -1 2", charge_spin=[-1, 2])


@pytest.mark.parametrize(("make", "ranks"), [*CASES, (droplet_at_the_border, 2)])
def test_dpa4_with_zbl_and_dpa4c_with_a_core_give_the_results_of_predict(bridged, make, ranks):
    assert_as_predicted(bridged, make(), ranks)


@pytest.mark.parametrize("form", ["switched", pytest.param("linear", marks=ALL)])
def test_hybrids_and_pair_tables_give_the_results_of_predict(form, scratch):
    parts = [DESCRIPTORS["se_e3"] | {"rcut": 3.0}, DESCRIPTORS["se_e2_r"]]
    section = switched_section("hybrid", descriptor={"list": parts})
    if form == "linear":
        section = linear_section("dpa2", "se_e3_tebd", weights=[0.5, 2.0, -1.0])
    package = freeze(scratch, model_of(section))
    for make, ranks in CASES:
        assert_as_predicted(package, make(), ranks)


@pytest.mark.parametrize(("kind", "ranks"), [("dipole", 2), ("polar", 1)])
def test_deeptensor_gives_the_tensors_of_predict(kind, ranks):
    save_model("model.dp", fitting=VALUES[kind][0] | {"sel_type": [0, 2]}, descriptor={"sel": [30, 30, 30]})
    dptrain_command("freeze", "-c", "model.dp", "-o", "model.pth")
    structure = liquid()
    done = lammps(structure, "model.pth", ranks, TENSOR_SCRIPT, TYPE_MAP)
    assert done.returncode == 0, done.stdout + done.stderr
    expected = dptrain.load("model.dp").predict(structure.coord, structure.atype, structure.box)
    assert np.abs(expected.atom_value).max() > 1e-4
    actual = np.loadtxt("tensors.dump", skiprows=9)[:, 1:]
    np.testing.assert_allclose(actual, expected.atom_value.reshape(64, -1), rtol=0, atol=1e-9)


def test_a_charge_without_a_default_has_to_be_given(passing):
    done = lammps(liquid(), passing, ranks=1)
    assert done.returncode == 1
    assert re.search("dptrain: .*spin", done.stderr)


def test_two_atoms_on_one_site_stop_the_run(local):
    structure = liquid()
    structure.coord[1] = structure.coord[0]
    done = lammps(structure, f"{local} aparam 0.3", ranks=1)
    assert done.returncode == 1
    assert "dptrain: the model has no finite result" in done.stderr


def test_model_deviation_on_two_ranks(local, scratch):
    other = random_model(**LOCAL)
    with torch.no_grad():
        for weight in other.parameters():
            weight *= 1.1
    packages = [local, freeze(scratch, other, "other")]
    structure = liquid()
    reached = results_of(lammps(structure, f"{packages[0]} {packages[1]} out_freq 3 aparam 0.3", ranks=2))
    inputs = (reached.coord, structure.atype, structure.box)
    forces = [
        dptrain.load(package.with_suffix(".dp")).predict(*inputs, aparam=np.full((64, 1), 0.3)).force
        for package in packages
    ]
    deviation = np.linalg.norm(forces[0] - forces[1], axis=1) / 2
    expected = [deviation.max(), deviation.min(), deviation.mean()]
    np.testing.assert_allclose(np.loadtxt("model_devi.out")[-1, 4:7], expected, rtol=1e-5)


@pytest.mark.parametrize("fixture", ["local", "passing"])
def test_dp_test_finds_no_error_in_the_results_of_predict(fixture, request):
    package = request.getfixturevalue(fixture)
    structure = crowded()
    rng = np.random.default_rng(0)
    coord = structure.coord + rng.normal(0, 0.02, (3, 64, 3))
    inputs = {"charge_spin": np.array([[0.0, 1], [1, 2], [-2, 3]])}
    if fixture == "local":
        inputs = {"fparam": rng.random((3, 2)), "aparam": rng.random((3, 64, 1))}
    out = dptrain.load(package.with_suffix(".dp")).predict(coord, structure.atype, structure.box, **inputs)
    labels = {"energy": out.energy, "force": out.force, "virial": out.virial}
    write_system(
        "data", atype=structure.atype, coord=coord, box=structure.box, type_map=TYPE_MAP, **labels, **inputs
    )
    done = subprocess.run(
        ["dp", "test", "-m", package, "-s", "data", "-d", "out"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "outdated" not in done.stderr, done.stderr
    for letter, n_rows in ("e", 3), ("f", 3 * 64), ("v", 3):
        ours, theirs = np.hsplit(np.loadtxt(f"out.{letter}.out"), 2)
        assert len(theirs) == n_rows
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-7)


@ALL
def test_a_model_that_depends_on_the_first_atom_stops_on_two_ranks(scratch):
    package = freeze(scratch, random_model("dpa1_concat", descriptor={"set_davg_zero": False}))
    assert_as_predicted(package, liquid(), ranks=1)
    done = lammps(liquid(), package, ranks=2)
    assert done.returncode != 0
    assert "Run this model on one MPI rank" in done.stdout + done.stderr


@ALL
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("se_e2_r", {"truncate_neighbors": True}),
        ("dpa1_attention", {"truncate_neighbors": True}),
        ("dpa2", {}),
    ],
)
def test_the_other_descriptors(name, options, scratch):
    package = freeze(scratch, random_model(name, **options))
    for make, ranks in CASES:
        assert_as_predicted(package, make(), ranks)


def test_the_example_gives_our_forces_and_runs():
    """The model is that of `deploy/test_package.py`, so the two share a compiled program."""
    save_model("model.dp", "se_e2_a_one_side")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [EXAMPLE / "run.sh", "model.dp", "-var", "steps", "20"]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    largest, error = map(float, re.search(r"up to (\S+) eV/Å, are dptrain's to (\S+)", done.stdout).groups())
    assert largest > 0.005 and error < 1e-6
    assert Path("trajectory.dump").read_text().count("TIMESTEP") == 2
