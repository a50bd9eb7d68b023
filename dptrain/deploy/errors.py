"""A model's errors on labelled frames, in DeePMD-kit's summary format."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dptrain.data.frame import Frame
from dptrain.deploy.predictor import Output
from dptrain.graph.structure import Floats


class Pair(NamedTuple):
    """Labels and predictions of one quantity in one frame, as (rows, components); and each row's weight."""

    label: Floats
    prediction: Floats
    weight: Floats | float = 1.0


# Each quantity's name in the summary, and its unit.
_LINES = {
    "e": ("Energy {}", "eV"),
    "e_peratom": ("Energy {}/Natoms", "eV"),
    "f": ("Force  {}", "eV/Å"),
    "f_weighted": ("Force weighted {}", "eV/Å"),
    "v": ("Virial {}", "eV"),
    "v_peratom": ("Virial {}/Natoms", "eV"),
    "s": ("Stress {}", "eV/Å³"),
    "ae": ("Atomic ener {}", "eV"),
}


def compare(frame: Frame, output: Output, *, atomic: bool) -> dict[str, Pair]:
    """Pair up each quantity for which the frame has a label."""
    labels, box, n_atoms = frame.labels, frame.structure.box, len(frame.structure.atype)
    pairs = {}

    def add(name: str, label: Floats, prediction: Floats, width: int, divisor: float = 1.0) -> None:
        pairs[name] = Pair(
            np.reshape(label, (-1, width)) / divisor, np.reshape(prediction, (-1, width)) / divisor
        )

    if "energy" in labels:
        add("e", labels["energy"], output.energy, 1)
        add("e_peratom", labels["energy"], output.energy, 1, n_atoms)
    if "force" in labels:
        add("f", labels["force"], output.force, 3)
        if "atom_pref" in labels:
            pairs["f_weighted"] = pairs["f"]._replace(weight=labels["atom_pref"][:, None])
    if "virial" in labels and box is not None:
        add("v", labels["virial"], output.virial, 9)
        add("v_peratom", labels["virial"], output.virial, 9, n_atoms)
        if all(frame.structure.pbc):
            add("s", labels["virial"], output.virial, 9, -abs(np.linalg.det(box)))
    if atomic and "atom_ener" in labels:
        add("ae", labels["atom_ener"], output.atom_energy, 1)
    return pairs


class Errors:
    """Running sums that pool every component of every frame."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, int], float] = Counter()  # type: ignore[assignment]

    def add(self, pairs: dict[str, Pair]) -> None:
        for name, (label, prediction, weight) in pairs.items():
            for power in range(3):
                self._sums[name, power] += float(np.sum(weight * np.abs(prediction - label) ** power))

    def mae(self, name: str) -> float:
        return self._sums[name, 1] / self._sums[name, 0]

    def rmse(self, name: str) -> float:
        return float(np.sqrt(self._sums[name, 2] / self._sums[name, 0]))

    def lines(self) -> Iterator[str]:
        for name, (title, unit) in _LINES.items():
            if self._sums[name, 0]:
                yield f"{title.format('MAE'):<19}: {self.mae(name):e} {unit}"
                yield f"{title.format('RMSE'):<19}: {self.rmse(name):e} {unit}"
