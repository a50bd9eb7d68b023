"""Inputs. What is accepted must hold the values that were written, whichever syntax they came in."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import yaml

from dptrain.config.load import load_plan
from dptrain.errors import UserError
from fuzz import mutations

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
SAMPLES = [
    load_plan(path)[0].common.model_dump(mode="json", exclude_unset=brief)
    for path in sorted(CONFIGS.glob("*.yaml"))
    for brief in (True, False)
]
TASKS = {
    "model": {
        "shared_dict": {"types": ["O", "H"], "trunk": {"type": "dpa1", "sel": 20}},
        "model_dict": {
            name: {"type_map": "types", "descriptor": "trunk", "fitting_net": {}} for name in "ab"
        },
    },
    "learning_rate": {"start_lr": 0.01, "stop_lr": 0.001},
    "loss_dict": {"a": {"start_pref_e": 1}, "b": {}},
    "training": {
        "data_dict": {name: {"training_data": {"systems": [name]}} for name in "ab"},
        "model_prob": {"a": 1, "b": 2},
        "numb_steps": 10,
    },
}
OLD = {
    "model": {
        "type_map": ["O"],
        "descriptor": {"type": "se_a", "sel": [9]},
        "fitting_net": {"n_neuron": [4]},
    },
    "learning_rate": {"start_lr": 0.01, "decay_rate": 0.9, "decay_steps": 5},
    "training": {
        "systems": ["a"],
        "batch_size": [1],
        "stop_batch": 10,
        "warmup_steps": 2,
        "opt_type": "Adam",
    },
}
RUN = {
    "learning_rate": {"start_lr": 0.01},
    "training": {"training_data": {"systems": ["a"]}, "numb_steps": 9},
}
HYBRID = {"type": "hybrid", "list": [{"type": "se_e2_a", "sel": [4, 8]}, {"type": "dpa1", "sel": 20}]}
NETS = {"descriptor": {"type": "se_e3_tebd", "sel": 20}, "fitting_net": {}}
TABLE = {"type": "pairtab", "tab_file": "table.txt", "rcut": 8.0, "sel": 90}
OTHER_MODELS = [
    RUN | {"model": {"type_map": ["O", "H"]} | model} | loss
    for model, loss in [
        (
            {"descriptor": HYBRID, "fitting_net": {"type": "polar", "sel_type": [0], "scale": [1.0, 2.0]}},
            {"loss": {"type": "tensor", "pref": 1.0, "pref_atomic": 1.0}},
        ),
        (
            NETS | {"fitting_net": {"type": "property", "property_name": "gap"}},
            {"loss": {"type": "property", "metric": ["mae"]}},
        ),
        (NETS | {"use_srtab": "table.txt", "sw_rmin": 0.8, "sw_rmax": 1.0}, {}),
        ({"type": "linear_ener", "weights": [1.0, 0.5], "models": [NETS, TABLE]}, {}),
    ]
]
YAML_WORDS = [
    "&a ",
    "*a",
    "<<",
    "!!set ",
    "!!binary ",
    "!!omap ",
    "!!int ",
    "!!float ",
    "? ",
    "- ",
    "---\n",
    "~",
]
YAML_WORDS += ["1:30", "0100", ".inf", "2024-13-45", "=", '"\\ud800"', '"\\U99999999"', "%YAML 9.9\n"]


def sample(rng):
    return copy.deepcopy(rng.choice([*SAMPLES, TASKS, OLD, *OTHER_MODELS]))


def plan_or_none(path):
    with suppress(UserError):
        return load_plan(path)[0]


def assert_honoured(tree, plan):
    kept = plan.common.model_dump(mode="json")
    if "" not in plan.tasks:
        return
    for path in mutations.paths(tree):
        with suppress(LookupError, TypeError):  # an alias, or a key without effect
            given = mutations.at_path(tree, path)
            read = mutations.at_path(kept, path)
            if isinstance(given, int | float) and path[-1] != "decay_rate":  # which may become stop_lr
                assert read in (given, float(given)), (path, given, read)


def structure(rng, folder):
    tree = sample(rng)
    for _ in range(rng.choice([1, 1, 2])):
        mutations.of_tree(rng, tree)
    (folder / "input.json").write_text(json.dumps(tree))
    (folder / "input.yaml").write_text(yaml.safe_dump(tree))
    from_yaml = plan_or_none(folder / "input.yaml")
    plan, _ = load_plan(folder / "input.json")
    assert plan == from_yaml
    assert_honoured(tree, plan)


def json_text(rng, folder):
    path = folder / "input.json"
    path.write_bytes(mutations.of_text(rng, json.dumps(sample(rng), indent=1), ['"\\ud800"', "NaN"]))
    plan, _ = load_plan(path)
    assert_honoured(json.loads(path.read_bytes()), plan)


def yaml_text(rng, folder):
    text = yaml.safe_dump(sample(rng), default_flow_style=rng.choice([None, False]))
    path = folder / "in.yaml"
    if rng.random() < 0.03:  # aliases that stand for far more than the file holds
        leaf = rng.choice(["1", "x" * 50_000])
        width = rng.choice([2, 10, 300])
        levels = [f"_{n + 1}: &a{n + 1} [{f'*a{n}, ' * width}]" for n in range(rng.choice([2, 5, 25]))]
        path.write_text("\n".join([f"_0: &a0 {leaf}", *levels, text, f"other: *a{len(levels)}"]))
    else:
        path.write_bytes(mutations.of_text(rng, text, YAML_WORDS))
    plan, _ = load_plan(path)
    # Numbers must be the decimal ones that a reader of the text sees.
    tree = yaml.load(path.read_text(encoding="utf-8-sig"), yaml.BaseLoader)
    for place in list(mutations.paths(tree)):
        with suppress(ValueError, TypeError):
            word = mutations.at_path(tree, place)
            mutations.at_path(tree, place[:-1])[place[-1]] = int(word) if str(word).isdigit() else float(word)
    assert_honoured(tree, plan)
