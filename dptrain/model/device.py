"""Choosing where a model runs, and saying so when it has too little memory there."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dptrain.errors import UserError

# The numbers of two options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

# On a CPU torch raises a plain `RuntimeError`, and compiled code says only which call failed.
_OUT_OF_MEMORY_SIGNS = (
    "can't allocate memory",
    "std::bad_alloc",
    "aoti_torch_empty_strided",
    "out of memory",
)
_SMALLER_BATCHES = (
    "Ask for more, or lower training_data.batch_size and raise training.accumulate_batches to match; "
    "a run that has begun then continues with --restart."
)


def choose_device(name: str | None = None) -> torch.device:
    """Return the device of this name or, without a name, the GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *gpus, "cuda"] if gpus else ["cpu"]
    if name is not None and name not in available:
        raise UserError(f'There is no device "{name}" here, only {", ".join(available)}.')
    device = torch.device(name or available[-1])
    # The count comes from NVML, which also lists GPUs whose driver is too old for this build of torch.
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"There is a GPU, but torch {torch.__version__} cannot start CUDA {torch.version.cuda} on it. "
            "Install a build of torch that suits the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    return device


def put_own_gpu_first(local_rank: int) -> None:
    """Make the GPU of one of a node's several processes the first that it sees.

    Compiled code names its device, so one compilation then serves them all. The other GPUs stay visible,
    since NCCL reaches them directly.

    The driver reads the order only once. Counting GPUs does not start it, but importing Inductor 2.11 does.
    """
    n_gpus = torch.cuda.device_count()
    if n_gpus > 1:  # a scheduler may show each process its own GPU and no other
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:n_gpus] if visible else [str(index) for index in range(n_gpus)]
        own = local_rank % n_gpus
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[own:] + gpus[:own])


def limit_threads(cores: int) -> None:
    """Use no more threads than the job has cores, unless `OMP_NUM_THREADS` gives their number.

    torch counts the node's cores, of which a job may have few.
    """
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(min(torch.get_num_threads(), cores))


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, only to fault them in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def describe_device(device: torch.device) -> str:
    """Name a device for the log."""
    if device.type == "cuda":
        return f"CUDA, {torch.cuda.get_device_name(device)}"
    threads = torch.get_num_threads()
    return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that the host or the device has run out of memory."""
    if isinstance(error, RuntimeError):
        return any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    return isinstance(error, MemoryError)


def memory_advice(when: str, advice: str = _SMALLER_BATCHES) -> str:
    """Return the message that the memory ran out `when`, such as "in step 7"."""
    return f"The memory ran out {when}. {advice}"


@contextmanager
def memory_errors_explained(
    when: str = "before the first step", advice: str = _SMALLER_BATCHES
) -> Iterator[None]:
    """Turn a lack of memory within the block into a `UserError` with advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise UserError(memory_advice(when, advice)) from error
        raise
