"""Neighbour lists against brute force."""

import itertools

import numpy as np
import pytest
from models import RCUT, awkward_batches, random_model

from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.edges import find_edges
from dptrain.graph.structure import Structure


def brute_force(structure, rcut):
    """Return rows of centre, neighbour and vector."""
    box = np.zeros((3, 3)) if structure.box is None else structure.box
    reach = [range(-8, 9) if box.any() and periodic else [0] for periodic in structure.pbc]
    images = np.array(list(itertools.product(*reach))) @ box
    vectors = structure.coord[None, :, None] + images - structure.coord[:, None, None]
    lengths = np.linalg.norm(vectors, axis=-1)
    found = np.nonzero((lengths > 0) & (lengths <= rcut))
    return np.column_stack([*found[:2], vectors[found]])


def in_order(rows):
    return rows[np.lexsort(rows.round(8).T)]


@pytest.mark.parametrize("seed", range(12))
def test_edges_match_brute_force_in_skewed_tiny_and_left_handed_cells(seed):
    rng = np.random.default_rng(seed)
    box = np.diag(rng.uniform(2, 7, 3) * rng.choice([-1, 1], 3)) + np.tril(rng.uniform(-1.5, 1.5, (3, 3)), -1)
    n_atoms = rng.integers(1, 7)
    structure = Structure(rng.uniform(-1, 2, (n_atoms, 3)) @ box, np.zeros(n_atoms, int), box)
    np.testing.assert_allclose(
        in_order(np.column_stack(find_edges(structure, 4.5)[:3])),
        in_order(brute_force(structure, 4.5)),
        atol=1e-12,
    )


@pytest.mark.parametrize("pbc", list(itertools.product([False, True], repeat=3))[1:-1])
@pytest.mark.parametrize("seed", range(6))
def test_edges_match_brute_force_in_partly_periodic_cells(seed, pbc):
    rng = np.random.default_rng([seed, *pbc])
    box = np.diag(rng.uniform(2, 7, 3) * rng.choice([-1, 1], 3)) + np.tril(rng.uniform(-1.5, 1.5, (3, 3)), -1)
    box = box @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    coord = rng.uniform(-1, 2, (rng.integers(1, 12), 3)) @ box
    box[~np.array(pbc)] *= [1, 0, 1e-3][seed % 3]  # the other vectors must not matter
    structure = Structure(coord, np.zeros(len(coord), int), box, pbc=pbc)
    np.testing.assert_allclose(
        in_order(np.column_stack(find_edges(structure, 4.5)[:3])),
        in_order(brute_force(structure, 4.5)),
        atol=1e-12,
    )


@pytest.mark.parametrize("box", [None, 500 * np.eye(3)])
def test_a_crowd_is_refused_wherever_the_vacuum_hides_it(box):
    coord = np.random.default_rng(0).uniform(-2, 2, (100_000, 3))  # 10¹⁰ edges
    with pytest.raises(UserError, match="limit of 10000 neighbours"):
        find_edges(Structure(coord, np.zeros(len(coord), int), box), 4.0)


@pytest.mark.parametrize("name", ["se_e2_a", "dpa1_attention"])
def test_rows_hold_every_edge_once(name):
    structures = awkward_batches()[1]
    batch = build_batch(structures, random_model(name).graph_spec)
    rows = batch.graph.main_list
    original = batch.position.argsort().numpy()
    row, slot = rows.live.numpy().nonzero()
    center = row if rows.center is None else rows.center.numpy()[row]
    actual = np.column_stack(
        [original[center], original[rows.neighbor[row, slot]], rows.vector[row, :, slot]]
    )

    starts = np.cumsum([0] + [len(structure.atype) for structure in structures])
    expected = [
        brute_force(structure, RCUT) + np.array([start, start, 0, 0, 0])
        for structure, start in zip(structures, starts, strict=False)
    ]
    np.testing.assert_allclose(in_order(actual), in_order(np.concatenate(expected)), atol=1e-12)


def test_a_neighbour_at_exactly_the_cutoff_counts():
    assert len(find_edges(Structure(np.zeros((1, 3)), np.array([0]), 4 * np.eye(3)), 4.0).center) == 6


@pytest.mark.parametrize(
    ("box", "second", "message"),
    [
        (5 * np.eye(3), [5.0, 0, 0], "atoms 0 and 1 .* same place"),
        (None, [0.0, 0, 0], "same place"),
        (0.05 * np.eye(3), [0.02, 0, 0], "lengths are in Å"),
        (np.diag([1e3, 1e3, 1e-5]), [1.0, 0, 0], "too flat"),
        (None, [1e200, 0, 0], "beyond"),
        (np.zeros((3, 3)), [1.0, 0, 0], "too small"),
    ],
)
def test_impossible_structures_are_refused(box, second, message):
    with pytest.raises(UserError, match=f"frame 7: .*{message}"):
        find_edges(Structure(np.array([[0.0, 0, 0], second]), np.array([0, 0]), box, origin="frame 7"), 4.0)
