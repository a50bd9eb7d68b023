"""Finding the frames that made a step's loss or gradient not finite."""

from collections.abc import Mapping, Sequence

from dptrain.data.frame import Frame
from dptrain.data.system import exclusion
from dptrain.errors import UserError
from dptrain.train.learner import Learner
from dptrain.train.ranks import Ranks

_LISTED = 8


def not_finite(
    step: int,
    frames: Sequence[Frame],
    rate: float,
    learner: Learner,
    ranks: Ranks,
    known: Mapping[str, list[int]],
) -> UserError:
    """Try this rank's `frames` one by one, and return the error that all ranks then raise.

    `known` is the input's `exclude_frames`.
    """
    tried = [(*frame.source, frame.structure.origin, learner.is_finite_on(frame, rate)) for frame in frames]
    everyone = [each for part in ranks.collect(tried) for each in part]
    blamed = [each for each in everyone if not each[3]] or everyone
    excluded = {name: list(indices) for name, indices in known.items()}
    for system, index, *_ in blamed:
        excluded.setdefault(system, []).append(index)
    listed = ", ".join(each[2] for each in blamed[:_LISTED]) + ", ..." * (len(blamed) > _LISTED)
    return UserError(
        f"In step {step}, the loss or its gradient is not finite on {listed}. "
        "It has not reached the weights.\n"
        "Look for atoms that almost touch or for wrong labels there. To go on without these frames, set\n"
        f"  {exclusion(excluded)}\n"
        "in training.training_data and run the same command. If the frames are sound, lower "
        "learning_rate.start_lr or set training.gradient_max_norm, and continue with --restart."
    )
