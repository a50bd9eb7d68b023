"""Fitting a pair potential by linear least squares, to learn which virials a set of forces implies.

It is a poor model of most materials. It is still good enough to tell which way a stress points.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dptrain.data.system import Frame
from dptrain.graph.edges import Edges
from dptrain.graph.structure import Floats, Ints

CUTOFF = 5.0  # Å
# The places of xx yy zz yz xz xy in a tensor.
VOIGT = ([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1])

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


class _Design(NamedTuple):
    """How a frame's results depend on the unknowns.

    Attributes:
        unknowns: (used,) those that have an effect.
        force: (3 · atoms, used), with all x components first.
        virial: (6, used), per atom.
    """

    unknowns: Ints
    force: Floats
    virial: Floats


class _Equations(NamedTuple):
    """A sum of squared residuals, as `slopes · normal · slopes − 2 moments · slopes + squares`."""

    normal: Floats
    moments: Floats
    squares: float

    def unexplained(self, slopes: Floats) -> float:
        """Return the share of the targets' squares that these slopes leave."""
        return float(slopes @ self.normal @ slopes - 2 * self.moments @ slopes) / self.squares + 1


class PairFit:
    """The pair potential whose forces are closest to those of some frames."""

    def __init__(self, examples: Sequence[Example], n_types: int) -> None:
        """Fit the forces of `examples`, all of which must have them."""
        counts = Counter(kind for example in examples for kind in example.frame.structure.atype.tolist())
        frequent = [kind for kind, _ in counts.most_common(_MOST_KINDS)]
        n_kinds = len(frequent)
        self._kinds = np.full(n_types, n_kinds - 1)
        self._kinds[frequent] = np.arange(n_kinds)
        self._size = n_kinds * (n_kinds + 1) // 2 * _KNOTS

        self._virial_design = np.zeros((len(examples), 6, self._size))
        self._forces = self._force_equations(examples)
        self._slopes = self._solve(self._forces.normal, self._forces.moments)

    def predict(self, example: Example) -> tuple[Floats, Floats]:
        """Return a frame's forces, (atoms, 3) in eV/Å, and its virial, (6,) in eV per atom."""
        edges = example.edges
        below, fraction = self._interpolation(example)
        slope = (1 - fraction) * self._slopes[below] + fraction * self._slopes[below + 1]
        pull = edges.vector.T * (slope / edges.distance)
        n_atoms = len(example.frame.structure.atype)
        force = np.stack(
            [np.bincount(edges.center.astype(np.int64), along, n_atoms) for along in pull], axis=1
        )
        # Each pair is listed from both of its ends.
        return force.astype(np.float64), -0.5 * (pull @ edges.vector)[VOIGT] / n_atoms

    def misfit_with(self, virials: Floats) -> float:
        """Fit the forces together with these virials, and return the sum of the shares left unexplained.

        The forces of a small cell or of a crystal leave much of a potential open. This tells whether any
        pair potential agrees with both. Only the virials' variation counts, since their mean is no pair term.

        Args:
            virials: (examples, 6) in eV per atom.
        """
        design = self._virial_design - self._virial_design.mean(axis=0)
        targets = virials - virials.mean(axis=0)
        parts = [self._forces]
        # The diagonal varies far more than the shear terms, so each of the two is a share of its own.
        for components in (slice(0, 3), slice(3, 6)):
            rows = design[:, components].reshape(-1, self._size)
            values = targets[:, components].ravel()
            if values.any():
                parts.append(_Equations(rows.T @ rows, rows.T @ values, float(values @ values)))
        weights = [self._forces.squares / part.squares for part in parts]
        normal = np.sum([weight * part.normal for weight, part in zip(weights, parts, strict=True)], axis=0)
        moments = np.sum([weight * part.moments for weight, part in zip(weights, parts, strict=True)], axis=0)
        slopes = self._solve(normal, moments)
        return sum(part.unexplained(slopes) for part in parts)

    def _force_equations(self, examples: Sequence[Example]) -> _Equations:
        """Return the equations of the forces, and note the design of the virials on the way."""
        normal = np.zeros((self._size, self._size))
        moments = np.zeros(self._size)
        squares = 0.0
        for number, example in enumerate(examples):
            force = example.frame.labels["force"].T.ravel()
            weight = 1 / (_USUAL_FORCE**2 + float(np.mean(force**2)))
            design = self._design(example)
            normal[np.ix_(design.unknowns, design.unknowns)] += weight * design.force.T @ design.force
            moments[design.unknowns] += weight * design.force.T @ force
            squares += weight * float(force @ force)
            self._virial_design[number][:, design.unknowns] = design.virial
        return _Equations(normal, moments, squares)

    def _solve(self, normal: Floats, moments: Floats) -> Floats:
        """Return the slope of each pair of kinds at each knot, flat and in eV/Å."""
        curvature = np.diff(np.eye(_KNOTS), 2, axis=0)
        penalty = np.kron(np.eye(self._size // _KNOTS), curvature.T @ curvature + 1e-6 * np.eye(_KNOTS))
        smoothed = normal + _SMOOTHING * (1e-9 + np.trace(self._forces.normal) / self._size) * penalty
        free = np.arange(self._size) % _KNOTS != _KNOTS - 1
        slopes = np.zeros(self._size)
        slopes[free] = np.linalg.solve(smoothed[np.ix_(free, free)], moments[free])
        return slopes

    def _design(self, example: Example) -> _Design:
        edges = example.edges
        n_atoms = len(example.frame.structure.atype)
        below, fraction = self._interpolation(example)
        # Each edge counts twice: for the knot below its length, and for the one above.
        unknowns, column = np.unique(np.concatenate([below, below + 1]), return_inverse=True)
        vector = np.tile(edges.vector.T, 2)
        pull = vector * np.concatenate([1 - fraction, fraction]) / np.tile(edges.distance, 2)
        cell = np.tile(edges.center.astype(np.int64), 2) * len(unknowns) + column
        force = [np.bincount(cell, along, n_atoms * len(unknowns)) for along in pull]
        virial = [np.bincount(column, term, len(unknowns)) for term in pull[VOIGT[0]] * vector[VOIGT[1]]]
        return _Design(
            unknowns, np.reshape(force, (3 * n_atoms, len(unknowns))), -0.5 * np.array(virial) / n_atoms
        )

    def _interpolation(self, example: Example) -> tuple[Ints, Floats]:
        """Return, for each edge, the unknown at the knot below its length and its way to the next knot."""
        edges = example.edges
        kinds = self._kinds[example.frame.structure.atype]
        low = np.minimum(kinds[edges.center], kinds[edges.neighbor])
        high = np.maximum(kinds[edges.center], kinds[edges.neighbor])
        pair = high * (high + 1) // 2 + low
        position = edges.distance / _SPACING
        knot = np.minimum(position.astype(np.int64), _KNOTS - 2)
        return pair * _KNOTS + knot, position - knot
