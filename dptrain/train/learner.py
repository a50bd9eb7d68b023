"""One step of learning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dptrain.config.input import Input
from dptrain.data.frame import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.model.forces import ForceField, collect, eager
from dptrain.model.potential import Potential
from dptrain.train.labels import collate_labels
from dptrain.train.loss import Loss


class NotFiniteError(Exception):
    """The loss or its gradient is NaN or infinite. The weights have not been touched."""


class Learner:
    """A model with its loss and optimiser.

    Attributes:
        force_field: The model's energies and forces. Eager at first; a compiled one can take its place.
    """

    def __init__(self, model: Potential, config: Input) -> None:
        self.model, self.loss = model, Loss(config.loss)
        self.force_field: ForceField = eager(model, training=True)
        self._start_rate, self._max_norm = config.learning_rate.start_lr, config.training.gradient_max_norm
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self._weights:
            raise UserError(
                "There is nothing to train: trainable is false for the descriptor and the fitting net."
            )
        options = config.optimizer
        self._optimizer = torch.optim.Adam(
            self._weights.values(),
            betas=(options.adam_beta1, options.adam_beta2),
            weight_decay=options.weight_decay,
            decoupled_weight_decay=options.type == "AdamW",
            fused=True,
        )

    def measure(self, frames: Sequence[Frame], rate: float) -> tuple[Tensor | None, dict[str, Tensor]]:
        """Return a batch's loss, None if it has no labels to learn from, and its errors."""
        model = self.model
        batch = build_batch([frame.structure for frame in frames], model.graph_spec, model.device)
        labels = collate_labels(frames, model.config.atom_exclude_types, model.device)
        return self.loss(
            collect(self.force_field(batch.graph), batch), labels, batch, rate / self._start_rate
        )

    def step(self, frames: Sequence[Frame], rate: float) -> dict[str, Tensor]:
        """Update the weights; return the batch's errors from before the update."""
        loss, errors = self.measure(frames, rate)
        if loss is None:
            return errors
        weights = list(self._weights.values())
        self._optimizer.zero_grad()
        loss.backward(inputs=weights)
        norm = torch.nn.utils.get_total_norm([each.grad for each in weights if each.grad is not None])
        if not torch.isfinite(norm + loss):
            raise NotFiniteError
        if self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        return errors

    def state(self) -> dict[str, Any]:
        """The optimiser's memory of each weight, by the weight's name."""
        known = self._optimizer.state
        return {name: dict(known[weight]) for name, weight in self._weights.items() if weight in known}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved `state`. The optimiser's options stay those of the input."""
        numbered = {index: state[name] for index, name in enumerate(self._weights) if name in state}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": numbered})
