import os

# Test processes run side by side. Threads that spin while they wait would take the others' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from dptrain.compile.options import use_lasting_cache

use_lasting_cache()

# tests/test_mock_gpu.py runs some of these on the mock GPU.
collect_ignore = [] if torch.cuda.is_available() else ["gpu"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def dp_is_found(monkeypatch):
    """Lets a test reach the refusals that follow the search for `dp`, on a machine without it."""
    monkeypatch.setattr("dptrain.formats.deepmd.find_dp", lambda suffix: None)


@pytest.fixture
def systems(scratch):
    from inputs import mixed_systems

    return mixed_systems(scratch / "data")


@pytest.fixture
def in_step(monkeypatch):
    """A dict of functions by step number. Each is called once, at the start of that step."""
    from dptrain.train.step import TrainStep

    actions = {}
    original = TrainStep.__call__

    def call(self, batches, total_counts, lr, step):
        actions.pop(step + 1, lambda: None)()
        return original(self, batches, total_counts, lr, step)

    monkeypatch.setattr(TrainStep, "__call__", call)
    return actions
