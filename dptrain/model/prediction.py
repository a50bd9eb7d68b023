"""The prediction function, which maps the inputs of an MD engine to the outputs that it expects.

Python calls it eagerly, and a package is the same function compiled. So nothing that is traced branches in
Python on a size or a value, and every size may be 0 or 1. `graph/ghosts.py` describes the inputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dptrain.graph.build import selected_atoms
from dptrain.graph.edges import MIN_DISTANCE
from dptrain.graph.ghosts import EngineInputs
from dptrain.graph.graph import Graph, Grid
from dptrain.graph.layout import pick
from dptrain.graph.pack import Packed, listed_pairs, pack
from dptrain.graph.structure import CHARGES, SPINS
from dptrain.model.descriptors.base import Descriptor, Part, describe
from dptrain.model.environment import Ghosts, sum_rows
from dptrain.model.layers import take
from dptrain.model.potential import Potential

# Takes (rows, channels) features in the engine's order, and returns them with each ghost's row replaced by
# its owner's. It may overwrite its argument, leaves the rows past the ghosts alone, and has a gradient.
Exchange = Callable[[Tensor], Tensor]
Branch = Callable[..., tuple[Tensor, ...]]
# Calls the first branch if the predicate holds and else the second, with the operands as its arguments.
Cond = Callable[[Tensor, Branch, Branch, tuple[Tensor, ...]], tuple[Tensor, ...]]

# Dead slots may name this many atoms past the engine's, since a rank may have none.
_SPARE_ATOMS = 2
_NOT_FINITE = (
    "dptrain: the model has no finite result here. Look for atoms that almost touch, for far more neighbours "
    "than the model's sel, or for a charge or spin out of range."
)


class EngineOutputs(NamedTuple):
    """The results in eV and Å. The first five are DeePMD-kit's, in float64.

    Forces and virials are those of the own atoms' energies, summed with their weights. Shares that fall on
    a ghost stay there, and the caller adds them to its owner's.

    Attributes:
        energy: (frames, 1)
        force: (frames, all, 1, 3)
        virial: (frames, 1, 9)
        atom_energy: (frames, own, 1)
        atom_virial: (frames, all, 1, 9), with each edge's share at its neighbour.
        descriptor: (atoms, channels) in the order and precision of the graph, so that it costs no copy.
        position: (frames · own,) the row of each own atom in `descriptor`.
    """

    energy: Tensor
    force: Tensor
    virial: Tensor
    atom_energy: Tensor
    atom_virial: Tensor
    descriptor: Tensor
    position: Tensor


class _Atoms(NamedTuple):
    """The atoms of all frames on one axis, in the engine's order.

    Attributes:
        coord: (all, 3)
        atype: (all,), with 0 for a virtual atom.
        own: (own,) the index of each own atom among all.
        nlist: (own, width) indices among all, padded with −1.
        is_real, weight, first_type: (own,)
        parameter_row: (all,) each atom's row of `fparam` and `charge_spin`.
        is_annotated: () whether the coordinates have the further columns that Python adds.
    """

    coord: Tensor
    atype: Tensor
    own: Tensor
    nlist: Tensor
    is_real: Tensor
    weight: Tensor
    first_type: Tensor
    parameter_row: Tensor
    is_annotated: Tensor


class PredictionFunction(nn.Module):
    """Evaluates a model and its gradient on an engine's inputs.

    It reads no tensor but its inputs, its parameters and its buffers.

    Args:
        grid: That of a table, which serves whenever all pairs are within its reach.
        cond: Chooses between the table and the exact form in a trace. Without it, Python chooses.
    """

    def __init__(self, model: Potential, grid: Grid | None = None, *, cond: Cond | None = None) -> None:
        super().__init__()
        self.model = model
        self._cond = cond
        self._has_table = grid is not None
        if grid is not None:
            for name, tensor in grid._asdict().items():
                self.register_buffer(f"grid_{name}", tensor)

    def forward(self, inputs: EngineInputs, exchange: Exchange | None = None) -> EngineOutputs:
        """Return the results, which are NaN if the inputs allow none. For an engine, that is an error.

        Args:
            exchange: Fetches the features of the ghosts on one of several ranks. Without it, a model that
                passes messages finds them through the mapping.
        """
        atoms = _join_frames(inputs)
        packed, shortest = self._pack(inputs, atoms)
        scale = _validity(inputs, atoms, shortest)

        graph, ghosts = self._connect_ghosts(inputs, atoms, packed, exchange)
        with torch.enable_grad():
            graph = graph.with_vectors([vector.detach().requires_grad_() for vector in graph.vectors()])
            graph = graph._replace(grid=self._grid(shortest))
            tables = self._tables(graph, ghosts, shortest)
            edge_sums = [None if table is None else table.sums().requires_grad_() for table in tables]
            energy, descriptor = self.model(graph, ghosts, edge_sums)
            atom_energy = take(energy, packed.position) * scale
            leaves = [*graph.vectors(), *(sums for sums in edge_sums if sums is not None)]
            total = (atom_energy * atoms.weight).sum()
            grads = list(torch.autograd.grad(total, leaves, materialize_grads=True))
        for table in filter(None, reversed(tables)):
            of_table = table.edge_gradient(grads.pop())
            place = list(graph.neighbor_lists).index(table.list_name)
            if table.vector is not leaves[place]:
                (of_table,) = torch.autograd.grad(table.vector, leaves[place], of_table)
            grads[place] = grads[place] + of_table

        force, atom_virial = _forces_and_virials(grads, packed, atoms)
        outputs = _split_frames(inputs, atom_energy.detach(), force, atom_virial)
        is_finite = (outputs[0].sum() + outputs[2].sum()).isfinite()
        # LAMMPS would run on with NaN. Python looks at the results itself, and can name the frame.
        torch._assert_async(is_finite | atoms.is_annotated, _NOT_FINITE)
        return EngineOutputs(*outputs, descriptor.detach(), packed.position)

    def _tables(self, graph: Graph, ghosts: Ghosts | None, shortest: Tensor) -> "list[_TableOrExact | None]":
        """Return, for each part of the descriptor, the choice between its two forms, if it has two."""
        parts = self.model.descriptor.parts()
        has_choice = [
            part.descriptor.tabulated_nets and not part.descriptor.table_has_no_reach for part in parts
        ]
        if graph.grid is None or self._cond is None or not any(has_choice):
            return [None] * len(parts)
        is_in_reach = (shortest >= graph.grid.reach).all()
        seen = self.model.as_seen(graph, ghosts)
        return [
            _TableOrExact(part, seen, is_in_reach, self._cond) if chooses else None
            for part, chooses in zip(parts, has_choice, strict=True)
        ]

    def _pack(self, inputs: EngineInputs, atoms: _Atoms) -> tuple[Packed, Tensor]:
        """Return the graph, whose neighbours index the engine's atoms, and its shortest distance."""
        spec = self.model.graph_spec
        n_own = atoms.own.shape[0]
        own_row = take(atoms.parameter_row, atoms.own)
        extras = {}
        if inputs.fparam is not None:
            extras["fparam"] = take(inputs.fparam, own_row)
        if inputs.aparam is not None:
            extras["aparam"] = take(inputs.aparam.flatten(0, 1), _count(n_own, atoms.own))
        if inputs.charge_spin is not None:
            extras["charge_spin"] = take(_clamped_charge(inputs.charge_spin), own_row)

        # The packer wants the own atoms first, which with several frames they are not. So it gets a copy of
        # them ahead of all atoms, and the list is shifted past that copy.
        source = torch.cat([atoms.own, _count(atoms.atype.shape[0], atoms.own)])
        nlist = torch.where(atoms.nlist >= 0, atoms.nlist + n_own, -1)
        pairs = listed_pairs(take(atoms.coord, source), nlist, spec.rcut)
        packed = pack(
            pairs, take(atoms.atype, source), n_own, spec, first_type=atoms.first_type, extras=extras
        )
        graph = _renumbered(packed.graph, lambda index: torch.where(index >= n_own, index - n_own, index))
        return packed._replace(graph=graph), pairs.distance.min()

    def _connect_ghosts(
        self, inputs: EngineInputs, atoms: _Atoms, packed: Packed, exchange: Exchange | None
    ) -> tuple[Graph, Ghosts | None]:
        """Return the two arguments with which the model finds its neighbours' types and features."""

        def graph_atom(own_index: Tensor) -> Tensor:
            index = _with_spare_rows(own_index).clamp(min=0, max=atoms.own.shape[0])
            return take(_with_spare_rows(packed.position), index)

        if self.model.descriptor.exchanges and exchange is None:
            # With the ghosts' owners as neighbours, the graph is that of training.
            first_own = _count(inputs.mapping.shape[0], atoms.own)[:, None] * inputs.nlist.shape[1]
            owner = graph_atom((inputs.mapping + first_own).flatten())
            return _renumbered(packed.graph, partial(pick, owner)), None

        def extend(features: Tensor) -> Tensor:
            assert exchange is not None
            # A rank has one frame, so its own atoms come first. The exchange fills the other rows.
            return exchange(take(features, graph_atom(_count(atoms.atype.shape[0], atoms.own))))

        charge_spin = None
        if inputs.charge_spin is not None:
            charge_spin = take(_clamped_charge(inputs.charge_spin), _with_spare_rows(atoms.parameter_row))
        return packed.graph, Ghosts(_with_spare_rows(atoms.atype), charge_spin, extend)

    def _grid(self, shortest: Tensor) -> Grid | None:
        """Return the grid of the table, unless there is none or Python finds a pair beyond its reach."""
        if not self._has_table:
            return None
        grid = Grid._make(getattr(self, f"grid_{name}") for name in Grid._fields)
        if self._cond is None and not self.model.descriptor.table_has_no_reach and not shortest >= grid.reach:
            return None
        return grid


