"""One step of learning."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from dptrain.compile import force_field
from dptrain.compile.check import check_against_eager
from dptrain.compile.check import full_precision as full_precision
from dptrain.compile.errors import CompileError
from dptrain.compile.force_field import CompiledForceField
from dptrain.config.input import Input
from dptrain.config.training import TrainingConfig
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.build import crop
from dptrain.graph.graph import Graph
from dptrain.model.device import memory_errors_explained
from dptrain.model.forces import AtomTerms, Prediction, collect, differentiate
from dptrain.model.lone_atoms import lone_atoms_for_training
from dptrain.model.potential import Potential
from dptrain.train.distributed import Ranks
from dptrain.train.loader import Head, LabelledBatch
from dptrain.train.optim import AsyncScalar, Optimizer
from dptrain.train.table import Tabulation, flatten

log = logging.getLogger(__name__)


class ModelRunner:
    """Runs models in the form that they are trained in, tabulated or exact, through a compiled graph.

    Models that differ only in their weights use one graph. While training is tabulated, the exact form is
    needed only now and then, and runs eagerly.

    Attributes:
        tabulated: Whether the form that it was last asked to compile has a table.
        seconds: The time spent on compiling and checking.
        is_compiling: Whether it is doing that now. Another thread may read this.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self._config, self.seconds, self.tabulated = config, 0.0, False
        self.is_compiling = False
        self._compiled: dict[Potential, CompiledForceField] = {}
        if dist.is_initialized() and dist.get_rank() > 0:
            # The first process speaks for all, but it cannot know that another's batch failed a guard.
            force_field.log.setLevel(logging.WARNING)

    def __call__(self, model: Potential, graph: Graph, *, training: bool) -> AtomTerms:
        """Raise `UserError`, on this rank alone, if the batch needs another program and cannot have it."""
        if model not in self._compiled or self.tabulated != (graph.grid is not None):
            return differentiate(model, graph, training=training)
        try:
            return self._compiled[model](graph)
        except CompileError as failure:
            raise UserError(
                f"A batch of {len(graph.atype)} atoms fails a guard of the compiled model, and another "
                f"program for it cannot be used: {failure}.\n"
                "With training.enable_compile set to false, the same command goes on eagerly."
            ) from failure

    def compile(self, examples: Mapping[Potential, Graph]) -> None:
        """Compile the form that a training batch of each model asks for, and check it on that batch."""
        model, real = next(iter(examples.items()))
        self.tabulated, self._compiled = real.grid is not None, {}
        if model.device.type == "cuda" and self._config.enable_tf32:
            torch.set_float32_matmul_precision("high")
        if self._config.enable_compile is False:
            unused = " training.compile_options has no effect." if self._config.compile_options else ""
            log.info(f"Training eagerly, since training.enable_compile is false.{unused}")
            return

        log.info("Compiling, unless the cache has this model. That can take minutes.")
        try:
            with self._compiling(), full_precision():
                for model, real in examples.items():
                    self._compiled[model] = self._checked(model, real)
        except CompileError as failure:
            if self._config.enable_compile:
                raise UserError(
                    f"The model cannot be trained compiled: {failure}.\n"
                    "Remove training.enable_compile from the input to train eagerly instead."
                ) from failure
            log.warning(f"Training eagerly, which is slower. The compiled model cannot be used: {failure}.")

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        self.is_compiling = True
        try:
            yield
        finally:
            self.is_compiling = False
            self.seconds += time.perf_counter() - start

    def _checked(self, model: Potential, real: Graph) -> CompiledForceField:
        start = time.perf_counter()
        compiled = CompiledForceField(
            model,
            training=True,
            tabulated=self.tabulated,
            options=self._config.compile_options,
            others=self._compiled.values(),
            while_compiling=self._compiling,
        )
        if not compiled.is_borrowed:
            built, error = time.perf_counter(), check_against_eager(compiled, real)
            log.info(
                f"{'Loaded' if compiled.was_cached else 'Compiled'} in {built - start:.1f} s. On a real "
                f"batch, outputs and gradients match eager mode to {error:.0e} "
                f"(checked in {time.perf_counter() - built:.1f} s)."
            )
        return compiled

    def report(self) -> None:
        count = max((each.compilations for each in self._compiled.values()), default=0)
        if count == 1:
            log.info("The compiled graph served batches of every size, with no recompilation.")
        elif count > 1:
            log.warning(f"The model needed {count} compiled programs, not one. Please report this.")


