"""Setting a fresh model's normalisations and bias from a sample of its data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dptrain.data.system import Frame
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.graph import Batch, ExtraInput
from dptrain.graph.structure import Floats
from dptrain.model.descriptors.base import Descriptor, Part
from dptrain.model.environment import Environment, at_centers
from dptrain.model.fitting import Standardize
from dptrain.model.layers import Calibration
from dptrain.model.lone_atoms import bias_to_store
from dptrain.model.pair_table import ShortRange
from dptrain.model.potential import Potential
from dptrain.model.value_bias import ValueBiasFit

# The smallest scale of an environment matrix, and the scale for a type that the sample lacks.
_SMALLEST_STD = 0.01
_ABSENT_STD = 0.1
# A deviation below this share of the mean is rounding, as in a sample of perfect crystals.
_LEAST_DEVIATION = 1e-5
# The fit of the bias compresses its rows when it has about this many.
_ROWS_KEPT = 1000


class BiasFit:
    """Fits the bias by least squares to the energies or, with `residual`, to what the model misses."""

    def __init__(self, model: Potential, *, residual: bool) -> None:
        self._model = model
        self._residual = residual
        # A row holds a frame's count of each type, and then its energy. The normal equations would square
        # the condition number, so many rows are compressed to the R of their QR instead.
        self._rows = np.zeros((0, len(model.bias) + 1))
        self.n_frames = 0

    def add(self, frames: Sequence[Frame]) -> None:
        """Include those of the frames that have an energy."""
        model = self._model
        n_types = len(model.bias)
        frames = [frame for frame in frames if frame.labels.keys() & {"energy", "atom_ener"}]
        if not frames:
            return
        counts = np.array([np.bincount(frame.structure.atype, minlength=n_types) for frame in frames])
        if self._residual and model.short_range is not None:
            counts = _counts_of_bias(model, model.short_range, frames)
        counts = counts * model.counted.cpu().numpy()
        energies = np.array([_total_energy(frame) for frame in frames])
        if self._residual:
            energies -= _predicted_energies(model, frames) - counts @ model.bias.cpu().numpy()
        self._rows = np.vstack([self._rows, np.column_stack([counts, energies])])
        if len(self._rows) > _ROWS_KEPT + 2 * n_types:
            self._rows = np.asarray(np.linalg.qr(self._rows, mode="r"))
        self.n_frames += len(frames)

    @property
    def compositions(self) -> Floats:
        """Rows, (any, types), that span the same space as the counts of each type in the frames."""
        return self._rows[:, :-1]

    def apply(self) -> None:
        """Set the bias to the smallest of all best fits or, with `residual`, to the one that changes least.

        A type that no frame has stays as it is. Those in `preset_out_bias` or `lone_atom_energies` are not
        fitted.
        """
        config = self._model.config
        bias = self._model.bias.cpu().numpy().copy()
        counts = self._rows[:, :-1]
        energies = self._rows[:, -1]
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


def _bias_fit(model: Potential, *, residual: bool) -> BiasFit | ValueBiasFit:
    return (BiasFit if model.readout is None else ValueBiasFit)(model, residual=residual)


def refit_bias(model: Potential, batches: Iterable[Sequence[Frame]], *, residual: bool = True) -> int:
    """Fit the bias of a model as `BiasFit` does, and return the number of frames that had a label."""
    fit = _bias_fit(model, residual=residual)
    for frames in batches:
        fit.add(frames)
    fit.apply()
    return fit.n_frames


def _total_energy(frame: Frame) -> float:
    return float(frame.labels["energy"] if "energy" in frame.labels else frame.labels["atom_ener"].sum())


def _counts_of_bias(model: Potential, short_range: ShortRange, frames: Sequence[Frame]) -> np.ndarray:
    """Return how often each frame's energy has the bias of each type, (frames, types)."""
    batch = build_batch([frame.structure for frame in frames], model.graph_spec, model.device)
    factors = short_range.bias_factors(batch.graph)[batch.position]
    counts = factors.new_zeros(len(frames), len(model.bias))
    counts.index_put_((batch.frame, batch.graph.atype[batch.position]), factors, accumulate=True)
    return counts.cpu().numpy()


@torch.no_grad()
def _predicted_energies(model: Potential, frames: Sequence[Frame]) -> np.ndarray:
    batch = build_batch([frame.structure for frame in frames], model.graph_spec, model.device)
    atom_energy, _ = model(batch.graph._replace(without_core=True))
    per_atom = atom_energy[batch.position].cpu().numpy()
    energies = np.bincount(batch.frame.cpu().numpy(), per_atom)
    for frame, energy in zip(frames, energies, strict=True):
        if not np.isfinite(energy):
            raise UserError(
                f"{frame.structure.origin}: the model has no finite energy here, so its bias cannot be "
                "fitted. Look for atoms that almost touch."
            )
    return energies


