"""The tabulated embedding against the exact one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import DESCRIPTORS, awkward_batches, random_model, random_structure

from dptrain.graph.build import build_batch
from dptrain.model.forces import differentiate
from dptrain.train.tabulation import BOUND, Tabulation, flatten

TABULATED = [name for name in DESCRIPTORS if random_model(name).descriptor.tabulated_nets]


def gradient_of(model):
    def gradient(graph):
        loss = sum((term - 1).square().sum() for term in differentiate(model, graph, training=True))
        return flatten(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))

    return gradient


def error(model, batch, graph):
    exact, tabulated = (gradient_of(model)(each) for each in (batch.graph, graph))
    return float((tabulated - exact).norm() / exact.norm())


def with_close_contact(distance):
    structure = random_structure(12, periodic=True)
    coord = structure.coord.copy()
    coord[1] = coord[0] + np.array([distance, 0, 0])
    return replace(structure, coord=coord)


@pytest.mark.parametrize("name", TABULATED)
def test_the_gradient_converges_to_the_exact_one(name):
    model = random_model(name)
    batch = build_batch([*awkward_batches()[1], with_close_contact(0.5)], model.graph_spec)
    coarse, fine = (error(model, batch, batch.graph.with_table(points, 0.45)) for points in (16, 160))
    assert coarse > 1e-8
    assert fine < 1e-10


@pytest.mark.parametrize("precision", BOUND)
def test_a_closer_contact_or_a_sharper_net_gets_a_finer_table(precision):
    model, table = random_model("se_e2_a", precision=precision), Tabulation(limit=256, points=24)
    usual, close = (build_batch([with_close_contact(r)], model.graph_spec) for r in (1.1, 0.3))
    table.tune(model, usual, gradient_of(model))
    assert not table.is_due(model, usual, 5)
    assert table.is_due(model, close, 5)
    assert error(model, close, table.apply(close.graph)) > BOUND[precision]

    table.tune(model, close, gradient_of(model))
    assert error(model, close, table.apply(close.graph)) < BOUND[precision]
    before = table.points
    with torch.no_grad():
        model.descriptor.nets.layers[0].w *= 3
    assert table.is_due(model, usual, 10)
    table.tune(model, close, gradient_of(model))
    assert table.points > before
    assert error(model, close, table.apply(close.graph)) < BOUND[precision]


def test_a_net_with_kinks_is_not_tabulated():
    model, table = random_model("se_e2_a", activation="relu"), Tabulation(limit=256, points=24)
    batch = build_batch([with_close_contact(0.9)], model.graph_spec)
    table.tune(model, batch, gradient_of(model))
    assert table.apply(batch.graph).grid is None


def test_small_batches_and_attention_are_not_tabulated():
    assert Tabulation.suited_to(random_model("se_e2_a"), 17_000).points
    assert not Tabulation.suited_to(random_model("se_e2_a"), 300).points
    assert not Tabulation.suited_to(random_model("dpa1_attention"), 17_000).points
