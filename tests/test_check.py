"""`check` and `neighbor-stat`, and what training makes of the same data."""

import json
import re
import shutil
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest
from inputs import assert_same_run, dptrain_command, enter, train, weights, whole_input, write_labelled
from models import RCUT, TYPE_MAP, model_section
from systems import write_system

from dptrain.data import find, sampling
from dptrain.data.find import find_systems
from dptrain.data.sampling import Sampler
from dptrain.data.system import Needs
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.graph.edges import find_edges
from dptrain.train import datasets as coverage
from dptrain.train import datasets as edge_counts


def check(config, status=0):
    Path("input.json").write_text(json.dumps(config))
    return dptrain_command("check", "input.json", status=status)


def change(system, name, frame, value):
    values = np.load(path := f"{system}/set.000/{name}.npy")
    values[frame] = value
    np.save(path, values)


def test_every_problem_is_reported_in_one_pass(systems):
    change(systems[0], "force", 1, np.nan)
    change(systems[0], "energy", 1, np.inf)
    change(systems[0], "box", 2, 0)
    change(systems[0], "box", 3, 0.05 * np.eye(3).ravel())
    change(systems[1], "coord", 8, 1.0)
    Path(systems[2], "set.000/box.npy").unlink()
    Path(systems[2], "set.000/force.npy").write_bytes(b"")
    Path(systems[3], "type_map.raw").write_text("O H Na")
    output = check(whole_input([*systems, "absent"], validation_data=None), status=1)
    for problem in (
        *(
            "s20/set.000/force.npy: frame 1 holds nan",
            "energy.npy: frame 1 holds inf",
            "frame 2 has no volume",
        ),
        *("s20/set.000 frame 3: a cell of", "s5/set.000 frame 8: atoms", "s8/set.000/box.npy is missing"),
        *("s8/set.000/force.npy is empty", "names Na", "absent does not exist", "has 9 problems"),
    ):
        assert problem in output

    config = whole_input(systems[:2], validation_data=None)
    config["training"]["training_data"] |= json.loads(
        "{" + re.search("training_data:\n(.*)", output)[1] + "}"
    )
    assert "10, of 5 to 20 atoms" in check(config)
    train(config)


def test_the_summary_finds_outliers_and_shared_frames(systems):
    change(systems[1], "energy", 3, 500)
    change(systems[2], "force", 2, 100)
    twin = shutil.copytree(systems[3], "twin")
    np.save("twin/set.000/coord.npy", np.load("twin/set.000/coord.npy").astype(np.float32))
    change(twin, "coord", 0, 1.01 * np.load("twin/set.000/coord.npy")[0])
    output = check(whole_input(systems, validation_data={"systems": "twin"}))
    assert re.search(r"energy outliers +1\n.*s5/set.000 frame 3: \+1", output)
    assert re.search(r"force outliers +1\n.*s8/set.000 frame 2: 173 eV/Å", output)
    assert re.search(r"also in training +3 frames\n *twin/set.000 frame 1 is .*s11/set.000 frame 1", output)
    assert "energy in 24, force in 24, virial in 24" in output and "No problems found." in output


def test_check_refuses_settings_that_do_not_fit(systems):
    assert "4 systems" in check(
        whole_input([], training_data={"systems": systems, "batch_size": [1]}, validation_data=None), 1
    )
    assert "nothing to learn" in check(
        whole_input([write_labelled("bare", 4, 2, periodic=False, labels=[])]), 1
    )


def test_neighbor_stat_counts_a_lattice(scratch):
    cell = {"coord": [[[0, 0, 0], [1.5, 1.5, 1.5]]], "box": 3 * np.eye(3)}
    write_system("salt", atype=[0, 1], type_map=["Cs", "Cl"], **cell)
    output = dptrain_command("neighbor-stat", "-s", "salt", "-r", 3.1, "-t", "Cl", "Na", "Cs")
    assert "min_nbor_dist: 2.598076" in output and "max_nbor_size: [8 0 8]" in output
    assert "[14]" in dptrain_command("neighbor-stat", "-r", 3.1, "--mixed-type")
    Path("salt/type_map.raw").unlink()
    assert "[8 8]" in dptrain_command("neighbor-stat", "-r", 3.1)


def count_only_a_sample(monkeypatch):
    monkeypatch.setattr(coverage, "DENSEST_WORK", 0)
    monkeypatch.setattr(coverage, "densest_frames", lambda *_: [])


@pytest.mark.parametrize(
    ("name", "value", "message"), [("force", np.nan, "holds nan"), ("coord", 0, "same place")]
)
def test_large_data_is_refused_as_it_is_read_and_the_run_goes_on_without(
    scratch, monkeypatch, name, value, message
):
    monkeypatch.setattr(find, "CHECKED_ON_OPENING", 0)
    monkeypatch.setattr(coverage, "SAMPLED_WORK", 0)
    count_only_a_sample(monkeypatch)
    order = Sampler(
        find_systems([write_labelled("big", 6, 60, periodic=True)], Needs(TYPE_MAP)), "mixed:4", seed=3
    )
    order.seek(12)
    late = order.next_batch()[0].source[1]  # a frame that nothing reads before step 13
    change("big", name, late, value)
    dptrain_command("pack", "big", "-o", "big.hdf5")
    config = whole_input(
        [], model_section("se_e2_a", data_stat_nbatch=1), validation_data=None, numb_steps=16
    )
    config["training"]["training_data"] = {"systems": "big.hdf5", "batch_size": "mixed:4"}
    output = train(config, status=1)
    assert message in output and f"frame {late}" in output and "last good checkpoint" in output
    config["training"]["training_data"]["exclude_frames"] = {"big.hdf5": [late]}
    assert "Continuing from" in train(config)
    assert all(tensor.isfinite().all() for tensor in weights().values())


