"""Every module declares the tensors that run over the types, and the parameters that are matrices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import DESCRIPTORS, PER_TYPE, TYPE_MAP, random_model, random_structure
from torch import nn

from dptrain.config.retype import retyped
from dptrain.graph.build import build_batch
from dptrain.model.declarations import DeclaringModule, TypeConverter, declared_matrices, type_axes_of
from dptrain.model.descriptors import DESCRIPTORS as DESCRIPTOR_CLASSES
from dptrain.model.potential import Potential
from dptrain.model.retype import narrowed, transfer_weights

CELL = random_structure(12, periodic=True)
EVERY_FITTING_PART = {"numb_fparam": 1, "numb_aparam": 1, "dim_case_embd": 2, "atom_ener": [0.0, None, 0.0]}


def tensors_by_type(model):
    """Name the stored tensors that the modules declare to depend on the types."""
    names = set()
    for path, module in model.named_modules():
        own = module.state_dict() if isinstance(module, TypeConverter) else type_axes_of(module)
        names |= {f"{path}.{name}".removeprefix(".") for name in own}
    return names


def atom_energies(model, structure):
    """Run a model on a structure whose types are numbered as in `TYPE_MAP`."""
    atype = np.array([model.config.type_map.index(TYPE_MAP[index]) for index in structure.atype])
    batch = build_batch([replace(structure, atype=atype)], model.graph_spec)
    energy, _ = model(batch.graph)
    return energy[batch.position]


def test_the_common_tests_cover_every_class_of_descriptor():
    kinds = {section["type"] for section in DESCRIPTORS.values()} - {"hybrid"}
    tested = {DESCRIPTOR_CLASSES[kind] for kind in (*kinds, "pairtab")}  # see test_pair_tables.py
    assert tested == set(DESCRIPTOR_CLASSES.values())


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_the_lists_have_the_names_that_the_input_gives_them(name):
    model = random_model(name)
    requests = model.config.descriptor.neighbor_lists()
    specs = model.graph_spec.neighbor_lists
    assert [(key, spec.rcut) for key, spec in specs.items()] == [
        (key, request.rcut) for key, request in requests.items()
    ]
    assert model.graph_spec.rcut == max(spec.rcut for spec in specs.values())


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_every_parameter_with_the_axes_of_a_matrix_is_declared(name):
    model = random_model(name, fitting=EVERY_FITTING_PART)
    matrices = set(declared_matrices(model))
    assert model.fitting.head.w in matrices
    assert model.fitting.head.b not in matrices
    assert all(matrix.dim() >= 2 for matrix in matrices)


def test_a_parameter_of_two_axes_has_to_say_what_it_is():
    class Gains(DeclaringModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(3, 4))

    with pytest.raises(TypeError, match=r"0\.weight has the shape \(4, 3\), so Linear has to be"):
        list(declared_matrices(nn.Sequential(nn.Linear(3, 4))))
    gains = Gains()
    with pytest.raises(TypeError, match="table has the shape"):
        list(declared_matrices(gains))
    Gains.elementwise = ("table",)
    assert list(declared_matrices(gains)) == []


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_every_tensor_that_grows_with_the_types_is_declared(name):
    model = random_model(name, fitting=EVERY_FITTING_PART)
    larger = Potential(retyped(model.config, [*TYPE_MAP, "N", "S"]))
    shapes = {path: tensor.shape for path, tensor in larger.state_dict().items()}
    growing = {path for path, tensor in model.state_dict().items() if tensor.shape != shapes[path]}
    assert "bias" in growing
    assert growing <= tensors_by_type(model)
    for module in larger.modules():
        for tensor_name, axis in type_axes_of(module).items():
            assert len(getattr(module, tensor_name)) == axis.size


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_transferred_weights_give_the_same_energies_under_another_type_map(name):
    source = random_model(name)
    model = Potential(retyped(source.config, ["C", "N", "O", "H"]))
    transfer_weights(model, source, set(), fitting=True)
    torch.testing.assert_close(atom_energies(model, CELL), atom_energies(source, CELL), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", [name for name in DESCRIPTORS if name not in PER_TYPE])
def test_a_view_of_some_types_gives_the_same_energies_from_the_same_weights(name):
    model = random_model(name)
    view = narrowed(model, [2, 0])
    structure = replace(CELL, atype=2 * (CELL.atype % 2))
    assert set(view.parameters()) == set(model.parameters())
    expected = atom_energies(model, structure)
    torch.testing.assert_close(atom_energies(view, structure), expected, rtol=0, atol=1e-11)
