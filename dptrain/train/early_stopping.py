"""Deciding by the errors on the whole validation set: which steps were best, and when to stop."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from dptrain.config.training import ValidatingConfig
from dptrain.data.digest import is_same_data

PLAIN, AVERAGE = "plain", "ema"


def kinds_of(config: ValidatingConfig) -> list[str]:
    """The weights that are validated."""
    wanted = {PLAIN: config.full_validation, AVERAGE: config.ema_full_validation}
    return [kind for kind, on in wanted.items() if on and config.active]


@dataclass
class Ranking:
    """How one set of weights, the plain or the average, has fared.

    Attributes:
        ranked: The metric and step of those whose checkpoints are kept, the best first.
        dropped: The steps that the last validation has pushed out of them.
        record: The metric when it last gained.
        idle: The validations since then.
    """

    ranked: list[list[Any]] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    record: float = math.inf
    idle: int = 0


class BestTracker:
    """Every rank has one, and shows it the same numbers.

    Attributes:
        step: That of the last validation.
    """

    def __init__(self, config: ValidatingConfig, n_steps: int, basis: str, state: Mapping[str, Any]) -> None:
        """`basis` stands for the metric and the data. A `state` with another has nothing to compare with."""
        self.config, self._n_steps, self._basis = config, n_steps, basis
        start = config.full_val_start
        self._first = max(1, int(start * n_steps if start < 1 else start))
        self.step: int = state.get("step", 0)
        known = state["standings"] if "basis" in state and is_same_data(state["basis"], basis) else {}
        self.standings = {kind: Ranking(**known.get(kind, {})) for kind in kinds_of(config)}

    @property
    def has_lost_patience(self) -> bool:
        patience = self.config.patience
        return patience is not None and all(each.idle >= patience for each in self.standings.values())

    def is_due(self, step: int) -> bool:
        on_time = step == self._n_steps or (step >= self._first and step % self.config.validation_freq == 0)
        return bool(self.standings) and step > self.step and on_time

    def note(self, step: int, metrics: Mapping[str, float]) -> None:
        """A metric that is not a number is never a gain, and is not ranked."""
        self.step = step
        for kind, standing in self.standings.items():
            metric = metrics[kind]
            standing.idle += 1
            if metric < standing.record * (1 - self.config.min_gain):
                standing.record, standing.idle = metric, 0
            standing.dropped = []
            if self.config.save_best and math.isfinite(metric):
                ranked, keep = sorted([*standing.ranked, [metric, step]]), self.config.max_best_ckpt
                standing.ranked, standing.dropped = (
                    ranked[:keep],
                    [old for _, old in ranked[keep:] if old != step],
                )

    def state(self) -> dict[str, Any]:
        standings = {kind: asdict(each) for kind, each in self.standings.items()}
        return {"step": self.step, "basis": self._basis, "standings": standings}
