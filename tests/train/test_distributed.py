"""Training in several processes, over Gloo."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from inputs import assert_same_run, load_input, train, weights, whole_input, write_labelled
from processes import assert_ends, folder_with, free_port, ranks, running, wait_until

from dptrain import job as job_module
from dptrain.data.sampling import BatchGroups, order_state, resume_order
from dptrain.errors import UserError
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.job import Job
from dptrain.train.datasets import open_data
from dptrain.train.distributed import Ranks
from dptrain.train.optim import Optimizer, Schedule
from dptrain.train.runner import ModelRunner
from dptrain.train.step import TrainStep
from dptrain.train.table import Tabulation
from dptrain.train.task import Task


def sampler(folder):
    return open_data(load_input(folder / "input.json")[0], seed=3).training


@pytest.mark.slow
def test_two_torchrun_nodes_give_the_gradient_of_one_process_on_the_same_frames(scratch):
    # One batch in each system, of different sizes and with different labels, and a window that holds both.
    systems = [
        write_labelled(scratch / "cell", 20, 1, periodic=True),
        write_labelled(scratch / "cluster", 5, 3, periodic=False, labels=("energy", "force")),
    ]
    config = whole_input(systems, numb_steps=32, save_freq=1, max_ckpt_keep=0, enable_compile=True)
    opened = load_input(folder_with(config, "seeds") / "input.json")[0]

    def steps(seed):
        groups = BatchGroups(open_data(opened, seed).training, 2)
        return [next(groups) for _ in range(32)]

    def is_mixed(draws):
        return draws[0].cost() != draws[1].cost()

    seed = next(seed for seed in range(20) if any(map(is_mixed, steps(seed)[1:])))
    config["training"]["seed"] = seed
    config["optimizer"] = {"adam_beta1": 0}  # the first moment is then the gradient
    folder = folder_with(config, "run")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-port", free_port()]
    commands = [
        [*launch, "--master-addr", "127.0.0.1", "--node-rank", n, "-m", "dptrain", "train", "input.json"]
        for n in "01"
    ]
    with running(folder, commands[0]) as first, running(folder, commands[1], "log1") as second:
        assert_ends([first, second], 0)
        assert "in each of 2 processes" in first.output() and "no recompilation" in first.output()

    config = load_input(folder / "input.json")[0]
    for step, draws in enumerate(steps(seed)[1:], start=2):
        if step > 2 and not is_mixed(draws):
            continue
        before, after = (read_checkpoint(folder / f"model.ckpt-{n}.pt") for n in (step - 1, step))
        task = Task("", config, before.models[""], open_data(config, seed))
        batch = task.make_batch([frame for draw in draws for frame in draw.read()])
        optimizer = Optimizer({"": task}, config)
        train_step = TrainStep(ModelRunner(config.training), Tabulation(), optimizer, Ranks(Job()))
        train_step([batch], batch.counts, Schedule(config.learning_rate, 32)(step - 1), 0)
        for name, moments in optimizer.state_dict().items():
            expected = moments["exp_avg"]
            assert (after.run["optimizer"][name]["exp_avg"] - expected).norm() < 1e-9 * expected.norm()


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_they_go_on_as_if_unbroken(systems):
    config = whole_input(systems, numb_steps=60, save_freq=1000, disp_avg=True)
    unbroken = folder_with(config, "unbroken")
    stopped = folder_with(config, "stopped")
    with ranks(unbroken) as both:
        assert_ends(both, 0)
        assert both[1].output() == ""
    with ranks(stopped) as both:
        wait_until(lambda: "step 4/" in both[0].output(), both[0])
        both[1].send_signal(signal.SIGTERM)
        assert_ends(both, 75, timeout=30)
    alone = Path(shutil.copytree(stopped, "alone", symlinks=True))
    with ranks(stopped) as both:
        assert_ends(both, 0)
    assert_same_run(stopped, unbroken)

    os.chdir(alone)  # one process that takes both batches of each step
    train(config | {"training": config["training"] | {"accumulate_batches": 2}})
    torch.testing.assert_close(weights(), weights("../unbroken"), rtol=1e-7, atol=1e-9)
    assert "at step 60 of 70" in train(config | {"training": config["training"] | {"numb_steps": 70}})


@pytest.mark.parametrize(("victim", "moment"), [(0, "step 2/"), (1, "Compiling")])
@pytest.mark.slow
def test_a_rank_that_is_killed_ends_the_other(systems, scratch, monkeypatch, victim, moment):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(scratch / "cache"))
    config = whole_input(systems, numb_steps=10**8, save_freq=1000, enable_compile=moment == "Compiling")
    with ranks(folder_with(config, "run")) as both:
        wait_until(lambda: moment in both[0].output(), both[0])
        both.pop(victim).kill()
        assert_ends(both, 1, timeout=15)
        assert "Another process of this run has ended" in both[0].output()


@pytest.mark.slow
def test_a_frame_that_is_not_finite_on_one_rank_stops_both_with_its_name(scratch):
    folder = folder_with(
        whole_input([write_labelled(scratch / "huge", 8, 30, periodic=True)], numb_steps=40), "run"
    )
    force = np.load("huge/set.000/force.npy")
    force[4, 0] = 1e200
    np.save("huge/set.000/force.npy", force)
    with ranks(folder) as both:
        assert_ends(both, 1)
        assert all("huge/set.000 frame 4. " in rank.output() for rank in both)
    assert all(tensor.isfinite().all() for tensor in weights(folder).values())


def named(draw):
    return [(system.name, indices) for system, indices in draw.parts]


@pytest.mark.slow
def test_a_signal_ends_a_rank_that_waits_for_the_others(systems):
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with running(folder_with(whole_input(systems), "run"), **variables) as alone:
        wait_until(lambda: "Meeting" in alone.output(), alone)
        time.sleep(0.5)
        alone.terminate()
        assert_ends([alone], 75, timeout=15)


def test_steps_hold_every_batch_once_and_batches_of_like_cost(systems):
    folder = folder_with(whole_input(systems), "run")
    plain = sampler(folder)
    groups = BatchGroups(sampler(folder), 4)
    drawn = [plain.draw() for _ in range(256)]
    steps = [next(groups) for _ in range(64)]
    dealt = [draw for step in steps for draw in step]
    assert sorted(map(named, dealt)) == sorted(map(named, drawn))

    def efficiency(draws):
        costs = np.reshape([draw.cost() for draw in draws], (-1, 4))
        return costs.mean() / costs.max(1).mean()

    assert efficiency(drawn) < 0.8 < 0.95 < efficiency(dealt)


@pytest.mark.parametrize("taken", [0, 5, 32, 40])
def test_the_order_goes_on_from_any_step_and_repeats_nothing_with_another_size(systems, taken):
    folder = folder_with(whole_input(systems), "run")
    groups = BatchGroups(first := sampler(folder), 3)
    for _ in range(taken):
        next(groups)
    state = order_state(first, groups.position())
    used = first.draws
    resumed, same = resume_order(sampler(folder), state, 3)
    assert same
    for _ in range(40):
        assert [named(d) for d in next(resumed)] == [named(d) for d in next(groups)]
    assert resume_order(sampler(folder), state, 2)[0].position().draws == used


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Set a launcher's variables on a node of 64 cores, and return the job."""

    def job(affinity=64, quota="max 100000", **variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity))
        monkeypatch.setattr("dptrain.job.OWN_CPUS", range(affinity))
        monkeypatch.setattr(job_module, "_QUOTA", tmp_path / "cpu.max")
        (tmp_path / "cpu.max").write_text(quota)
        return Job.from_environment()

    return job


