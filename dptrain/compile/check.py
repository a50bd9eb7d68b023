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
    terms = run(graph)
    results = {f"the {name}": {"": term.detach()} for name, term in terms._asdict().items()}
    if not training:
        return results

    # Each part is scaled to 1, so that the energy cannot hide a fault in the second derivatives.
    energy = terms.energy - model.bias[graph.atype] * model.counted[graph.atype]
    parts = [part.square().sum() for part in (energy, terms.force, terms.virial)]
    loss = torch.stack([part / part.detach().clamp(min=1e-20) for part in parts]).sum()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return results | {"the gradient of ": dict(zip(weights, grads, strict=True))}
