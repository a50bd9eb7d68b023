"""Padded batches, and batches that are split to avoid padding."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import DESCRIPTORS, awkward_batches, random_model, random_structure

from dptrain.graph.build import build_batch
from dptrain.graph.edges import find_edges
from dptrain.graph.padding import round_up, split_by_padding, split_frames
from dptrain.model.forces import differentiate


def results_and_gradients(model, batch):
    terms = [term[batch.position] for term in differentiate(model, batch.graph, training=True)]
    loss = sum(term.square().sum() for term in terms)
    return terms, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_padding_changes_no_result_and_no_gradient(name):
    model = random_model(name, fitting={"numb_fparam": 1})
    for structures in awkward_batches()[1:5]:
        structures = [replace(structure, fparam=np.array([0.7])) for structure in structures]
        plain, padded = (build_batch(structures, model.graph_spec, padded=flag) for flag in (False, True))
        assert len(padded.graph.atype) == round_up(len(plain.position)) > len(plain.graph.atype)
        torch.testing.assert_close(
            results_and_gradients(model, padded), results_and_gradients(model, plain), rtol=1e-9, atol=1e-10
        )


@pytest.mark.parametrize("name", ["se_e2_a", "dpa2", "dpa3"])
def test_padded_frames_of_one_system_have_few_shapes(name):
    spec = random_model(name).graph_spec
    frames = [random_structure(120, periodic=True, seed=seed) for seed in range(30)]

    def count_shapes(padded):
        graphs = (build_batch([frame], spec, padded=padded).graph for frame in frames)
        return len({tuple(tensor.shape for tensor in graph.flatten().values()) for graph in graphs})

    assert 2 * count_shapes(padded=True) <= count_shapes(padded=False)


def test_rounding_adds_less_than_a_quarter_and_leaves_few_sizes():
    sizes = np.arange(32, 32 * 2**8)
    rounded = np.array([round_up(size) for size in sizes.tolist()])
    assert (sizes <= rounded).all() and (rounded < 1.25 * sizes).all()
    assert len(set(rounded)) == 4 * 8 + 1


def parts_of(structures, spec):
    found = [find_edges(structure, spec.rcut) for structure in structures]
    return split_frames(found, [len(structure.atype) for structure in structures], spec)


def test_a_dense_frame_leaves_its_batch_only_where_it_would_pad_the_others():
    ordinary = [random_structure(n_atoms, periodic=True, seed=n_atoms) for n_atoms in (64, 100, 125)]
    mixed = [ordinary[0], random_structure(1, periodic=True, spacing=1.0), *ordinary[1:]]
    spec = random_model("dpa3").graph_spec
    assert parts_of(ordinary, spec) == [[0, 1, 2]]
    assert parts_of(mixed, spec) == [[0, 2, 3], [1]]
    assert parts_of(mixed, replace(spec, truncate=True)) == [[0, 1, 2, 3]]
    assert parts_of(mixed, random_model("se_e2_a").graph_spec) == [[0, 1, 2, 3]]


def test_small_batches_stay_whole_however_uneven():
    assert split_by_padding([10, 2, 3], [4, 300, 0]) == [[0, 1, 2]]


@pytest.mark.parametrize("max_slots", [None, 20_000])
def test_parts_hold_each_frame_once_with_bounded_padding(max_slots):
    rng = np.random.default_rng(0)
    widths = rng.lognormal(4, 0.8, 200).astype(int)
    n_atoms = rng.integers(1, 200, 200)
    parts = split_by_padding(n_atoms, widths, max_slots)
    assert sorted(frame for part in parts for frame in part) == list(range(200))
    slots = [n_atoms[part].sum() * widths[part].max() for part in parts]
    assert sum(slots) < 2 * n_atoms @ widths < n_atoms.sum() * widths.max()
    if max_slots is None:
        assert len(parts) <= 6
    else:
        assert all(size <= max_slots or len(part) == 1 for size, part in zip(slots, parts, strict=True))
