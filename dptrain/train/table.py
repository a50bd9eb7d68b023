"""Deciding how fine the embedding's table has to be, by measuring its error while training runs.

The error is measured against a table of twice the points. The series converge geometrically, so that one is
as good as the exact form, in a fraction of its time and memory.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dptrain.compile.errors import CompileError, failures_explained
from dptrain.compile.module import CompiledModule
from dptrain.graph.graph import BLOCK, REACH, SIZES, Batch, Graph, Grid, make_grid
from dptrain.model.potential import Potential
from dptrain.train.optim import AsyncScalar

log = logging.getLogger(__name__)

# The relative error of the gradient that a table may have.
BOUND = 1e-6
# The error above which it is refined or given up. The gap leaves room for drift and for other batches.
_TRIGGER = 1e-8
# The same two in multiples of the gradient's rounding error, for when that is larger, as it is in float32.
ROUNDINGS_BOUND = 10.0
_ROUNDINGS_TRIGGER = 3.0
# The number of steps between two measurements of the error.
_CHECK_EVERY = 250
# Between those, the end of the series tells cheaply when the nets have become harder to tabulate. It is
# looked at this often, and brings on a measurement once it has grown by this factor.
_WATCH_EVERY = 5
_TAIL_GROWTH = 2.0

Gradient = Callable[[Graph], Tensor]
"""Gives the gradient of one batch's loss with respect to all weights, for a form of the batch's graph."""


class TableSummary(NamedTuple):
    """What the ranks tell each other of their tables. The fields are those of `Tabulation`."""

    points: float
    reach: float
    checks: float
    worst: float


class _GradientErrors(NamedTuple):
    """Relative errors of a gradient. The last two are measured only in float32, and are else 0.

    Rounding hides a table's error until it is close to its bound. The coarser table shows it coming.

    Attributes:
        table: The error with the present table.
        coarser: The error with the next coarser table.
        rounding: What a change in the last bit of the edge vectors does.
    """

    table: float
    coarser: float
    rounding: float


class _SeriesTail(nn.Module):
    """Has a descriptor's `table_tail` as its forward pass, so that it can be compiled."""

    def __init__(self, model: Potential) -> None:
        super().__init__()
        self.descriptor = model.descriptor

    @torch.no_grad()
    def forward(self, *grid: Tensor) -> tuple[Tensor]:
        return (self.descriptor.table_tail(Grid(*grid)),)


