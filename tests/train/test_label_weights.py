"""The weights of frames and labels in XYZ, from the file to the gradient."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from inputs import assert_same_run, dptrain_command, enter, train, whole_input
from models import TYPE_MAP, random_model, random_structure

from dptrain.config.loss import LossConfig
from dptrain.data import find
from dptrain.data.find import find_systems
from dptrain.data.system import Frame, Needs
from dptrain.errors import UserError
from dptrain.formats.checkpoint import read_checkpoint
from dptrain.model.forces import AtomTerms
from dptrain.model.gradients import GradientLayout
from dptrain.model.loss import Loss
from dptrain.model.objective import Objective

pytestmark = pytest.mark.usefixtures("scratch")

VIRIAL = 'REF_virials="1 2 3 0 0 0"'
STRESS = 'REF_stress="-.001 -.002 -.003 0 0 0"'


def frame(keys, energy="REF_energy=-1.5", distance=1.0):
    return (
        f'2\nLattice="10 0 0 0 10 0 0 0 10" Properties=species:S:1:pos:R:3:REF_forces:R:3 {energy} {keys}\n'
        f"O 0 0 0 0.1 0.2 0.3\nH {distance} 0.5 0 -0.1 -0.2 -0.3\n"
    )


def read(name="a.xyz"):
    return [found for system in find_systems([name], Needs(TYPE_MAP)) for found in system.all_frames()]


def factors(found):
    """The factors of energy, force and virial, with 0 for a label that the frame lacks."""
    return [found.weights.get(name, 1) * (name in found.labels) for name in ("energy", "force", "virial")]


FACTORS = {
    VIRIAL: [1, 1, 1],
    f"{VIRIAL} Weight=3": [9, 9, 9],
    f"{VIRIAL} weight=2 energy_weight=0.5": [2, 4, 4],
    f"{VIRIAL} config_weight=3 config_energy_weight=2 config_virials_weight=5": [6, 3, 15],
    f"{STRESS} config_forces_weight=0.5 config_stress_weight=7": [1, 0.5, 7],
    f"{VIRIAL} config_weight=3 weight=3": [3, 3, 3],
    f"{VIRIAL} {STRESS} config_stress_weight=7": [1, 1, 7],
    f"{VIRIAL} weight=0": [0, 0, 0],
    f"{VIRIAL} energy_weight=0 config_forces_weight=0.0": [0, 0, 1],
    'REF_stress="nan nan" config_stress_weight=0': [1, 1, 0],
    f'{VIRIAL} REF_stress="0 0 0 0 0 0" config_stress_weight=0': [1, 1, 1],
    f'{STRESS} REF_virials="0 0 0 0 0 0" config_virials_weight=0': [1, 1, 1],
    'REF_virials="0 0 0 0 0 0" REF_stress="0 0 0 0 0 0" config_stress_weight=0': [1, 1, 0],
}


@pytest.mark.parametrize("way", ["parsed", "cached", "packed"])
def test_the_keys_of_gpumd_and_mace_give_factors(way, monkeypatch):
    Path("a.xyz").write_text("".join(map(frame, FACTORS)))
    if way == "cached":
        monkeypatch.setattr(find, "PARSED_IN_MEMORY", 0)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    if way == "packed":
        dptrain_command("pack", "a.xyz", "-o", "a.hdf5")
    frames = read("a.hdf5" if way == "packed" else "a.xyz")
    assert list(map(factors, frames)) == list(FACTORS.values())
    for found in frames:
        if "virial" in found.labels:
            np.testing.assert_allclose(found.labels["virial"], np.diag([1, 2, 3]))


@pytest.mark.parametrize(
    "keys",
    [
        *("weight=-1", "config_weight=nan", "energy_weight=inf", "weight=high", 'weight="1 2"', "weight=T"),
        *("weight=1e200", "weight=2 config_weight=3", "weight=1 weight=2"),
    ],
)
def test_a_weight_that_has_no_meaning_is_refused(keys):
    Path("a.xyz").write_text(frame("") + frame(keys))
    with pytest.raises(UserError, match=r"frame 1 .*weight"):
        read()


@pytest.mark.parametrize(("keys", "number"), [("weight=1 config_energy_weight=1.0", 1), ("weight=2", 2)])
def test_only_weights_other_than_1_need_the_new_packed_format(keys, number):
    Path("a.xyz").write_text(frame(keys))
    dptrain_command("pack", "a.xyz", "-o", "a.hdf5")
    with h5py.File("a.hdf5") as file:
        assert json.loads(file.attrs["dptrain_pack"])["format"] == number


RNG = np.random.default_rng(0)
SHAPES = {"energy": lambda n: (), "force": lambda n: (n, 3), "virial": lambda n: (3, 3)}
FRAMES = [
    Frame(
        random_structure(n_atoms, periodic=True),
        {name: RNG.normal(size=shape(n_atoms)) for name, shape in SHAPES.items()},
        weights=weights,
    )
    for n_atoms, weights in [(4, {"energy": 3.0, "force": 0.5, "virial": 2.0}), (6, {}), (5, {"force": 7.0})]
]


def evaluate(loss, frames, shares=None):
    """The loss and errors of predictions that are all zero."""
    model = random_model("se_e2_a")
    _, inputs = Objective(model, loss, GradientLayout([])).pack(frames)
    n_atoms = len(inputs.graph.atype)
    terms = AtomTerms(torch.zeros(n_atoms), torch.zeros(n_atoms, 3), torch.zeros(n_atoms, 3, 3))
    value, sums = loss(terms, inputs.labels, loss.factors(1.0, shares))
    return value, loss.errors(sums, loss.counts(inputs.labels))


@pytest.mark.parametrize("options", [{}, {"loss_func": "mae"}, {"use_huber": True}])
@pytest.mark.parametrize("label", SHAPES)
def test_a_weight_multiplies_its_frames_share_of_a_term_and_no_error(label, options):
    prefactors = {
        f"{when}_pref_{term}": float(term == label[0]) for when in ("start", "limit") for term in "efv"
    }
    loss = Loss(LossConfig(**prefactors, **options))
    plain = [replace(found, weights={}) for found in FRAMES]
    rows = np.array([4, 6, 5] if label == "force" else [1, 1, 1])
    shares = rows / rows.sum()
    alone = np.array([evaluate(loss, [found])[0].item() for found in plain])
    expected = alone * shares * [found.weights.get(label, 1) for found in FRAMES]

    whole, errors = evaluate(loss, FRAMES)
    assert whole.item() == pytest.approx(expected.sum(), rel=1e-12)
    parts = [evaluate(loss, [found], [share])[0].item() for found, share in zip(FRAMES, shares, strict=True)]
    np.testing.assert_allclose(parts, expected, rtol=1e-12)
    del errors["rmse"]  # which is the root of the loss
    ((name, error),) = errors.items()
    assert error == evaluate(loss, plain)[1][name]


def trained(name, text, loss=None):
    enter(name)
    Path("a.xyz").write_text(text)
    config = whole_input(
        [], training_data={"systems": "a.xyz", "batch_size": 1}, validation_data=None, numb_steps=3
    )
    return train(config | ({"loss": loss} if loss else {}))


def test_a_label_of_weight_0_trains_as_a_missing_one(scratch):
    last = frame(VIRIAL, distance=1.2)
    trained(scratch / "missing", frame("", energy="") + last)
    trained(scratch / "zero", frame(f"{STRESS} config_stress_weight=0 energy_weight=0", "energy=1e6") + last)
    assert_same_run(".", "../missing")


def test_weights_in_batches_of_one_frame_train_as_prefactors_do(scratch):
    def prefactors(energy, force):
        return {"start_pref_e": energy, "limit_pref_e": energy, "start_pref_f": force, "limit_pref_f": force}

    trained(scratch / "prefactors", frame("") + frame("", distance=1.2), prefactors(4, 0.25))
    keys = "config_energy_weight=4 config_forces_weight=0.25"
    output = trained(scratch / "weights", frame(keys) + frame(keys, distance=1.2), prefactors(1, 1))
    assert "Weights in the data scale the loss of 2 of these frames" in output
    assert_same_run(".", "../prefactors")


def test_accumulated_batches_with_weights_train_as_one_batch(scratch):
    text = frame("config_weight=5") + frame("energy_weight=0 config_forces_weight=0.1", distance=1.2)
    states = []
    for batch_size in (1, 2):
        enter(scratch / str(batch_size))
        Path("a.xyz").write_text(text)
        data = {"systems": "a.xyz", "batch_size": batch_size}
        options = {"validation_data": None, "numb_steps": 3, "accumulate_batches": 2 // batch_size}
        train(whole_input([], training_data=data, **options))
        states.append(read_checkpoint(Path("model.ckpt.pt")).models[""].state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=1e-9)
