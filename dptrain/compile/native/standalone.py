"""Linking the native operators into a package's library, so that it needs only libtorch to run.

Inductor calls each operator as a C function, which is in an object file that joins the link. The matrix
products are OpenBLAS's here too, so a package carries that library as a file of its own.
"""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dptrain.compile.cache import entry_path, load_entry, save_entry
from dptrain.compile.internals import building
from dptrain.compile.internals.fusing import fused_thin_products, inline_sigmoid
from dptrain.compile.internals.symbolic import GraphPass
from dptrain.compile.native import operators
from dptrain.compile.native.rewrite import native_ops, use_native_kernels
from dptrain.compile.options import cpu_name
from dptrain.compile.scratch import environment_variable, scratch_folder

# The levels of the x86-64 ABI, with the extensions that each adds. `standalone.cpp` checks the same ones.
_EXTENSIONS = {
    "x86-64-v2": ("sse4_2", "popcnt"),
    "x86-64-v3": ("avx2", "fma3", "bmi", "bmi2"),
    "x86-64-v4": ("avx512_f", "avx512_vl", "avx512_bw", "avx512_dq", "avx512_cd"),
}
CPU_LEVELS = tuple(_EXTENSIONS)
# The bits in Inductor's vectors. It has none for the oldest level, and an unknown width turns them off.
_VECTOR_BITS = {"x86-64-v2": 1, "x86-64-v3": 256, "x86-64-v4": 512}

_MAIN_FILE = "standalone.cpp"
_OBJECT = "dptrain_kernels.o"
# Each package calls its own copy of the operators, which may be for another level than its neighbour's.
_FLAGS = (*operators.FLAGS, "-fvisibility=hidden")
_C_FUNCTION = re.compile(r"^AOTITorchError aoti_torch_cpu_(\w+)\([^)]*\)", re.MULTILINE)
# The libraries of C, C++ and OpenMP give their names a version, which `nm` prints after this sign.
_VERSION_SIGN = "@"
# libtorch exports all the vector functions of the library Sleef, whose names begin so.
_SLEEF = "Sleef_"


def this_cpu() -> str:
    """Return the highest of `CPU_LEVELS` that this machine runs or, if it runs none, a name for its CPU."""
    return next(filter(runs_here, reversed(CPU_LEVELS)), cpu_name())


def oldest_cpu() -> str:
    """Like `this_cpu`, for code that computes nothing on the CPU and should run on as many as possible."""
    return next(filter(runs_here, CPU_LEVELS), cpu_name())


def runs_here(cpu: str) -> bool:
    """Return whether this machine has the instructions of a result of `this_cpu`.

    Ask before loading a package: its own check ends the process, and knows only `CPU_LEVELS`.
    """
    if cpu == cpu_name():
        return True
    if platform.machine() != "x86_64" or cpu not in CPU_LEVELS:
        return False
    capabilities = torch.cpu.get_capabilities()
    levels = CPU_LEVELS[: CPU_LEVELS.index(cpu) + 1]
    return all(capabilities[extension] for level in levels for extension in _EXTENSIONS[level])


@contextmanager
def targeting(cpu: str) -> Iterator[dict[str, Any]]:
    """Have the compiler build for a result of `this_cpu`, and yield Inductor's options for that."""
    if cpu not in CPU_LEVELS:
        yield {}
        return
    with building.building_for(cpu):
        yield {"cpp.simdlen": _VECTOR_BITS[cpu]}


@contextmanager
def linked_kernels(cpu: str) -> Iterator[dict[str, Any]]:
    """Yield the options with which AOTInductor builds a library for `cpu` that holds the native operators.

    The compilation must happen within the block.
    """
    with scratch_folder() as folder, targeting(cpu) as options, inline_sigmoid(), fused_thin_products():
        Path(folder, _OBJECT).write_bytes(_object_file(cpu))
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("LIBRARY_PATH")]))
        with environment_variable("LIBRARY_PATH", search_path):
            yield {
                "post_grad_custom_pre_pass": GraphPass(use_native_kernels),
                "aot_inductor.custom_ops_to_c_shims": _declarations(),
                # After a colon, the linker takes a name as it is.
                "aot_inductor.custom_op_libs": [f":{_OBJECT}"],
                **options,
            }


def build_facts(cpu: str) -> list[str]:
    """Return what `linked_kernels` puts into a library, for the key under which that is cached."""
    return [cpu, operators.source(_MAIN_FILE), *_FLAGS]


def companion_files() -> dict[str, bytes]:
    """Return the files that belong beside a package's library, by name: OpenBLAS and its licences."""
    wheel = operators.openblas_wheel()
    licences = wheel.read_text("licenses/LICENSE.txt")
    assert licences is not None
    return {
        "openblas.library": operators.openblas_path().read_bytes(),
        "openblas.licenses": licences.encode(),
    }


def imports_missing_in_deepmd(library: bytes) -> list[str]:
    """Return the names that a package's library needs from libtorch, and that DeePMD-kit's 2.11 lacks.

    torch does not promise that an older libtorch runs what a newer one has compiled.
    """
    with scratch_folder() as folder:
        path = Path(folder, "library.so")
        path.write_bytes(library)
        listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", str(path)], text=True)
    symbols = [line.split() for line in listing.splitlines()]
    # The other kind is a weak symbol, which may be absent.
    needed = {name for kind, name in symbols if kind == "U" and _VERSION_SIGN not in name}
    return sorted(name for name in needed - libtorch_2_11_names() if not name.startswith(_SLEEF))


def libtorch_2_11_names() -> set[str]:
    """Return the functions of torch's stable C interface that libtorch 2.11 has."""
    lines = Path(__file__).with_name("libtorch-2.11.txt").read_text(encoding="utf-8").splitlines()
    return {name for line in lines if not line.startswith("#") for name in line.split()}


def _object_file(cpu: str) -> bytes:
    """Return the operators as an object file, from the cache or else newly compiled."""
    path = entry_path(build_facts(cpu))
    if (stored := load_entry(path, lambda files: files[_OBJECT])) is not None:
        return stored
    built = building.build_object(operators.source(_MAIN_FILE), _FLAGS)
    save_entry(path, {_OBJECT: built})
    return built


def _declarations() -> dict[Any, list[str]]:
    """Return the declaration of each operator's C function."""
    return {
        getattr(native_ops, match[1]).default: [match[0].replace("Handle", "AtenTensorHandle")]
        for match in _C_FUNCTION.finditer(operators.source(_MAIN_FILE))
    }
