"""Real processes of dptrain, alone or as ranks, for tests that signal or kill them."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

TRAIN = [sys.executable, "-m", "dptrain", "train", "input.json"]


def folder_with(config, name):
    Path(name).mkdir()
    Path(name, "input.json").write_text(json.dumps(config))
    return Path(name)


@contextmanager
def running(folder, command=TRAIN, log="log", **environment):
    """The process, whose `output()` is what it has printed so far."""
    path = folder / log
    with (
        path.open("w") as file,
        subprocess.Popen(
            command, cwd=folder, stdout=file, stderr=file, env=os.environ | environment
        ) as process,
    ):
        process.output = path.read_text
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextmanager
def ranks(folder, size=2, command=TRAIN):
    """Started as `srun` would, so that each one's exit status can be seen."""
    shared = {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_TASKS_PER_NODE": str(size), "SLURM_NODEID": "0"}
    shared |= {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}
    shared |= {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                running(folder, command, f"log{n}", SLURM_PROCID=n, SLURM_LOCALID=n, **shared)
            )
            for n in map(str, range(size))
        ]


def wait_until(condition, process, pause=0.01):
    while not condition():
        assert process.poll() is None, process.output()
        time.sleep(pause)


def assert_ends(processes, status, timeout=400):
    for process in processes:
        assert process.wait(timeout) == status, process.output()
        # One node's torchrun may log a traceback of its own, if the other's has closed their store first.
        own = [line for line in process.output().splitlines() if "torch/distributed/elastic/" not in line]
        assert not any("Traceback" in line for line in own), process.output()
