"""The arithmetic of a step: running the models, compiled or eagerly, and turning batches into an update."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dptrain.compile import force_field
from dptrain.compile.check import check_against_eager, full_precision
from dptrain.compile.errors import CompileError
from dptrain.compile.force_field import CompiledForceField
from dptrain.config.training import TrainingConfig
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.graph import Graph
from dptrain.model.device import memory_errors_explained
from dptrain.model.forces import AtomTerms, Prediction, collect, differentiate
from dptrain.model.lone_atoms import lone_atoms_for_training
from dptrain.model.potential import Potential
from dptrain.train.distributed import Ranks
from dptrain.train.optim import AsyncScalar, Optimizer
from dptrain.train.table import Tabulation, flatten
from dptrain.train.task import BatchErrors, LabelledBatch, Task

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """What a step has come to.

    Attributes:
        errors: Those of all ranks' batches together, before the update.
        skipped: Reads 1 if the optimiser has refused the update. It is None if no batch had a label.
    """

    errors: BatchErrors
    skipped: AsyncScalar | None


class TrainStep:
    """Computes the gradient of a step's batches, sums it over the ranks, and hands it to the optimiser.

    Attributes:
        failures: Why this rank, one of several, had no gradient for a step, by the number of that step.
    """

    def __init__(self, runner: "ModelRunner", table: Tabulation, optimizer: Optimizer, ranks: Ranks) -> None:
        self._runner = runner
        self._table = table
        self._optimizer = optimizer
        self._ranks = ranks
        self.failures: dict[int, UserError] = {}

    def __call__(
        self, batches: Sequence[LabelledBatch], total_counts: Sequence[float], lr: float, step: int
    ) -> StepResult:
        """Update the weights as if the batches of all ranks were one.

        Args:
            batches: This rank's batches. All belong to one task.
            total_counts: The sum of the `counts` of all ranks' batches.
            step: How many steps are done.
        """
        if not any(total_counts):
            return StepResult({}, None)
        task = batches[0].task
        # The loss and then the error of each term, in a form that can be added up over batches.
        sums = torch.zeros(1 + len(total_counts), dtype=torch.float64, device=task.model.device)
        try:
            with memory_errors_explained(f"in step {step + 1}"):
                for batch in batches:
                    if batch.has_labels:
                        sums = sums + self._add_gradient(batch, total_counts, lr, step)
        except UserError as error:
            if self._ranks.size == 1:
                raise
            # A loss that is not a number makes all ranks refuse the step, and costs other steps no message.
            self.failures[step] = error
            sums = sums + math.nan
        if self._ranks.size > 1:
            sums = self._sum_over_ranks(sums, task.weights)
        loss = sums[0]
        grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in task.weights]
        task.model.zero_grad()
        skipped = self._optimizer.step(task.name, task.layout.flatten(grads), lr, loss)
        return StepResult(task.loss.pooled(sums, total_counts), skipped)

    def is_finite_on(self, task: Task, frame: Frame, lr: float) -> bool:
        """Tell whether the loss of this frame alone is finite, and its gradient too."""
        batch = task.make_batch([frame]).on_device()
        if not batch.has_labels:
            return True
        graph = batch.inputs.graph
        if self._table.covers(batch.inputs):
            graph = self._table.apply(graph)
        loss, _ = self._loss(graph, batch, lr)
        grads = torch.autograd.grad(loss, task.weights, materialize_grads=True)
        return bool((loss + torch.nn.utils.get_total_norm(grads)).isfinite())

    def tune_table(self, batch: LabelledBatch, lr: float) -> bool:
        """Refine the table until it gives this batch's gradient.

        Return False, and leave the table as it was, if that gradient is not finite.
        """

        def gradient(graph: Graph) -> Tensor:
            loss, _ = self._loss(graph, batch, lr)
            return flatten(torch.autograd.grad(loss, batch.task.weights, materialize_grads=True))

        with full_precision():
            return self._table.tune(batch.task.view, batch.inputs, gradient)

    def _add_gradient(
        self, batch: LabelledBatch, total_counts: Sequence[float], lr: float, step: int
    ) -> Tensor:
        """Add the batch's share to the gradients, and return its share of the loss and of the errors."""
        shares = [count / (total or 1) for count, total in zip(batch.counts, total_counts, strict=True)]
        loss, errors = self._loss(self._graph_to_train_on(batch, lr, step), batch, lr, shares)
        loss.backward(inputs=batch.task.weights)
        return batch.task.loss.summands(loss, errors, shares)

    def _graph_to_train_on(self, batch: LabelledBatch, lr: float, step: int) -> Graph:
        """Return the batch's graph, with the table if that can be trusted on it."""
        if self._table.is_due(batch.task.view, batch.inputs, step) and not self.tune_table(batch, lr):
            return batch.inputs.graph
        return self._table.apply(batch.inputs.graph)

    def _loss(
        self, graph: Graph, batch: LabelledBatch, lr: float, shares: Sequence[float] | None = None
    ) -> tuple[Tensor, BatchErrors]:
        terms = self._runner(batch.task.view, graph, training=True)
        return batch.task.loss_and_errors(collect(terms, batch.inputs), batch, lr, shares)

    def _sum_over_ranks(self, sums: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Replace each weight's gradient with its sum over the ranks, and return the sum of `sums`."""
        grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        sums, *grads = self._ranks.all_reduce([sums, *grads])
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        return sums


class ModelRunner:
    """Runs models through a compiled graph, in the form that they are trained in: tabulated or exact.

    It runs them eagerly until `compile` is called. Models that differ only in their weights use one graph.
    While training is tabulated, the exact form is needed only now and then, and runs eagerly.

    Attributes:
        is_tabulated: Whether the form that it was last asked to compile has a table.
        compile_seconds: The time spent on compiling and checking.
        is_compiling: Whether it is doing that now. Another thread may read this.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self.is_tabulated = False
        self.compile_seconds = 0.0
        self.is_compiling = False
        self._config = config
        self._compiled: dict[Potential, CompiledForceField] = {}
        self._lone_atoms = cache(lone_atoms_for_training)
        if dist.is_initialized() and dist.get_rank() > 0:
            # The first process speaks for all, but it cannot know that another's batch failed a guard.
            force_field.log.setLevel(logging.WARNING)

    def __call__(self, model: Potential, graph: Graph, *, training: bool) -> AtomTerms:
        """Run a model, with the energies of lone atoms held where its input gives them.

        Raises `UserError`, on this rank alone, if the batch needs another program and cannot have it.
        """
        lone_atoms = self._lone_atoms(model)
        return lone_atoms.hold(self._run(model, graph, training=training), graph)

    def predict(self, batch: LabelledBatch) -> Prediction:
        """Return energies, forces and virials without gradients.

        The embedding table is never used here, so validation measures the model that is frozen.
        """
        terms = self(batch.task.view, batch.inputs.graph, training=False)
        with torch.no_grad():
            return collect(terms, batch.inputs)

    def compile(self, examples: Mapping[Potential, Graph]) -> None:
        """Compile each model in the form of its example, a graph of training data, and check it on that."""
        first_model, first_graph = next(iter(examples.items()))
        self.is_tabulated = first_graph.grid is not None
        self._compiled = {}
        if first_model.device.type == "cuda" and self._config.enable_tf32:
            torch.set_float32_matmul_precision("high")
        if self._config.enable_compile is False:
            unused = " training.compile_options has no effect." if self._config.compile_options else ""
            log.info(f"Training eagerly, since training.enable_compile is false.{unused}")
            return

        log.info("Compiling, unless the cache has this model. That can take minutes.")
        try:
            with self._compiling(), full_precision():
                for model, graph in examples.items():
                    self._compiled[model] = self._compile_and_check(model, graph)
        except CompileError as failure:
            if self._config.enable_compile:
                raise UserError(
                    f"The model cannot be trained compiled: {failure}.\n"
                    "Remove training.enable_compile from the input to train eagerly instead."
                ) from failure
            log.warning(f"Training eagerly, which is slower. The compiled model cannot be used: {failure}.")

    def report(self) -> None:
        """Log whether one compiled program has served the whole job."""
        count = max((compiled.compilations for compiled in self._compiled.values()), default=0)
        if count == 1:
            log.info("The compiled graph served batches of every size, with no recompilation.")
        elif count > 1:
            log.warning(f"The model needed {count} compiled programs, not one. Please report this.")

    def _run(self, model: Potential, graph: Graph, *, training: bool) -> AtomTerms:
        has_compiled_form = self.is_tabulated == (graph.grid is not None)
        if model not in self._compiled or not has_compiled_form:
            return differentiate(model, graph, training=training)
        try:
            return self._compiled[model](graph)
        except CompileError as failure:
            raise UserError(
                f"A batch of {len(graph.atype)} atoms fails a guard of the compiled model, and another "
                f"program for it cannot be used: {failure}.\n"
                "With training.enable_compile set to false, the same command goes on eagerly."
            ) from failure

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        self.is_compiling = True
        try:
            yield
        finally:
            self.is_compiling = False
            self.compile_seconds += time.perf_counter() - start

    def _compile_and_check(self, model: Potential, graph: Graph) -> CompiledForceField:
        start = time.perf_counter()
        compiled = CompiledForceField(
            model,
            tabulated=self.is_tabulated,
            options=self._config.compile_options,
            others=self._compiled.values(),
            while_compiling=self._compiling,
        )
        if not compiled.is_borrowed:
            built = time.perf_counter()
            error = check_against_eager(compiled, graph)
            log.info(
                f"{'Loaded' if compiled.was_cached else 'Compiled'} in {built - start:.1f} s. On a real "
                f"batch, outputs and gradients match eager mode to {error:.0e} "
                f"(checked in {time.perf_counter() - built:.1f} s)."
            )
        return compiled
