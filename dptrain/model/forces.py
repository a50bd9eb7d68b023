"""Forces and virials from the gradient of the energy with respect to edge vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dptrain.graph.graph import Batch, Graph, Rows
from dptrain.model.environment import sum_rows
from dptrain.model.layers import take


class AtomTerms(NamedTuple):
    """A model's results for each atom, in the order of the graph's atoms.

    Attributes:
        energy: (atoms,) in eV.
        force: (atoms, 3) in eV/Å.
        virial: (atoms, 3, 3) in eV, each edge's share given to its centre. Only sums over frames count.
    """

    energy: Tensor
    force: Tensor
    virial: Tensor


# A `Potential`, or a function that stands for one: it returns the atomic energies and the descriptors.
EnergyFunction = Callable[[Graph], tuple[Tensor, Tensor]]


class Prediction(NamedTuple):
    """A model's results in float64, in the order of the structures and their atoms.

    Attributes:
        energy: (frames,) in eV.
        atom_energy: (atoms,) in eV.
        force: (atoms, 3) in eV/Å.
        virial: (frames, 3, 3) in eV; the stress is −virial / volume.
    """

    energy: Tensor
    atom_energy: Tensor
    force: Tensor
    virial: Tensor


def differentiate(model: EnergyFunction, graph: Graph, *, training: bool) -> AtomTerms:
    """Run a model and its gradient. With `training`, the results can be differentiated again."""
    with torch.enable_grad():
        graph = graph.with_vectors([vector.detach().requires_grad_() for vector in graph.vectors()])
        energy, _ = model(graph)
        grads = torch.autograd.grad(
            energy.sum(), graph.vectors(), create_graph=training, materialize_grads=True
        )
    with torch.set_grad_enabled(training):
        return _atom_terms(energy if training else energy.detach(), grads, graph)


def collect(terms: AtomTerms, batch: Batch) -> Prediction:
    """Put the atoms' results back into the structures' order, and sum them over each frame."""
    energy, force, virial = (take(term, batch.position).double() for term in terms)
    return Prediction(sum_frames(energy, batch), energy, force, sum_frames(virial, batch))


def sum_frames(values: Tensor, batch: Batch) -> Tensor:
    """Add up (atoms, ...) over each frame."""
    return values.new_zeros(batch.n_frames, *values.shape[1:]).index_add(0, batch.frame, values)


def _atom_terms(energy: Tensor, grads: Sequence[Tensor], graph: Graph) -> AtomTerms:
    """Sum the edge gradients of all lists to forces and virials."""
    n_atoms = graph.atype.shape[0]
    forces = []
    virials = []
    for rows, grad in zip(graph.neighbor_lists.values(), grads, strict=True):
        forces.append(sum_rows(grad.sum(2), rows, n_atoms) - _sum_at_neighbors(grad.mT, rows, n_atoms))
        virials.append(-sum_rows(grad @ rows.vector.mT, rows, n_atoms))
    return AtomTerms(energy, sum(forces[1:], forces[0]), sum(virials[1:], virials[0]))


def _sum_at_neighbors(values: Tensor, rows: Rows, n_atoms: int) -> Tensor:
    """Add up (rows, width, ...) over the edges that end at each atom. Dead slots must hold zeros."""
    flat = values.flatten(0, 1)
    return flat.new_zeros(n_atoms, *flat.shape[1:]).index_add(0, rows.neighbor.flatten(), flat)
