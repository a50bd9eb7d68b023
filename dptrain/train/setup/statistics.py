"""Setting a fresh model's normalisations and energy bias from a sample of its data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from dptrain.data.frame import Frame
from dptrain.graph.build import build_batch
from dptrain.graph.graph import Batch
from dptrain.graph.structure import Floats
from dptrain.model.bias import BiasFit
from dptrain.model.environment import Environment, at_centers
from dptrain.model.fitting import Standardize
from dptrain.model.potential import Potential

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