def test_a_sample_misses_no_element_and_training_completes_its_survey(scratch, monkeypatch):
    monkeypatch.setattr(coverage, "SAMPLED_WORK", 100)
    count_only_a_sample(monkeypatch)
    monkeypatch.setattr(sampling, "STATISTICS_PER_BATCH", 10)
    atype = np.zeros((300, 3), int)
    atype[211, 0] = 2
    coord = np.tile([[0, 0, 0], [1.0, 0, 0], [0, 9, 0]], (300, 1, 1))
    coord[150, 2, 1] = 0.8
    energy = np.where(atype == 2, -40.0, -3.0).sum(1)
    write_system("rare", atype=[0] * 3, type_map=TYPE_MAP, coord=coord, energy=energy, real_atom_types=atype)
    config = whole_input(
        [], training_data={"systems": "rare", "batch_size": 150}, validation_data=None, numb_steps=2
    )
    output = train(config)
    assert "in a sample" in output and "distance 1.000" in output and "No training frame has H." in output
    np.testing.assert_allclose(weights()["bias"], [-3, 0, -40], atol=1e-9)
    assert read_checkpoint(Path("model.ckpt.pt")).branches[""].neighbor_stats.shortest == pytest.approx(0.8)


@pytest.mark.parametrize("counted", [10**6, 300])
def test_batches_keep_to_a_budget_of_edges(systems, monkeypatch, counted):
    monkeypatch.setattr(edge_counts, "EDGE_COUNT_WORK", counted)
    opened = find_systems(systems, Needs(TYPE_MAP))
    sampler = Sampler(
        opened, "edges:1000", seed=0, count_edges=lambda each: edge_counts.count_edges(each, RCUT)
    )
    edges = [sum(len(find_edges(f.structure, RCUT).center) for f in sampler.next_batch()) for _ in range(30)]
    assert max(edges) <= (1000 if counted > 300 else 1100) and np.median(edges) > 600


@pytest.mark.parametrize("batch_size", ["mixed:3", "edges:600"])
def test_a_run_with_a_split_and_no_seed_or_type_map_resumes_exactly(systems, batch_size):
    model = model_section("dpa1_concat")
    del model["type_map"]
    training = {"training_data": {"systems": systems, "batch_size": batch_size}, "validation_fraction": 0.25}
    config = whole_input(
        [], model, seed=None, validation_data={"numb_btch": 2}, accumulate_batches=2, **training
    )
    config["training"] |= {"numb_steps": 6}
    enter("unbroken")
    assert re.findall(r"total +(\d+)", train(config)) == ["18", "6"]
    assert json.loads(Path("out.json").read_text())["model"]["type_map"] == TYPE_MAP
    assert "No problems" in dptrain_command("check", "out.json")
    tested = dptrain_command("test", "-m", "model.ckpt.pt", "--valid-data", "input.json")
    assert sum(map(int, re.findall(r"test data : (\d+)", tested))) == 6

    shutil.copytree(".", "../resumed", symlinks=True)
    Path("../resumed/model.ckpt-6.pt").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("../resumed")
        assert "at step 4 of 6" in train(config)
    assert_same_run(".", "../resumed")


def test_a_type_map_is_not_guessed_where_its_order_matters(scratch):
    ase.io.write("a.xyz", [ase.Atoms(f, [[0, 0, 0], [1, 0, 0]], info={"energy": 1.0}) for f in ("HO", "NH")])
    model = model_section("se_e2_a", descriptor={"sel": [4, 4, 4]})
    del model["type_map"]
    config = whole_input(["a.xyz"], model, validation_data=None, numb_steps=1)
    assert "descriptor.sel refers to types by their order" in train(config, status=1)
    write_system("bare", atype=[0], coord=np.zeros((1, 1, 3)))
    assert "bare does not name its elements" in train(whole_input(["bare"], model), status=1)

    model["type_map"] = TYPE_MAP
    assert "frame 1 has N" in train(config, status=1)
    config["training"]["training_data"]["exclude_frames"] = {"a.xyz": [1]}
    train(config)
    del model["type_map"]
    enter("tuned")
    shutil.copy("../a.xyz", ".")
    train(config, "--init-model", "../model.ckpt.pt")
    assert json.loads(Path("out.json").read_text())["model"]["type_map"] == TYPE_MAP


def test_systems_that_lack_a_label_of_the_loss_are_named(systems):
    no_force = write_labelled("no_force", 6, 3, periodic=True, labels=["energy", "virial"])
    no_energy = write_labelled("no_energy", 7, 2, periodic=True, labels=["force"])
    config = whole_input([*systems, no_force], numb_steps=1) | {"loss": {}}
    config["training"]["validation_data"]["systems"] = [no_energy]
    for output in train(config), dptrain_command("check", "input.json"):
        assert "1 of the 5 training systems" in output and "no_force: no force in 3 of 3 frames" in output
        assert "validation systems" in output and "no_energy: no energy in 2 of 2 frames" in output
        assert "no virial in" not in output  # it is no part of this loss


def test_a_long_list_of_unlabelled_systems_is_cut(systems):
    for number in range(30):
        write_labelled(f"many/{number}", 2, 1 + (number == 29), periodic=False, labels=["energy"])
    output = train(whole_input([*systems, "many"], numb_steps=1) | {"loss": {}})
    assert output.count("no force in") == 20 and "and 10 more systems" in output
    assert "many/29: no force in 2 of 2 frames" in output
