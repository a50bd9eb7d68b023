"""Real stages of DP-GEN. These run where `dpgen` and DeePMD-kit's `dp` are on the PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ase
import numpy as np
import pytest
from inputs import dptrain_command, mixed_systems, save_model, whole_input
from models import TYPE_MAP, model_section, random_structure

import dptrain

DPGEN, DP = shutil.which("dpgen"), shutil.which("dp")
pytestmark = [
    pytest.mark.skipif(not (DPGEN and DP), reason="needs dpgen and DeePMD-kit's dp"),
    pytest.mark.timeout(1800),
]

COLLECTED = ["frozen_model.pth", "model.ckpt.pt", "checkpoint", "lcurve.out", "train.log"]
# DP-GEN's keys for each way to start from an earlier task's folder.
STARTS = {
    "--finetune": lambda task: {"training_finetune_model": [str(task / "frozen_model.pth")]},
    "--init-model": lambda task: {"training_init_model": True, "training_iter0_model_path": [str(task)]},
    "--init-frz-model": lambda task: {
        "training_init_frozen_model": [str(task / "frozen_model.pth")],
        "one_h5": True,
    },
}


def stage(folder, label_command="false", **keys):
    """Run DP-GEN, which ends after the first training that no exploration follows. Return its folder."""
    systems = mixed_systems(folder / "data")
    config = whole_input([])
    config["model"]["descriptor"]["sel"] = [20, 20, 20]
    del config["training"]["validation_data"], config["model"]["type_map"]
    parameters = {
        "type_map": TYPE_MAP,
        "mass_map": "auto",
        "init_data_prefix": str(folder / "data"),
        "init_data_sys": [Path(each).name for each in systems],
        "sys_configs": [],
        "numb_models": 1,
        "train_backend": "pytorch",
        "default_training_param": config,
        "model_devi_jobs": [],
        **{"model_devi_dt": 0.001, "model_devi_skip": 0},
        **{"model_devi_f_trust_lo": 0.05, "model_devi_f_trust_hi": 0.2},
        **{"fp_task_min": 1, "fp_task_max": 1},
    }
    if "fp_style" not in keys:
        parameters |= {"fp_style": "vasp", "fp_pp_path": ".", "fp_pp_files": [], "fp_incar": "INCAR"}
    local = {
        "machine": {
            "batch_type": "Shell",
            "context_type": "LocalContext",
            "local_root": "./",
            "remote_root": str(folder / "remote"),
        },
        "resources": {"number_node": 1, "cpu_per_node": 1, "gpu_per_node": 0, "group_size": 4},
    }
    commands = {"train": f"{sys.executable} -m dptrain", "model_devi": "lmp", "fp": label_command}
    machine = {name: {"command": command, **local} for name, command in commands.items()}
    (folder / "remote").mkdir()
    (folder / "param.json").write_text(json.dumps(parameters | keys))
    (folder / "machine.json").write_text(
        json.dumps({"api_version": "1.0", "deepmd_version": "3.2.0", **machine})
    )
    done = subprocess.run(
        [DPGEN, "run", "param.json", "machine.json"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    last = len(keys.get("model_devi_jobs", []))
    assert (folder / "record.dpgen").read_text().split()[-2:] == [str(last), "2"]
    return folder / f"iter.{last:06}/00.train"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    keys = {"numb_models": 2, "dp_compress": True, "dp_train_skip_neighbor_stat": True}
    return stage(tmp_path_factory.mktemp("dpgen"), **keys)


def test_a_stage_leaves_compressed_models_that_deepmd_runs(first, scratch):
    for task in ("000", "001"):
        assert all((first / task / name).stat().st_size for name in COLLECTED)
    data = first / "data.init/s20"
    graphs = [first / f"graph.{task}.pth" for task in ("000", "001")]
    assert [graph.resolve().name for graph in graphs] == ["frozen_model_compressed.pth"] * 2
    subprocess.run([DP, "--pt", "model-devi", "-m", *graphs, "-s", data, "-o", "theirs"], check=True)
    dptrain_command(
        "model-devi", "-m", *(first / task / "model.ckpt.pt" for task in ("000", "001")), "-s", data
    )
    ours, theirs = np.loadtxt("model_devi.out"), np.loadtxt("theirs")
    assert ours[:, 4].min() > 1e-3  # the seeds differ
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    print(f"largest relative difference: {np.abs(ours[:, 1:] / theirs[:, 1:] - 1).max():.1e}")


@pytest.mark.parametrize("flag", STARTS)
def test_a_stage_starts_from_an_earlier_model(first, flag, scratch):
    keys = STARTS[flag](first / "000")
    keys["default_training_param"] = json.loads((first / "001/input.json").read_text())
    keys["default_training_param"]["learning_rate"] |= {"start_lr": 1e-12, "stop_lr": 1e-13}
    task = stage(scratch, **keys) / "000"
    assert all((task / name).stat().st_size for name in COLLECTED)
    # At that rate, nothing but the start can have given it the first model's forces.
    pair = [[0, 0, 0], [1, 0, 0]], [0, 1]
    before, after = (dptrain.load(each / "model.ckpt.pt").predict(*pair) for each in (first / "000", task))
    np.testing.assert_allclose(after.force, before.force, rtol=1e-6)


@pytest.mark.skipif(not os.environ.get("DPTRAIN_TEST_ALL"), reason="DP-GEN waits half a minute at each stage")
@pytest.mark.skipif(not shutil.which("lmp"), reason="needs lmp")
def test_a_whole_iteration_explores_with_packages(scratch):
    """A random model stands in for the DFT code."""
    start = random_structure(20, periodic=True)
    atoms = ase.Atoms(np.take(TYPE_MAP, start.atype), start.coord, cell=start.box, pbc=True)
    atoms[np.argsort(start.atype)].write("POSCAR")
    teacher = save_model(scratch / "teacher.dp")
    config = whole_input([], model_section("se_e2_a_one_side"))
    del config["training"]["validation_data"], config["model"]["type_map"]
    job = {"sys_idx": [0], "temps": [300], "trj_freq": 2, "nsteps": 10, "ensemble": "nvt"}
    files = {"input_fn": "frame", "output_fn": "labelled"}
    second = stage(
        scratch,
        label_command=f"{sys.executable} -m dptrain predict -m {teacher} -s frame -o labelled",
        train_backend="pytorch-exportable",
        default_training_param=config,
        dp_train_skip_neighbor_stat=True,
        numb_models=2,
        sys_configs=[[str(scratch / "POSCAR")]],
        model_devi_jobs=[job],
        model_devi_dt=0.0002,
        model_devi_f_trust_lo=0.0,
        model_devi_f_trust_hi=100.0,
        fp_style="custom",
        fp_params={"input_fmt": "deepmd/npy", "output_fmt": "deepmd/npy", **files},
        fp_task_max=3,
    )

    iteration = scratch / "iter.000000"
    explored = iteration / "01.model_devi/task.000.000000"
    assert "graph.000.pt2" in (explored / "input.lammps").read_text()
    checkpoints = [iteration / f"00.train/{task}/model.ckpt.pt" for task in ("000", "001")]
    forces = [dptrain.load(path).predict(start.coord, start.atype, start.box).force for path in checkpoints]
    deviation = np.linalg.norm(forces[0] - forces[1], axis=1) / 2
    # LAMMPS gets the positions with ten decimals, and prints seven digits.
    np.testing.assert_allclose(np.loadtxt(explored / "model_devi.out")[0, 4], deviation.max(), rtol=1e-5)
    (energies,) = iteration.glob("02.fp/data.000/*/set.000/energy.npy")
    assert len(np.load(energies)) == 3
    assert "02.fp/data.000" in (second / "000/train.log").read_text()
    assert dptrain.load(second / "graph.000.pt2").package is not None
