"""One step of learning."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from dptrain.compile.check import full_precision
from dptrain.config.input import Input
from dptrain.data.frame import Frame
from dptrain.errors import UserError
from dptrain.graph.crop import crop
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms, Prediction, collect
from dptrain.model.lone_atoms import lone_atoms_for_training
from dptrain.model.potential import Potential
from dptrain.train.memory import memory_errors_explained
from dptrain.train.ranks import Ranks
from dptrain.train.step.engine import Engine
from dptrain.train.step.later import Later
from dptrain.train.step.lesson import Head, Lesson
from dptrain.train.step.optimizer import Optimizer
from dptrain.train.step.tabulation import Tabulation, flatten

# Eager mode needs several times the memory of compiled code, and must not be what ends a job.
_CHECKED_ATOMS = 64

Errors = dict[str, Tensor]


class Learner:
    """The optimiser, engine and table of all tasks' models. It is exact and eager until told otherwise.

    Attributes:
        failures: Why this rank, one of several, had no gradient for a step, by the number of that step.
    """

    def __init__(self, models: Mapping[str, Potential], config: Input, ranks: Ranks) -> None:
        self.optimizer, self.engine, self.table = (
            Optimizer(models, config),
            Engine(config.training),
            Tabulation(),
        )
        self._start_rate, self._ranks = config.learning_rate.start_lr, ranks
        self._lone_atoms = cache(lone_atoms_for_training)
        self.failures: dict[int, UserError] = {}

    def predict(self, lesson: Lesson) -> Prediction:
        """With the exact model, and to learn nothing."""
        terms = self._compute(lesson.head, lesson.batch.graph, training=False)
        with torch.no_grad():
            return collect(terms, lesson.batch)

    def errors(self, lesson: Lesson, rate: float) -> Errors:
        if not any(lesson.counts):
            return {}
        return lesson.head.loss(self.predict(lesson), lesson.labels, lesson.batch, rate / self._start_rate)[1]

    def step(
        self, lessons: Sequence[Lesson], totals: Sequence[float], rate: float, number: int
    ) -> tuple[Errors, Later | None]:
        """Update the weights as if the lessons of all ranks were one batch; return its errors before that.

        Args:
            lessons: All of one head.
            totals: The sum of the `counts` of all ranks' lessons.
        """
        if not any(totals):
            return {}, None
        head = lessons[0].head
        sums = torch.zeros(1 + len(totals), dtype=torch.float64, device=head.model.device)
        try:
            with memory_errors_explained(f"in step {number + 1}"):
                for lesson in (each for each in lessons if any(each.counts)):
                    sums = sums + self._add_gradient(lesson, totals, rate, number)
        except UserError as error:
            if self._ranks.size == 1:
                raise
            # A loss that is not a number makes all ranks refuse the step, and costs other steps no message.
            self.failures[number] = error
            sums = sums + math.nan
        if self._ranks.size > 1:
            grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in head.weights]
            sums, *grads = self._ranks.add_up([sums, *grads])
            for weight, grad in zip(head.weights, grads, strict=True):
                weight.grad = grad
        return head.loss.pooled(sums, totals), self.optimizer.step(rate, sums[0])

    def is_finite_on(self, head: Head, frame: Frame, rate: float) -> bool:
        """Whether the loss of this frame alone is finite, and its gradient."""
        lesson = head.lesson([frame]).on_device()
        if not any(lesson.counts):
            return True
        covered = lesson.batch.shortest >= self.table.reach
        graph = self.table.apply(lesson.batch.graph) if covered else lesson.batch.graph
        loss = self._measure(graph, lesson, rate)[0]
        grads = torch.autograd.grad(loss, head.weights, materialize_grads=True)
        return bool((loss + torch.nn.utils.get_total_norm(grads)).isfinite())

    def compile(self, probes: Iterable[Lesson]) -> None:
        """Compile the form that is in use, and check it on the batch of training data that each head has."""

        def cropped(probe: Lesson) -> Graph:
            batch = probe.head.batch(crop([frame.structure for frame in probe.frames], _CHECKED_ATOMS))
            return self.table.apply(batch.to(probe.head.model.device).graph)

        self.engine.compile({probe.head.view: cropped(probe) for probe in probes})

    def tune_table(self, lesson: Lesson, rate: float) -> bool:
        """Return False, and leave the table as it was, if the lesson has no finite gradient to measure."""

        def gradient(graph: Graph) -> Tensor:
            loss = self._measure(graph, lesson, rate)[0]
            return flatten(torch.autograd.grad(loss, lesson.head.weights, materialize_grads=True))

        with full_precision():
            return self.table.tune(lesson.head.view, lesson.batch, gradient)

    def _add_gradient(self, lesson: Lesson, totals: Sequence[float], rate: float, number: int) -> Tensor:
        """Add the lesson's share to the gradients, and return its `summands`."""
        shares = [count / (total or 1) for count, total in zip(lesson.counts, totals, strict=True)]
        loss, errors = self._measure(self._form(lesson, rate, number), lesson, rate, shares)
        loss.backward(inputs=lesson.head.weights)
        return lesson.head.loss.summands(loss, errors, shares)

    def _form(self, lesson: Lesson, rate: float, number: int) -> Graph:
        """The lesson's graph, with the table if that can be trusted on it."""
        if self.table.is_due(lesson.head.view, lesson.batch, number) and not self.tune_table(lesson, rate):
            return lesson.batch.graph
        return self.table.apply(lesson.batch.graph)

    def _compute(self, head: Head, graph: Graph, *, training: bool) -> AtomTerms:
        """Run the head's model, with the energies of lone atoms held where its input gives them."""
        lone_atoms = self._lone_atoms(head.view)
        return lone_atoms.hold(self.engine(head.view, graph, training=training), graph)

    def _measure(
        self, graph: Graph, lesson: Lesson, rate: float, shares: Sequence[float] | None = None
    ) -> tuple[Tensor, Errors]:
        prediction = collect(self._compute(lesson.head, graph, training=True), lesson.batch)
        return lesson.head.loss(prediction, lesson.labels, lesson.batch, rate / self._start_rate, shares)
