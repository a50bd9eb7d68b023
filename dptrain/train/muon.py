"""Muon: the step of a matrix is its momentum, with all singular values brought to about 1.

`torch.optim.Muon` does not serve. It takes no stacks of matrices, cannot be told on the device to refuse a
step, and iterates in bfloat16, which many CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dptrain.config.optimizer import OptimizerConfig
from dptrain.model.layers import Linear

# An iteration maps each singular value x to a x + b x³ + c x⁵. A round is one or more iterations that are
# done on the Gram matrix, which is the small one, and then applied at once.
Round = Sequence[tuple[float, ...]]

_NEWTON_SCHULZ: Sequence[Round] = [[(3.4445, -4.7750, 2.0315)]] * 8 + [[(2.0, -1.5, 0.5)]] * 2
# The "Polar Express" polynomials, with a margin of 5% for rounding.
_EXPRESS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in (
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    )
]
_GRAM: Sequence[Round] = [_EXPRESS[:2], _EXPRESS[2:]]  # in one round, negative rounding errors would blow up
_TRUST_MEMORY, _LEAST_STEP = 0.9, 0.1


def orthogonalised(matrices: Tensor, *, gram: bool) -> Tensor:
    """For (matrices, m, n), in float32: a direction needs no more."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).float()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for polynomials in _GRAM if gram and x.shape[1] != x.shape[2] else _NEWTON_SCHULZ:
        square, total = x @ x.mT, None
        for index, (a, b, c) in enumerate(polynomials, 1):
            factor = torch.baddbmm(square, square, square, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            total = factor if total is None else factor @ total
            if index < len(polynomials):
                square = factor @ square @ factor
        x = total @ x
    return x.mT if tall else x


def muon_matrices(models: Iterable[nn.Module]) -> set[nn.Parameter]:
    """Return the weights that Muon updates: the matrices that are more than one row or column."""
    layers = (module for model in models for module in model.modules() if isinstance(module, Linear))
    return {layer.w for layer in layers if min(layer.w.shape[-2:]) > 1}


class Muon:
    """For weights of shape (m, n) or (matrices, m, n)."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        self._weights, self._config = weights, config
        self.state: dict[str, dict[str, Tensor]] = {}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return the memory of each weight, by the weight's name."""
        return self.state

    def restore(self, state: Mapping[str, Any]) -> None:  # OLD
        self.load_state_dict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up a saved memory. A weight that had another rule then, or none, starts afresh."""
        self.state = {
            name: {key: value.to(weight) for key, value in state[name].items()}
            for name, weight in self._weights.items()
            if "momentum" in state.get(name, ())
        }

    @torch.no_grad()
    def step(self, rate: float, halted: Tensor) -> None:
        """Apply the gradients that the weights hold. If `halted` is 1, nothing changes, whatever they are."""
        config, alike = self._config, defaultdict(list)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                stack = weight.view(-1, *weight.shape[-2:])
                grad = torch.where(halted > 0, 0, weight.grad).reshape(stack.shape)
                alike[stack.shape[1:]].append((stack, *self._remember(name, grad, (1 - halted).to(grad))))
        for (m, n), members in alike.items():
            stacks, directions, lengths = zip(*members, strict=True)
            steps = orthogonalised(torch.cat(directions), gram=config.enable_gram)
            scale = (
                math.sqrt(max(1, m / n))
                if config.lr_adjust > 0
                else config.lr_adjust_coeff * max(m, n) ** 0.5
            )
            for stack, step, length in zip(stacks, steps.split(list(map(len, stacks))), lengths, strict=True):
                if config.weight_decay:
                    stack *= 1 - rate * config.weight_decay * (1 - halted).to(stack)
                stack.addcmul_(step, length, value=-rate * scale)

    def _remember(self, name: str, grad: Tensor, go: Tensor) -> tuple[Tensor, Tensor]:
        """Return Nesterov's direction, and the share of a whole step that each matrix takes."""
        if name not in self.state:
            self.state[name] = {
                "momentum": torch.zeros_like(grad),
                "trust": grad.new_full((len(grad), 1, 1), 0.5),
            }
        momentum, trust = self.state[name]["momentum"], self.state[name]["trust"]
        momentum.lerp_(grad, (1 - self._config.momentum) * go)
        direction = grad.lerp(momentum, self._config.momentum)
        if not self._config.magma_muon:
            return direction, go
        # Magma: the agreement of gradient and momentum, mapped from [−1, 1] to [0, 1] by a sigmoid.
        cosine = torch.cosine_similarity(momentum.flatten(1), grad.flatten(1), eps=1e-12)
        agreement = (1 + torch.tanh(cosine / 4) / math.tanh(1 / 4)) / 2
        trust.lerp_(agreement[:, None, None], (1 - _TRUST_MEMORY) * go)
        return direction, (_LEAST_STEP + (1 - _LEAST_STEP) * trust) * go
