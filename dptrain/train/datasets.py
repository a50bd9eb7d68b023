"""Opening the data of a run, and what is learnt from it before step 1: its labels, neighbours and length."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from dptrain.config.data import DataConfig
from dptrain.config.input import SINGLE_TASK, Input, Plan, task_suffix
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import of_task
from dptrain.data.convention import Convention
from dptrain.data.datasets import Dataset, with_type_map_of
from dptrain.data.density import densest_frames
from dptrain.data.digest import digests_of
from dptrain.data.faults import OnFault, refuse, reporting
from dptrain.data.find import check_fit, check_values
from dptrain.data.sampling import Sampler, describe
from dptrain.data.source import BIT, Source
from dptrain.data.stress import check_stresses
from dptrain.data.subsample import bounded_sample, work_of
from dptrain.data.system import Needs, System
from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Ints, Structure
from dptrain.model.loss import Loss
from dptrain.targets import VALUE_LABELS

log = logging.getLogger(__name__)

# These amounts of work are in the units of `data/subsample.py`.
# For counting edges, if batches are sized by them. The order of batches depends on it and on a fixed seed.
EDGE_COUNT_WORK = 100_000
# For counting neighbours in a sample before step 1.
SAMPLED_WORK = 100_000
# For counting them in the densest frames too, if the data is larger than the sum of the two.
DENSEST_WORK = 400_000
# In place of both, with --skip-neighbor-stat.
_QUICK_SAMPLE = 20_000

# Every job of a run, and every run on the same data, draws the same batches for its learning curve.
_VALIDATION_SEED = 0
# The length of a run of numb_minutes until its steps have been timed.
_FIRST_GUESS_OF_STEPS = 1000
# The most systems that a warning names.
_NAMED_SYSTEMS = 20


class OpenedSystems(NamedTuple):
    """The systems of a task.

    Attributes:
        model: The input's model section, with the data's `type_map` if it had none.
        conventions: The training files, each with the convention of its virials.
    """

    model: ModelConfig
    training: list[System]
    validation: list[System]
    conventions: dict[Source, Convention]


class TaskData(NamedTuple):
    """The samplers of a task, and a digest of its training files."""

    training: Sampler
    validation: Sampler | None
    digest: str

    @property
    def type_map(self) -> list[str]:
        """The names of the types that the frames are read with."""
        return self.training.systems[0].needs.type_map


def count_edges(systems: Sequence[System], rcut: float) -> Ints:
    """Count the edges of each frame, system after system: exactly for small data, and else on the safe side.

    A frame outside the sample is given the most edges per atom that were seen in its system or, if none
    of that was seen, in any system that is as periodic.
    """
    counted = {}
    edges_per_atom = np.full(len(systems), -1.0)  # the most that were seen in each system, or -1
    for number, indices, frames in bounded_sample(systems, EDGE_COUNT_WORK, np.random.default_rng(0)):
        for index, frame in zip(indices, frames, strict=True):
            n_edges = len(find_edges(frame.structure, rcut).center)
            counted[number, index] = n_edges
            edges_per_atom[number] = max(edges_per_atom[number], n_edges / len(frame.structure.atype))
    periodic = np.array([system.periodic for system in systems])
    for alike in (periodic, ~periodic):
        seen = edges_per_atom[alike & (edges_per_atom >= 0)]
        edges_per_atom[alike & (edges_per_atom < 0)] = seen.max() if len(seen) else edges_per_atom.max()

    counts = []
    for system, most in zip(systems, edges_per_atom, strict=True):
        n_atoms = system.sizes().astype(np.int64)
        per_atom = most if system.periodic else np.minimum(most, n_atoms - 1)
        counts.append(np.ceil(n_atoms * per_atom).astype(np.int64))
    for (number, index), n_edges in counted.items():
        counts[number][index] = n_edges
    return np.concatenate(counts)


def open_systems(config: Input, report: OnFault = refuse) -> OpenedSystems:
    """Find the systems that a task trains and validates on."""
    model = config.model
    options = config.training
    dataset = Dataset(options.training_data, Needs.of(model), report)
    if not model.type_map and dataset.sources:
        with reporting(report):
            model = with_type_map_of(model, dataset.sources)
            log.info(f"model.type_map is taken from the data: {', '.join(model.type_map)}.")
    if not model.type_map:
        return OpenedSystems(model, [], [], {})
    needs = Needs.of(model)
    training, validation = dataset.divided(needs, options)
    if options.validation_data is not None and options.validation_fraction is None:
        validation = Dataset(options.validation_data, needs, report).systems(needs)
    return OpenedSystems(model, training, validation, dataset.conventions)


def open_data(config: Input, seed: int, task: str = SINGLE_TASK) -> TaskData:
    """Open and check the data of a task, and log what it holds."""
    opened = open_systems(config)

    def sampler(title: str, data: DataConfig, systems: list[System], seed: int) -> Sampler:
        check_fit(systems)
        check_values(systems)
        check_stresses(systems)
        edges = partial(count_edges, rcut=opened.model.cutoff)
        made = Sampler(systems, data.batch_size, data.auto_prob, data.sys_probs, seed=seed, count_edges=edges)
        for line in describe(title + task_suffix(task), made):
            log.info(line)
        return made

    options = config.training
    training = sampler("Training data", options.training_data, opened.training, seed)
    validation = None
    if options.validation_data is not None:
        validation = sampler("Validation data", options.validation_data, opened.validation, _VALIDATION_SEED)
    return TaskData(training, validation, "".join(digests_of(opened.conventions)))


def types_in_use(data: Iterable[TaskData], n_types: int) -> list[int]:
    """Return the types that any frame of the files has, in rising order."""
    samplers = [
        sampler for task in data for sampler in (task.training, task.validation) if sampler is not None
    ]
    types_by_source = {system.source: system.types for sampler in samplers for system in sampler.systems}
    used: set[int] = set()
    for source, types in types_by_source.items():
        used |= {int(types[kind]) for kind in source.examples() if kind < len(types) and types[kind] >= 0}
        if len(used) == n_types:
            break
    return sorted(used)


def check_labels(loss: Loss, sampler: Sampler, validation: Sequence[System], task: str) -> None:
    """Warn of the loss terms whose labels no frame has, and of the systems that lack the label of another.

    A run in which no frame has the labels of any term is refused.
    """
    chances = zip(sampler.systems, sampler.probabilities, strict=True)
    drawn = [system for system, chance in chances if chance > 0]
    whose = task_suffix(task)
    keys = {label.name: label.key for label in loss.labels}
    unlabelled = {
        term: " and ".join(sorted(map(keys.__getitem__, term.labels)))
        for term in loss.terms
        if not any(term.labels <= system.label_counts.keys() for system in drawn)
    }
    if len(unlabelled) == len(loss.terms):
        missing = " or ".join(dict.fromkeys(unlabelled.values()))
        raise UserError(f"There is nothing to learn from: no training frame{whose} has {missing}.")
    for term, labels in unlabelled.items():
        log.warning(of_task(task, f"loss.{term.key} has no effect: no training frame has {labels}."))
    needed = {label for term in loss.terms if term not in unlabelled for label in term.labels}
    # It is usual for a system to have only one of the two labels of a value.
    is_one_enough = needed <= VALUE_LABELS.keys() and all(
        system.n_frames in map(system.count, needed) for system in [*drawn, *validation]
    )
    for label in () if is_one_enough else sorted(needed, key=BIT.__getitem__):
        _name_unlabelled(label, keys[label], drawn, f"training systems{whose}")
        _name_unlabelled(label, keys[label], validation, f"validation systems{whose}")
    for term in loss.terms:
        for label, key in term.optional_labels.items():
            if key and not any(label in system.label_counts for system in drawn):
                log.warning(of_task(task, f"loss.{key} has no effect: no training frame has {label}."))


def _name_unlabelled(name: str, label: str, systems: Sequence[System], kind: str) -> None:
    """Warn of the systems in which some or all frames lack a label, which the data calls `label`."""
    missing = {system: count for system in systems if (count := system.count_lacking(name))}
    if not missing:
        return
    lines = [
        f"The loss has a term for {label}, but {len(missing)} of the {len(systems)} {kind} lack that label. "
        "These frames do not count in the term:"
    ]
    # Those with the most such frames come first, since a long list is cut.
    for system in sorted(missing, key=missing.__getitem__, reverse=True)[:_NAMED_SYSTEMS]:
        lines.append(f"  {system.name}: no {label} in {missing[system]} of {system.n_frames} frames")
    if len(missing) > _NAMED_SYSTEMS:
        lines.append(f"  and {len(missing) - _NAMED_SYSTEMS} more systems")
    log.warning("\n".join(lines))


def check_coverage(model: ModelConfig, stats: NeighborStats, *, inherited: bool) -> None:
    """Warn where the model and its training data do not fit each other. Refuse data without any value.

    Args:
        inherited: Whether the model has weights from before, and so a `sel` that cannot change.
    """
    if model.fitting_net.observable and stats.types and set(stats.types) <= set(model.atom_exclude_types):
        present = ", ".join(model.type_map[index] for index in stats.types)
        raise UserError(
            f"There is nothing to learn from: the training data has only {present}, and sel_type or "
            "atom_exclude_types gives those no value. Their numbers count through model.type_map from 0."
        )
    if not inherited:
        absent = [name for index, name in enumerate(model.type_map) if index not in stats.types]
        if stats.types and absent:
            log.warning(
                f"No training frame has {', '.join(absent)}. The model will know nothing about such atoms."
            )
        return
    for key, request in model.descriptor.neighbor_lists().items():
        if model.truncate_neighbors and stats.overflows(key, request.sel):
            log.warning(
                f"model.descriptor.{key} stays {request.sel}, and the data has up to {stats.largest[key]} "
                "neighbours. The surplus is dropped; model.truncate_neighbors: false would keep it."
            )


def check_geometry(systems: Sequence[System], model: ModelConfig) -> None:
    """Refuse now what building the graphs of small data would refuse later."""
    if work_of(systems) > SAMPLED_WORK:
        return
    for system in systems:
        for frame in system.all_frames():
            find_edges(frame.structure, model.cutoff)


def count_neighbors(stats: NeighborStats, systems: Sequence[System], model: ModelConfig) -> bool:
    """Add every frame to `stats` or, of large data, a sample and the densest frames.

    Return whether it was every frame.
    """
    start = time.perf_counter()
    counts_all = work_of(systems) <= SAMPLED_WORK + DENSEST_WORK
    scope = "" if counts_all else " in a sample and in the densest frames"
    log.info(f"Counting neighbours{scope} (--skip-neighbor-stat skips this).")
    _add_sample(stats, systems, model, SAMPLED_WORK + DENSEST_WORK if counts_all else SAMPLED_WORK)
    if not counts_all:
        lists = model.descriptor.neighbor_lists()
        for number, index in densest_frames(systems, list(lists.values()), DENSEST_WORK):
            (frame,) = systems[number].frames([index])
            count_structure(stats, frame.structure, model)
    counts = ", ".join(
        f"{most} for {key}" if model.has_capacity else str(sum(most)) for key, most in stats.largest.items()
    )
    shortest = "" if stats.shortest is None else f"; shortest distance {stats.shortest:.3f} Å"
    log.info(f"Most neighbours: {counts}{shortest} ({time.perf_counter() - start:.1f} s).")
    return counts_all


def count_neighbors_quickly(stats: NeighborStats, systems: Sequence[System], model: ModelConfig) -> bool:
    """Add a small sample to `stats`, and log nothing. Return whether it was every frame."""
    with suppress(UserError):  # a faulty frame is refused when training reads it
        _add_sample(stats, systems, model, _QUICK_SAMPLE)
        return work_of(systems) <= _QUICK_SAMPLE
    return False


def _add_sample(stats: NeighborStats, systems: Sequence[System], model: ModelConfig, budget: int) -> None:
    # The seed is fixed, so that models which differ only in their seeds get the same `sel`.
    for portion in bounded_sample(systems, budget, np.random.default_rng(0)):
        for frame in portion.frames:
            count_structure(stats, frame.structure, model)


def count_structure(
    stats: NeighborStats, structure: Structure, model: ModelConfig, edges: Edges | None = None
) -> None:
    """Add to `stats` all that a model needs to know of the neighbours in one structure."""
    if edges is None:
        edges = find_edges(structure, model.cutoff)
    stats.add(structure, model.descriptor.neighbor_lists(), len(model.type_map), edges)
    if model.repulsive_core:
        stats.add_proximity(structure, edges, model.type_map, model.cutoff)


def total_steps(plan: Plan, lengths: Mapping[str, int]) -> int:
    """Return the length of a run, from the steps that each of its tasks asks for.

    A number of steps is the whole run's, whereas epochs are each task's own and add up.
    """
    if plan.common.training.numb_epoch is None:
        return next(iter(lengths.values()))
    return sum(lengths.values())


def task_steps(config: Input, data: TaskData, batches_per_step: int) -> int:
    """Return the number of steps that a task asks for."""
    if config.training.numb_minutes is not None:
        return config.learning_rate.warmup_steps + _FIRST_GUESS_OF_STEPS
    epochs = config.training.numb_epoch
    if epochs is None:
        return config.training.numb_steps or 0
    return math.ceil(data.training.steps_for_epochs(epochs) / batches_per_step)
