"""Setting a fresh model's normalisations and energy bias from a sample of its data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from dptrain.data.frame import Frame
from dptrain.graph.build import build_batch
from dptrain.graph.graph import Batch
from dptrain.graph.structure import Floats
from dptrain.model.environment import Environment, at_centers
from dptrain.model.fitting import Standardize
from dptrain.model.potential import Potential

_SMALLEST_STD, _ABSENT_STD = 0.01, 0.1


def set_statistics(model: Potential, sample: Iterable[Sequence[Frame]]) -> None:
    """Pool the batches of `sample` with no weights. The model must be on the CPU."""
    spec = replace(model.graph_spec, dtype=torch.float64)
    environments = [
        _EnvironmentSums(each, model) for each in model.modules() if isinstance(each, Environment)
    ]
    parameters: dict[str, list[Floats]] = {name: [] for name in model.fitting.extras}
    counts, energies = [], []
    for frames in sample:
        batch = build_batch([frame.structure for frame in frames], spec)
        for sums in environments:
            sums.add(batch)
        for frame in frames:
            for name, rows in parameters.items():
                value = getattr(frame.structure, name)
                rows.append(np.array(spec.extras[name].default if value is None else value, ndmin=2))
            if (energy := _total_energy(frame)) is not None:
                counts.append(np.bincount(frame.structure.atype, minlength=spec.n_types))
                energies.append(energy)

    for sums in environments:
        sums.apply()
    for name, rows in parameters.items():
        _standardize(getattr(model.fitting, name), np.concatenate(rows), model.config.data_stat_protect)
    bias = _fit_bias(model, np.reshape(counts, (-1, spec.n_types)), np.array(energies))
    model.bias.copy_(torch.from_numpy(bias))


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
        self.environment.std.copy_(std)
        if not self.environment.zero_mean:
            self.environment.mean.copy_(mean[:, 0])


def _total_energy(frame: Frame) -> float | None:
    if "energy" in frame.labels:
        return float(frame.labels["energy"])
    return float(frame.labels["atom_ener"].sum()) if "atom_ener" in frame.labels else None


def _standardize(module: Standardize, values: Floats, floor: float) -> None:
    module.mean.copy_(torch.from_numpy(values.mean(0)))
    module.inv_std.copy_(torch.from_numpy(1 / np.maximum(values.std(0), floor)))


def _fit_bias(model: Potential, counts: Floats, energies: Floats) -> Floats:
    """The smallest energies per type whose sums over frames come closest to `energies`."""
    config = model.config
    preset = config.preset_out_bias["energy"] if config.preset_out_bias else [None] * len(config.type_map)
    bias = np.array([value or 0.0 for value in preset])
    counts = counts * model.counted.numpy()
    free = np.array([value is None for value in preset])
    if len(energies):
        fitted = np.linalg.lstsq(counts * free, energies - counts @ bias, rcond=config.fitting_net.rcond)[0]
        bias[free] = fitted[free]
    return bias
