"""A short run of molecular dynamics that is hotter than the data, and the signs that it has gone wrong."""

import math
from collections import deque
from dataclasses import replace

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii
from ase.md.langevin import Langevin
from ase.optimize import FIRE
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dptrain.data.system import Frame
from dptrain.deploy.stream import is_fault_of_machine
from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.structure import Structure
from dptrain.probe.subject import BONDED, Finding, Level, Subject, name_of, shortest_bond

# Unless the user names a temperature, it is this many times the frame's own, within these bounds in K.
_HEATING = 1.5
_COLDEST = 600.0
_HOTTEST = 5000.0
# A frame whose own temperature is above this is squeezed or random, and would explode under any potential. It
# is relaxed for some steps first.
_WILDEST = 7500.0
_CALMING_STEPS = 40
# The time step in fs is this times the root of the lightest mass, and at most the second number.
_STEP_FOR_HYDROGEN = 0.5
_LONGEST_STEP = 2.0
_FRICTION = 0.01  # in 1/fs
_STEPS_BETWEEN_LOOKS = 10
# A failed run is saved for labelling as it was at this many of its last looks.
_SAVED_LOOKS = 3
_MOST_POINTS = 500
# A cell with fewer atoms is repeated.
_FEWEST_ATOMS = 16

# A run has blown up if it is hotter than its thermostat by this many standard deviations.
_DEVIATIONS = 12
# It has found a hole if its potential energy is this far below that of its start, in eV per atom.
_HOLE = 1.0
# Two atoms have parted beyond this many times the sum of their covalent radii.
_PARTED = 1.8
# Above this temperature in K, a real molecule may break up within picoseconds too.
_HOTTEST_MOLECULE = 1500.0


