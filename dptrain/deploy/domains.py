"""Running the prediction function on whole structures, or on the domains of one that is too large.

A *domain* is a compact group of atoms, which the model sees as an MD engine's rank: the atoms around it are
ghosts. For a local model, that is all. A model that passes messages needs its ghosts' features in every
layer, and their gradients on the way back. Ranks would exchange them. Domains take turns instead, in
*sweeps*: each sweep runs every domain up to the next exchange, and keeps only the atoms' features there.
So n exchanges take 2n + 1 sweeps, the result is exact, and only one domain's edges are ever in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dptrain.graph.ghosts import EngineInputs, engine_inputs
from dptrain.graph.neighbor_list import NeighborList, divide
from dptrain.graph.structure import Structure
from dptrain.model.potential import Potential
from dptrain.model.prediction import EngineOutputs, Exchange, eager_function

# The prediction function of one model, eager or compiled.
Program = Callable[[EngineInputs], EngineOutputs]
# Evaluates every atom once, and yields the inputs and outputs of each call. Its argument is the axis of the
# positions that weight the atoms' energies, or None for the usual weights of 1.
Evaluation = Callable[[int | None], Iterator[tuple[EngineInputs, EngineOutputs]]]


def evaluate_whole(
    program: Program, inputs: EngineInputs, axis: int | None
) -> Iterator[tuple[EngineInputs, EngineOutputs]]:
    """Evaluate all atoms in one call. With its first two arguments bound, this is an `Evaluation`."""
    yield inputs, program(_weighted(inputs, axis))


class Domains:
    """The `Evaluation` of one structure in domains of at most `max_atoms`.

    A model that passes messages runs eagerly here, since a package's exchange is that of LAMMPS.
    """

    def __init__(
        self,
        model: Potential,
        program: Program,
        structure: Structure,
        neighbors: NeighborList,
        max_atoms: int,
    ) -> None:
        self._model = model
        self._program = program
        self._structure = structure
        self._neighbors = neighbors
        self._domains = divide(neighbors.coord[: neighbors.n_own], max_atoms)
        self._store = _ExchangeStore(neighbors.n_own)

    def __call__(self, axis: int | None) -> Iterator[tuple[EngineInputs, EngineOutputs]]:
        n_exchanges = self._model.descriptor.exchanges
        if not n_exchanges:
            for inputs in self._inputs(axis):
                yield inputs, self._program(inputs)
            return
        function = eager_function(self._model)
        store = self._store
        store.gradients.clear()  # they depend on the weights of the energies, and the features do not
        is_waiting = True
        while is_waiting and len(store.gradients) < n_exchanges:
            for inputs in self._inputs(axis):
                with suppress(_UnknownGhostsError):
                    function(inputs, store.exchange_for(inputs))
            is_waiting = store.end_sweep()
        for inputs in self._inputs(axis):
            yield inputs, function(inputs, store.exchange_for(inputs))

    def _inputs(self, axis: int | None) -> Iterator[EngineInputs]:
        for atoms in self._domains:
            found = [self._neighbors.domain(atoms)]
            inputs = engine_inputs([self._structure], self._model.graph_spec, self._model.device, found=found)
            yield _weighted(inputs, axis)


def _weighted(inputs: EngineInputs, axis: int | None) -> EngineInputs:
    return inputs if axis is None else inputs.weighted_by_position(axis)


class _UnknownGhostsError(Exception):
    """Ends a domain's pass at the first exchange whose result the other domains have yet to give."""


class _ExchangeStore:
    """What the domains have given to each exchange so far. It is on the host, for all atoms.

    Attributes:
        features: (atoms, channels) for each exchange of the forward pass that is complete, by its number.
        gradients: Likewise for the backward pass: the gradients that fell on each atom's ghosts.
    """

    def __init__(self, n_atoms: int) -> None:
        self._n_atoms = n_atoms
        # Where the present sweep's sums belong, as one of the two tables below and a number, and those sums.
        self._incomplete: tuple[dict[int, Tensor], int, Tensor] | None = None
        self.features: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}

    def exchange_for(self, inputs: EngineInputs) -> Exchange:
        """Return the exchange for one pass over one domain."""
        owner = inputs.mapping[0].cpu()
        own, ghosts = owner.tensor_split([inputs.nlist.shape[1]])
        numbers = iter(range(len(self.features) + 1))

        def exchange(rows: Tensor) -> Tensor:
            number = next(numbers)
            fill = partial(self._fill_ghosts, number, own, ghosts)
            collect = partial(self._collect_from_ghosts, number, own, ghosts)
            return _WithGradient.apply(rows, fill, collect)

        return exchange

    def end_sweep(self) -> bool:
        """Mark as complete the exchange at which all domains have stopped, and tell whether there was one.

        There is none if no gradient reaches the exchanges that are left, since no layer reads their results.
        """
        if self._incomplete is None:
            return False
        table, number, sums = self._incomplete
        table[number] = sums
        self._incomplete = None
        return True

    def _fill_ghosts(self, number: int, own: Tensor, ghosts: Tensor, rows: Tensor) -> Tensor:
        of_own, _, spare = _split_rows(rows, own, ghosts)
        if number not in self.features:
            self._contribute(self.features, number, own, of_own)
            raise _UnknownGhostsError
        return torch.cat([of_own, self.features[number][ghosts].to(rows.device), spare])

    def _collect_from_ghosts(self, number: int, own: Tensor, ghosts: Tensor, grad: Tensor) -> Tensor:
        of_own, of_ghosts, spare = _split_rows(grad, own, ghosts)
        if number not in self.gradients:
            self._contribute(self.gradients, number, ghosts, of_ghosts)
            raise _UnknownGhostsError
        of_own = of_own + self.gradients[number][own].to(grad.device)
        return torch.cat([of_own, torch.zeros_like(of_ghosts), spare])

    def _contribute(self, table: dict[int, Tensor], number: int, atoms: Tensor, rows: Tensor) -> None:
        if self._incomplete is None:
            self._incomplete = (table, number, torch.zeros(self._n_atoms, rows.shape[1], dtype=rows.dtype))
        *_, sums = self._incomplete
        sums.index_add_(0, atoms, rows.cpu())


def _split_rows(rows: Tensor, own: Tensor, ghosts: Tensor) -> Sequence[Tensor]:
    """Return the rows of the own atoms, those of the ghosts, and those past them."""
    return rows.tensor_split([len(own), len(own) + len(ghosts)])


class _WithGradient(torch.autograd.Function):
    """Applies one function in the forward pass, and another to the gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, forward: Exchange, backward: Exchange) -> Tensor:
        ctx.on_gradient = backward
        return forward(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_gradient(grad), None, None
