"""A model's energy, forces and virials as one compiled program, for training on batches of every size.

This module also checks the Inductor options that a user gives.
"""

import difflib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dptrain.compile.cache import (
    load_entry,
    program_path,
    save_entry,
    source_hash,
    variant_path,
    variant_paths,
)
from dptrain.compile.check import check_against_eager, full_precision
from dptrain.compile.errors import CompileError as CompileError
from dptrain.compile.errors import failures_explained, require_compiler
from dptrain.compile.example import example_graph
from dptrain.compile.internals.program import Program
from dptrain.compile.internals.symbolic import GraphPass, inductor_options
from dptrain.compile.native.operators import start_building
from dptrain.compile.native.rewrite import use_native_kernels
from dptrain.compile.options import with_defaults
from dptrain.compile.trace import graph_inputs, trace, varying_inputs
from dptrain.errors import UserError
from dptrain.graph.graph import Graph
from dptrain.model import activations, table
from dptrain.model.forces import AtomTerms
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

# The table on which a tabulated model is traced. The program takes tables of any size and reach.
_EXAMPLE_POINTS = 48
_EXAMPLE_REACH = 0.1


def check_options(options: Mapping[str, Any]) -> None:
    """Raise `UserError` for an option that Inductor does not have, or for a value of the wrong type."""
    known = inductor_options()
    for name, value in options.items():
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            advice = f' Did you mean "{near[0]}"?' if near else ""
            raise UserError(
                f'training.compile_options: "{name}" is not an Inductor option in torch {torch.__version__}.'
                + advice
            )
        usual = known[name]
        if isinstance(usual, bool | int | str) and type(value) is not type(usual):
            raise UserError(f"training.compile_options.{name}: got {value!r}; give a value like {usual!r}.")


@dataclass
class _BoundProgram:
    """One program with the model whose weights it reads, as `check_against_eager` takes it."""

    program: Program
    model: Potential

    def __call__(self, graph: Graph) -> AtomTerms:
        with torch.enable_grad():
            return AtomTerms(*self.program(graph_inputs(self.model, graph)))


class CompiledForceField:
    """A model's force field with its backward pass, compiled or loaded from the cache when it is made.

    If `tabulated`, it takes graphs that ask for a table, of any size; otherwise graphs that do not.

    It is not a module and owns no weights: each call reads the model's present parameters and buffers.

    The caller checks the first program against eager mode. A batch that fails that program's guard gets
    another, which is checked here, before any of its results are used; if that fails, the call raises
    `CompileError`. That work is done within the context `while_compiling()`.

    Attributes:
        was_cached: Whether an earlier process had compiled it.
        is_borrowed: Whether it runs the program of one of the `others`, whose model has the same form.
    """

    def __init__(
        self,
        model: Potential,
        *,
        tabulated: bool = False,
        options: Mapping[str, Any] | None = None,
        others: Iterable["CompiledForceField"] = (),
        while_compiling: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._while_compiling = while_compiling
        self.model = model
        self.tabulated = tabulated
        self._options = with_defaults(options or {}, model.device)
        self._path = program_path(model, self._options, ahead=False, tabulated=tabulated)
        if model.device.type == "cpu":
            self._options["post_grad_custom_pre_pass"] = GraphPass(use_native_kernels)
        self._programs: list[Program] = []
        # Those among the further programs that have not yet been checked on a batch with neighbours.
        self._unproven: set[Program] = set()
        twin = next((other for other in others if other._path == self._path), None)
        self.is_borrowed = twin is not None
        self.was_cached = True
        if twin is None:
            with failures_explained():
                self._programs.append(self._first_program())
        else:
            self._programs = twin._programs
            self._unproven = twin._unproven

    @property
    def compilations(self) -> int:
        """The number of programs that it has needed. More than 1 is a fault worth reporting."""
        return len(self._programs)

    def __call__(self, graph: Graph) -> AtomTerms:
        inputs = graph_inputs(self.model, graph)
        program = next((program for program in self._programs if program.accepts(inputs)), None)
        if program is None:
            with self._while_compiling():
                program = self._add_program(graph)
        elif program in self._unproven:
            with self._while_compiling():
                self._check(program, graph)
        with torch.enable_grad():
            return AtomTerms(*program(inputs))

    def _first_program(self) -> Program:
        """Load or compile the program for all usual batches. Meanwhile, the native operators are built."""
        wait_for_operators = start_building() if self.model.device.type == "cpu" else None
        program = self._load(self._path)
        if program is None:
            self.was_cached = False
            example = example_graph(self.model)
            if self.tabulated:
                example = example.with_table(points=_EXAMPLE_POINTS, reach=_EXAMPLE_REACH)
            program = self._compile(example)
            save_entry(self._path, program.to_files())
        if wait_for_operators is not None:
            wait_for_operators()
        return program

    def _add_program(self, graph: Graph) -> Program:
        """Load or compile a program for a batch that no other takes, and check it on that batch."""
        log.warning(
            f"A batch of {len(graph.atype)} atoms fails a guard of the compiled model, and needs another "
            "program. Unless the cache has one, compiling it can take minutes."
        )
        log.debug(f"The guards are {[program.guard for program in self._programs]}.")
        start = time.perf_counter()
        program = self._stored_variant(graph)
        is_new = program is None
        if program is None:
            with failures_explained(), full_precision():
                program = self._compile(graph)
        error = self._check(program, graph)
        if is_new:
            with failures_explained("store"):
                save_entry(variant_path(self._path, program.guard), program.to_files())
        self._programs.append(program)
        log.info(
            f"{'Compiled' if is_new else 'Loaded'} that program in {time.perf_counter() - start:.1f} s. "
            f"On that batch, its results match eager mode to {error:.0e}."
        )
        return program

    def _stored_variant(self, graph: Graph) -> Program | None:
        """Return a further program from the cache that takes this batch, if there is one."""
        inputs = graph_inputs(self.model, graph)
        for path in variant_paths(self._path):
            program = self._load(path)
            if program is not None and program.accepts(inputs):
                return program
        return None

    def _check(self, program: Program, graph: Graph) -> float:
        """Compare a program with eager mode on the whole batch, since a part might not pass its guard."""
        with failures_explained("check"), full_precision():
            error = check_against_eager(_BoundProgram(program, self.model), graph)
        # Lone atoms give no forces, so they would pass a program whose force gradients are wrong.
        if all(rows.live.any() for rows in graph.neighbor_lists.values()):
            self._unproven.discard(program)
        else:
            self._unproven.add(program)
        return error

    def _load(self, path: Path) -> Program | None:
        return load_entry(path, lambda files: Program.from_files(files, self._options))

    def _compile(self, example: Graph) -> Program:
        require_compiler()
        traced = trace(self.model, example)
        inputs = graph_inputs(self.model, example)
        varying = varying_inputs(self.model, example)
        on_cpu = self.model.device.type == "cpu"  # which has kernels for the series
        decompositions = activations.DECOMPOSITIONS | ({} if on_cpu else table.DECOMPOSITIONS)
        # torch's own caches know our operators by name only, and would outlive a change to their code.
        with torch.enable_grad(), torch.compiler.config.patch(cache_key_tag=source_hash()):  # type: ignore[attr-defined]
            return Program.compile(traced, inputs, varying, self._options, decompositions)
