"""Comparing a compiled model with eager mode before it is trusted.

Inductor's faults can give wrong numbers without an error. So every program for training, and every package,
is run once beside the eager model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dptrain.compile.errors import CompileError
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms, ForceField, eager
from dptrain.model.potential import Potential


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

# Groups of tensors that share a scale. A tensor's key is what a message calls it.
_Results = list[dict[str, Tensor]]


class Compiled(Protocol):
    """A compiled form of `model`, with a backward pass."""

    model: Potential

    def __call__(self, graph: Graph) -> AtomTerms: ...


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, which would hide a fault from a check."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def check_against_eager(compiled: Compiled, graph: Graph) -> float:
    """Raise `CompileError` unless the outputs and the weights' gradients agree with eager mode.

    It returns the largest error of any kind of result, relative to its size. No weight's `grad` is touched.
    """
    model = compiled.model
    with torch.enable_grad():
        expected = _training_results(eager(model, training=True), model, graph)
        actual = _training_results(compiled, model, graph)
    return compare(expected, actual, model.config.precision)


def _training_results(force_field: ForceField, model: Potential, graph: Graph) -> _Results:
    """Run a force field, and find the gradient of a loss for each weight."""
    energy, force, virial = force_field(graph)
    energy = _without_bias(energy, model, graph)
    # In a perfect crystal the forces cancel, so the virials have to give them a scale.
    results = [
        {"the forces": force.detach(), "the virials": virial.detach()},
        {"the atomic energies": energy.detach()},
    ]

    # A loss with random labels. Each part has the same size, so that none can hide a fault in another.
    generator = torch.Generator().manual_seed(0)
    parts = []
    for value, scaled_like in ((energy, energy), (force, virial), (virial, virial)):
        label = torch.randn(value.shape, generator=generator).to(value)
        scale = scaled_like.detach().abs().max().clamp(min=1e-10)
        parts.append((value / scale - label).square().mean().double())
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(torch.stack(parts).sum(), list(weights.values()), materialize_grads=True)
    results.append({f"the gradient of {name}": grad for name, grad in zip(weights, grads, strict=True)})
    return results


def _without_bias(energy: Tensor, model: Potential, graph: Graph) -> Tensor:
    """Subtract the bias from atomic energies. It is so large that it would hide a fault."""
    return energy - model.bias[graph.atype] * model.counted[graph.atype]


def compare(expected: _Results, actual: _Results, precision: str) -> float:
    """Raise `CompileError` for a tensor beyond the tolerance, or else return the largest relative error."""
    tolerance = _TOLERANCES[precision]
    worst = 0.0
    for expected_group, actual_group in zip(expected, actual, strict=True):
        largest_norm = max(float(tensor.norm()) for tensor in expected_group.values())
        for name, tensor in expected_group.items():
            error = float((actual_group[name] - tensor).norm())
            norm = float(tensor.norm())
            allowed = tolerance.of_own_norm * norm + tolerance.of_largest_norm * largest_norm
            if not error <= allowed:  # written so that NaN fails
                raise CompileError(
                    f"it disagrees with eager mode in {name}: off by {error:.1e} in {norm:.1e}"
                )
            if largest_norm:
                worst = max(worst, error / largest_norm)
    return worst
