"""Compiling a model ahead of time into a `.pt2` package, and running a package's programs.

A package has one program for the exact model, and may have a second in which a table replaces the embedding
nets. `formats/pt2.py` has the layout of the archive.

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

from dptrain.compile.cache import load_entry, program_path, save_entry
from dptrain.compile.errors import failures_explained, require_compiler
from dptrain.compile.example import example_graph
from dptrain.compile.internals.ahead import LoadedProgram, compile_ahead
from dptrain.compile.internals.symbolic import GraphPass
from dptrain.compile.native.operators import load_library, start_building
from dptrain.compile.native.rewrite import use_native_kernels
from dptrain.compile.options import PACKAGE_OPTIONS, with_defaults
from dptrain.compile.trace import (
    PER_ATOM,
    graph_inputs,
    model_state,
    trace_weighted,
    varying_inputs,
)
from dptrain.errors import UserError
from dptrain.formats.pt2 import read_kernels, read_manifest, write_package
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.graph import Batch, Graph
from dptrain.model import activations, table
from dptrain.model.device import choose_device
from dptrain.model.forces import AtomTerms, atom_virials, differentiate_weighted
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

# The names of the programs in a package.
EXACT = "model"
TABULATED = "table"
# The name under which a cache entry holds a program's guard, beside its files.
_GUARD = "guard"


class Machine(NamedTuple):
    """The software and hardware of a process.

    Attributes:
        program: dptrain's name and version.
        torch: torch's version.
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
        """Return why code that was built on this machine cannot run `here`, or None if it can."""
        for built, found in (
            (self.system, here.system),
            (f"torch {self.torch}", f"torch {here.torch}"),
            (f"the device {self.device}", f"the device {here.device}"),
        ):
            if built != found:
                return f"was built for {built}, and this is {found}"
        if missing := sorted(set(self.instructions) - set(here.instructions)):
            return f"was built for a CPU with {', '.join(missing)}, which this one lacks"
        return None


def this_machine(device: torch.device) -> Machine:
    """Describe the present process, as it would run a model on `device`."""
    kind = device.type
    if kind == "cuda":
        kind += " {}.{}".format(*torch.cuda.get_device_capability(device))
    instructions = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    system = f"{platform.system()} on {platform.machine()}"
    return Machine(THIS_PROGRAM, str(torch.__version__), system, instructions, kind)


class TableSize(NamedTuple):
    """The size of an embedding table: its number of points, and the shortest distance it covers, in Å."""

    points: int
    reach: float


class ProgramResults(NamedTuple):
    """What a package's program returns. Its gradients are those of a weighted sum of the atomic energies.

    Attributes:
        descriptor: (atoms, channels).
        edge_gradients: For each neighbour list, the gradient with respect to its edge vectors.
    """

    terms: AtomTerms
    descriptor: Tensor
    edge_gradients: list[Tensor]

    @classmethod
    def from_flat(cls, outputs: Sequence[Tensor]) -> "ProgramResults":
        """Name the outputs of `differentiate_weighted`, which a trace needs as a flat sequence."""
        energy, force, virial, descriptor, *edge_gradients = outputs
        return cls(AtomTerms(energy, force, virial), descriptor, edge_gradients)


def signature(model: Potential, graph: Graph) -> list[str]:
    """Describe each of `graph_inputs` by its name, its type and those of its sizes that are fixed."""
    names = [*model_state(model), *graph.flatten()]
    tensors = graph_inputs(model, graph)
    descriptions = []
    for name, tensor, varying_axes in zip(names, tensors, varying_inputs(model, graph), strict=True):
        sizes = [None if axis in varying_axes else size for axis, size in enumerate(tensor.shape)]
        descriptions.append(f"{name} {tensor.dtype} {sizes}")
    return descriptions


