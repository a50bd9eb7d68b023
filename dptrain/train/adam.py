"""Adam and AdamW, for a group of weights of any shapes.

A CPU runs torch's fused operator. A GPU runs the formula, which the compiler makes one kernel. There, torch's
operator would take a launch for every few dozen weights, and the learning rate only in float32.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from dptrain.config.optimizer import OptimizerConfig
from dptrain.train.weight_groups import WeightGroup

# Each member takes whole blocks of this many numbers, so that it is aligned and a block has one owner.
_BLOCK = 16


class AdamGroup(WeightGroup):
    """Weights that Adam updates. Under HybridMuon those are all but the matrices.

    Attributes:
        exp_avg, exp_avg_sq: The moving averages of the gradient and of its square, laid out as `weights`.
        steps: (members,) how many steps each member has taken. One that a restart has added has taken fewer.
        owners: (blocks, 1) the member that each block belongs to.
    """

    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: Tensor
    owners: Tensor

    def __init__(self, members: Mapping[str, Tensor], config: OptimizerConfig, *, decays: bool) -> None:
        blocks = [math.ceil(member.numel() / _BLOCK) for member in members.values()]
        super().__init__(members, [_BLOCK * count for count in blocks])
        beside_muon = config.type == "HybridMuon"
        self._beta1 = config.adam_beta1
        self._beta2 = config.adam_beta2
        self._eps = 1e-20 if beside_muon else 1e-8
        self._weight_decay = config.weight_decay if decays else 0.0
        self._is_decoupled = config.type != "Adam"
        self._lr_divisor = config.lr_adjust if config.lr_adjust > 0 else 1

        device = self.weights.device
        owners = torch.arange(len(members)).repeat_interleave(torch.tensor(blocks))
        self.register_buffer("exp_avg", torch.zeros_like(self.weights))
        self.register_buffer("exp_avg_sq", torch.zeros_like(self.weights))
        self.register_buffer("steps", torch.zeros(len(members), dtype=torch.float32, device=device))
        self.register_buffer("owners", owners[:, None].to(device))
        self._weight_views = self.views(self.weights)
        self._exp_avg_views = self.views(self.exp_avg)
        self._exp_avg_sq_views = self.views(self.exp_avg_sq)
        self._step_views = list(self.steps.unbind())

    @classmethod
    def step_on_device(cls, gradients: Mapping[Self, Tensor], lr: Tensor, running: Tensor) -> None:
        for group, gradient in gradients.items():
            group._step(gradient, lr.to(gradient.dtype), running.to(gradient.dtype))

    def _step(self, gradient: Tensor, lr: Tensor, running: Tensor) -> None:
        rate = lr / self._lr_divisor * running
        if self._weight_decay and self._is_decoupled:
            self.weights.mul_(1 - rate * self._weight_decay)
        elif self._weight_decay:
            gradient = gradient.add(self.weights, alpha=self._weight_decay)
        self.steps.add_(running)
        self.exp_avg.lerp_(gradient, (1 - self._beta1) * running)
        self.exp_avg_sq.lerp_(gradient.square(), (1 - self._beta2) * running)

        steps = self.steps.clamp(min=1).to(gradient.dtype)[self.owners]
        mean = self.exp_avg.view(-1, _BLOCK) / _bias_correction(self._beta1, steps)
        mean_square = self.exp_avg_sq.view(-1, _BLOCK) / _bias_correction(self._beta2, steps)
        self.weights.sub_(rate * (mean / (mean_square.sqrt() + self._eps)).flatten())

    def step_on_cpu(self, grads: Sequence[Tensor], lr: Tensor) -> None:
        self.steps.add_(1)
        # `torch.optim.Adam` calls the same operators, after more Python than a small model's whole update.
        fused = torch._fused_adamw_ if self._is_decoupled else torch._fused_adam_
        fused(
            self._weight_views,
            list(grads),
            self._exp_avg_views,
            self._exp_avg_sq_views,
            [],
            self._step_views,
            lr=float(lr) / self._lr_divisor,
            beta1=self._beta1,
            beta2=self._beta2,
            weight_decay=self._weight_decay,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
        )

    def moments(self) -> dict[str, dict[str, Tensor]]:
        views = zip(self.members, self._step_views, self._exp_avg_views, self._exp_avg_sq_views, strict=True)
        return {
            name: {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            for name, step, exp_avg, exp_avg_sq in views
        }


def _bias_correction(beta: float, steps: Tensor) -> Tensor | float:
    """Return 1 − βᵗ, in a form that loses no digits in float32."""
    return -torch.expm1(steps * math.log(beta)) if beta else 1.0
