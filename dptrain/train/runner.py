"""Running the tasks' objectives: compiled where that is possible and has been checked, and else eagerly."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from dptrain.compile import objective as compiled_objective
from dptrain.compile.check import check_against_eager, full_precision
from dptrain.compile.errors import CompileError
from dptrain.compile.objective import CompiledObjective
from dptrain.config.training import TrainingConfig
from dptrain.errors import UserError
from dptrain.graph.graph import Grid
from dptrain.model.objective import Evaluator, LabelledGraph, Objective, Outputs
from dptrain.train.task import LabelledBatch

log = logging.getLogger(__name__)


class ModelRunner:
    """Runs objectives through a compiled program, in the form that they are trained in: tabulated or exact.

    It runs them eagerly until `compile` is called. Those that differ only in their weights use one program.
    While training is tabulated, the exact form is needed only now and then, and runs eagerly.

    Attributes:
        is_tabulated: Whether the form that it was last asked to compile has a table.
        compile_seconds: The time spent on compiling and checking.
        is_compiling: Whether it is doing that now. Another thread may read this.
        free_memory: Called if a GPU runs out of memory. If it returns true, the batch is tried again.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self.is_tabulated = False
        self.compile_seconds = 0.0
        self.is_compiling = False
        self.free_memory: Callable[[], bool] = lambda: False
        self._config = config
        self._compiled: dict[Objective, CompiledObjective] = {}
        if dist.is_initialized() and dist.get_rank() > 0:
            # The first process speaks for all, but it cannot know that another's batch failed a guard.
            compiled_objective.log.setLevel(logging.WARNING)

    def differentiate(self, objective: Objective, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        """Return an objective's outputs, with the gradient of its loss.

        Raises `UserError`, on this rank alone, if the batch needs another program and cannot have it.
        """
        with self._evaluator(objective, inputs) as evaluator:
            return self._with_memory(lambda: evaluator.differentiate(inputs, factors))

    def predict(self, batch: LabelledBatch, factors: Tensor, grid: Grid | None = None) -> Outputs:
        """Return the outputs of a batch without gradients. `factors` are those of `Task.loss_factors`.

        It measures the model that is frozen: with its repulsive core, and without bfloat16.

        Args:
            grid: That of a table which is as good as the exact form on this batch.
        """
        inputs = batch.on_device()
        factors = factors.to(batch.task.model.device, non_blocking=True)
        if batch.task.objective.differs_in_training(inputs):
            return self._with_memory(lambda: batch.task.objective.evaluate(inputs, factors))
        inputs = inputs._replace(graph=inputs.graph._replace(grid=grid))
        with self._evaluator(batch.task.objective, inputs) as evaluator:
            return self._with_memory(lambda: evaluator.evaluate(inputs, factors))

    def is_compiled(self, objective: Objective, *, tabulated: bool) -> bool:
        """Tell whether it has a compiled program for this form of an objective."""
        return objective in self._compiled and tabulated == self.is_tabulated

    def compile(self, examples: Mapping[Objective, LabelledGraph]) -> None:
        """Compile each objective in the form of its example, a batch of real data, and check it on that."""
        first, first_example = next(iter(examples.items()))
        self.is_tabulated = first_example.graph.grid is not None
        self._compiled = {}
        if first.model.device.type == "cuda" and self._config.enable_tf32:
            torch.set_float32_matmul_precision("high")
        if self._config.enable_compile is False:
            unused = " training.compile_options has no effect." if self._config.compile_options else ""
            log.info(f"Training eagerly, since training.enable_compile is false.{unused}")
            return

        log.info("Compiling, unless the cache has this model. That can take minutes.")
        try:
            with self.compiling(), full_precision():
                for objective, example in examples.items():
                    self._compiled[objective] = self._compile_and_check(objective, example)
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

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Count the block as compilation."""
        start = time.perf_counter()
        self.is_compiling = True
        try:
            yield
        finally:
            self.is_compiling = False
            self.compile_seconds += time.perf_counter() - start

    @contextmanager
    def _evaluator(self, objective: Objective, inputs: LabelledGraph) -> Iterator[Evaluator]:
        """Choose what runs an objective on a batch, and explain its failure to find a program."""
        is_compiled = self.is_compiled(objective, tabulated=inputs.graph.grid is not None)
        try:
            yield self._compiled[objective] if is_compiled else objective
        except CompileError as failure:
            raise UserError(
                f"A batch of {len(inputs.graph.atype)} atoms fails a guard of the compiled model, and "
                f"another program for it cannot be used: {failure}.\n"
                "With training.enable_compile set to false, the same command goes on eagerly."
            ) from failure

    def _with_memory(self, work: Callable[[], Outputs]) -> Outputs:
        try:
            return work()
        except torch.OutOfMemoryError:
            if not self.free_memory():
                raise
        return work()  # outside the block, whose exception holds on to the first try's memory

    def _compile_and_check(self, objective: Objective, example: LabelledGraph) -> CompiledObjective:
        start = time.perf_counter()
        compiled = CompiledObjective(
            objective,
            tabulated=self.is_tabulated,
            announces=dist.is_initialized(),
            options=self._config.compile_options,
            others=self._compiled.values(),
            while_compiling=self.compiling,
        )
        if not compiled.is_borrowed:
            built = time.perf_counter()
            error = check_against_eager(compiled, objective, example)
            log.info(
                f"{'Loaded' if compiled.was_cached else 'Compiled'} in {built - start:.1f} s. On a real "
                f"batch, outputs and gradients match eager mode to {error:.0e} "
                f"(checked in {time.perf_counter() - built:.1f} s)."
            )
        return compiled
