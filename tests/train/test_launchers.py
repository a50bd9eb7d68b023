"""Jobs of several processes: how each launcher's are recognised, and how they end when one fails or hangs."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from inputs import assert_same_run, whole_input, with_edits
from processes import assert_ends, folder_with, free_port, ranks, running

from dptrain.errors import UserError
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.job import Job
from dptrain.model.device import put_own_gpu_first
from dptrain.train import distributed, watchdog

# As Slurm 22.05 sets them for task 0 of `srun -n 4`.
SRUN = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_STEP_NODELIST": "n1"}
SRUN |= {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}
PTY = SRUN | {"SLURM_PTY_PORT": 40405}


def open_mpi(rank, size=2, local_size=2):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def hydra(rank, size=2):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}


def job_with(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr(os, "getpid", lambda: 300)
    monkeypatch.setattr(os, "getpgrp", lambda: 200)
    return Job.from_environment()


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        pytest.param(PTY | {"SLURM_TASK_PID": 100}, 0, 1, id="typed into the shell"),
        pytest.param(PTY | {"SLURM_TASK_PID": 300}, 0, 4, id="the task itself"),
        pytest.param(PTY | {"SLURM_TASK_PID": 200}, 0, 4, id="in the task's script"),
        pytest.param(
            PTY | {"SLURM_TASK_PID": 100, "SLURM_PROCID": 3}, 3, 4, id="a task without the terminal"
        ),
        pytest.param(PTY | open_mpi(1), 1, 2, id="Open MPI in the shell"),
        pytest.param(SRUN | hydra(1), 1, 2, id="Hydra, which srun starts"),
        pytest.param(SRUN | hydra(0, 1), 0, 1, id="Hydra with one process"),
        pytest.param(SRUN | {"PMI_RANK": 0, "PMI_SIZE": 4}, 0, 4, id="srun with PMI"),
        pytest.param(open_mpi(1) | {"RANK": 0, "WORLD_SIZE": 1}, 0, 1, id="runs that are meant to be apart"),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, rank, size):
    job = job_with(monkeypatch, variables)
    assert (job.rank, job.size) == (rank, size)


@pytest.mark.parametrize("variables", [{"PMI_RANK": 0, "PMI_SIZE": 2}, {"PMIX_RANK": 1}])
def test_an_unknown_launcher_is_refused(monkeypatch, variables):
    with pytest.raises(UserError, match="Start them with torchrun, srun, or the mpirun of"):
        job_with(monkeypatch, variables)


def test_processes_that_mpirun_has_bound_use_all_their_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda launcher: range(64))
    monkeypatch.setattr("dptrain.job.OWN_CPUS", range(32))
    monkeypatch.setattr("dptrain.job._QUOTA", tmp_path / "absent")
    assert job_with(monkeypatch, open_mpi(1)).cores() == 32


@pytest.mark.parametrize(
    ("variables", "n_gpus", "visible"),
    [
        ({}, 4, "1,2,3,0"),
        ({"CUDA_VISIBLE_DEVICES": "5,2"}, 2, "2,5"),
        ({"CUDA_VISIBLE_DEVICES": "3"}, 1, "3"),
    ],
)
def test_each_rank_sees_its_own_gpu_first(monkeypatch, variables, n_gpus, visible):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(distributed, "choose_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: n_gpus)
    put_own_gpu_first(local_rank=1)
    assert distributed.Ranks(Job(rank=1, size=2, local_rank=1)).device == torch.device("cuda", 0)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "bench"])
def test_a_rank_takes_its_gpu_before_inductor_can_start_the_driver(systems, command):
    program = (
        "import os, sys, dptrain.model.device as device; from dptrain.cli.main import main; "
        "is_late = lambda: 'torch._inductor' in sys.modules; "
        "device.put_own_gpu_first = lambda rank: os._exit(2 if is_late() else 40 + rank); main()"
    )
    arguments = [sys.executable, "-c", program, command, "input.json"]
    folder = folder_with(whole_input(systems), "run")
    variables = os.environ | {name: str(value) for name, value in open_mpi(1).items()}
    assert subprocess.run(arguments, cwd=folder, env=variables, timeout=60).returncode == 41


@pytest.mark.slow
def test_the_processes_of_mpirun_form_one_job(systems):
    folder = folder_with(whole_input(systems), "run")
    with ExitStack() as stack:
        shared = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": free_port()}
        both = [stack.enter_context(running(folder, log=f"log{n}", **open_mpi(n), **shared)) for n in (0, 1)]
        assert_ends(both, 0)
        assert "in each of 2 processes" in both[0].output()


@pytest.mark.slow
def test_mpirun_on_several_nodes_asks_for_the_first(systems):
    with running(folder_with(whole_input(systems), "run"), MASTER_ADDR="", **open_mpi(0, size=4)) as job:
        assert_ends([job], 1)
        assert "-x MASTER_ADDR" in job.output()


def with_mishap(method, statement, call):
    """Return the command of a rank with little patience. Rank 1 runs `statement` in one call of `method`."""
    program = f"""
