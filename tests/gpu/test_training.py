"""Training on a GPU: against the CPU, compiled against eager, replayed against plain, and resumed."""

import json
import os
from itertools import pairwise
from pathlib import Path
from unittest import mock

import mockgpu
import pytest
import torch
from inputs import enter, terminate, train, weights, whole_input, write_labelled
from models import VALUES, linear_section, model_section, random_structure, switched_section
from torch.testing import assert_close

from dptrain.compile.objective import CompiledObjective
from dptrain.data.system import Frame
from dptrain.graph.graph import SIZES
from dptrain.model.objective import Objective
from dptrain.train.replay import Replay
from dptrain.train.setup import compilation

# The descriptors of the models that have a value or a pair table.
OTHERS = {"polar": "dpa1_plain", "property": "se_e3_tebd", "switched": "se_e3", "linear": "dpa1_plain"}

pytestmark = pytest.mark.parametrize(
    "name",
    [
        "se_e2_a",
        "se_e2_r",
        "dpa1_plain",
        "dpa1_attention",
        "dpa2",
        "dpa3",
        "dpa4_preset",
        "dpa4c_plain",
        *OTHERS,
    ],
)

TABULATED = ("se_e2_a", "dpa1_plain", "dpa4c_plain", "linear")
N_STEPS = 8


def section_of(name):
    if name not in OTHERS:
        return model_section(name)
    if name in VALUES:
        return model_section(OTHERS[name], fitting=VALUES[name][0], atom_exclude_types=[1])
    section = (switched_section if name == "switched" else linear_section)(OTHERS[name])
    return json.loads(json.dumps(section).replace("table.txt", str(Path("table.txt").absolute())))


@pytest.fixture
def config(scratch, name, monkeypatch):
    """An input of which no step but the first and the last logs or saves."""
    if name in TABULATED:  # on so few edges, a table would not pay
        monkeypatch.setattr(compilation, "most_points", lambda model, edges: max(SIZES))
    # The edges of few atoms vary enough to give two shapes, and these steps are too few to capture both.
    n_frames = 2 if name == "polar" else 6
    labels = {"polar": ("polarizability", "atom_polarizability"), "property": ("gap",)}
    systems = [
        write_labelled(
            scratch / "data",
            8,
            n_frames,
            periodic=True,
            labels=labels.get(name, ("energy", "force", "virial")),
        )
    ]
    steps = {"numb_steps": N_STEPS, "disp_freq": 100, "save_freq": 100}
    config = whole_input(systems, section_of(name), enable_compile=True, **steps)
    if name in VALUES:
        config["loss"] = VALUES[name][1]
    del config["training"]["validation_data"]
    config["training"]["enable_tf32"] = False  # DPA4 has it by default, and Muon magnifies its rounding
    return config


def trained(folder, config, status=0, **keys):
    """Train in a new folder, and return the final weights."""
    enter(folder)
    output = train(config | {"training": config["training"] | keys}, status=status)
    assert "which is slower" not in output and "fails a guard" not in output, output
    os.chdir("..")
    return weights(Path(folder, "model.ckpt.pt"))


def on_cpu(config):
    with mock.patch("torch.cuda.device_count", return_value=0):
        return trained("cpu", config, enable_compile=False)


def assert_same_weights(actual, expected, tolerance=1e-6):
    """The steps move the weights by about 1e-2. Adam magnifies the rounding of gradients near zero."""
    assert_close(actual, expected, rtol=0, atol=tolerance)


def calls_of(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def counts_of_steps(in_step):
    """Return a function that lists what each step from the second to the last but one asked of the mock."""
    marks = []
    for step in range(2, N_STEPS + 1):
        in_step[step] = lambda: marks.append(mockgpu.counts())
    return lambda: [after - before for before, after in pairwise(marks)]


def test_eager_training_equals_the_cpu(config):
    assert_same_weights(trained("gpu", config, enable_compile=False), on_cpu(config))


@pytest.mark.parametrize("optimizer", ["Adam", "HybridMuon"])
def test_compiled_training_equals_the_cpu_and_never_waits(config, optimizer, in_step):
    config["optimizer"] = {"type": optimizer}
    expected = on_cpu(config)
    steps = counts_of_steps(in_step) if mockgpu.MODE else None
    tolerance = 1e-6 if optimizer == "Adam" else 2e-4  # Muon iterates in float32
    assert_same_weights(trained("gpu", config, enable_cuda_graphs=False), expected, tolerance)
    if steps is not None:
        ordinary = steps()[-1]
        print(ordinary)
        assert ordinary.syncs == 0 and ordinary.graph_launches == 0
        assert ordinary.to_device <= 3
        assert ordinary.outside <= 20 < ordinary.launches


def test_replayed_training_equals_plain_training(config, in_step):
    expected = trained("plain", config, enable_cuda_graphs=False)
    steps = counts_of_steps(in_step) if mockgpu.MODE else None
    with calls_of(Replay, "__call__") as calls:
        assert_same_weights(trained("replayed", config), expected)
    replayers = {call.args[0] for call in calls.call_args_list}
    assert len(replayers) >= 2 and all(replayer.replays for replayer in replayers)  # gradient and update
    if steps is not None:
        ordinary = steps()[-1]
        print(ordinary)
        assert ordinary.graph_launches >= 2 and ordinary.launches <= 20 and ordinary.syncs == 0


def test_a_validation_that_runs_out_of_memory_takes_that_of_the_graphs(config, in_step, monkeypatch):
    expected = trained("plain", config, enable_cuda_graphs=False)
    keys = {"validation_data": config["training"]["training_data"], "disp_freq": 6}
    errors = []
    in_step[6] = lambda: errors.append(torch.OutOfMemoryError("CUDA out of memory"))
    for owner in (Objective, CompiledObjective):

        def evaluate(*arguments, original=owner.evaluate):
            if errors:
                raise errors.pop()
            return original(*arguments)

        monkeypatch.setattr(owner, "evaluate", evaluate)
    output = train(config | {"training": config["training"] | keys})
    assert "other work needs their memory" in output
    assert_same_weights(weights(), expected)


def test_a_stopped_run_resumes(config, in_step):
    expected = trained("whole", config)
    in_step[5] = terminate
    stopped = trained("stopped", config, status=75)
    assert any(not torch.equal(stopped[key], expected[key]) for key in expected)
    os.chdir("stopped")
    train(config)
    assert_same_weights(weights(), expected)


def test_no_guard_fails_from_2_atoms_to_30_000(config):
    """Only the guards are asked, since the mock could not afford to compute the largest."""
    with calls_of(CompiledObjective, "__init__") as calls:
        trained("gpu", config, numb_steps=1)
    compiled = calls.call_args.args[0]
    (program,) = compiled._programs
    sizes = [(2, 1), (2, 500), (192, 1), (192, 16), (768, 1), (12_288, 1), (30_000, 1)]
    for n_atoms, n_frames in sizes:
        structure = random_structure(n_atoms, periodic=n_atoms > 2)
        _, inputs = compiled.objective.pack([Frame(structure)] * n_frames)
        if compiled.tabulated:
            # At 30,000 atoms, the largest table gives a tensor of over 2³¹ elements, which needs 64 bits.
            points = max(SIZES) if n_atoms < 30_000 else 128
            inputs = inputs._replace(graph=inputs.graph.with_table(points, 0.5))
        assert compiled._accepts(program, inputs), (n_atoms, n_frames, program.guard)
