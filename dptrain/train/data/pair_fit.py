"""A pair potential that is fitted to forces alone, and the virials that it implies.

It is a poor model of most materials. It is still good enough to tell which way a stress points, and one
linear solve fits it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dptrain.data.frame import Frame
from dptrain.graph.edges import Edges
from dptrain.graph.structure import Floats, Ints

CUTOFF = 5.0  # Å

# The slope of the potential is linear between knots, and zero at the last one, which is at the cutoff.
_KNOTS = 26
_SPACING = CUTOFF / (_KNOTS - 1)
# The unknowns grow with the square of the elements, so all but the most frequent ones count as one.
_MOST_KINDS = 7
# The weight of the penalty on the slope's curvature, which bridges distances that the data lacks.
_SMOOTHING = 1e-3
# A frame with forces beyond this RMS, in eV/Å, counts less, so that a few close contacts cannot rule the fit.
_USUAL_FORCE = 1.0


class Example(NamedTuple):
    """A frame, with its pairs of atoms within `CUTOFF`."""

    frame: Frame
    edges: Edges


class _Interpolation(NamedTuple):
    """For each edge, the unknown at the knot below its length, and how far it is towards the next knot."""

    below: Ints
    fraction: Floats


class PairFit:
    """The pair potential whose forces are closest to those of some frames, by least squares."""

    def __init__(self, examples: Sequence[Example], n_types: int) -> None:
        """Fit the forces of `examples`, all of which must have them."""
        counts = Counter(kind for example in examples for kind in example.frame.structure.atype.tolist())
        frequent = [kind for kind, _ in counts.most_common(_MOST_KINDS)]
        n_kinds = len(frequent)
        self._kinds = np.full(n_types, n_kinds - 1)
        self._kinds[frequent] = np.arange(n_kinds)
        self._n_pairs = n_kinds * (n_kinds + 1) // 2
        self._slopes = self._solve(examples)

    def predict(self, example: Example) -> tuple[Floats, Floats]:
        """Return a frame's forces, (atoms, 3) in eV/Å, and its virial, (3, 3) in eV."""
        edges = example.edges
        below, fraction = self._interpolation(example)
        slope = (1 - fraction) * self._slopes[below] + fraction * self._slopes[below + 1]
        pull = edges.vector.T * (slope / edges.distance)
        n_atoms = len(example.frame.structure.atype)
        center = edges.center.astype(np.int64)
        force = np.stack([np.bincount(center, along, n_atoms) for along in pull], axis=1)
        # Each pair is listed from both of its ends.
        return force, -0.5 * pull @ edges.vector

    def _solve(self, examples: Sequence[Example]) -> Floats:
        """Return the slope of each pair of kinds at each knot, flat and in eV/Å."""
        size = self._n_pairs * _KNOTS
        normal = np.zeros((size, size))
        moments = np.zeros(size)
        for example in examples:
            force = example.frame.labels["force"]
            weight = 1 / (_USUAL_FORCE**2 + np.mean(force**2))
            used, design = self._design(example)
            normal[np.ix_(used, used)] += weight * design.T @ design
            moments[used] += weight * design.T @ force.T.ravel()

        curvature = np.diff(np.eye(_KNOTS), 2, axis=0)
        penalty = curvature.T @ curvature + 1e-6 * np.eye(_KNOTS)
        scale = _SMOOTHING * (1 + np.trace(normal) / size)
        normal += scale * np.kron(np.eye(self._n_pairs), penalty)
        free = np.arange(size) % _KNOTS != _KNOTS - 1
        slopes = np.zeros(size)
        slopes[free] = np.linalg.solve(normal[np.ix_(free, free)], moments[free])
        return slopes

    def _design(self, example: Example) -> tuple[Ints, Floats]:
        """Return the unknowns that a frame depends on, and their forces, (3 · atoms, unknowns)."""
        edges = example.edges
        below, fraction = self._interpolation(example)
        used, column = np.unique(np.concatenate([below, below + 1]), return_inverse=True)
        n_atoms = len(example.frame.structure.atype)
        cell = np.tile(edges.center.astype(np.int64), 2) * len(used) + column
        share = np.concatenate([1 - fraction, fraction])
        directions = np.tile(edges.vector.T / edges.distance, 2)
        sums = [np.bincount(cell, share * along, n_atoms * len(used)) for along in directions]
        return used, np.reshape(sums, (3 * n_atoms, len(used)))

    def _interpolation(self, example: Example) -> _Interpolation:
        edges = example.edges
        kinds = self._kinds[example.frame.structure.atype]
        low = np.minimum(kinds[edges.center], kinds[edges.neighbor])
        high = np.maximum(kinds[edges.center], kinds[edges.neighbor])
        pair = high * (high + 1) // 2 + low
        position = edges.distance / _SPACING
        knot = np.minimum(position.astype(np.int64), _KNOTS - 2)
        return _Interpolation(pair * _KNOTS + knot, position - knot)
