"""The one value for how a job starts, and the origins that checkpoints record."""

from pathlib import Path

import pytest
from inputs import enter, train, whole_input

from dptrain.config.load import parse_plan
from dptrain.train.checkpoints import CheckpointManager
from dptrain.train.setup.resume import find_start
from dptrain.train.setup.start import Finetune, Fresh, InitModel, Origin, OriginMode, Resume, TrainFlags


def start_of(config, **flags):
    plan, _ = parse_plan(config, "input")
    return find_start(plan, TrainFlags(**flags), CheckpointManager(plan.common))


def test_the_flags_decide_the_start_until_the_folder_has_a_checkpoint(systems):
    config = whole_input(systems, numb_steps=1)
    train(config)
    earlier = Path("model.ckpt.pt").absolute()
    enter("next")
    assert start_of(config) == Fresh()
    assert isinstance(start_of(config, finetune=earlier), Finetune)
    assert isinstance(start_of(config, init_model=earlier), InitModel)
    restart = start_of(config, restart=earlier)
    assert isinstance(restart, Resume) and restart.is_restart and not restart.is_own

    train(config, "--init-model", earlier)
    rerun = start_of(config, init_model=earlier)
    assert isinstance(rerun, Resume) and rerun.is_own and not rerun.is_restart
    assert [origin.name for origin in rerun.origins] == [str(earlier)]


@pytest.mark.parametrize(
    ("stored", "mode"),
    [
        ([], OriginMode()),
        (["water"], OriginMode(branches=("water",))),
        (["--finetune", "", "RANDOM"], OriginMode(is_finetune=True, branches=("", "RANDOM"))),
    ],
)
def test_origins_are_stored_as_the_lists_of_earlier_releases(stored, mode):
    origin = Origin("old.pt", "12ab", mode)
    assert origin.to_stored() == ["old.pt", "12ab", *stored]
    assert Origin.from_stored(["old.pt", "12ab", *stored]) == origin
