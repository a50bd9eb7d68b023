"""The loss, and the errors that the learning curve reports."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.config.loss import LossConfig
from dptrain.data.system import Frame
from dptrain.graph.graph import Batch, send
from dptrain.model.forces import Prediction, sum_frames

_PER_FRAME = ("energy", "virial")


class Label(NamedTuple):
    """`value` has a row for each frame or atom. `weight` is 1 for the rows that count, and else 0."""

    value: Tensor
    weight: Tensor


class Labels(NamedTuple):
    """The labels that any frame of a batch has.

    Attributes:
        sizes: (frames,) the atoms that count in each frame.
        factors: What multiplies each row's term in the loss, for the labels that some frame has weighted.
    """

    named: dict[str, Label]
    sizes: Tensor
    factors: dict[str, Tensor]

    def to(self, device: torch.device) -> "Labels":
        named = {name: Label(*(send(part, device) for part in label)) for name, label in self.named.items()}
        factors = {name: send(factor, device) for name, factor in self.factors.items()}
        return Labels(named, send(self.sizes, device), factors)


def collate_labels(frames: Sequence[Frame], excluded_types: Sequence[int]) -> Labels:
    """A frame counts only in the labels that it has, and atoms of the excluded types in none."""
    counted = [~np.isin(frame.structure.atype, excluded_types) for frame in frames]
    sizes = np.array([each.sum() for each in counted], np.float64)
    named = {}
    for name, sample in {name: value for frame in frames for name, value in frame.labels.items()}.items():
        values, weights = [], []
        for frame, atoms in zip(frames, counted, strict=True):
            rows, shape = (
                (np.array([atoms.any()]), sample.shape) if name in _PER_FRAME else (atoms, sample.shape[1:])
            )
            value = frame.labels.get(name)
            values.append(
                np.zeros((len(rows), *shape)) if value is None else np.reshape(value, (len(rows), *shape))
            )
            weights.append(rows * float(value is not None))
        if (weight := np.concatenate(weights)).any():
            named[name] = Label(torch.from_numpy(np.concatenate(values)), torch.from_numpy(weight))
    return Labels(named, torch.from_numpy(np.maximum(sizes, 1)), _factors(frames))


def _factors(frames: Sequence[Frame]) -> dict[str, Tensor]:
    """Spread the frames' weights over the rows of their labels."""
    n_atoms = [len(frame.structure.atype) for frame in frames]
    factors = {}
    for name in {name for frame in frames for name in frame.weights}:
        by_frame = np.array([frame.weights.get(name, 1.0) for frame in frames], np.float64)
        factors[name] = torch.from_numpy(by_frame if name in _PER_FRAME else by_frame.repeat(n_atoms))
    return factors


_LABEL = {"e": "energy", "f": "force", "v": "virial", "ae": "atom_ener", "pf": "force"}
_HUBER_SLOT = {"e": 0, "ae": 0, "f": 1, "v": 2}


