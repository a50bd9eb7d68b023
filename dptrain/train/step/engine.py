"""How energies and forces are computed in training: compiled if that proves right, and else eagerly."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from dptrain.compile import force_field
from dptrain.compile.check import check_against_eager
from dptrain.compile.check import full_precision as full_precision
from dptrain.compile.errors import CompileError
from dptrain.compile.force_field import CompiledForceField
from dptrain.config.training import TrainingConfig
from dptrain.errors import UserError
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms, differentiate
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


class Engine:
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
