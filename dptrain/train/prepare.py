"""Setting up a run on every rank, up to its compilation. Nothing is written."""

import logging
import math
import secrets
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from dptrain.config.input import Input
from dptrain.config.sel import resolve_sel
from dptrain.data.elements import with_type_map
from dptrain.data.groups import Position, order_state, resume_order
from dptrain.data.sampling import Sampler
from dptrain.formats.any_model import read_model
from dptrain.formats.checkpoint import Checkpoint, checkpoint_from_bytes, checkpoint_to_bytes
from dptrain.formats.dp.model import deepmd_objection
from dptrain.formats.stored import THIS_PROGRAM, StoredModel
from dptrain.graph.survey import Survey
from dptrain.model.device import describe_device
from dptrain.model.potential import Potential
from dptrain.train.averages import Averages
from dptrain.train.data import (
    check_coverage,
    check_geometry,
    check_labels,
    open_data,
    survey_systems,
)
from dptrain.train.feed import Feed
from dptrain.train.inherit import differing_keys, inherit_model
from dptrain.train.learner import Learner
from dptrain.train.lesson import make_lesson
from dptrain.train.loss import Loss
from dptrain.train.ranks import Ranks
from dptrain.train.resume import Beginning, Start, another_run
from dptrain.train.run import Run, default_lag
from dptrain.train.schedule import Schedule
from dptrain.train.statistics import set_statistics
from dptrain.train.tabulation import Tabulation

log = logging.getLogger(__name__)

_MOST_WORKERS = 4


def prepare(config: Input, start: Start, beginning: Beginning, ranks: Ranks) -> Run:
    """The leading rank, which alone knows the `beginning`, makes the first state for all."""
    per_step, first = ranks.size * config.training.accumulate_batches, None
    seed = ranks.collect(secrets.randbits(32) if config.training.seed is None else config.training.seed)[0]
    if not config.model.type_map:
        config = _with_inherited_types(config, start, beginning, ranks)
    with ranks.together():
        training, validation, digest = open_data(config, seed)
        config = _with_types(config, training.systems[0].needs.type_map)
        if ranks.leads:
            check_labels(Loss(config.loss), training)
            if validation is not None and beginning.checkpoint is None and not start.skip_neighbor_stat:
                check_geometry(validation.systems, config.model)
            make = _fresh if beginning.checkpoint is None else _resumed
            first = make(config, start, beginning, training, digest, per_step)
    if ranks.size > 1:
        first = checkpoint_from_bytes(ranks.share(checkpoint_to_bytes(first) if first else b""))
    assert first is not None
    model, state = first.stored.model.to(ranks.device), first.run
    config = config.model_copy(update={"model": model.config})

    learner = Learner(model, config, ranks)
    learner.optimizer.restore(state["optimizer"])
    learner.table = Tabulation(**state["table"])
    groups, same_order = resume_order(training, state["training_order"], per_step)
    if not same_order:
        log.info("The training data or its batch sizes have changed, so its order starts afresh.")
    if validation is not None:
        validation.restore(state["validation_order"])
    make_own = partial(make_lesson, model=model, loss=learner.loss, surveyed=not state["surveyed"])
    feed = Feed(groups, slice(ranks.job.rank, None, ranks.size), make_own, _workers(ranks))
    _describe(model, ranks, per_step)
    if config.training.enable_tf32 and ranks.device.type != "cuda":
        log.info("training.enable_tf32 has no effect on a CPU.")
    return Run(
        config,
        ranks,
        learner,
        Schedule(config.learning_rate, state["n_steps"]),
        training,
        validation,
        feed,
        first.stored.survey,
        facts={name: state[name] for name in ("origins", "data", "surveyed")},
        step=first.stored.steps or 0,
        recent=Averages(state["recent_errors"]),
        lag=default_lag(ranks.device),
    )


def _with_inherited_types(config: Input, start: Start, beginning: Beginning, ranks: Ranks) -> Input:
    """Fill in the `type_map` of the model that the run starts from, if there is one."""
    names: list[str] = []
    with ranks.together():
        if beginning.checkpoint is not None:
            names = beginning.checkpoint.stored.model.config.type_map
        elif ranks.leads and start.init_model is not None:
            names = read_model(start.init_model).model.config.type_map
    return _with_types(config, ranks.collect(names)[0])


def _with_types(config: Input, type_map: list[str]) -> Input:
    return config.model_copy(update={"model": with_type_map(config.model, type_map)})


