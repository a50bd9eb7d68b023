"""The terms of the loss, and the errors that the learning curve reports.

The loss is traced with the model. So it never branches on a batch, and what changes from step to step reaches
it as tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dptrain.config.loss import TERMS, LossConfig, TermSpec
from dptrain.model.forces import AtomTerms, Prediction
from dptrain.model.labels import Labels
from dptrain.targets import ATOM_ENERGY_COEFF, ATOM_PREF, LABELS


class LossTerm:
    """The mean penalty on the errors of one target. Subclasses add the options of particular terms.

    Attributes:
        name: The ending of its keys in the input.
        labels: The names of the labels that a frame needs in order to count.
        optional_labels: The names of those that it reads where a frame has them.
        column: The name of its reported error.
    """

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        self.name = spec.name
        self.target = spec.target
        self.labels = {spec.target.name}
        self.optional_labels: set[str] = set()
        self.column = f"mae_{spec.name}" if config.loss_func == "mae" else f"rmse_{spec.name}"
        self._config = config

    def prefactor(self, decay: float) -> float:
        """Return the term's weight in the loss when the learning rate is `decay` times `start_lr`."""
        start, limit = self._config.prefactors(self.name)
        return limit + (start - limit) * decay

    def mask(self, labels: Labels) -> Tensor:
        """Return 1 for each row that counts, and else 0."""
        return labels.masks[self.target.name]

    def predicted(self, prediction: Prediction, labels: Labels) -> Tensor:
        """Return what is compared with the label."""
        predicted: Tensor = getattr(prediction, self.target.output)
        return predicted

    def __call__(self, prediction: Prediction, labels: Labels) -> tuple[Tensor, Tensor]:
        """Return the term without its prefactor, and the mean of its errors' squares or, with mae, sizes.

        The data's weights multiply the rows of the term, and never the error. The mean is over the number of
        rows, not the sum of their weights: that would cancel the weight in a batch of one frame.
        """
        delta = self._delta(prediction, labels)
        mask = self.mask(labels)
        row_shares = self._scale_rows(mask, labels) / mask.sum().clamp(min=1)
        penalty = self._penalty(delta, labels).mean(1)
        error = penalty if self._config.loss_func == "mae" else delta.square().mean(1)
        return (penalty * labels.weights[self.target.name] * row_shares).sum(), (error * row_shares).sum()

    def _penalty(self, delta: Tensor, labels: Labels) -> Tensor:
        """Return the absolute, Huber or squared form of the errors."""
        config = self._config
        if config.loss_func == "mae":
            return self._magnitude(delta)
        if config.use_huber:
            size = self._magnitude(delta)
            bend = config.huber_delta_of(self.name)
            return torch.where(size <= bend, size.square() / 2, bend * (size - bend / 2))
        if self.target.extensive and not config.intensive_ener_virial:
            return delta.square() * labels.sizes[:, None]
        return delta.square()

    def _delta(self, prediction: Prediction, labels: Labels) -> Tensor:
        """Return prediction minus label as (rows, components), per atom if the target is extensive."""
        delta = (self.predicted(prediction, labels) - labels.values[self.target.name])[..., None].flatten(1)
        return delta / labels.sizes[:, None] if self.target.extensive else delta

    def _magnitude(self, delta: Tensor) -> Tensor:
        """Return the sizes of the errors, for the absolute and Huber forms."""
        return delta.abs()

    def _scale_rows(self, mask: Tensor, labels: Labels) -> Tensor:
        """Return what multiplies each row in both the term and its reported error."""
        return mask


class _EnergyTerm(LossTerm):
    """The energy's term, which can weight the atoms' energies by `atom_ener_coeff`."""

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        super().__init__(spec, config)
        if config.enable_atom_ener_coeff:
            self.optional_labels.add(ATOM_ENERGY_COEFF.name)

    def predicted(self, prediction: Prediction, labels: Labels) -> Tensor:
        if self._config.enable_atom_ener_coeff:
            return labels.sum_frames(labels.values[ATOM_ENERGY_COEFF.name] * prediction.atom_energy)
        return prediction.energy


