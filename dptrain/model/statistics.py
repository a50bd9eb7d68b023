"""Setting a fresh model's normalisations and energy bias from a sample of its data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.graph import Batch
from dptrain.graph.structure import Floats
from dptrain.model.environment import Environment, at_centers
from dptrain.model.fitting import Standardize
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


_SMALLEST_STD, _ABSENT_STD = 0.01, 0.1


def set_statistics(samples: Iterable[tuple[Potential, Iterable[Sequence[Frame]]]]) -> None:
    """Pool each model's batches with no weights, and for a part that models share, those of them all.

    The models must be on the CPU.
    """
    environments: dict[Environment, _EnvironmentSums] = {}
    parameters: dict[Standardize, tuple[float, list[Floats]]] = {}
    for model, sample in samples:
        model.config.check_lone_atoms()
        spec, bias = replace(model.graph_spec, dtype=torch.float64), BiasFit(model, residual=False)
        own = [each for each in model.modules() if isinstance(each, Environment)]
        sums = [environments.setdefault(each, _EnvironmentSums(each, model)) for each in own]
        for frames in sample:
            batch = build_batch([frame.structure for frame in frames], spec)
            for each in sums:
                each.add(batch)
            bias.add(frames)
            for name in model.fitting.extras:
                _, rows = parameters.setdefault(
                    getattr(model.fitting, name), (model.config.data_stat_protect, [])
                )
                values = (getattr(frame.structure, name) for frame in frames)
                rows += [
                    np.array(spec.extras[name].default if each is None else each, ndmin=2) for each in values
                ]
        bias.apply()
    for each in environments.values():
        each.apply()
    for module, (floor, rows) in parameters.items():
        _standardize(module, np.concatenate(rows), floor)


class _EnvironmentSums:
    """Per centre type, sums over all slots of the raw rows and their squares. Empty slots count as zeros."""

    def __init__(self, environment: Environment, model: Potential) -> None:
        self.environment = environment
        self.capacity = model.graph_spec.lists[environment.list_index].capacity
        self.atoms = torch.zeros(len(environment.mean), dtype=torch.int64)
        self.sums = torch.zeros(len(environment.mean), 2, 2, dtype=torch.float64)  # power, radial or angular

    def add(self, batch: Batch) -> None:
        rows, atype = batch.graph.lists[self.environment.list_index], batch.graph.atype
        raw = self.environment.raw(rows)
        powers = [torch.stack([(raw.s**n).sum(1), (raw.h**n).mean(1).sum(1)], 1) for n in (1, 2)]
        self.sums.index_add_(0, at_centers(rows, atype), torch.stack(powers, 1))
        self.atoms += torch.bincount(atype[batch.position], minlength=len(self.atoms))

    def apply(self) -> None:
        mean, square = (self.sums / (self.capacity * self.atoms.clamp(min=1))[:, None, None]).unbind(1)
        std = (square - mean**2).clamp(min=_SMALLEST_STD**2).sqrt()
        std[self.atoms == 0] = _ABSENT_STD
        if self.environment.fixed_std:
            std[:] = self.environment.fixed_std
        self.environment.std.copy_(std[:, : self.environment.std.shape[1]])
        if not self.environment.zero_mean:
            self.environment.mean.copy_(mean[:, 0])


def _standardize(module: Standardize, values: Floats, floor: float) -> None:
    module.mean.copy_(torch.from_numpy(values.mean(0)))
    module.inv_std.copy_(torch.from_numpy(1 / np.maximum(values.std(0), floor)))
