"""The packer, eager and traced, against lists that are chosen atom by atom in plain Python."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from models import RCUT

from dptrain.compile.internals.symbolic import trace_symbolically
from dptrain.graph.graph import ExtraInput, GraphSpec, ListSpec
from dptrain.graph.pack import listed_pairs, pack

N_TYPES = 3
LISTS = {
    "by_type": {"sel": ListSpec(RCUT, (5, 7, 4), by_type=True)},
    "two_layouts": {"outer": ListSpec(RCUT, 20, by_type=True), "inner": ListSpec(3.0, 7)},
    "angles": {"edges": ListSpec(RCUT, 20), "arms": ListSpec(3.0, 9, open_cutoff=True, angles=True)},
}


def make_spec(lists, *, truncate=False, exclude=False):
    return GraphSpec(
        n_types=N_TYPES,
        neighbor_lists=LISTS[lists],
        truncate=truncate,
        removed_pairs=((1, 0),) if exclude else (),
        silent_pairs=((2, 2), (0, 2)) if exclude else (),
        extras={"aparam": ExtraInput(1)},
        dtype=torch.float64,
    )


def engine_input(n_own, n_ghosts, *, rattle, spacing=1.5):
    """Return coordinates, types and a shuffled list with a skin of 1 Å and holes.

    Without rattling, distances tie, and some pairs lie at exactly the inner cutoff.
    """
    rng = np.random.default_rng(n_own)
    n_all = n_own + n_ghosts
    sites = rng.permutation(np.indices((4, 4, 4)).reshape(3, -1).T)[:n_all]
    coord = spacing * (sites + rng.uniform(-rattle, rattle, sites.shape))
    neighbors = np.full((n_own, n_all + 2), -1)
    for atom, row in enumerate(neighbors):
        distance = np.linalg.norm(coord - coord[atom], axis=1)
        near = np.flatnonzero((distance > 0) & (distance < RCUT + 1))
        row[: len(near)] = near
        rng.shuffle(row)
    return tuple(map(torch.from_numpy, (coord, rng.integers(N_TYPES, size=n_all), neighbors)))


INPUTS = {
    "liquid": engine_input(23, 30, rattle=0.2),
    "lattice": engine_input(30, 34, rattle=0),
    "gas": engine_input(9, 5, rattle=0.2, spacing=3.0),
    "no_edges": engine_input(3, 0, rattle=0, spacing=9.0),
    "one_atom": engine_input(1, 20, rattle=0.2),
    "only_ghosts": engine_input(0, 5, rattle=0.2),
    "nothing": engine_input(0, 0, rattle=0),
}


def packed_from(coord, atype, neighbors, spec, *, padded=False):
    n_own = neighbors.shape[0]
    x_of_own = coord[:, :1].index_select(0, torch.arange(n_own))
    pairs = listed_pairs(coord, neighbors, spec.rcut)
    return pack(pairs, atype, n_own, spec, extras={"aparam": x_of_own}, padded=padded)


def expected_list(atom, coord, atype, spec, list_spec):
    """Return the neighbours that one atom has in a list, and its row of `empty`."""
    vectors = coord - coord[atom]
    distance = np.linalg.norm(vectors, axis=1)
    near = [other for other in range(len(coord)) if 0 < distance[other] <= spec.rcut]
    near.sort(key=lambda other: (distance[other].round(8), *vectors[other, ::-1].round(8)))
    if spec.truncate:
        near = near[: list_spec.capacity]
    if spec.truncate and isinstance(list_spec.sel, tuple):
        of_type = [[other for other in near if atype[other] == kind] for kind in range(N_TYPES)]
        near = [other for others, sel in zip(of_type, list_spec.sel, strict=True) for other in others[:sel]]
    near = [other for other in near if distance[other] <= list_spec.rcut]
    if list_spec.open_cutoff:
        near = [other for other in near if distance[other] != list_spec.rcut]

    def without(excluded, others):
        return [other for other in others if {atype[atom], atype[other]} not in map(set, excluded)]

    near = without(spec.removed_pairs, near)
    if isinstance(list_spec.sel, tuple):
        empty = list(list_spec.sel - np.bincount(atype[near], minlength=N_TYPES))
    else:
        empty = [list_spec.sel - len(near)]
    return sorted(without(spec.silent_pairs, near)), empty


def assert_packs(graph, order, position, coord, atype, n_own, spec):
    coord = coord.numpy()
    atype = atype.numpy()
    assert order[position].tolist() == list(range(n_own))
    assert graph.atype[position].tolist() == atype[:n_own].tolist()
    assert graph.atype.tolist() == np.repeat(range(N_TYPES), graph.group_sizes).tolist()
    assert graph.aparam[position, 0].tolist() == coord[:n_own, 0].tolist()
    assert graph.first_type[position].tolist() == atype[:1].tolist() * n_own
    assert all(
        tensor.shape[axis] >= 2
        for tensor, axes in zip(graph.flatten().values(), graph.varying_axes(), strict=True)
        for axis in axes
    )

    for name, list_spec in spec.neighbor_lists.items():
        rows = graph.neighbor_lists[name]
        row_center = torch.arange(len(order)) if rows.center is None else rows.center
        center = order[row_center][:, None].expand_as(rows.live)[rows.live].numpy()
        neighbor = rows.neighbor[rows.live].numpy()
        assert (center < n_own).all()
        for atom in range(n_own):
            neighbors, empty = expected_list(atom, coord, atype, spec, list_spec)
            assert sorted(neighbor[center == atom]) == neighbors
            assert rows.empty[position[atom]].tolist() == empty
        np.testing.assert_array_equal(rows.vector.mT[rows.live], coord[neighbor] - coord[center])
        assert (rows.vector.mT[~rows.live].norm(dim=1) > list_spec.rcut).all()
        assert rows.neighbor.min() >= 0 and rows.neighbor.max() < len(coord) + 2

        if list_spec.by_type:
            row_type = rows.neighbor_type[:, None].expand_as(rows.live)
            assert row_type[rows.live].tolist() == atype[neighbor].tolist()
            group = rows.neighbor_type * N_TYPES + graph.atype[rows.center]
            assert group.tolist() == np.repeat(range(N_TYPES**2), rows.group_sizes).tolist()
        if list_spec.angles:
            assert_angles(rows, graph.main_list)


def assert_angles(arms, main_list):
    assert torch.equal(main_list.vector.mT.flatten(0, 1)[arms.link][arms.live], arms.vector.mT[arms.live])
    assert torch.equal(arms.link // main_list.live.shape[1], arms.center[:, None].expand_as(arms.link))
    used = arms.live.any(1).nonzero().flatten().tolist()
    center = arms.center.tolist()
    expected = [pair for pair in itertools.product(used, used) if center[pair[0]] == center[pair[1]]]
    tiles = zip(arms.first.tolist(), arms.second.tolist(), strict=True)
    assert Counter(tile for tile in tiles if set(tile) & set(used)) == Counter(expected)


@pytest.mark.parametrize("exclude", [False, True])
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("lists", LISTS)
def test_lists_match_those_chosen_atom_by_atom(lists, truncate, exclude):
    spec = make_spec(lists, truncate=truncate, exclude=exclude)
    for (coord, atype, neighbors), padded in itertools.product(INPUTS.values(), [False, True]):
        packed = packed_from(coord, atype, neighbors, spec, padded=padded)
        assert_packs(*packed, coord, atype, len(neighbors), spec)


@pytest.mark.parametrize(("lists", "cut"), [("by_type", True), ("two_layouts", False), ("angles", True)])
def test_one_trace_packs_inputs_of_all_sizes(lists, cut):
    spec = make_spec(lists, truncate=cut, exclude=cut)

    def flat(*inputs):
        graph, order, position = packed_from(*inputs, spec)
        return order, position, graph.flatten()

    traced = trace_symbolically(flat, INPUTS["liquid"], [(0,), (0,), (0, 1)], {})
    example = packed_from(*INPUTS["liquid"], spec).graph
    for coord, atype, neighbors in INPUTS.values():
        order, position, tensors = traced(coord, atype, neighbors)
        assert_packs(example.with_tensors(tensors), order, position, coord, atype, len(neighbors), spec)


def test_rounding_does_not_decide_on_pairs_at_a_cutoff():
    coord, atype, neighbors = INPUTS["lattice"]
    for lists in ("two_layouts", "angles"):
        spec = make_spec(lists)
        exact = packed_from(coord, atype, neighbors, spec).graph.flatten()
        for scale in (1 - 1e-14, 1 + 1e-14):
            scaled = packed_from(coord * scale, atype, neighbors, spec).graph.flatten()
            torch.testing.assert_close(scaled, exact)


def test_types_that_do_not_fit_in_a_byte_keep_their_rows():
    coord, atype, neighbors = INPUTS["liquid"]
    spec = make_spec("two_layouts")
    few = packed_from(coord, atype, neighbors, spec).graph.main_list
    many = packed_from(coord, 256 * atype, neighbors, replace(spec, n_types=513)).graph.main_list
    assert torch.equal(many.neighbor_type, 256 * few.neighbor_type)
    assert torch.equal(many.vector, few.vector)
