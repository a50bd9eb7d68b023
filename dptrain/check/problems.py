"""Finding every problem of an input's data, where training would stop at the first."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from dptrain.check.summary import DataSummary, Line
from dptrain.config.data import DataConfig
from dptrain.config.input import Input, Plan
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import of_task
from dptrain.data.faults import reporting
from dptrain.data.find import check_parameters
from dptrain.data.pair_table import check_start, read_splines, tables_of
from dptrain.data.sampling import Sampler
from dptrain.data.stress import check_stresses
from dptrain.data.system import Frame, System, exclusion, together_or_alone
from dptrain.errors import UserError
from dptrain.graph.edges import find_edges
from dptrain.model.loss import Loss
from dptrain.train.datasets import check_coverage, check_labels, open_systems
from dptrain.train.isolated_atoms import report_undetermined, with_isolated_atoms
from dptrain.train.virials.check import check_virials

log = logging.getLogger(__name__)

# With more faulty frames than this, a line that excludes them would be no help.
_MOST_EXCLUDED = 1000

FramesByFile = dict[str, list[int]]
"""Frame numbers by their file or folder, as `exclude_frames` takes them."""


def check(plan: Plan) -> Iterator[str]:
    """Log the problems, yield the lines of a summary, and raise at the end if there were problems."""
    count = 0
    for task, config in plan.tasks.items():
        checker = _TaskChecker(task, config)
        yield from checker.check()
        count += checker.n_problems
    if count:
        noun = "problem" if count == 1 else "problems"
        raise UserError(f"The data has {count} {noun}, listed above.")
    yield "No problems found."


class _TaskChecker:
    """Checks the training and validation data of one task, and logs each problem as it is found."""

    def __init__(self, task: str, config: Input) -> None:
        self.n_problems = 0
        self._task = task
        self._config = config
        # The faulty frames, by the section of the input in which they would be excluded.
        self._faulty: dict[str, FramesByFile] = {}

    def check(self) -> list[str]:
        """Return the summary of the data, and the keys that would leave out its faulty frames."""
        options = self._config.training
        model, training, validation, _ = open_systems(self._config, self._report)
        table_starts = {}
        if model.type_map:
            with reporting(self._report):
                model.check_lone_atoms()
            for file, rcut in tables_of(model):
                with reporting(self._report):
                    table_starts[file] = read_splines(Path(file), model.type_map, rcut).start
        # If a system is missing, the lists in the input would seem not to fit the systems.
        all_opened = not self.n_problems

        lines = []
        training_summary = None
        if training:
            if all_opened:
                with reporting(self._report):
                    sampler = _sampler(training, options.training_data)
                    check_labels(
                        Loss(self._config.loss, model.fitting_net.observable), sampler, validation, self._task
                    )
            training_summary = self._read_all(training, model, "training_data")
            for file, start in table_starts.items():
                with reporting(self._report):
                    check_start(file, start, model, training_summary.neighbor_stats.shortest)
            if not self.n_problems:
                config = self._config.model_copy(update={"model": model})
                held = with_isolated_atoms(config, training, validation, self._task)
                report_undetermined(held, training_summary.compositions(), self._task)
            if not self.n_problems and not self._task:
                check_coverage(model, training_summary.neighbor_stats, inherited=False)
            lines += self._table("Training data", training, list(training_summary.lines()))
        if validation and options.validation_data is not None:
            if all_opened:
                with reporting(self._report):
                    _sampler(validation, options.validation_data)
            # Frames that are held out belong to the training data's section.
            section = "training_data" if options.validation_fraction else "validation_data"
            summary = self._read_all(validation, model, section)
            overlap = [] if training_summary is None else summary.overlap_lines(training_summary)
            lines += self._table("Validation data", validation, [*summary.lines(), *overlap])
        if training and not self.n_problems:
            try:
                check_virials(self._config, training, validation, self._task)
            except UserError as error:  # its lines are one problem
                self.n_problems += 1
                log.error(str(error))
        return [*lines, *self._exclusions()]

    def _report(self, error: UserError) -> None:
        """Log an error, in which each line is a problem of its own."""
        for line in str(error).splitlines():
            self.n_problems += 1
            log.error(line)

    def _read_all(self, systems: Sequence[System], model: ModelConfig, section: str) -> DataSummary:
        """Read every frame, report the faulty ones, and return a summary of the others."""
        summary = DataSummary(model)
        faulty: FramesByFile = {}
        for system in systems:
            with reporting(self._report):
                check_parameters(system)
            for index, frame in _frames_or_faults(system):
                try:
                    if isinstance(frame, UserError):
                        raise frame
                    summary.add(frame, system.source, find_edges(frame.structure, model.cutoff))
                except UserError as error:
                    self._report(error)
                    faulty.setdefault(system.source.name, []).append(int(system.rows[index]))
        # A collapsed cell has a huge stress too, and is to be reported once.
        check_stresses(_without(systems, faulty), None, self._report)
        if 0 < sum(map(len, faulty.values())) <= _MOST_EXCLUDED:
            known = getattr(self._config.training, section).exclude_frames
            frames = self._faulty.setdefault(section, dict(known))
            frames |= {name: sorted([*frames.get(name, ()), *rows]) for name, rows in faulty.items()}
        return summary

    def _table(self, title: str, systems: Sequence[System], lines: Sequence[Line]) -> list[str]:
        if self._task:
            title += f" of {self._task}"
        noun = "system" if len(systems) == 1 else "systems"
        return [f"{title}: {len(systems)} {noun}", *(f"  {line.heading:<19}{line.text}" for line in lines)]

    def _exclusions(self) -> Iterator[str]:
        for section, frames in self._faulty.items():
            key = of_task(self._task, f"training.{section}")
            yield f"To leave out the faulty frames, set in {key}:\n  {exclusion(frames)}"


def _sampler(systems: Sequence[System], data: DataConfig) -> Sampler:
    """Make a sampler with the objections and probabilities of training's, without reading a frame."""
    counts_edges = isinstance(data.batch_size, str) and data.batch_size.startswith("edges:")
    batch_size = "mixed:1" if counts_edges else data.batch_size
    return Sampler(systems, batch_size, data.auto_prob, data.sys_probs, seed=0)


def _frames_or_faults(system: System) -> Iterator[tuple[int, Frame | UserError]]:
    """Yield each index with its frame, or with the reason why that cannot be read."""
    for indices in system.chunks():
        yield from zip(indices, together_or_alone(system.frames, indices), strict=True)


def _without(systems: Sequence[System], frames: Mapping[str, list[int]]) -> list[System]:
    remaining = (system.only(~np.isin(system.rows, frames.get(system.source.name, []))) for system in systems)
    return [system for system in remaining if system.n_frames]
