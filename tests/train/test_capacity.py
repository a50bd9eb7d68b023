"""Whether a run whose `sel` is too small for its data truncates its neighbour lists."""

import json
from pathlib import Path

import pytest
from inputs import dptrain_command, whole_input
from models import model_section

from dptrain.formats.any_model import read_model


@pytest.mark.parametrize(
    ("flags", "keys", "truncates"),
    [(["--pt"], {}, True), (["--pt"], {"truncate_neighbors": False}, False), ([], {}, False)],
)
def test_a_fresh_model_for_a_pth_truncates_unless_the_input_decides(systems, flags, keys, truncates):
    model = model_section("se_e2_a", descriptor={"sel": [2, 2, 2]}) | keys
    Path("input.json").write_text(json.dumps(whole_input(systems, model, numb_steps=1)))
    command = [*flags, "train", "input.json", "--skip-neighbor-stat"]
    output = dptrain_command(*command)
    assert read_model(Path("model.ckpt.pt")).model.config.truncate_neighbors == truncates
    assert ("drops any neighbours beyond sel" in output) == truncates
    assert ("`freeze` will refuse" in output) != truncates
    assert "is finished" in dptrain_command(*command)
