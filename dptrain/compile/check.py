"""Comparing a compiled model with eager mode before it is trusted.

Inductor's faults can give wrong numbers without an error. So every program for training, and every package,
is run once beside the eager model.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from dptrain.compile.errors import CompileError
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms
from dptrain.model.loss.term import predicted_rows
from dptrain.model.objective import Evaluator, LabelledGraph, Objective, Outputs
from dptrain.model.potential import Potential
from dptrain.model.values import AtomValues
from dptrain.targets import ATOM_ENERGY, ENERGY, Target


class _Tolerance(NamedTuple):
    """The error that a tensor may have: the sum of two shares.

    Attributes:
        of_own_norm: The share of the tensor's norm.
        of_largest_norm: The share of the largest norm in its group. It is for gradients that cancel to zero,
            where nothing but rounding is left to compare.
    """

    of_own_norm: float
    of_largest_norm: float


_TOLERANCES = {"float64": _Tolerance(1e-9, 1e-12), "float32": _Tolerance(2e-3, 1e-5)}
# In mixed precision, compiled code may be this many times as far from float32 as eager mode is.
_MIXED_SLACK = 4

# Groups of tensors that share a scale. A tensor's key is what a message calls it.
_Results = list[dict[str, Tensor]]


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, which would hide a fault from a check."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def check_against_eager(compiled: Evaluator, objective: Objective, inputs: LabelledGraph) -> float:
    """Raise `CompileError` unless the outputs and the weights' gradients agree with eager mode.

    Only the geometry and the sizes of `inputs` are used. It returns the largest error of any kind of result,
    relative to its size.
    """
    inputs, factors = _searching_inputs(objective, inputs)
    expected = _training_results(objective.differentiate(inputs, factors), objective, inputs.graph)
    actual = _training_results(compiled.differentiate(inputs, factors), objective, inputs.graph)
    if not objective.is_mixed:
        return compare(expected, actual, objective.model.config.precision)
    # The two round in different places, so both are measured against the model in full precision.
    unmixed = copy.copy(objective)
    unmixed.is_mixed = False
    exact = _training_results(unmixed.differentiate(inputs, factors), objective, inputs.graph)
    return compare(exact, actual, objective.model.config.precision, rounded=expected)


def _searching_inputs(objective: Objective, inputs: LabelledGraph) -> tuple[LabelledGraph, Tensor]:
    """Return a batch with random labels, and factors for the loss, under which no fault can hide.

    Each label is about as far from its prediction as predictions are from zero, and each term counts alike.
    """
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype).uniform_(low, high, generator=generator).to(like)

    # In a perfect crystal the forces and their gradients cancel, and only rounding would be left to compare.
    graph = inputs.graph.with_vectors(
        [vector * uniform(1, 1.02, vector) for vector in inputs.graph.vectors()]
    )
    labels = inputs.labels.with_tensors(inputs.labels.flatten())
    for named in (labels.values, labels.masks, labels.weights):
        named.update({name: uniform(0.5, 1.5, tensor) for name, tensor in named.items()})
    inputs = inputs._replace(graph=graph, labels=labels)

    loss = objective.loss
    terms = objective.evaluate(inputs, loss.factors(1.0).to(labels.sizes)).terms
    prediction = predicted_rows(terms, labels)
    for term in loss.terms:
        scale = _scale_of(term.target, terms, objective.model, graph)
        predicted = term.predicted(prediction, labels)
        offset = scale.clamp(min=1e-10) * uniform(0.5, 1.5, predicted) * uniform(-1, 1, predicted).sign()
        if term.target.extensive:
            offset = offset * labels.sizes.view(-1, *(1 for _ in term.target.shape))
        labels.values[term.target.name] = predicted + offset
    values, errors = zip(*(term(prediction, labels) for term in loss.terms), strict=True)
    return inputs, 1 / torch.stack([torch.stack(values), torch.stack(errors)])


def _scale_of(target: Target, terms: AtomTerms | AtomValues, model: Potential, graph: Graph) -> Tensor:
    """Return the size of the nets' share in an atom's prediction of a target."""
    if isinstance(terms, AtomValues):
        return terms.value.abs().max()
    if target not in (ENERGY, ATOM_ENERGY):
        return terms.virial.abs().max()
    # A label's distance from the prediction has to stay far above the rounding of the bias.
    return _without_bias(terms.energy, model, graph).abs().max().maximum(1e-5 * terms.energy.abs().max())


def _training_results(outputs: Outputs, objective: Objective, graph: Graph) -> _Results:
    terms = outputs.terms
    names: dict[Tensor, str] = {weight: name for name, weight in objective.model.named_parameters()}
    layout = objective.layout
    grads = zip(layout.weights, layout.unflatten(outputs.gradients), strict=True)
    of_loss = [
        {"the loss": outputs.sums},
        {f"the gradient of {names[weight]}": grad for weight, grad in grads},
    ]
    if isinstance(terms, AtomValues):
        # A dipole cancels in a symmetric structure, so the 1e-6 gives it a scale.
        return [{"the atoms' values": terms.value + 1e-6}, *of_loss]
    return [
        # In a cell of one atom the forces cancel, so the virials have to give them a scale.
        {"the forces": terms.force, "the virials": terms.virial},
        # The 1 gives a scale to a lone atom's energy, which can be all rounding without the bias.
        {"the atomic energies": _without_bias(terms.energy, objective.model, graph) + 1},
        *of_loss,
    ]


def _without_bias(energy: Tensor, model: Potential, graph: Graph) -> Tensor:
    """Subtract the bias from atomic energies. It is so large that it would hide a fault."""
    return energy - model.bias[graph.atype] * model.counted[graph.atype]


def compare(expected: _Results, actual: _Results, precision: str, rounded: _Results | None = None) -> float:
    """Raise `CompileError` for a tensor beyond the tolerance, or else return the largest relative error.

    Args:
        rounded: The results of eager mode in mixed precision, whose errors add to the tolerance.
    """
    tolerance = _TOLERANCES[precision]
    worst = 0.0
    for expected_group, actual_group, rounded_group in zip(
        expected, actual, rounded or expected, strict=True
    ):
        largest_norm = max(float(tensor.norm()) for tensor in expected_group.values())
        for name, tensor in expected_group.items():
            error = float((actual_group[name] - tensor).norm())
            norm = float(tensor.norm())
            allowed = tolerance.of_own_norm * norm + tolerance.of_largest_norm * largest_norm
            allowed += _MIXED_SLACK * float((rounded_group[name] - tensor).norm())
            if not error <= allowed:  # written so that NaN fails
                raise CompileError(
                    f"it disagrees with eager mode in {name}: off by {error:.1e} in {norm:.1e}"
                )
            if largest_norm:
                worst = max(worst, error / largest_norm)
    return worst
