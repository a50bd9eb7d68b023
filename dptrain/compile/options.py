"""Inductor's options and decompositions for each device, and the folder of the compile cache.

This module does not import Dynamo, because the folder has to be chosen before that is imported.
"""

import hashlib
import logging
import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from dptrain.files import cache_root
from dptrain.model import activations, grouped, table

log = logging.getLogger(__name__)

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

DEFAULT_OPTIONS: Mapping[str, Any] = {
    "max_autotune": False,
    "epilogue_fusion": False,
    "triton.cudagraphs": False,
    # Its patterns take seconds to set up. One moves biases out of fused kernels, and on a GPU another pads
    # matrices if that was faster on the example.
    "pattern_matcher": False,
    # Inductor keeps these in a folder of /tmp that any user can make first, and trusts half-written ones.
    "cpp_cache_precompile_headers": False,
    "aot_inductor.precompile_headers": False,
}

CPU_OPTIONS: Mapping[str, Any] = {
    # One C++ file for a whole graph: each file costs the compiler a second or two of headers.
    "cpp_wrapper": True,
    # The part that only calls the kernels is one huge function, which takes minutes to optimise.
    "cpp_wrapper_build_separate": True,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.enable_floating_point_contract_flag": "fast",
    # All indices come from `graph/`, which has checked them.
    "assert_indirect_indexing": False,
}

CUDA_OPTIONS: Mapping[str, Any] = {
    # Triton is reported to fail on the large reductions that Inductor would fuse otherwise.
    "max_fusion_size": 8,
    "triton.persistent_reductions": False,
    # Inductor chooses this kind of reduction by the example's sizes, and guards on them.
    "triton.mix_order_reduction": False,
    # Kernels would be timed at every start, on the few atoms of the first check.
    "triton.autotune_pointwise": False,
    # Triton 3.7.1 is reported to give wrong sums now and then, if a reduction overwrites its input.
    "inplace_buffers": False,
    # A launch has at most 65,535 blocks along its second axis, which the edges outgrow.
    "triton.max_tiles": 1,
}


def use_lasting_cache() -> Path:
    """Choose the folder of the compile cache, unless the user has placed it, and return it.

    Call this before importing Dynamo, which fills the variable in with its own default. Kernels are built
    for one CPU and thread count, and cluster nodes of several kinds share a home folder.
    """
    # SymPy reads this when Dynamo imports it. With its usual 1,000 entries, it derives each index many times.
    os.environ.setdefault("SYMPY_CACHE_SIZE", "200000")
    if placed := os.environ.get(_CACHE_VARIABLE):
        try:
            Path(placed).mkdir(parents=True, exist_ok=True)
            return Path(placed)
        except OSError as error:
            log.warning(
                f"{_CACHE_VARIABLE} is passed over, since {placed} cannot be made ({error.strerror})."
            )
    folder = cache_root() / f"torch-{torch.__version__}-{cpu_name()}-{torch.get_num_threads()}-threads"
    os.environ[_CACHE_VARIABLE] = str(folder)
    return folder


def cpu_name() -> str:
    """Return a short name that differs between CPUs with different features."""
    features = sorted(torch.cpu.get_capabilities().items())
    return f"{platform.machine()}-{hashlib.sha256(repr(features).encode()).hexdigest()[:8]}"


def with_defaults(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return dptrain's options for a device, with `options` in place of those that it names."""
    device_options = CPU_OPTIONS if device.type == "cpu" else CUDA_OPTIONS
    return {**DEFAULT_OPTIONS, **device_options, **options}


def decompositions(device: torch.device) -> dict[Any, Callable[..., torch.Tensor]]:
    """Return the plain operations that a compiler puts in place of dptrain's operators on a device.

    The operators that a CPU keeps are those for which it has kernels in `native/`.
    """
    if device.type == "cpu":
        return dict(activations.DECOMPOSITIONS)
    return activations.DECOMPOSITIONS | table.DECOMPOSITIONS | grouped.DECOMPOSITIONS
