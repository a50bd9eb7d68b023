"""What training minimises, as one function of tensors: a model, its forces, and the loss on a batch.

It runs eagerly here. `compile/` traces the same function, and offers the same two methods.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dptrain.data.system import Frame
from dptrain.graph.build import build_batch
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.graph import Batch, Graph
from dptrain.graph.padding import round_up
from dptrain.graph.structure import Structure
from dptrain.model.forces import AtomTerms, EnergyFunction
from dptrain.model.gradients import GradientLayout
from dptrain.model.labels import Labels, collate_labels
from dptrain.model.lone_atoms import HeldEnergies, lone_atoms_for_training
from dptrain.model.loss import Loss
from dptrain.model.loss.values import SPREAD
from dptrain.model.potential import Potential
from dptrain.model.values import AtomValues, PropertyReadout


class LabelledGraph(NamedTuple):
    """All tensors of a batch that the objective reads.

    Attributes:
        held: Present if the model holds the energies of lone atoms.
    """

    graph: Graph
    labels: Labels
    held: HeldEnergies | None

    def flatten(self) -> list[Tensor]:
        """Return all tensors. For one objective, their order never changes."""
        return [*self.graph.flatten().values(), *self.labels.flatten(), *(self.held or ())]

    def varying_axes(self) -> list[tuple[int, ...]]:
        """Return, for each tensor of `flatten`, the axes that change size from batch to batch."""
        of_labels = [(0,) for _ in self.labels.flatten()]
        return [*self.graph.varying_axes(), *of_labels, *(() for _ in self.held or ())]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "LabelledGraph":
        """Return a batch of the same form that holds other tensors, given in the order of `flatten`."""
        rest = iter(tensors)
        graph = self.graph.with_tensors({path: next(rest) for path in self.graph.flatten()})
        labels = self.labels.with_tensors([next(rest) for _ in self.labels.flatten()])
        return LabelledGraph(graph, labels, None if self.held is None else HeldEnergies(*rest))


class Outputs(NamedTuple):
    """What the objective comes to on a batch.

    Attributes:
        sums: The loss and then each term's error, in a form that adds up over batches; see `Loss.errors`.
        gradients: That of the loss, for each bucket of the layout. It is empty unless it was asked for.
    """

    sums: Tensor
    terms: AtomTerms | AtomValues
    gradients: Sequence[Tensor] = ()


class Evaluator(Protocol):
    """An objective, eager or compiled. `factors` are those of `Loss.factors`, on the model's device."""

    def evaluate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs: ...
    def differentiate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs: ...


class Objective:
    """A model with a loss. The model must be on its device, and have its statistics.

    Attributes:
        layout: The buckets of the trainable weights.
        is_mixed: Whether the gradient is computed with a part of the model in bfloat16. `evaluate` never is.
    """

    def __init__(self, model: Potential, loss: Loss, layout: GradientLayout) -> None:
        self.model = model
        self.loss = loss
        self.layout = layout
        is_possible = model.device.type == "cuda" and model.graph_spec.dtype == torch.float32
        self.is_mixed = model.descriptor.has_bfloat16_form and is_possible
        self._lone_atoms = lone_atoms_for_training(model)
        self._lone_edges = [find_edges(atom, model.graph_spec.rcut) for atom in self._lone_atoms.structures]
        self._counted_types = model.counted.cpu().numpy()
        self._spread = model.readout.spread.cpu() if isinstance(model.readout, PropertyReadout) else None

    @property
    def holds_lone_atoms(self) -> bool:
        return bool(self._lone_edges)

    def pack(
        self, frames: Sequence[Frame], found: Sequence[Edges] | None = None, *, padded: bool = False
    ) -> tuple[Batch, LabelledGraph]:
        """Turn frames into tensors on the host. This reads no weight, so a worker may call it.

        Args:
            found: The edges of each frame, if they have been searched already.
            padded: Whether all sizes are rounded up, so that many batches have the same.
        """
        structures = [frame.structure for frame in frames]
        n_atoms = sum(len(structure.atype) for structure in structures)
        if found is not None and self.model.ignores_idle_edges:
            found = list(map(self._of_counted_centers, structures, found))
        edges = None if found is None else [*found, *self._lone_edges]
        with_lone_atoms = [*structures, *self._lone_atoms.structures]
        whole = build_batch(with_lone_atoms, self.model.graph_spec, found=edges, padded=padded)
        n_rows = (round_up(len(frames)) if padded else len(frames)) + 1
        labels = collate_labels(frames, whole, self.loss.labels, self._counted_types, n_rows)
        if self._spread is not None:
            labels.values[SPREAD] = self._spread.repeat(n_rows, 1)
        if not self.holds_lone_atoms:
            return whole, LabelledGraph(whole.graph, labels, None)
        held = self._lone_atoms.at(whole.position[n_atoms:])
        batch = whole._replace(
            position=whole.position[:n_atoms], frame=whole.frame[:n_atoms], n_frames=len(frames)
        )
        return batch, LabelledGraph(batch.graph, labels, held)

    def _of_counted_centers(self, structure: Structure, edges: Edges) -> Edges:
        """Leave out the edges of the atoms that have no value."""
        return edges.select(self._counted_types[structure.atype][edges.center])

    def compute(
        self, model: EnergyFunction, inputs: LabelledGraph, factors: Tensor, *, training: bool = True
    ) -> tuple[Tensor, Outputs]:
        """Return the loss and the outputs, with `model` in place of the objective's own. This is traced.

        A repulsive core lets the training frames pass, so training leaves it out.
        """
        graph = inputs.graph._replace(in_bfloat16=self.is_mixed and training, without_core=training)
        terms = self.model.atom_terms(graph, training=training, stand_in=model)
        if inputs.held is not None:
            assert isinstance(terms, AtomTerms)
            terms = terms._replace(energy=inputs.held.correct(terms.energy, inputs.graph.atype))
        loss, sums = self.loss(terms, inputs.labels, factors)
        return loss, Outputs(sums, terms)

    def differs_in_training(self, inputs: LabelledGraph) -> bool:
        """Tell whether `evaluate` gives other outputs on this batch than the form that is trained."""
        core = self.model.core
        return self.is_mixed or (core is not None and core.depth(inputs.graph) > 0)

    def evaluate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        """Return the outputs without gradients."""
        _, outputs = self.compute(self.model, inputs, factors, training=False)
        return outputs

    def differentiate(self, inputs: LabelledGraph, factors: Tensor) -> Outputs:
        """Return the outputs with the gradient of the loss."""
        with torch.enable_grad():
            loss, outputs = self.compute(self.model, inputs, factors)
        grads = torch.autograd.grad(loss, self.layout.weights, materialize_grads=True)
        terms = self.model.as_terms(term.detach() for term in outputs.terms)
        return Outputs(outputs.sums.detach(), terms, self.layout.flatten(grads))
