"""The prediction function, on an engine's inputs that these tests make by brute force."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from models import DESCRIPTORS, RCUT, awkward_batches, random_model, random_structure

from dptrain.graph.build import build_batch
from dptrain.graph.ghosts import EngineInputs, engine_inputs
from dptrain.graph.graph import make_grid
from dptrain.model.forces import collect, differentiate
from dptrain.model.prediction import PredictionFunction

CELL = random_structure(14, periodic=True)
PARAMETERS = {"numb_fparam": 2, "numb_aparam": 1}
MODELS = {name: (name, {}) for name in DESCRIPTORS} | {
    "parameters": ("se_e2_a", {"fitting": PARAMETERS}),
    "charge": ("dpa3_dynamic", {"descriptor": {"add_chg_spin_ebd": True}}),
    "charge, one layer": ("dpa3", {"descriptor": {"add_chg_spin_ebd": True}}),
    "first type": ("dpa1_concat", {"descriptor": {"set_davg_zero": False}}),
    "faded first type": ("dpa1_plain", {"descriptor": {"set_davg_zero": False}}),
    "cut": ("se_e2_a", {"truncate_neighbors": True, "descriptor": {"sel": [3, 4, 2]}}),
    "excluded": (
        "dpa2",
        {
            "pair_exclude_types": [[0, 1]],
            "atom_exclude_types": [2],
            "descriptor": {"exclude_types": [[1, 1]]},
        },
    ),
}


def model_of(case):
    name, options = MODELS[case]
    return random_model(name, **options).requires_grad_(False)


def with_extras(structure, model, seed=0):
    rng = np.random.default_rng(seed)
    values = {
        "fparam": rng.normal(size=2),
        "aparam": rng.normal(size=(len(structure.atype), 1)),
        "charge_spin": np.array([seed - 1.0, seed + 2]),
    }
    return replace(structure, **{name: values[name] for name in model.graph_spec.extras})


def as_in_training(model, structures):
    batch = build_batch(structures, model.graph_spec)
    return collect(differentiate(model, batch.graph, training=False), batch)


def rank_inputs(structure, own, skin=1.0):
    """Return what LAMMPS passes to the rank that has the atoms `own`, with the owners as the mapping."""
    n_atoms = len(structure.atype)
    shifts = np.array(list(itertools.product((0, 1, -1), repeat=3))) @ structure.box
    images = (shifts[:, None] + structure.coord).reshape(-1, 3)
    is_near = np.linalg.norm(images - images[own][:, None], axis=2) < RCUT + skin
    is_near[np.arange(len(own)), own] = False
    kept = np.concatenate([own, np.setdiff1d(np.flatnonzero(is_near.any(0)), own)])
    nlist = np.full((len(own), max(2, is_near.sum(1).max(initial=0))), -1)
    for row, near in zip(nlist, is_near[:, kept], strict=True):
        row[: near.sum()] = np.random.default_rng(0).permutation(np.flatnonzero(near))
    owner = kept % n_atoms
    aparam = None if structure.aparam is None else structure.aparam[own]
    arrays = (
        images[kept],
        structure.atype[owner],
        nlist,
        owner,
        structure.fparam,
        aparam,
        structure.charge_spin,
    )
    return EngineInputs(*(None if array is None else torch.from_numpy(array)[None] for array in arrays))


def at_owners(values, inputs, n_atoms, frame=0):
    values = values[frame, :, 0]
    return values.new_zeros(n_atoms, values.shape[1]).index_add(0, inputs.mapping[frame], values)


def assert_close(actual, expected, atol=1e-11):
    torch.testing.assert_close(actual.reshape(expected.shape), expected, rtol=0, atol=atol)


class Ranks:
    """Threads that exchange ghosts' rows as DeePMD-kit's two operators do, in place and behind a barrier."""

    def __init__(self, inputs, n_atoms):
        self.inputs = inputs
        self.n_atoms = n_atoms
        self.barrier = threading.Barrier(len(inputs), timeout=60)
        self.shares = [None] * len(inputs)
        self.calls = [0] * len(inputs)

    def total(self, rank, index, rows):
        self.calls[rank] += 1
        self.shares[rank] = rows.new_zeros(self.n_atoms, rows.shape[1]).index_add(0, index, rows)
        self.barrier.wait()
        total = sum(self.shares)
        self.barrier.wait()
        return total

    def exchange(self, rank):
        owner = self.inputs[rank].mapping[0]
        n_own = self.inputs[rank].nlist.shape[1]
        ranks = self

        class Exchange(torch.autograd.Function):
            @staticmethod
            def forward(ctx, rows):
                rows.data[: len(owner)] = ranks.total(rank, owner[:n_own], rows[:n_own])[owner]
                return rows.clone()

            @staticmethod
            def backward(ctx, grad):
                grad = grad.clone()
                grad[:n_own] = ranks.total(rank, owner, grad[: len(owner)])[owner[:n_own]]
                grad[n_own : len(owner)] = 0
                return grad

        return Exchange.apply

    def run(self, function):
        def run_rank(rank):
            junk = torch.full_like(self.inputs[rank].mapping, -7 if rank else 10**6)
            return function(self.inputs[rank]._replace(mapping=junk), self.exchange(rank))

        with ThreadPoolExecutor(len(self.inputs)) as pool:
            return list(pool.map(run_rank, range(len(self.inputs))))


@pytest.mark.parametrize("case", MODELS)
def test_frames_of_an_engine_with_a_skin_give_the_results_of_training(case):
    model = model_of(case)
    structures = [with_extras(random_structure(14, periodic=True, seed=seed), model, seed) for seed in (0, 3)]
    assert structures[0].atype[0] != structures[1].atype[0]
    frames = [rank_inputs(structure, np.arange(14)) for structure in structures]
    # `dp test` fills the frames up to the largest, with virtual ghosts and with −1 in the list.
    joined = []
    for first, second in zip(*(frame.tensors() for frame in frames), strict=True):
        tensor = first.new_full((2, *np.maximum(first.shape, second.shape)[1:]), -1)
        for target, source in zip(tensor, (first[0], second[0]), strict=True):
            target[tuple(map(slice, source.shape))] = source
        joined.append(tensor)
    inputs = frames[0].with_tensors(joined)
    outputs = PredictionFunction(model)(inputs)

    expected = as_in_training(model, structures)
    inputs = inputs._replace(mapping=inputs.mapping.clamp(min=0))
    assert_close(outputs.energy, expected.energy)
    assert_close(outputs.atom_energy, expected.atom_energy)
    assert_close(outputs.virial, expected.virial)
    assert_close(torch.cat([at_owners(outputs.force, inputs, 14, frame) for frame in (0, 1)]), expected.force)
    assert all(output.is_contiguous() and output.dtype == torch.float64 for output in outputs[:5])


@pytest.mark.parametrize("case", MODELS)
def test_ranks_of_which_one_is_empty_agree_with_training_unless_the_model_says_why_not(case):
    model = model_of(case)
    structure = with_extras(CELL, model)
    other_type = np.flatnonzero(CELL.atype != CELL.atype[0])[:1]
    parts = [np.setdiff1d(np.arange(14), other_type), other_type, np.arange(0)]
    ranks = Ranks([rank_inputs(structure, own) for own in parts], 14)
    outputs = ranks.run(PredictionFunction(model))

    expected = as_in_training(model, [structure])
    assert ranks.calls == [2 * model.descriptor.exchanges] * 3
    energy = sum(output.energy for output in outputs)
    if model.obstacle_to_ranks:
        assert abs(energy - expected.energy) > 1e-6
        return
    assert_close(energy, expected.energy)
    assert_close(sum(output.virial for output in outputs), expected.virial)
    forces = [
        at_owners(output.force, inputs, 14) for output, inputs in zip(outputs, ranks.inputs, strict=True)
    ]
    assert_close(sum(forces), expected.force)


@pytest.mark.parametrize("case", ["parameters", "first type", "dpa2", "charge", "charge, one layer"])
def test_structures_of_any_sizes_join_to_one_frame(case):
    model = model_of(case)
    for batch in awkward_batches():
        structures = [with_extras(structure, model, seed) for seed, structure in enumerate(batch)]
        inputs = engine_inputs(structures, model.graph_spec)
        outputs = PredictionFunction(model)(inputs)
        expected = as_in_training(model, structures)
        assert_close(outputs.atom_energy, expected.atom_energy)
        assert_close(at_owners(outputs.force, inputs, len(expected.force)), expected.force)


@pytest.mark.parametrize("case", ["se_e2_a", "dpa2"])
def test_forces_are_finite_differences_of_the_weighted_energies(case):
    function = PredictionFunction(model_of(case))
    inputs = engine_inputs([CELL], function.model.graph_spec).weighted_by_position(1)
    weights = inputs.coord[0, :14, 1]
    step = torch.zeros_like(inputs.coord)
    step[..., :3] = 1e-6 * torch.from_numpy(np.random.default_rng(0).normal(size=step[..., :3].shape))
    before, after = (function(inputs._replace(coord=inputs.coord + side * step)) for side in (-1, 1))
    work = (function(inputs).force[:, :, 0] * step[..., :3]).sum()
    drop = (before.atom_energy - after.atom_energy).flatten() @ weights / 2
    assert work.item() == pytest.approx(drop.item(), rel=1e-6)


@pytest.mark.parametrize("case", ["se_e2_a", "se_e2_r", "dpa1_plain", "dpa1_concat", "dpa2", "dpa2_plain"])
def test_the_table_serves_within_its_reach_and_the_exact_form_below_it(case):
    model = model_of(case)
    inputs = rank_inputs(CELL, np.arange(14))
    batch = build_batch([CELL], model.graph_spec)
    exact = as_in_training(model, [CELL])
    for reach in (0.99 * batch.shortest, 1.01 * batch.shortest):
        expected = exact
        if reach < batch.shortest:  # so coarse a table that it can be told from the exact form
            expected = collect(differentiate(model, batch.graph.with_table(16, reach), training=False), batch)
            assert (expected.force - exact.force).abs().max() > 1e-13
        outputs = PredictionFunction(model, make_grid(16, reach, model.device))(inputs)
        assert_close(outputs.atom_energy, expected.atom_energy, 1e-14)
        assert_close(at_owners(outputs.force, inputs, 14), expected.force, 1e-14)


def test_a_virtual_atom_has_no_energy():
    function = PredictionFunction(model_of("se_e2_a"))
    coord = torch.tensor([[[0.0, 0, 0], [0, 0, 0], [1, 0, 0]]], dtype=torch.float64)
    nlist = torch.tensor([[[2, -1], [-1, -1], [0, -1]]])
    outputs = function(EngineInputs(coord, torch.tensor([[0, -1, 1]]), nlist, torch.arange(3)[None]))
    assert (outputs.atom_energy.flatten() != 0).tolist() == [True, False, True]


@pytest.mark.parametrize("fault", ["coincide", "NaN", "charge"])
def test_inputs_without_a_result_stop_an_engine_and_give_python_nan(fault):
    function = PredictionFunction(model_of("charge"))
    inputs = engine_inputs([with_extras(CELL, function.model)], function.model.graph_spec)
    if fault == "charge":
        inputs.charge_spin[0, 0] = 100
    else:
        inputs.coord[0, inputs.nlist[0, 0, 0], :3] = inputs.coord[0, 0, :3] + (
            1e-8 if fault != "NaN" else np.nan
        )
    assert function(inputs).atom_energy.isnan().all()
    with pytest.raises(RuntimeError, match="no finite result"):
        function(inputs._replace(coord=inputs.coord[..., :3]))
