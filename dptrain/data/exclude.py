"""Leaving out the frames that `exclude_frames` names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dptrain.data.frame import Frame
from dptrain.data.system import System
from dptrain.errors import UserError


class _Rest:
    """What remains of a system."""

    def __init__(self, whole: System, dropped: Sequence[int]) -> None:
        self.name, self.n_atoms, self.periodic = whole.name, whole.n_atoms, whole.periodic
        self._whole, self._kept = whole, np.delete(np.arange(whole.n_frames), dropped)
        self.n_frames = len(self._kept)
        lost = Counter(label for frame in whole.frames(dropped) for label in frame.labels)
        self.label_counts = dict(Counter(whole.label_counts) - lost)

    def frames(self, indices: Sequence[int]) -> list[Frame]:
        return self._whole.frames(self._kept[list(indices)].tolist())


def without_frames(systems: Sequence[System], excluded: Mapping[str, Sequence[int]]) -> list[System]:
    """`excluded` gives frame numbers by the path of their system."""
    kept = list(systems)
    places = [Path(system.name).resolve() for system in systems] if excluded else []
    dropped: dict[Path, set[int]] = {}
    for name, frames in excluded.items():
        if (place := Path(name).resolve()) not in places:
            raise UserError(
                f"exclude_frames names {name}, which is none of the systems, such as {kept[0].name}."
            )
        dropped.setdefault(place, set()).update(frames)
    for index, place in enumerate(places):
        system, frames = systems[index], sorted(dropped.get(place, ()))
        if frames and frames[-1] >= system.n_frames:
            raise UserError(
                f"exclude_frames names frame {frames[-1]} of {system.name}, "
                f"whose frames go from 0 to {system.n_frames - 1}."
            )
        if frames:
            kept[index] = _Rest(system, frames)
    if not (kept := [system for system in kept if system.n_frames]):
        raise UserError("exclude_frames leaves no frame.")
    return kept
