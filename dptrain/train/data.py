"""The data of a run: opening it, and learning what the model has to be ready for."""

import hashlib
import logging
import time
from collections.abc import Sequence

from dptrain.config.data import DataConfig
from dptrain.config.input import Input
from dptrain.config.model import ModelConfig
from dptrain.data.exclude import without_frames
from dptrain.data.find import find_systems
from dptrain.data.sampling import Sampler
from dptrain.data.summary import describe
from dptrain.data.system import Needs, System
from dptrain.errors import UserError
from dptrain.graph.survey import Survey
from dptrain.train.loss import Loss

log = logging.getLogger(__name__)

_FRAMES_IN_MEMORY, _DIGESTED_SYSTEMS = 256, 64


def open_data(config: Input, seed: int) -> tuple[Sampler, Sampler | None]:
    """Return the samplers of the training and validation data, and log what they hold."""
    training, needs = config.training, Needs.of(config.model)

    def sampler(title: str, data: DataConfig, seed: int) -> Sampler:
        systems = without_frames(find_systems(data.systems, needs, data.rglob_patterns), data.exclude_frames)
        opened = Sampler(systems, data.batch_size, data.auto_prob, data.sys_probs, seed=seed)
        for line in describe(title, opened):
            log.info(line)
        return opened

    validation = training.validation_data
    return (
        sampler("Training data", training.training_data, seed),
        None if validation is None else sampler("Validation data", validation, seed + 1),
    )


def content_digest(systems: Sequence[System]) -> str:
    """Tells data that was labelled or made anew under the old names, from a few frames of a few systems."""
    digest = hashlib.sha256()
    for system in systems[:: 1 + len(systems) // _DIGESTED_SYSTEMS]:
        for frame in system.frames([0, system.n_frames // 2, system.n_frames - 1]):
            labels = (frame.labels[name] for name in sorted(frame.labels))
            for values in (frame.structure.coord, frame.structure.atype, *labels):
                digest.update(values.tobytes())
    return digest.hexdigest()


def check_labels(loss: Loss, sampler: Sampler) -> None:
    """Report the loss terms that no frame can feed, and refuse a run that has no other."""
    drawn = [system for system, p in zip(sampler.systems, sampler.probabilities, strict=True) if p > 0]
    starved = {
        term: " and ".join(sorted(loss.labels_of(term)))
        for term in loss.terms
        if not any(loss.labels_of(term) <= system.label_counts.keys() for system in drawn)
    }
    if len(starved) == len(loss.terms):
        raise UserError(
            f"There is nothing to learn from: no training frame has {' or '.join(starved.values())}."
        )
    for term, labels in starved.items():
        log.warning(f"loss.start_pref_{term} has no effect: no training frame has {labels}.")
    if loss.config.enable_atom_ener_coeff and not any(
        "atom_ener_coeff" in each.label_counts for each in drawn
    ):
        log.warning("loss.enable_atom_ener_coeff has no effect: no training frame has atom_ener_coeff.")


def check_coverage(model: ModelConfig, survey: Survey, *, inherited: bool) -> None:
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
        if survey.overflows(key, request.sel):
            outcome = "dptrain keeps them all, but DeePMD-kit will drop the surplus"
            if model.truncate_neighbors:
                outcome = "The surplus is dropped, as before; model.truncate_neighbors: false would keep it"
            log.warning(
                f"model.descriptor.{key} stays {request.sel}, and the data has up to {survey.largest[key]} "
                f"neighbours. {outcome}."
            )


def survey_systems(survey: Survey, systems: Sequence[System], model: ModelConfig) -> None:
    """Add every frame to the survey."""
    start, lists = time.perf_counter(), model.descriptor.neighbor_lists()
    log.info("Counting neighbours (--skip-neighbor-stat skips this).")
    for system in systems:
        for first in range(0, system.n_frames, _FRAMES_IN_MEMORY):
            for frame in system.frames(range(first, min(first + _FRAMES_IN_MEMORY, system.n_frames))):
                survey.add(frame.structure, lists, len(model.type_map))
    counts = ", ".join(f"{most} for {key}" for key, most in survey.largest.items())
    shortest = "" if survey.shortest is None else f"; shortest distance {survey.shortest:.3f} Å"
    log.info(f"Most neighbours: {counts}{shortest} ({time.perf_counter() - start:.1f} s).")
