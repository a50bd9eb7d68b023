"""What `dptrain check` says of sound frames: their elements, labels, groups, outliers and neighbours."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dptrain.config.model import ModelConfig
from dptrain.data.source import Source, rows_by_key
from dptrain.data.system import LISTED_GROUPS, Frame, group_suffix, has_groups
from dptrain.errors import one_line
from dptrain.graph.edges import Edges
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Floats, Ints, Structure

# An outlier lies this many robust standard deviations from the median, and at least as far as its floor.
_OUTLIER_DEVIATIONS = 10
_ENERGY_FLOOR = 0.5  # eV per atom
_FORCE_FLOOR = 10.0  # eV/Å
# For a normal distribution, the standard deviation is this many median absolute deviations.
_STD_PER_MAD = 1.4826
_MOST_LISTED = 5
# A config_type with this many labels has a median and a spread of its own.
_FEWEST_IN_GROUP = 5

Formula = tuple[tuple[int, int], ...]
"""The types of a frame, each with its number of atoms."""


class Line(NamedTuple):
    """A line of the summary. An empty heading continues the line above."""

    heading: str
    text: str


class DataSummary:
    """Gathers the facts of a set of frames, in a few dozen bytes for each.

    Attributes:
        neighbor_stats: The largest neighbour counts and the shortest distance of the frames.
    """

    def __init__(self, model: ModelConfig) -> None:
        self.neighbor_stats = NeighborStats()
        self._type_map = model.type_map
        self._lists = model.descriptor.neighbor_lists()
        self._closest_pair = ""
        self._label_counts: Counter[str] = Counter()
        self._formula_numbers: dict[Formula, int] = {}
        self._group_numbers: dict[str, int] = {}
        # These have an entry for each frame. NaN stands for a label that the frame lacks.
        self._sources: list[Source] = []
        self._rows = array("q")
        self._formulas = array("q")
        self._groups = array("q")
        self._digests = array("q")
        self._energies_per_atom = array("d")
        self._largest_forces = array("d")

    def add(self, frame: Frame, source: Source, edges: Edges) -> None:
        """Count a frame of `source`, given its pairs within the model's cutoff."""
        structure = frame.structure
        self._add_neighbors(structure, edges)
        self._label_counts.update(frame.labels.keys())
        formula = tuple(sorted(Counter(structure.atype.tolist()).items()))
        self._formulas.append(self._formula_numbers.setdefault(formula, len(self._formula_numbers)))
        self._groups.append(self._group_numbers.setdefault(frame.config_type, len(self._group_numbers)))
        self._sources.append(source)
        self._rows.append(frame.source[1])
        self._digests.append(_digest(structure))
        self._energies_per_atom.append(float(frame.labels.get("energy", np.nan)) / len(structure.atype))
        force = frame.labels.get("force")
        self._largest_forces.append(np.nan if force is None else np.hypot.reduce(force, axis=1).max())

    def lines(self) -> Iterator[Line]:
        """Yield the summary of the frames that were added."""
        if not self._rows:
            return
        frames_of_formula = np.bincount(self._formulas)
        atoms_of_formula = self._atoms_of_each_formula()
        sizes = atoms_of_formula.sum(1)
        span = " to ".join(f"{size:.0f}" for size in sorted({sizes.min(), sizes.max()}))
        yield Line("frames", f"{len(self._rows)}, of {span} atoms")
        frames_with_type = (int(frames_of_formula[counts > 0].sum()) for counts in atoms_of_formula.T)
        yield Line("elements", _in_frames(dict(zip(self._type_map, frames_with_type, strict=True))))
        yield Line("labels", _in_frames(self._label_counts) or "none")
        if has_groups(self._group_numbers):
            yield from self._group_lines()
        if self._label_counts["energy"]:
            yield from self._energy_lines(atoms_of_formula / sizes[:, None])
        if self._label_counts["force"]:
            yield from self._force_lines()
        yield from self._neighbor_lines()

    def compositions(self) -> Floats:
        """Return the number of atoms of each type, (formulas, types), for the frames with an energy."""
        with_energy = np.asarray(self._formulas)[~np.isnan(self._energies_per_atom)]
        return self._atoms_of_each_formula()[np.unique(with_energy)]

    def overlap_lines(self, training: "DataSummary") -> Iterator[Line]:
        """Yield the count of this set's structures that the training set has too, and the first of them."""
        own_digests = np.asarray(self._digests)
        training_digests = np.asarray(training._digests)
        shared = np.flatnonzero(np.isin(own_digests, training_digests))
        yield Line("also in training", f"{len(shared)} frames")
        for number in shared[:_MOST_LISTED].tolist():
            twin = int((training_digests == own_digests[number]).argmax())
            yield Line("", f"{self._origin(number)} is {training._origin(twin)}")

    def _add_neighbors(self, structure: Structure, edges: Edges) -> None:
        shortest_before = self.neighbor_stats.shortest
        self.neighbor_stats.add(structure, self._lists, len(self._type_map), edges)
        if self.neighbor_stats.shortest != shortest_before:
            closest = edges.distance.argmin()
            center = self._type_map[structure.atype[edges.center[closest]]]
            neighbor = self._type_map[structure.atype[edges.neighbor[closest]]]
            self._closest_pair = f"{center} to {neighbor} in {structure.origin}"

    def _atoms_of_each_formula(self) -> Floats:
        """Return the number of atoms as (formulas, types), in float32 to bound the memory."""
        atoms = np.zeros((len(self._formula_numbers), len(self._type_map)), np.float32)
        for formula, number in self._formula_numbers.items():
            for kind, count in formula:
                atoms[number, kind] = count
        return atoms  # type: ignore[return-value]

    def _group_lines(self) -> Iterator[Line]:
        """Yield the size of each config_type and the ranges of its labels, the largest group first."""
        members = sorted(
            zip(self._group_numbers, self._members(), strict=True), key=lambda pair: -len(pair[1])
        )
        yield Line("config_type", f"{len(members)} {'group' if len(members) == 1 else 'groups'}")
        for name, frames in members[:LISTED_GROUPS]:
            facts = [f"{len(frames)} {'frame' if len(frames) == 1 else 'frames'}"]
            energies = np.asarray(self._energies_per_atom)[frames]
            forces = np.asarray(self._largest_forces)[frames]
            if not np.isnan(energies).all():
                facts.append(f"{np.nanmin(energies):.6g} to {np.nanmax(energies):.6g} eV per atom")
            if not np.isnan(forces).all():
                facts.append(f"forces up to {np.nanmax(forces):.3g} eV/Å")
            yield Line("", f"{one_line(name)}: {', '.join(facts)}")
        if len(members) > LISTED_GROUPS:
            yield Line("", f"and {len(members) - LISTED_GROUPS} smaller ones")

    def _members(self) -> list[Ints]:
        """Return the frames of each group, in the order of `_group_numbers`."""
        return rows_by_key(np.asarray(self._groups))

    def _energy_lines(self, compositions: Floats) -> Iterator[Line]:
        energies = np.asarray(self._energies_per_atom)
        yield Line("energy", f"{np.nanmin(energies):.6g} to {np.nanmax(energies):.6g} eV per atom")
        excess = _excess_energies(energies, np.asarray(self._formulas), compositions)
        template = "{:+.3g} eV per atom from what its elements suggest"
        yield from self._outlier_lines("energy outliers", excess, _ENERGY_FLOOR, template)

    def _force_lines(self) -> Iterator[Line]:
        forces = np.asarray(self._largest_forces)
        yield Line("largest force", f"{np.nanmin(forces):.3g} to {np.nanmax(forces):.3g} eV/Å in a frame")
        yield from self._outlier_lines("force outliers", forces, _FORCE_FLOOR, "{:.3g} eV/Å")

    def _neighbor_lines(self) -> Iterator[Line]:
        stats = self.neighbor_stats
        if stats.shortest is not None:
            yield Line("shortest distance", f"{stats.shortest:.3f} Å, {self._closest_pair}")
        for key, request in self._lists.items():
            most = stats.largest[key] if request.per_type else stats.largest[key][0]
            capacity = "" if request.is_unlimited else f"; {key} is {request.sel}"
            yield Line("most neighbours", f"{most} within {request.rcut:g} Å{capacity}")

    def _outlier_lines(self, heading: str, values: Floats, floor: float, template: str) -> Iterator[Line]:
        """Yield the frames that lie far from the others of their group or, if that is small, from all."""
        distances, bound = _distances_and_bound(values, floor)
        is_outlier = distances > bound
        for frames in self._members():
            if np.count_nonzero(~np.isnan(values[frames])) >= _FEWEST_IN_GROUP:
                distances[frames], bound = _distances_and_bound(values[frames], floor)
                is_outlier[frames] = distances[frames] > bound
        outliers = np.flatnonzero(is_outlier)
        yield Line(heading, str(len(outliers) or "none"))
        furthest_first = outliers[np.argsort(-distances[outliers], kind="stable")]
        for number in furthest_first[:_MOST_LISTED].tolist():
            group = group_suffix(list(self._group_numbers)[self._groups[number]])
            yield Line("", f"{self._origin(number)}{group}: {template.format(values[number])}")

    def _origin(self, number: int) -> str:
        return "{} frame {}".format(*self._sources[number].locate(self._rows[number]))


