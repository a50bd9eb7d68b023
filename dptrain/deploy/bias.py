"""Writing a copy of a model with another energy bias."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from dptrain.data.system import Frame, System
from dptrain.deploy.freeze import check_target, write_model
from dptrain.errors import UserError
from dptrain.formats.any_model import check_head, locate_model, read_model
from dptrain.formats.checkpoint import (
    Checkpoint,
    DeepmdCheckpointError,
    is_torch_data,
    read_checkpoint,
    write_checkpoint,
)
from dptrain.formats.pt2 import is_package
from dptrain.model.device import choose_device
from dptrain.model.statistics import refit_bias

log = logging.getLogger(__name__)

_ATOMS_AT_ONCE = 200


class BiasChange:
    """Opens the model, and refuses at once a `target` that could not be written."""

    def __init__(self, source: Path, head: str | None, target: Path | None) -> None:
        self._source = source = locate_model(source, first_suffix=".pt")
        self._checkpoint: Checkpoint | None = None
        if is_torch_data(source):
            with suppress(DeepmdCheckpointError):
                self._checkpoint = read_checkpoint(source)
        if self._checkpoint is None:
            self._stored = read_model(source, head)
        else:
            check_head(source, head, list(self._checkpoint.branches))
            self._stored = self._checkpoint.branches[head or ""]
        self.model, self._before = self._stored.model, self._stored.model.bias.tolist()

        suffix = source.suffix if source.suffix in (".pth", ".pb") or is_package(source) else ".dp"
        self._target = target or source.with_name(
            f"{source.stem}_updated{'.pt' if self._checkpoint else suffix}"
        )
        if self._target.exists() and self._target.samefile(source):
            raise UserError(f"{self._target} is the model itself. Name another file with -o.")
        if self._target.suffix != ".pt":
            check_target(self._target)
        elif self._checkpoint is None:
            raise UserError(
                f"{source} is no checkpoint of dptrain, so the output cannot be a .pt. Name a .dp."
            )

    def fit(self, systems: Sequence[System], limit: int, *, residual: bool) -> None:
        """On at most `limit` frames of each system, or with 0 on all."""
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
        if len(values) != len(names := self.model.config.type_map):
            raise UserError(
                f"--bias-value needs {len(names)} numbers, for {', '.join(names)}; got {len(values)}."
            )
        self.model.bias.copy_(torch.tensor(values, dtype=torch.float64))
        config = self.model.config
        energies = list(config.lone_atom_energies or [])
        for index, energy in config.held_energies().items():
            energies[index] = energy + values[index] - self._before[index]
            log.info(f"A lone {names[index]} atom now has {energies[index]:.10g} eV, and had {energy:.10g}.")
        if energies:
            self.model.config = config.model_copy(update={"lone_atom_energies": energies})

    def write(self) -> None:
        for name, old, new in zip(
            self.model.config.type_map, self._before, self.model.bias.tolist(), strict=True
        ):
            if new != old:
                log.info(f"{name}: from {old:.10g} to {new:.10g} eV")
        if self._checkpoint is not None and self._target.suffix == ".pt":
            write_checkpoint(self._target, self._checkpoint)
            log.info(f"Wrote {self._target}.")
        else:
            write_model(self._stored, self._source, self._target)


def _batches(systems: Sequence[System], limit: int) -> Iterator[list[Frame]]:
    for system in systems:
        count, size = min(limit or system.n_frames, system.n_frames), max(1, _ATOMS_AT_ONCE // system.n_atoms)
        chosen = np.arange(count) * system.n_frames // count
        for start in range(0, count, size):
            yield system.frames(chosen[start : start + size].tolist())
