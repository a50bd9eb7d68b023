"""Compiling a model ahead of time into a `.pt2` package, and running a package's program.

A package's program is the prediction function, which `package_trace.py` records. A model whose ghosts need
their owners' features has a second program, which LAMMPS runs on several ranks. `formats/pt2.py` has the
layout of the archive.
"""

import logging
import platform
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dptrain.compile import ranks
from dptrain.compile.cache import entry_path, load_entry, program_path, save_entry, source_hash
from dptrain.compile.errors import failures_explained, require_tools
from dptrain.compile.internals.ahead import LoadedProgram, compile_ahead
from dptrain.compile.native import standalone
from dptrain.compile.options import decompositions, with_defaults
from dptrain.compile.package_trace import (
    Trace,
    constants_of,
    trace_prediction,
    trace_refusal,
    unmarked_values,
    with_constants,
)
from dptrain.formats import pt2
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.ghosts import EngineInputs
from dptrain.graph.graph import TableSize
from dptrain.model.potential import Potential
from dptrain.model.prediction import EngineOutputs

log = logging.getLogger(__name__)

PACKAGE_OPTIONS: Mapping[str, Any] = {
    # A package takes as many threads as its process has. The count here only decides which loops to share.
    "cpp.dynamic_threads": True,
    "cpp.threads": 8,
    # What Inductor assumes of a size that is read from the data, when it chooses between loops.
    "unbacked_symint_fallback": 512,
    # The constants go to a file of their own, and none of their values into the code.
    "aot_inductor.package_constants_in_so": False,
    "aot_inductor.package_constants_on_disk_format": "binary_blob",
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
}


class Machine(NamedTuple):
    """The software and hardware for which a package's code is built.

    Attributes:
        program: dptrain's name and version.
        torch_version: The version of torch.
        system: The operating system and the architecture.
        cpu: The level of the CPU's instructions; see `native/standalone.py`.
        device: "cpu", or "cuda" and the compute capability.
    """

    program: str
    torch_version: str
    system: str
    cpu: str
    device: str

    def misfit(self, device: torch.device) -> str | None:
        """Return why the code cannot run on `device` in this process, or None if it can."""
        here = this_machine(device)
        for built, found in (
            (self.program, here.program),
            (self.system, here.system),
            (f"torch {self.torch_version}", f"torch {here.torch_version}"),
            (f"the device {self.device}", f"the device {here.device}"),
        ):
            if built != found:
                return f"was built for {built}, and this is {found}"
        if not standalone.runs_here(self.cpu):
            return f"was built for a CPU of the level {self.cpu}, and this one is {here.cpu}"
        return None


def this_machine(device: torch.device, cpu: str | None = None) -> Machine:
    """Describe what this process builds for `device`. `cpu` names an older level than its own."""
    kind = device.type
    if kind == "cuda":
        kind += " {}.{}".format(*torch.cuda.get_device_capability(device))
    system = f"{platform.system()} on {platform.machine()}"
    return Machine(THIS_PROGRAM, str(torch.__version__), system, cpu or standalone.this_cpu(), kind)


class Package:
    """A package's loaded program: the compiled form of `PredictionFunction`.

    Attributes:
        model: The model whose weights the program holds. It is on the program's device.
        table: If there is one, it serves every call within its reach, and the exact form all others.
    """

    def __init__(self, path: Path, model: Potential, table: TableSize | None) -> None:
        """Load the program in an archive that was built for this machine, or raise `CompileError`."""
        self.model = model
        self.table = table
        with failures_explained("load"):  # such as with a C library that is older than the builder's
            self._program = LoadedProgram(path, pt2.PROGRAM, model.device)

    def __call__(
        self, inputs: EngineInputs, communication: ranks.Communication | None = None
    ) -> EngineOutputs:
        """Run the program. Only the one for several ranks takes `communication`."""
        return EngineOutputs(*self._program([*inputs.tensors(), *(communication or ())]))


