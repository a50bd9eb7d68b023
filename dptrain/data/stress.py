"""Refusing stresses that are so large that their unit is probably not eV/Å³."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dptrain.config.virials import GPA_PER_OWN_UNIT, OWN_UNIT
from dptrain.data.sample import FRAME_COST
from dptrain.data.source import BIT, OnFault, refuse
from dptrain.data.system import Frame, System, exclusion
from dptrain.errors import UserError
from dptrain.graph.structure import Ints

# In eV/Å³. That is 481 GPa, which is more than at the centre of the Earth, or 3 in any other unit.
LARGEST_STRESS = 3.0
# The work of looking for larger ones before a run, in the units of `sample.py`.
STRESS_SAMPLE = 200_000

_FEWEST_OF_A_SYSTEM = 24
_ATOMS_AT_ONCE = 20_000
_MOST_NAMED = 10


class Sampled(NamedTuple):
    """A frame, and the system that it is from."""

    system: System
    frame: Frame

    @property
    def row(self) -> int:
        """The frame's number in its source."""
        return self.frame.source[1]

    @property
    def from_stress(self) -> bool:
        """Whether the virial was given as a stress."""
        return bool(self.system.source.contents[self.row] & BIT["from_stress"])


def frames_with(label: str, systems: Sequence[System], budget: int | None) -> Iterator[Sampled]:
    """Yield the frames that have a label: all of them, or evenly spaced ones that take about `budget` work.

    Each system gives enough frames to be judged alone. If the budget does not last for all systems, a fixed
    random choice of them is read. Faulty frames are passed over, since other checks report them.
    """
    having = [system for system in systems if system.count(label)]
    work = sum(system.count(label) * (system.n_atoms + FRAME_COST) for system in having)
    left = work if budget is None else min(work, budget)
    share = left / max(work, 1)
    for number in np.random.default_rng(0).permutation(len(having)):
        system = having[number]
        cost = system.n_atoms + FRAME_COST
        indices = np.flatnonzero(system.source.contents[system.rows] & BIT[label])
        wanted = max(_FEWEST_OF_A_SYSTEM, round(share * len(indices)))
        count = min(len(indices), wanted, max(1, left // cost))
        for frame in _readable(system, indices[np.arange(count) * len(indices) // count]):
            yield Sampled(system, frame)
        left -= count * cost
        if left <= 0:
            return


def _readable(system: System, indices: Ints) -> Iterator[Frame]:
    step = max(1, _ATOMS_AT_ONCE // system.n_atoms)
    for start in range(0, len(indices), step):
        portion = indices[start : start + step].tolist()
        try:
            yield from system.frames(portion)
        except UserError:
            for index in portion:
                with suppress(UserError):
                    yield from system.frames([index])


def check_stresses(
    systems: Sequence[System], budget: int | None = STRESS_SAMPLE, report: OnFault = refuse
) -> None:
    """Report each file that has a stress above `LARGEST_STRESS` in a unit that the input does not name."""
    unconfirmed = [system for system in systems if system.convention.stress_unit != OWN_UNIT]
    worst: dict[str, tuple[float, Sampled]] = {}
    for sampled in frames_with("virial", unconfirmed, budget):
        if sampled.system.convention.stress_unit is not None and sampled.from_stress:
            continue
        stress = _largest_component(sampled.frame)
        name = sampled.system.source.name
        if stress > (worst[name][0] if name in worst else LARGEST_STRESS):
            worst[name] = (stress, sampled)
    names_with_virials = {system.source.name for system in systems if system.count("virial")}
    for name in sorted(worst)[:_MOST_NAMED]:
        stress, sampled = worst[name]
        report(_too_large(stress, sampled, is_alone=len(names_with_virials) == 1))


def _largest_component(frame: Frame) -> float:
    """Return the largest component of a frame's stress in eV/Å³, or 0 if the frame has no volume."""
    structure = frame.structure
    if structure.box is None:
        return 0.0
    return float(np.abs(frame.labels["virial"]).max() / abs(np.linalg.det(structure.box)))


def _too_large(stress: float, sampled: Sampled, *, is_alone: bool) -> UserError:
    name = sampled.system.source.name

    def setting(unit: str) -> str:
        return input_line("stress_unit", unit if is_alone else {name: unit})

    if sampled.from_stress:
        remedy = f"If the file is in kbar, GPa, MPa or bar, say so, as in {setting('kbar')}."
    else:
        remedy = "A virial is −stress · volume in eV; correct the data if it is not."
    return UserError(
        f"{sampled.frame.structure.origin} has a stress of {stress:.3g} eV/Å³, or "
        f"{stress * GPA_PER_OWN_UNIT:,.0f} GPa, which is above the bound of {LARGEST_STRESS:g} eV/Å³. "
        f"{remedy} If that stress is real, confirm it with {setting(OWN_UNIT)}, or leave the frame out with "
        f'{exclusion({name: [sampled.row]})}. These keys stand beside "systems"; `dptrain init` takes '
        "--stress-unit."
    )


def input_line(key: str, value: object) -> str:
    """Return a key with its value, as it would stand in an input."""
    return f'"{key}": {json.dumps(value, ensure_ascii=False)}'
