"""Comparing a compiled model with eager mode before it is trusted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from dptrain.compile.aot import Package
from dptrain.compile.errors import CompileError
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms, ForceField, differentiate_weighted, eager
from dptrain.model.potential import Potential

# Allowed error, relative to a tensor's own norm and to the largest norm of its kind. The second part is
# for gradients that cancel to zero, where nothing but rounding is left to compare.
_TOLERANCE = {"float64": (1e-9, 1e-12), "float32": (2e-3, 1e-5)}

_Results = dict[str, dict[str, Tensor]]


class Compiled(Protocol):
    """A compiled form of `model`, with a backward pass if `training`."""

    model: Potential
    training: bool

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
    """Raise `CompileError` unless outputs, and in training the parameter gradients, agree.

    Returns the largest error of any kind of result, relative to its size. No weight's `grad` is touched.
    """
    model, training = compiled.model, compiled.training
    with torch.enable_grad():
        expected = _results(eager(model, training=training), model, graph, training)
        actual = _results(compiled, model, graph, training)
    return _compare(expected, actual, model.config.precision)


def check_package(package: Package, model: Potential, graph: Graph) -> float:
    """The same for each program of a package, and all its outputs. `model` is the one it should hold."""
    weights = torch.rand(len(graph.atype), generator=torch.Generator().manual_seed(0)).to(model.bias)

    def results(outputs: Sequence[Tensor]) -> _Results:
        energy, force, virial, descriptor, *grads = outputs
        # The bias would hide a fault, and without it a lone atom's energy can be all rounding.
        energy = energy - model.bias[graph.atype] * model.counted[graph.atype] + 1
        gradients = {f"gradients of list {index}": grad for index, grad in enumerate(grads)}
        return {
            "the ": {"forces": force, "virials": virial, **gradients},
            "the atomic ": {"energies": energy},
            "its ": {"descriptors": descriptor},
        }

    forms = [graph]
    if package.table is not None:
        # An example may have closer pairs than the model's data, and a table means nothing beyond its reach.
        shortest = float(graph.main_list.vector.norm(dim=1).min())
        forms.append(graph.with_table(package.table.points, min(package.table.reach, shortest)))
    pairs = ((differentiate_weighted(model, each, weights), package.run(each, weights)) for each in forms)
    return max(
        _compare(results(expected), results(actual), model.config.precision) for expected, actual in pairs
    )


def _compare(expected: _Results, actual: _Results, precision: str) -> float:
    (relative, floor), worst = _TOLERANCE[precision], 0.0
    for kind, tensors in expected.items():
        scale = max(float(tensor.norm()) for tensor in tensors.values())
        for name, tensor in tensors.items():
            error, size = float((actual[kind][name] - tensor).norm()), float(tensor.norm())
            if not error <= relative * size + floor * scale:  # written so that NaN fails
                raise CompileError(
                    f"it disagrees with eager mode in {kind}{name}: off by {error:.1e} in {size:.1e}"
                )
            worst = max(worst, error / scale if scale else 0.0)
    return worst


def _results(run: ForceField, model: Potential, graph: Graph, training: bool) -> _Results:
    energy, force, virial = run(graph)
    energy = energy - model.bias[graph.atype] * model.counted[graph.atype]
    # In a perfect crystal the forces cancel, so the virials have to give them a scale.
    results = {
        "the ": {"forces": force.detach(), "virials": virial.detach()},
        "the atomic ": {"energies": energy.detach()},
    }
    if not training:
        return results

    # A loss with random labels. Each part has the same size, so that none can hide a fault in another.
    generator, parts = torch.Generator().manual_seed(0), []
    for value, like in ((energy, energy), (force, virial), (virial, virial)):
        label = torch.randn(value.shape, generator=generator).to(value)
        parts.append((value / like.detach().abs().max().clamp(min=1e-10) - label).square().mean().double())
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(torch.stack(parts).sum(), list(weights.values()), materialize_grads=True)
    return results | {"the gradient of ": dict(zip(weights, grads, strict=True))}
