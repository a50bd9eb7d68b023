"""The labels of a batch, the terms of the loss, and the errors that the learning curve reports."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dptrain.config.loss import TERMS, LossConfig, TermSpec
from dptrain.data.system import Frame
from dptrain.graph.graph import Batch, to_device
from dptrain.model.forces import Prediction, sum_frames
from dptrain.targets import ATOM_ENERGY_COEFF, ATOM_PREF, LABELS, Label


class MaskedLabel(NamedTuple):
    """One label of a whole batch, with a row for each frame or each atom.

    Attributes:
        value: (rows, ...) zero where a frame lacks the label.
        mask: (rows,) 1 for the rows that count, and else 0.
    """

    value: Tensor
    mask: Tensor

    def or_one(self) -> Tensor:
        """Return the values, with 1 in the rows that do not count."""
        return torch.where(self.mask > 0, self.value, 1.0)


class Labels(NamedTuple):
    """The labels that any frame of a batch has.

    Attributes:
        named: Each label under its name.
        sizes: (frames,) the number of atoms that count in each frame.
        weights: (rows,) the data's weight of each row in the loss, for the labels that some frame weights.
    """

    named: dict[str, MaskedLabel]
    sizes: Tensor
    weights: dict[str, Tensor]

    def to(self, device: torch.device) -> "Labels":
        named = {
            name: MaskedLabel(to_device(label.value, device), to_device(label.mask, device))
            for name, label in self.named.items()
        }
        weights = {name: to_device(weight, device) for name, weight in self.weights.items()}
        return Labels(named, to_device(self.sizes, device), weights)


def collate_labels(frames: Sequence[Frame], excluded_types: Sequence[int]) -> Labels:
    """Join the labels of frames into tensors.

    A frame counts only in the labels that it has, and atoms of the excluded types count in none.
    """
    counted_atoms = [~np.isin(frame.structure.atype, excluded_types) for frame in frames]
    sizes = np.array([counted.sum() for counted in counted_atoms], np.float64)
    named = {}
    weights = {}
    for name, label in LABELS.items():
        if any(name in frame.labels for frame in frames):
            masked = _collate(label, frames, counted_atoms)
            if masked is not None:
                named[name] = masked
        if any(name in frame.weights for frame in frames):
            weights[name] = _row_weights(label, frames)
    return Labels(named, torch.from_numpy(np.maximum(sizes, 1)), weights)


def _collate(
    label: Label, frames: Sequence[Frame], counted_atoms: Sequence[NDArray[np.bool_]]
) -> MaskedLabel | None:
    """Join one label of all frames; return None if no row of it counts."""
    values = []
    masks = []
    for frame, counted in zip(frames, counted_atoms, strict=True):
        counted_rows = counted if label.per_atom else np.array([counted.any()])
        shape = (len(counted_rows), *label.shape)
        if label.name in frame.labels:
            values.append(np.reshape(frame.labels[label.name], shape))
            masks.append(counted_rows.astype(np.float64))
        else:
            values.append(np.zeros(shape))
            masks.append(np.zeros(len(counted_rows)))
    mask = np.concatenate(masks)
    if not mask.any():
        return None
    return MaskedLabel(torch.from_numpy(np.concatenate(values)), torch.from_numpy(mask))


def _row_weights(label: Label, frames: Sequence[Frame]) -> Tensor:
    """Spread the frames' weights for a label over its rows."""
    weights = np.array([frame.weights.get(label.name, 1.0) for frame in frames], np.float64)
    if label.per_atom:
        weights = weights.repeat([len(frame.structure.atype) for frame in frames])
    return torch.from_numpy(weights)


