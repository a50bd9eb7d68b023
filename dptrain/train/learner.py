"""One step of learning."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dptrain.config.input import Input
from dptrain.data.frame import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.crop import crop
from dptrain.graph.graph import Batch, Graph
from dptrain.graph.structure import Structure
from dptrain.model.forces import collect
from dptrain.model.potential import Potential
from dptrain.train.engine import Engine
from dptrain.train.labels import Labels, collate_labels
from dptrain.train.loss import Loss
from dptrain.train.tabulation import Tabulation, flatten

# Eager mode needs several times the memory of compiled code, and must not be what ends a job.
_CHECKED_ATOMS = 64


class NotFiniteError(UserError):
    def __init__(self, structures: Sequence[Structure]) -> None:
        listed = ", ".join(each.origin for each in structures[:8]) + ", ..." * (len(structures) > 8)
        super().__init__(
            f"The loss or its gradient is not finite on {listed}. "
            "It has not reached the weights. Look for atoms that almost touch or for wrong labels "
            "there, or lower learning_rate.start_lr."
        )


class Lesson(NamedTuple):
    """A batch as tensors, with its labels and the structures that it was made from."""

    batch: Batch
    labels: Labels
    structures: list[Structure]


class Learner:
    """A model with its loss and optimiser. It is exact and eager until told otherwise."""

    def __init__(self, model: Potential, config: Input) -> None:
        self.model, self.loss = model, Loss(config.loss)
        self.engine, self.table = Engine(model, config.training), Tabulation()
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

    def lesson(self, frames: Sequence[Frame]) -> Lesson:
        model, structures = self.model, [frame.structure for frame in frames]
        batch = build_batch(structures, model.graph_spec, model.device)
        labels = collate_labels(frames, model.config.atom_exclude_types, model.device)
        return Lesson(batch, labels, structures)

    def errors(self, lesson: Lesson, rate: float) -> dict[str, Tensor]:
        """Measure the exact model, and learn nothing."""
        if not self.loss.can_learn_from(lesson.labels.named):
            return {}
        return self._measure(lesson.batch.graph, lesson, rate, training=False)[1]

    def step(self, lesson: Lesson, rate: float, number: int) -> dict[str, Tensor]:
        """Update the weights; return the batch's errors from before the update."""
        if not self.loss.can_learn_from(lesson.labels.named):
            return {}
        if self.table.is_due(self.model, lesson.batch, number):
            self.tune_table(lesson, rate)
            if not self.table.points:
                self.compile(lesson)

        weights = list(self._weights.values())
        self._optimizer.zero_grad()
        loss, errors = self._measure(self.table.apply(lesson.batch.graph), lesson, rate, training=True)
        loss.backward(inputs=weights)
        norm = torch.nn.utils.get_total_norm([each.grad for each in weights if each.grad is not None])
        if not torch.isfinite(norm + loss):
            raise NotFiniteError(lesson.structures)
        if self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        return errors

    def compile(self, probe: Lesson) -> None:
        """Compile the form that is in use, and check it on a batch of the training data."""
        batch = build_batch(crop(probe.structures, _CHECKED_ATOMS), self.model.graph_spec, self.model.device)
        self.engine.compile(self.table.apply(batch.graph))

    def tune_table(self, lesson: Lesson, rate: float) -> None:
        def gradient(graph: Graph) -> Tensor:
            loss = self._measure(graph, lesson, rate, training=True)[0]
            return flatten(torch.autograd.grad(loss, list(self._weights.values()), materialize_grads=True))

        before = replace(self.table)
        try:
            self.table.tune(self.model, lesson.batch, gradient)
        except FloatingPointError:
            self.table = before
            raise NotFiniteError(lesson.structures) from None

    def state(self) -> dict[str, Any]:
        """The optimiser's memory of each weight, by the weight's name, and the table."""
        known = self._optimizer.state
        moments = {name: dict(known[weight]) for name, weight in self._weights.items() if weight in known}
        return {"optimizer": moments, "table": asdict(self.table)}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved `state`. The optimiser's options stay those of the input."""
        moments = state["optimizer"]
        numbered = {index: moments[name] for index, name in enumerate(self._weights) if name in moments}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": numbered})
        self.table = Tabulation(**state["table"])

    def _measure(
        self, graph: Graph, lesson: Lesson, rate: float, *, training: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        prediction = collect(self.engine(graph, training=training), lesson.batch)
        return self.loss(prediction, lesson.labels, lesson.batch, rate / self._start_rate)
