"""Testing a model on labelled systems, and writing the log and the files of `dptrain test`."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np

from dptrain.data.system import System, config_type_counts, has_groups
from dptrain.deploy.predictor import Predictor
from dptrain.deploy.stream import evaluate_frames
from dptrain.errors import UserError, one_line
from dptrain.evaluation.report import ErrorReport, NamedErrors, WorstFrames, summary_lines
from dptrain.evaluation.samples import Samples
from dptrain.files import replacing, set_aside
from dptrain.metrics import QUANTITIES, ErrorSums, Pair, Quantity, compare
from dptrain.targets import ATOM_ENERGY

log = logging.getLogger(__name__)

# The names of the quantities for which DeePMD-kit writes a detail file.
_DETAILED = frozenset(
    name
    for name, quantity in QUANTITIES.items()
    if quantity.weights is None and quantity.target is not ATOM_ENERGY
)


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
        shuffle: If given, it puts the frames of each system in a random order.
        detail: The start of the names of files that list every label and prediction.
        atomic: Compare atomic energies too.
        n_worst: How many frames to name for each quantity.
        json_file: Where the report goes as JSON; `-` is standard output.
        picture: Where parity plots go.
        model_name: Names the model in the JSON and the picture.
    """
    if not any(system.label_counts for system in systems):
        raise UserError(f"There is nothing to compare with: {systems[0].name} has no labels.")
    if atomic and not any(ATOM_ENERGY.name in system.label_counts for system in systems):
        log.info("--atomic has no effect: no frame has atom_ener.")
    total = ErrorSums()
    by_system = []
    by_group: dict[str, ErrorSums] = defaultdict(ErrorSums)
    group_numbers = {name: number for number, name in enumerate(config_type_counts(systems))}
    is_grouped = has_groups(group_numbers)
    worst = WorstFrames(n_worst)
    samples = None if picture is None else Samples(len(predictor.type_map))
    with ExitStack() as stack:
        detail_files = None if detail is None else stack.enter_context(_DetailFiles(detail))
        for system in systems:
            order = np.arange(system.n_frames) if shuffle is None else shuffle.permutation(system.n_frames)
            errors = ErrorSums()
            log.info("# ---------------output of dptrain test---------------")
            log.info(f"# testing system : {one_line(system.name)}")
            for frame, output in evaluate_frames(predictor, system, order[: limit or None]):
                pairs = compare(frame, output, atomic=atomic)
                errors.add(pairs, frame.structure.atype)
                if is_grouped:
                    by_group[frame.config_type].add(pairs, frame.structure.atype)
                worst.add(frame, pairs)
                if samples is not None:
                    samples.add(pairs, frame.structure.atype, group_numbers[frame.config_type])
                if detail_files is not None:
                    detail_files.add(system.name, pairs)
            log.info(f"# number of test data : {errors.frames}")
            _log_summary(errors)
            total.merge(errors)
            by_system.append(NamedErrors(system.name, errors))

    groups = [NamedErrors(name, by_group[name]) for name in sorted(by_group)]
    report = ErrorReport(predictor.type_map, by_system, groups, total, worst.ranked())
    _log_report(report)
    if json_file is not None:
        _write_json(json_file, report.as_json(model_name))
    if picture is not None and samples is not None:
        from dptrain.evaluation.parity import draw_parity  # matplotlib is an optional dependency

        draw_parity(picture, samples, report, model_name, list(group_numbers))
        log.info(f"# wrote {picture}")
    return total


def _log_report(report: ErrorReport) -> None:
    for line in report.tables():
        log.info(line)
    # DeePMD-kit's totals end the report, where scripts look for them.
    log.info("# ----------weighted average of errors-----------")
    log.info(f"# number of systems : {len(report.systems)}")
    _log_summary(report.total)


def _log_summary(errors: ErrorSums) -> None:
    lines = list(summary_lines(errors))
    if not lines:
        log.info("# no labels to compare with")
    for line in lines:
        log.info(line)


def _write_json(path: Path, content: object) -> None:
    text = json.dumps(content, indent=2) + "\n"
    if path == Path("-"):
        sys.stdout.write(text)
        return
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
    log.info(f"# wrote {path}")


class _DetailFiles(ExitStack):
    """Writes `PREFIX.QUANTITY.out` for each quantity that turns up. The files appear when the block ends."""

    def __init__(self, prefix: Path) -> None:
        super().__init__()
        self._prefix = prefix
        self._files: dict[str, TextIO] = {}
        self.push(self._set_aside_stale)

    def add(self, system_name: str, pairs: dict[str, Pair]) -> None:
        """Add the rows of one frame. The header of a file names the system of its first row."""
        for name in pairs.keys() & _DETAILED:
            header = ""
            if name not in self._files:
                scratch = self.enter_context(replacing(self._path(name)))
                self._files[name] = self.enter_context(scratch.open("w", encoding="utf-8"))
                header = _detail_header(system_name, QUANTITIES[name])
            rows = np.hstack([pairs[name].label, pairs[name].prediction])
            np.savetxt(self._files[name], rows, header=header)

    def _path(self, name: str) -> Path:
        return Path(f"{self._prefix}.{name}.out")

    def _set_aside_stale(self, failure: type[BaseException] | None, *_: object) -> None:
        """Rename an earlier test's files of quantities that this one lacks, lest they pass for its own."""
        if failure is None:
            for name in _DETAILED - self._files.keys():
                set_aside(self._path(name))


def _detail_header(system_name: str, quantity: Quantity) -> str:
    title = one_line(system_name)
    if quantity.per == "volume":  # the tables have stresses in GPa
        title += f" ({quantity.unit})"
    columns = [f"{side}_{component}" for side in ("data", "pred") for component in quantity.components]
    return f"{title}: {' '.join(columns)}"
