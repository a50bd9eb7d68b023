"""The model that is probed, the frames that it is probed on, and the form of what a probe finds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any, Literal, NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from dptrain.ase import Calculator
from dptrain.config.elements import atomic_numbers, non_elements
from dptrain.data.source import PARAMETERS
from dptrain.data.subsample import bounded_sample
from dptrain.data.system import Frame, System, group_suffix, together_or_alone
from dptrain.deploy.predictor import Predictor
from dptrain.deploy.stream import is_fault_of_machine
from dptrain.errors import UserError, one_line
from dptrain.graph.build import build_batch
from dptrain.graph.edges import find_edges
from dptrain.graph.structure import Floats, Structure, volume_and_faces

Level = Literal["pass", "warning", "fail"]
LEVELS: tuple[Level, ...] = ("pass", "warning", "fail")

# The work, in the units of `data/subsample.py`, of the sample from which frames are chosen.
_SAMPLED_WORK = 300_000
# Larger frames are probed only if the data has no others.
_MOST_ATOMS = 500
# A cell with more Å³ for each atom is mostly vacuum. Caesium has 116.
_MOST_VOLUME = 150.0
# Two atoms are bonded within this many times the sum of their covalent radii.
BONDED = 1.25
# No bond is shorter than this share of the sum of two covalent radii, or than the second number, in Å.
_SHORTEST_BOND_SHARE = 0.55
_SHORTEST_BOND = 0.5


@dataclass(frozen=True)
class Finding:
    """The result of one probe.

    Attributes:
        name: What was probed, such as a pair of elements or a frame.
        message: One sentence for the user, without its full stop.
        values: The numbers, as plain data for the JSON and the picture.
        to_label: Structures on which the model went wrong, or was about to.
    """

    name: str
    level: Level
    message: str
    values: dict[str, Any]
    to_label: list[Atoms] = field(default_factory=list)


class Sample(NamedTuple):
    """The frames of the data that are probed.

    Attributes:
        typical: One of each of the most common kinds.
        lowest: For each set of elements, the fully periodic frame with the lowest energy per atom.
        types: The types that the data has.
    """

    typical: list[Frame]
    lowest: list[Frame]
    types: list[int]


class Subject:
    """A model, with the conversions between its structures and ASE's."""

    def __init__(self, predictor: Predictor) -> None:
        if unknown := non_elements(predictor.type_map):
            raise UserError(
                f"probe needs the masses and radii of elements, and the model's type {unknown[0]} is none. "
                "Train with their symbols in model.type_map."
            )
        self.predictor = predictor
        self.numbers = np.array([atomic_numbers()[name] for name in predictor.type_map])

    def energies(self, structures: Sequence[Structure]) -> Floats:
        """Return the energy of each structure in eV, or NaN where the model has no finite result."""

        def evaluate(indices: Sequence[int]) -> list[float]:
            outputs = self.predictor.evaluate([structures[index] for index in indices])
            return [float(output.energy) for output in outputs]

        energies = []
        for result in together_or_alone(evaluate, range(len(structures))):
            if isinstance(result, UserError) and is_fault_of_machine(result):
                raise result
            energies.append(np.nan if isinstance(result, UserError) else result)
        return np.array(energies)

    def atoms(self, structure: Structure) -> Atoms:
        """Return a structure as ASE's, with its extra inputs and a calculator of its own."""
        pbc = structure.box is not None and structure.pbc
        atoms = Atoms(self.numbers[structure.atype], structure.coord, cell=structure.box, pbc=pbc)
        for name in PARAMETERS:
            if (value := getattr(structure, name)) is not None:
                (atoms.arrays if name == "aparam" else atoms.info)[name] = value
        return self.calculated(atoms)

    def calculated(self, atoms: Atoms) -> Atoms:
        """Give the atoms a calculator of their own, and return them."""
        atoms.calc = Calculator(self.predictor)
        return atoms

    def closeness(self, structure: Structure) -> float:
        """Return the shortest distance as a share of the sum of its two atoms' covalent radii."""
        radii = covalent_radii[self.numbers[structure.atype]]
        edges = find_edges(structure, 2 * BONDED * radii.max())
        return float((edges.distance / (radii[edges.center] + radii[edges.neighbor])).min(initial=np.inf))

    def is_beyond_data(self, structure: Structure) -> bool:
        """Tell whether the model has a repulsive core that has taken over for some atom."""
        model = self.predictor.model
        if model.core is None:
            return False
        graph = build_batch([structure], model.graph_spec, model.device).graph
        return model.core.depth(graph) > 1


