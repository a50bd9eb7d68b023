"""Fitting the energy of each type to labelled frames."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from dptrain.data.frame import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.model.lone_atoms import bias_to_store
from dptrain.model.potential import Potential


class BiasFit:
    """Least squares on the frames' total energies or, with `residual`, on what the model misses of them."""

    def __init__(self, model: Potential, *, residual: bool) -> None:
        self._model, self._residual = model, residual
        # The normal equations would square the condition number, so the rows are kept as R of their QR.
        self._rows = np.zeros((0, len(model.bias) + 1))
        self.n_frames = 0

    def add(self, frames: Sequence[Frame]) -> None:
        model, frames = self._model, [each for each in frames if each.labels.keys() & {"energy", "atom_ener"}]
        if not frames:
            return
        counts = np.array([np.bincount(each.structure.atype, minlength=len(model.bias)) for each in frames])
        counts = counts * model.counted.cpu().numpy()
        energies = np.array([_total_energy(each) for each in frames])
        if self._residual:
            energies -= _predicted(model, frames) - counts @ model.bias.cpu().numpy()
        self._rows = np.vstack([self._rows, np.column_stack([counts, energies])])
        if len(self._rows) > 1000 + 2 * len(model.bias):
            self._rows = np.asarray(np.linalg.qr(self._rows, mode="r"))
        self.n_frames += len(frames)

    def apply(self) -> None:
        """Of all best fits, take the smallest, or with `residual` the smallest change.

        A type that no frame has stays as it is. Those in `preset_out_bias` or `lone_atom_energies` are not
        fitted.
        """
        config, bias = self._model.config, self._model.bias.cpu().numpy().copy()
        counts, energies = self._rows[:, :-1], self._rows[:, -1]
        held = config.held_energies()
        fixed = config.preset_energies() | held
        bias[list(fixed)] = list(fixed.values())
        if self._residual:
            bias[list(held)] = bias_to_store(self._model).cpu().numpy()[list(held)]
        free = counts.any(0) & ~np.isin(np.arange(len(bias)), list(fixed))
        if not self._residual:
            bias[free] = 0
        if free.any():
            # NumPy's own cut grows with the number of rows, as does the rounding.
            cut = np.finfo(float).eps * max(self.n_frames, len(bias))
            rcond = cut if config.fitting_net.rcond is None else config.fitting_net.rcond
            bias[free] += np.linalg.lstsq(counts[:, free], energies - counts @ bias, rcond=rcond)[0]
        self._model.bias.copy_(torch.from_numpy(bias))
        self._model.bias.copy_(bias_to_store(self._model))


def refit_bias(model: Potential, batches: Iterable[Sequence[Frame]], *, residual: bool = True) -> int:
    """Return the number of frames that had an energy."""
    fit = BiasFit(model, residual=residual)
    for frames in batches:
        fit.add(frames)
    fit.apply()
    return fit.n_frames


def _total_energy(frame: Frame) -> float:
    return float(frame.labels["energy"] if "energy" in frame.labels else frame.labels["atom_ener"].sum())


@torch.no_grad()
def _predicted(model: Potential, frames: Sequence[Frame]) -> np.ndarray:
    batch = build_batch([frame.structure for frame in frames], model.graph_spec, model.device)
    per_atom = model(batch.graph)[0][batch.position].cpu().numpy()
    energies = np.bincount(batch.frame.cpu().numpy(), per_atom)
    for frame, energy in zip(frames, energies, strict=True):
        if not np.isfinite(energy):
            raise UserError(
                f"{frame.structure.origin}: the model has no finite energy here, so its bias cannot be "
                "fitted. Look for atoms that almost touch."
            )
    return energies
