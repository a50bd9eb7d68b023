"""Curves of the energy that show a model's holes: two atoms as they approach, and a frame as it is scaled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from dptrain.data.system import Frame
from dptrain.graph.structure import Floats, Structure
from dptrain.model.lone_atoms import lone_atom
from dptrain.probe.subject import Finding, Subject, name_of, scaled, shortest_bond

# The distances of a dimer's curve begin here, and have this spacing, in Å.
_CLOSEST = 0.25
_SPACING = 0.05
# With more types than this, only each type with itself makes a dimer.
MOST_PAIRED_TYPES = 20
# No dimer is bound by more than this, in eV. The strongest, CO, has 11.2.
_DEEPEST_WELL = 15.0
# At `_CLOSEST`, a dimer has to lie this far above its atoms, in eV. H₂, which is the softest, has about 15.
_LOWEST_WALL = 5.0

_SCALES = np.concatenate([np.arange(0.7, 1.2, 0.02), np.arange(1.2, 2.01, 0.1)])
# A frame whose energy falls below this scale has collapsed, if two atoms are then within the second share of
# the sum of their covalent radii. Otherwise it was merely stretched.
_SMALLEST_WELL = 0.85
_COLLAPSED = 0.75
# A fall of the energy counts if it exceeds this, in eV per atom, and the second share of its height.
_FALL = 0.02
_FALL_SHARE = 0.05


def probe_dimers(subject: Subject, types: Sequence[int]) -> Iterator[Finding]:
    """Yield a finding for each pair of these types, unless the model excludes it."""
    pairs = list(combinations_with_replacement(types, 2))
    if len(types) > MOST_PAIRED_TYPES:
        pairs = list(zip(types, types, strict=True))
    config = subject.predictor.config
    excluded = [set(pair) for pair in (*config.pair_exclude_types, *config.descriptor.exclude_types)]
    for first, second in pairs:
        if {first, second} not in excluded and {first, second}.isdisjoint(config.atom_exclude_types):
            yield _probe_dimer(subject, first, second)


def _probe_dimer(subject: Subject, first: int, second: int) -> Finding:
    predictor = subject.predictor
    lone = lone_atom(predictor.model, first)
    aparam = None if lone.aparam is None else np.tile(lone.aparam, (2, 1))

    def dimer(distance: float) -> Structure:
        coord = np.array([[0, 0, 0], [distance, 0, 0]])
        return replace(lone, coord=coord, atype=np.array([first, second]), aparam=aparam)

    distances = np.arange(_CLOSEST, predictor.rcut + 2 * _SPACING, _SPACING)
    energies = subject.energies([dimer(distance) for distance in distances])
    energies -= energies[-1]
    name = f"{predictor.type_map[first]}–{predictor.type_map[second]}"
    values = {"distance": distances, "energy": energies}

    def failure(index: int, message: str) -> Finding:
        return Finding(name, "fail", message, values, [subject.atoms(dimer(distances[index]))])

    if np.isnan(energies).any():
        last = int(np.flatnonzero(np.isnan(energies))[-1])
        return failure(last, f"there is no finite energy at {distances[last]:.2f} Å")
    lowest = int(energies.argmin())
    well = f"{energies[lowest]:.3g} eV at {distances[lowest]:.2f} Å"
    n_repelling = int(np.searchsorted(distances, shortest_bond(*subject.numbers[[first, second]])))
    if lowest < n_repelling:
        return failure(lowest, f"the atoms fuse: the lowest energy is {well}")
    if energies[lowest] < -_DEEPEST_WELL:
        return failure(lowest, f"the well is deeper than any bond: {well}")
    if (fall := _first_fall(energies[n_repelling::-1] / 2 - energies[lowest] / 2)) is not None:
        index = n_repelling - fall
        return failure(index, f"the energy falls as the atoms come closer, at {distances[index]:.2f} Å")
    if energies[0] < _LOWEST_WALL:
        return failure(n_repelling, f"the repulsion is only {energies[0]:.3g} eV at {_CLOSEST} Å")
    return Finding(name, "pass", f"the energy rises all the way in; the lowest is {well}", values)


def probe_scaling(subject: Subject, frame: Frame) -> Finding:
    """Compress and expand a frame. Its energy must have no hole on either side of its own well."""
    structure = frame.structure
    energies = subject.energies([scaled(structure, factor) for factor in _SCALES]) / len(structure.atype)
    well = _downhill(energies, int(np.abs(_SCALES - 1).argmin()))
    energies -= energies[well]
    values = {"scale": _SCALES, "energy_per_atom": energies}

    def failure(index: int, message: str) -> Finding:
        atoms = subject.atoms(scaled(structure, _SCALES[index]))
        return Finding(
            name_of(frame), "fail", f"{message}, at {_SCALES[index]:.2f} of its size", values, [atoms]
        )

    if np.isnan(energies).any():
        return failure(int(np.flatnonzero(np.isnan(energies))[-1]), "there is no finite energy")
    lowest = int(energies.argmin())
    if energies[lowest] < -_FALL:
        return failure(lowest, f"the energy is {-energies[lowest]:.3g} eV per atom below its well")
    if _SCALES[well] < _SMALLEST_WELL and subject.closeness(scaled(structure, _SCALES[well])) < _COLLAPSED:
        return failure(well, "it collapses into a well")
    if (fall := _first_fall(energies[well::-1])) is not None:
        return failure(well - fall, "the energy falls under compression")
    if well == len(_SCALES) - 1:
        return Finding(name_of(frame), "warning", "its energy falls for as long as it expands", values)
    message = f"the energy rises all the way in, and is lowest at {_SCALES[well]:.2f} of its size"
    return Finding(name_of(frame), "pass", message, values)


def _downhill(energies: Floats, index: int) -> int:
    """Return the index of the minimum that is reached from `index` by going down."""
    for direction in (-1, 1):
        while 0 <= index + direction < len(energies) and energies[index + direction] < energies[index]:
            index += direction
    return index


def _first_fall(heights: Floats) -> int | None:
    """Return where energies above a well, in eV per atom, first lie clearly below an earlier one."""
    highest = np.maximum.accumulate(heights)
    falls = np.flatnonzero(highest - heights > np.maximum(_FALL, _FALL_SHARE * highest))
    return int(falls[0]) if len(falls) else None
