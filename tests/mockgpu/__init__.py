"""A mock GPU, on which a CUDA build of torch runs without a device. `run.py` starts a program on it.

torch's real CUDA code runs on the host: dispatch, device checks, allocators, streams, graphs and Inductor's
Triton back end. Below it, `driver.c` stands in for CUDA and counts what it is asked for. The values come from
`operators.py`, `kernels.py` and `packages.py`, which do each piece of work again on the CPU. docs/gpu.md says
what the mock can show, and what it cannot.

This module is all that a test needs. It can be imported without the mock.
"""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from functools import cache

# `run.py` sets this to "values" or "null".
MODE = os.environ.get("MOCKGPU")


@dataclass
class Counts:
    """What the host has asked of the device. Work that is captured or replayed counts in the last two only.

    Attributes:
        launches: All kernels, and the copies and fills within the device.
        outside: Those among the launches that no graph compiled by Inductor made.
        triton, blas: Those among the launches that went to Triton and to cuBLAS.
        to_device, to_host: Copies between the host and the device.
        syncs: Waits for a stream or the device.
        event_waits: Waits for an event.
        allocations, pins: Blocks of the device's memory, and of pinned memory, that were allocated.
        captured: Kernels and copies that were recorded in CUDA graphs.
        graph_launches: Replays of CUDA graphs.
    """

    launches: int = 0
    outside: int = 0
    triton: int = 0
    blas: int = 0
    to_device: int = 0
    bytes_to_device: int = 0
    to_host: int = 0
    syncs: int = 0
    event_waits: int = 0
    allocations: int = 0
    pins: int = 0
    captured: int = 0
    graph_launches: int = 0

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


@cache
def driver():
    """Return the library that is built from `driver.c`. It has to be loaded before torch."""
    return ctypes.CDLL(os.environ["MOCKGPU_DRIVER"], ctypes.RTLD_GLOBAL)


def counts():
    """Return the counts of all threads since the process began. Subtract two to measure a piece of code."""
    return Counts(*(ctypes.c_long * len(fields(Counts))).in_dll(driver(), "mock_counts"))


@contextmanager
def without_values():
    """Compute nothing, so that torch costs the host what it would with a GPU, less the driver's own time.

    Triton's kernels are launched as on a device only under `--null`.
    """
    from mockgpu import operators

    operators.uninstall()
    driver().mock_always_dry(1)
    try:
        yield
    finally:
        driver().mock_always_dry(0)
        operators.install()
