"""Giving a model the fastest form that pays for the frames that a command is about to evaluate.

The choice follows from the model and the frames, never from a clock, so a command repeats to the last digit.
It is made only on a CPU, since the thresholds have not been measured on a GPU.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dptrain.compile.options import use_lasting_cache
from dptrain.data.system import System
from dptrain.deploy.memory import CPU_BATCH_SLOTS, saved_per_atom
from dptrain.deploy.predictor import AnyPredictor, refuse_compiling_values
from dptrain.deploy.stream import checked_neighbors
from dptrain.deploy.table_size import NoTableError, choose_table
from dptrain.errors import UserError
from dptrain.formats.pt2 import is_package
from dptrain.graph.graph import TableSize
from dptrain.model.device import memory_errors_explained
from dptrain.model.potential import most_points

log = logging.getLogger(__name__)

# From this many atoms, a table saves more time than it takes to choose and check one.
_ATOMS_FOR_TABLE = 5_000
# An eager pass takes 0.7 to 2.3 ns of one core for each byte that it saves for its gradient, whatever the
# model, and compiled code about half of that. From this many bytes, that pays for a compilation.
_BYTES_FOR_COMPILING = 200e9
_FRAMES_TRIED = 8


def prepare_for(
    predictor: AnyPredictor[Any],
    source: Path,
    systems: Sequence[System],
    *,
    compiled: bool,
    limit: int = 0,
    n_models: int = 1,
) -> None:
    """Give a predictor a table and compiled code, where they pay. A package stays as it is.

    Args:
        source: The model's file.
        compiled: Whether the user has asked for compiled code.
        limit: If it is not 0, only that many frames of each system are evaluated.
        n_models: How many models get these frames. Those of one shape share a compilation.
    """
    if compiled:
        refuse_compiling_values(predictor.model, source)
    if predictor.model.readout is not None or is_package(source):
        return
    compiles = compiled or n_models * _eager_bytes(predictor, systems, limit) >= _BYTES_FOR_COMPILING
    if compiles:
        use_lasting_cache()  # before anything imports Inductor, which would choose a folder of its own
    table = tabulate_for(predictor, source, systems, limit)
    if not compiles:
        return

    from dptrain.deploy.package import compile_model  # Inductor takes seconds to import

    try:
        predictor.package = compile_model(predictor.model, source, table)
    except UserError as error:
        if compiled:
            raise
        log.warning(f"{error} It runs uncompiled, which is slower.")


def tabulate_for(
    predictor: AnyPredictor[Any], source: Path, systems: Sequence[System], limit: int = 0
) -> TableSize | None:
    """Give a predictor a table that is accurate and pays, and return it. See `prepare_for`."""
    model = predictor.model
    most = most_points(model, CPU_BATCH_SLOTS)  # the nets of many pairs of types cost too much for a table
    if not (most and model.readout is None and _is_long_on_cpu(predictor, systems, limit)):
        return None
    if is_package(source):
        return None
    try:
        table = choose_table(model, predictor.shortest, source, most)
    except NoTableError as error:
        log.debug(error)
        return None
    predictor.tabulate(table)
    return table


def _eager_bytes(predictor: AnyPredictor[Any], systems: Sequence[System], limit: int) -> float:
    """Estimate what eager passes over all frames would save for their gradients, or return 0 for a short job.

    A frame of the largest system stands for all: the first of a few, evenly spread, that has not blown up.
    """
    if not _is_long_on_cpu(predictor, systems, limit):
        return 0
    largest = max(systems, key=lambda system: _count_atoms([system], limit))
    for index in range(0, largest.n_frames, math.ceil(largest.n_frames / _FRAMES_TRIED)):
        # The command says what is wrong with a frame when it gets there.
        with suppress(UserError), memory_errors_explained():
            structure = largest.frames([index])[0].structure
            neighbors = checked_neighbors(structure, [predictor])
            return saved_per_atom(predictor.model, structure, neighbors) * _count_atoms(systems, limit)
    return 0


def _is_long_on_cpu(predictor: AnyPredictor[Any], systems: Sequence[System], limit: int) -> bool:
    return predictor.model.device.type == "cpu" and _count_atoms(systems, limit) >= _ATOMS_FOR_TABLE


def _count_atoms(systems: Sequence[System], limit: int) -> int:
    return sum(system.n_atoms * min(system.n_frames, limit or system.n_frames) for system in systems)
