"""Agreement with outputs of DeePMD-kit 3.2.0; see reference/README.md."""

import json

import numpy as np
import pytest
from paths import REFERENCE

import dptrain
from dptrain.config.load import parse_model
from dptrain.deploy.freeze import freeze

CASES = sorted(path.parent for path in REFERENCE.glob("*/model.dp"))
INPUTS = ("coord", "atype", "box", "fparam", "aparam", "charge_spin")
OUTPUTS = ("energy", "atom_energy", "force", "virial", "atom_virial", "descriptor")

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)


def assert_reproduces(model_path, case):
    model = dptrain.load(model_path)
    arrays = np.load(case / "expected.npz")
    structures = {key.partition(".")[0] for key in arrays}
    assert len(structures) == 4
    for name in structures:
        inputs = {key: arrays.get(f"{name}.{key}") for key in INPUTS}
        if f"{name}.value" in arrays:
            output = model.predict(**inputs, descriptor=True)
            for key in ("value", "atom_value", "descriptor"):
                expected = arrays[f"{name}.{key}"]
                actual = getattr(output, key).reshape(expected.shape)
                np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10, err_msg=f"{name}.{key}")
            continue
        detailed = model.predict(**inputs, atom_virial=True, descriptor=True)
        plain = model.predict(**inputs)
        for output, keys in ((detailed, OUTPUTS), (plain, OUTPUTS[:4])):
            for key in (key for key in keys if key in OUTPUTS[:4] or f"{name}.{key}" in arrays):
                actual = getattr(output, key)
                expected = arrays[f"{name}.{key}"]
                np.testing.assert_allclose(
                    actual, expected, rtol=0, atol=1e-10, err_msg=f"{name}.{key}", strict=True
                )


def test_outputs_match_deepmd(case):
    assert_reproduces(case / "model.dp", case)


def test_outputs_survive_writing_and_reading(case, tmp_path):
    freeze(case / "model.dp", tmp_path / "copy.dp")
    assert_reproduces(tmp_path / "copy.dp", case)


def test_the_input_builds_the_same_model_as_the_file(case):
    """Our defaults are DeePMD-kit's: it wrote the file from this input."""
    section = json.loads((case / "input.json").read_text())["model"]
    section.get("fitting_net", {}).pop("seed", None)  # No file holds it.
    from_input = parse_model(section | {"truncate_neighbors": True}, "input.json")
    assert dptrain.load(case / "model.dp").model.config == from_input
