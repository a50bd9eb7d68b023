"""The invariants that DPA4C forms of an atom's moments: products of two, three and four of them.

The *moment* of degree l is (2l + 1 orders, channels). An atom's moments are tiny, so the atoms are the last
axis of every tensor here. Each product is then a loop along the atoms, which vectorises.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, permutations, product

import numpy as np
import torch
from torch import Tensor, nn

from dptrain.graph.structure import Floats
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


def _distinct_entries(degrees: Sequence[int], widths: Sequence[int]) -> tuple[list[int], list[float]]:
    """Choose one of each set of equal entries in a flattened product of moments of these degrees.

    Returns:
        Their places, and factors that give them the norm of the whole product.
    """
    places = []
    factors = []
    for place, channels in enumerate(product(*map(range, widths))):
        labelled = tuple(zip(degrees, channels, strict=True))
        if list(labelled) == sorted(labelled):
            equal = {
                order for order in permutations(labelled) if [each[0] for each in order] == list(degrees)
            }
            places.append(place)
            factors.append(math.sqrt(len(equal)))
    return places, factors


def _mix_channels(moment: Tensor, matrix: Tensor) -> Tensor:
    """Multiply (orders, channels, atoms) by (channels, new channels)."""
    return (moment[:, :, None] * matrix[:, :, None]).sum(1)


class Invariants(nn.Module):
    """Maps the moments of the degrees from 1 to (invariants, atoms).

    Attributes:
        alignments: Their results are added to the moments of the degrees 1 and 2.
        probes: They reduce those two to the few channels that enter products of three. An identity stands
            where there is nothing to reduce.
        couplings: Those of all `triples`, flattened and joined.
        kept, factors: (invariants,) the distinct ones among all products, and their scales.
    """

    couplings: Tensor
    kept: Tensor
    factors: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        """Make the invariants of moments that have these channels, from degree 1 on."""
        super().__init__()
        ranks = [widths[1], 2, *widths[2:]]
        self.alignments = nn.ModuleList(Linear(width, width, bias=False) for width in widths[:2])
        self.probes = nn.ModuleList(map(_orthonormal_map, widths, ranks))
        self.triples = _degree_triples(len(widths))

        forms = [((degree, degree), (width, width)) for degree, width in enumerate(widths, 1)]
        products: list[tuple[Sequence[int], Sequence[int]]] = [*forms]
        products += [(triple, [ranks[degree - 1] for degree in triple]) for triple in self.triples]
        kept: list[int] = []
        factors: list[float] = []
        start = 0
        for degrees, sizes in products:
            places, own_factors = _distinct_entries(degrees, sizes)
            kept += [start + place for place in places]
            factors += own_factors
            start += math.prod(sizes)
        # The coupling's norm of 1 makes a tensor's product with a vector √5 times too short.
        kept += range(start, start + ranks[0] * ranks[1])
        factors += [5.0] * (ranks[0] * ranks[1])

        self.channels = len(kept)
        couplings = np.concatenate([_coupling(triple).ravel() for triple in self.triples])
        self.register_buffer("couplings", torch.from_numpy(couplings), persistent=False)
        self.register_buffer("kept", torch.tensor(kept), persistent=False)
        self.register_buffer("factors", torch.tensor(factors, dtype=torch.float64), persistent=False)

    def forward(self, moments: Sequence[Tensor]) -> Tensor:
        """Return the invariants of moments that are each (orders, channels, atoms)."""
        aligned = list(moments)
        for index, alignment in enumerate(self.alignments):
            assert isinstance(alignment, Linear)
            aligned[index] = moments[index] + _mix_channels(moments[index], alignment.w)
        probed = [
            _mix_channels(moment, probe.w) if isinstance(probe, Linear) else moment
            for moment, probe in zip(aligned, self.probes, strict=True)
        ]

        products = [(moment[:, :, None] * moment[:, None]).sum(0).flatten(0, 1) for moment in aligned]
        sizes = [math.prod(2 * degree + 1 for degree in triple) for triple in self.triples]
        for triple, coupling in zip(self.triples, self.couplings.split(sizes), strict=True):
            first, second, third = (probed[degree - 1] for degree in triple)
            with_third = coupling.view(-1, third.shape[0]) @ third.flatten(1)
            with_third = with_third.view(first.shape[0], second.shape[0], 1, *third.shape[1:])
            with_two = (with_third * second[:, :, None]).sum(1)
            products.append((with_two[:, None] * first[:, :, None, None]).sum(0).flatten(0, 2))
            if triple == _VECTORS_AND_TENSOR:
                of_four = (with_two * with_two).sum(0).transpose(0, 1).flatten(0, 1)
        return take(torch.cat([*products, of_four]), self.kept) * self.factors[:, None]


def _orthonormal_map(width: int, rank: int) -> nn.Module:
    """Return a map that starts as a projection on `rank` random directions, unless that would be all."""
    if rank == width:
        return nn.Identity()
    linear = Linear(width, rank, bias=False)
    nn.init.orthogonal_(linear.w)
    return linear
