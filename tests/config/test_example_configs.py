"""The inputs that we ship."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from inputs import dptrain_command, load_input, parse_input
from paths import ROOT

EXAMPLE = ROOT / "examples/water"


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("configs/*")), EXAMPLE / "input.yaml"], ids=lambda path: path.name
)
@pytest.mark.slow
def test_a_shipped_input_trains_and_freezes(path, scratch):
    checked, notes = load_input(path)
    assert notes == []
    assert parse_input(checked.model_dump(mode="json"), "out.json") == (checked, [])
    config = yaml.safe_load(path.read_text())
    config["learning_rate"]["warmup_steps"] = 0
    config["training"].pop("validation_fraction", None)
    config["training"] |= {"numb_steps": 2, "disp_freq": 1, "enable_compile": False}
    for key, part in (("training_data", "train"), ("validation_data", "valid")):
        config["training"][key] = {"systems": str(EXAMPLE / "data" / part / "cluster_04"), "batch_size": 1}
    Path("input.yaml").write_text(yaml.safe_dump(config))

    dptrain_command("train", "input.yaml")
    names = Path("lcurve.out").read_text().splitlines()[0].split()[1:]
    has_labels = ["_v_" not in name for name in names]  # clusters have no virial
    assert np.isfinite(np.loadtxt("lcurve.out")[:, has_labels]).all()
    # DeePMD-kit refuses a model with a core, and `freeze` says so.
    assert ("Warning" in dptrain_command("freeze")) == checked.model.repulsive_core