class Package:
    """The loaded programs of a package, with the model whose weights they read.

    Attributes:
        table: If there is one, it serves every batch within its reach, and the exact form all others.
        eager_calls: How many graphs had sizes that no program takes. More than 0 is a fault worth reporting.
    """

    def __init__(
        self, path: Path, model: Potential, device: str | None = None, *, name: Path | None = None
    ) -> None:
        """Load the programs in `path`, or raise `UserError` if they cannot run here.

        Args:
            model: The model in the same file. It is moved to the device.
            device: By default, the kind of device that the package was built for.
            name: What messages call the package, if `path` is a temporary file.
        """
        self._path = path
        self._name = name or path
        manifest = read_manifest(path)
        builder = Machine(**manifest["machine"])
        if not device and (builder.device_type == "cpu" or torch.cuda.is_available()):
            device = builder.device_type
        chosen_device = choose_device(device or None)
        if misfit := builder.misfit(this_machine(chosen_device)):
            raise self.refusal(misfit)
        self.model = model.to(chosen_device).requires_grad_(False)
        self.table = None if manifest["table"] is None else TableSize(**manifest["table"])
        self.eager_calls = 0
        self._state = [tensor.detach().contiguous() for tensor in model_state(model).values()]
        try:
            if chosen_device.type == "cpu":
                load_library(read_kernels(path))
            self._programs = {form: self._load(form, **facts) for form, facts in manifest["programs"].items()}
        except (OSError, RuntimeError) as error:  # such as a C library that is older than the builder's
            raise self.refusal(f"cannot be loaded here ({str(error).strip().splitlines()[0]})") from error

    def refusal(self, reason: str) -> UserError:
        """Return the error for a package whose code cannot be used. `reason` follows the file's name."""
        quoted = shlex.quote(str(self._name))
        return UserError(
            f"{self._name} {reason}. Its model is intact: `dptrain convert {quoted} new.pt2` builds a "
            "package for this machine, and `new.dp` in place of `new.pt2` gives a file that runs anywhere."
        )

    def evaluate(self, batch: Batch, positions: Tensor | None) -> tuple[AtomTerms, Tensor, Tensor | None]:
        """Return the atoms' terms, their descriptors and, given `positions`, their virials.

        This is the compiled form of `differentiate_in_detail`.
        """
        graph = batch.graph
        if self.table is not None and batch.shortest >= self.table.reach:
            graph = graph.with_table(*self.table)
        results = self.run(graph, self.model.bias.new_ones(len(graph.atype)))
        if positions is None:
            return results.terms, results.descriptor, None
        moments = []
        if self.model.descriptor.passes_messages:
            moments = [self.run(graph, axis).edge_gradients for axis in positions.T]
        virials = atom_virials(graph, positions, results.edge_gradients, moments)
        return results.terms, results.descriptor, virials

    def run(self, graph: Graph, atom_weights: Tensor) -> ProgramResults:
        """Run the program that suits `graph`. This is the compiled form of `differentiate_weighted`."""
        program = self._programs[EXACT if graph.grid is None else TABULATED]
        inputs = self._state + [tensor.contiguous() for tensor in (*graph.flatten().values(), atom_weights)]
        if program.accepts(inputs):
            return ProgramResults.from_flat(program(inputs))
        if not self.eager_calls:
            n_atoms = len(atom_weights)
            log.warning(f"{self._name} has no code for a batch of {n_atoms} atoms; it runs uncompiled.")
        self.eager_calls += 1
        return ProgramResults.from_flat(differentiate_weighted(self.model, graph, atom_weights))

    def _load(self, form: str, inputs: list[str], guard: str) -> LoadedProgram:
        """Load the program `form`, whose `signature` was `inputs` when it was built."""
        graph = example_graph(self.model, cells=1)
        if form == TABULATED and self.table is not None:
            graph = graph.with_table(*self.table)
        if inputs != signature(self.model, graph):
            raise self.refusal("was built by a dptrain that lays out its models in another way")
        varying = [*varying_inputs(self.model, graph), PER_ATOM]
        return LoadedProgram(self._path, form, varying, guard, self.model.device)


def build_package(path: Path, stored: StoredModel, table: TableSize | None) -> None:
    """Write a package for the device that the model is on. With a table, it has a second program."""
    model = stored.model
    examples = {EXACT: example_graph(model)}
    if table is not None:
        examples[TABULATED] = examples[EXACT].with_table(*table)
    with failures_explained():
        kernels = start_building()() if model.device.type == "cpu" else None
    programs = {name: _cached_program(model, example) for name, example in examples.items()}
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


def _cached_program(model: Potential, example: Graph) -> dict[str, bytes]:
    """Return the files of a program and its guard, from the cache or else newly compiled."""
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
    atom_weights = model.bias.new_ones(len(example.atype))
    traced = trace_weighted(model, example, atom_weights)
    inputs = [tensor.detach() for tensor in (*graph_inputs(model, example), atom_weights)]
    varying = [*varying_inputs(model, example), PER_ATOM]
    decompositions = dict(activations.DECOMPOSITIONS)
    if model.device.type == "cpu":
        options = options | {"post_grad_custom_pre_pass": GraphPass(use_native_kernels)}
    else:
        decompositions |= table.DECOMPOSITIONS
    with torch.no_grad():
        files, guard = compile_ahead(traced, inputs, varying, options, decompositions)
    return files | {_GUARD: guard.encode()}
