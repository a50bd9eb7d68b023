"""Opening the data of a run, and telling it from other data."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from dptrain.config.data import DataConfig
from dptrain.config.input import Input
from dptrain.config.model import ModelConfig
from dptrain.data.convention import Convention
from dptrain.data.datasets import Dataset
from dptrain.data.digest import digests_of
from dptrain.data.elements import with_type_map_of
from dptrain.data.faults import Report, refuse, reporting
from dptrain.data.find import check_fit, check_values
from dptrain.data.sampling import Sampler
from dptrain.data.source import Source
from dptrain.data.stress import check_stresses
from dptrain.data.summary import describe
from dptrain.data.system import Needs, System
from dptrain.train.data.edge_counts import count_edges

log = logging.getLogger(__name__)


class TaskData(NamedTuple):
    """The samplers of a task, and a digest of its training files."""

    training: Sampler
    validation: Sampler | None
    digest: str


def open_systems(
    config: Input, report: Report = refuse
) -> tuple[ModelConfig, list[System], list[System], dict[Source, Convention]]:
    """Return the model with its `type_map`, the systems to train and validate on, and the training files."""
    model, training = config.model, config.training
    data = Dataset(training.training_data, Needs.of(model), report)
    if not model.type_map and data.sources:
        with reporting(report):
            model = with_type_map_of(model, data.sources)
            log.info(f"model.type_map is taken from the data: {', '.join(model.type_map)}.")
    if not model.type_map:
        return model, [], [], {}
    needs = Needs.of(model)
    kept, held = data.divided(needs, training)
    if training.validation_data is not None and training.validation_fraction is None:
        held = Dataset(training.validation_data, needs, report).systems(needs)
    return model, kept, held, data.conventions


def open_data(config: Input, seed: int, task: str = "") -> TaskData:
    """Log what the data holds."""
    model, kept, held, conventions = open_systems(config)

    def sampler(title: str, data: DataConfig, systems: list[System], seed: int) -> Sampler:
        check_fit(systems)
        check_values(systems)
        check_stresses(systems)
        edges = partial(count_edges, rcut=model.cutoff)
        opened = Sampler(
            systems, data.batch_size, data.auto_prob, data.sys_probs, seed=seed, count_edges=edges
        )
        for line in describe(f"{title} of {task}" if task else title, opened):
            log.info(line)
        return opened

    validation = config.training.validation_data
    return TaskData(
        sampler("Training data", config.training.training_data, kept, seed),
        None if validation is None else sampler("Validation data", validation, held, seed + 1),
        "".join(digests_of(conventions)),
    )


def types_in_use(data: Iterable[TaskData], n_types: int) -> list[int]:
    """Those that any frame of the files has, in rising order."""
    samplers = (each for task in data for each in (task.training, task.validation) if each is not None)
    used: set[int] = set()
    for source, types in {
        each.source: each.types for sampler in samplers for each in sampler.systems
    }.items():
        used |= {int(types[kind]) for kind in source.examples() if kind < len(types) and types[kind] >= 0}
        if len(used) == n_types:
            break
    return sorted(used)
