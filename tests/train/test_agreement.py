"""The message that the ranks send a step ahead, on two real processes."""

import sys

import pytest
from inputs import whole_input
from processes import assert_ends, folder_with, ranks

from dptrain.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.slow

PROGRAM = """
import itertools, os, signal, time
from pathlib import Path
from dptrain.cli.main import main
from dptrain.errors import UserError
from dptrain.train import validation
from dptrain.train.loader import Loader
from dptrain.train.run import Run
from dptrain.train.setup import compilation

rank = int(os.environ["SLURM_PROCID"])

def wrapping(owner):
    def install(wrapper):
        original = getattr(owner, wrapper.__name__)
        setattr(owner, wrapper.__name__, lambda *arguments: wrapper(original, *arguments))
    return install

{changes}
main(["train", "input.json"])
"""

LATE_RANK_THAT_TUNES_ALONE = """
compilation.most_points = lambda *_: 128

@wrapping(Run)
def next_batches(original, run, requests):
    while rank == 1 and run.step == 2 and not Path("begun-0-2").exists():
        time.sleep(0.01)
    step_input = original(run, requests)
    Path(f"begun-{rank}-{run.step}").write_text(repr(run.table.state_dict()))
    if rank == 1 and run.step == 5:
        run.table.tail = 0.0
    return step_input

@wrapping(validation)
def evaluate(original, *arguments):
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)
    return original(*arguments)
"""

SEVENTH_STEP_UNREADABLE = """
calls = itertools.count(1)

def fail():
    raise UserError("A file is gone.")

@wrapping(Loader)
def next_step(original, loader):
    pending = original(loader)
    return pending._replace(read=fail) if rank == 1 and next(calls) == 7 else pending
"""


def command(changes):
    return [sys.executable, "-c", PROGRAM.format(changes=changes)]


def test_no_rank_waits_to_begin_a_step_and_all_decide_alike(systems):
    """Rank 1 asks for step 3 only once rank 0 has begun it. Later it tunes alone, and is signalled."""
    config = whole_input(systems, save_freq=100)
    config["validating"] = {"full_validation": True, "validation_freq": 8}
    folder = folder_with(config, "run")
    with ranks(folder, command=command(LATE_RANK_THAT_TUNES_ALONE)) as both:
        assert_ends(both, 75)

    tables = [[(folder / f"begun-{rank}-{step}").read_text() for step in range(9)] for rank in (0, 1)]
    assert tables[0] == tables[1]
    assert tables[0][6] != tables[0][5]
    checkpoint = read_checkpoint(folder / "model.ckpt.pt")
    assert repr(checkpoint.run["table"]) == tables[0][8]
    # The validation is still due, so no step may have passed it.
    assert (checkpoint.steps, checkpoint.run["judge"]["step"]) == (8, 0)


def test_a_batch_that_one_rank_cannot_read_ends_both_only_when_its_step_comes(systems):
    folder = folder_with(whole_input(systems, save_freq=100), "run")
    with ranks(folder, command=command(SEVENTH_STEP_UNREADABLE)) as both:
        assert_ends(both, 1)
        assert all("A file is gone." in rank.output() for rank in both)
    checkpoint = read_checkpoint(folder / "model.ckpt.pt")
    assert (checkpoint.steps, checkpoint.run["turns"]) == (6, 7)
