"""The terms of the losses of dipoles, polarisabilities, densities of states and properties."""

import torch
from torch import Tensor

from dptrain.config.value_loss import DosLossConfig, PropertyLossConfig, TensorLossConfig
from dptrain.model.labels import Labels
from dptrain.model.loss.term import AnyPrediction, LossTerm
from dptrain.targets import ATOM_WEIGHT, DIPOLE, Observable

# The key under which `Labels.values` has the `spread` of a property's readout, repeated for each frame.
SPREAD = "spread"
# DeePMD-kit adds this to a label before it divides an error by it.
_MAPE_OFFSET = 1e-3


class _SquaredTerm(LossTerm):
    """The squared errors of a value. That of a whole frame is reported per atom, and penalised as it is."""

    def _measure(self, delta: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        if self.optional_labels:
            delta = delta * labels.values[ATOM_WEIGHT.name][:, None]
        penalty = delta.square().mean(1)
        return penalty, penalty if self.target.per_atom else penalty / labels.sizes.square()


class _CumulativeTerm(_SquaredTerm):
    """The same for the running sum over a value's components."""

    def _measure(self, delta: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        return super()._measure(delta.cumsum(1), labels)


def tensor_terms(config: TensorLossConfig, observable: Observable) -> list[LossTerm]:
    name = "dipole" if observable == DIPOLE else "polar"
    of_atoms = _SquaredTerm(
        observable.of_atom, "pref_atomic", (config.pref_atomic,) * 2, f"rmse_local_{name}"
    )
    if config.enable_atomic_weight:
        of_atoms.optional_labels[ATOM_WEIGHT.name] = "enable_atomic_weight"
    of_frames = _SquaredTerm(observable.of_frame, "pref", (config.pref,) * 2, f"rmse_global_{name}")
    return [term for term in (of_atoms, of_frames) if any(term.weights)]


def dos_terms(config: DosLossConfig, observable: Observable) -> list[LossTerm]:
    kinds = {
        "dos": (_SquaredTerm, observable.of_frame, "rmse_global_dos"),
        "cdf": (_CumulativeTerm, observable.of_frame, "rmse_global_cdf"),
        "ados": (_SquaredTerm, observable.of_atom, "rmse_local_dos"),
        "acdf": (_CumulativeTerm, observable.of_atom, "rmse_local_cdf"),
    }
    terms: list[LossTerm] = []
    for name in config.active_terms():
        kind, target, column = kinds[name]
        terms.append(kind(target, f"start_pref_{name}", config.prefactors(name), column))
    return terms


class _PropertyMetric(LossTerm):
    """A column of the learning curve, in the label's unit and per atom unless the property is intensive.

    It has the weight 0.
    """

    def __init__(self, observable: Observable, measure: str, beta: float) -> None:
        super().__init__(observable.of_frame, "metric", (0.0, 0.0), measure)
        self.is_rooted = measure == "rmse"
        self._is_intensive = observable.is_averaged
        self._measure_name = measure
        self._beta = beta

    def predicted(self, prediction: AnyPrediction, labels: Labels) -> Tensor:
        total = super().predicted(prediction, labels)
        return total / labels.sizes[:, None] if self._is_intensive else total

    def _measure(self, delta: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        error = self._errors(delta, labels).mean(1)
        return error, error

    def _errors(self, delta: Tensor, labels: Labels, unit: Tensor | float = 1.0) -> Tensor:
        """Return the error of each component, (frames, width). All but mape are measured in `unit`."""
        divisor = 1.0 if self._is_intensive else labels.sizes[:, None]
        if self._measure_name == "mape":
            return (delta / divisor / (labels.values[self.target.name] / divisor + _MAPE_OFFSET)).abs()
        size = (delta / divisor / unit).abs()
        if self._measure_name in ("mse", "rmse"):
            return size.square()
        if self._measure_name == "mae" or not self._beta:
            return size
        return torch.where(size < self._beta, size.square() / (2 * self._beta), size - self._beta / 2)


class _PropertyTerm(_PropertyMetric):
    """What is minimised. It measures the errors in standard deviations of the data."""

    def __init__(self, observable: Observable, measure: str, beta: float) -> None:
        super().__init__(observable, measure, beta)
        self.key = "loss_func"
        self.weights = (1.0, 1.0)
        self.column = None
        self.is_summed = measure not in ("rmse", "mape")

    def __call__(self, prediction: AnyPrediction, labels: Labels) -> tuple[Tensor, Tensor]:
        value, error = super().__call__(prediction, labels)
        # The root has no slope at 0.
        return value.clamp(min=1e-100).sqrt() if self.is_rooted else value, error

    def _measure(self, delta: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        errors = self._errors(delta, labels, labels.values[SPREAD])
        return errors.sum(1) if self.is_summed else errors.mean(1), errors.mean(1)


def property_terms(config: PropertyLossConfig, observable: Observable) -> list[LossTerm]:
    metrics = [_PropertyMetric(observable, measure, config.beta) for measure in dict.fromkeys(config.metric)]
    return [_PropertyTerm(observable, config.loss_func, config.beta), *metrics]
