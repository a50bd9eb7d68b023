"""From a checked input to a run that is ready for its next step."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from dptrain.compile.force_field import check_options
from dptrain.config.input import Input
from dptrain.config.sel import resolve_sel
from dptrain.data.sampling import Sampler
from dptrain.files import replacing
from dptrain.formats.any_model import locate_model, read_model
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.formats.dp.model import deepmd_objection
from dptrain.graph.survey import Survey
from dptrain.model.device import choose_device, describe_device
from dptrain.model.potential import Potential
from dptrain.train.data import check_coverage, check_labels, open_data, survey_systems
from dptrain.train.inherit import inherit_model
from dptrain.train.learner import Learner
from dptrain.train.loss import Loss
from dptrain.train.memory import keep_freed_memory
from dptrain.train.run import Run
from dptrain.train.schedule import Schedule
from dptrain.train.statistics import set_statistics
from dptrain.train.store import CheckpointStore
from dptrain.train.warm_up import warm_up

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What the command line adds to an input."""

    restart: Path | None = None
    init_model: Path | None = None
    skip_neighbor_stat: bool = False
    output: Path = Path("out.json")


def train(config: Input, start: Start) -> None:
    keep_freed_memory()
    if start.restart is not None:
        start = replace(start, restart=locate_model(start.restart, first_suffix=".pt"))
    run = prepare(config, start)
    run.store.claim(start.restart, run.step)
    if start.restart is not None and run.step >= run.schedule.n_steps:
        log.info(f"The run is finished: {run.step} of {run.schedule.n_steps} steps are done.")
        return
    if run.step < run.schedule.n_steps:
        warm_up(run)
    with replacing(start.output) as scratch:
        scratch.write_text(json.dumps(run.config.model_dump(mode="json"), indent=2) + "\n", encoding="utf-8")
    run.finish()
    run.learner.engine.report()
    run.learner.table.report()


def prepare(config: Input, start: Start) -> Run:
    """Set up everything but compilation. Nothing is written."""
    check_options(config.training.compile_options)
    restart = start.restart
    checkpoint = None if restart is None else read_checkpoint(restart)
    step = 0 if checkpoint is None else checkpoint.stored.steps or 0
    store = CheckpointStore(config.training)

    training, validation = open_data(config)
    check_labels(Loss(config.loss), training)
    epochs = config.training.numb_epoch
    n_steps = config.training.numb_steps or 0 if epochs is None else training.steps_for_epochs(epochs)
    schedule = Schedule(config.learning_rate, n_steps)

    model, survey = None, Survey()
    if restart is not None and checkpoint is not None:
        model, survey = (
            inherit_model(config.model, checkpoint.stored.model, restart),
            checkpoint.stored.survey,
        )
    elif start.init_model is not None:
        model = inherit_model(config.model, read_model(start.init_model).model, start.init_model)
    if not start.skip_neighbor_stat:
        survey_systems(survey, training.systems, config.model)
    model = model or _fresh_model(config, training, None if start.skip_neighbor_stat else survey)
    check_coverage(model.config, survey, inherited=restart is not None or start.init_model is not None)
    if objection := deepmd_objection(model):
        log.warning(f"Only dptrain will be able to run this model, not DeePMD-kit: {objection}.")

    config = config.model_copy(update={"model": model.config})
    learner = Learner(model.to(choose_device()), config)
    count = sum(each.numel() for each in model.parameters())
    descriptor = config.model.descriptor
    log.info(f"Model: {descriptor.type}, {count:,} parameters, {descriptor.precision}.")
    log.info(f"Device: {describe_device(model.device)}.")
    run = Run(config, learner, schedule, training, validation, store, survey, not start.skip_neighbor_stat)
    if checkpoint is not None:
        log.info(f"Continuing from {restart}, at step {step} of {n_steps}.")
        run.restore(step, checkpoint.run)
    return run


def _fresh_model(config: Input, training: Sampler, survey: Survey | None) -> Potential:
    resolved, notes = resolve_sel(config.model, None if survey is None else survey.largest)
    for note in notes:
        log.info(f"{note}.")
    model = Potential(resolved)
    set_statistics(model, training.statistics_sample(resolved.data_stat_nbatch))
    return model
