"""Testing a model on labelled systems."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from dptrain.data.system import System
from dptrain.deploy.details import DetailFiles
from dptrain.deploy.errors import Errors, compare
from dptrain.deploy.predictor import Predictor
from dptrain.errors import UserError

log = logging.getLogger(__name__)

_FRAMES_IN_MEMORY = 64


def test_systems(
    predictor: Predictor,
    systems: Sequence[System],
    *,
    limit: int = 0,
    shuffle: np.random.Generator | None = None,
    detail: Path | None = None,
    atomic: bool = False,
) -> Errors:
    """Log the errors of each system and of all together, and return the latter.

    Args:
        limit: Test only the first this many frames of each system, after any shuffle; 0 for all.
        detail: The start of the names of files that list every label and prediction.
        atomic: Compare atomic energies too.
    """
    if not any(system.label_counts for system in systems):
        raise UserError(f"There is nothing to compare with: {systems[0].name} has no labels.")
    if atomic and not any("atom_ener" in system.label_counts for system in systems):
        log.info("--atomic has no effect: no frame has atom_ener.")
    total = Errors()
    with nullcontext() if detail is None else DetailFiles(detail) as files:
        for system in systems:
            order = np.arange(system.n_frames) if shuffle is None else shuffle.permutation(system.n_frames)
            order, errors = order[: limit or None], Errors()
            log.info("# ---------------output of dptrain test---------------")
            log.info(f"# testing system : {system.name}")
            for start in range(0, len(order), _FRAMES_IN_MEMORY):
                frames = system.frames(order[start : start + _FRAMES_IN_MEMORY].tolist())
                outputs = predictor.evaluate([frame.structure for frame in frames])
                for frame, output in zip(frames, outputs, strict=True):
                    pairs = compare(frame, output, atomic=atomic)
                    errors.add(pairs)
                    total.add(pairs)
                    if files is not None:
                        files.add(system.name, pairs)
            log.info(f"# number of test data : {len(order)}")
            _report(errors)
    log.info("# ----------weighted average of errors-----------")
    log.info(f"# number of systems : {len(systems)}")
    _report(total)
    return total


def _report(errors: Errors) -> None:
    for line in list(errors.lines()) or ["# no labels to compare with"]:
        log.info(line)
