"""Writing a model's predictions and descriptors for whole systems."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from dptrain.data.predictions import CREDIT
from dptrain.data.system import Frame, System
from dptrain.deploy.names import file_names, one_line
from dptrain.deploy.predictor import Predictor
from dptrain.deploy.stream import evaluated
from dptrain.deploy.writers import GrowingArray, write_npy, write_xyz
from dptrain.files import replacing

log = logging.getLogger(__name__)


def label_systems(
    predictor: Predictor,
    model_name: str,
    systems: Sequence[System],
    target: Path,
    *,
    as_xyz: bool,
    atomic: bool = False,
    descriptor: bool = False,
) -> None:
    """Write every frame with the model's labels in place of its own, as extended XYZ or `deepmd/npy`."""

    def labelled(system: System) -> Iterator[Frame]:
        for frame, (out,) in evaluated([predictor], system, atom_virial=atomic, descriptor=descriptor):
            labels = {
                "energy": out.energy,
                "force": out.force,
                "virial": None if frame.structure.box is None else out.virial,
                "atom_ener": out.atom_energy if atomic else None,
                "atom_virial": out.atom_virial,
                "descriptor": out.descriptor,
            }
            yield replace(frame, labels={name: value for name, value in labels.items() if value is not None})

    credit = f"{CREDIT} {model_name}"
    if as_xyz:
        frames = (frame for system in _in_file_order(systems) for frame in labelled(system))
        write_xyz(target, frames, predictor.type_map, credit)
    else:
        write_npy(target, [(system.name, labelled(system)) for system in systems], predictor.type_map, credit)


def _in_file_order(systems: Sequence[System]) -> Iterator[System]:
    """Join the systems that one file was divided into, so that its n-th frame stays the n-th."""
    for _, group in groupby(systems, lambda system: system.source):
        own = list(group)
        rows = np.sort(np.concatenate([system.rows for system in own]))
        yield replace(own[0], rows=rows, n_atoms=max(system.n_atoms for system in own))


def write_descriptors(
    predictor: Predictor, systems: Sequence[System], folder: Path, precision: str | None = None
) -> None:
    """Write (frames, atoms, channels) for each system. A frame with fewer atoms ends in rows of NaN."""
    dtype = np.dtype(precision or predictor.config.descriptor.precision)
    for system, name in zip(systems, file_names([system.name for system in systems]), strict=True):
        path = folder / f"{name}.npy"
        verb = "Replaced" if path.exists() else "Wrote"
        with replacing(path) as scratch:
            array = GrowingArray(scratch)
            for _, (output,) in evaluated([predictor], system, descriptor=True):
                assert output.descriptor is not None
                padding = ((0, system.n_atoms - len(output.descriptor)), (0, 0))
                array.append(np.pad(output.descriptor, padding, constant_values=np.nan).astype(dtype))
            array.finish()
        log.info(f"{verb} {path}: {array.shape} {dtype}, from {one_line(system.name)}.")