@dataclass
class Tabulation:
    """Chooses the size of a run's table, and refines it as the nets change. The fields' names are stored.

    Attributes:
        limit: The most points with which a table is still faster than the nets.
        points: The present size; 0 if the exact form is used.
        reach: The shortest distance that it covers, in Å.
        tail: The relative size of the last coefficients when the error was last measured.
        checks: How often the error was measured.
        worst: The largest error that was found.
    """

    limit: int = 0
    points: int = 0
    reach: float = float("inf")
    tail: float = 0.0
    checks: int = 0
    worst: float = 0.0

    def __post_init__(self) -> None:
        self._compiled_tail: CompiledModule | None = None
        self._watched_tail: AsyncScalar | None = None
        # The watch gives one answer for a whole step.
        self._watched_step: int | None = None
        self._has_tail_grown = False

    @property
    def is_in_use(self) -> bool:
        return self.points > 0

    def reset(self, limit: int = 0) -> None:
        """Begin anew with the coarsest table, which may grow to `limit` points. With 0 there is no table."""
        self.load_state_dict(Tabulation(limit, SIZES[0] if limit else 0).state_dict())

    def apply(self, graph: Graph) -> Graph:
        """Return the graph in the form that is trained on: with the table, if one is in use."""
        return graph.with_table(self.points, self.reach) if self.is_in_use else graph

    def reference_grid(self, batch: Batch, device: torch.device) -> Grid | None:
        """Return the grid that stands for the exact form, if a table is in use and covers the batch."""
        return (
            make_grid(2 * self.points, self.reach, device) if self.is_in_use and self.covers(batch) else None
        )

    def covers(self, batch: Batch) -> bool:
        """Tell whether the table reaches down to the batch's shortest distance."""
        return batch.shortest >= self.reach

    def is_due(self, model: Potential, batch: Batch, step: int) -> bool:
        """Tell whether the table has to be tuned before it is used on this batch.

        Within a step the answer stays the same, until the table has been tuned.
        """
        if not self.is_in_use:
            return False
        if not self.covers(batch) or (step > 0 and step % _CHECK_EVERY == 0):
            return True
        if step != self._watched_step:
            self._watched_step = step
            self._has_tail_grown = self._watch(model, step)
        return self._has_tail_grown

    def compile_watch(self, model: Potential, options: Mapping[str, Any]) -> None:
        """Compile the look at the series' tail, for tables of any size. Raises `CompileError`."""
        tail = _SeriesTail(model)
        grid = make_grid(SIZES[0], self.reach, model.device)
        varying = [() if tensor is grid.reach else tuple(range(tensor.dim())) for tensor in grid]
        compiled = CompiledModule(tail, grid, options, varying)
        with failures_explained("check"):
            (actual,) = compiled(*grid)
            (expected,) = tail(*grid)
            if not torch.isclose(actual, expected, rtol=1e-3, atol=_tail_of_rounding(SIZES[0])):
                raise CompileError("the tail of its table differs from eager mode's")
        self._compiled_tail = compiled

    def tune(self, model: Potential, batch: Batch, gradient: Gradient) -> bool:
        """Refine the table until the batch's gradient is right, and give it up if no size will do.

        Return False, and change nothing, if the gradient is not finite.
        """
        points_before = self.points
        reach_before = self.reach
        has_new_reach = not self.covers(batch)
        if has_new_reach:
            self.reach = REACH * batch.shortest
        for points in (size for size in SIZES if points_before <= size <= self.limit):
            self.points = points
            errors = self._measure(batch.graph, gradient)
            if not math.isfinite(errors.table):
                self.points = points_before
                self.reach = reach_before
                return False
            log.debug(
                f"A table of {points} points has an error of {errors.table:.1e}; "
                f"rounding is {errors.rounding:.1e}."
            )
            expected_error = max(errors.table, errors.coarser)
            is_good = expected_error <= max(_TRIGGER, _ROUNDINGS_TRIGGER * errors.rounding)
            # With a new reach, the first errors are those of tables that nothing has been trained with.
            was_trained_with = points == points_before and not has_new_reach
            if is_good or was_trained_with:
                self._record(errors)
            if is_good:
                break
        self.checks += 1

        if not is_good:
            log.info(
                f"A table of {self.points} points leaves an error of {expected_error:.0e} in the "
                "gradient. From here on the nets are computed exactly."
            )
            self.points = 0
            return True
        self._remember_tail(model)
        if self.points != points_before or self.checks == 1:
            log.info(
                f"The embedding is tabulated on {self.points} points (gradient error {errors.table:.0e})."
            )
        return True

    def summary(self) -> TableSummary:
        return TableSummary(self.points, self.reach, self.checks, self.worst)

    def agree(self, summaries: Tensor, model: Potential) -> None:
        """Become the table that suits all ranks, so that one rank's state stands for all in a checkpoint.

        Args:
            summaries: (ranks, fields) the `summary` of each rank's table.
        """
        least = TableSummary(*summaries.amin(0).tolist())
        most = TableSummary(*summaries.amax(0).tolist())
        self.points = int(most.points) if least.points else 0  # if one rank has given up, all do
        self.reach = least.reach
        self.checks = int(most.checks)
        self.worst = most.worst
        have_differed = (least.points, least.reach, least.checks) != (most.points, most.reach, most.checks)
        if self.is_in_use and have_differed:
            self._remember_tail(model)

    def report(self) -> None:
        """Log how well the table has done over the run."""
        if self.checks > 1:
            log.info(f"The table's error was measured {self.checks} times; the largest was {self.worst:.0e}.")

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for field in fields(self):
            setattr(self, field.name, state[field.name])
        self._watched_tail = None
        self._has_tail_grown = False

    def _record(self, errors: _GradientErrors) -> None:
        self.worst = max(self.worst, errors.table)
        if not errors.table <= max(BOUND, ROUNDINGS_BOUND * errors.rounding):
            log.warning(f"The table's error had grown to {errors.table:.0e} between checks, past its bound.")

    def _measure(self, graph: Graph, gradient: Gradient) -> _GradientErrors:
        finer = graph.with_table(2 * self.points, self.reach)
        reference = gradient(finer)
        coarser_error = 0.0
        rounding_error = 0.0
        if graph.main_list.vector.dtype == torch.float32:
            nudged = [vector.nextafter(torch.ones_like(vector)) for vector in graph.vectors()]
            rounding_error = _relative_error(gradient(finer.with_vectors(nudged)), reference)
            coarser = max(size for size in (SIZES[0] - BLOCK, *SIZES) if size < self.points)
            coarser_error = _relative_error(gradient(graph.with_table(coarser, self.reach)), reference)
        table_error = _relative_error(gradient(self.apply(graph)), reference)
        return _GradientErrors(table_error, coarser_error, rounding_error)

    def _watch(self, model: Potential, step: int) -> bool:
        """Tell whether the tail has grown. A GPU's answer is taken in whichever step finds it there."""
        if step % _WATCH_EVERY == 0:
            self._watched_tail = AsyncScalar(self._tail(model))
        if self._watched_tail is None or not self._watched_tail.has_arrived():
            return False
        tail = max(self._watched_tail.read(), _tail_of_rounding(self.points))
        self._watched_tail = None
        return tail > _TAIL_GROWTH * self.tail

    def _remember_tail(self, model: Potential) -> None:
        self.tail = max(float(self._tail(model)), _tail_of_rounding(self.points))
        self._watched_tail = None
        self._has_tail_grown = False

    def _tail(self, model: Potential) -> Tensor:
        grid = make_grid(self.points, self.reach, model.device)
        if self._compiled_tail is not None and self._compiled_tail.accepts(*grid):
            return self._compiled_tail(*grid)[0]
        return _SeriesTail(model).forward(*grid)[0]


def _tail_of_rounding(points: int) -> float:
    """Return the relative size of the tail that rounding alone can give a series."""
    return 10 * torch.finfo(torch.float64).eps * points


def flatten(grads: Sequence[Tensor]) -> Tensor:
    """Join gradients into one vector, in float64."""
    return torch.cat([grad.flatten().double() for grad in grads])


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))