def _fresh(
    config: Input, start: Start, beginning: Beginning, training: Sampler, digest: str, per_step: int
) -> Checkpoint:
    n_steps = _length(config, training, per_step)
    Schedule(config.learning_rate, n_steps)  # it may object, and should before the survey
    source, survey = start.init_model, Survey()
    model = None if source is None else inherit_model(config.model, read_model(source).model, source)
    surveyed = not start.skip_neighbor_stat and survey_systems(survey, training.systems, config.model)
    if model is None:
        resolved, notes = resolve_sel(config.model, None if start.skip_neighbor_stat else survey.largest)
        for note in notes:
            log.info(f"{note}.")
        model = Potential(resolved)
        set_statistics(model, training.statistics_sample(resolved.data_stat_nbatch))
    check_coverage(model.config, survey, inherited=source is not None)
    state = {
        "origins": beginning.origins,
        "data": digest,
        "surveyed": surveyed,
        "n_steps": n_steps,
        "optimizer": {},
        "table": asdict(Tabulation()),
        "training_order": order_state(training, Position(0, 0, per_step)),
        "validation_order": {},
        "recent_errors": {},
    }
    return Checkpoint(StoredModel(model, survey, THIS_PROGRAM, 0), state)


def _resumed(
    config: Input, start: Start, beginning: Beginning, training: Sampler, digest: str, per_step: int
) -> Checkpoint:
    path, checkpoint = beginning.path, beginning.checkpoint
    assert path is not None and checkpoint is not None
    state, step, survey = checkpoint.run, checkpoint.stored.steps or 0, checkpoint.stored.survey
    before = state["input"]["training"]
    same_order = state["training_order"]["data"] == training.state()["data"]
    same_files = state["data"] in (None, digest)
    same_data = same_order and same_files
    same_exclusions = (
        config.training.training_data.exclude_frames == before["training_data"]["exclude_frames"]
    )
    if start.restart is None and not (same_files and (same_order or not same_exclusions)):
        raise another_run(config, path, ["training.training_data.systems holds other frames than it did"])

    model = inherit_model(config.model, checkpoint.stored.model, path)
    n_steps = _length(config, training, per_step)
    epochs = config.training.numb_epoch
    if state["n_steps"] and epochs and before["numb_epoch"] and (same_data or start.restart is None):
        # Another number of ranks, or a few frames less, must not change the length of an epoch in mid-run.
        n_steps = math.ceil(round(state["n_steps"] * epochs / before["numb_epoch"], 6))
    surveyed = same_data and state["surveyed"]
    if step < n_steps:
        log.info(f"Continuing from {path}, at step {step} of {n_steps}.")
        _report_changes(config, state, step, n_steps, same_order=same_order)
        if not surveyed and not start.skip_neighbor_stat:
            surveyed = survey_systems(survey, training.systems, config.model)
        check_coverage(model.config, survey, inherited=True)
    state = state | {"origins": beginning.origins, "data": digest, "surveyed": surveyed, "n_steps": n_steps}
    return Checkpoint(StoredModel(model, survey, THIS_PROGRAM, step), state)


def _report_changes(
    config: Input, state: dict[str, Any], step: int, n_steps: int, *, same_order: bool
) -> None:
    before = state["input"]
    for name, section in config.model_dump(mode="json", exclude={"model"}).items():
        for line in differing_keys(section, before[name], name, ignored={"seed", "systems"}):
            log.info(f"{line}.")
    if same_order and config.training.seed != before["training"]["seed"]:
        log.info("training.seed has no effect: the batches go on in the order of the checkpoint.")
    if state["n_steps"] not in (None, n_steps):
        log.info(
            f"The schedule now spans {n_steps} steps in place of {state['n_steps']}, so the learning "
            f"rate goes on from {Schedule(config.learning_rate, n_steps)(step):.2e}. The loss follows it."
        )


def _length(config: Input, training: Sampler, per_step: int) -> int:
    epochs = config.training.numb_epoch
    if epochs is None:
        return config.training.numb_steps or 0
    return math.ceil(training.steps_for_epochs(epochs) / per_step)


def _workers(ranks: Ranks) -> int:
    """Threads for making lessons. On a CPU they would only take turns with the model's."""
    busy = torch.get_num_threads() if ranks.device.type == "cpu" else 1
    return min(_MOST_WORKERS, max(ranks.job.cores() - busy, ranks.device.type != "cpu"))


def _describe(model: Potential, ranks: Ranks, per_step: int) -> None:
    if objection := deepmd_objection(model):
        log.warning(f"Only dptrain will be able to run this model, not DeePMD-kit: {objection}.")
    count, descriptor = sum(each.numel() for each in model.parameters()), model.config.descriptor
    log.info(f"Model: {descriptor.type}, {count:,} parameters, {descriptor.precision}.")
    processes = f", in each of {ranks.size} processes" if ranks.size > 1 else ""
    batches = f" A step takes {per_step} batches." if per_step > 1 else ""
    log.info(f"Device: {describe_device(model.device)}{processes}.{batches}")
