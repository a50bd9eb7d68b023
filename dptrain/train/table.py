"""Deciding how fine the embedding's table has to be, by measuring its error while training runs.

The error is measured against a table of twice the points. The series converge geometrically, so that one is
as good as the exact form, in a fraction of its time and memory.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dptrain.graph.graph import BLOCK, REACH, SIZES, Batch, Graph, make_grid
from dptrain.model.potential import Potential
from dptrain.train.optim import AsyncScalar

log = logging.getLogger(__name__)

# The relative error of the gradient that a table may have, and the one above which it is refined or given
# up. The gap leaves room for drift and for other batches.
BOUND, _TRIGGER = 1e-6, 1e-8
# The same in multiples of the gradient's rounding error, for when that is larger, as it is in float32.
ROUNDINGS_BOUND, _ROUNDINGS_TRIGGER = 10.0, 3.0
_CHECK_EVERY = 250
# Between checks, the end of the series tells cheaply when the nets have become harder to tabulate.
_WATCH_EVERY, _TAIL_GROWTH = 5, 2.0

Gradient = Callable[[Graph], Tensor]


@dataclass
class Tabulation:
    """The state of a run's table.

    Attributes:
        limit: The most points with which a table is still faster than the nets.
        points: The present size; 0 if the exact form is used.
        reach: The shortest distance that it covers, in Å.
        tail: The relative size of the last coefficients when the error was last measured.
        checks, worst: How often the error was measured, and the largest found.
    """

    limit: int = 0
    points: int = 0
    reach: float = float("inf")
    tail: float = 0.0
    checks: int = 0
    worst: float = 0.0

    def __post_init__(self) -> None:
        self._watched: AsyncScalar | None = None

    @classmethod
    def suited_to(cls, model: Potential, edges_per_batch: float) -> "Tabulation":
        """The coarsest table, or none if batches are too small for one to pay."""
        nets = model.descriptor.tabulated_nets
        limit = min(SIZES[-1], int(edges_per_batch / (3 * nets))) if nets else 0
        return cls(limit, SIZES[0]) if limit >= 64 else cls()

    def apply(self, graph: Graph) -> Graph:
        return graph.with_table(self.points, self.reach) if self.points else graph

    def is_due(self, model: Potential, batch: Batch, step: int) -> bool:
        if not self.points:
            return False
        if batch.shortest < self.reach or (step > 0 and step % _CHECK_EVERY == 0):
            return True
        if step % _WATCH_EVERY == 0:
            self._watched = AsyncScalar(self._tail(model))
        if self._watched is None or not self._watched.has_arrived():
            return False
        tail, self._watched = self._watched.read(), None
        return tail > _TAIL_GROWTH * self.tail

    def tune(self, model: Potential, batch: Batch, gradient: Gradient) -> bool:
        """Refine the table until the batch's gradient is right; give it up if no size will do.

        Returns False, and changes nothing, if the gradient is not finite.
        """
        before, reach, outgrown = self.points, self.reach, batch.shortest < self.reach
        if outgrown:
            self.reach = REACH * batch.shortest
        for points in (size for size in SIZES if before <= size <= self.limit):
            self.points = points
            error, foreseen, rounding = self._measure(batch.graph, gradient)
            if not math.isfinite(error):
                self.points, self.reach = before, reach
                return False
            log.debug(f"A table of {points} points has an error of {error:.1e}; rounding is {rounding:.1e}.")
            good = max(error, foreseen) <= max(_TRIGGER, _ROUNDINGS_TRIGGER * rounding)
            # With a new reach, the first errors are those of tables that nothing has been trained with.
            if good or (points == before and not outgrown):
                self.worst = max(self.worst, error)
                if not error <= max(BOUND, ROUNDINGS_BOUND * rounding):
                    log.warning(f"The table's error had grown to {error:.0e} between checks, past its bound.")
            if good:
                break
        self.checks += 1

        if not good:
            log.info(
                f"A table of {self.points} points leaves an error of {max(error, foreseen):.0e} in the "
                "gradient. From here on the nets are computed exactly."
            )
            self.points = 0
            return True
        self.tail, self._watched = float(self._tail(model)), None
        if self.points != before or self.checks == 1:
            log.info(f"The embedding is tabulated on {self.points} points (gradient error {error:.0e}).")
        return True

    def summary(self) -> list[float]:
        """Numbers of which the largest over all ranks describe a table that suits them all."""
        own = [self.points, self.reach, self.checks]
        return [self.worst, *own, *(-each for each in own)]

    def agree(self, largest: Sequence[float], model: Potential) -> None:
        """Become that table, so that one rank's state stands for all in a checkpoint."""
        self.worst, most, least = largest[0], list(largest[1:4]), [-each for each in largest[4:]]
        self.points, self.reach, self.checks = int(most[0]) if least[0] else 0, least[1], int(most[2])
        if self.points and most != least:
            self.tail, self._watched = float(self._tail(model)), None

    def report(self) -> None:
        if self.checks > 1:
            log.info(f"The table's error was measured {self.checks} times; the largest was {self.worst:.0e}.")

    def _measure(self, graph: Graph, gradient: Gradient) -> tuple[float, float, float]:
        """The gradient's relative error and, in float32, that with the next coarser table and its rounding.

        Rounding, which is what the last bit of the edge vectors does, hides an error until it is close to its
        bound. The coarser table shows it coming.
        """
        finer = graph.with_table(2 * self.points, self.reach)
        reference, foreseen, rounding = gradient(finer), 0.0, 0.0
        if graph.lists[0].vector.dtype == torch.float32:
            nudged = [rows.vector.nextafter(torch.ones_like(rows.vector)) for rows in graph.lists]
            rounding = _relative_error(gradient(finer.with_vectors(nudged)), reference)
            coarser = max(size for size in (SIZES[0] - BLOCK, *SIZES) if size < self.points)
            foreseen = _relative_error(gradient(graph.with_table(coarser, self.reach)), reference)
        return _relative_error(gradient(self.apply(graph)), reference), foreseen, rounding

    def _tail(self, model: Potential) -> Tensor:
        """For the worst of all nets, those that the batch does not use included."""
        with torch.no_grad():
            series = model.descriptor.series(make_grid(self.points, self.reach, model.device))
        shares = series[:, -BLOCK:].norm(dim=(1, 2)) / series.norm(dim=(1, 2))
        return shares.max().clamp(min=10 * torch.finfo(torch.float64).eps * self.points)


def flatten(grads: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten().double() for each in grads])


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))