class LossTerm:
    """The mean penalty on the errors of one target. Subclasses add the options of particular terms.

    Attributes:
        name: The ending of its keys in the input.
        labels: The names of the labels that a frame needs in order to count.
        column: The name of its reported error.
    """

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        self.name = spec.name
        self.target = spec.target
        self.labels = {spec.target.name}
        self.column = f"mae_{spec.name}" if config.loss_func == "mae" else f"rmse_{spec.name}"
        self._config = config

    def prefactor(self, decay: float) -> float:
        """Return the term's weight in the loss when the learning rate is `decay` times `start_lr`."""
        start, limit = self._config.prefactors(self.name)
        return limit + (start - limit) * decay

    def applies_to(self, labels: Labels) -> bool:
        """Return whether a batch has the labels that the term needs."""
        return self.labels <= labels.named.keys()

    def count(self, labels: Labels) -> float:
        """Return the number of frames or atoms that count in the term."""
        return float(self._mask(labels).sum()) if self.applies_to(labels) else 0.0

    def __call__(self, prediction: Prediction, labels: Labels, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the term without its prefactor, and its reported error.

        The data's weights multiply the rows of the term, and never the error. The mean is over the number of
        rows, not the sum of their weights: that would cancel the weight in a batch of one frame.
        """
        delta = self._delta(prediction, labels, batch)
        mask = self._mask(labels)
        n_rows = mask.sum().clamp(min=1)
        row_scale = self._row_scale(labels)

        def mean(values: Tensor) -> Tensor:
            by_row = values.mean(1)
            if row_scale is not None:
                by_row = by_row * row_scale
            return (by_row * mask).sum() / n_rows

        penalty = self._penalty(delta, labels)
        if self._config.loss_func == "mae":
            error = mean(penalty.detach())
        else:
            error = mean(delta.detach().square()).sqrt()
        if (weights := labels.weights.get(self.target.name)) is not None:
            penalty = penalty * weights[:, None]
        return mean(penalty), error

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

    def _delta(self, prediction: Prediction, labels: Labels, batch: Batch) -> Tensor:
        """Return prediction minus label as (rows, components), per atom if the target is extensive."""
        label = labels.named[self.target.name].value
        delta = (self._predicted(prediction, labels, batch) - label).reshape(len(label), -1)
        return delta / labels.sizes[:, None] if self.target.extensive else delta

    def _predicted(self, prediction: Prediction, labels: Labels, batch: Batch) -> Tensor:
        """Return what is compared with the label."""
        predicted: Tensor = getattr(prediction, self.target.output)
        return predicted

    def _magnitude(self, delta: Tensor) -> Tensor:
        """Return the sizes of the errors, for the absolute and Huber forms."""
        return delta.abs()

    def _mask(self, labels: Labels) -> Tensor:
        """Return 1 for each row that counts, and else 0."""
        return labels.named[self.target.name].mask

    def _row_scale(self, labels: Labels) -> Tensor | None:
        """Return what multiplies each row in both the term and its reported error, if anything does."""
        return None


class _EnergyTerm(LossTerm):
    """The energy's term, which can weight the atoms' energies by `atom_ener_coeff`."""

    def _predicted(self, prediction: Prediction, labels: Labels, batch: Batch) -> Tensor:
        coefficient = labels.named.get(ATOM_ENERGY_COEFF.name)
        if self._config.enable_atom_ener_coeff and coefficient is not None:
            return sum_frames(coefficient.or_one() * prediction.atom_energy, batch)
        return prediction.energy


class _ForceTerm(LossTerm):
    """The forces' term, whose errors can be relative to the label, or measured by their length."""

    def _delta(self, prediction: Prediction, labels: Labels, batch: Batch) -> Tensor:
        delta = super()._delta(prediction, labels, batch)
        if self._config.relative_f is None:
            return delta
        length = labels.named[self.target.name].value.norm(dim=1, keepdim=True)
        return delta / (length + self._config.relative_f)

    def _magnitude(self, delta: Tensor) -> Tensor:
        return delta.norm(dim=1, keepdim=True) if self._config.f_use_norm else delta.abs()


class _WeightedForceTerm(_ForceTerm):
    """The term of the forces weighted by `atom_pref`."""

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        super().__init__(spec, config)
        if not config.use_default_pf:
            self.labels.add(ATOM_PREF.name)

    def _magnitude(self, delta: Tensor) -> Tensor:
        return delta.abs()  # f_use_norm acts only on the plain term

    def _mask(self, labels: Labels) -> Tensor:
        mask = super()._mask(labels)
        return mask if self._config.use_default_pf else mask * labels.named[ATOM_PREF.name].mask

    def _row_scale(self, labels: Labels) -> Tensor | None:
        atom_pref = labels.named.get(ATOM_PREF.name)
        return None if atom_pref is None else atom_pref.or_one()


# A term that has no options of its own is a plain `LossTerm`.
_TERM_CLASSES: dict[str, type[LossTerm]] = {"e": _EnergyTerm, "f": _ForceTerm, "pf": _WeightedForceTerm}


class Loss:
    """A weighted sum of terms, whose weights follow the learning rate.

    Attributes:
        terms: The terms that the input switches on.
        columns: The names of the reported errors, in the order of the learning curve.
    """

    def __init__(self, config: LossConfig) -> None:
        self.config = config
        self.terms = [
            _TERM_CLASSES.get(name, LossTerm)(TERMS[name], config) for name in config.active_terms()
        ]
        self.columns = sorted(["rmse", *(term.column for term in self.terms)])
        # A reported error is a mean over rows only after it is raised to this power.
        self._power = 1 if config.loss_func == "mae" else 2

    def counts(self, labels: Labels) -> list[float]:
        """Return the number of frames or atoms that count in each term."""
        return [term.count(labels) for term in self.terms]

    def __call__(
        self,
        prediction: Prediction,
        labels: Labels,
        batch: Batch,
        decay: float,
        shares: Sequence[float] | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and the errors of a batch that counts in at least one term.

        Args:
            decay: The learning rate over `start_lr`.
            shares: For a batch that is part of a larger one, its share of each term's count. The losses of
                the parts then add up to that of the whole.
        """
        parts = []
        errors = {}
        for term, share in zip(self.terms, shares or [1.0] * len(self.terms), strict=True):
            if term.applies_to(labels):
                value, error = term(prediction, labels, batch)
                parts.append(share * term.prefactor(decay) * value)
                errors[term.column] = error
        loss = sum(parts[1:], parts[0])
        return loss, errors | {"rmse": loss.detach().sqrt()}

    def summands(self, loss: Tensor, errors: dict[str, Tensor], shares: Sequence[float]) -> Tensor:
        """Return the loss of a part and then its errors, in a form that can be added up over parts."""
        absent = torch.zeros_like(loss)
        means = [
            share * errors.get(term.column, absent) ** self._power
            for term, share in zip(self.terms, shares, strict=True)
        ]
        return torch.stack([loss.detach(), *means])

    def pooled(self, sums: Tensor, totals: Sequence[float]) -> dict[str, Tensor]:
        """Return the errors of a whole batch, from the sums of its parts' `summands` and `counts`."""
        errors = sums[1:] ** (1 / self._power)
        counted = {
            term.column: error for term, error, total in zip(self.terms, errors, totals, strict=True) if total
        }
        return counted | {"rmse": sums[0].sqrt()}
