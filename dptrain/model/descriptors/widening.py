"""What the descriptors share in making up for larger capacities; see `model/widen.py`.

A capacity enters a result in three ways:

- It divides sums over neighbours. Scaling a linear map before or after the sum undoes that.
- With a mean in the environment matrix, each empty slot adds a constant to those sums. A bias can take
  that back if the descriptor is linear in the sums, which only se_e2_r is.
- Each empty slot adds to the denominator of a smooth attention. Nothing undoes that.
"""

from typing import NamedTuple

from torch import Tensor

from dptrain.model.environment import Environment
from dptrain.model.layers import Net

SMOOTH_ATTENTION = "every empty slot counts in the denominator of a smooth attention"


class NotExactError(Exception):
    """Raised where no wider model has the same results. The text completes "..., since"."""


class OutputCorrection(NamedTuple):
    """The map `factor * x + shift` that takes a widened descriptor's output back to what it was.

    Attributes:
        channels: The number of leading channels to which it applies.
        shift: (types, channels), for a model with a fitting net for each type.
    """

    channels: int
    factor: float
    shift: Tensor | None = None


def compensate_moment(
    environment: Environment, embedding: Net | None, ratio: float, channels: int
) -> OutputCorrection | None:
    """Make up for a moment that is `ratio` times smaller, in invariants that are its square.

    If it can, this scales the environment matrix, and divides the embedding's weights so that the embedding
    stays as it was. Otherwise it returns the correction that the invariants need.

    Args:
        embedding: None if the environment matrix must stay as it is.
        channels: The number of invariants.
    """
    if environment.mean.any():
        raise NotExactError("without set_davg_zero every empty slot adds to the descriptor")
    first_layer = None if embedding is None else embedding.typed_layers()[0]
    # A skip connection would carry the factor past the weights.
    if first_layer is None or first_layer.skip_copies:
        return OutputCorrection(channels, ratio**2)
    environment.std.div_(ratio)
    first_layer.w[..., 0, :].div_(ratio)
    return None