class _ForceTerm(LossTerm):
    """The forces' term, whose errors can be relative to the label, or measured by their length."""

    def _delta(self, prediction: Prediction, labels: Labels) -> Tensor:
        delta = super()._delta(prediction, labels)
        if self._config.relative_f is None:
            return delta
        length = labels.values[self.target.name].norm(dim=1, keepdim=True)
        return delta / (length + self._config.relative_f)

    def _magnitude(self, delta: Tensor) -> Tensor:
        return delta.norm(dim=1, keepdim=True) if self._config.f_use_norm else delta.abs()


class _WeightedForceTerm(_ForceTerm):
    """The term of the forces weighted by `atom_pref`."""

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        super().__init__(spec, config)
        (self.optional_labels if config.use_default_pf else self.labels).add(ATOM_PREF.name)

    def mask(self, labels: Labels) -> Tensor:
        mask = super().mask(labels)
        return mask if self._config.use_default_pf else mask * labels.masks[ATOM_PREF.name]

    def _magnitude(self, delta: Tensor) -> Tensor:
        return delta.abs()  # f_use_norm acts only on the plain term

    def _scale_rows(self, mask: Tensor, labels: Labels) -> Tensor:
        return mask * labels.values[ATOM_PREF.name]


# A term that has no options of its own is a plain `LossTerm`.
_TERM_CLASSES: dict[str, type[LossTerm]] = {"e": _EnergyTerm, "f": _ForceTerm, "pf": _WeightedForceTerm}


class Loss:
    """A weighted sum of terms, whose weights follow the learning rate.

    Attributes:
        terms: The terms that the input switches on.
        labels: The labels that they read.
        columns: The names of the reported errors, in the order of the learning curve.
    """

    def __init__(self, config: LossConfig) -> None:
        self.config = config
        self.terms = [
            _TERM_CLASSES.get(name, LossTerm)(TERMS[name], config) for name in config.active_terms()
        ]
        read = {name for term in self.terms for name in term.labels | term.optional_labels}
        self.labels = [label for name, label in LABELS.items() if name in read]
        self.columns = sorted(["rmse", *(term.column for term in self.terms)])

    def form(self) -> dict[str, Any]:
        """Return, as plain data, all that a trace of the loss depends on. The prefactors are its inputs."""
        prefactors = {f"{end}_pref_{name}" for end in ("start", "limit") for name in TERMS}
        terms = {term.name: repr(term.target) for term in self.terms}
        return self.config.model_dump(mode="json", exclude=prefactors) | {"terms": terms}

    def counts(self, labels: Labels) -> list[float]:
        """Return the number of frames or atoms that count in each term, for labels on the host."""
        return [float(term.mask(labels).sum()) for term in self.terms]

    def factors(self, decay: float, shares: Sequence[float] | None = None) -> Tensor:
        """Return (2, terms): what multiplies each term, and what multiplies its error.

        Args:
            decay: The learning rate over `start_lr`.
            shares: For a batch that is part of a larger one, its share of each term's count. The sums of the
                parts then add up to those of the whole.
        """
        shares = shares or [1.0] * len(self.terms)
        weights = [share * term.prefactor(decay) for term, share in zip(self.terms, shares, strict=True)]
        return torch.tensor([weights, shares], dtype=torch.float64)

    def __call__(self, terms: AtomTerms, labels: Labels, factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the *sums*: the loss and each term's error, in a form that adds up."""
        prediction = predicted_rows(terms, labels)
        values, errors = zip(*(term(prediction, labels) for term in self.terms), strict=True)
        loss = (factors[0] * torch.stack(values)).sum()
        return loss, torch.cat([loss[None], factors[1] * torch.stack(errors)])

    def errors(self, sums: Tensor, counts: Sequence[float]) -> dict[str, Tensor]:
        """Return the errors of a whole batch by column, leaving out the terms in which no row counts."""
        roots = sums.sqrt()
        _, *errors = sums.clone() if self.config.loss_func == "mae" else roots
        counted = {
            term.column: error for term, error, count in zip(self.terms, errors, counts, strict=True) if count
        }
        return counted | {"rmse": roots[0]}


def predicted_rows(terms: AtomTerms, labels: Labels) -> Prediction:
    """Return a model's results in float64, with the rows of `labels`."""
    energy, force, virial = (term.double() for term in terms)
    return Prediction(labels.sum_frames(energy), energy, force, labels.sum_frames(virial))
