"""Deciding which interpretation of some frames' virials agrees with the virials that their forces imply.

The implied virials come from a crude model, which gets their mean wrong. So only their variation from frame
to frame is compared, and an interpretation wins only on strong evidence in several independent components.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dptrain.graph.structure import Floats

FEWEST_FRAMES = 6

_SHEARS = (3, 4, 5)
# A component agrees if it correlates at least this well, and this many standard errors from zero.
_LEAST_CORRELATION = 0.6
_LEAST_SIGNIFICANCE = 2.5
# A shear term that an interpretation moves must correlate by this much better than in its old place.
_LEAST_GAIN = 0.45
# The components that agree must vary in this many independent ways. A scan of one strain has only one, and
# correlates perfectly, in one direction or the other, with any model at all.
_FEWEST_DIMENSIONS = 3
_SMALLEST_EIGENVALUE = 0.1
# In eV per atom. Less variation than this is rounding.
_SMALLEST_SPREAD = 1e-7


class Interpretation(NamedTuple):
    """A way to read virials.

    Attributes:
        sign: What they are multiplied by.
        order: The shear terms that stand in the places of yz, xz and xy, as 3 for yz, 4 for xz and 5 for xy.
    """

    sign: int
    order: tuple[int, ...]

    def reordered(self, labels: Floats) -> Floats:
        """Return (frames, 6) labels with each shear term moved to its own place. The sign stays."""
        result = np.empty_like(labels)
        result[:, [0, 1, 2, *self.order]] = labels
        return result


AS_GIVEN = Interpretation(1, _SHEARS)
INTERPRETATIONS = [
    Interpretation(sign, order) for sign in (1, -1) for order in itertools.permutations(_SHEARS)
]


class Match(NamedTuple):
    """The interpretation that agrees with the forces.

    Attributes:
        correlation: Its mean over the components that agree.
        correlation_as_given: The same without the interpretation.
        scale: How many times larger the labels are than the implied virials.
    """

    interpretation: Interpretation
    correlation: float
    correlation_as_given: float
    scale: float


def match_virials(labels: Floats, implied: Floats) -> Match | None:
    """Return the interpretation of `labels` that agrees with `implied`, or None if the frames do not tell.

    Args:
        labels, implied: (frames, 6) in eV per atom, as xx yy zz yz xz xy, in the order of the data.
    """
    if len(labels) < FEWEST_FRAMES:
        return None
    given = _standardized(labels)
    expected = _standardized(implied)
    # The row is the place in the labels, and the column is the implied component.
    correlations = given.T @ expected / len(labels)
    threshold = _threshold(given, expected)

    def by_place(interpretation: Interpretation) -> Floats:
        return interpretation.sign * correlations[np.arange(6), [0, 1, 2, *interpretation.order]]

    best = max(INTERPRETATIONS, key=lambda interpretation: by_place(interpretation).sum())
    found = by_place(best)
    components = np.array([0, 1, 2, *best.order])
    needed = threshold[np.arange(6), components]
    agrees = found >= needed
    moved = components != np.arange(6)
    gain = found - by_place(Interpretation(best.sign, _SHEARS))

    is_contradicted = (found <= -np.minimum(needed, _LEAST_CORRELATION)).any()
    moves_are_proven = agrees[moved].all() and (gain[moved] >= _LEAST_GAIN).all()
    if is_contradicted or not moves_are_proven or not _is_broad(given, agrees):
        return None
    shears = [place for place in _SHEARS if agrees[place]]
    scale = _spread(labels[:, shears]) / _spread(implied[:, components[shears]])
    return Match(best, float(found[agrees].mean()), float(by_place(AS_GIVEN)[agrees].mean()), scale)


def alignments(labels: Floats, implied: Floats, interpretation: Interpretation) -> Floats:
    """Return, for each frame, the cosine between its interpreted label and its implied virial.

    The pressure is left out, since the fit does not know it.
    """
    given = _without_pressure(interpretation.sign * interpretation.reordered(labels))
    expected = _without_pressure(implied)
    lengths = np.linalg.norm(given, axis=1) * np.linalg.norm(expected, axis=1)
    return (given * expected).sum(axis=1) / (lengths + _SMALLEST_SPREAD**2)


def _without_pressure(virials: Floats) -> Floats:
    """Return the traceless parts, scaled so that their dot products are those of the full tensors."""
    diagonal = virials[:, :3]
    return np.hstack([diagonal - diagonal.mean(axis=1, keepdims=True), np.sqrt(2) * virials[:, 3:]])


def _standardized(values: Floats) -> Floats:
    """Give each component zero mean and unit variance, and shrink large frames so that no few of them rule.

    A component that does not vary becomes zero.
    """
    centred = values - np.median(values, axis=0)
    varies = centred.std(axis=0) > _SMALLEST_SPREAD
    # Changes of volume are far larger than shears, so the two are shrunk apart.
    for part in (centred[:, :3], centred[:, 3:]):
        squares = (part**2).sum(axis=1, keepdims=True)
        part /= np.sqrt(squares + np.median(squares) + _SMALLEST_SPREAD**2)
    centred -= centred.mean(axis=0)
    return np.divide(centred, centred.std(axis=0), out=np.zeros_like(centred), where=varies)


def _threshold(given: Floats, expected: Floats) -> Floats:
    """Return the correlation that each pair of components needs, (6, 6).

    Neighbouring frames of a trajectory are alike, and count as fewer by Bartlett's formula.
    """
    autocorrelations = ((values[1:] * values[:-1]).mean(axis=0) for values in (given, expected))
    likeness = np.outer(*autocorrelations).clip(0, 1)
    n_independent = len(given) * (1 - likeness) / (1 + likeness)
    standard_error = 1 / np.sqrt(np.maximum(n_independent - 3, 1e-6))  # of Fisher's transform
    return np.where(
        n_independent >= FEWEST_FRAMES - 1,
        np.maximum(_LEAST_CORRELATION, np.tanh(_LEAST_SIGNIFICANCE * standard_error)),
        np.inf,
    )


def _is_broad(given: Floats, agrees: NDArray[np.bool_]) -> bool:
    """Tell whether the components that agree include a shear term, and vary in enough independent ways."""
    eigenvalues = np.linalg.eigvalsh(given[:, agrees].T @ given[:, agrees] / len(given))
    return bool(agrees[3:].any() and (eigenvalues > _SMALLEST_EIGENVALUE).sum() >= _FEWEST_DIMENSIONS)


def _spread(values: Floats) -> float:
    return float(np.abs(values - values.mean(axis=0)).mean())
