"""The generated reference page, and the JSON Schema for editors against dptrain's reading of an input."""

import json
import re
import runpy
from contextlib import suppress

import pytest
import yaml
from inputs import with_edits
from jsonschema import Draft7Validator
from paths import ROOT
from pydantic import TypeAdapter, ValidationError

from dptrain.config.load import parse_plan
from dptrain.config.read import read_file
from dptrain.config.section import all_sections
from dptrain.errors import UserError

SCHEMA = json.loads((ROOT / "docs/input.schema.json").read_text(encoding="utf-8"))
EXAMPLE = read_file(ROOT / "examples/water/input.yaml")


def complaints(config):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(config)]


def changed(changes):
    return with_edits(EXAMPLE, changes)


def test_the_schema_is_current_and_sound():
    render = runpy.run_path(str(ROOT / "scripts/input_schema.py"))["render"]
    assert json.loads(render()) == SCHEMA, "run scripts/input_schema.py"
    Draft7Validator.check_schema(SCHEMA)


def test_reference_page_is_current() -> None:
    script = runpy.run_path(str(ROOT / "scripts" / "input_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run scripts/input_reference.py"


def test_shipped_inputs_pass():
    paths = [*ROOT.glob("configs/*"), *ROOT.glob("examples/*/input.*")]
    assert len(paths) > 5
    for path in paths:
        assert complaints(read_file(path)) == [], path
    for path in ROOT.glob("tests/reference/*/input.json"):
        given = read_file(path)
        assert complaints(changed({"model": given.get("model", given)})) == [], path


def test_the_manuals_input_of_several_tasks_passes(tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)
    (tmp_path / "input.yaml").write_text(next(block for block in blocks if "model_dict" in block))
    config = read_file(tmp_path / "input.yaml")
    assert complaints(config) == []
    next(iter(config["model"]["model_dict"].values()))["fitting_net"] = {"nueron": [4]}
    assert "nueron" in complaints(config)[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"training.numb_steps": ..., "training.stop_batch": 1e6, "model.descriptor.type": "se_a"},
        {"model.fitting_net.neuron": ..., "model.fitting_net.n_neuron": [8]},
        {"_comment": "a", "loss._comment1": 2, "training.training_data.exclude_frames": {"_why": "b"}},
        {"model.descriptor": {"type": "se_atten", "sel": [4, 8], "stripped_type_embedding": True}},
        {"learning_rate.warmup_steps": ..., "training.warmup_steps": 5, "training.opt_type": "AdamW"},
        {"training.training_data": ..., "training.systems": "data", "training.batch_size": 2},
        {"training.stat_file": "stat.hdf5", "model.spin": None, "model.type": "standard"},
    ],
    ids=["aliases", "more aliases", "comments", "folded", "moved", "version 1", "foreign"],
)
def test_other_spellings_pass_both(changes):
    parse_plan(config := changed(changes), "test")
    assert complaints(config) == []


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model.descriptor.rcutt", 5),
        ("model.descriptor.attn_layer", 2),
        ("model.descriptor.type", "se_a_mask"),
        ("model.descriptor.rcut", -1),
        ("model.spin", {"use_spin": [True]}),
        ("training.numb_steps", 1.5),
        ("training.disp_freq", 0),
        ("training.validation_data.batch_size", "auto:"),
        ("learning_rate", ...),
    ],
)
def test_mistakes_fail_both(path, value):
    with pytest.raises(UserError):
        parse_plan(config := changed({path: value}), "test")
    assert len(complaints(config)) == 1


def test_every_key_passes_each_value_that_its_validators_take():
    """A new validator that widens a key needs a line in the script's `CONVERTED_VALUES`."""
    probes = yaml.safe_load('[null, true, 0, 2, 2.0, 0.5, default, auto, "f:mae", TANH, [], [1, 2], [a], {}]')
    tried = 0
    for section in all_sections():
        keys = SCHEMA["definitions"].get(section.__name__, {"properties": {}})["properties"]
        for name in keys.keys() & section.model_fields.keys():
            adapter = TypeAdapter(section.model_fields[name].rebuild_annotation())
            validator = Draft7Validator(keys[name] | {"definitions": SCHEMA["definitions"]})
            for value in probes:
                with suppress(ValidationError):
                    adapter.validate_python(value, strict=True)
                    assert validator.is_valid(value), (section.__name__, name, value)
                    tried += 1
    assert tried > 500