class Loss:
    """A weighted sum of terms, whose weights follow the learning rate.

    Attributes:
        columns: The names of the reported errors, in the order of the learning curve.
    """

    def __init__(self, config: LossConfig) -> None:
        self.config, self.terms = config, config.active_terms()
        self._prefix, self._power = ("mae", 1) if config.loss_func == "mae" else ("rmse", 2)
        self.columns = sorted(["rmse", *(f"{self._prefix}_{term}" for term in self.terms)])

    def labels_of(self, term: str) -> set[str]:
        """The labels that a frame needs in order to count in a term."""
        return {_LABEL[term]} | ({"atom_pref"} if term == "pf" and not self.config.use_default_pf else set())

    def counts(self, labels: Labels) -> list[float]:
        """For each term, the frames or atoms that count in it."""
        fed = (self.labels_of(term) <= labels.named.keys() for term in self.terms)
        return [
            float(self._weight(term, labels).sum()) if on else 0.0
            for term, on in zip(self.terms, fed, strict=True)
        ]

    def __call__(
        self,
        prediction: Prediction,
        labels: Labels,
        batch: Batch,
        decay: float,
        shares: Sequence[float] | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and the errors of a batch that has some count.

        Args:
            decay: The learning rate over `start_lr`.
            shares: For a batch that is part of a larger one, its share of each term's count. The losses of
                the parts then add up to that of the whole.
        """
        parts, errors = [], {}
        for term, share in zip(self.terms, shares or [1.0] * len(self.terms), strict=True):
            if self.labels_of(term) <= labels.named.keys():
                start, limit = self.config.prefactors(term)
                value, errors[f"{self._prefix}_{term}"] = self._term(term, prediction, labels, batch)
                parts.append(share * (limit + (start - limit) * decay) * value)
        loss = sum(parts[1:], parts[0])
        return loss, errors | {"rmse": loss.detach().sqrt()}

    def summands(self, loss: Tensor, errors: dict[str, Tensor], shares: Sequence[float]) -> Tensor:
        """The loss of a part, and then its errors, in a form that can be added up over parts."""
        absent = torch.zeros_like(loss)
        terms = (errors.get(f"{self._prefix}_{term}", absent) for term in self.terms)
        return torch.stack([loss.detach(), *(s * e**self._power for s, e in zip(shares, terms, strict=True))])

    def pooled(self, sums: Tensor, totals: Sequence[float]) -> dict[str, Tensor]:
        """The errors of the whole, from the sums of its parts' `summands` and `counts`."""
        terms = zip(self.terms, sums[1:] ** (1 / self._power), totals, strict=True)
        return {f"{self._prefix}_{term}": error for term, error, total in terms if total} | {
            "rmse": sums[0].sqrt()
        }

    def _weight(self, term: str, labels: Labels) -> Tensor:
        weight = labels.named[_LABEL[term]].weight
        return weight * labels.named["atom_pref"].weight if "atom_pref" in self.labels_of(term) else weight

    def _term(self, term: str, prediction: Prediction, labels: Labels, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a term without its prefactor, and its reported error.

        The data's weights multiply the rows of the term, and never the error. The mean is over the number of
        rows, not the sum of their weights: that would cancel the weight in a batch of one frame.
        """
        config = self.config
        label, weight = labels.named[_LABEL[term]].value, self._weight(term, labels)
        delta = (self._predicted(term, prediction, labels, batch) - label).reshape(len(label), -1)
        scale: Tensor | float = 1.0  # of each row, inside the mean
        if term in ("e", "v"):
            delta = delta / labels.sizes[:, None]
        elif term in ("f", "pf") and config.relative_f is not None:
            delta = delta / (label.norm(dim=1, keepdim=True) + config.relative_f)
        if term == "pf" and (preference := labels.named.get("atom_pref")) is not None:
            scale = torch.where(preference.weight > 0, preference.value, 1.0)

        def mean(values: Tensor) -> Tensor:
            return (values.mean(1) * scale * weight).sum() / weight.sum().clamp(min=1)

        factor = labels.factors.get(_LABEL[term])

        def weighted_mean(values: Tensor) -> Tensor:
            return mean(values if factor is None else values * factor[:, None])

        size = delta.norm(dim=1, keepdim=True) if term == "f" and config.f_use_norm else delta.abs()
        if config.loss_func == "mae":
            return weighted_mean(size), mean(size.detach())
        rmse = mean(delta.detach().square()).sqrt()
        if config.use_huber:
            bend = (
                config.huber_delta
                if isinstance(config.huber_delta, float)
                else config.huber_delta[_HUBER_SLOT[term]]
            )
            return weighted_mean(torch.where(size <= bend, size.square() / 2, bend * (size - bend / 2))), rmse
        extensive = term in ("e", "v") and not config.intensive_ener_virial
        return weighted_mean(delta.square() * labels.sizes[:, None] if extensive else delta.square()), rmse

    def _predicted(self, term: str, prediction: Prediction, labels: Labels, batch: Batch) -> Tensor:
        coefficient = labels.named.get("atom_ener_coeff")
        if term == "e" and self.config.enable_atom_ener_coeff and coefficient is not None:
            factor = torch.where(coefficient.weight > 0, coefficient.value, 1.0)
            return sum_frames(factor * prediction.atom_energy, batch)
        return getattr(prediction, "atom_energy" if term == "ae" else _LABEL[term])
