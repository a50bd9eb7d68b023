"""Changing the weights by their gradients, unless those are not finite."""

from typing import Any

import torch
from torch import Tensor

from dptrain.config.input import Input
from dptrain.errors import UserError
from dptrain.model.potential import Potential
from dptrain.train.later import Later


class Optimizer:
    """From the first step that is not finite on, it changes nothing. The device decides that by itself."""

    def __init__(self, model: Potential, config: Input) -> None:
        self._named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights, self._max_norm = list(self._named.values()), config.training.gradient_max_norm
        if not self.weights:
            raise UserError(
                "There is nothing to train: trainable is false for the descriptor and the fitting net."
            )
        options = config.optimizer
        self._adam = torch.optim.Adam(
            self.weights,
            betas=(options.adam_beta1, options.adam_beta2),
            weight_decay=options.weight_decay,
            decoupled_weight_decay=options.type == "AdamW",
            fused=True,
        )
        self._halted = torch.zeros((), dtype=torch.float32, device=model.device)

    def step(self, rate: float, loss: Tensor) -> Later:
        """Apply the gradients that the weights hold, and drop them. The result is 1 if it refused."""
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.weights if each.grad is not None])
        self._halted = torch.where((norm + loss).isfinite(), self._halted, 1)
        if self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(self.weights, self._max_norm, norm)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.found_inf = self._halted  # type: ignore[attr-defined]  # as `torch.amp.GradScaler` sets it
        self._adam.step()
        self._adam.zero_grad()
        return Later(self._halted)

    def state(self) -> dict[str, Any]:
        """The memory of each weight, by the weight's name."""
        known = self._adam.state
        return {name: dict(known[weight]) for name, weight in self._named.items() if weight in known}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved `state`. The options stay those of the input."""
        numbered = {index: state[name] for index, name in enumerate(self._named) if name in state}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": numbered})