SRUN = {
    "SLURM_STEP_NUM_TASKS": 11,
    "SLURM_PROCID": 9,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 2,
    "SLURM_JOB_ID": 7,
}
SRUN |= {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "r[2-3]n[07-09,12],x1",
}
TORCHRUN = {
    "RANK": 5,
    "WORLD_SIZE": 8,
    "LOCAL_RANK": 1,
    "LOCAL_WORLD_SIZE": 4,
    "MASTER_ADDR": "a",
    "MASTER_PORT": 9,
}


def test_the_launcher_is_read_from_the_environment(environment):
    assert environment(**SRUN) == Job(9, 11, 1, 3, "r2n07", 15427)
    assert environment(**SRUN, **TORCHRUN) == Job(5, 8, 1, 4, "a", 9)
    assert environment(SLURM_NTASKS=8, SLURM_PROCID=0) == Job()  # a batch script without srun
    with pytest.raises(UserError, match="RANK is not set"):
        environment(WORLD_SIZE=2)


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 64),
        ({"affinity": 6}, 6),
        ({"quota": "250000 100000"}, 3),
        ({"SLURM_PROCID": 0, "SLURM_CPUS_ON_NODE": 8}, 8),
        ({"NSLOTS": 4}, 4),
        (SRUN | {"SLURM_CPUS_PER_TASK": 5, "SLURM_CPUS_ON_NODE": 15, "affinity": 5}, 5),
        (SRUN | {"SLURM_CPUS_ON_NODE": 12}, 4),
        (TORCHRUN | {"affinity": 32}, 8),
        (TORCHRUN | {"SLURM_PROCID": 0, "SLURM_CPUS_PER_TASK": 16}, 4),
    ],
)
def test_threads_follow_the_allocation(environment, variables, cores):
    assert environment(**variables).cores() == cores
