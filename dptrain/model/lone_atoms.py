"""Holding the energies of lone atoms at the values in `model.lone_atom_energies`.

The bias of such a type is no constant, but a function of the weights: the given energy minus what the nets
make of an atom without neighbours. Training differentiates through that function, and files store its value.
A stored model is therefore an ordinary one, which DeePMD-kit and packages run without knowing of the rule.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.graph.build import build_batch
from dptrain.graph.structure import Structure
from dptrain.model.layers import take
from dptrain.model.potential import Potential

_NEUTRAL_SINGLET = (0.0, 1.0)  # charge and spin


class HeldEnergies(NamedTuple):
    """The lone atoms in a graph, which training adds to every batch. They have no edges, so they cost little.

    Attributes:
        position: (types,) where the graph has the lone atom of each type; −1 if the type is not held.
        energy: (types,) the energy that is given for it, in eV.
    """

    position: Tensor
    energy: Tensor

    def correct(self, energy: Tensor, atype: Tensor) -> Tensor:
        """Shift the (atoms,) energies of each held type so that its lone atom has the given one."""
        shift = torch.where(self.position >= 0, self.energy - take(energy, self.position.clamp(min=0)), 0)
        return energy + take(shift, atype)


class LoneAtoms:
    """One atom without neighbours for each type whose energy is given. The model must have its statistics.

    Attributes:
        types: (held types,) their indices, on the host.
        energies: (held types,) in eV, on the host.
        structures: One for each held type.
    """

    def __init__(self, model: Potential) -> None:
        given = model.config.held_energies()
        self.types = torch.tensor(list(given), dtype=torch.int64)
        self.energies = torch.tensor(list(given.values()), dtype=torch.float64)
        self.structures = [lone_atom(model, index) for index in given]
        self._n_types = model.graph_spec.n_types

    def at(self, position: Tensor) -> HeldEnergies:
        """Return the record for a graph that has the atoms of `structures` at these positions."""
        return HeldEnergies(
            position.new_full([self._n_types], -1).index_copy(0, self.types, position),
            self.energies.new_zeros(self._n_types).index_copy(0, self.types, self.energies),
        )


def lone_atoms_for_training(model: Potential) -> LoneAtoms:
    """Prepare a model whose every energy will pass through `HeldEnergies.correct`.

    The stored bias of a held type cancels there, but it would still decide the rounding. So it is reset, and
    a run that is continued from a checkpoint repeats an unbroken one bit for bit.
    """
    atoms = LoneAtoms(model)
    if atoms.structures:
        model.bias[atoms.types] = atoms.energies.to(model.device)
    return atoms


@torch.no_grad()
def bias_to_store(model: Potential) -> Tensor:
    """Return the bias, (types,) in eV, with which the model needs no correction."""
    atoms = LoneAtoms(model)
    if not atoms.structures:
        return model.bias
    batch = build_batch(atoms.structures, model.graph_spec, model.device)
    from_nets = model.fitting(model.descriptor(batch.graph), batch.graph)[batch.position].double()
    return model.bias.index_copy(0, atoms.types.to(model.device), atoms.energies.to(model.device) - from_nets)


def lone_atom(model: Potential, type_index: int) -> Structure:
    """Build one atom. Its extra inputs have their defaults, or else their means in the training data."""
    extras = {}
    for name, extra in model.graph_spec.extras.items():
        if extra.default is not None:
            extras[name] = np.array(extra.default)
        elif name == "charge_spin":
            extras[name] = np.array(_NEUTRAL_SINGLET)
        else:
            reader = next(net for net in model.fitting_nets if name in net.extras)
            extras[name] = getattr(reader, name).mean.double().cpu().numpy()
    return Structure(
        np.zeros((1, 3)),
        np.array([type_index]),
        fparam=extras.get("fparam"),
        aparam=extras.get("aparam"),
        charge_spin=extras.get("charge_spin"),
    )
