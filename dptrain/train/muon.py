"""The Muon optimiser: the step of a matrix is its momentum, with all singular values brought to about 1.

`torch.optim.Muon` does not serve. It takes no stacks of matrices, cannot be told on the device to refuse a
step, and iterates in bfloat16, which many CPUs only emulate.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from dptrain.config.optimizer import OptimizerConfig
from dptrain.config.retype import has_slots_per_type
from dptrain.errors import UserError
from dptrain.model.declarations import declared_matrices
from dptrain.model.potential import Potential
from dptrain.train.weight_groups import WeightGroup

# An iteration maps each singular value x to a x + b x³ + c x⁵. A round is one or more iterations that are
# done on the Gram matrix, which is the small one, and then applied at once.
Round = Sequence[tuple[float, ...]]
# Multiplies two stacks of matrices.
Product = Callable[[Tensor, Tensor], Tensor]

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

# A GPU does this many multiplications in about the time that a kernel takes at the least.
_WORK_OF_A_LAUNCH = 10**8


def orthogonalised(matrices: Tensor, *, gram: bool, product: Product = torch.bmm) -> Tensor:
    """Bring the singular values of each of (matrices, m, n) to about 1.

    The result is float32, since a direction needs no more. With `gram`, matrices that are not square take
    the shorter iteration on their Gram matrix.
    """
    _, m, n = matrices.shape
    is_tall = m > n
    x = matrices.float()
    x = x / _norms(x).clamp(min=1e-7)
    identity = torch.eye(min(m, n), dtype=x.dtype, device=x.device)
    rounds = _GRAM if gram and m != n else _NEWTON_SCHULZ
    for polynomials in rounds:
        square = product(x.mT, x) if is_tall else product(x, x.mT)
        total = None
        for index, (a, b, c) in enumerate(polynomials, 1):
            factor = product(square, square).mul_(c).add_(square, alpha=b).add_(identity, alpha=a)
            total = factor if total is None else product(factor, total)
            if index < len(polynomials):
                square = product(product(factor, square), factor)
        assert total is not None
        x = product(x, total.mT) if is_tall else product(total, x)
    return x


def orthogonalised_together(stacks: Sequence[Tensor], *, gram: bool) -> list[Tensor]:
    """Return `orthogonalised` of each stack, with fewer kernels.

    Stacks of similar sizes are padded with zeros and joined. Rows and columns of zeros stay so, and do not
    change the others.
    """
    wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    results: dict[int, Tensor] = {}
    for members in _to_join([stack.shape for stack in wide]):
        _, m, n = _joined_shape([wide[index].shape for index in members])
        padded = [
            nn.functional.pad(wide[index].float(), (0, n - wide[index].shape[2], 0, m - wide[index].shape[1]))
            for index in members
        ]
        parts = orthogonalised(torch.cat(padded), gram=gram).split([len(stack) for stack in padded])
        for index, part in zip(members, parts, strict=True):
            _, rows, columns = wide[index].shape
            own = part[:, :rows, :columns]
            results[index] = own if wide[index] is stacks[index] else own.mT
    return [results[index] for index in range(len(stacks))]


def _to_join(shapes: Sequence[torch.Size]) -> list[list[int]]:
    """Sort stacks of wide matrices into sets, in which the padding costs less than further kernels would.

    Square matrices take another iteration than the rest, and so stay among themselves.
    """

    def work(members: list[int]) -> int:
        count, m, n = _joined_shape([shapes[index] for index in members])
        return count * m * m * n

    def is_square(index: int) -> bool:
        return shapes[index][1] == shapes[index][2]

    sets: list[list[int]] = []
    for index in sorted(range(len(shapes)), key=lambda index: shapes[index][1:], reverse=True):
        choices = [
            (work([*members, index]) - work(members) - work([index]), members)
            for members in sets
            if is_square(members[0]) == is_square(index)
        ]
        waste, members = min(choices, default=(math.inf, []))
        if waste <= _WORK_OF_A_LAUNCH:
            members.append(index)
        else:
            sets.append([index])
    return sets


def _joined_shape(shapes: Sequence[torch.Size]) -> tuple[int, int, int]:
    counts, heights, widths = zip(*shapes, strict=True)
    return sum(counts), max(heights), max(widths)


def _norms(matrices: Tensor) -> Tensor:
    """Return the Frobenius norm of each of (matrices, m, n), as (matrices, 1, 1)."""
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms


def muon_matrices(models: Iterable[Potential], mode: str) -> set[nn.Parameter]:
    """Return the weights that Muon updates: the matrices that are more than one row or column."""
    matrices = set()
    for model in models:
        own = {matrix for matrix in declared_matrices(model) if min(matrix.shape[-2:]) > 1}
        # DeePMD-kit holds the nets of each type apart, so only other stacks have three axes there.
        has_stacks = not has_slots_per_type(model.config) and any(matrix.dim() > 2 for matrix in own)
        if has_stacks and mode != "slice":
            raise UserError(
                f'optimizer.muon_mode is "{mode}", and for {model.config.descriptor.type} dptrain has only '
                '"slice". Remove the key, or train with DeePMD-kit.'
            )
        matrices |= own
    return matrices


class MuonGroup(WeightGroup):
    """Weights that Muon updates as one stack. Each is (m, n) or (matrices, m, n), with the same m and n.

    Attributes:
        momentum: (matrices, m, n) the moving average of the gradient.
        trust: (matrices, 1, 1) Magma's trust in each matrix.
        product: What a CPU multiplies with.
    """

    momentum: Tensor
    trust: Tensor

    def __init__(self, members: Mapping[str, Tensor], config: OptimizerConfig) -> None:
        super().__init__(members, [member.numel() for member in members.values()])
        m, n = next(iter(members.values())).shape[-2:]
        self._config = config
        self.product: Product = torch.bmm
        self._scale = (
            math.sqrt(max(1, m / n)) if config.lr_adjust > 0 else config.lr_adjust_coeff * max(m, n) ** 0.5
        )
        self._matrices_of_members = [size // (m * n) for size in self.sizes]
        self.register_buffer("momentum", torch.zeros_like(self.weights).view(-1, m, n))
        self.register_buffer("trust", self.weights.new_full((len(self.momentum), 1, 1), _FIRST_TRUST))

    @classmethod
    def step_on_device(cls, gradients: Mapping[Self, Tensor], lr: Tensor, running: Tensor) -> None:
        directions = [
            group._advance(gradient, running.to(gradient.dtype)) for group, gradient in gradients.items()
        ]
        gram = next(iter(gradients))._config.enable_gram
        for group, steps in zip(gradients, orthogonalised_together(directions, gram=gram), strict=True):
            group._move(steps, (lr * running).to(group.weights.dtype))

    def step_on_cpu(self, grads: Sequence[Tensor], lr: Tensor) -> None:
        direction = self._advance(torch.cat(list(grads)), 1.0)
        self._move(orthogonalised(direction, gram=self._config.enable_gram, product=self.product), lr)

    def _advance(self, gradient: Tensor, running: Tensor | float) -> Tensor:
        """Update the momentum and the trust, and return the direction of Nesterov's step."""
        config = self._config
        gradient = gradient.view_as(self.momentum)
        self.momentum.lerp_(gradient, (1 - config.momentum) * running)
        if config.magma_muon:
            self.trust.lerp_(self._agreement(gradient), (1 - _TRUST_DECAY) * running)
        return gradient.lerp(self.momentum, config.momentum)

    def _move(self, steps: Tensor, rate: Tensor) -> None:
        config = self._config
        if config.weight_decay:
            self.weights.mul_(1 - rate * config.weight_decay)
        if config.magma_muon:
            rate = rate * (_LEAST_STEP + (1 - _LEAST_STEP) * self.trust)
        self.weights.view_as(self.momentum).addcmul_(steps, rate, value=-self._scale)

    def moments(self) -> dict[str, dict[str, Tensor]]:
        momenta = self.momentum.split(self._matrices_of_members)
        trusts = self.trust.split(self._matrices_of_members)
        return {
            name: {"momentum": momentum, "trust": trust}
            for name, momentum, trust in zip(self.members, momenta, trusts, strict=True)
        }

    def _agreement(self, gradient: Tensor) -> Tensor:
        """Return the cosine of each matrix's gradient and momentum, mapped to [0, 1] by a sigmoid."""
        product = (self.momentum * gradient).sum((1, 2), keepdim=True)
        cosine = product / (_norms(self.momentum).clamp(min=1e-12) * _norms(gradient).clamp(min=1e-12))
        return (1 + torch.tanh(cosine / 4) / math.tanh(1 / 4)) / 2
