"""What the launcher and the scheduler have given this process: its rank, its peers and its cores."""

import math
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dptrain.errors import UserError

# This is read before torch is imported. Under `OMP_PROC_BIND`, that binds the main thread to one CPU.
OWN_CPUS = os.sched_getaffinity(0)
# The cores of a job on this node, as Slurm, PBS and Grid Engine state them.
_CORES_OF_JOB = ("SLURM_CPUS_ON_NODE", "NCPUS", "NSLOTS")
# The CPU time that a container allows, as a quota and a period.
_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_LAUNCHERS = "torchrun, srun, or the mpirun of Open MPI, MPICH or Intel MPI"


class _MpiVariables(NamedTuple):
    """The names under which an `mpirun` states the fields of a `Job`."""

    rank: str
    size: str
    local_rank: str
    local_size: str


_MPI_LAUNCHERS = (
    _MpiVariables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    # Hydra serves MPICH and Intel MPI. `srun --mpi=pmi2` sets only the first two.
    _MpiVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Signs of other launchers.
_OTHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_OTHER_RANKS = ("PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")


@dataclass(frozen=True)
class Job:
    """One of `size` processes that train together, and one of `local_size` on its node.

    Attributes:
        address, port: Where they meet. The address is empty if neither the launcher nor the user gave it.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = ""
    port: int = 0

    @classmethod
    def from_environment(cls) -> "Job":
        """Read the variables of `torchrun`, `mpirun` or `srun`.

        They are tried in that order, since a process also inherits those of the launchers around its own.
        """
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return cls._under_torchrun()
        for names in _MPI_LAUNCHERS:
            if names.local_size in os.environ:
                return cls._under_mpirun(names)
        if _number("SLURM_STEP_NUM_TASKS", 1) > 1:
            return cls() if _is_typed_into_srun_shell() else cls._under_srun()
        has_peers = any(_number(name, 1) > 1 for name in _OTHER_SIZES)
        if has_peers or any(_number(name, 0) > 0 for name in _OTHER_RANKS):
            raise UserError(
                "This is one of several processes from a launcher that dptrain does not know. "
                f"Start them with {_LAUNCHERS}."
            )
        return cls._under_torchrun()

    @classmethod
    def _under_torchrun(cls) -> "Job":
        if (size := _number("WORLD_SIZE", 1)) == 1:
            return cls()
        return cls(
            rank=_number("RANK"),
            size=size,
            local_rank=_number("LOCAL_RANK", 0),
            local_size=_number("LOCAL_WORLD_SIZE", 1),
            address=_text("MASTER_ADDR"),
            port=_number("MASTER_PORT"),
        )

    @classmethod
    def _under_mpirun(cls, names: _MpiVariables) -> "Job":
        rank, size, local_rank, local_size = map(_number, names)
        if size == 1:
            return cls()
        # No variable names the first node. The folder stands for the job, since it holds one at a time.
        address = "127.0.0.1" if local_size == size else os.environ.get("MASTER_ADDR", "")
        return cls(rank, size, local_rank, local_size, address, _port(zlib.crc32(bytes(Path.cwd()))))

    @classmethod
    def _under_srun(cls) -> "Job":
        return cls(
            rank=_number("SLURM_PROCID"),
            size=_number("SLURM_STEP_NUM_TASKS"),
            local_rank=_number("SLURM_LOCALID"),
            local_size=_expand_counts(_text("SLURM_STEP_TASKS_PER_NODE"))[_number("SLURM_NODEID")],
            address=os.environ.get("MASTER_ADDR") or _first_host(_text("SLURM_STEP_NODELIST")),
            port=_port(_number("SLURM_JOB_ID") * 61 + _number("SLURM_STEP_ID")),
        )

    def cores(self) -> int:
        """Return this process's share of the cores that the job may use."""
        own = len(OWN_CPUS)
        node = os.cpu_count() or 1
        # Each of these bounds the cores of all the job's processes on this node together.
        shared = [node, *(_number(name, node) for name in _CORES_OF_JOB)]
        if _QUOTA.is_file():
            quota, period = _QUOTA.read_text(encoding="ascii").split()
            if quota != "max":
                shared.append(math.ceil(int(quota) / int(period)))
        if "SLURM_PROCID" not in os.environ or "RANK" in os.environ:
            # The processes share the cores of their launcher, which may have bound each to a few of them.
            # They also share one Slurm task.
            launcher = len(os.sched_getaffinity(os.getppid()))
            shared += [max(own, launcher), _number("SLURM_CPUS_PER_TASK", node)]
        return max(1, min(min(shared) // self.local_size, own, _number("SLURM_CPUS_PER_TASK", node)))


def _is_typed_into_srun_shell() -> bool:
    """Tell whether this command was typed into the shell of `srun --pty`, which only task 0 has.

    SLURM_PTY_PORT does not suffice. The tasks of `srun --pty dptrain` have it too, and those of an `srun`
    that is typed into the shell inherit it. But a task and the commands of its script are in the task's
    process group, whereas an interactive shell gives each command a group of its own.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID") > 0:
        return False
    return _number("SLURM_TASK_PID", 0) not in (os.getpid(), os.getpgrp())


def _port(job_number: int) -> int:
    """Choose a port below those that Linux hands out by itself, and different for jobs that share a node."""
    return _number("MASTER_PORT", 15000 + job_number % 15000)


def _first_host(hosts: str) -> str:
    """Return the first name in a Slurm list such as `node[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _expand_counts(counts: str) -> list[int]:
    """Return the tasks of each node, from a Slurm list such as `4(x2),3`."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]


def _text(name: str) -> str:
    """Read an environment variable that the launcher must have set."""
    if not os.environ.get(name):
        raise UserError(
            f"This is one of several processes, but {name} is not set. Start them with {_LAUNCHERS}."
        )
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    """Read an environment variable as a number. The launcher must have set it, unless it has a default."""
    if default is not None and not os.environ.get(name):
        return default
    if not (value := _text(name)).isdecimal():
        raise UserError(f'The environment variable {name} is "{value}", and should be a number.')
    return int(value)
