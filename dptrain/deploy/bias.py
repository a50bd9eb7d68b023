"""Writing a copy of a model with another energy bias, for `dptrain change-bias`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from dptrain.data.system import EVALUATED_ATOMS, Frame, System, frame_chunks
from dptrain.deploy.freeze import check_target, write_model
from dptrain.errors import UserError
from dptrain.formats import deepmd, pt2
from dptrain.formats.any_model import ModelFile, ModelFormat, identify
from dptrain.formats.checkpoint import write_checkpoint
from dptrain.model.device import choose_device
from dptrain.model.statistics import refit_bias

log = logging.getLogger(__name__)


class BiasChange:
    """Opens a model, changes its bias with `fit` or `set`, and then writes the copy.

    A `target` that could not be written is refused at once, before any data is read.
    """

    def __init__(self, source: Path, head: str | None, target: Path | None) -> None:
        self._source = identify(source, first_suffix=".pt")
        self._stored = self._source.read(head)
        self.model = self._stored.model
        if self.model.readout is not None:
            raise UserError(
                f"{self._source.path} is a {self.model.config.fitting_net.type} model, and change-bias is "
                "for models of the energy. `train --finetune` refits the bias of any model."
            )
        self._old_bias = self.model.bias.tolist()

        source = self._source.path
        self._target = target or source.with_name(f"{source.stem}_updated{_default_suffix(self._source)}")
        if self._target.exists() and self._target.samefile(source):
            raise UserError(f"{self._target} is the model itself. Name another file with -o.")
        if self._target.suffix != ".pt":
            check_target(self._target)
        elif self._source.checkpoint is None:
            raise UserError(
                f"{source} is no checkpoint of dptrain, so the output cannot be a .pt. Name a .dp."
            )

    def fit(self, systems: Sequence[System], limit: int, *, residual: bool) -> None:
        """Fit the bias to the energies of the systems.

        Args:
            limit: The most frames to take of each system; 0 for all.
            residual: Fit to what the model misses, rather than to the energies themselves.
        """
        n_frames = refit_bias(self.model.to(choose_device()), _batches(systems, limit), residual=residual)
        self.model.cpu()
        if not n_frames:
            raise UserError(f"There is nothing to fit to: the frames of {systems[0].name} have no energy.")
        log.info(f"The bias is fitted to {n_frames} frames.")
        config = self.model.config
        if held := ", ".join(config.type_map[index] for index in config.held_energies()):
            log.warning(
                f"The bias of {held} stays, since atom_ener holds the energies of those lone atoms. "
                "--bias-value moves it, and those energies with it."
            )

    def set(self, values: list[float]) -> None:
        """Set the bias of each type, in eV. The energies that `atom_ener` holds move with it."""
        config = self.model.config
        names = config.type_map
        if len(values) != len(names):
            raise UserError(
                f"--bias-value needs {len(names)} numbers, for {', '.join(names)}; got {len(values)}."
            )
        self.model.bias.copy_(torch.tensor(values, dtype=torch.float64))
        energies = list(config.lone_atom_energies or [])
        for index, old_energy in config.held_energies().items():
            new_energy = old_energy + values[index] - self._old_bias[index]
            energies[index] = new_energy
            log.info(f"A lone {names[index]} atom now has {new_energy:.10g} eV, and had {old_energy:.10g}.")
        if energies:
            self.model.config = config.model_copy(update={"lone_atom_energies": energies})

    def write(self) -> None:
        """Log what has changed, and write the copy. A checkpoint keeps its other branches and its run."""
        new_bias = self.model.bias.tolist()
        for name, old, new in zip(self.model.config.type_map, self._old_bias, new_bias, strict=True):
            if new != old:
                log.info(f"{name}: from {old:.10g} to {new:.10g} eV")
        if self._source.checkpoint is not None and self._target.suffix == ".pt":
            write_checkpoint(self._target, self._source.checkpoint)
            log.info(f"Wrote {self._target}.")
        else:
            write_model(self._stored, self._source.path, self._target)


def _default_suffix(source: ModelFile) -> str:
    """Return the suffix of the source's own format if dptrain can write that, and otherwise `.dp`."""
    if source.format is ModelFormat.CHECKPOINT:
        return ".pt"
    if source.format is ModelFormat.PACKAGE:
        return pt2.SUFFIX
    return source.path.suffix if source.path.suffix in deepmd.WRITABLE else ".dp"


def _batches(systems: Sequence[System], limit: int) -> Iterator[list[Frame]]:
    """Yield at most `limit` evenly spaced frames of each system, or with 0 all, a few at a time."""
    for system in systems:
        n_chosen = min(limit or system.n_frames, system.n_frames)
        chosen = np.arange(n_chosen) * system.n_frames // n_chosen
        for indices in frame_chunks(chosen, system.n_atoms, EVALUATED_ATOMS):
            yield system.frames(indices)
