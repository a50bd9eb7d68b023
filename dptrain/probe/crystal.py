"""The relaxed cell of a crystal, its equation of state and its elastic constants."""

import warnings
from typing import Any

import numpy as np
import spglib
from ase import Atoms, units
from ase.eos import EquationOfState
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_strain

from dptrain.data.system import Frame
from dptrain.deploy.stream import is_fault_of_machine
from dptrain.errors import UserError
from dptrain.graph.structure import Floats
from dptrain.probe.subject import Finding, Subject, name_of

# How far an atom may lie from its place in a crystal, in Å: in a frame of the data, and once it is relaxed.
_ROUGH_TOLERANCE = 0.2
_FINE_TOLERANCE = 0.01
# A frame whose conventional cell has more atoms is taken for a defect or a disordered phase.
_MOST_ATOMS = 48
_FIRST_CUBIC_GROUP = 195
_LARGEST_FORCE = 5e-4  # in eV/Å
_MOST_STEPS = 200
# A cell that shrinks to this share of its volume as it relaxes has collapsed.
_COLLAPSE = 0.5
_VOLUME_SHARES = np.linspace(0.94, 1.06, 7)
_STRAIN = 0.005


class _NotRelaxedError(Exception):
    """A relaxation has found no minimum."""


class _CollapseError(Exception):
    """A cell has shrunk further than any strain of a frame could explain."""


def probe_crystal(subject: Subject, frame: Frame) -> Finding | None:
    """Probe the crystal in a frame, which may be strained or a little shaken. Return None for no crystal."""
    found = _conventional_cell(subject.atoms(frame.structure), _ROUGH_TOLERANCE)
    if found is None or frame.structure.aparam is not None:
        return None
    start, _ = found
    name = f"{start.get_chemical_formula(empirical=True)} from {name_of(frame)}"
    try:
        strained = _relaxed(subject, start, with_cell=True)
        standard, symmetry = _conventional_cell(strained, _FINE_TOLERANCE) or (strained, None)
        crystal = _relaxed(subject, standard, with_cell=True)
        values = _describe_cell(crystal, symmetry) | _equation_of_state(subject, crystal)
        elastic = _elastic_constants(subject, crystal)
    except _CollapseError:
        return Finding(name, "fail", "the cell collapses as it relaxes", {}, [start])
    except _NotRelaxedError:
        return Finding(name, "warning", f"it does not relax within {_MOST_STEPS} steps", {}, [start])
    except UserError as error:
        if is_fault_of_machine(error):
            raise
        return Finding(name, "fail", "the model has no finite result as it relaxes", {}, [start])

    values["elastic_constants"] = elastic
    is_cubic = symmetry is not None and symmetry.number >= _FIRST_CUBIC_GROUP
    lengths = crystal.cell.lengths()[: 1 if is_cubic else 3]
    shown = [(0, 0), (0, 1), (3, 3)] if is_cubic else [(0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (3, 3), (5, 5)]
    facts = [
        values["space_group"],
        *(f"{axis} = {length:.3f} Å" for axis, length in zip("abc", lengths, strict=False)),
        f"B = {values['bulk_modulus']:.0f} GPa",
        *(f"C{row + 1}{column + 1} = {elastic[row, column]:.0f}" for row, column in shown),
    ]
    message = f"{', '.join(facts)} GPa"
    if np.linalg.eigvalsh(elastic).min() <= 0:  # some real phases are stable only when they are hot
        return Finding(name, "warning", f"it is unstable under strain: {message}", values, [crystal])
    return Finding(name, "pass", message, values)


def _conventional_cell(atoms: Atoms, tolerance: float) -> tuple[Atoms, Any] | None:
    """Return the ideal cell in its standard orientation with spglib's facts of it, or None for no crystal."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # spglib 2 announces that it will raise
        try:
            cell: Any = (atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers)
            symmetry = spglib.get_symmetry_dataset(cell, tolerance)
        except spglib.SpglibError:
            return None
    if symmetry is None or len(symmetry.rotations) == 1 or len(symmetry.std_types) > _MOST_ATOMS:
        return None
    standard = Atoms(
        symmetry.std_types, scaled_positions=symmetry.std_positions, cell=symmetry.std_lattice, pbc=True
    )
    standard.info = atoms.info
    return standard, symmetry


def _relaxed(subject: Subject, start: Atoms, *, with_cell: bool = False) -> Atoms:
    """Return a copy in which the ions, and perhaps the cell, are at rest."""
    atoms = subject.calculated(start.copy())
    relaxing: Any = FrechetCellFilter(atoms) if with_cell else atoms
    for is_at_rest in BFGS(relaxing, logfile=None).irun(_LARGEST_FORCE, _MOST_STEPS):
        if atoms.cell.volume < _COLLAPSE * start.cell.volume:
            raise _CollapseError
        if is_at_rest:
            return atoms
    raise _NotRelaxedError


def _deformed(subject: Subject, crystal: Atoms, deformation: Floats) -> Atoms:
    """Return the crystal in a cell that a (3, 3) matrix has deformed, with its ions relaxed."""
    atoms = crystal.copy()
    atoms.set_cell(crystal.cell.array @ deformation, scale_atoms=True)
    return _relaxed(subject, atoms)


def _describe_cell(crystal: Atoms, symmetry: Any) -> dict[str, Any]:
    return {
        "space_group": "P1" if symmetry is None else symmetry.international,
        "formula": crystal.get_chemical_formula(),
        "cell_lengths": crystal.cell.lengths(),
        "cell_angles": crystal.cell.angles(),
        "relaxed_energy_per_atom": crystal.get_potential_energy() / len(crystal),
    }


def _equation_of_state(subject: Subject, crystal: Atoms) -> dict[str, Any]:
    """Return energies at some volumes, and the bulk modulus in GPa of the equation that is fitted to them."""
    cells = [_deformed(subject, crystal, np.cbrt(share) * np.eye(3)) for share in _VOLUME_SHARES]
    volumes = _VOLUME_SHARES * crystal.cell.volume / len(crystal)
    energies = np.array([cell.get_potential_energy() - crystal.get_potential_energy() for cell in cells])
    energies /= len(crystal)
    try:
        _, _, modulus = EquationOfState(volumes, energies, "sj").fit(warn=False)
    except ValueError as error:  # the curve has no minimum
        raise _NotRelaxedError from error
    return {"volume_per_atom": volumes, "energy_per_atom": energies, "bulk_modulus": modulus / units.GPa}


def _elastic_constants(subject: Subject, crystal: Atoms) -> Floats:
    """Return (6, 6) in GPa and Voigt's order, from central differences of the stress with relaxed ions."""
    rows = []
    for strain in _STRAIN * np.eye(6):
        stretched = _deformed(subject, crystal, voigt_6_to_full_3x3_strain(strain))
        squeezed = _deformed(subject, crystal, voigt_6_to_full_3x3_strain(-strain))
        rows.append((stretched.get_stress() - squeezed.get_stress()) / (2 * _STRAIN * units.GPa))
    constants = np.array(rows)
    return (constants + constants.T) / 2
