"""Deciding by the errors on the whole validation set: which steps were best, and when to stop."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from dptrain.config.training import ValidatingConfig
from dptrain.data.digest import is_same_data
from dptrain.formats.run_state import BestState

# The two kinds of weights: those that the optimiser holds, and their moving average.
PLAIN = "plain"
AVERAGE = "ema"


def validated_kinds(config: ValidatingConfig) -> list[str]:
    """Return the kinds of weights that are measured on the whole validation set."""
    wanted = {PLAIN: config.full_validation, AVERAGE: config.ema_full_validation}
    return [kind for kind, is_wanted in wanted.items() if is_wanted and config.active]


class Score(NamedTuple):
    """The validation metric of a step. A lower one is better."""

    metric: float
    step: int


@dataclass
class Ranking:
    """How one kind of weights has fared. The names of the fields are stored.

    Attributes:
        ranked: The scores of the steps whose checkpoints are kept, the best first.
        dropped: The steps that the last validation has pushed out of those.
        record: The metric when it last gained.
        idle: How many validations have passed since then.
    """

    ranked: list[Score] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    record: float = math.inf
    idle: int = 0

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Ranking":
        scores = [Score(*score) for score in stored["ranked"]]
        return cls(scores, stored["dropped"], stored["record"], stored["idle"])

    def to_stored(self) -> dict[str, Any]:
        return asdict(self) | {"ranked": [list(score) for score in self.ranked]}

    def add(self, score: Score, config: ValidatingConfig) -> None:
        """Take in a validation. A metric that is not a number is never a gain, and is not ranked."""
        self.idle += 1
        if score.metric < self.record * (1 - config.min_gain):
            self.record = score.metric
            self.idle = 0
        self.dropped = []
        if config.save_best and math.isfinite(score.metric):
            scores = sorted([*self.ranked, score])
            self.ranked = scores[: config.max_best_ckpt]
            self.dropped = [old.step for old in scores[config.max_best_ckpt :] if old.step != score.step]


class BestTracker:
    """Ranks the validated steps, and tells when patience has run out. All ranks show it the same numbers.

    Attributes:
        n_steps: The length of the run.
        last_step: The step of the last validation.
        rankings: One for each kind of weights that is validated.
    """

    def __init__(self, config: ValidatingConfig, n_steps: int, fingerprint: str) -> None:
        """Make a tracker whose metric and validation data have this `fingerprint`."""
        self.n_steps = n_steps
        self.last_step = 0
        self.rankings = {kind: Ranking() for kind in validated_kinds(config)}
        self._config = config
        self._fingerprint = fingerprint

    @property
    def has_lost_patience(self) -> bool:
        patience = self._config.patience
        return patience is not None and all(ranking.idle >= patience for ranking in self.rankings.values())

    def is_due(self, step: int) -> bool:
        """Tell whether this step is to be validated, and has not been yet."""
        start = self._config.full_val_start
        first_step = max(1, int(start * self.n_steps if start < 1 else start))
        is_regular = step >= first_step and step % self._config.validation_freq == 0
        return bool(self.rankings) and step > self.last_step and (is_regular or step == self.n_steps)

    def update(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take in the metric of each kind of weights at this step."""
        self.last_step = step
        for kind, ranking in self.rankings.items():
            ranking.add(Score(metrics[kind], step), self._config)

    def state_dict(self) -> BestState:
        rankings = {kind: ranking.to_stored() for kind, ranking in self.rankings.items()}
        return BestState(step=self.last_step, basis=self._fingerprint, standings=rankings)

    def load_state_dict(self, state: BestState) -> None:
        """Go on from a state. Its rankings are dropped if they are by another metric or on other data."""
        self.last_step = state["step"]
        if is_same_data(state["basis"], self._fingerprint):
            for kind in self.rankings.keys() & state["standings"].keys():
                self.rankings[kind] = Ranking.from_stored(state["standings"][kind])
