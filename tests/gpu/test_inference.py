"""Prediction on a GPU, eagerly and through a package, against the CPU."""

import mockgpu
import numpy as np
import pytest
from ase import Atoms
from inputs import dptrain_command
from models import TYPE_MAP, awkward_batches, random_model, random_structure
from numpy.testing import assert_allclose

import dptrain
from dptrain.ase import Calculator
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats

LARGEST_FRAME = 300 if mockgpu.MODE else 12_288


@pytest.fixture(scope="module", params=["se_e2_a", "dpa3", "dpa4_preset", "dpa4c_plain"])
def frozen(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("frozen") / "model.dp"
    # With a shortest distance, se_e2_a gets a table that ends there. An awkward batch has a closer pair.
    write_dp(path, StoredModel(random_model(request.param), NeighborStats(shortest=1.5), "a test", 0))
    return path


@pytest.fixture(scope="module", params=["eager", "package"])
def on_gpu(request, frozen):
    path = frozen
    if request.param == "package":
        path = frozen.with_suffix(".pt2")
        dptrain_command("freeze", "-c", frozen, "-o", path)
    predictor = dptrain.load(path)
    assert predictor.model.device.type == "cuda"
    assert (predictor.package is not None) == (request.param == "package")
    return predictor


def test_every_output_equals_the_cpu(frozen, on_gpu):
    on_cpu = dptrain.load(frozen, device="cpu")
    for structures in [*awkward_batches(), [random_structure(LARGEST_FRAME, periodic=True)]]:
        actual = on_gpu.evaluate(structures, atom_virial=True, descriptor=True)
        expected = on_cpu.evaluate(structures, atom_virial=True, descriptor=True)
        for ours, reference in zip(actual, expected, strict=True):
            for key, value in vars(reference).items():
                assert_allclose(getattr(ours, key), value, rtol=1e-6, atol=1e-7, err_msg=key)


def test_the_calculator_equals_the_cpu_while_atoms_move(frozen, on_gpu):
    structure = random_structure(20, periodic=True)
    atoms = Atoms(
        [TYPE_MAP[index] for index in structure.atype], structure.coord, cell=structure.box, pbc=True
    )
    ours = Calculator(on_gpu)
    reference = Calculator(frozen, device="cpu", skin=0)
    rng = np.random.default_rng(0)
    for _ in range(3):
        atoms.positions += rng.normal(0, 0.05, atoms.positions.shape)
        for name in ("energy", "forces", "stress"):
            assert_allclose(ours.get_property(name, atoms), reference.get_property(name, atoms), 1e-6, 1e-7)
