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

DP = """#!/bin/sh
echo "$@" >> "$0.calls"
case "$1 $2" in
convert-backend*) cp "$2" "$3" ;;
"--pt compress") echo table > "$6"; if [ -e "$0.fails" ]; then echo "no table" >&2; exit 1; fi ;;
esac
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def dp(scratch, monkeypatch):
    """Stand in for `dp` by copying in place of converting; a `.dp` is recognised under any name."""
    (command := scratch / "bin/dp").parent.mkdir()
    command.write_text(DP)
    command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{command.parent}{os.pathsep}{os.environ['PATH']}")
    return command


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