def set_statistics(samples: Iterable[tuple[Potential, Iterable[Sequence[Frame]]]]) -> list[Floats]:
    """Set the normalisations and the bias of each model, which must be on the CPU, from its batches.

    The batches are pooled without weights. A part that models share pools the batches of them all.

    Returns:
        For each model, the `compositions` to which its bias was fitted.
    """
    environment_sums: dict[Environment, _EnvironmentSums] = {}
    extra_samples: dict[Standardize, _ExtraInputSample] = {}
    output_sums: dict[Calibration, _OutputSums] = {}
    compositions = []
    for model, batches in samples:
        model.config.check_lone_atoms()
        spec = replace(model.graph_spec, dtype=torch.float64)
        bias_fit = _bias_fit(model, residual=False)
        own_sums: list[tuple[Part, _EnvironmentSums | _OutputSums]] = []
        for part in model.descriptor.parts():
            for module in part.descriptor.modules():
                if isinstance(module, Environment):
                    fresh = _EnvironmentSums(module, part.descriptor.capacity(module.list_name))
                    own_sums.append((part, environment_sums.setdefault(module, fresh)))
                elif isinstance(module, Calibration):
                    own_sums.append(
                        (part, output_sums.setdefault(module, _OutputSums(module, part.descriptor)))
                    )
        for frames in batches:
            batch = build_batch([frame.structure for frame in frames], spec)
            for part, sums in own_sums:
                sums.add(batch._replace(graph=part._replace(dtype=spec.dtype).view(batch.graph)))
            bias_fit.add(frames)
            for net in model.fitting_nets:
                for name, extra in net.extras.items():
                    module = getattr(net, name)
                    if module not in extra_samples:
                        extra_samples[module] = _ExtraInputSample(module, model.config.data_stat_protect)
                    extra_samples[module].add(frames, name, extra)
        bias_fit.apply()
        compositions.append(bias_fit.compositions)
    for of_kind in (environment_sums, output_sums, extra_samples):
        for collected in of_kind.values():
            collected.apply()
    return compositions


class _EnvironmentSums:
    """Sums the raw environment matrix and its square over all slots. Empty slots count as zeros.

    Attributes:
        atoms: (types,) the number of centres.
        sums: (types, 2, 2) by centre type, by first or second power, and by radial or angular part.
    """

    def __init__(self, environment: Environment, capacity: int) -> None:
        self.environment = environment
        self.capacity = capacity
        self.atoms = torch.zeros(len(environment.mean), dtype=torch.int64)
        self.sums = torch.zeros(len(environment.mean), 2, 2, dtype=torch.float64)

    def add(self, batch: Batch) -> None:
        rows = batch.graph.neighbor_lists[self.environment.list_name]
        atype = batch.graph.atype
        raw = self.environment.raw(rows)
        powers = [torch.stack([(raw.s**power).sum(1), (raw.h**power).mean(1).sum(1)], 1) for power in (1, 2)]
        self.sums.index_add_(0, at_centers(rows, atype), torch.stack(powers, 1))
        self.atoms += torch.bincount(atype[batch.position], minlength=len(self.atoms))

    def apply(self) -> None:
        """Set the environment's mean and standard deviation."""
        n_slots = self.capacity * self.atoms.clamp(min=1)
        mean, square = (self.sums / n_slots[:, None, None]).unbind(1)
        std = (square - mean**2).clamp(min=_SMALLEST_STD**2).sqrt()
        std[self.atoms == 0] = _ABSENT_STD
        if self.environment.fixed_std:
            std[:] = self.environment.fixed_std
        self.environment.std.copy_(std[:, : self.environment.std.shape[1]])
        if not self.environment.zero_mean:
            self.environment.mean.copy_(mean[:, 0])


class _OutputSums:
    """Sums the outputs of a descriptor whose `Calibration` is still neutral, and their squares.

    Attributes:
        sums: (2, channels) of the first and the second power.
    """

    def __init__(self, calibration: Calibration, descriptor: Descriptor) -> None:
        self._calibration = calibration
        self._descriptor = descriptor
        self._n_atoms = 0
        self.sums = torch.zeros(2, descriptor.channels, dtype=torch.float64)

    @torch.no_grad()
    def add(self, batch: Batch) -> None:
        vectors = [vector.to(self._calibration.mean.dtype) for vector in batch.graph.vectors()]
        outputs: Tensor = self._descriptor(batch.graph.with_vectors(vectors))[batch.position].double()
        self.sums += torch.stack([outputs.sum(0), outputs.square().sum(0)])
        self._n_atoms += len(outputs)

    def apply(self) -> None:
        """Set the calibration. A channel that the sample leaves at 0, or at a constant, keeps its scale."""
        calibration = self._calibration
        n_channels = calibration.scaled + calibration.centred
        mean, square = self.sums[:, :n_channels] / self._n_atoms
        mean[: calibration.scaled] = 0
        std = (square - mean**2).clamp(min=0).sqrt()
        is_measured = std > (_LEAST_DEVIATION * mean.abs()).clamp(
            min=torch.finfo(calibration.std.dtype).eps ** 2
        )
        calibration.mean[:n_channels] = mean
        calibration.std[:n_channels] = torch.where(is_measured, std / self._descriptor.calibrated_scale(), 1)


class _ExtraInputSample:
    """Collects the values of `fparam`, one row a frame, or of `aparam`, one row an atom."""

    def __init__(self, module: Standardize, smallest_std: float) -> None:
        self._module = module
        self._smallest_std = smallest_std
        self._rows: list[Floats] = []

    def add(self, frames: Sequence[Frame], name: str, extra: ExtraInput) -> None:
        for frame in frames:
            value = getattr(frame.structure, name)
            self._rows.append(np.array(extra.default if value is None else value, ndmin=2))

    def apply(self) -> None:
        """Set the module's mean and scale."""
        values = np.concatenate(self._rows)
        self._module.mean.copy_(torch.from_numpy(values.mean(0)))
        self._module.inv_std.copy_(torch.from_numpy(1 / np.maximum(values.std(0), self._smallest_std)))
