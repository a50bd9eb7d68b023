"""Reading an input from JSON and YAML files, sound and unsound."""

import json
from pathlib import Path

import pytest
from inputs import load_input

from dptrain.config.read import MAX_BYTES
from dptrain.errors import UserError

YAML = """\
_shared: &net {activation_function: gelu, seed: 1}
model:
  type_map: [N, No, Y, O]
  descriptor: {<<: *net, type: se_e2_a, seed: 2, resnet_dt: yes}
  fitting_net: *net
learning_rate: {start_lr: 1e-3, stop_lr: 1.0e-5}
training:
  _comment: once
  _comment: twice
  training_data: {systems: [001, 2024-05-06], exclude_frames: {001: [08, 010]}}
  numb_steps: 1e6
"""


def doubling(item: str) -> str:
    """Forty lines that stand for 2⁴⁰ values."""
    lines = [f"a{level}: &a{level} " + item.replace("*", f"*a{level - 1}") for level in range(1, 41)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


def test_yaml_keeps_names_and_reads_exponents(tmp_path: Path) -> None:
    path = tmp_path / "input.yaml"
    path.write_text(YAML)
    config, _ = load_input(path)
    assert config.model.type_map == ["N", "No", "Y", "O"]
    assert config.training.training_data.systems == ["001", "2024-05-06"]
    assert config.training.training_data.exclude_frames == {"001": [8, 10]}
    assert (config.learning_rate.start_lr, config.training.numb_steps) == (1e-3, 1_000_000)
    assert (config.model.descriptor.seed, config.model.fitting_net.seed) == (2, 1)


def test_files_from_windows_are_read(tmp_path: Path) -> None:
    yaml_path = tmp_path / "input.YML"
    json_path = tmp_path / "input.json"
    yaml_path.write_text(YAML, encoding="utf-8-sig", newline="\r\n")
    config, _ = load_input(yaml_path)
    text = json.dumps(config.model_dump(mode="json"), indent=1).replace("{", '{"_c": 1, "_c": 2,', 1)
    json_path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_input(json_path)[0] == config


UNSOUND = {
    "suffix.txt": ("{}", "must end in .json"),
    "comma.json": ('{\n"model": {},\n}', "remove the comma"),
    "comment.json": ('{\n// water\n"model": {}}', "line 2, column 1: invalid JSON: it has no comments"),
    "remark.json": ('{"model": {} # water\n}', "no comments"),
    "quotes.json": ("{“model”: {}}", "straight double quotes"),
    "python.json": ('{"model": True}', "write true"),
    "windows.json": ('{"model": "C:\\data"}', "backslash"),
    "point.json": ('{"model": 6.}', "digit on each side"),
    "open.json": ('{"model": {}', "ends too soon"),
    "list.json": ("[]", "must be a table"),
    "twice.json": ('{"loss": {"type": "ener", "type": "dos"}}', "loss.type is given more than once"),
    "infinite.json": ('{"loss": {"start_pref_f": 1e999}}', "loss.start_pref_f = Infinity"),
    "digits.json": ('{"model": ' + "9" * 5000 + "}", "digits"),
    "deep.json": ("[" * 100_000, "limit of 32 levels"),
    "less-deep.json": ("[" * 50 + "]" * 50, "limit of 32 levels"),
    "large.json": (" " * (MAX_BYTES + 1), "limit of 8 MiB"),
    "keys.json": (json.dumps({f"key{n}": n for n in range(50_000)}), "more"),
    "empty.yaml": ("", "the file is empty"),
    "copied.yaml": ("```yaml\nloss: {}\n```", "remove the lines with ```"),
    "tab.yaml": ("model:\n\ttype_map: []", "line 2 is indented with a tab"),
    "space.yaml": ("model:\n  type_map:\xa0O\n  descriptor: {}", "line 2 has the special space U+00A0"),
    "twice.yaml": ("loss: {}\nloss: {type: ener}", "loss is given more than once"),
    "nan.yaml": ("loss: {start_pref_f: .nan}", "must be a finite number"),
    "python.yaml": ("model: !!python/name:math.pi", "invalid YAML"),
    "tag.yaml": ("model: !!bool perhaps", "not a valid bool"),
    "bytes.yaml": ("model: !!binary aGk=", "must be a table"),
    "deep.yaml": ("[" * 100_000, "limit of 32 levels"),
    "cycle.yaml": ("model: &m [*m]", "contains itself"),
    "aliases.yaml": (doubling("[*, *]"), "limit of 200,000 values"),
    "long.yaml": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]", "limit of 8 MiB"),
    "minutes.yaml": ("training: {numb_steps: 1:30}", 'numb_steps = "1:30"'),
    "wide.yaml": ("model: {fitting_net: {neuron: [240, 240240]}}", "exceeds the limit of 65,536"),
    "layers.yaml": ("model: {descriptor: {type: dpa1, attn_layer: 1e6}}", "exceeds the limit of 256"),
    "ratio.yaml": ("model: {descriptor: {type: dpa1, sel: 'auto:110'}}", "up to 10"),
    "merges.yaml": (doubling("{<<: [*, *]}"), "limit of 200,000 values"),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("name", UNSOUND)
def test_unsound_file_gets_a_short_message(tmp_path: Path, name: str) -> None:
    text, words = UNSOUND[name]
    path = tmp_path / name
    path.write_text(text, encoding="utf-8")
    with pytest.raises(UserError) as error:
        load_input(path)
    message = str(error.value)
    assert message.startswith(str(path)) and len(message) < 3000
    assert words in message.removeprefix(str(path))


def test_unreadable_file_gets_a_message(tmp_path: Path) -> None:
    path = tmp_path / "input.json"
    with pytest.raises(UserError, match="cannot be read"):
        load_input(path)
    path.write_text("{}", encoding="utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        load_input(path)