def build_program(model: Potential, table: TableSize | None, cpu: str) -> pt2.Program:
    """Return the files of a model's program for the device that it is on, with the libraries it needs."""
    companions = standalone.companion_files() if model.device.type == "cpu" else {}
    return {**_prediction_program(model, table, cpu, exchanges=False), **companions}


def build_program_for_ranks(model: Potential, table: TableSize | None, cpu: str) -> pt2.Program | None:
    """Return the files of the program for several ranks, or None if the ordinary program serves there too.

    It uses the libraries of the ordinary program, which has to be loaded first.
    """
    if (obstacle := model.obstacle_to_ranks) is not None:
        message = f"Run this model on one MPI rank. It cannot be right on several, since {obstacle}."
        facts = [message, list(model.graph_spec.extras), this_machine(model.device, cpu), source_hash()]
        trace = partial(trace_refusal, model, message, len(pt2.OUTPUT_KEYS))
        return _cached_program(entry_path(facts), trace, model.device, cpu, "its refusal of several ranks")
    if model.descriptor.exchanges:
        with failures_explained():
            ranks.declare_operators()
        return _prediction_program(model, table, cpu, exchanges=True)
    return None


def write_package(
    path: Path,
    stored: StoredModel,
    table: TableSize | None,
    cpu: str,
    program: pt2.Program,
    for_ranks: pt2.Program | None,
) -> None:
    """Write the results of `build_program` and `build_program_for_ranks` as a package."""
    manifest = {
        "machine": this_machine(stored.model.device, cpu)._asdict(),
        "table": None if table is None else table._asdict(),
    }
    with failures_explained("write"):
        pt2.write_package(path, stored, manifest, program, for_ranks)


def _prediction_program(
    model: Potential, table: TableSize | None, cpu: str, *, exchanges: bool
) -> pt2.Program:
    """Return the files of the prediction function, with the model's weights and table as its constants."""
    constants = constants_of(model, table)
    path = program_path(
        model,
        with_defaults(PACKAGE_OPTIONS, model.device),
        tabulated=table is not None,
        exchanges=exchanges,
        kernels=standalone.build_facts(cpu),
        # Training gets its exclusions with each batch, but a package has them in its code and its constants.
        removed_pairs=model.graph_spec.removed_pairs,
        unmarked=unmarked_values(constants),
    )
    trace = partial(trace_prediction, model, constants, exchanges=exchanges)
    what = "the model for several MPI ranks" if exchanges else "the model"
    files = _cached_program(path, trace, model.device, cpu, what)
    return {
        name: with_constants(content, constants) if name.endswith(pt2.CONSTANTS_SUFFIX) else content
        for name, content in files.items()
    }


def _cached_program(
    path: Path, trace: Callable[[], Trace], device: torch.device, cpu: str, what: str
) -> pt2.Program:
    """Return the files of a program from the cache's entry `path`, or else compile them and store them."""
    if (stored := load_entry(path, lambda files: files)) is not None:
        return stored
    require_tools(device, package=True)
    log.info(f"Compiling {what}. That takes up to a few minutes, once for all models of its shape.")
    kernels = standalone.linked_kernels(cpu) if device.type == "cpu" else standalone.targeting(cpu)
    with failures_explained(), kernels as kernel_options:
        traced = trace()
        options = with_defaults(PACKAGE_OPTIONS, device) | kernel_options
        with torch.no_grad():
            files = compile_ahead(*traced, pt2.OUTPUT_KEYS, options, decompositions(device))
        _warn_if_too_new(files)
    save_entry(path, files)
    return files


def _warn_if_too_new(program: pt2.Program) -> None:
    """Warn if a program calls functions of libtorch that DeePMD-kit's wheel does not have."""
    (library,) = (content for name, content in program.items() if name.endswith(".so"))
    if missing := standalone.imports_missing_in_deepmd(library):
        log.warning(
            f"The code needs {', '.join(missing)} from libtorch, which may be newer than the 2.11 of "
            "DeePMD-kit 3.2.0. If LAMMPS cannot load the package, freeze it with torch 2.11."
        )
