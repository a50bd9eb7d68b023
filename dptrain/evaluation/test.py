"""Testing a model on labelled systems."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np

from dptrain.data.system import System
from dptrain.deploy.names import one_line
from dptrain.deploy.predictor import Predictor
from dptrain.deploy.stream import evaluated
from dptrain.errors import UserError
from dptrain.evaluation.report import Report, Worst, summary_lines
from dptrain.evaluation.samples import Samples
from dptrain.files import replacing, set_aside
from dptrain.metrics import ErrorSums, Pair, compare

log = logging.getLogger(__name__)

_TENSOR = [first + second for first in "xyz" for second in "xyz"]
_COLUMNS = {
    "e": ["e"],
    "e_peratom": ["e"],
    "f": ["fx", "fy", "fz"],
    "v": [f"v{each}" for each in _TENSOR],
    "v_peratom": [f"v{each}" for each in _TENSOR],
    "s": [f"s{each}" for each in _TENSOR],
}


class DetailFiles(ExitStack):
    """Writes `PREFIX.QUANTITY.out` for each quantity that turns up; the files appear when the block ends."""

    def __init__(self, prefix: Path) -> None:
        super().__init__()
        self._prefix = prefix
        self._files: dict[str, TextIO] = {}
        self.push(self._set_aside_stale)

    def add(self, system: str, pairs: dict[str, Pair]) -> None:
        for name in pairs.keys() & _COLUMNS.keys():
            header = ""
            if name not in self._files:
                scratch = self.enter_context(replacing(Path(f"{self._prefix}.{name}.out")))
                self._files[name] = self.enter_context(scratch.open("w", encoding="utf-8"))
                columns = [f"{side}_{column}" for side in ("data", "pred") for column in _COLUMNS[name]]
                header = f"{one_line(system)}{' (eV/Å³)' * (name == 's')}: {' '.join(columns)}"
            np.savetxt(self._files[name], np.hstack(pairs[name][:2]), header=header)

    def _set_aside_stale(self, failure: type[BaseException] | None, *_: object) -> None:
        """An earlier test's file of a quantity that this one lacks would pass for a part of it."""
        for name in _COLUMNS.keys() - self._files.keys() if failure is None else ():
            set_aside(Path(f"{self._prefix}.{name}.out"))


def test_systems(
    predictor: Predictor,
    systems: Sequence[System],
    *,
    limit: int = 0,
    shuffle: np.random.Generator | None = None,
    detail: Path | None = None,
    atomic: bool = False,
    n_worst: int = 5,
    json_file: Path | None = None,
    picture: Path | None = None,
    model_name: str = "",
) -> ErrorSums:
    """Log the errors of each system and of all together, and return the latter.

    Args:
        limit: Test only the first this many frames of each system, after any shuffle; 0 for all.
        detail: The start of the names of files that list every label and prediction.
        atomic: Compare atomic energies too.
        n_worst: How many frames to name for each quantity.
        json_file: Where the report goes as JSON; `-` is standard output.
        picture: Where parity plots go.
        model_name: For the JSON and the picture.
    """
    if not any(system.label_counts for system in systems):
        raise UserError(f"There is nothing to compare with: {systems[0].name} has no labels.")
    if atomic and not any("atom_ener" in system.label_counts for system in systems):
        log.info("--atomic has no effect: no frame has atom_ener.")
    total, each_system, worst = ErrorSums(), [], Worst(n_worst)
    samples = None if picture is None else Samples(len(predictor.type_map))
    with ExitStack() as stack:
        files = None if detail is None else stack.enter_context(DetailFiles(detail))
        for system in systems:
            order = np.arange(system.n_frames) if shuffle is None else shuffle.permutation(system.n_frames)
            errors = ErrorSums()
            log.info("# ---------------output of dptrain test---------------")
            log.info(f"# testing system : {one_line(system.name)}")
            for frame, (output,) in evaluated([predictor], system, order[: limit or None]):
                pairs = compare(frame, output, atomic=atomic)
                errors.add(pairs, frame.structure.atype)
                worst.add(frame, pairs)
                if samples is not None:
                    samples.add(pairs, frame.structure.atype)
                if files is not None:
                    files.add(system.name, pairs)
            log.info(f"# number of test data : {errors.frames}")
            _summarise(errors)
            total.merge(errors)
            each_system.append((system.name, errors))

    report = Report(predictor.type_map, each_system, total, worst.ranked())
    for line in report.tables():
        log.info(line)
    # DeePMD-kit's totals end the report, where scripts look for them.
    log.info("# ----------weighted average of errors-----------")
    log.info(f"# number of systems : {len(systems)}")
    _summarise(total)

    if json_file is not None:
        _write_json(json_file, report.as_json(model_name))
    if picture is not None and samples is not None:
        from dptrain.evaluation.parity import draw_parity  # matplotlib is an extra

        draw_parity(picture, samples, report, model_name)
        log.info(f"# wrote {picture}")
    return total


def _write_json(path: Path, content: object) -> None:
    text = json.dumps(content, indent=2) + "\n"
    if path == Path("-"):
        sys.stdout.write(text)
        return
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
    log.info(f"# wrote {path}")


def _summarise(errors: ErrorSums) -> None:
    for line in list(summary_lines(errors)) or ["# no labels to compare with"]:
        log.info(line)
