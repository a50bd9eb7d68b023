"""Reading every frame of an input's data, to report all that training would refuse."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from dptrain.config.data import DataConfig
from dptrain.config.input import Input
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import of_task
from dptrain.config.plan import Plan
from dptrain.data.faults import reporting
from dptrain.data.find import check_parameters
from dptrain.data.frame import Frame
from dptrain.data.sampling import Sampler
from dptrain.data.stress import check_stresses
from dptrain.data.system import System, exclusion
from dptrain.errors import UserError
from dptrain.graph.edges import find_edges
from dptrain.train.data.census import Census
from dptrain.train.data.coverage import check_coverage, check_labels
from dptrain.train.data.opening import open_systems
from dptrain.train.data.virial_check import check_virials
from dptrain.train.step.loss import Loss

log = logging.getLogger(__name__)

_MOST_EXCLUDED = 1000


class _Problems:
    """Logs each as it is found."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: UserError) -> None:
        for line in str(error).splitlines():
            self.count += 1
            log.error(line)


def check(plan: Plan) -> Iterator[str]:
    """Log the problems, yield the lines of a summary, and raise at the end if there were problems."""
    count = 0
    for task, config in plan.tasks.items():
        yield from _check_task(task, config, problems := _Problems())
        count += problems.count
    if count:
        raise UserError(f"The data has {count} problem{'s' * (count > 1)}, listed above.")
    yield "No problems found."


def _check_task(task: str, config: Input, problems: _Problems) -> Iterator[str]:
    training = config.training
    model, *parts, _ = open_systems(config, problems)
    if model.type_map:
        with reporting(problems):
            model.check_lone_atoms()
    excluded: dict[str, dict[str, list[int]]] = {}
    all_opened, censuses, summary = not problems.count, [], []
    sections = {"Training data": training.training_data, "Validation data": training.validation_data}
    for (title, data), systems in zip(sections.items(), parts, strict=True):
        if data is None or not systems:
            continue
        if all_opened:  # else lists in the input would seem not to fit the systems
            with reporting(problems):
                sampler = _sampler(systems, data)
                if data is training.training_data:
                    check_labels(Loss(config.loss), sampler, parts[1], task)
        census, faulty = _read_all(systems, model, problems)
        # A collapsed cell has a huge stress too, and is reported once.
        sound = [each.only(~np.isin(each.rows, faulty.get(each.source.name, []))) for each in systems]
        check_stresses([each for each in sound if each.n_frames], None, problems)
        # Frames that are held out belong to the training data's section.
        section = (
            "training_data"
            if training.validation_fraction or data is training.training_data
            else "validation_data"
        )
        if 0 < sum(map(len, faulty.values())) <= _MOST_EXCLUDED:
            frames = excluded.setdefault(section, dict(getattr(training, section).exclude_frames))
            frames |= {name: sorted([*frames.get(name, ()), *rows]) for name, rows in faulty.items()}
        censuses.append(census)
        lines = list(census.lines())
        if data is training.training_data and not problems.count and not task:
            check_coverage(model, census.survey, inherited=False)
        elif len(censuses) == 2:
            first, *rest = census.shared_with(censuses[0])
            lines += [("also in training", first), *(("", line) for line in rest)]
        summary.append(
            f"{title}{f' of {task}' * bool(task)}: {len(systems)} system{'s' * (len(systems) > 1)}"
        )
        summary += [f"  {heading:<19}{text}" for heading, text in lines]
    if parts[0] and not problems.count:
        with reporting(problems):
            check_virials(config, parts[0], parts[1], task)
    yield from summary
    for section, frames in excluded.items():
        key = of_task(task, f"training.{section}")
        yield f"To leave out the faulty frames, set in {key}:\n  {exclusion(frames)}"


def _sampler(systems: Sequence[System], data: DataConfig) -> Sampler:
    """One with the same objections and probabilities, for which no frame is read."""
    by_edges = isinstance(data.batch_size, str) and data.batch_size.startswith("edges:")
    return Sampler(
        systems, "mixed:1" if by_edges else data.batch_size, data.auto_prob, data.sys_probs, seed=0
    )


def _read_all(
    systems: Sequence[System], model: ModelConfig, problems: _Problems
) -> tuple[Census, dict[str, list[int]]]:
    """Also return the frames that have a fault, as `exclude_frames` takes them."""
    census, rcut = Census(model), model.cutoff
    faulty: dict[str, list[int]] = {}
    for system in systems:
        with reporting(problems):
            check_parameters(system)
        for indices in system.portions():
            frames: list[Frame] | None
            try:
                frames = system.frames(indices)
            except UserError:
                frames = None  # they are read again one by one, to find each fault
            for place, index in enumerate(indices):
                try:
                    frame = system.frames([index])[0] if frames is None else frames[place]
                    census.add(frame, system.source, find_edges(frame.structure, rcut))
                except UserError as error:
                    problems(error)
                    faulty.setdefault(system.source.name, []).append(int(system.rows[index]))
    return census, faulty
