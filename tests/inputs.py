"""Whole inputs for tests, with data that they write themselves."""

import json
import os
import signal
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from models import TYPE_MAP, VALUES, model_section, random_model, random_structure
from systems import write_system

from dptrain.cli.main import main
from dptrain.config.load import load_plan, parse_plan
from dptrain.formats.any_model import read_model
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats


def write_labelled(path, n_atoms, n_frames, *, periodic, labels=("energy", "force", "virial"), **keys):
    """A system of rattled copies of one structure. Its labels are random numbers."""
    rng, structure = (
        np.random.default_rng(n_atoms),
        random_structure(n_atoms, periodic=periodic, seed=n_atoms),
    )
    shapes = {"energy": (), "force": (n_atoms, 3), "virial": (9,), "fparam": (2,), "aparam": (n_atoms, 1)}
    for name, shape in (("dipole", (3,)), ("polarizability", (9,)), ("dos", (5,)), ("gap", (2,))):
        shapes |= {name: shape, f"atom_{name}": (n_atoms, *shape)}
    arrays = {name: rng.normal(size=(n_frames, *shapes.get(name, (n_atoms,)))) for name in labels}
    if "atom_pref" in arrays:
        arrays["atom_pref"] = np.abs(arrays["atom_pref"])
    if "energy" in arrays:
        arrays["energy"] -= 5.0 * (structure.atype + 1).sum()
    coord = structure.coord + rng.normal(0, 0.1, (n_frames, n_atoms, 3))
    return str(
        write_system(
            path, atype=structure.atype, coord=coord, box=structure.box, type_map=TYPE_MAP, **arrays, **keys
        )
    )


def mixed_systems(folder, **keys):
    """Cells and clusters of different sizes."""
    shapes = [(20, 5, True), (5, 9, False), (8, 6, True), (11, 4, False)]
    return [
        write_labelled(Path(folder, f"s{n}"), n, frames, periodic=cell, **keys) for n, frames, cell in shapes
    ]


def whole_input(systems, model=None, **training):
    return {
        "model": model or model_section("se_e2_a"),
        "learning_rate": {"start_lr": 1e-2, "stop_lr": 1e-4, "decay_steps": 3},
        "loss": {"start_pref_v": 0.1, "limit_pref_v": 1},
        "training": {
            "training_data": {"systems": systems, "batch_size": "auto:16"},
            "validation_data": {"systems": systems[:2], "batch_size": 2, "numb_btch": 2},
            "numb_steps": 12,
            "disp_freq": 2,
            "save_freq": 4,
            "seed": 3,
            "enable_compile": False,
            **training,
        },
    }


def value_input(folder, kind, name="se_e2_a", fitting=None, loss=None, labels=None, **model_keys):
    """An input for one of `VALUES`, whose data has the labels of frames and of atoms."""
    own_fitting, own_loss = VALUES[kind]
    key = {"polar": "polarizability", "property": "gap"}.get(kind, kind)
    systems = mixed_systems(folder, labels=labels or (key, f"atom_{key}"))
    model = model_section(name, fitting=own_fitting | (fitting or {}), **model_keys)
    return whole_input(systems, model) | {"loss": own_loss | (loss or {})}


def multi_task_input(data, model, *, share_fitting=False, **training):
    """A task for each name in `data`, on its systems, with the `model` section's descriptor in common."""
    config = whole_input([], model, **training)
    shared = {"types": model["type_map"], "trunk": model["descriptor"]}
    branch = {"type_map": "types", "descriptor": "trunk", "fitting_net": model["fitting_net"]}
    if share_fitting:
        shared["net"], branch["fitting_net"] = model["fitting_net"] | {"dim_case_embd": len(data)}, "net"
    config["model"] = {"shared_dict": shared, "model_dict": {name: dict(branch) for name in data}}
    loss, sections = (
        config.pop("loss"),
        {key: config["training"].pop(key) for key in ("training_data", "validation_data")},
    )
    config["loss_dict"] = {name: dict(loss) for name in data}
    config["training"]["data_dict"] = {
        name: {key: section | {"systems": systems} for key, section in sections.items()}
        for name, systems in data.items()
    }
    return config


def load_input(path):
    """The only task of an input, and the notes on it."""
    plan, notes = load_plan(path)
    return plan.tasks[""], notes


def parse_input(raw, source):
    plan, notes = parse_plan(raw, source)
    return plan.tasks[""], notes


def save_model(path="frozen_model.dp", name="se_e2_a", **options):
    write_dp(Path(path), StoredModel(random_model(name, **options), NeighborStats(), "a test", 0))
    return path


def dptrain_command(*arguments, status=0):
    """Run the command in this process, and return all that it printed."""
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def train(config, *arguments, status=0):
    """Train in the current folder."""
    Path("input.json").write_text(json.dumps(config))
    return dptrain_command("train", "input.json", *arguments, status=status)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def weights(path="model.ckpt.pt", head=None):
    return read_model(Path(path), head).model.state_dict()


def enter(folder):
    Path(folder).mkdir()
    os.chdir(folder)


def assert_same_run(folder, other):
    """The same learning curve and final weights, bit for bit."""
    assert Path(folder, "lcurve.out").read_text() == Path(other, "lcurve.out").read_text()
    ours, theirs = (read_checkpoint(Path(each, "model.ckpt.pt")).models for each in (folder, other))
    for name in ours.keys() | theirs.keys():
        torch.testing.assert_close(ours[name].state_dict(), theirs[name].state_dict(), rtol=0, atol=0)


def with_edits(config, edits):
    """A copy with new values at dotted paths; `...` removes a key."""
    config = deepcopy(config)
    for path, value in edits.items():
        *parents, key = path.split(".")
        table = config
        for parent in parents:
            table = table.setdefault(parent, {})
        if value is ...:
            del table[key]
        else:
            table[key] = deepcopy(value)
    return config
