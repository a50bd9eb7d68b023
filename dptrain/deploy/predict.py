"""Writing a model's predictions for whole systems, for `dptrain predict`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from dptrain.data.predictions import CREDIT
from dptrain.data.system import Frame, System
from dptrain.deploy.predictor import AnyPredictor
from dptrain.deploy.stream import evaluate_frames
from dptrain.deploy.writers import write_npy, write_xyz
from dptrain.targets import ATOM_ENERGY, TARGETS


def label_systems(
    predictor: AnyPredictor[Any],
    model_name: str,
    systems: Sequence[System],
    path: Path,
    *,
    as_xyz: bool,
    atomic: bool = False,
    descriptor: bool = False,
) -> None:
    """Write every frame with the model's labels in place of its own, as extended XYZ or `deepmd/npy`.

    Args:
        model_name: Goes into the output, to mark the labels as a model's.
        atomic: Write each atom's energy and virial, or its value, too.
        descriptor: Write each atom's descriptor too.
    """
    targets = [target for target in TARGETS.values() if atomic or target is not ATOM_ENERGY]
    if (observable := predictor.config.fitting_net.observable) is not None:
        targets = [observable.of_frame, observable.of_atom] if atomic else [observable.of_frame]
    with_virials = atomic and observable is None

    def labelled(system: System) -> Iterator[Frame]:
        for frame, output in evaluate_frames(
            predictor, system, atom_virial=with_virials, descriptor=descriptor
        ):
            has_cell = frame.structure.box is not None
            labels = {
                target.key: getattr(output, target.output)
                for target in targets
                if has_cell or not target.needs_cell
            }
            if with_virials:
                labels["atom_virial"] = output.atom_virial
            if output.descriptor is not None:
                labels["descriptor"] = output.descriptor
            yield replace(frame, labels=labels)

    credit = f"{CREDIT} {model_name}"
    if as_xyz:
        frames = (frame for system in _in_file_order(systems) for frame in labelled(system))
        write_xyz(path, frames, predictor.type_map, credit)
    else:
        write_npy(path, [(system.name, labelled(system)) for system in systems], predictor.type_map, credit)


def _in_file_order(systems: Sequence[System]) -> Iterator[System]:
    """Join the systems that one file was divided into, so that its n-th frame stays the n-th."""
    for _, group in groupby(systems, lambda system: system.source):
        parts = list(group)
        rows = np.sort(np.concatenate([part.rows for part in parts]))
        yield replace(parts[0], rows=rows, n_atoms=max(part.n_atoms for part in parts))
