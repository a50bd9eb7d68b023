"""Choosing how energies and forces are computed in training: compiled if that proves right, else eagerly."""

import logging
import time
from collections.abc import Sequence

from dptrain.compile.check import check_against_eager
from dptrain.compile.force_field import CompiledForceField, CompileError
from dptrain.config.training import TrainingConfig
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.structure import Structure
from dptrain.model.forces import ForceField, eager
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


def choose_force_field(model: Potential, config: TrainingConfig, real: Sequence[Structure]) -> ForceField:
    """`real` is a batch of the training data, on which the compiled graph has to match eager mode."""
    if config.enable_compile is False:
        unused = " training.compile_options has no effect." if config.compile_options else ""
        log.info(f"Training eagerly, since training.enable_compile is false.{unused}")
        return eager(model, training=True)

    log.info("Compiling. The first time, this can take minutes.")
    start = time.perf_counter()
    try:
        compiled = CompiledForceField(model, training=True, options=config.compile_options)
        built = time.perf_counter()
        error = check_against_eager(compiled, build_batch(real, model.graph_spec, model.device).graph)
    except CompileError as failure:
        if config.enable_compile:
            raise UserError(
                f"The model cannot be trained compiled: {failure}.\n"
                "Remove training.enable_compile from the input to train eagerly instead."
            ) from failure
        log.warning(f"Training eagerly, which is slower. The compiled model cannot be used: {failure}.")
        return eager(model, training=True)
    log.info(
        f"Compiled in {built - start:.1f} s. On a real batch, outputs and gradients match eager mode to "
        f"{error:.0e} (checked in {time.perf_counter() - built:.1f} s)."
    )
    return compiled


def report_compilations(force_field: ForceField) -> None:
    if isinstance(force_field, CompiledForceField):
        if force_field.compilations == 1:
            log.info("One compiled graph served every batch.")
        else:
            log.warning(
                f"The model was compiled {force_field.compilations} times, not once. Please report this."
            )
