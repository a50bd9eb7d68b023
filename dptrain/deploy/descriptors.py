"""Computing the descriptors of atoms without energies or forces, and writing them for `dptrain eval-desc`.

Leaving out the fitting net and the gradient saves more than compiling would, so nothing is compiled here.
"""

import logging
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dptrain.data.system import System
from dptrain.deploy.domains import Evaluation
from dptrain.deploy.predictor import AnyPredictor, Descriptors
from dptrain.deploy.stream import evaluate_frames
from dptrain.deploy.writers import GrowingArray, file_names
from dptrain.errors import one_line
from dptrain.files import replacing
from dptrain.graph.structure import Structure
from dptrain.model.prediction import DescriptorFunction

log = logging.getLogger(__name__)


class DescriptorPredictor(AnyPredictor[Descriptors]):
    """Gives the descriptors of another predictor's model, and nothing else. A package runs as it is."""

    def __init__(self, whole: AnyPredictor[Any]) -> None:
        super().__init__(whole.model, whole.package, shortest=whole.shortest)
        self._eager = DescriptorFunction(whole.model)

    def _run(
        self, evaluation: Evaluation, structures: Sequence[Structure], *, atom_virial: bool, descriptor: bool
    ) -> Iterable[Descriptors]:
        ends = list(accumulate(len(structure.atype) for structure in structures))
        rows = None
        for inputs, outputs in evaluation(None):
            own = inputs.mapping[0, : inputs.nlist.shape[1]].cpu()
            if rows is None:
                rows = torch.empty(ends[-1], outputs.descriptor.shape[1], dtype=outputs.descriptor.dtype)
            rows[own] = outputs.descriptor[outputs.position].cpu()
        assert rows is not None
        return map(Descriptors, np.split(rows.numpy(), ends[:-1]))


def write_descriptors(
    predictor: DescriptorPredictor, systems: Sequence[System], folder: Path, precision: str | None = None
) -> None:
    """Write an array of (frames, atoms, channels) for each system.

    A frame with fewer atoms than others ends in rows of NaN. The precision defaults to the descriptor's.
    """
    dtype = np.dtype(precision or predictor.config.descriptor.precision)
    for system, name in zip(systems, file_names([system.name for system in systems]), strict=True):
        path = folder / f"{name}.npy"
        verb = "Replaced" if path.exists() else "Wrote"
        with replacing(path) as scratch:
            array = GrowingArray(scratch)
            for _, output in evaluate_frames(predictor, system):
                rows = output.descriptor
                if len(rows) < system.n_atoms:
                    rows = np.pad(rows, ((0, system.n_atoms - len(rows)), (0, 0)), constant_values=np.nan)
                array.append(rows.astype(dtype, copy=False))
            array.finish()
        log.info(f"{verb} {path}: {array.shape} {dtype}, from {one_line(system.name)}.")
