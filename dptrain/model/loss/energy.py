"""The terms of the loss of an energy model."""

import torch
from torch import Tensor

from dptrain.config.loss import TERMS, LossConfig, TermSpec
from dptrain.model.forces import Prediction
from dptrain.model.labels import Labels
from dptrain.model.loss.term import AnyPrediction, LossTerm
from dptrain.targets import ATOM_ENERGY_COEFF, ATOM_PREF


class _PlainTerm(LossTerm):
    """The squares, the sizes or the Huber form of errors, which are per atom if the target is extensive."""

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        self.is_rooted = config.loss_func != "mae"
        column = f"rmse_{spec.name}" if self.is_rooted else f"mae_{spec.name}"
        super().__init__(spec.target, f"start_pref_{spec.name}", config.prefactors(spec.name), column)
        self._name = spec.name
        self._config = config

    def _measure(self, delta: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        delta = self._normalised(delta, labels)
        penalty = self._penalty(delta, labels).mean(1)
        return penalty, delta.square().mean(1) if self.is_rooted else penalty

    def _penalty(self, delta: Tensor, labels: Labels) -> Tensor:
        """Return the absolute, Huber or squared form of the errors."""
        config = self._config
        if config.loss_func == "mae":
            return self._magnitude(delta)
        if config.use_huber:
            size = self._magnitude(delta)
            bend = config.huber_delta_of(self._name)
            return torch.where(size <= bend, size.square() / 2, bend * (size - bend / 2))
        if self.target.extensive and not config.intensive_ener_virial:
            return delta.square() * labels.sizes[:, None]
        return delta.square()

    def _normalised(self, delta: Tensor, labels: Labels) -> Tensor:
        return delta / labels.sizes[:, None] if self.target.extensive else delta

    def _magnitude(self, delta: Tensor) -> Tensor:
        """Return the sizes of the errors, for the absolute and Huber forms."""
        return delta.abs()


class _EnergyTerm(_PlainTerm):
    """The energy's term, which can weight the atoms' energies by `atom_ener_coeff`."""

    def __init__(self, spec: TermSpec, config: LossConfig) -> None:
        super().__init__(spec, config)
        if config.enable_atom_ener_coeff:
            self.optional_labels[ATOM_ENERGY_COEFF.name] = "enable_atom_ener_coeff"

    def predicted(self, prediction: AnyPrediction, labels: Labels) -> Tensor:
        assert isinstance(prediction, Prediction)
        if self._config.enable_atom_ener_coeff:
            return labels.sum_frames(labels.values[ATOM_ENERGY_COEFF.name] * prediction.atom_energy)
        return prediction.energy


class _ForceTerm(_PlainTerm):
    """The forces' term, whose errors can be relative to the label, or measured by their length."""

    def _normalised(self, delta: Tensor, labels: Labels) -> Tensor:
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
        if config.use_default_pf:
            self.optional_labels[ATOM_PREF.name] = ""
        else:
            self.labels.add(ATOM_PREF.name)

    def mask(self, labels: Labels) -> Tensor:
        mask = super().mask(labels)
        return mask if self._config.use_default_pf else mask * labels.masks[ATOM_PREF.name]

    def _magnitude(self, delta: Tensor) -> Tensor:
        return delta.abs()  # f_use_norm acts only on the plain term

    def _scale_rows(self, mask: Tensor, labels: Labels) -> Tensor:
        return mask * labels.values[ATOM_PREF.name]


# A term that has no options of its own is a `_PlainTerm`.
_TERM_CLASSES: dict[str, type[_PlainTerm]] = {"e": _EnergyTerm, "f": _ForceTerm, "pf": _WeightedForceTerm}


def energy_terms(config: LossConfig, observable: None) -> list[LossTerm]:
    return [_TERM_CLASSES.get(name, _PlainTerm)(TERMS[name], config) for name in config.active_terms()]
