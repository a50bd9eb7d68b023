"""Refusing stresses that are so large that their unit is probably not eV/Å³."""

import json
import shlex
from collections.abc import Sequence

import numpy as np

from dptrain.config.virials import GPA_PER_OWN_UNIT, OWN_UNIT
from dptrain.data.faults import OnFault, refuse
from dptrain.data.subsample import Sampled, frames_with
from dptrain.data.system import Frame, System, exclusion
from dptrain.errors import UserError

# In eV/Å³. That is 481 GPa, which is more than at the centre of the Earth, or 3 in any other unit.
LARGEST_STRESS = 3.0
# The work of looking for larger ones before a run, in the units of `subsample.py`.
STRESS_SAMPLE = 200_000

_MOST_NAMED = 10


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
        largest_so_far, _ = worst.get(name, (LARGEST_STRESS, None))
        if stress > largest_so_far:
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
    """Return the error for a large stress. `is_alone` says that no other file has virials."""
    name = sampled.system.source.name

    def setting(unit: str) -> str:
        return input_line("stress_unit", unit if is_alone else {name: unit})

    if sampled.from_stress:
        remedy = f"If the file is in kbar, GPa, MPa or bar, say so, as in {setting('kbar')}."
    else:
        remedy = "A virial is −stress · volume in eV; correct the data if it is not."
    flag = "--stress-unit"
    if not is_alone:  # without a path, the flag would apply to the other files too
        flag += " " + shlex.quote(f"{name}={'kbar' if sampled.from_stress else OWN_UNIT}")
    return UserError(
        f"{sampled.frame.structure.origin} has a stress of {stress:.3g} eV/Å³, or "
        f"{stress * GPA_PER_OWN_UNIT:,.0f} GPa, which is above the bound of {LARGEST_STRESS:g} eV/Å³. "
        f"{remedy} If that stress is real, confirm it with {setting(OWN_UNIT)}, or leave the frame out with "
        f'{exclusion({name: [sampled.row]})}. These keys stand beside "systems"; `dptrain init` takes '
        f"{flag}."
    )


def input_line(key: str, value: object) -> str:
    """Return a key with its value, as it would stand in an input."""
    return f'"{key}": {json.dumps(value, ensure_ascii=False)}'
