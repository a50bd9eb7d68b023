"""Compiling a model ahead of time into a package, and running a package's programs.

A program takes the weights as inputs, so the cache can keep it for every model of the same form, and can
never hand back old weights.
"""

import logging
import platform
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dptrain.compile import internals
from dptrain.compile.cache import load_entry, program_path, save_entry
from dptrain.compile.errors import failures_explained, require_compiler
from dptrain.compile.native.operators import load_library, start_building
from dptrain.compile.native.rewrite import use_native_kernels
from dptrain.compile.options import PACKAGE_OPTIONS, with_defaults
from dptrain.compile.trace import example_graph, graph_inputs, model_state, trace_weighted, varying_inputs
from dptrain.errors import UserError
from dptrain.formats.pt2 import read_kernels, read_manifest, write_package
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.graph import Batch, Graph
from dptrain.model import activations, table
from dptrain.model.device import choose_device
from dptrain.model.forces import AtomTerms, atom_virials, differentiate_weighted
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


class Machine(NamedTuple):
    """The software and hardware of a process.

    Attributes:
        system: The operating system and the architecture.
        instructions: The CPU's extensions. The compiler may have used any of them.
        device: "cpu", or "cuda" and the compute capability.
    """

    program: str
    torch: str
    system: str
    instructions: list[str]
    device: str

    @property
    def device_type(self) -> str:
        return self.device.split()[0]

    def misfit(self, here: "Machine") -> str | None:
        """Why code that was built on this machine cannot run `here`, if there is a reason."""
        for built, found in (
            (self.system, here.system),
            (self.program, here.program),
            (f"torch {self.torch}", f"torch {here.torch}"),
            (f"the device {self.device}", f"the device {here.device}"),
        ):
            if built != found:
                return f"was built for {built}, and this is {found}"
        if missing := sorted(set(self.instructions) - set(here.instructions)):
            return f"was built for a CPU with {', '.join(missing)}, which this one lacks"
        return None


def this_machine(device: torch.device) -> Machine:
    kind = device.type
    if kind == "cuda":
        kind += " {}.{}".format(*torch.cuda.get_device_capability(device))
    instructions = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    system = f"{platform.system()} on {platform.machine()}"
    return Machine(THIS_PROGRAM, str(torch.__version__), system, instructions, kind)


EXACT, TABULATED = "model", "table"  # the names of the programs


class TableSize(NamedTuple):
    """`reach` is the shortest distance that the table covers, in Å."""

    points: int
    reach: float


def signature(model: Potential, graph: Graph) -> list[str]:
    """The name, type and fixed sizes of each of `graph_inputs`."""
    names = [*model_state(model), *graph.flatten()]
    return [
        f"{name} {tensor.dtype} {[None if axis in axes else size for axis, size in enumerate(tensor.shape)]}"
        for name, tensor, axes in zip(
            names, graph_inputs(model, graph), varying_inputs(model, graph), strict=True
        )
    ]


