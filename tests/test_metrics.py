"""`val.log`, the final table and `test` report the same errors, which are written out here with NumPy."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from inputs import dptrain_command, train, whole_input
from models import TYPE_MAP, model_section, random_structure
from systems import write_system

import dptrain

# The types of a frame, where -1 is padding; whether it has a cell; and its labels.
FRAMES = [
    ([0, 1, 1, 2, 1, 0], True, ("energy", "force", "virial")),
    ([1, -1, 0, 1, -1], True, ("energy", "virial")),
    ([1, 1, 1], False, ("energy", "force", "virial")),
    ([2, 0, 1, 0], False, ("force",)),
]


def write_frames():
    """Write each frame as a system, and return its structure and labels without the padding."""
    rng = np.random.default_rng(0)
    frames = []
    for number, (types, periodic, names) in enumerate(FRAMES):
        atype = np.array(types)
        structure = random_structure(len(atype), periodic=periodic, seed=number)
        shapes = {"energy": (1,), "force": (1, len(atype), 3), "virial": (1, 9)}
        labels = {name: rng.normal(size=shapes[name]) for name in names}
        write_system(
            f"valid/{number}",
            atype=[0] * len(atype),
            real_atom_types=[atype],
            coord=structure.coord[None],
            box=structure.box,
            type_map=TYPE_MAP,
            **labels,
        )
        real = atype >= 0
        if "force" in labels:
            labels["force"] = labels["force"][:, real]
        frames.append((structure.coord[real], atype[real], structure.box, labels))
    return frames


def expected_errors(model, frames):
    """Return the MAE and RMSE of energy per atom, force and virial per atom."""
    misses = {"energy": [], "force": [], "virial": []}
    for coord, atype, box, labels in frames:
        output = model.predict(coord, atype, box)
        for name, label in labels.items():
            if name != "virial" or box is not None:
                divisor = 1 if name == "force" else len(atype)
                misses[name].extend((np.ravel(getattr(output, name)) - label.ravel()) / divisor)
    return [
        value
        for errors in misses.values()
        for value in (np.abs(errors).mean(), np.mean(np.square(errors)) ** 0.5)
    ]


@pytest.mark.parametrize("excluded", [[], [1]])
def test_all_reports_follow_one_definition(systems, excluded):
    frames = write_frames()
    config = whole_input(systems, model_section("se_e2_a", atom_exclude_types=excluded), numb_steps=2)
    config["training"]["validation_data"] = {"systems": "valid"}
    config["validating"] = {"full_validation": True, "validation_metric": "V:MAE"}
    table = train(config).partition("Final errors")[2]
    expected = expected_errors(dptrain.load("model.ckpt.pt"), frames)

    assert np.loadtxt("val.log", ndmin=2)[-1, 1:] / 1000 == pytest.approx(expected, rel=1e-5)
    shown = re.search(r"validation +4 (.*)", table)[1].split()
    assert np.array(shown, float) / 1000 == pytest.approx(expected, rel=1e-3)
    dptrain_command("test", "-m", "model.ckpt.pt", "-s", "valid", "--json")
    total = json.loads(Path("test.json").read_text())["total"]
    keys = ("energy_per_atom", "force", "virial_per_atom")
    assert [total[key][mean] for key in keys for mean in ("mae", "rmse")] == pytest.approx(expected)


def test_virials_without_a_cell_cannot_be_the_metric(systems):
    config = whole_input(systems) | {"validating": {"full_validation": True, "validation_metric": "V:MAE"}}
    config["training"]["validation_data"]["systems"] = [systems[1]]
    assert "no validation frame has virial and a cell" in train(config, status=1)
