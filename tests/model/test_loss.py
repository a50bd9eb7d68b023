"""The terms of the loss, against their formulas written out in NumPy."""

import numpy as np
import pytest
import torch
from models import random_model, random_structure
from objectives import objective_of

from dptrain.data.system import Frame
from dptrain.model.forces import AtomTerms

RNG = np.random.default_rng(0)
STRUCTURES = [random_structure(4, periodic=True), random_structure(6, periodic=True, seed=1)]
N = np.array([4, 6])
E = RNG.normal(size=2)
F = RNG.normal(size=(10, 3))
W = RNG.normal(size=(2, 3, 3))
AE = RNG.normal(size=10)
PREF = RNG.uniform(size=10)
PREDICTED_AE = 0.1 * np.arange(10)


def frames(without=()):
    """The labels are off the predictions by E, W, F and AE. The second frame lacks the labels named."""
    atoms = slice(0, 4), slice(4, 10)
    labels = [
        {
            "energy": E[k] + PREDICTED_AE[own].sum(),
            "virial": W[k],
            "force": F[own],
            "atom_ener": AE[own] + PREDICTED_AE[own],
            "atom_pref": PREF[own],
            "atom_ener_coeff": PREF[own],
        }
        for k, own in enumerate(atoms)
    ]
    labels[1] = {name: value for name, value in labels[1].items() if name not in without}
    return [Frame(*pair) for pair in zip(STRUCTURES, labels, strict=True)]


def evaluate(term, *, without=(), excluded=(), **options):
    """A term's value, given that its weight a quarter of the way down from 5 to 1 is 2."""
    model = random_model("se_e2_a", atom_exclude_types=list(excluded))
    objective = objective_of(model, [term], **{f"start_pref_{term}": 5.0}, **options)
    batch, inputs = objective.pack(frames(without), padded=True)
    n_atoms = len(inputs.graph.atype)
    energy = torch.full([n_atoms], 9.0).double().index_copy(0, batch.position, torch.from_numpy(PREDICTED_AE))
    terms = AtomTerms(energy, torch.zeros(n_atoms, 3), torch.zeros(n_atoms, 3, 3))
    loss, sums = objective.loss(terms, inputs.labels, objective.loss.factors(0.25))
    errors = objective.loss.errors(sums, objective.loss.counts(inputs.labels))
    return loss.item() / 2, {name: value.item() for name, value in errors.items()}


def huber(x, delta):
    return np.where(np.abs(x) <= delta, x**2 / 2, delta * (np.abs(x) - delta / 2))


LENGTHS = np.linalg.norm(F, axis=1)
PER_ATOM = N[:, None, None]
WEIGHTED_SUMS = np.add.reduceat((PREF - 1) * PREDICTED_AE, [0, 4])
HUBER = {"use_huber": True, "huber_delta": [0.03, 0.7, 0.1]}


@pytest.mark.parametrize(
    ("term", "options", "values"),
    [
        ("e", {}, E**2 / N),
        ("f", {}, F**2),
        ("v", {}, W**2 / PER_ATOM),
        ("ae", {}, AE**2),
        ("pf", {}, PREF[:, None] * F**2),
        ("e", {"intensive_ener_virial": True}, E**2 / N**2),
        ("e", {"enable_atom_ener_coeff": True}, (WEIGHTED_SUMS - E) ** 2 / N),
        ("f", {"relative_f": 0.5}, (F / (LENGTHS[:, None] + 0.5)) ** 2),
        ("e", HUBER, huber(E / N, 0.03)),
        ("f", HUBER, huber(F, 0.7)),
        ("v", HUBER, huber(W / PER_ATOM, 0.1)),
        ("ae", HUBER, huber(AE, 0.03)),
        ("f", HUBER | {"f_use_norm": True}, huber(LENGTHS, 0.7)),
        ("v", {"loss_func": "mae"}, np.abs(W) / PER_ATOM),
        ("pf", {"loss_func": "mae"}, PREF[:, None] * np.abs(F)),
        ("f", {"loss_func": "mae", "f_use_norm": True}, LENGTHS),
        # A frame counts only in the terms for which it has labels.
        ("f", {"without": ["force"]}, F[:4] ** 2),
        ("v", {"without": ["virial"]}, W[0] ** 2 / 4),
        ("pf", {"without": ["atom_pref"]}, PREF[:4, None] * F[:4] ** 2),
        (
            "pf",
            {"without": ["atom_pref"], "use_default_pf": True},
            np.append(PREF[:4], [1] * 6)[:, None] * F**2,
        ),
    ],
)
def test_terms_follow_their_formulas(term, options, values):
    assert evaluate(term, **options)[0] == pytest.approx(values.mean(), rel=1e-13)


def test_excluded_types_are_left_out_everywhere():
    kept = np.concatenate([structure.atype for structure in STRUCTURES]) != 0
    assert 2 < kept.sum() < 10
    assert evaluate("f", excluded=[0])[0] == pytest.approx(np.mean(F[kept] ** 2))
    assert evaluate("e", excluded=[0])[0] == pytest.approx(np.mean(E**2 / np.add.reduceat(kept * 1, [0, 4])))


def test_reported_errors_are_per_atom():
    value, errors = evaluate("e")
    assert errors == pytest.approx({"rmse_e": np.sqrt(np.mean((E / N) ** 2)), "rmse": np.sqrt(2 * value)})
