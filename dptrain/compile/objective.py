"""A model, its forces and the loss as one compiled program, for training on batches of every size.

This module also checks the Inductor options that a user gives.
"""

import difflib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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
from dptrain.compile.errors import failures_explained, require_tools
from dptrain.compile.example import example_structure
from dptrain.compile.internals.program import Program
from dptrain.compile.internals.symbolic import GraphPass, inductor_options
from dptrain.compile.native.operators import start_building
from dptrain.compile.native.rewrite import use_native_kernels
from dptrain.compile.options import decompositions, with_defaults
from dptrain.compile.trace import model_state, objective_inputs, stand_ins, trace_objective
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.model import gradients
from dptrain.model.gradients import announcing_to
from dptrain.model.objective import LabelledGraph, Objective, Outputs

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


def example_inputs(objective: Objective, *, tabulated: bool) -> LabelledGraph:
    """Return the batch on which an objective is traced and compiled, on the model's device."""
    model = objective.model
    # Inductor splits a GPU's long sums into a fixed number of parts, chosen from the example's length.
    cells = 4 if model.device.type == "cpu" else 9
    _, inputs = objective.pack([Frame(example_structure(model, cells, seed=0))])
    inputs = inputs.with_tensors([tensor.to(model.device) for tensor in inputs.flatten()])
    if tabulated:
        return inputs._replace(graph=inputs.graph.with_table(_EXAMPLE_POINTS, _EXAMPLE_REACH))
    return inputs


class _BoundProgram:
    """One program, with the tensors of the model that it reads at every call."""

    def __init__(self, program: Program, fixed: Sequence[Tensor], objective: Objective) -> None:
        self.program = program
        self._fixed = fixed
        self._stand_ins = fixed[: len(objective.layout.buckets)]
        self._as_terms = objective.model.as_terms

    def evaluate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        with torch.enable_grad():
            _, sums, *terms = self.program([*self._fixed, factors, *inputs.flatten()])
        return Outputs(sums, self._as_terms(terms))

    def differentiate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        with torch.enable_grad():
            loss, sums, *terms = self.program([*self._fixed, factors, *inputs.flatten()])
        return Outputs(sums, self._as_terms(terms), torch.autograd.grad(loss, self._stand_ins))