class ValueOutputs(NamedTuple):
    """The counterpart of `EngineOutputs` for a model of a value.

    Attributes:
        atom_value: (frames · own, ...) in float64.
    """

    atom_value: Tensor
    descriptor: Tensor
    position: Tensor


class ValueFunction(PredictionFunction):
    """Evaluates a model of a value on an engine's inputs. It is never traced."""

    def forward(self, inputs: EngineInputs, exchange: Exchange | None = None) -> Any:
        """Return `ValueOutputs`, which are NaN if the inputs allow none."""
        atoms = _join_frames(inputs)
        packed, shortest = self._pack(inputs, atoms)
        graph, ghosts = self._connect_ghosts(inputs, atoms, packed, exchange)
        # If gradients are on, the pass saves what a gradient would need. Its memory is measured by that.
        graph = graph.with_vectors([vector.requires_grad_() for vector in graph.vectors()])
        if self.model.graph_spec.idle_types:
            graph = graph._replace(selected=selected_atoms(graph.atype, self.model.graph_spec))
        value, descriptor = self.model(graph, ghosts)
        own = take(value.detach(), packed.position).movedim(0, -1) * _validity(inputs, atoms, shortest)
        return ValueOutputs(own.movedim(-1, 0), descriptor.detach(), packed.position)


