"""Recording energy, forces and virials as one flat graph with symbolic sizes.

A force loss differentiates the energy twice, and `torch.compile` supports one backward pass. Once the
first is recorded as ordinary operations, one is all that is left.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from dptrain.compile.internals.symbolic import Varying, trace_symbolically
from dptrain.graph.graph import Graph
from dptrain.model.forces import differentiate
from dptrain.model.potential import Potential

aten = torch.ops.aten

# Autograd hands saved results, such as a sigmoid's, to the backward pass behind `detach`. Left in the
# trace, that cuts the second derivative: forces stay right and their gradients are silently wrong.
KEEP_SECOND_DERIVATIVE: dict[Any, Callable[..., Any]] = {aten.detach.default: aten.alias.default}
# The varying axes of an input that has one number for each atom.
PER_ATOM = (0,)


def _thin_product(a: Tensor, b: Tensor) -> Any:
    """Write a matrix product over an axis of 1, or with one column, as elementwise operations.

    Given such a product, here or in the backward pass, Inductor 2.13 chooses its code by the number of
    rows on a CPU. That adds a guard, and a batch of few atoms would be compiled again.
    """
    if isinstance(a.shape[1], int) and a.shape[1] == 1:
        return a * b
    if isinstance(b.shape[1], int) and b.shape[1] == 1:
        return (a * b.T).sum(1, keepdim=True)
    return NotImplemented


def model_state(model: Potential) -> dict[str, Tensor]:
    """Return the model's parameters and then its buffers, by name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def graph_inputs(model: Potential, graph: Graph) -> list[Tensor]:
    """Return the arguments of a trace: the model's own tensors, not copies, and then the graph's."""
    return [*model.parameters(), *model.buffers(), *graph.flatten().values()]


def varying_inputs(model: Potential, graph: Graph) -> list[tuple[int, ...]]:
    """Return, for each of `graph_inputs`, the axes that change size from batch to batch."""
    return [()] * len(model_state(model)) + graph.varying_axes()


def trace(model: Potential, example: Graph) -> fx.GraphModule:
    """Return a function from `graph_inputs` to the fields of `AtomTerms`, which can be differentiated."""
    return _trace(partial(differentiate, training=True), model, example)


def _trace(
    function: Callable[..., Sequence[Tensor]], model: Potential, example: Graph, *per_atom: Tensor
) -> fx.GraphModule:
    """Trace `function(model, graph, *per_atom)`, with every tensor that it reads as an input."""
    state_names = list(model_state(model))
    graph_names = list(example.flatten())

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        rest = iter(tensors)
        state = {name: next(rest) for name in state_names}
        graph = example.with_tensors({name: next(rest) for name in graph_names})
        model_with_state = partial(torch.func.functional_call, model, state)
        return tuple(function(lambda graph: model_with_state((graph,)), graph, *rest))

    inputs = [*graph_inputs(model, example), *per_atom]
    varying = varying_inputs(model, example) + [PER_ATOM] * len(per_atom)
    return trace_function(run, inputs, varying)


def trace_function(
    function: Callable[..., Any], inputs: Sequence[Tensor], varying: Varying
) -> fx.GraphModule:
    """Record a function of tensors that runs a model; the axes `varying[k]` of input k are symbolic."""
    decompositions = KEEP_SECOND_DERIVATIVE | {aten.mm.default: _thin_product}
    traced = trace_symbolically(function, inputs, varying, decompositions)
    for node in traced.graph.nodes:
        # A view that suited the strides seen here may not suit those that the compiler chooses.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced
