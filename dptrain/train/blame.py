"""Naming the frames that made a step's loss or gradient not finite."""

from collections.abc import Mapping, Sequence

from dptrain.config.multi_task import of_task
from dptrain.data.frame import Frame
from dptrain.data.system import exclusion
from dptrain.train.ranks import Ranks, SharedError

_LISTED = 8


class NotFiniteError(SharedError):
    """A loss, a gradient or a prediction is not finite."""


def not_finite(
    step: int,
    task: str,
    frames: Sequence[Frame],
    finite: Sequence[bool],
    ranks: Ranks,
    known: Mapping[str, list[int]],
) -> NotFiniteError:
    """Given which of this rank's `frames` are `finite` alone, return the error that all ranks raise.

    `known` is the input's `exclude_frames`.
    """
    tried = [
        (*frame.source, frame.structure.origin, fine) for frame, fine in zip(frames, finite, strict=True)
    ]
    everyone = [each for part in ranks.collect(tried) for each in part]
    blamed = [each for each in everyone if not each[3]] or everyone
    excluded = {name: list(indices) for name, indices in known.items()}
    for system, index, *_ in blamed:
        excluded.setdefault(system, []).append(index)
    listed = ", ".join(each[2] for each in blamed[:_LISTED]) + ", ..." * (len(blamed) > _LISTED)
    return NotFiniteError(
        f"In step {step}, the loss or its gradient is not finite on {listed}. "
        "It has not reached the weights.\n"
        "Look for atoms that almost touch or for wrong labels there. To go on without these frames, set\n"
        f"  {exclusion(excluded)}\n"
        f"in {of_task(task, 'training.training_data')} and run the same command. If the frames are sound, "
        "lower learning_rate.start_lr or set training.gradient_max_norm, and continue with --restart."
    )
