"""Comparing a compiled model with eager mode before it is trusted."""

import torch
from torch import Tensor

from dptrain.compile.force_field import CompiledForceField, CompileError
from dptrain.graph.graph import Graph
from dptrain.model.forces import ForceField, eager
from dptrain.model.potential import Potential

# Allowed error, relative to a tensor's own norm and to the largest norm of its kind. The second part is
# for gradients that cancel to zero, where nothing but rounding is left to compare.
_TOLERANCE = {"float64": (1e-9, 1e-12), "float32": (2e-3, 1e-5)}


def check_against_eager(compiled: CompiledForceField, graph: Graph) -> float:
    """Raise `CompileError` unless outputs, and in training the parameter gradients, agree.

    Returns the largest error of any kind of result, relative to its size.
    """
    model, training = compiled.model, compiled.training
    relative, floor = _TOLERANCE[model.config.precision]
    expected = _results(eager(model, training=training), model, graph, training)
    actual = _results(compiled, model, graph, training)

    worst = 0.0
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


def _results(run: ForceField, model: Potential, graph: Graph, training: bool) -> dict[str, dict[str, Tensor]]:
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