class DescriptorOutputs(NamedTuple):
    """The last two of `EngineOutputs`."""

    descriptor: Tensor
    position: Tensor


class DescriptorFunction(PredictionFunction):
    """Evaluates only a model's descriptor, on inputs that Python has checked. It is never traced."""

    @torch.no_grad()
    def forward(self, inputs: EngineInputs, exchange: Exchange | None = None) -> Any:
        """Return `DescriptorOutputs`."""
        atoms = _join_frames(inputs)
        packed, shortest = self._pack(inputs, atoms)
        graph, ghosts = self._connect_ghosts(inputs, atoms, packed, exchange)
        seen = self.model.as_seen(graph._replace(grid=self._grid(shortest)), ghosts)
        descriptor, _ = describe(self.model.descriptor, seen, ghosts, None)
        return DescriptorOutputs(descriptor, packed.position)


def eager_function(model: Potential) -> PredictionFunction:
    """Return the function that suits the kind of a model."""
    return PredictionFunction(model) if model.readout is None else ValueFunction(model)


def _validity(inputs: EngineInputs, atoms: _Atoms, shortest: Tensor) -> Tensor:
    """Return (own,) the factor of each atom's result: 1, or 0 for a virtual atom, or NaN for bad inputs."""
    is_valid = (shortest >= MIN_DISTANCE) & atoms.coord.sum().isfinite() & _has_valid_charge(inputs)
    return atoms.is_real * torch.where(is_valid, 1.0, torch.nan).double()


