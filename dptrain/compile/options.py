"""Inductor's options, and the folder of the compile cache.

This module does not import Dynamo, because the folder has to be chosen before that is imported.
"""

import hashlib
import logging
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from dptrain.files import cache_root

log = logging.getLogger(__name__)

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

DEFAULT_OPTIONS: Mapping[str, Any] = {
    "shape_padding": True,
    "max_autotune": False,
    "epilogue_fusion": False,
    "triton.cudagraphs": False,
    "max_fusion_size": 8,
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
    # Its patterns take seconds to set up, and the one that applies moves biases out of fused kernels.
    "pattern_matcher": False,
    # The limit of 8 is for Triton's sake.
    "max_fusion_size": 64,
    "cpp.enable_floating_point_contract_flag": "fast",
    # All indices come from `graph/`, which has checked them.
    "assert_indirect_indexing": False,
}

PACKAGE_OPTIONS: Mapping[str, Any] = {
    # A package takes as many threads as its process has. The count here only decides which loops to share.
    "cpp.dynamic_threads": True,
    "cpp.threads": 8,
}


def use_lasting_cache() -> Path:
    """Choose the folder of the compile cache, unless the user has placed it, and return it.

    Call this before importing Dynamo, which fills the variable in with its own default. Kernels are built
    for one CPU and thread count, and cluster nodes of several kinds share a home folder.
    """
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
    device_options = CPU_OPTIONS if device.type == "cpu" else {}
    return {**DEFAULT_OPTIONS, **device_options, **options}