def shortest_bond(first: Any, second: Any) -> Any:
    """Return the distance in Å within which two elements must repel, for atomic numbers or arrays of them."""
    return np.maximum(_SHORTEST_BOND_SHARE * (covalent_radii[first] + covalent_radii[second]), _SHORTEST_BOND)


def name_of(frame: Frame) -> str:
    """Name a frame by its place in the data and its group."""
    return one_line(frame.structure.origin) + group_suffix(frame.config_type)


def scaled(structure: Structure, factor: float) -> Structure:
    """Return a structure with all its lengths multiplied."""
    box = None if structure.box is None else structure.box * factor
    return replace(structure, coord=structure.coord * factor, box=box)


def choose_frames(subject: Subject, systems: Sequence[System], count: int) -> Sample:
    """Choose up to `count` typical frames, of kinds that differ in their group, elements or periodicity."""
    chunks = bounded_sample(systems, _SAMPLED_WORK, np.random.default_rng(0))
    frames = [frame for chunk in chunks for frame in chunk.frames]
    types = sorted({kind for frame in frames for kind in _types(frame)})
    frames = [frame for frame in frames if len(frame.structure.atype) > 1 or _is_bulk(frame)]
    smallest = min((len(frame.structure.atype) for frame in frames), default=0)
    frames = [frame for frame in frames if len(frame.structure.atype) <= max(_MOST_ATOMS, smallest)]

    kinds = defaultdict(list)
    by_elements = defaultdict(list)
    for frame in frames:
        kinds[frame.config_type, _types(frame), _is_bulk(frame)].append(frame)
        if _is_bulk(frame):
            by_elements[_types(frame)].append(frame)
    most_common_first = sorted(kinds.values(), key=len, reverse=True)
    candidates = [sorted(kind, key=_mean_force)[len(kind) // 2] for kind in most_common_first]
    # A stretched dimer or a gas has no well of its own. Data of noble gases has nothing else.
    candidates = [frame for frame in candidates if subject.closeness(frame.structure) < BONDED] or candidates

    typical: list[Frame] = []
    covered: set[tuple[int, int]] = set()
    while candidates and len(typical) < count:
        gains = [len(_pairs(frame) - covered) for frame in candidates]
        typical.append(candidates.pop(gains.index(max(gains))))
        covered |= _pairs(typical[-1])
    lowest = [min(by_elements[key], key=_energy_per_atom) for key in sorted(by_elements, key=len)]
    return Sample(typical, lowest, types)


def _types(frame: Frame) -> tuple[int, ...]:
    return tuple(np.unique(frame.structure.atype).tolist())


def _pairs(frame: Frame) -> set[tuple[int, int]]:
    return set(combinations_with_replacement(_types(frame), 2))


def _is_bulk(frame: Frame) -> bool:
    """Tell whether a frame is periodic matter, and not a few atoms in an empty cell."""
    structure = frame.structure
    if structure.box is None or not all(structure.pbc):
        return False
    return volume_and_faces(structure.box)[0] < _MOST_VOLUME * len(structure.atype)


def _mean_force(frame: Frame) -> float:
    return float(np.abs(frame.labels.get("force", 0.0)).mean())


def _energy_per_atom(frame: Frame) -> float:
    return float(frame.labels.get("energy", np.inf)) / len(frame.structure.atype)
