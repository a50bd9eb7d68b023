"""The tabulated embedding against the exact one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import DESCRIPTORS, awkward_batches, random_model, random_structure

from dptrain.graph.build import build_batch
from dptrain.model.forces import differentiate
from dptrain.model.potential import most_points
from dptrain.train.table import BOUND, ROUNDINGS_BOUND, Tabulation, flatten

TABULATED = [name for name in DESCRIPTORS if random_model(name).descriptor.tabulated_nets]


def gradient_of(model):
    def gradient(graph):
        loss = sum((term - 1).square().sum() for term in differentiate(model, graph, training=True))
        return flatten(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))

    return gradient


def error(model, batch, graph):
    exact, tabulated = (gradient_of(model)(form) for form in (batch.graph, graph))
    return float((tabulated - exact).norm() / exact.norm())


def bound(model, structure):
    """In float32 it follows the error that the exact form has too, which float64 shows."""
    if model.config.precision == "float64":
        return BOUND
    wide = random_model(model.config.descriptor.type)
    wide.load_state_dict(model.state_dict())
    rounded, exact = (
        gradient_of(potential)(build_batch([structure], potential.graph_spec).graph)
        for potential in (model, wide)
    )
    return max(BOUND, ROUNDINGS_BOUND * float((rounded - exact).norm() / exact.norm()))


def with_close_contact(distance):
    structure = random_structure(12, periodic=True)
    coord = structure.coord.copy()
    coord[1] = coord[0] + np.array([distance, 0, 0])
    return replace(structure, coord=coord)


@pytest.mark.parametrize("name", TABULATED)
def test_the_gradient_converges_to_the_exact_one(name):
    model = random_model(name)
    batch = build_batch([*awkward_batches()[1], with_close_contact(0.5)], model.graph_spec)
    finest = 640 if name in ("se_e3", "hybrid") else 160  # angles span the square of the range of edges
    coarse, fine = (error(model, batch, batch.graph.with_table(points, 0.45)) for points in (16, finest))
    assert coarse > 1e-8
    assert fine < 1e-10


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_closer_contact_or_a_sharper_net_gets_a_finer_table(precision):
    model = random_model("se_e2_a", precision=precision)
    table = Tabulation(limit=256, points=24)
    usual, close = (build_batch([with_close_contact(r)], model.graph_spec) for r in (1.1, 0.3))
    table.tune(model, usual, gradient_of(model))
    assert not table.is_due(model, usual, 5)
    assert table.is_due(model, close, 5)
    assert error(model, close, table.apply(close.graph)) > bound(model, with_close_contact(0.3))

    table.tune(model, close, gradient_of(model))
    assert error(model, close, table.apply(close.graph)) < bound(model, with_close_contact(0.3))
    before = table.points
    with torch.no_grad():
        model.descriptor.nets.layers[0].w *= 3
    assert table.is_due(model, usual, 10)
    table.tune(model, close, gradient_of(model))
    assert table.points > before
    assert error(model, close, table.apply(close.graph)) < bound(model, with_close_contact(0.3))


@pytest.mark.parametrize("points", [16, 24, 32])
def test_the_measured_error_is_the_distance_from_the_exact_form(points):
    model = random_model("se_e2_a")
    table = Tabulation(limit=256, points=points, reach=0.4)
    batch = build_batch([with_close_contact(0.5)], model.graph_spec)
    measured = table._measure(batch.graph, gradient_of(model)).table
    assert measured == pytest.approx(error(model, batch, table.apply(batch.graph)), rel=0.05)


def test_ranks_agree_on_the_table_that_suits_them_all():
    model = random_model("se_e2_a")
    for others, points in [
        (Tabulation(256, 64, 0.7, 0.5, 4, 1e-9), 64),
        (Tabulation(256, 0, 0.7, 0.5, 4, 1e-9), 0),
    ]:
        tables = Tabulation(256, 32, 0.4, 0.1, 3, 2e-9), others
        summaries = torch.tensor([table.summary() for table in tables], dtype=torch.float64)
        for table in tables:
            table.agree(summaries, model)
            assert (table.points, table.reach, table.checks, table.worst) == (points, 0.4, 4, 2e-9)
        assert (tables[0] == tables[1]) or not points


def test_a_net_with_kinks_is_not_tabulated():
    model = random_model("se_e2_a", activation="relu")
    table = Tabulation(limit=256, points=24)
    batch = build_batch([with_close_contact(0.9)], model.graph_spec)
    table.tune(model, batch, gradient_of(model))
    assert table.apply(batch.graph).grid is None


def test_small_batches_and_attention_are_not_tabulated():
    assert most_points(random_model("se_e2_a"), 17_000)
    assert not most_points(random_model("se_e2_a"), 300)
    assert not most_points(random_model("dpa1_attention"), 17_000)
