"""Testing a model on labelled systems, and writing the log and the files of `dptrain test`."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dptrain.data.system import System, config_type_counts, has_groups
from dptrain.deploy.predictor import AnyPredictor
from dptrain.deploy.stream import evaluate_frames
from dptrain.errors import UserError, one_line
from dptrain.evaluation.details import detail_files
from dptrain.evaluation.report import ErrorReport, NamedErrors, WorstFrames, summary_lines
from dptrain.evaluation.samples import Samples
from dptrain.files import replacing
from dptrain.metrics import QUANTITIES, ErrorSums, compare
from dptrain.targets import ATOM_ENERGY, Observable

log = logging.getLogger(__name__)


def test_systems(
    predictor: AnyPredictor[Any],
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
        atomic: Compare the energies or values of atoms too. For a tensor, those replace the frames'.
        n_worst: How many frames to name for each quantity.
        json_file: Where the report goes as JSON; `-` is standard output.
        picture: Where parity plots go.
        model_name: Names the model in the JSON and the picture.
    """
    fitting = predictor.config.fitting_net
    if not any(system.label_counts for system in systems):
        keys = (
            ["labels"] if fitting.observable is None else [label.key for label in fitting.observable.labels]
        )
        raise UserError(f"There is nothing to compare with: {systems[0].name} has no {' or '.join(keys)}.")
    atomic = _compares_atoms(fitting.observable, systems, is_asked=atomic)
    total = ErrorSums()
    by_system = []
    by_group: dict[str, ErrorSums] = defaultdict(ErrorSums)
    group_numbers = {name: number for number, name in enumerate(config_type_counts(systems))}
    is_grouped = has_groups(group_numbers)
    worst = WorstFrames(n_worst)
    samples = None if picture is None else Samples(len(predictor.type_map))
    with ExitStack() as stack:
        details = None if detail is None else stack.enter_context(detail_files(detail, fitting.observable))
        for system in systems:
            order = np.arange(system.n_frames) if shuffle is None else shuffle.permutation(system.n_frames)
            errors = ErrorSums()
            log.info("# ---------------output of dptrain test---------------")
            log.info(f"# testing system : {one_line(system.name)}")
            if details is not None:
                details.begin_system(system.name)
            for frame, output in evaluate_frames(predictor, system, order[: limit or None]):
                pairs = compare(frame, output, atomic=atomic)
                if atomic and fitting.reads_vectors:  # the two have one title in the summary
                    pairs = {name: pair for name, pair in pairs.items() if QUANTITIES[name].is_atomic}
                errors.add(pairs, frame.structure.atype)
                if is_grouped:
                    by_group[frame.config_type].add(pairs, frame.structure.atype)
                worst.add(frame, pairs)
                if samples is not None:
                    samples.add(pairs, frame.structure.atype, group_numbers[frame.config_type])
                if details is not None:
                    details.add(pairs)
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


def _compares_atoms(observable: Observable | None, systems: Sequence[System], *, is_asked: bool) -> bool:
    """Decide whether the labels of atoms are compared, and say so where the data overrules the flag."""
    present = {name for system in systems for name in system.label_counts}
    of_atom = ATOM_ENERGY if observable is None else observable.of_atom
    if of_atom.name not in present:
        if is_asked:
            log.info(f"--atomic has no effect: no frame has {of_atom.key}.")
        return False
    if observable is None or is_asked:
        return is_asked
    if observable.of_frame.name in present:
        log.info(f"--atomic would compare {of_atom.key}, which some frames have.")
        return False
    log.info(f"No frame has {observable.of_frame.key}, so {of_atom.key} is compared, as with --atomic.")
    return True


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
