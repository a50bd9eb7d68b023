"""Recording a model, its forces and the loss as one flat graph with symbolic sizes.

A force loss differentiates the energy twice, and `torch.compile` supports one backward pass. Once the
first is recorded as ordinary operations, one is all that is left.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from dptrain.compile.internals.symbolic import Varying, trace_symbolically
from dptrain.model.objective import LabelledGraph, Objective
from dptrain.model.potential import Potential

aten = torch.ops.aten

# Autograd hands saved results, such as a sigmoid's, to the backward pass behind `detach`. Left in the
# trace, that cuts the second derivative: forces stay right and their gradients are silently wrong.
KEEP_SECOND_DERIVATIVE: dict[Any, Callable[..., Any]] = {aten.detach.default: aten.alias.default}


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


def trace_objective(objective: Objective, example: LabelledGraph, *, announces: bool) -> fx.GraphModule:
    """Return a function from `objective_inputs` to the loss, the sums and the fields of `AtomTerms`.

    Only the loss can be differentiated, and its gradient goes to the stand-ins of the buckets.

    Args:
        announces: Whether the backward pass hands each bucket to a listener as soon as it is complete.
    """
    state = model_state(objective.model)
    n_buckets = len(objective.layout.buckets)

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        rest = iter(tensors[n_buckets:])
        model = partial(torch.func.functional_call, objective.model, {name: next(rest) for name in state})
        factors = next(rest)
        inputs = example.with_tensors(list(rest))
        loss, outputs = objective.compute(lambda graph: model((graph,)), inputs, factors)
        return loss, outputs.sums, *outputs.terms

    traced = trace_function(run, *objective_inputs(objective, example))
    graph = traced.graph
    placeholders = list(graph.find_nodes(op="placeholder"))
    node_of = dict(zip(state.values(), placeholders[n_buckets:], strict=False))
    for index, bucket in enumerate(objective.layout.buckets):
        weights = [node_of[weight] for weight in bucket]
        _pass_through_bucket(graph, weights, placeholders[index], index if announces else None)
    output = graph.output_node()
    loss, *others = cast(Sequence[fx.Node], output.args[0])
    with graph.inserting_before(output):
        output.args = ((loss, *(graph.call_function(aten.detach.default, (node,)) for node in others)),)
    traced.recompile()
    return traced


def objective_inputs(objective: Objective, example: LabelledGraph) -> tuple[list[Tensor], Varying]:
    """Return arguments for a trace of an objective, and the axes of each that vary from batch to batch.

    They are the `stand_ins`, the model's state, the factors of the loss, and the batch's tensors.
    """
    state = [tensor.detach() for tensor in model_state(objective.model).values()]
    fixed = [*stand_ins(objective), *state, objective.loss.factors(1.0).to(objective.model.device)]
    return [*fixed, *example.flatten()], [*(() for _ in fixed), *example.varying_axes()]


def stand_ins(objective: Objective) -> list[Tensor]:
    """Return a vector for each bucket, to which a trace's backward pass gives the bucket's gradient."""
    return [torch.empty_like(zeros).requires_grad_() for zeros in objective.layout.zeros()]


def _pass_through_bucket(
    graph: fx.Graph, weights: Sequence[fx.Node], stand_in: fx.Node, index: int | None
) -> None:
    """Put `into_bucket` between some weights and their uses.

    It stands just before the first use. The backward pass goes in reverse order, so it then joins the
    bucket's gradients as early as it can.
    """
    users = {user for weight in weights for user in weight.users}
    first_use = next(node for node in graph.nodes if node in users or node.op == "output")
    with graph.inserting_before(first_use):
        bucket = graph.call_function(torch.ops.dptrain.into_bucket.default, (list(weights), stand_in, index))
        for place, weight in enumerate(weights):
            passed = graph.call_function(operator.getitem, (bucket, place))
            weight.replace_all_uses_with(passed, delete_user_cb=lambda user: user is not bucket)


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