def probe_dynamics(subject: Subject, frame: Frame, picoseconds: float, temperature: float | None) -> Finding:
    """Run Langevin dynamics from a frame, and stop at the first sign of a fault."""
    structure = _large_enough(frame.structure)
    atoms = subject.atoms(structure)
    rng = np.random.default_rng(0)
    step = min(_STEP_FOR_HYDROGEN * math.sqrt(atoms.get_masses().min()), _LONGEST_STEP)
    n_looks = math.ceil(1000 * picoseconds / step / _STEPS_BETWEEN_LOOKS)
    recent = deque([atoms.copy()], _SAVED_LOOKS)
    beyond_data: list[Atoms] = []
    rows = []
    fault = None
    time = 0.0
    try:
        own_temperature = _own_temperature(atoms, rng)
        if own_temperature > _WILDEST:
            FIRE(atoms, logfile=None).run(steps=_CALMING_STEPS)
        temperature = temperature or float(np.clip(_HEATING * own_temperature, _COLDEST, _HOTTEST))
        watch = _Watch(atoms, replace(structure, coord=atoms.positions), temperature)
        spread = np.sqrt(units.kB * temperature * atoms.get_masses())[:, None]
        atoms.set_momenta(spread * rng.standard_normal((len(atoms), 3)))
        friction = _FRICTION / units.fs
        dynamics = Langevin(
            atoms, step * units.fs, temperature_K=temperature, friction=friction, fixcm=False, rng=rng
        )
        for _ in range(n_looks):
            dynamics.run(_STEPS_BETWEEN_LOOKS)
            time += _STEPS_BETWEEN_LOOKS * step / 1000
            rows.append((time, watch.energy_change(), atoms.get_temperature()))
            now = replace(structure, coord=atoms.positions)
            if fault := watch.fault(now):
                break
            recent.append(atoms.copy())
            if not beyond_data and subject.is_beyond_data(now):
                beyond_data.append(atoms.copy())
    except UserError as error:
        if is_fault_of_machine(error):
            raise
        fault = "the model has no finite result"

    times, energies, temperatures = np.reshape(rows[:: 1 + len(rows) // _MOST_POINTS], (-1, 3)).T
    values = {
        "thermostat": temperature,
        "time": times,
        "energy_per_atom": energies,
        "temperature": temperatures,
    }
    run = f"{time:.3g} ps" if temperature is None else f"{time:.3g} ps at {temperature:.0f} K"
    if fault:
        return Finding(name_of(frame), "fail", f"after {run}, {fault}", values, list(recent))
    level: Level = "warning" if beyond_data else "pass"
    remark = ", but has needed the repulsive core" if beyond_data else ""
    return Finding(name_of(frame), level, f"it holds together for {run}{remark}", values, beyond_data)


class _Watch:
    """Compares the atoms of a run with their start and their thermostat."""

    def __init__(self, atoms: Atoms, start: Structure, temperature: float) -> None:
        self._atoms = atoms
        self._first_energy = atoms.get_potential_energy()
        self._highest_temperature = temperature * (1 + _DEVIATIONS * math.sqrt(2 / (3 * len(atoms))))
        self._reach = 2 * _PARTED * covalent_radii[atoms.numbers].max()
        self._stays_whole = start.box is None and temperature <= _HOTTEST_MOLECULE
        self._n_molecules = self._count_molecules(find_edges(start, self._reach), BONDED)

    def energy_change(self) -> float:
        """Return the rise of the potential energy since the start, in eV per atom."""
        return float(self._atoms.get_potential_energy() - self._first_energy) / len(self._atoms)

    def fault(self, structure: Structure) -> str | None:
        """Say what has gone wrong, if anything. `structure` holds the present positions."""
        atoms = self._atoms
        edges = find_edges(structure, self._reach)
        closeness = edges.distance / shortest_bond(atoms.numbers[edges.center], atoms.numbers[edges.neighbor])
        if closeness.min(initial=1) < 1:
            edge = closeness.argmin()
            pair = f"{atoms.symbols[edges.center[edge]]} and {atoms.symbols[edges.neighbor[edge]]}"
            return f"atoms of {pair} have fused, at {edges.distance[edge]:.2f} Å"
        if self.energy_change() < -_HOLE:
            return f"the energy has fallen by {-self.energy_change():.3g} eV per atom"
        if atoms.get_temperature() > self._highest_temperature:
            return f"the temperature has risen to {atoms.get_temperature():.0f} K"
        if self._stays_whole and self._count_molecules(edges, _PARTED) > self._n_molecules:
            return "a molecule has broken up"
        return None

    def _count_molecules(self, edges: Edges, bond_share: float) -> int:
        radii = covalent_radii[self._atoms.numbers]
        bonds = edges.select(edges.distance < bond_share * (radii[edges.center] + radii[edges.neighbor]))
        graph = coo_array((bonds.distance, (bonds.center, bonds.neighbor)), shape=(len(radii), len(radii)))
        return int(connected_components(graph)[0])


def _own_temperature(atoms: Atoms, rng: np.random.Generator) -> float:
    """Return the temperature in K at which forces like the present ones are usual.

    That is the configurational temperature, |F|² / (k ∇²U). A few random displacements give the Laplacian.
    """
    start = atoms.get_positions()
    forces = atoms.get_forces()
    length = 0.005  # in Å
    curvatures = []
    for direction in rng.choice([-1.0, 1.0], (8, *start.shape)):
        atoms.positions = start + length * direction
        curvatures.append(np.vdot(forces - atoms.get_forces(), direction) / length)
    atoms.positions = start
    laplacian = np.mean(curvatures)
    return float(np.vdot(forces, forces) / (units.kB * laplacian)) if laplacian > 0 else 0.0


def _large_enough(structure: Structure) -> Structure:
    """Double a small cell along its shortest periodic vector, until it has `_FEWEST_ATOMS`."""
    while structure.box is not None and len(structure.atype) < _FEWEST_ATOMS:
        axis = np.where(structure.pbc, np.linalg.norm(structure.box, axis=1), np.inf).argmin()
        structure = replace(
            structure,
            coord=np.vstack([structure.coord, structure.coord + structure.box[axis]]),
            atype=np.tile(structure.atype, 2),
            aparam=None if structure.aparam is None else np.tile(structure.aparam, (2, 1)),
            box=structure.box * (1 + (np.arange(3) == axis))[:, None],
        )
    return structure
