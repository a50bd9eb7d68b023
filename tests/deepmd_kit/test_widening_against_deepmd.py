"""DeePMD-kit runs a widened model with the results of the one that was trained."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command
from models import TYPE_MAP
from systems import write_system
from widening import CELL, EXACT, crowded_model

from dptrain.deploy.predictor import Predictor
from dptrain.formats.dp.model import write_dp

DP = shutil.which("dp")
pytestmark = pytest.mark.skipif(DP is None, reason="needs DeePMD-kit's dp on the PATH")


def test_widened_models_give_the_trained_results(scratch):
    commands = []
    for number, options in enumerate(EXACT.values()):
        stored = crowded_model(*options)
        write_dp(Path("trained.dp"), stored)
        dptrain_command("convert", "trained.dp", f"{number}.dp")
        output = Predictor(stored.model).predict(CELL.coord[None], CELL.atype, CELL.box)
        labels = {"energy": output.energy, "force": output.force}
        write_system(
            f"data{number}",
            atype=CELL.atype,
            coord=CELL.coord[None],
            box=CELL.box,
            type_map=TYPE_MAP,
            **labels,
        )
        commands.append(["convert-backend", f"{number}.dp", f"{number}.pth"])
        commands.append(["--pt", "test", "-m", f"{number}.pth", "-s", f"data{number}", "-d", f"out{number}"])
    script = [Path(DP).resolve().with_name("python"), Path(__file__).with_name("many_commands.py")]
    done = subprocess.run([*script, json.dumps(commands)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for number, case in enumerate(EXACT):
        for quantity in "ef":
            ours, theirs = np.hsplit(np.loadtxt(f"out{number}.{quantity}.out", ndmin=2), 2)
            print(f"{case}, {quantity}: {np.abs(ours - theirs).max():.1e}")
            np.testing.assert_allclose(theirs, ours, rtol=1e-9, atol=1e-9, err_msg=case)
