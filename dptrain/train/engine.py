"""How energies and forces are computed in training: compiled if that proves right, and else eagerly."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dptrain.compile.check import check_against_eager
from dptrain.compile.force_field import CompiledForceField, CompileError
from dptrain.config.training import TrainingConfig
from dptrain.errors import UserError
from dptrain.graph.graph import Graph
from dptrain.model.forces import AtomTerms, differentiate
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


@contextmanager
def full_precision() -> Iterator[None]:
    """For checks, from which TF32 would hide a fault."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Engine:
    """Runs a model in the form that it is trained in, tabulated or exact, through the compiled graph.

    While training is tabulated, the exact form is needed only now and then, and runs eagerly.

    Attributes:
        tabulated: Whether the form that it was last asked to compile has a table.
        seconds: The time spent on compiling and checking.
    """

    def __init__(self, model: Potential, config: TrainingConfig) -> None:
        self._model, self._config, self.seconds = model, config, 0.0
        self.tabulated = False
        self._compiled: CompiledForceField | None = None

    def __call__(self, graph: Graph, *, training: bool) -> AtomTerms:
        if self._compiled is not None and self._compiled.tabulated == (graph.grid is not None):
            return self._compiled(graph)
        return differentiate(self._model, graph, training=training)

    def compile(self, real: Graph) -> None:
        """Compile the form that `real`, a training batch, asks for, and check it on that batch."""
        self.tabulated = real.grid is not None
        if self._model.device.type == "cuda" and self._config.enable_tf32:
            torch.set_float32_matmul_precision("high")
        with full_precision():
            self._compile(real)

    def _compile(self, real: Graph) -> None:
        if self._config.enable_compile is False:
            unused = " training.compile_options has no effect." if self._config.compile_options else ""
            log.info(f"Training eagerly, since training.enable_compile is false.{unused}")
            return

        log.info("Compiling. The first time, this can take minutes.")
        start, self._compiled = time.perf_counter(), None
        try:
            compiled = CompiledForceField(
                self._model,
                training=True,
                tabulated=real.grid is not None,
                options=self._config.compile_options,
            )
            built = time.perf_counter()
            error = check_against_eager(compiled, real)
        except CompileError as failure:
            if self._config.enable_compile:
                raise UserError(
                    f"The model cannot be trained compiled: {failure}.\n"
                    "Remove training.enable_compile from the input to train eagerly instead."
                ) from failure
            log.warning(f"Training eagerly, which is slower. The compiled model cannot be used: {failure}.")
        else:
            self._compiled, verb = compiled, "Loaded" if compiled.was_cached else "Compiled"
            log.info(
                f"{verb} in {built - start:.1f} s. On a real batch, outputs and gradients match "
                f"eager mode to {error:.0e} (checked in {time.perf_counter() - built:.1f} s)."
            )
        self.seconds += time.perf_counter() - start

    def report(self) -> None:
        count = 0 if self._compiled is None else self._compiled.compilations
        if count == 1:
            log.info("The compiled graph served batches of every size, with no recompilation.")
        elif count > 1:
            log.warning(f"The model was compiled {count} times, not once. Please report this.")
