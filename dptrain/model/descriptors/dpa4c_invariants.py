"""The invariants that DPA4C forms of an atom's moments: products of two, three and four of them.

The *moment* of degree l is (channels, 2l + 1 orders) for each atom. That is tiny, so the atoms are the last
axis of every tensor here, and each number of an atom is a *row*. The invariants take two rounds, in each of
which new rows are sums of products of two earlier ones. A table lists those terms, so the traced graph is
equally small for every degree.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, count, permutations, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dptrain.graph.structure import Floats, Ints
from dptrain.model.harmonics import triple_means
from dptrain.model.layers import Linear, take

# The two vectors and the tensor whose product also gives the invariants of four factors.
_VECTORS_AND_TENSOR = (1, 1, 2)


def channels_by_degree(channels: int, lmax: int) -> list[int]:
    """Return how many of the leading channels the moment of each degree has."""
    of_vectors = max(4, 2 ** math.ceil(math.log2(channels) / 2))
    return [channels, of_vectors, max(4, of_vectors // 2), *[1] * (lmax - 2)]


def _degree_triples(lmax: int) -> list[tuple[int, ...]]:
    """List the rising triples of degrees above 0 whose product has a part that mirrors keep too."""
    triples = combinations_with_replacement(range(1, lmax + 1), 3)
    return [triple for triple in triples if triple[2] <= triple[0] + triple[1] and sum(triple) % 2 == 0]


def _coupling(degrees: Sequence[int]) -> Floats:
    """Return the tensor that contracts three moments to an invariant. Its norm is 1.

    Its sign is DeePMD-kit's: the first entry that is not 0 is positive, with a vector's axes as x, y, z.
    """
    means = triple_means(*degrees)
    as_signed = means[np.ix_(*([2, 0, 1] if degree == 1 else range(2 * degree + 1) for degree in degrees))]
    first_entry = as_signed[as_signed != 0][0]
    return means * np.sign(first_entry) / np.linalg.norm(means)


def _distinct_entries(
    degrees: Sequence[int], widths: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield the channels of one of each set of equal entries in a product of moments of these degrees.

    Each comes with a factor, so that together they have the norm of the whole product.
    """
    for channels in product(*map(range, widths)):
        labelled = list(zip(degrees, channels, strict=True))
        if labelled == sorted(labelled):
            equal = {
                order for order in permutations(labelled) if [each[0] for each in order] == list(degrees)
            }
            yield channels, math.sqrt(len(equal))


class _Term(NamedTuple):
    """The product of two rows and a factor."""

    first: int
    second: int
    factor: float


def _dot(first: Ints, second: Ints, factor: float) -> list[_Term]:
    return [_Term(*rows, factor) for rows in zip(first.tolist(), second.tolist(), strict=True)]


class _Products(nn.Module):
    """Maps (rows, atoms) to new rows, each of which is the sum of some terms.

    Attributes:
        first, second, factor: (terms,) the fields of each.
        result: (terms,) the new row that each belongs to.
    """

    first: Tensor
    second: Tensor
    factor: Tensor
    result: Tensor

    def __init__(self, sums: Sequence[Sequence[_Term]]) -> None:
        super().__init__()
        self.n_rows = len(sums)
        terms = [term for of_row in sums for term in of_row]
        for name, values in zip(_Term._fields, zip(*terms, strict=True), strict=True):
            self.register_buffer(name, torch.from_numpy(np.array(values)), persistent=False)
        result = np.repeat(np.arange(len(sums)), [len(of_row) for of_row in sums])
        self.register_buffer("result", torch.from_numpy(result), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        terms = take(rows, self.first) * take(rows, self.second) * self.factor[:, None]
        return rows.new_zeros(self.n_rows, rows.shape[1]).index_add(0, self.result, terms)


def _list_terms(widths: Sequence[int], ranks: Sequence[int]) -> tuple[list[list[_Term]], list[list[_Term]]]:
    """Return the terms of the two rounds. The second gives the invariants, in DeePMD-kit's order.

    The rows are the aligned moments, which have these `widths`, then the probed ones, which have these
    `ranks`, and then the results of the first round.
    """
    numbers = count()

    def new_rows(*shape: int) -> Ints:
        return np.fromiter(numbers, np.int64, math.prod(shape)).reshape(shape)

    aligned = {degree: new_rows(width, 2 * degree + 1) for degree, width in enumerate(widths, 1)}
    probed = {degree: new_rows(rank, 2 * degree + 1) for degree, rank in enumerate(ranks, 1)}
    first_round = []
    invariants = []
    for degree, rows in aligned.items():
        for (left, right), factor in _distinct_entries((degree, degree), (len(rows), len(rows))):
            invariants.append(_dot(rows[left], rows[right], factor))

    for triple in _degree_triples(len(widths)):
        first, second, third = (probed[degree] for degree in triple)
        coupled = new_rows(len(third), len(second), first.shape[1])
        for of_third, of_second, matrix in product(third, second, _coupling(triple)):
            entries = np.argwhere(matrix)
            first_round.append([_Term(of_second[j], of_third[k], matrix[j, k]) for j, k in entries])
        for (a, b, c), factor in _distinct_entries(triple, (len(first), len(second), len(third))):
            invariants.append(_dot(first[a], coupled[c, b], factor))
        if triple == _VECTORS_AND_TENSOR:
            # The coupling's norm of 1 makes a tensor's product with a vector √5 times too short.
            of_four = [_dot(vector, vector, 5.0) for vector in coupled.reshape(-1, 3)]
    return first_round, invariants + of_four


class Invariants(nn.Module):
    """Maps the moments of the degrees from 1 to (invariants, atoms).

    Attributes:
        alignments: Their results are added to the moments of the degrees 1 and 2.
        probes: They reduce those two to the few channels that enter products of three and four. An identity
            stands where there is nothing to reduce.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        """Make the invariants of moments that have these channels, from degree 1 on."""
        super().__init__()
        ranks = [widths[1], 2, *widths[2:]]
        self.alignments = nn.ModuleList(Linear(width, width, bias=False) for width in widths[:2])
        self.probes = nn.ModuleList(map(_orthonormal_map, widths, ranks))
        self.first_round, self.second_round = map(_Products, _list_terms(widths, ranks))
        self.channels = self.second_round.n_rows

    def forward(self, moments: Sequence[Tensor]) -> Tensor:
        """Return the invariants of moments that are each (channels, orders, atoms)."""
        aligned = [moment.flatten(1) for moment in moments]
        for index, alignment in enumerate(self.alignments):
            assert isinstance(alignment, Linear)
            aligned[index] = aligned[index] + alignment.w.T @ aligned[index]
        probed = [
            probe.w.T @ moment if isinstance(probe, Linear) else moment
            for moment, probe in zip(aligned, self.probes, strict=True)
        ]
        shapes = [moment.shape[1:] for moment in (*moments, *moments)]
        parts = zip((*aligned, *probed), shapes, strict=True)
        rows = torch.cat([part.unflatten(1, shape).flatten(0, 1) for part, shape in parts])
        return self.second_round(torch.cat([rows, self.first_round(rows)]))


def _orthonormal_map(width: int, rank: int) -> nn.Module:
    """Return a map that starts as a projection on `rank` random directions, unless that would be all."""
    if rank == width:
        return nn.Identity()
    linear = Linear(width, rank, bias=False)
    nn.init.orthogonal_(linear.w)
    return linear