class Package:
    """The compiled form of `model`, which was read from the same file and is moved to its device.

    Attributes:
        table: If there is one, it serves every batch within its reach, and the exact form all others.
        eager_calls: How many graphs had sizes that no program takes. More than 0 is a fault worth reporting.
    """

    def __init__(self, path: Path, model: Potential, device: str | None = None) -> None:
        manifest = read_manifest(path)
        self._path, built = path, Machine(**manifest["machine"])
        fitting = built.device_type if built.device_type == "cpu" or torch.cuda.is_available() else None
        chosen = choose_device(device or fitting)
        if misfit := built.misfit(this_machine(chosen)):
            raise self.refusal(misfit)
        self.model = model.to(chosen).requires_grad_(False)
        self.table = None if manifest["table"] is None else TableSize(**manifest["table"])
        self.eager_calls = 0
        self._state = [tensor.detach().contiguous() for tensor in model_state(model).values()]
        try:
            if chosen.type == "cpu":
                load_library(read_kernels(path))
            self._programs = {name: self._load(name, **facts) for name, facts in manifest["programs"].items()}
        except (OSError, RuntimeError) as error:  # such as a C library that is older than the builder's
            raise self.refusal(f"cannot be loaded here ({str(error).strip().splitlines()[0]})") from error

    def refusal(self, reason: str) -> UserError:
        name = shlex.quote(str(self._path))
        return UserError(
            f"{self._path} {reason}. Its model is intact: `dptrain convert {name} new.pt2` builds a package "
            "for this machine, and `new.dp` in place of `new.pt2` gives a file that runs anywhere."
        )

    def evaluate(self, batch: Batch, positions: Tensor | None) -> tuple[AtomTerms, Tensor, Tensor | None]:
        """As `differentiate_in_detail`."""
        graph = batch.graph
        if self.table is not None and batch.shortest >= self.table.reach:
            graph = graph.with_table(*self.table)
        energy, force, virial, descriptor, *grads = self.run(
            graph, self.model.bias.new_ones(len(graph.atype))
        )
        virials = None
        if positions is not None:
            axes = positions.T if self.model.descriptor.passes_messages else ()
            virials = atom_virials(graph, positions, grads, [self.run(graph, axis)[4:] for axis in axes])
        return AtomTerms(energy, force, virial), descriptor, virials

    def run(self, graph: Graph, weights: Tensor) -> Sequence[Tensor]:
        """As `differentiate_weighted`."""
        program = self._programs[EXACT if graph.grid is None else TABULATED]
        inputs = self._state + [tensor.contiguous() for tensor in (*graph.flatten().values(), weights)]
        if program.accepts(inputs):
            return program(inputs)
        if not self.eager_calls:
            log.warning(f"{self._path} has no code for a batch of {len(weights)} atoms; it runs uncompiled.")
        self.eager_calls += 1
        return differentiate_weighted(self.model, graph, weights)

    def _load(self, name: str, inputs: list[str], guard: str) -> internals.LoadedProgram:
        graph = example_graph(self.model, cells=1)
        if name == TABULATED and self.table is not None:
            graph = graph.with_table(*self.table)
        if inputs != signature(self.model, graph):
            raise self.refusal("was built by a dptrain that lays out its models in another way")
        varying = [*varying_inputs(self.model, graph), (0,)]
        return internals.LoadedProgram(self._path, name, varying, guard, self.model.device)


_GUARD = "guard"


def build_package(path: Path, stored: StoredModel, table: TableSize | None) -> None:
    """Build for the device that the model is on. With a table, there is a second program."""
    model = stored.model
    examples = {EXACT: example_graph(model)}
    if table is not None:
        examples[TABULATED] = examples[EXACT].with_table(*table)
    with failures_explained():
        kernels = start_building()() if model.device.type == "cpu" else None
    programs = {name: _program(model, example) for name, example in examples.items()}
    manifest = {
        "machine": this_machine(model.device)._asdict(),
        "table": None if table is None else table._asdict(),
        "programs": {
            name: {"inputs": signature(model, example), "guard": programs[name].pop(_GUARD).decode()}
            for name, example in examples.items()
        },
    }
    with failures_explained("write"):
        write_package(path, stored, manifest, programs, kernels)


def _program(model: Potential, example: Graph) -> dict[str, bytes]:
    """The files of a program, and its guard."""
    options = with_defaults(PACKAGE_OPTIONS, model.device)
    path = program_path(model, options, ahead=True, tabulated=example.grid is not None)
    if (stored := load_entry(path, lambda files: files)) is not None:
        return stored
    require_compiler()
    form = "model" if example.grid is None else "tabulated form"
    log.info(f"Compiling the {form}. That takes up to a few minutes, once for all models of its shape.")
    with failures_explained():
        files = _compile(model, example, options)
    save_entry(path, files)
    return files


def _compile(model: Potential, example: Graph, options: dict[str, Any]) -> dict[str, bytes]:
    weights = model.bias.new_ones(len(example.atype))
    traced = trace_weighted(model, example, weights)
    inputs = [tensor.detach() for tensor in (*graph_inputs(model, example), weights)]
    varying = [*varying_inputs(model, example), (0,)]
    decompositions = dict(activations.DECOMPOSITIONS)
    if model.device.type == "cpu":
        options = options | {"post_grad_custom_pre_pass": internals.GraphPass(use_native_kernels)}
    else:
        decompositions |= table.DECOMPOSITIONS
    with torch.no_grad():
        files, guard = internals.compile_ahead(traced, inputs, varying, options, decompositions)
    return files | {_GUARD: guard.encode()}
