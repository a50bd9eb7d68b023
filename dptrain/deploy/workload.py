"""Giving a model the fastest form that pays for the frames that a command is about to evaluate.

The choice follows from the number of atoms alone, never from a clock, so a command repeats to the last digit.
It is made only on a CPU, since the thresholds have not been measured on a GPU.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from dptrain.compile.options import use_lasting_cache
from dptrain.data.system import System
from dptrain.deploy.memory import CPU_BATCH_SLOTS
from dptrain.deploy.predictor import Predictor, ValuePredictor, refuse_compiling_values
from dptrain.deploy.table_size import NoTableError, choose_table
from dptrain.errors import UserError
from dptrain.formats.pt2 import is_package
from dptrain.graph.graph import TableSize
from dptrain.model.potential import most_points

log = logging.getLogger(__name__)

# From this many atoms, a table saves more time than it takes to choose and check one.
_ATOMS_FOR_TABLE = 5_000
# About here, compiling se_e2_a from an empty cache pays: earlier with many neighbours, and later with few.
# Slower models gain earlier.
_ATOMS_FOR_COMPILING = 500_000


def count_atoms(systems: Sequence[System], limit: int = 0) -> int:
    """Count the atoms in all frames or, if `limit` is not 0, in that many frames of each system."""
    return sum(system.n_atoms * min(system.n_frames, limit or system.n_frames) for system in systems)


def prepare_for(
    predictor: Predictor | ValuePredictor, source: Path, n_atoms: int, *, compiled: bool, n_models: int = 1
) -> None:
    """Give a predictor a table and compiled code, where they pay. A package stays as it is.

    Args:
        source: The model's file.
        compiled: Whether the user has asked for compiled code.
        n_models: How many models get these atoms. Those of one shape share a compilation.
    """
    if isinstance(predictor, ValuePredictor):
        if compiled:
            refuse_compiling_values(predictor.model, source)
        return
    if is_package(source):
        return
    is_on_cpu = predictor.model.device.type == "cpu"
    compiles = compiled or (is_on_cpu and n_atoms * n_models >= _ATOMS_FOR_COMPILING)
    if compiles:
        use_lasting_cache()  # before anything imports Inductor, which would choose a folder of its own
    table = _table_for(predictor, source) if is_on_cpu and n_atoms >= _ATOMS_FOR_TABLE else None
    if table is not None:
        predictor.tabulate(table)
    if not compiles:
        return

    from dptrain.deploy.package import compile_model  # Inductor takes seconds to import

    try:
        predictor.package = compile_model(predictor.model, source, table)
    except UserError as error:
        if compiled:
            raise
        log.warning(f"{error} It runs uncompiled, which is slower.")


def _table_for(predictor: Predictor, source: Path) -> TableSize | None:
    """Return a table that is accurate and pays. The nets of many pairs of types cost too much for one."""
    limit = most_points(predictor.model, CPU_BATCH_SLOTS)
    if not limit:
        return None
    try:
        return choose_table(predictor.model, predictor.shortest, source, limit)
    except NoTableError as error:
        log.debug(error)
        return None
