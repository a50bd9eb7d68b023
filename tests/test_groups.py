"""Frames are sorted into groups by their config_type, for weights, the held-out split and all reports."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.io import write
from inputs import dptrain_command, enter, load_input, save_model, train, weights, whole_input
from models import TYPE_MAP, random_structure

import dptrain
from dptrain.data.datasets import Dataset
from dptrain.data.system import Needs, config_type_counts

COUNTS = {"bulk": 40, "1.10": 5, "a surface $x$": 4, None: 6, "single": 1}


def frames(counts=COUNTS, energy=lambda name, index: -9.0, info=lambda name: {}):
    rng = np.random.default_rng(0)
    made = []
    for name, count in counts.items():
        for index in range(count):
            structure = random_structure(3 + index % 2, periodic=False, seed=len(made))
            atoms = Atoms(np.take(TYPE_MAP, structure.atype), structure.coord)
            atoms.arrays["forces"] = rng.normal(size=(len(atoms), 3))
            atoms.info = {"energy": len(atoms) * (energy(name, index) + rng.normal(0, 0.01)), **info(name)}
            if name:
                atoms.info["config_type"] = name
            made.append(atoms)
    return made


def grouped_input(path, **training):
    config = whole_input([str(path)], **training)
    config["loss"] = {}
    return config


def divided(path, seed):
    config = grouped_input(path, validation_fraction=0.05, validation_seed=seed, validation_data={})
    Path("input.json").write_text(json.dumps(config))
    training = load_input(Path("input.json"))[0].training
    needs = Needs(TYPE_MAP)
    return map(config_type_counts, Dataset(training.training_data, needs).divided(needs, training))


@pytest.mark.parametrize("packed", [False, True])
def test_test_reports_the_errors_of_each_group(packed, scratch):
    write("all.xyz", frames())
    if packed:
        dptrain_command("pack", "all.xyz", "-o", "all.hdf5")
    data = "all.hdf5" if packed else "all.xyz"
    output = dptrain_command("test", "-m", save_model(), "-s", data, "--json", "--plot", "parity.svg")
    groups = {group["name"]: group for group in json.loads(Path("test.json").read_text())["groups"]}
    assert {name: group["frames"] for name, group in groups.items()} == {
        name or "Default": count for name, count in COUNTS.items()
    }
    model = dptrain.load("frozen_model.dp")
    errors = [
        model.predict(atoms.positions, [TYPE_MAP.index(name) for name in atoms.symbols]).force
        - atoms.arrays["forces"]
        for atoms in frames()
        if atoms.info.get("config_type") == "1.10"
    ]
    assert groups["1.10"]["force"]["rmse"] == pytest.approx(np.sqrt(np.square(np.vstack(errors)).mean()))
    assert "errors by config_type" in output and "a surface $x$" in Path("parity.svg").read_text()


def test_data_without_groups_gets_no_table_of_them(scratch):
    write("plain.xyz", frames({None: 3}))
    assert "config_type" not in dptrain_command("test", "-m", save_model(), "-s", "plain.xyz")


@pytest.mark.parametrize("seed", range(8))
def test_the_split_covers_every_group_and_leaves_each_a_frame_to_train_on(seed, scratch):
    write("all.xyz", frames())
    kept, held = divided("all.xyz", seed)
    assert len(kept) == len(COUNTS) and set(held) == set(kept) - {"single"}
    assert sum(kept.values()) + sum(held.values()) == sum(COUNTS.values())


@pytest.mark.parametrize(
    ("sizes", "n_held"), [([1] * 180 + [20], 10), ([4] * 100, 40), ([1] * 20 + [180], 10)]
)
def test_many_tiny_groups_neither_starve_nor_swell_the_held_out_set(sizes, n_held, scratch):
    write("all.xyz", frames({f"g{number}": size for number, size in enumerate(sizes)}))
    _, held = divided("all.xyz", 0)
    assert sum(held.values()) == n_held


def test_the_weight_of_a_group_is_that_of_its_frames(scratch):
    write("plain.xyz", frames())
    write(
        "weighted.xyz", frames(info=lambda name: {"config_weight": {"1.10": 7.0, None: 0.5}.get(name, 1.0)})
    )
    by_group = grouped_input(scratch / "plain.xyz")
    by_group["training"]["training_data"]["config_type_weights"] = {"1.10": 7, "Default": 0.5}
    results = []
    for config in (by_group, grouped_input(scratch / "weighted.xyz"), grouped_input(scratch / "plain.xyz")):
        enter(scratch / f"run{len(results)}")
        train(config)
        results.append(weights())
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    assert not torch.equal(results[0]["fitting.head.w"], results[2]["fitting.head.w"])

    by_group["training"]["training_data"]["config_type_weights"] = {"Bulk": 2}
    enter(scratch / "misspelt")
    assert 'names "Bulk", which no frame has' in train(by_group, status=1)


def test_the_final_table_and_full_validations_have_the_errors_of_test(scratch):
    write("all.xyz", frames())
    config = grouped_input("all.xyz") | {
        "validating": {"full_validation": True, "validation_metric": "F:RMSE"}
    }
    lines = train(config).splitlines()
    dptrain_command("test", "-m", "model.ckpt.pt", "-s", "all.xyz", "--json")
    groups = {group["name"]: group for group in json.loads(Path("test.json").read_text())["groups"]}
    expected = f"{1000 * groups['bulk']['force']['rmse']:.4g}"
    row = next(line.split() for line in lines if line.startswith("    bulk "))
    assert (row[1], row[-1]) == ("40", expected)
    assert any(line.startswith("  by config_type") and f"bulk {expected}" in line for line in lines)


def test_check_judges_a_frame_against_its_own_group(scratch):
    def energy(name, index):
        # A whole group lies high, and one of its frames has the energy of the others.
        return -6.0 if name == "gas" and index else -9.0

    write("all.xyz", frames({"bulk": 60, "gas": 8}, energy))
    Path("input.json").write_text(json.dumps(grouped_input("all.xyz", validation_data=None)))
    output = dptrain_command("check", "input.json")
    assert "energy outliers    1\n" in output and "frame 60 (gas)" in output
    assert "gas: 8 frames" in output
