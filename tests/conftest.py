import os

# Test processes run side by side. Threads that spin while they wait would take the others' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest

from dptrain.compile.options import use_lasting_cache

use_lasting_cache()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def systems(scratch):
    from inputs import mixed_systems

    return mixed_systems(scratch / "data")


@pytest.fixture
def in_step(monkeypatch):
    """Have something happen at the start of a step, once."""
    from dptrain.train import step as learner

    actions, original = {}, learner.TrainStep.step

    def step(self, lessons, totals, rate, number):
        actions.pop(number + 1, lambda: None)()
        return original(self, lessons, totals, rate, number)

    monkeypatch.setattr(learner.TrainStep, "step", step)
    return actions
