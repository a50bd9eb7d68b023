"""Errors over many frames, which the ranks share among them."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from dptrain.data.frame import Frame
from dptrain.data.sample import FRAME_COST, work_of
from dptrain.data.sampling import Sampler
from dptrain.data.system import System
from dptrain.errors import UserError
from dptrain.graph.structure import Floats
from dptrain.metrics import ErrorSums, compare
from dptrain.model.forces import Prediction
from dptrain.train.memory import memory_errors_explained
from dptrain.train.ranks import Ranks
from dptrain.train.step.learner import Learner
from dptrain.train.step.lesson import Head


class Quantity(NamedTuple):
    """What a letter of a metric stands for.

    Attributes:
        name: Its name in `metrics.py`.
        label: The label that a frame needs for it.
        unit: That in which it is shown, a thousandth of ours.
    """

    name: str
    label: str
    unit: str


QUANTITIES = {
    "E": Quantity("e_peratom", "energy", "meV/atom"),
    "F": Quantity("f", "force", "meV/Å"),
    "V": Quantity("v_peratom", "virial", "meV/atom"),
    "S": Quantity("s", "virial", "meV/Å³"),
}
_FEWEST_ATOMS = 32  # in a batch of small frames


class Result(NamedTuple):
    """Errors in eV and Å, under names such as "F:RMSE"."""

    n_frames: int
    errors: dict[str, float]


class _FrameOutput(NamedTuple):
    energy: Floats
    atom_energy: Floats
    force: Floats
    virial: Floats


def examine(
    head: Head,
    data: Sampler,
    learner: Learner,
    ranks: Ranks,
    interrupted: Callable[[], bool],
    budget: float = math.inf,
) -> Result | None:
    """Measure the exact model on all the data, or on frames spread evenly over it, up to `budget` atoms.

    Every rank calls it, and gets the same result: None if any was `interrupted`.
    """
    sums = ErrorSums()
    failure = None
    try:
        with memory_errors_explained(
            "in measuring the errors", "Ask for more, or lower the data's batch_size."
        ):
            for system, indices in islice(_batches(data, budget), ranks.job.rank, None, ranks.size):
                if interrupted():
                    break
                lesson = head.lesson(system.frames(indices)).on_device()
                outputs = _by_frame(learner.predict(lesson), lesson.frames)
                for frame, output in zip(lesson.frames, outputs, strict=True):
                    sums.add(compare(frame, output), frame.structure.atype)
    except (UserError, OSError) as error:
        failure = error
    stopped, *vector = ranks.exchange([interrupted(), *sums.to_vector()], failure).sum(0).tolist()
    if stopped:
        return None
    total = ErrorSums.from_vector(vector)
    errors = {}
    for letter, quantity in QUANTITIES.items():
        if quantity.name in total:
            errors[f"{letter}:MAE"] = total.mae(quantity.name)
            errors[f"{letter}:RMSE"] = total.rmse(quantity.name)
    return Result(total.frames, errors)


def _batches(data: Sampler, budget: float) -> Iterator[tuple[System, list[int]]]:
    """No larger than those that the input asks for, unless those are tiny."""
    n_frames = sum(system.n_frames for system in data.systems)
    stride = max(1, math.ceil((work_of(data.systems) - FRAME_COST * n_frames) / budget))
    passed = 0
    for system, size in zip(data.systems, data.batch_sizes, strict=True):
        chosen = range(-passed % stride, system.n_frames, stride)
        passed, size = passed + system.n_frames, max(size, _FEWEST_ATOMS // system.n_atoms)
        for start in range(0, len(chosen), size):
            yield system, list(chosen[start : start + size])


def _by_frame(prediction: Prediction, frames: Sequence[Frame]) -> Iterator[_FrameOutput]:
    """Split the prediction of a batch into arrays for each of its frames."""
    starts = np.cumsum([len(frame.structure.atype) for frame in frames[:-1]], dtype=np.int64)
    return map(
        _FrameOutput,
        prediction.energy.cpu().numpy(),
        np.split(prediction.atom_energy.cpu().numpy(), starts),
        np.split(prediction.force.cpu().numpy(), starts),
        prediction.virial.cpu().numpy(),
    )
