"""Holding the energies of lone atoms at the values in `model.lone_atom_energies`.

The bias of such a type is no constant, but a function of the weights: the given energy minus what the nets
make of an atom without neighbours. Training differentiates through that function, and files store its value.
A stored model is therefore an ordinary one, which DeePMD-kit and packages run without knowing of the rule.
"""

import numpy as np
import torch
from torch import Tensor

from dptrain.graph.build import build_batch
from dptrain.graph.graph import Graph
from dptrain.graph.structure import Structure
from dptrain.model.forces import AtomTerms
from dptrain.model.layers import take
from dptrain.model.potential import Potential

_NEUTRAL_SINGLET = (0.0, 1.0)  # charge and spin


class LoneAtoms:
    """One atom without neighbours for each type whose energy is given.

    The model must be on its device, and have its statistics.

    Attributes:
        types: (held types,) their indices.
        energies: (held types,) in eV.
    """

    def __init__(self, model: Potential) -> None:
        given = model.config.held_energies()
        self._model = model
        self.types = torch.tensor(list(given), dtype=torch.int64, device=model.device)
        self.energies = torch.tensor(list(given.values()), dtype=torch.float64, device=model.device)
        structures = [_lone_atom(model, index) for index in given]
        self._batch = build_batch(structures, model.graph_spec, model.device) if given else None

    def bias(self) -> Tensor:
        """Return the bias, (types,) in eV, that now gives the lone atoms their energies."""
        model = self._model
        if self._batch is None:
            return model.bias
        graph = self._batch.graph
        from_nets = take(model.fitting(model.descriptor(graph), graph), self._batch.position).double()
        return model.bias.index_copy(0, self.types, self.energies - from_nets)

    def hold(self, terms: AtomTerms, graph: Graph) -> AtomTerms:
        """Correct the model's results on `graph` to those with the bias that `bias` returns.

        This runs eagerly, so the compiled graph is that of an ordinary model. Forces are not affected.
        """
        if self._batch is None:
            return terms
        with torch.set_grad_enabled(terms.energy.requires_grad):
            correction = take(self.bias() - self._model.bias, graph.atype)
            return terms._replace(energy=terms.energy + correction)


def lone_atoms_for_training(model: Potential) -> LoneAtoms:
    """Prepare a model whose every result will pass through `LoneAtoms.hold`.

    The stored bias of a held type cancels there, but it would still decide the rounding. So it is reset, and
    a run that is continued from a checkpoint repeats an unbroken one bit for bit.
    """
    atoms = LoneAtoms(model)
    model.bias[atoms.types] = atoms.energies
    return atoms


@torch.no_grad()
def bias_to_store(model: Potential) -> Tensor:
    """Return the bias, (types,) in eV, with which the model needs no correction."""
    return LoneAtoms(model).bias()


def _lone_atom(model: Potential, type_index: int) -> Structure:
    """Build one atom. Its extra inputs have their defaults, or else their means in the training data."""
    extras = {}
    for name, extra in model.graph_spec.extras.items():
        if extra.default is not None:
            extras[name] = np.array(extra.default)
        elif name == "charge_spin":
            extras[name] = np.array(_NEUTRAL_SINGLET)
        else:
            extras[name] = getattr(model.fitting, name).mean.double().cpu().numpy()
    return Structure(
        np.zeros((1, 3)),
        np.array([type_index]),
        fparam=extras.get("fparam"),
        aparam=extras.get("aparam"),
        charge_spin=extras.get("charge_spin"),
    )