class _EdgeSums(nn.Module):
    """Has a descriptor's `sum_edges` as its forward pass, which is all that `functional_call` can call."""

    def __init__(self, descriptor: Descriptor) -> None:
        super().__init__()
        self.descriptor = descriptor

    def forward(self, graph: Graph) -> Tensor:
        return self.descriptor.sum_edges(graph)


class _TableOrExact:
    """Computes a descriptor's `sum_edges` and its gradient, each in a `cond` between the two forms.

    Nothing can pass from the first `cond` to the second, which computes again what it needs. The branches
    get every tensor as an operand, since a trace cannot follow those that they close over.

    Attributes:
        list_name: The name of the part's main list in the whole graph.
        vector: That list's edge vectors, as the part sees them.
    """

    def __init__(self, part: Part, graph: Graph, is_in_reach: Tensor, cond: Cond) -> None:
        graph = part.view(graph)
        self._module = _EdgeSums(part.descriptor)
        self._state = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        main_name, main_list = next(iter(graph.neighbor_lists.items()))
        self.list_name = part.prefix + main_name
        self.vector = main_list.vector
        self._graph = graph._replace(neighbor_lists={main_name: main_list})
        tensors = [*self._state.values(), *self._graph.flatten().values()]
        self._operands = tuple(tensor.detach() for tensor in tensors)
        self._choose = partial(cond, is_in_reach)

    def sums(self) -> Tensor:
        """Return the sums, cut off from the edge vectors."""

        def branch(*operands: Tensor, tabulated: bool) -> tuple[Tensor, ...]:
            state, graph = self._unpack(operands, tabulated=tabulated)
            return (torch.func.functional_call(self._module, state, (graph,)).contiguous(),)

        branches = (partial(branch, tabulated=True), partial(branch, tabulated=False))
        return self._choose(*branches, self._operands)[0].detach()

    def edge_gradient(self, grad_sums: Tensor) -> Tensor:
        """Turn a gradient with respect to the sums into one with respect to the main list's vectors."""

        def branch(grad: Tensor, *operands: Tensor, tabulated: bool) -> tuple[Tensor, ...]:
            state, graph = self._unpack(operands, tabulated=tabulated)
            with torch.enable_grad():
                vector = graph.main_list.vector.detach().requires_grad_()
                sums = torch.func.functional_call(self._module, state, (graph.with_vectors([vector]),))
                return (torch.autograd.grad(sums, vector, grad)[0].contiguous(),)

        branches = (partial(branch, tabulated=True), partial(branch, tabulated=False))
        return self._choose(*branches, (grad_sums.contiguous(), *self._operands))[0]

    def _unpack(self, operands: Sequence[Tensor], *, tabulated: bool) -> tuple[dict[str, Tensor], Graph]:
        rest = iter(operands)
        state = {name: next(rest) for name in self._state}
        graph = self._graph.with_tensors({path: next(rest) for path in self._graph.flatten()})
        return state, graph if tabulated else graph._replace(grid=None)


def _join_frames(inputs: EngineInputs) -> _Atoms:
    """Put the frames end to end, and read the columns that Python adds or else what an engine implies.

    It gathers where a slice would do, since a slice makes the compiler assume bounds on the sizes.
    """
    n_frames, n_own, _ = inputs.nlist.shape
    n_all = inputs.atype.shape[1]
    frame = _count(n_frames, inputs.nlist)[:, None]
    first_atom = frame * n_all
    own = (first_atom + _count(n_own, frame)).flatten()
    nlist = torch.where(inputs.nlist >= 0, inputs.nlist + first_atom[:, :, None], -1).flatten(0, 1)
    frame_of_atom = frame.expand(n_frames, n_all).flatten()
    index = _count(n_frames * n_all, frame)
    atype = take(inputs.atype.flatten(), index)

    columns = take(inputs.coord.flatten(0, 1), index)
    first_three = _count(3, frame)
    last_three = first_three + (columns.shape[1] - 3)
    is_annotated = last_three[0] > 0
    annotations = columns.index_select(1, last_three)
    weight, _, given_type = take(annotations, own).unbind(1)
    first_type = take(atype, take(frame_of_atom, own) * n_all)
    return _Atoms(
        coord=columns.index_select(1, first_three),
        atype=atype.clamp(min=0),
        own=own,
        nlist=nlist,
        is_real=take(atype, own) >= 0,
        weight=torch.where(is_annotated, weight, 1.0),
        first_type=torch.where(is_annotated, given_type.long(), first_type.clamp(min=0)),
        parameter_row=torch.where(is_annotated, annotations[:, 1].long(), frame_of_atom),
        is_annotated=is_annotated,
    )


