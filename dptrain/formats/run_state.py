"""The layout of what a checkpoint holds beside its models: all else that a run needs in order to go on.

It is plain data and tensors. The keys are part of the stored format, so some keep older names than the
classes in `train/` that fill them.
"""

from typing import Any, NotRequired, TypedDict

from torch import Tensor

UNKNOWN_DIGEST = ""
"""Stands for a digest that was not recorded. Digests are compared by prefix, so it matches any."""
LEARNING_CURVE = ""
"""The key of the learning curve in `RunState["curves"]`."""


class TaskState(TypedDict):
    """The state of one task.

    Attributes:
        input: Its input, apart from the model.
        data: A digest of its training files.
        surveyed: Whether the neighbours have been counted in every frame of those.
        n_steps: How many steps it asks for; 0 if that was not recorded.
        training_order: Its place in the sequence of batches.
        recent_errors: The weighted sum and the weight of each error, for the next row of the learning curve.
    """

    input: dict[str, Any]
    data: str
    surveyed: bool
    n_steps: int
    training_order: dict[str, Any]
    recent_errors: dict[str, tuple[float, float]]


class BestState(TypedDict):
    """The state of `BestTracker`.

    Attributes:
        step: The step of the last validation on the whole set; 0 if there was none.
        basis: A fingerprint of the metric and the validation data.
        standings: The `Ranking` of each kind of weights, the plain and the average.
    """

    step: int
    basis: str
    standings: dict[str, dict[str, Any]]


class RunState(TypedDict):
    """The state of a run. Before the first step, it lacks the keys that are not required.

    Attributes:
        origins: The files that the run has started from; see `Origin` in `train/setup/start.py`.
        seed: The seed from which the task of each step is drawn.
        model_prob: The input's weights for that draw.
        turns: How many such draws have been made.
        optimizer: The moments of each weight, by the weight's name.
        average: The moving average of each weight; empty if the run keeps none.
        table: The fields of `Tabulation`.
        judge: Which steps have been the best.
        budget: The state of `TimeBudget`.
        curves: A digest of the rows of the learning curve, and of the validation log of each kind of weights.
        interim: The steps whose checkpoints were saved only because of the time or a stop.
    """

    origins: list[list[str]]
    seed: int
    model_prob: dict[str, float]
    tasks: dict[str, TaskState]
    turns: NotRequired[int]
    optimizer: NotRequired[dict[str, dict[str, Tensor]]]
    average: NotRequired[dict[str, Tensor]]
    table: NotRequired[dict[str, Any]]
    judge: NotRequired[BestState]
    budget: NotRequired[dict[str, float]]
    curves: NotRequired[dict[str, str]]
    interim: NotRequired[list[int]]