class CompiledObjective:
    """An `Objective` with its backward pass, compiled or loaded from the cache when it is made.

    If `tabulated`, it takes graphs that ask for a table, of any size; otherwise graphs that do not. If it
    `announces`, its backward pass hands each bucket to the listener of `model.gradients.announcing_to`.

    It owns no weights: each call reads the present values of the model's parameters and buffers.

    The caller checks the first program against eager mode. A batch that fails that program's guard gets
    another, which is checked here, before any of its results are used; if that fails, the call raises
    `CompileError`. That work is done within the context `while_compiling()`.

    Attributes:
        was_cached: Whether an earlier process had compiled it.
        is_borrowed: Whether it runs the program of one of the `others`, whose objective has the same form.
    """

    def __init__(
        self,
        objective: Objective,
        *,
        tabulated: bool = False,
        announces: bool = False,
        options: Mapping[str, Any] | None = None,
        others: Iterable["CompiledObjective"] = (),
        while_compiling: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._while_compiling = while_compiling
        model = objective.model
        self.objective = objective
        self.tabulated = tabulated
        self._announces = announces
        self._fixed = [*stand_ins(objective), *model_state(model).values()]
        self._options = with_defaults(options or {}, model.device)
        self._path = program_path(
            model,
            self._options,
            loss=objective.loss.form(),
            buckets=[len(bucket) for bucket in objective.layout.buckets],
            lone_atoms=objective.holds_lone_atoms,
            tabulated=tabulated,
            announces=announces,
        )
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

    def evaluate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        """Return the outputs without gradients."""
        return self._program_for(inputs).evaluate(inputs, factors)

    def differentiate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        """Return the outputs with the gradient of the loss."""
        return self._program_for(inputs).differentiate(inputs, factors)

    def _program_for(self, inputs: LabelledGraph) -> _BoundProgram:
        """Return a program that takes a batch, and has been checked."""
        program = next((program for program in self._programs if self._accepts(program, inputs)), None)
        if program is None:
            with self._while_compiling():
                program = self._add_program(inputs)
        elif program in self._unproven:
            with self._while_compiling():
                self._check(program, inputs)
        return self._bound(program)

    def _bound(self, program: Program) -> _BoundProgram:
        return _BoundProgram(program, self._fixed, self.objective)

    def _accepts(self, program: Program, inputs: LabelledGraph) -> bool:
        factors = inputs.labels.sizes  # any tensor will do, since no size of the factors varies
        return program.accepts([*self._fixed, factors, *inputs.flatten()])

    def _first_program(self) -> Program:
        """Load or compile the program for all usual batches. Meanwhile, the native operators are built."""
        wait_for_operators = start_building() if self.objective.model.device.type == "cpu" else None
        program = self._load(self._path)
        if program is None:
            self.was_cached = False
            example = example_inputs(self.objective, tabulated=self.tabulated)
            program = self._compile(example)
            save_entry(self._path, program.to_files())
        if wait_for_operators is not None:
            wait_for_operators()
        return program

    def _add_program(self, inputs: LabelledGraph) -> Program:
        """Load or compile a program for a batch that no other takes, and check it on that batch."""
        log.warning(
            f"A batch of {len(inputs.graph.atype)} atoms fails a guard of the compiled model, and needs "
            "another program. Unless the cache has one, compiling it can take minutes."
        )
        log.debug(f"The guards are {[program.guard for program in self._programs]}.")
        start = time.perf_counter()
        program = self._stored_variant(inputs)
        is_new = program is None
        if program is None:
            with failures_explained(), full_precision():
                program = self._compile(inputs)
        error = self._check(program, inputs)
        if is_new:
            with failures_explained("store"):
                save_entry(variant_path(self._path, program.guard), program.to_files())
        self._programs.append(program)
        log.info(
            f"{'Compiled' if is_new else 'Loaded'} that program in {time.perf_counter() - start:.1f} s. "
            f"On that batch, its results match eager mode to {error:.0e}."
        )
        return program

    def _stored_variant(self, inputs: LabelledGraph) -> Program | None:
        """Return a further program from the cache that takes this batch, if there is one."""
        for path in variant_paths(self._path):
            program = self._load(path)
            if program is not None and self._accepts(program, inputs):
                return program
        return None

    def _check(self, program: Program, inputs: LabelledGraph) -> float:
        """Compare a program with eager mode on the whole batch, since a part might not pass its guard."""
        with failures_explained("check"), full_precision(), announcing_to(None):
            error = check_against_eager(self._bound(program), self.objective, inputs)
        # Lone atoms give no forces, so they would pass a program whose force gradients are wrong.
        if all(rows.live.any() for rows in inputs.graph.neighbor_lists.values()):
            self._unproven.discard(program)
        else:
            self._unproven.add(program)
        return error

    def _load(self, path: Path) -> Program | None:
        return load_entry(path, lambda files: Program.from_files(files, self._options))

    def _compile(self, example: LabelledGraph) -> Program:
        require_tools(self.objective.model.device)
        traced = trace_objective(self.objective, example, announces=self._announces)
        inputs, varying = objective_inputs(self.objective, example)
        plain_forms = decompositions(self.objective.model.device) | gradients.DECOMPOSITIONS
        # torch's own caches know our operators by name only, and would outlive a change to their code.
        with torch.enable_grad(), torch.compiler.config.patch(cache_key_tag=source_hash()):  # type: ignore[attr-defined]
            return Program.compile(traced, inputs, varying, self._options, plain_forms)
