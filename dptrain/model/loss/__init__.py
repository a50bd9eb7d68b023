"""The loss as a sum of terms, and the errors that the learning curve reports.

The loss is traced with the model. So it never branches on a batch, and what changes from step to step reaches
it as tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dptrain.config.value_loss import AnyLossConfig
from dptrain.model.forces import AtomTerms
from dptrain.model.labels import Labels
from dptrain.model.loss.energy import energy_terms
from dptrain.model.loss.term import LossTerm, predicted_rows
from dptrain.model.loss.values import dos_terms, property_terms, tensor_terms
from dptrain.model.values import AtomValues
from dptrain.targets import ATOM_WEIGHT, LABELS, Observable

# By the `type` of the loss; each takes its config and the model's observable, and returns the terms.
_TERMS: dict[str, Callable[[Any, Any], list[LossTerm]]] = {
    "ener": energy_terms,
    "tensor": tensor_terms,
    "dos": dos_terms,
    "property": property_terms,
}
# The column of an energy model's learning curve that has the square root of the whole loss.
_WHOLE = "rmse"


class Loss:
    """A weighted sum of terms, whose weights follow the learning rate.

    Attributes:
        terms: The terms that the input switches on.
        labels: The labels that they read.
        columns: The names of the reported errors, in the order of the learning curve.
    """

    def __init__(self, config: AnyLossConfig, observable: Observable | None = None) -> None:
        self.config = config
        self.terms = _TERMS[config.type](config, observable)
        read = {name for term in self.terms for name in (*term.labels, *term.optional_labels)}
        known = LABELS.values() if observable is None else (*observable.labels, ATOM_WEIGHT)
        self.labels = [label for label in known if label.name in read]
        self._observable = observable
        columns = [term.column for term in self.terms if term.column is not None]
        self.columns = sorted([*columns, _WHOLE] if observable is None else columns)

    def form(self) -> dict[str, Any]:
        """Return, as plain data, all that a trace of the loss depends on. The prefactors are its inputs."""
        options = {
            key: value for key, value in self.config.model_dump(mode="json").items() if "pref" not in key
        }
        terms = [(term.key, repr(replace(term.target, alias=""))) for term in self.terms]
        return options | {"terms": terms}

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
        weights = [
            term.prefactor(decay) * (1 if term.is_summed else share)
            for term, share in zip(self.terms, shares, strict=True)
        ]
        return torch.tensor([weights, shares], dtype=torch.float64)

    def __call__(
        self, terms: AtomTerms | AtomValues, labels: Labels, factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, and the *sums*: the loss and each term's error, in a form that adds up."""
        prediction = predicted_rows(terms, labels)
        values, errors = zip(*(term(prediction, labels) for term in self.terms), strict=True)
        loss = (factors[0] * torch.stack(values)).sum()
        return loss, torch.cat([loss[None], factors[1] * torch.stack(errors)])

    def errors(self, sums: Tensor, counts: Sequence[float]) -> dict[str, Tensor]:
        """Return the errors of a whole batch by column, leaving out the terms in which no row counts."""
        roots = sums.sqrt()
        means = roots if all(term.is_rooted for term in self.terms) else sums.clone()
        errors = {
            term.column: (roots if term.is_rooted else means)[index]
            for index, (term, count) in enumerate(zip(self.terms, counts, strict=True), 1)
            if count and term.column is not None
        }
        return errors | {_WHOLE: roots[0]} if self._observable is None else errors
