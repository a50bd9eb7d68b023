"""Saying before step 1 whether `freeze` will be able to write the model for DeePMD-kit.

DeePMD-kit drops the neighbours beyond `sel`, and dptrain trains on them all. So `freeze` widens a `sel` that
is too small for the training frames, and refuses a `.pth` or `.pb` where that would change the model.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

from dptrain.config.multi_task import of_task
from dptrain.config.plan import Plan
from dptrain.config.sel import replaced
from dptrain.formats.capacity import CannotWidenError, describe_overflow, with_room
from dptrain.formats.checkpoint import Checkpoint
from dptrain.model.widen import can_widen
from dptrain.train.beginning.command import Start
from dptrain.train.beginning.inherit import inherited_models
from dptrain.train.data.coverage import glance_at_systems
from dptrain.train.data.opening import TaskData

log = logging.getLogger(__name__)


def settle_capacities(
    plan: Plan, start: Start, first: Checkpoint, data: Mapping[str, TaskData], *, may_cut: bool
) -> Checkpoint:
    """Warn of a refusal that is to come, or avoid it by training with DeePMD-kit's cut.

    Args:
        may_cut: Whether a `.pth` is the aim of a new run, whose input leaves `truncate_neighbors` open.
            It is then turned on unless the input's own `sel` is seen to be too small, which the user can
            mend. A refusal would otherwise end an unattended loop such as DP-GEN's.
    """
    refusals = {}
    uncertain = []
    for name, stored in first.branches.items():
        model = stored.model
        if model.config.truncate_neighbors:
            continue
        counted_all = first.run["tasks"][name]["surveyed"]
        if not counted_all and not can_widen(model):
            if start.skip_neighbor_stat:
                counted_all = glance_at_systems(stored.survey, data[name].training.systems, model.config)
            if not counted_all:
                uncertain.append(name)
        try:
            if with_room(stored) is not stored:
                line = f"{describe_overflow(stored)}. dptrain keeps them all, and `freeze` will make room."
                log.info(of_task(name, line))
        except CannotWidenError as error:
            refusals[name] = str(error)

    if may_cut and (start.source is not None if refusals else bool(uncertain)):
        for name, reason in refusals.items():
            log.warning(of_task(name, f"{reason}."))
        log.log(
            logging.WARNING if refusals else logging.INFO,
            "After --pt, this run drops any neighbours beyond sel, as DeePMD-kit does, so that the .pth will "
            "be the model that was trained. model.truncate_neighbors: false would keep them.",
        )
        return _with_cut_lists(plan, first)

    for name, reason in refusals.items():
        line = (
            f"{reason}. So `freeze` will refuse a .pth or .pb. If you need one, set "
            "model.truncate_neighbors: true, or train a new model with a larger sel."
        )
        log.warning(of_task(name, line))
    if set(uncertain) - refusals.keys():
        log.log(
            logging.WARNING if start.skip_neighbor_stat else logging.INFO,
            "The neighbours were not counted in every frame. If training meets more than sel has room for, "
            "`freeze` will refuse a .pth or .pb; a larger sel or model.truncate_neighbors: true avoids that.",
        )
    return first


def _with_cut_lists(plan: Plan, first: Checkpoint) -> Checkpoint:
    configs = {
        name: replaced(model.config, "truncate_neighbors", True) for name, model in first.models.items()
    }
    models = inherited_models(plan, configs, first.models)
    branches = {name: replace(stored, model=models[name]) for name, stored in first.branches.items()}
    return replace(first, branches=branches)
