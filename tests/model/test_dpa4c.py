"""What only DPA4C has, beside what `test_descriptors.py` checks of all."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.data import chemical_symbols
from models import random_model, random_structure

from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.model.forces import differentiate


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("types", [[7], [40, 3, 117], [0, 5, 9]])
def test_a_batch_conditions_only_its_own_types_with_the_same_result(types, padded):
    model = random_model("dpa4c_modes", type_map=chemical_symbols[1:119])
    structure = replace(random_structure(21, periodic=True), atype=np.resize(types, 21))
    graph = build_batch([structure], model.graph_spec, padded=padded).graph
    assert len(graph.present_types) <= 8
    few, every = (
        differentiate(model, each, training=False) for each in (graph, graph._replace(present_types=None))
    )
    assert few.force.abs().max() > 1e-4
    torch.testing.assert_close(few.force, every.force, rtol=0, atol=1e-12)


def test_a_fraction_of_a_charge_is_refused():
    model = random_model("dpa4c_plain", descriptor={"add_chg_spin_ebd": True})
    structure = replace(random_structure(5, periodic=False), charge_spin=np.array([0.9, 1]))
    with pytest.raises(UserError, match="give whole numbers"):
        build_batch([structure], model.graph_spec)