def _distances_and_bound(values: Floats, floor: float) -> tuple[Floats, float]:
    """Return each value's distance from the median, and the distance beyond which it is an outlier."""
    distances = np.abs(values - np.nanmedian(values))
    return distances, max(floor, float(_OUTLIER_DEVIATIONS * _STD_PER_MAD * np.nanmedian(distances)))


def _in_frames(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} in {count}" for name, count in counts.items() if count)


def _excess_energies(energies: Floats, formulas: Ints, compositions: Floats) -> Floats:
    """Return the energies per atom, less a fit to the composition that outliers do not pull.

    Args:
        energies, formulas: (frames,) the energy per atom or NaN, and the number of the formula.
        compositions: (formulas, types) the share of each type.
    """
    is_known = ~np.isnan(energies)
    known_formulas = formulas[is_known]
    values = np.clip(energies[is_known], -1e100, 1e100)
    residual = values - np.median(values)
    for _ in range(30):  # least absolute deviations, by reweighting
        weight = 1 / np.maximum(np.abs(residual), 1e-3)
        total = np.bincount(known_formulas, weight, len(compositions))
        moment = np.bincount(known_formulas, weight * values, len(compositions))
        fit = np.linalg.lstsq((compositions.T * total) @ compositions, compositions.T @ moment, rcond=None)[0]
        residual = values - (compositions @ fit)[known_formulas]
    return energies - (compositions @ fit)[formulas]


def _digest(structure: Structure) -> int:
    """Hash a structure. A copy in float32, or with its atoms in another order, gets the same number."""
    with np.errstate(over="ignore"):
        # Adding 0 turns −0 into 0.
        atoms = np.column_stack([structure.atype, structure.coord]).astype(np.float32) + 0
        digest = hashlib.blake2b(atoms[np.lexsort(atoms.T)].tobytes(), digest_size=8)
        for values in (structure.box, structure.fparam, structure.charge_spin):
            digest.update(b"" if values is None else (values.astype(np.float32) + 0).tobytes())
    return int.from_bytes(digest.digest(), signed=True)