import itertools, os, signal, subprocess, sys, threading
from dptrain.cli.main import main
from dptrain.errors import UserError
from dptrain.train import distributed, watchdog
from dptrain.train.run import Run
from dptrain.train.step import TrainStep

watchdog.PATIENCE_SECONDS, watchdog._SLOWEST_STEP = 6, 1
distributed._SAVING_SECONDS = 60 if os.environ["SLURM_PROCID"] == "0" else 1
original, calls = {method}, itertools.count(1)

def method(self, *arguments, **keys):
    if next(calls) == {call} and os.environ["SLURM_PROCID"] == "1":
        {statement}
    return original(self, *arguments, **keys)

{method} = method
main(["train", "input.json"])
"""
    return [sys.executable, "-c", program]


@pytest.mark.parametrize(
    ("method", "statement", "message"),
    [
        ("TrainStep.__call__", "while True: pass", "The process of rank 1 hangs"),
        ("Run.next_batches", "threading.Event().wait()", "The process of rank 1 hangs"),
        ("TrainStep.__call__", "os.kill(os.getpid(), signal.SIGSTOP)", "cannot be reached"),
        ("TrainStep.__call__", "os.kill(os.getpid(), signal.SIGKILL)", "has ended"),
    ],
)
@pytest.mark.slow
def test_the_leader_saves_all_steps_when_another_rank_hangs_or_dies(systems, method, statement, message):
    folder = folder_with(whole_input(systems, save_freq=100), "run")
    with ranks(folder, command=with_mishap(method, statement, call=7)) as both:
        assert_ends(both if "hangs" in message else both[:1], 1)
        assert message in both[0].output() and "checkpoint is model.ckpt-6.pt" in both[0].output()
    assert read_checkpoint(folder / "model.ckpt.pt").steps == 6


@pytest.mark.slow
def test_a_failure_in_one_ranks_step_is_saved_and_a_long_wait_is_no_hang(systems):
    config = whole_input(systems, save_freq=100)
    unbroken = folder_with(config, "unbroken")
    failed = folder_with(config, "failed")
    work = "import time\\nend = time.time() + 9\\nwhile time.time() < end: pass"
    compiling = f"subprocess.run([sys.executable, '-c', '{work}'])"
    compiling = f"self._runner.is_compiling = True; {compiling}; self._runner.is_compiling = False"
    with ranks(unbroken, command=with_mishap("TrainStep.__call__", compiling, call=7)) as both:
        assert_ends(both, 0)

    with ranks(failed, command=with_mishap("TrainStep._run", "raise UserError('No program.')", 7)) as both:
        assert_ends(both, 1)
        assert all(
            "No program.\nThe last good checkpoint is model.ckpt-6.pt" in rank.output() for rank in both
        )
    with ranks(failed) as both:
        assert_ends(both, 0)
    assert_same_run(failed, unbroken)


@pytest.mark.slow
def test_several_ranks_go_back_together_after_a_divergence(systems):
    folder = folder_with(with_edits(whole_input(systems), {"learning_rate.start_lr": 1e200}), "run")
    with ranks(folder) as both:
        assert_ends(both, 1)
        assert all("has diverged" in rank.output() for rank in both)
    assert read_checkpoint(folder / "model.ckpt.pt").steps == 0


def test_a_suspended_job_and_a_busy_process_are_not_overdue(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(watchdog.time, "monotonic", lambda: now[0])
    dog = watchdog.Watchdog()

    def is_overdue_after(looks, seconds_between=1):
        for _ in range(looks):
            now[0] += seconds_between
            overdue = dog.is_overdue()
        return overdue

    assert not is_overdue_after(1000)  # this thread computes all the while
    with dog.collective():
        assert not is_overdue_after(1, seconds_between=10**6)
        assert is_overdue_after(300)
    with dog.step(lambda: False):
        now[0] += 10
    with dog.step(lambda: False):
        assert not is_overdue_after(900)
        assert is_overdue_after(200)