def _split_frames(
    inputs: EngineInputs, atom_energy: Tensor, force: Tensor, atom_virial: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the first five of `EngineOutputs`."""
    n_frames, n_own, _ = inputs.nlist.shape
    n_all = inputs.atype.shape[1]
    atom_energy = atom_energy.reshape(n_frames, n_own, 1)
    atom_virial = atom_virial.reshape(n_frames, n_all, 1, 9)
    force = force.reshape(n_frames, n_all, 1, 3)
    return atom_energy.sum(1), force, atom_virial.sum(1), atom_energy, atom_virial


def _forces_and_virials(grads: Sequence[Tensor], packed: Packed, atoms: _Atoms) -> tuple[Tensor, Tensor]:
    """Sum the edge gradients of all lists to forces (all, 3) and virials (all, 3, 3), in float64."""
    n_all = atoms.atype.shape[0]
    at_neighbors = []
    at_centers = []
    for rows, grad in zip(packed.graph.neighbor_lists.values(), grads, strict=True):
        at_neighbors.append(sum_at_neighbors(grad, rows.vector, rows.neighbor, n_all + _SPARE_ATOMS))
        at_centers.append(sum_rows(grad.sum(2), rows, packed.graph.atype.shape[0]))
    shares = -take(sum(at_neighbors[1:], at_neighbors[0]), _count(n_all, atoms.own)).double()
    on_own = take(sum(at_centers[1:], at_centers[0]), packed.position).double()
    return shares[:, :, 3].contiguous().index_add(0, atoms.own, on_own), shares[:, :, :3].contiguous()


def sum_at_neighbors(grad: Tensor, vector: Tensor, neighbor: Tensor, n_atoms: int) -> Tensor:
    """Add up grad ⊗ [vector, 1] over the edges that end at each atom, to (atoms, 3, 4).

    `grad` and `vector` are (rows, 3, width), and `grad` is zero in dead slots. So one scatter gives both the
    virials and the forces.
    """
    extended = nn.functional.pad(vector, (0, 0, 0, 1), value=1.0)
    shares = (grad.mT[..., None] * extended.mT[..., None, :]).reshape(-1, 12)
    return shares.new_zeros(n_atoms, 12).index_add(0, neighbor.flatten(), shares).view(n_atoms, 3, 4)


def _renumbered(graph: Graph, new_index: Callable[[Tensor], Tensor]) -> Graph:
    """Return the graph with a function applied to the neighbours of every list."""
    lists = graph.neighbor_lists.items()
    return graph._replace(
        neighbor_lists={name: rows._replace(neighbor=new_index(rows.neighbor)) for name, rows in lists}
    )


def _clamped_charge(charge_spin: Tensor) -> Tensor:
    """Return the whole numbers within the model's ranges that are nearest to (rows, 2) charges and spins."""
    charge, spin = charge_spin.long().unbind(1)
    clamped = [charge.clamp(min(CHARGES), max(CHARGES)), spin.clamp(min(SPINS), max(SPINS))]
    return torch.stack(clamped, 1).double()


def _has_valid_charge(inputs: EngineInputs) -> Tensor | bool:
    if inputs.charge_spin is None:
        return True
    return (_clamped_charge(inputs.charge_spin) == inputs.charge_spin.trunc()).all()


def _with_spare_rows(index: Tensor) -> Tensor:
    return torch.cat([index, index.new_zeros(_SPARE_ATOMS)])


def _count(n: int, like: Tensor) -> Tensor:
    """Return the numbers below `n`, on the device of `like`."""
    return torch.arange(n, device=like.device)
