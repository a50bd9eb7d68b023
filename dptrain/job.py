"""What the launcher and the scheduler have given this process: its rank, its peers and its cores."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from dptrain.errors import UserError

# The cores of a job on this node, as Slurm, PBS and Grid Engine state them.
_CORES_OF_JOB = ("SLURM_CPUS_ON_NODE", "NCPUS", "NSLOTS")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Job:
    """One of `size` processes that train together, and one of `local_size` on its node.

    Attributes:
        address, port: Where they meet.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = ""
    port: int = 0

    @classmethod
    def from_environment(cls) -> "Job":
        """Under `torchrun` or `srun`. The tasks of a batch script that uses neither are not ranks."""
        if "RANK" in os.environ or _number("SLURM_STEP_NUM_TASKS", 1) == 1:
            if (size := _number("WORLD_SIZE", 1)) == 1:
                return cls()
            local = _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1)
            return cls(_number("RANK"), size, *local, _text("MASTER_ADDR"), _number("MASTER_PORT"))
        # Below the ports that Linux hands out by itself, and different for steps that share a node.
        port = 15000 + (_number("SLURM_JOB_ID") * 61 + _number("SLURM_STEP_ID")) % 15000
        return cls(
            _number("SLURM_PROCID"),
            _number("SLURM_STEP_NUM_TASKS"),
            _number("SLURM_LOCALID"),
            _expand_counts(_text("SLURM_STEP_TASKS_PER_NODE"))[_number("SLURM_NODEID")],
            os.environ.get("MASTER_ADDR") or _first_host(_text("SLURM_STEP_NODELIST")),
            _number("MASTER_PORT", port),
        )

    def cores(self) -> int:
        """This process's share of the cores that the job may use."""
        own, node = len(os.sched_getaffinity(0)), os.cpu_count() or 1
        shared = [node, *(_number(name, node) for name in _CORES_OF_JOB)]
        if _QUOTA.is_file() and (quota := _QUOTA.read_text(encoding="ascii").split())[0] != "max":
            shared.append(math.ceil(int(quota[0]) / int(quota[1])))
        if "SLURM_PROCID" not in os.environ or "RANK" in os.environ:
            # torchrun's processes inherit one set of cores, and one Slurm task.
            shared += [own, _number("SLURM_CPUS_PER_TASK", node)]
        return max(1, min(min(shared) // self.local_size, own, _number("SLURM_CPUS_PER_TASK", node)))


def _first_host(hosts: str) -> str:
    """Of a Slurm list such as `node[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _expand_counts(counts: str) -> list[int]:
    """Of a Slurm list such as `4(x2),3`."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise UserError(
            f"This is one of several processes, but {name} is not set. Start them with torchrun or srun."
        )
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    if not (value := _text(name)).isdecimal():
        raise UserError(f'The environment variable {name} is "{value}", and should be a number.')
    return int(value)
