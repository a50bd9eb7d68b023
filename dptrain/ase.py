"""A calculator for ASE, which runs any model file and keeps its neighbour list between steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress
from numpy.typing import ArrayLike

from dptrain.data.source import PARAMETERS
from dptrain.deploy.predictor import Predictor, ValuePredictor, open_predictor, require_energy, to_structures
from dptrain.errors import UserError
from dptrain.graph.neighbor_list import SkinList
from dptrain.graph.structure import Structure, has_volume


class Calculator(calculator.Calculator):
    """Calculates energies, forces and stresses with any model file, in ASE's units.

    Args:
        model: A path, or what `dptrain.load` gave.
        skin: How far beyond the cutoff the neighbour list looks, in Å, so that it serves many steps.
            It changes the speed only. With 0, every call searches.
        type_dict: The model's type, by name or index, for each element that `type_map` does not name.
        fparam, aparam, charge_spin: For models that take them, unless the atoms have their own: `aparam`
            in `atoms.arrays`, and all three in `atoms.info`. `set` changes them.
        head, device, compile: How to open a path; see `dptrain.load`.

    Attributes:
        predictor: The model.
        neighbors: The neighbour list.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]  # noqa: RUF012

    def __init__(
        self,
        model: str | PathLike[str] | Predictor | ValuePredictor,
        *,
        skin: float = 1.0,
        type_dict: dict[str, str | int] | None = None,
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
        charge_spin: ArrayLike | None = None,
        head: str | None = None,
        device: str | None = None,
        compile: bool = False,
    ) -> None:
        if not 0 <= skin < math.inf:
            raise UserError(f"skin is {skin}; give a length in Å, from 0.")
        name = "This" if isinstance(model, Predictor | ValuePredictor) else model
        if not isinstance(model, Predictor | ValuePredictor):
            model = open_predictor(model, head=head, device=device, compiled=compile)
        model = require_energy(model, name, "the calculator")
        self.predictor = model
        self.neighbors = SkinList(model.rcut, skin)
        self._type_indices = _type_indices(model.type_map, type_dict or {})
        self._extras: dict[str, Any] = {}  # the fparam, aparam and charge_spin of the present results
        super().__init__()
        self.set(fparam=fparam, aparam=aparam, charge_spin=charge_spin)

    def _get_name(self) -> str:
        return "dptrain"

    def set(self, **parameters: Any) -> dict[str, Any]:
        """Change `fparam`, `aparam` or `charge_spin`; None removes one. Return those that have changed."""
        if unknown := sorted(parameters.keys() - set(PARAMETERS)):
            raise UserError(f"{unknown[0]} cannot be set; only {', '.join(PARAMETERS)} can.")
        given = {name: value for name, value in parameters.items() if value is not None}
        for name in parameters.keys() - given.keys():
            self.parameters.pop(name, None)
        self.results = {}  # ASE does not look for changes when it is asked without atoms
        return super().set(**given)

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Return what has changed since the last calculation, the model's parameters included.

        ASE looks neither at `info` nor at our arrays, and would keep results that are out of date.
        """
        extras = self._extras_of(atoms)
        changed = [name for name in PARAMETERS if not np.array_equal(extras[name], self._extras.get(name))]  # type: ignore[arg-type]
        return [*super().check_state(atoms, tol), *changed]

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        """Fill `results` with all that the model gives; atomic stresses only if they are asked for."""
        properties = properties or ("energy",)
        super().calculate(atoms, properties, system_changes)
        self.results = {}
        atoms = self.atoms
        if atoms is None or not len(atoms):
            raise UserError("There are no atoms to calculate.")
        self._extras = self._extras_of(atoms)
        structure = self._structure(atoms)
        wants_stresses = "stresses" in properties
        # With message passing, an atom's virial depends on which of its images lies in the cell. A list
        # that is reused follows the atoms out of it.
        needs_search = wants_stresses and self.predictor.model.descriptor.exchanges > 0
        neighbors = None if needs_search else [self.neighbors.update(structure)]
        (output,) = self.predictor.evaluate([structure], neighbors=neighbors, atom_virial=wants_stresses)
        energy = float(output.energy)
        self.results = {
            "energy": energy,
            "free_energy": energy,
            "energies": output.atom_energy,
            "forces": output.force,
        }
        if has_volume(atoms.cell.array):
            for name, virial in {"stress": output.virial, "stresses": output.atom_virial}.items():
                if virial is not None:
                    self.results[name] = full_3x3_to_voigt_6_stress(-virial / atoms.cell.volume)
        elif {"stress", "stresses"} & set(properties):
            raise calculator.PropertyNotImplementedError("A stress needs a cell with three lattice vectors.")

    def _extras_of(self, atoms: Atoms) -> dict[str, Any]:
        """Return copies of the fparam, aparam and charge_spin of the atoms, or else of the calculator.

        Atoms may carry what is meant for other models, so only what this one takes is read from them.
        """
        carried = {**atoms.info, **atoms.arrays}
        taken = self.predictor.model.graph_spec.extras
        extras = {}
        for name in PARAMETERS:
            value = carried[name] if name in taken and name in carried else self.parameters.get(name)
            extras[name] = None if value is None else np.array(value, ndmin=1)
        if extras["aparam"] is not None and extras["aparam"].ndim == 1:
            extras["aparam"] = extras["aparam"][:, None]  # ASE reads a single column as a vector
        return extras

    def _structure(self, atoms: Atoms) -> Structure:
        """Check the atoms, and return them as the model takes them."""
        symbols = atoms.get_chemical_symbols()
        if unknown := sorted(set(symbols) - self._type_indices.keys()):
            raise UserError(
                f"The model has no type for {', '.join(unknown)}; its types are {self.predictor.type_map}. "
                "If one of those stands for it, say so with type_dict."
            )
        cell = atoms.cell.array
        pbc = tuple(atoms.pbc.tolist())
        if not cell[atoms.pbc].any(axis=1).all():
            raise UserError(f"pbc is {list(pbc)}, but the cell lacks a vector along which the atoms repeat.")
        atype = [self._type_indices[symbol] for symbol in symbols]
        box = cell if any(pbc) else None
        (structure,) = to_structures(self.predictor.model, atoms.positions, atype, box, self._extras)
        return replace(structure, pbc=pbc, origin=atoms.get_chemical_formula())


def _type_indices(type_map: list[str], type_dict: dict[str, str | int]) -> dict[str, int]:
    """Return the index of the model's type for each name that an atom may have."""
    indices = {name: index for index, name in enumerate(type_map)}
    for element, kind in type_dict.items():
        if kind not in (*type_map, *range(len(type_map))):
            raise UserError(f"type_dict maps {element} to {kind!r}; the types are {type_map}.")
        indices[element] = type_map.index(kind) if isinstance(kind, str) else kind
    return indices
