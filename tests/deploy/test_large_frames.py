"""Frames that are searched in blocks and evaluated in domains, and the sizes of batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import DESCRIPTORS, RCUT, random_model, random_structure

from dptrain.deploy import memory
from dptrain.deploy.predictor import Predictor
from dptrain.errors import UserError
from dptrain.graph import neighbor_list
from dptrain.graph.edges import find_edges
from dptrain.graph.neighbor_list import find_neighbors
from dptrain.model.prediction import PredictionFunction

EVERYTHING = {"atom_virial": True, "descriptor": True}


@pytest.fixture
def calls(monkeypatch):
    """The shape (own atoms, width) of the list in each call of the prediction function."""
    shapes = []
    forward = PredictionFunction.forward

    def recording(self, inputs, exchange=None):
        shapes.append(tuple(inputs.nlist.shape[1:]))
        return forward(self, inputs, exchange)

    monkeypatch.setattr(PredictionFunction, "forward", recording)
    return shapes


def assert_same(actual, expected):
    for name, value in vars(expected).items():
        np.testing.assert_allclose(getattr(actual, name), value, rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("pbc", [(True,) * 3, (True, False, True), (False,) * 3])
def test_a_search_in_blocks_finds_every_edge_once(monkeypatch, pbc):
    def in_order(*columns):
        table = np.column_stack(columns)
        return table[np.lexsort(table.round(6).T)]

    monkeypatch.setattr(neighbor_list, "_SEARCHED_ATOMS", 30)
    cell = random_structure(400, periodic=True)
    images = np.random.default_rng(0).integers(-3, 4, (400, 3)) * pbc
    cell = replace(cell, coord=cell.coord + images @ cell.box, pbc=pbc)
    found = find_neighbors(cell, RCUT)
    center = np.repeat(np.arange(400), found.length)
    vector = found.coord[found.neighbor] - found.coord[center]
    expected = in_order(*find_edges(cell, RCUT)[:3])
    np.testing.assert_allclose(in_order(center, found.owner[found.neighbor], vector), expected, atol=1e-10)

    cell.coord[311] = cell.coord[7]
    with pytest.raises(UserError, match="atoms 7 and 311"):
        find_neighbors(cell, RCUT)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa1_attention", "dpa2", "dpa3", "dpa3_dynamic"])
def test_domains_give_every_result_of_the_whole_frame(monkeypatch, calls, name):
    descriptor = {"add_chg_spin_ebd": True, "default_chg_spin": [1, 2]} if "dpa3" in name else {}
    model = random_model(name, fitting={"numb_aparam": 1}, descriptor=descriptor)
    cell = replace(random_structure(30, periodic=True), aparam=np.random.default_rng(0).normal(size=(30, 1)))
    (whole,) = Predictor(model).evaluate([cell], **EVERYTHING)

    calls.clear()
    monkeypatch.setattr(neighbor_list, "_SEARCHED_ATOMS", 20)
    monkeypatch.setattr(memory.MemoryPlan, "domain_atoms", lambda *_: 11)
    (divided,) = Predictor(model).evaluate([cell], **EVERYTHING)
    assert {n_own for n_own, _ in calls} == {10}
    assert_same(divided, whole)


@pytest.mark.parametrize("has_g1g1", [False, True])
def test_domains_of_a_model_in_which_some_exchanges_get_no_gradient(monkeypatch, has_g1g1):
    unread = dict.fromkeys(["update_g1_has_conv", "update_g1_has_drrd", "update_g1_has_attn"], False)
    repformer = DESCRIPTORS["dpa2"]["repformer"] | unread | {"update_g2_has_g1g1": has_g1g1}
    model = random_model("dpa2", descriptor={"repformer": repformer})
    cell = random_structure(30, periodic=True)
    (whole,) = Predictor(model).evaluate([cell], **EVERYTHING)
    monkeypatch.setattr(memory.MemoryPlan, "domain_atoms", lambda *_: 11)
    (divided,) = Predictor(model).evaluate([cell], **EVERYTHING)
    assert_same(divided, whole)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa2_plain"])
def test_the_free_memory_decides_on_domains(monkeypatch, calls, name):
    cell = random_structure(1000, periodic=True)
    model = random_model(name).requires_grad_(False)
    largest = []
    for free_bytes in (2**34, 2**24, 2**23):
        monkeypatch.setattr(memory, "free_memory", lambda _, free_bytes=free_bytes: free_bytes)
        list(Predictor(model).evaluate([cell]))
        largest.append(calls[-1][0])
    assert largest[0] == 1000 > largest[1] > largest[2]


def test_free_memory_heeds_a_limit_on_the_process(monkeypatch):
    used = memory._sizes_in(memory.Path("/proc/self/status"))["VmData"]
    limits = {memory.resource.RLIMIT_DATA: used + 2**26}
    monkeypatch.setattr(
        memory.resource, "getrlimit", lambda kind: (limits.get(kind, memory.resource.RLIM_INFINITY),) * 2
    )
    assert memory.free_memory(torch.device("cpu")) == pytest.approx(2**26, rel=0.1)


def test_a_dense_cell_does_not_pad_the_other_frames_which_keep_their_order(calls):
    model = Predictor(random_model("dpa3_dynamic"))
    sparse = [random_structure(27, periodic=False, seed=seed, spacing=3.0) for seed in range(8)]
    structures = [*sparse[:4], random_structure(1, periodic=True, spacing=1.2), *sparse[4:]]
    together = list(model.evaluate(structures, **EVERYTHING))
    assert {n_own for n_own, _ in calls} == {1, 8 * 27}
    for structure, output in zip(structures, together, strict=True):
        assert_same(output, next(model.evaluate([structure], **EVERYTHING)))


def test_a_lack_of_memory_is_a_message(monkeypatch):
    monkeypatch.setattr(PredictionFunction, "forward", lambda *_: torch.empty(2**58))
    with pytest.raises(UserError, match="The memory ran out at frame 0"):
        Predictor(random_model("se_e2_a")).predict([[0, 0, 0]], [0])
