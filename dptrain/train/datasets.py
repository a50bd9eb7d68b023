"""Opening the data of a run, and looking at it before step 1."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from dptrain.config.data import DataConfig
from dptrain.config.input import Input, Plan
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import of_task
from dptrain.data.convention import Convention
from dptrain.data.datasets import Dataset, with_type_map_of
from dptrain.data.density import densest_frames
from dptrain.data.digest import digests_of
from dptrain.data.find import check_fit, check_values
from dptrain.data.sample import bounded_sample, work_of
from dptrain.data.sampling import Sampler, describe
from dptrain.data.source import BIT, OnFault, Source, refuse, reporting
from dptrain.data.stress import check_stresses
from dptrain.data.system import Needs, System
from dptrain.errors import UserError
from dptrain.graph.edges import find_edges
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Ints
from dptrain.train.loss import Loss

log = logging.getLogger(__name__)

# In the units of `data/sample.py`. The order of batches depends on it, and on the sample's fixed seed.
COUNTED = 100_000


def count_edges(systems: Sequence[System], rcut: float) -> Ints:
    """Return (frames,) counts, system after system: exact for small data, and else on the safe side.

    A frame outside the sample is given the most edges per atom that were seen in its system or, if none
    of that was seen, in any system that is as periodic.
    """
    counted, densest = {}, np.full(len(systems), -1.0)
    for number, indices, frames in bounded_sample(systems, COUNTED, np.random.default_rng(0)):
        for index, frame in zip(indices, frames, strict=True):
            counted[number, index] = edges = len(find_edges(frame.structure, rcut).center)
            densest[number] = max(densest[number], edges / len(frame.structure.atype))
    periodic = np.array([system.periodic for system in systems])
    for kind in (periodic, ~periodic):
        seen = densest[kind & (densest >= 0)]
        densest[kind & (densest < 0)] = seen.max() if len(seen) else densest.max()

    counts = []
    for system, per_atom in zip(systems, densest, strict=True):
        atoms = system.sizes().astype(np.int64)
        edges_each = per_atom if system.periodic else np.minimum(per_atom, atoms - 1)
        counts.append(np.ceil(atoms * edges_each).astype(np.int64))
    for (number, index), edges in counted.items():
        counts[number][index] = edges
    return np.concatenate(counts)


class TaskData(NamedTuple):
    """The samplers of a task, and a digest of its training files."""

    training: Sampler
    validation: Sampler | None
    digest: str


def open_systems(
    config: Input, report: OnFault = refuse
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


# The work that goes into counting neighbours in a sample before step 1, in the units of `data/sample.py`.
SURVEYED = 100_000
DENSEST = 400_000  # in data beyond the sum of the two, this much more goes to the densest frames
GLANCED = 20_000  # in place of both, with --skip-neighbor-stat
_NAMED_SYSTEMS = 20


def check_labels(loss: Loss, sampler: Sampler, validation: Sequence[System], task: str) -> None:
    """Report the loss terms that no frame can feed, and the systems that lack the label of another.

    A run in which no frame feeds any term is refused.
    """
    drawn = [system for system, p in zip(sampler.systems, sampler.probabilities, strict=True) if p > 0]
    starved = {
        term: " and ".join(sorted(loss.labels_of(term)))
        for term in loss.terms
        if not any(loss.labels_of(term) <= system.label_counts.keys() for system in drawn)
    }
    if len(starved) == len(loss.terms):
        raise UserError(
            f"There is nothing to learn from: no training frame{f' of {task}' * bool(task)} has "
            f"{' or '.join(starved.values())}."
        )
    for term, labels in starved.items():
        log.warning(of_task(task, f"loss.start_pref_{term} has no effect: no training frame has {labels}."))
    needed = {label for term in loss.terms if term not in starved for label in loss.labels_of(term)}
    whose = f" of {task}" if task else ""
    for label in sorted(needed, key=BIT.__getitem__):
        _name_unlabelled(label, drawn, f"training systems{whose}")
        _name_unlabelled(label, validation, f"validation systems{whose}")
    if loss.config.enable_atom_ener_coeff and not any(
        "atom_ener_coeff" in each.label_counts for each in drawn
    ):
        line = "loss.enable_atom_ener_coeff has no effect: no training frame has atom_ener_coeff."
        log.warning(of_task(task, line))


def _name_unlabelled(label: str, systems: Sequence[System], kind: str) -> None:
    """Warn of the systems in which some or all frames lack a label of the loss."""
    missing = {system: count for system in systems if (count := system.n_frames - system.count(label))}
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


def check_coverage(model: ModelConfig, survey: NeighborStats, *, inherited: bool) -> None:
    """Say where the model and its surveyed data do not fit each other."""
    if not inherited:
        if survey.types and (
            absent := [name for t, name in enumerate(model.type_map) if t not in survey.types]
        ):
            log.warning(
                f"No training frame has {', '.join(absent)}. The model will know nothing about such atoms."
            )
        return
    for key, request in model.descriptor.neighbor_lists().items():
        if model.truncate_neighbors and survey.overflows(key, request.sel):
            log.warning(
                f"model.descriptor.{key} stays {request.sel}, and the data has up to {survey.largest[key]} "
                "neighbours. The surplus is dropped, as before; model.truncate_neighbors: false would "
                "keep it."
            )


def check_geometry(systems: Sequence[System], model: ModelConfig) -> None:
    """Refuse now what building the graphs of small data would refuse later."""
    for system in systems if work_of(systems) <= SURVEYED else ():
        for frame in system.all_frames():
            find_edges(frame.structure, model.cutoff)


def survey_systems(survey: NeighborStats, systems: Sequence[System], model: ModelConfig) -> bool:
    """Add every frame to the survey or, of large data, a sample and the densest frames.

    Return whether it was every frame.
    """
    start = time.perf_counter()
    whole = work_of(systems) <= SURVEYED + DENSEST
    scope = "" if whole else " in a sample and in the densest frames"
    log.info(f"Counting neighbours{scope} (--skip-neighbor-stat skips this).")
    _add_sample(survey, systems, model, SURVEYED + DENSEST if whole else SURVEYED)
    if not whole:
        lists = model.descriptor.neighbor_lists()
        for number, index in densest_frames(systems, list(lists.values()), DENSEST):
            (frame,) = systems[number].frames([index])
            survey.add(frame.structure, lists, len(model.type_map))
    counts = ", ".join(f"{most} for {key}" for key, most in survey.largest.items())
    shortest = "" if survey.shortest is None else f"; shortest distance {survey.shortest:.3f} Å"
    log.info(f"Most neighbours: {counts}{shortest} ({time.perf_counter() - start:.1f} s).")
    return whole


def glance_at_systems(survey: NeighborStats, systems: Sequence[System], model: ModelConfig) -> bool:
    """Add a small sample to the survey, without a word. Return whether it was every frame."""
    with suppress(UserError):  # a faulty frame is refused when training reads it
        _add_sample(survey, systems, model, GLANCED)
        return work_of(systems) <= GLANCED
    return False


def _add_sample(survey: NeighborStats, systems: Sequence[System], model: ModelConfig, budget: int) -> None:
    lists = model.descriptor.neighbor_lists()
    # The seed is fixed, so that models which differ only in their seeds get the same `sel`.
    for portion in bounded_sample(systems, budget, np.random.default_rng(0)):
        for frame in portion.frames:
            survey.add(frame.structure, lists, len(model.type_map))


def total_steps(plan: Plan, lengths: Mapping[str, int | None]) -> int:
    """Epochs are each task's own, and steps are the run's."""
    steps = [each or 0 for each in lengths.values()]
    return steps[0] if plan.common.training.numb_epoch is None else sum(steps)


def task_steps(config: Input, data: TaskData, per_step: int) -> int:
    """Those that a task asks for, if each takes `per_step` batches."""
    epochs = config.training.numb_epoch
    if epochs is None:
        return config.training.numb_steps or 0
    return math.ceil(data.training.steps_for_epochs(epochs) / per_step)