# Eager mode needs several times the memory of compiled code, and must not be what ends a job.
_CHECKED_ATOMS = 64

Errors = dict[str, Tensor]


class TrainStep:
    """The optimiser, engine and table of all tasks' models. It is exact and eager until told otherwise.

    Attributes:
        failures: Why this rank, one of several, had no gradient for a step, by the number of that step.
    """

    def __init__(self, models: Mapping[str, Potential], config: Input, ranks: Ranks) -> None:
        self.optimizer, self.engine, self.table = (
            Optimizer(models, config),
            ModelRunner(config.training),
            Tabulation(),
        )
        self._start_rate, self._ranks = config.learning_rate.start_lr, ranks
        self._lone_atoms = cache(lone_atoms_for_training)
        self.failures: dict[int, UserError] = {}

    def predict(self, lesson: LabelledBatch) -> Prediction:
        """With the exact model, and to learn nothing."""
        terms = self._compute(lesson.head, lesson.batch.graph, training=False)
        with torch.no_grad():
            return collect(terms, lesson.batch)

    def errors(self, lesson: LabelledBatch, rate: float) -> Errors:
        if not any(lesson.counts):
            return {}
        return lesson.head.loss(self.predict(lesson), lesson.labels, lesson.batch, rate / self._start_rate)[1]

    def step(
        self, lessons: Sequence[LabelledBatch], totals: Sequence[float], rate: float, number: int
    ) -> tuple[Errors, AsyncScalar | None]:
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
            sums, *grads = self._ranks.all_reduce([sums, *grads])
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

    def compile(self, probes: Iterable[LabelledBatch]) -> None:
        """Compile the form that is in use, and check it on the batch of training data that each head has."""

        def cropped(probe: LabelledBatch) -> Graph:
            batch = probe.head.batch(crop([frame.structure for frame in probe.frames], _CHECKED_ATOMS))
            return self.table.apply(batch.to(probe.head.model.device).graph)

        self.engine.compile({probe.head.view: cropped(probe) for probe in probes})

    def tune_table(self, lesson: LabelledBatch, rate: float) -> bool:
        """Return False, and leave the table as it was, if the lesson has no finite gradient to measure."""

        def gradient(graph: Graph) -> Tensor:
            loss = self._measure(graph, lesson, rate)[0]
            return flatten(torch.autograd.grad(loss, lesson.head.weights, materialize_grads=True))

        with full_precision():
            return self.table.tune(lesson.head.view, lesson.batch, gradient)

    def _add_gradient(
        self, lesson: LabelledBatch, totals: Sequence[float], rate: float, number: int
    ) -> Tensor:
        """Add the lesson's share to the gradients, and return its `summands`."""
        shares = [count / (total or 1) for count, total in zip(lesson.counts, totals, strict=True)]
        loss, errors = self._measure(self._form(lesson, rate, number), lesson, rate, shares)
        loss.backward(inputs=lesson.head.weights)
        return lesson.head.loss.summands(loss, errors, shares)

    def _form(self, lesson: LabelledBatch, rate: float, number: int) -> Graph:
        """The lesson's graph, with the table if that can be trusted on it."""
        if self.table.is_due(lesson.head.view, lesson.batch, number) and not self.tune_table(lesson, rate):
            return lesson.batch.graph
        return self.table.apply(lesson.batch.graph)

    def _compute(self, head: Head, graph: Graph, *, training: bool) -> AtomTerms:
        """Run the head's model, with the energies of lone atoms held where its input gives them."""
        lone_atoms = self._lone_atoms(head.view)
        return lone_atoms.hold(self.engine(head.view, graph, training=training), graph)

    def _measure(
        self, graph: Graph, lesson: LabelledBatch, rate: float, shares: Sequence[float] | None = None
    ) -> tuple[Tensor, Errors]:
        prediction = collect(self._compute(lesson.head, graph, training=True), lesson.batch)
        return lesson.head.loss(prediction, lesson.labels, lesson.batch, rate / self._start_rate, shares)
