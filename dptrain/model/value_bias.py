"""Fitting the bias of a model of a value, and the spread of a property, to a sample of its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dptrain.config.fitting.values import PropertyFittingConfig
from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.structure import Floats
from dptrain.model.potential import Potential
from dptrain.model.values import PropertyReadout, Values

# A spread below this share of the largest label is rounding, as in a sample of one frame.
_LEAST_SPREAD = 1e-12


class ValueBiasFit:
    """Fits the bias to the labels or, with `residual`, to what the model misses of them.

    A type gets the mean of its atoms' labels. One that has none gets its share of a least-squares fit to the
    labels of whole frames. A property is always fitted to those, since its loss has no other term.
    """

    def __init__(self, model: Potential, *, residual: bool) -> None:
        options = model.config.fitting_net
        assert options.observable is not None
        self.n_frames = 0
        self._model = model
        self._residual = residual
        self._observable = options.observable
        self._is_property = isinstance(options, PropertyFittingConfig)
        self._has_one_bias = isinstance(options, PropertyFittingConfig) and not options.distinguish_types
        self._atom_counts = np.zeros(len(model.bias))
        self._atom_sums = np.zeros(model.bias.shape)
        # For each labelled frame, its number of atoms of each type, and its label.
        self._counts: list[Floats] = []
        self._labels: list[Floats] = []
        if self._has_one_bias:  # a fine-tuned model has fresh rows for its new types
            model.bias.copy_(model.bias.mean(0))
        self.compositions: Floats = np.zeros((0, len(model.bias)))

    def add(self, frames: Sequence[Frame]) -> None:
        """Include those of the frames that have a label."""
        of_frame, of_atom, _ = self._observable
        names = {of_frame.name} if self._is_property else {of_frame.name, of_atom.name}
        frames = [frame for frame in frames if frame.labels.keys() & names]
        n_types = len(self._model.bias)
        for frame, predicted in zip(frames, self._predicted(frames), strict=True):
            atype = frame.structure.atype
            counts = np.bincount(atype, predicted.selected, n_types).astype(np.float64)
            if of_frame.name in frame.labels and counts.any():
                self._counts.append(counts)
                self._labels.append((frame.labels[of_frame.name] - predicted.value).ravel())
            if of_atom.name in names & frame.labels.keys():
                missed = (frame.labels[of_atom.name] - predicted.atom_value).reshape(len(atype), -1)
                np.add.at(self._atom_sums, atype, missed * predicted.selected[:, None])
                self._atom_counts += counts
        self.n_frames += len(frames)

    def apply(self) -> None:
        """Set the bias or, with `residual`, move it. Only a fresh property gets a new spread."""
        model = self._model
        assert model.readout is not None
        shift = np.zeros(model.bias.shape)
        if self._labels:
            shift, spread = self._fit_to_frames()
            if isinstance(model.readout, PropertyReadout) and not self._residual:
                is_measured = spread > _LEAST_SPREAD * np.abs(self._labels).max(0)
                model.readout.spread.copy_(torch.from_numpy(np.where(is_measured, spread, 1)))
        has_atoms = self._atom_counts > 0
        shift[has_atoms] = self._atom_sums[has_atoms] / self._atom_counts[has_atoms, None]
        fitted = torch.from_numpy(shift).to(model.bias)
        model.bias.copy_(model.bias + model.readout.bias_for(fitted) if self._residual else fitted)

    def _fit_to_frames(self) -> tuple[Floats, Floats]:
        """Return the value of each type that explains the frames' labels best, and the spread of the rest."""
        counts = np.array(self._counts)
        labels = np.array(self._labels)
        n_atoms = counts.sum(1, keepdims=True)
        if self._has_one_bias:
            per_atom = labels if self._observable.is_averaged else labels / n_atoms
            return np.tile(per_atom.mean(0), (counts.shape[1], 1)), per_atom.std(0)
        if self._observable.is_averaged:
            counts = counts / n_atoms
        fitted: Any = np.linalg.lstsq(counts, labels, rcond=self._model.config.fitting_net.rcond)[0]
        return fitted, (labels - counts @ fitted).std(0)

    @torch.no_grad()
    def _predicted(self, frames: Sequence[Frame]) -> list[Values]:
        """Return the model's values with `residual`, and else zeros."""
        model = self._model
        structures = [frame.structure for frame in frames]
        sizes = [len(structure.atype) for structure in structures]
        atom_value = np.zeros((sum(sizes), *self._observable.of_atom.shape))
        if self._residual and frames:
            batch = build_batch(structures, model.graph_spec, model.device)
            atom_value = model(batch.graph)[0][batch.position].cpu().numpy()
        predicted = []
        for structure, own in zip(structures, np.split(atom_value, np.cumsum(sizes)), strict=False):
            if not np.isfinite(own).all():
                raise UserError(
                    f"{structure.origin}: the model has no finite result here, so its bias cannot be fitted. "
                    "Look for atoms that almost touch."
                )
            predicted.append(Values.of_atoms(model.config, own, structure.atype))
        return predicted
