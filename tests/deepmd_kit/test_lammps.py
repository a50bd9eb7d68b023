"""The LAMMPS example, where DeePMD-kit's `dp` and `lmp` are on the PATH."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from models import random_model

from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats

EXAMPLE = Path(__file__).parents[2] / "examples/lammps"


@pytest.mark.skipif(not (shutil.which("dp") and shutil.which("lmp")), reason="needs dp and lmp")
def test_lammps_gives_our_forces_and_runs(scratch):
    model = random_model("se_e2_a", descriptor={"sel": [20, 40, 2]})
    write_dp(Path("model.dp"), StoredModel(model, NeighborStats(), "a test", 0))
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [EXAMPLE / "run.sh", "model.dp", "-var", "steps", "20"]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    largest, error = map(float, re.search(r"up to (\S+) eV/Å, are dptrain's to (\S+)", done.stdout).groups())
    assert largest > 0.005 and error < 1e-6
    assert Path("trajectory.dump").read_text().count("TIMESTEP") == 2
