"""The measurement that decides whether a command compiles. `test_package.py` runs what it compiles."""

import numpy as np
import pytest
from inputs import dptrain_command, save_model
from models import TYPE_MAP, random_model, random_structure
from systems import write_system

from dptrain.data.find import open_sources, systems_for
from dptrain.data.system import Needs
from dptrain.deploy import workload
from dptrain.deploy.memory import saved_per_atom
from dptrain.deploy.predictor import Predictor
from dptrain.graph.neighbor_list import find_neighbors
from dptrain.graph.structure import Structure

CELL = random_structure(27, periodic=True)


def write_scaled(path, scales):
    scales = np.array(scales)[:, None, None]
    write_system(path, atype=CELL.atype, coord=scales * CELL.coord, box=scales * CELL.box, type_map=TYPE_MAP)


@pytest.mark.parametrize("scale", [0.3, np.nan, 1e7])
def test_a_frame_that_has_blown_up_does_not_stand_for_the_others(scratch, monkeypatch, scale):
    monkeypatch.setattr(workload, "_ATOMS_FOR_TABLE", 1)
    predictor = Predictor(random_model("se_e2_a"))

    def cost(name, scales):
        write_scaled(name, scales)
        needs = Needs.of(predictor.config)
        systems = systems_for(open_sources([name], needs, None, {}, keep_unreadable=True), needs)
        return workload._eager_bytes(predictor, systems, 0)

    assert cost("blown", [scale, 1, 1]) == cost("sound", [1, 1, 1]) > 0


def test_what_a_pass_saves_of_the_weights_is_no_cost_of_an_atom():
    model = random_model("dpa4_preset")

    def cost(n_dimers):
        coord = np.array([[20.0 * k, r, 0] for k in range(n_dimers) for r in (0, 1)])
        dimers = Structure(coord, np.tile([0, 1], n_dimers))
        return saved_per_atom(model, dimers, find_neighbors(dimers, model.graph_spec.rcut))

    assert cost(2) == pytest.approx(cost(40), rel=0.2)


def test_eval_desc_takes_a_table_for_many_atoms(scratch, monkeypatch):
    save_model()
    write_scaled("data", [1, 1.1])
    assert "The table has" not in dptrain_command("eval-desc", "-s", "data", "-o", "exact")
    monkeypatch.setattr(workload, "_ATOMS_FOR_TABLE", 54)
    assert "The table has" in dptrain_command("eval-desc", "-s", "data")
    np.testing.assert_allclose(np.load("desc/data.npy"), np.load("exact/data.npy"), rtol=0, atol=1e-9)
