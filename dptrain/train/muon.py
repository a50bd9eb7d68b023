"""The Muon optimiser: the step of a matrix is its momentum, with all singular values brought to about 1.

`torch.optim.Muon` does not serve. It takes no stacks of matrices, cannot be told on the device to refuse a
step, and iterates in bfloat16, which many CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dptrain.config.optimizer import OptimizerConfig
from dptrain.model.declarations import declared_matrices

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
# In one round, negative rounding errors would blow up.
_GRAM: Sequence[Round] = [_EXPRESS[:2], _EXPRESS[2:]]

# Magma shortens the step of a matrix by its *trust*, a moving average of how well its gradient agrees with
# its momentum. These are that average's start and decay, and the share of a step that is taken without trust.
_FIRST_TRUST = 0.5
_TRUST_DECAY = 0.9
_LEAST_STEP = 0.1


def orthogonalised(matrices: Tensor, *, gram: bool) -> Tensor:
    """Bring the singular values of each of (matrices, m, n) to about 1.

    The result is float32, since a direction needs no more. With `gram`, matrices that are not square take
    the shorter iteration on their Gram matrix.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).float()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_square = x.shape[1] == x.shape[2]
    rounds = _GRAM if gram and not is_square else _NEWTON_SCHULZ
    for polynomials in rounds:
        square = x @ x.mT
        total = None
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
    return {matrix for model in models for matrix in declared_matrices(model) if min(matrix.shape[-2:]) > 1}


class _Update(NamedTuple):
    """The update of one weight, before it is orthogonalised.

    Attributes:
        weight: (matrices, m, n) a view of the weight.
        direction: (matrices, m, n) Nesterov's direction.
        share: The share of a whole step that each matrix takes; 0 if the optimiser has halted.
    """

    weight: Tensor
    direction: Tensor
    share: Tensor


class Muon:
    """Updates weights of shape (m, n) or (matrices, m, n), which it knows by name."""

    def __init__(self, weights: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        self._weights = weights
        self._config = config
        self._state: dict[str, dict[str, Tensor]] = {}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return the memory of each weight, by the weight's name."""
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up a saved memory. A weight that had another rule then, or none, starts afresh."""
        self._state = {
            name: {key: value.to(weight) for key, value in state[name].items()}
            for name, weight in self._weights.items()
            if "momentum" in state.get(name, ())
        }

    @torch.no_grad()
    def step(self, lr: float, halted: Tensor) -> None:
        """Apply the gradients that the weights hold. If `halted` is 1, nothing changes, whatever they are."""
        by_shape: dict[torch.Size, list[_Update]] = defaultdict(list)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                update = self._advance_momentum(name, weight, weight.grad, halted)
                by_shape[weight.shape[-2:]].append(update)
        for updates in by_shape.values():
            self._apply(updates, lr, halted)

    def _advance_momentum(self, name: str, weight: Tensor, grad: Tensor, halted: Tensor) -> _Update:
        """Take a gradient into the memory of its weight, and return the update that follows."""
        weight = weight.view(-1, *weight.shape[-2:])
        grad = torch.where(halted > 0, 0, grad).reshape(weight.shape)
        running = (1 - halted).to(grad)
        if name not in self._state:
            self._state[name] = {
                "momentum": torch.zeros_like(grad),
                "trust": grad.new_full((len(grad), 1, 1), _FIRST_TRUST),
            }
        momentum = self._state[name]["momentum"]
        momentum.lerp_(grad, (1 - self._config.momentum) * running)
        direction = grad.lerp(momentum, self._config.momentum)
        if not self._config.magma_muon:
            return _Update(weight, direction, running)
        # The agreement is the cosine of gradient and momentum, mapped from [−1, 1] to [0, 1] by a sigmoid.
        cosine = torch.cosine_similarity(momentum.flatten(1), grad.flatten(1), eps=1e-12)
        agreement = (1 + torch.tanh(cosine / 4) / math.tanh(1 / 4)) / 2
        trust = self._state[name]["trust"]
        trust.lerp_(agreement[:, None, None], (1 - _TRUST_DECAY) * running)
        return _Update(weight, direction, (_LEAST_STEP + (1 - _LEAST_STEP) * trust) * running)

    def _apply(self, updates: Sequence[_Update], lr: float, halted: Tensor) -> None:
        """Orthogonalise the updates of matrices of one shape in one batch, and take their steps."""
        config = self._config
        directions = torch.cat([update.direction for update in updates])
        steps = orthogonalised(directions, gram=config.enable_gram)
        _, m, n = steps.shape
        scale = (
            math.sqrt(max(1, m / n)) if config.lr_adjust > 0 else config.lr_adjust_coeff * max(m, n) ** 0.5
        )
        sizes = [len(update.weight) for update in updates]
        for update, step in zip(updates, steps.split(sizes), strict=True):
            if config.weight_decay:
                update.weight.mul_(1 - lr * config.weight_decay * (1 - halted).to(update.weight))
            update.weight.addcmul_(step, update.share, value=-lr * scale)
