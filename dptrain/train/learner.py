"""One step of learning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dptrain.config.input import Input
from dptrain.data.frame import Frame
from dptrain.graph.build import build_batch
from dptrain.graph.crop import crop
from dptrain.graph.graph import Graph
from dptrain.model.forces import collect
from dptrain.model.potential import Potential
from dptrain.train.engine import Engine, full_precision
from dptrain.train.later import Later
from dptrain.train.lesson import Lesson, make_lesson
from dptrain.train.loss import Loss
from dptrain.train.optimizer import Optimizer
from dptrain.train.ranks import Ranks
from dptrain.train.tabulation import Tabulation, flatten

# Eager mode needs several times the memory of compiled code, and must not be what ends a job.
_CHECKED_ATOMS = 64

Errors = dict[str, Tensor]


class Learner:
    """A model with its loss and optimiser. It is exact and eager until told otherwise."""

    def __init__(self, model: Potential, config: Input, ranks: Ranks) -> None:
        self.model, self.loss, self.optimizer = model, Loss(config.loss), Optimizer(model, config)
        self.engine, self.table = Engine(model, config.training), Tabulation()
        self._start_rate, self._ranks = config.learning_rate.start_lr, ranks

    def lesson(self, frames: Sequence[Frame]) -> Lesson:
        return make_lesson(frames, self.model, self.loss).to(self.model.device)

    def errors(self, lesson: Lesson, rate: float) -> Errors:
        """Measure the exact model, and learn nothing."""
        if not any(lesson.counts):
            return {}
        return self._measure(lesson.batch.graph, lesson, rate, training=False)[1]

    def step(
        self, lessons: Sequence[Lesson], totals: Sequence[float], rate: float, number: int
    ) -> tuple[Errors, Later | None]:
        """Update the weights as if the lessons of all ranks were one batch; return its errors before that.

        Args:
            totals: The sum of the `counts` of all those lessons.
        """
        if not any(totals):
            return {}, None
        weights = self.optimizer.weights
        sums = torch.zeros(1 + len(totals), dtype=torch.float64, device=self.model.device)
        for lesson in (each for each in lessons if any(each.counts)):
            shares = [count / (total or 1) for count, total in zip(lesson.counts, totals, strict=True)]
            loss, errors = self._measure(self._form(lesson, rate, number), lesson, rate, shares=shares)
            loss.backward(inputs=weights)
            sums = sums + self.loss.summands(loss, errors, shares)
        if self._ranks.size > 1:
            grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
            sums, *grads = self._ranks.add_up([sums, *grads])
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad
        return self.loss.pooled(sums, totals), self.optimizer.step(rate, sums[0])

    def is_finite_on(self, frame: Frame, rate: float) -> bool:
        """Whether the loss of this frame alone is finite, and its gradient."""
        lesson = self.lesson([frame])
        if not any(lesson.counts):
            return True
        covered = lesson.batch.shortest >= self.table.reach
        graph = self.table.apply(lesson.batch.graph) if covered else lesson.batch.graph
        loss = self._measure(graph, lesson, rate)[0]
        grads = torch.autograd.grad(loss, self.optimizer.weights, materialize_grads=True)
        return bool((loss + torch.nn.utils.get_total_norm(grads)).isfinite())

    def compile(self, probe: Lesson) -> None:
        """Compile the form that is in use, and check it on a batch of the training data."""
        structures = crop([frame.structure for frame in probe.frames], _CHECKED_ATOMS)
        self.engine.compile(
            self.table.apply(build_batch(structures, self.model.graph_spec, self.model.device).graph)
        )

    def tune_table(self, lesson: Lesson, rate: float) -> bool:
        """Return False, and leave the table as it was, if the lesson has no finite gradient to measure."""

        def gradient(graph: Graph) -> Tensor:
            loss = self._measure(graph, lesson, rate)[0]
            return flatten(torch.autograd.grad(loss, self.optimizer.weights, materialize_grads=True))

        with full_precision():
            return self.table.tune(self.model, lesson.batch, gradient)

    def _form(self, lesson: Lesson, rate: float, number: int) -> Graph:
        """The lesson's graph, with the table if that can be trusted on it."""
        if self.table.is_due(self.model, lesson.batch, number) and not self.tune_table(lesson, rate):
            return lesson.batch.graph
        return self.table.apply(lesson.batch.graph)

    def _measure(
        self,
        graph: Graph,
        lesson: Lesson,
        rate: float,
        *,
        training: bool = True,
        shares: Sequence[float] | None = None,
    ) -> tuple[Tensor, Errors]:
        prediction = collect(self.engine(graph, training=training), lesson.batch)
        return self.loss(prediction, lesson.labels, lesson.batch, rate / self._start_rate, shares)
