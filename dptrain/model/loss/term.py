"""The base class of the terms of a loss, and the predictions that they compare with the labels."""

from typing import NamedTuple

from torch import Tensor

from dptrain.model.forces import AtomTerms, Prediction
from dptrain.model.labels import Labels
from dptrain.model.values import AtomValues
from dptrain.targets import Target


class ValuePrediction(NamedTuple):
    """The counterpart of `Prediction` for a model of a value.

    Attributes:
        value: (frames, ...) the sum over each frame's atoms.
        atom_value: (atoms, ...)
    """

    value: Tensor
    atom_value: Tensor


AnyPrediction = Prediction | ValuePrediction


def predicted_rows(terms: AtomTerms | AtomValues, labels: Labels) -> AnyPrediction:
    """Return a model's results in float64, with the rows of `labels`."""
    if isinstance(terms, AtomValues):
        return ValuePrediction(labels.sum_frames(terms.value), terms.value)
    energy, force, virial = (term.double() for term in terms)
    return Prediction(labels.sum_frames(energy), energy, force, labels.sum_frames(virial))


class LossTerm:
    """The mean penalty on the errors of one target.

    Attributes:
        key: A key of the input that sets its weight.
        weights: Its weight in the loss at `start_lr`, and as the learning rate goes to 0.
        column: The name of its reported error, or None if it has none.
        labels: The names of the labels that a frame needs in order to count.
        optional_labels: Those that it reads where a frame has them, each with the key, if any, that has
            no effect without it.
        is_rooted: Whether its reported error is the square root of the mean that it returns.
        is_summed: Whether it is a sum over the rows, so that the parts of a batch need no shares.
    """

    is_rooted = True
    is_summed = False

    def __init__(self, target: Target, key: str, weights: tuple[float, float], column: str | None) -> None:
        self.target = target
        self.key = key
        self.weights = weights
        self.column = column
        self.labels = {target.name}
        self.optional_labels: dict[str, str] = {}

    def prefactor(self, decay: float) -> float:
        """Return the term's weight in the loss when the learning rate is `decay` times `start_lr`."""
        start, limit = self.weights
        return limit + (start - limit) * decay

    def mask(self, labels: Labels) -> Tensor:
        """Return 1 for each row that counts, and else 0."""
        return labels.masks[self.target.name]

    def predicted(self, prediction: AnyPrediction, labels: Labels) -> Tensor:
        """Return what is compared with the label."""
        predicted: Tensor = getattr(prediction, self.target.output)
        return predicted

    def __call__(self, prediction: AnyPrediction, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return the term without its prefactor, and the mean of its rows' errors.

        The data's weights multiply the rows of the term, and never the error. The mean is over the number of
        rows, not the sum of their weights: that would cancel the weight in a batch of one frame.
        """
        delta = self.predicted(prediction, labels) - labels.values[self.target.name]
        penalty, error = self._measure(delta[..., None].flatten(1), labels)
        mask = self.mask(labels)
        rows = self._scale_rows(mask, labels)
        row_shares = rows / mask.sum().clamp(min=1)
        weights = labels.weights[self.target.name] * (rows if self.is_summed else row_shares)
        return (penalty * weights).sum(), (error * row_shares).sum()

    def _measure(self, delta: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return the penalty and the error of each row, from prediction minus label as (rows, components)."""
        raise NotImplementedError

    def _scale_rows(self, mask: Tensor, labels: Labels) -> Tensor:
        """Return what multiplies each row in both the term and its reported error."""
        return mask
