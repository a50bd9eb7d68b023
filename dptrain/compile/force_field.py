"""A model's energy, forces and virials as one Inductor graph for batches of every size."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch

from dptrain.compile import internals
from dptrain.compile.example import example_graph
from dptrain.compile.options import with_defaults
from dptrain.compile.scatter import send_scatters_to_aten
from dptrain.compile.trace import graph_inputs, trace, varying_inputs
from dptrain.errors import UserError
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms
from dptrain.model.potential import Potential


class CompileError(Exception):
    """The model has no compiled form that can be trusted. Eager mode still works."""


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse what Inductor would not know or accept."""
    known = internals.inductor_options()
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


class CompiledForceField:
    """Compiles when it is made, the backward pass too if `training`.

    If `tabulated`, it takes graphs that ask for a table, of any size; otherwise graphs that do not.

    It is not a module and owns no weights: each call reads the model's present parameters and buffers.

    Attributes:
        compilations: How many graphs have been compiled for it. More than 1 is a fault worth reporting.
    """

    def __init__(
        self,
        model: Potential,
        *,
        training: bool,
        tabulated: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.training, self.tabulated, self.compilations = model, training, tabulated, 0
        settings = with_defaults(options or {}, model.device)
        if not internals.has_cpp_compiler():
            raise CompileError("no C++ compiler was found (install g++, or set CXX to one)")
        if model.device.type == "cpu":
            settings["post_grad_custom_pre_pass"] = internals.GraphPass(send_scatters_to_aten)
        example = example_graph(model)
        if tabulated:
            example = example.with_table(points=48, reach=0.1)
        try:
            traced = trace(model, example, training=training)
            self._run = torch.compile(traced.forward, dynamic=True, fullgraph=True, options=settings)
            self._warm_up(example)
        except Exception as error:
            reason = "\n".join(str(error).strip().splitlines()[:8])
            raise CompileError(f"torch could not compile it ({type(error).__name__}: {reason})") from error

    def __call__(self, graph: Graph) -> AtomTerms:
        before = internals.graphs_compiled()
        with torch.set_grad_enabled(self.training):
            terms = AtomTerms(*self._run(*graph_inputs(self.model, graph)))
        self.compilations += internals.graphs_compiled() - before
        return terms

    def _warm_up(self, example: Graph) -> None:
        inputs = graph_inputs(self.model, example)
        for tensor, varying in zip(inputs, varying_inputs(self.model, example), strict=True):
            if not isinstance(tensor, torch.nn.Parameter):
                internals.fix_other_axes(tensor, varying)
        with internals.separate_sizes(), internals.sums_without_guards():
            terms = self(example)
            if self.training:  # the backward pass is compiled when it first runs
                weights = [each for each in self.model.parameters() if each.requires_grad]
                torch.autograd.grad(sum(term.sum() for term in terms), weights, allow_unused=True)  # type: ignore[arg-type]
