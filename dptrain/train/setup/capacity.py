"""Looking ahead, before step 1, to whether `freeze` will be able to hand the model to DeePMD-kit.

DeePMD-kit drops the neighbours beyond `sel`, and dptrain trains on them all. So `freeze` widens a `sel` that
is too small for the training frames, and refuses a `.pth` or `.pb` where that would change the model.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from dptrain.config.input import Plan
from dptrain.config.multi_task import of_task
from dptrain.config.sel import replaced
from dptrain.formats.capacity import CannotWidenError, describe_overflow, with_room
from dptrain.formats.checkpoint import Checkpoint
from dptrain.model.widen import can_widen
from dptrain.train.datasets import TaskData, count_neighbors_quickly
from dptrain.train.setup.inherit import inherited_models
from dptrain.train.setup.start import Resume, Start, TrainFlags

log = logging.getLogger(__name__)


def check_capacities(
    plan: Plan,
    flags: TrainFlags,
    start: Start,
    first: Checkpoint,
    data: Mapping[str, TaskData],
    *,
    sets_truncation: bool,
) -> Checkpoint:
    """Warn of a refusal that is to come, or avoid it by returning models that truncate as DeePMD-kit does.

    Truncation is turned on for a new run that aims at a `.pth`, because a refusal would end an unattended
    loop such as DP-GEN's.

    Args:
        first: The state before the job's first step.
        sets_truncation: Whether the input has a value for `truncate_neighbors`, which then stays.
    """
    refusals = {}
    uncertain = set()
    for name, stored in first.branches.items():
        model = stored.model
        if model.config.truncate_neighbors:
            continue
        is_fully_counted = first.state["tasks"][name]["surveyed"]
        if not is_fully_counted and not can_widen(model):
            if flags.skip_neighbor_stat:
                systems = data[name].training.systems
                is_fully_counted = count_neighbors_quickly(stored.neighbor_stats, systems, model.config)
            if not is_fully_counted:
                uncertain.add(name)
        try:
            if with_room(stored) is not stored:
                line = f"{describe_overflow(stored)}. dptrain keeps them all, and `freeze` will make room."
                log.info(of_task(name, line))
        except CannotWidenError as error:
            refusals[name] = str(error)

    may_truncate = flags.for_deepmd and not sets_truncation and not isinstance(start, Resume)
    if may_truncate and (refusals or uncertain):
        for name, reason in refusals.items():
            log.warning(of_task(name, f"{reason}."))
        log.log(
            logging.WARNING if refusals else logging.INFO,
            "After --pt, this run drops any neighbours beyond sel, as DeePMD-kit does, so that the .pth will "
            "be the model that was trained. model.truncate_neighbors: false would keep them.",
        )
        return _with_truncation(plan, first)

    for name, reason in refusals.items():
        line = (
            f"{reason}. So `freeze` will refuse a .pth or .pb. If you need one, set "
            "model.truncate_neighbors: true, or train a new model with a larger sel."
        )
        log.warning(of_task(name, line))
    if uncertain - refusals.keys():
        log.log(
            logging.WARNING if flags.skip_neighbor_stat else logging.INFO,
            "The neighbours were not counted in every frame. If training meets more than sel has room for, "
            "`freeze` will refuse a .pth or .pb; a larger sel or model.truncate_neighbors: true avoids that.",
        )
    return first


def _with_truncation(plan: Plan, first: Checkpoint) -> Checkpoint:
    configs = {
        name: replaced(model.config, "truncate_neighbors", True) for name, model in first.models.items()
    }
    models = inherited_models(plan, configs, first.models)
    branches = {name: replace(stored, model=models[name]) for name, stored in first.branches.items()}
    return replace(first, branches=branches)
