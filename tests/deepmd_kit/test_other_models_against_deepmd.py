"""Values, pair tables, linear models, hybrids and three-body descriptors, in both programs."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import dptrain_command, mixed_systems, value_input, whole_input
from models import (
    DESCRIPTORS,
    VALUES,
    linear_section,
    model_of,
    model_section,
    random_structure,
    switched_section,
    write_pair_table,
)
from test_against_deepmd import DP, other_side

import dptrain
from dptrain.config.load import parse_plan
from dptrain.formats.any_model import read_model
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.job import Job
from dptrain.train.distributed import Ranks
from dptrain.train.setup.build import build_run
from dptrain.train.setup.start import Fresh, TrainFlags

pytestmark = [
    pytest.mark.skipif(DP is None, reason="needs DeePMD-kit's dp"),
    pytest.mark.usefixtures("scratch"),
]

# No atom sees its own images, between which a cut list would choose by chance.
CELL = random_structure(25, periodic=True, seed=5)


def save(section, path):
    section = section | {"truncate_neighbors": True}
    write_dp(Path(path), StoredModel(model_of(section), NeighborStats(), "a test", 0))
    return path


def evaluate_there(task, *paths):
    np.savez("cell.npz", coord=CELL.coord, box=CELL.box, atype=CELL.atype)
    other_side(task, "cell.npz", *paths)
    return [np.load(f"{path}.npz") for path in paths]


def assert_same_outputs(model, theirs, note=""):
    ours = model.predict(CELL.coord, CELL.atype, CELL.box)
    for key in theirs.keys() & {"energy", "atom_energy", "force", "virial"}:
        np.testing.assert_allclose(
            np.ravel(getattr(ours, key)), theirs[key].ravel(), 1e-11, 1e-10, err_msg=note
        )


def hybrid_of(*parts, **keys):
    return model_section("hybrid", descriptor={"list": list(parts)}, **keys)


def test_values_agree():
    def section(name, kind, fitting=None, **keys):
        return model_section(name, fitting=VALUES[kind][0] | (fitting or {}), **keys)

    with_vectors = [
        name for name in DESCRIPTORS if not name.startswith(("se_e2_r", "se_e3", "dpa4", "hybrid"))
    ]
    two_moments = [DESCRIPTORS["se_e2_a"], DESCRIPTORS["dpa1_concat"] | {"rcut": 3.0}]
    sections = [
        *(section(name, kind) for name in with_vectors for kind in ("dipole", "polar")),
        section("hybrid", "dipole", descriptor={"list": two_moments}),
        section("se_e2_a", "dipole", {"sel_type": [0, 2]}),
        section("dpa2", "polar", descriptor={"smooth": False}),
        section("se_e2_a", "polar", {"fit_diag": True, "scale": [0.5, 2.0, 3.0]}, atom_exclude_types=[1]),
        section("dpa1_plain", "polar", {"shift_diag": False, "scale": 2.0}),
        *(section(name, "dos") for name in ("se_e2_a", "se_e2_r", "dpa3")),
        *(section(name, "property") for name in ("se_e3", "dpa1_attention", "dpa4_preset")),
        section("dpa2", "property", {"intensive": True, "distinguish_types": False}, atom_exclude_types=[0]),
    ]
    paths = [save(each, f"{index}.dp") for index, each in enumerate(sections)]
    for each, path, theirs in zip(sections, paths, evaluate_there("evaluate_portable", *paths), strict=True):
        ours = dptrain.load(path).predict(CELL.coord, CELL.atype, CELL.box)
        assert np.abs(ours.value).max() > 1e-6
        for key in ("value", "atom_value"):
            np.testing.assert_allclose(
                getattr(ours, key).ravel(), theirs[key].ravel(), 1e-11, 1e-10, err_msg=str(each)
            )


def test_energies_agree():
    few_slots = [
        DESCRIPTORS["se_e2_a"] | {"sel": [2, 3, 2], "rcut": 3.5},
        DESCRIPTORS["se_e3"] | {"sel": [5, 2, 6]},
    ]
    short_table = linear_section("dpa1_concat", table_cutoff=4.0)
    short_table["models"][-1]["tab_file"] = write_pair_table("short.txt", end=3.0)
    sections = [
        *(model_section(name) for name in ("se_e3", "se_e3_tebd", "hybrid")),
        model_section(
            "se_e3", descriptor={"resnet_dt": True, "exclude_types": [[1, 2]], "env_protection": 0.2}
        ),
        model_section("se_e3", descriptor={"sel": [3, 4, 2]}),
        model_section("se_e3_tebd", descriptor={"tebd_input_mode": "strip", "exclude_types": [[0, 1]]}),
        model_section("se_e3_tebd", descriptor={"tebd_input_mode": "strip", "smooth": False, "sel": 9}),
        hybrid_of(
            DESCRIPTORS["se_e2_a"] | {"rcut": 3.0}, DESCRIPTORS["se_e2_r"], pair_exclude_types=[[0, 2]]
        ),
        hybrid_of(DESCRIPTORS["dpa3"], DESCRIPTORS["dpa2"], DESCRIPTORS["se_e2_r"] | {"rcut": 4.4}),
        hybrid_of(DESCRIPTORS["dpa1_attention"] | {"rcut": 3.0}, DESCRIPTORS["se_e3_tebd"]),
        hybrid_of(*few_slots),
        hybrid_of(*few_slots, DESCRIPTORS["dpa1_plain"] | {"sel": 16}),
        switched_section(),
        switched_section("dpa3", smin_alpha=0.3, srtab_add_bias=False, atom_exclude_types=[1]),
        linear_section("dpa1_attention", pair_exclude_types=[[0, 1]]),
        linear_section("dpa2", "dpa1_concat", weights=[0.3, -0.8, 2.0], table_cutoff=3.0, table_sel=12),
        short_table,
    ]
    paths = [save(each, f"{index}.dp") for index, each in enumerate(sections)]
    for each, path, theirs in zip(sections, paths, evaluate_there("evaluate_portable", *paths), strict=True):
        assert_same_outputs(dptrain.load(path), theirs, str(each))


def training_inputs(folder):
    """Return inputs by name. Their data lies in `folder`."""

    def of_value(kind, *arguments, **keys):
        return value_input(folder / f"data{len(list(folder.iterdir()))}", kind, *arguments, **keys)

    weighted = ("dipole", "atom_dipole", "atom_weight")
    inputs = {
        "dipole": of_value(
            "dipole", loss={"enable_atomic_weight": True}, labels=weighted, atom_exclude_types=[1]
        ),
        "polar": of_value("polar", "dpa3_dynamic", {"scale": [1.0, 2.0, 0.5]}),
        "polar_of_frames": of_value("polar", "dpa1_plain", {"fit_diag": True}, labels=["polarizability"]),
        "dos": of_value("dos", "se_e2_r"),
        "property": of_value("property", "dpa1_attention"),
        "mape": of_value("property", "dpa2", {"intensive": True}, {"loss_func": "mape"}),
        "rmse": of_value("property", "se_e2_a", {"distinguish_types": False}, {"loss_func": "rmse"}),
    }
    systems = mixed_systems(folder / "energies")
    table = write_pair_table(folder / "table.txt")
    linear = linear_section("dpa1_concat", "dpa1_plain", weights="mean")
    linear["models"][-1]["tab_file"] = table
    sections = {name: model_section(name) for name in ("se_e3", "se_e3_tebd", "hybrid")}
    sections |= {"switched": switched_section(use_srtab=table), "linear": linear}
    return inputs | {name: whole_input(systems, section) for name, section in sections.items()}


def test_statistics_and_twenty_steps_agree(scratch):
    # In these small cells, a list that is cut would choose by chance between an atom's own images.
    text = json.dumps(training_inputs(scratch)).replace("[14, 14, 12]", "[30, 32, 28]")
    inputs = json.loads(text.replace('sel": 20', 'sel": 24').replace('sel": 40', 'sel": 44'))
    for name, raw in inputs.items():
        raw["training"] |= {"numb_steps": 20, "disp_freq": 100, "save_freq": 100, "gradient_max_norm": 30.0}
        del raw["training"]["validation_data"], raw["training"]["enable_compile"]
        raw["model"]["data_stat_nbatch"] = 100  # all the data, so that the samples are the same
        Path(name).mkdir()
        Path(name, "input.json").write_text(json.dumps(raw))
    other_side("train_in_folders", *inputs)

    for name, raw in inputs.items():
        raw["model"]["truncate_neighbors"] = True
        run = build_run(parse_plan(raw, name)[0], TrainFlags(), Fresh(), Ranks(Job()))
        task = run.tasks[""]
        fresh = read_model(Path(name, "fresh.dp")).model
        # The bias of an excluded type has no effect.
        fresh.bias[~fresh.counted] = task.model.bias[~fresh.counted]
        statistics = (dict(model.named_buffers()) for model in (task.model, fresh))
        torch.testing.assert_close(*statistics, rtol=1e-9, atol=1e-11, msg=f"{name}: {{}}".format)
        task.model.load_state_dict(fresh.state_dict())

        frames = [frame for system in task.training.systems for frame in system.all_frames()]
        by_coord = {round(frame.structure.coord.sum(), 6): frame for frame in frames}
        steps = json.loads(Path(name, "steps.json").read_text())
        assert len(steps) == 20
        for number, theirs in enumerate(steps):
            batch = task.make_batch([by_coord[round(total, 6)] for total in theirs["coord"]])
            lr = run.schedule(number)
            loss = task.objective.evaluate(batch.tensors, task.loss_factors(lr)).sums[0]
            ours = {"loss": loss, **run.stepper([batch], batch.counts, lr, number).errors}
            expected = pytest.approx({key: theirs[key] for key in ours}, rel=1e-6)
            assert {key: value.item() for key, value in ours.items()} == expected, f"{name}, step {number}"


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_moves_both_ways_and_gets_the_same_report(kind, scratch):
    raw = value_input(scratch / "data", kind, atom_exclude_types=[1] if kind == "dipole" else [])
    dptrain_command("freeze", "-c", save(raw["model"], "model.dp"), "-o", "model.pth")
    systems = raw["training"]["training_data"]["systems"]
    Path("systems.txt").write_text("\n".join(systems[:2]))
    for side in ("ours", "theirs"):
        Path(side).mkdir()
    flags = ["test", "-m", "model.pth", "-f", "systems.txt", *(["-a"] if kind != "polar" else [])]
    done = subprocess.run([DP, *flags, "-d", "theirs/d"], capture_output=True, text=True, check=True)
    flags[2] = "model.dp"
    ours = dptrain_command(*flags, "-d", "ours/d").splitlines()

    theirs = [
        line.split("INFO    ")[1] for line in done.stderr.splitlines() if "MAE" in line or "RMSE" in line
    ]
    assert len(theirs) >= 3
    assert set(theirs) <= set(ours)
    files = sorted(path.name for path in Path("theirs").iterdir())
    assert files == sorted(path.name for path in Path("ours").iterdir())
    for name in files:
        ours_text, theirs_text = (Path(side, name).read_text() for side in ("ours", "theirs"))
        assert ours_text.partition("\n")[0] == theirs_text.partition("\n")[0]
        # DeePMD-kit shuffles nothing here, but lists the atoms of a frame by type.
        numbers = (np.sort(np.loadtxt(Path(side, name)), None) for side in ("ours", "theirs"))
        np.testing.assert_allclose(*numbers, atol=1e-10)
    shutil.rmtree("ours")


def test_a_pair_table_moves_as_a_pth():
    dptrain_command("freeze", "-c", save(switched_section(), "model.dp"), "-o", "model.pth")
    assert_same_outputs(dptrain.load("model.dp"), *evaluate_there("evaluate", "model.pth"))
