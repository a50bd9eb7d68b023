"""Deciding how fine the embedding's table has to be, by measuring its error while training runs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dptrain.graph.graph import Batch, Graph
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

# The relative error of the gradient that a table may have. In float32 it is near that of rounding.
BOUND = {"float64": 1e-6, "float32": 1e-4}
# The share of the bound at which a table is refined, which leaves room for drift until the next check.
_TRIGGER = {"float64": 0.01, "float32": 0.2}
_SIZES = (24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256)
_EARLY_CHECKS, _CHECK_EVERY = (20, 60, 150, 300, 600), 1000
# A table reaches to this share of the shortest distance met, so that it is seldom outgrown.
_REACH = 0.85

Gradient = Callable[[Graph], Tensor]


@dataclass
class Tabulation:
    """The state of a run's table.

    Attributes:
        limit: The most points with which a table is still faster than the nets.
        points: The present size; 0 if the exact form is used.
        reach: The shortest distance that it covers, in Å.
        checks, worst: How often the error was measured, and the largest found.
    """

    limit: int = 0
    points: int = 0
    reach: float = float("inf")
    checks: int = 0
    worst: float = 0.0

    @classmethod
    def suited_to(cls, model: Potential, edges_per_batch: float) -> "Tabulation":
        """The coarsest table, or none if batches are too small for one to pay."""
        nets = model.descriptor.tabulated_nets
        limit = min(_SIZES[-1], int(edges_per_batch / (4 * nets))) if nets else 0
        return cls(limit, _SIZES[0]) if limit >= 64 else cls()

    def apply(self, graph: Graph) -> Graph:
        return graph.with_table(self.points, self.reach) if self.points else graph

    def is_due(self, step: int, batch: Batch) -> bool:
        on_schedule = step in _EARLY_CHECKS or (step > 0 and step % _CHECK_EVERY == 0)
        return self.points > 0 and (on_schedule or batch.shortest < self.reach)

    def tune(self, batch: Batch, gradient: Gradient, precision: str) -> None:
        """Refine the table until the batch's gradient is right; give it up if no size will do."""
        self.reach = min(self.reach, _REACH * batch.shortest)
        exact, before = gradient(batch.graph), self.points
        errors = []
        for points in (size for size in _SIZES if before <= size <= self.limit):
            self.points = points
            errors.append(_relative_error(gradient(self.apply(batch.graph)), exact))
            if errors[-1] <= _TRIGGER[precision] * BOUND[precision]:
                break
        if self.checks:  # until the first check, nothing has been trained with the table
            self.worst = max(self.worst, errors[0])
        self.checks += 1
        if not errors[-1] <= BOUND[precision]:
            log.info(
                f"A table of {self.points} points leaves an error of {errors[-1]:.0e} in the gradient, "
                f"above the bound of {BOUND[precision]:.0e}. From here on the nets are computed exactly."
            )
            self.points = 0
        elif self.points != before or self.checks == 1:
            log.info(f"The embedding is tabulated on {self.points} points (gradient error {errors[-1]:.0e}).")
        log.debug(f"Errors of the table: {errors}")

    def report(self) -> None:
        if self.checks > 1:
            log.info(f"The table's error was measured {self.checks} times; the largest was {self.worst:.0e}.")


def flatten(grads: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten().double() for each in grads])


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))
