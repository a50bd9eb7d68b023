"""The weights of a frame's labels in the loss, from the keys that MACE and GPUMD write."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dptrain.config.findings import shortened
from dptrain.errors import UserError

# MACE's keys begin with config_. GPUMD has weight and energy_weight.
WEIGHT_KEY = re.compile(
    r"(?P<mace>config_)?(?:(?P<kind>energy|force|virial|stress)s?_)?weight", re.IGNORECASE
)
_WHOLE_FRAME = "frame"
_OTHER_TENSOR = {"virial": "stress", "stress": "virial"}


class FrameWeights:
    """The weights of one frame. A label's factor is the product of the frame's weight and its own.

    Attributes:
        frame: The factor that all the labels of the frame share.
    """

    def __init__(self, info: Mapping[str, Any], place: str) -> None:
        self._factors: dict[str, float] = {}
        given: dict[str, tuple[str, float]] = {}
        matches = [match for key in info if (match := WEIGHT_KEY.fullmatch(key))]
        # A converted file may have a weight under the keys of both programs. MACE's comes last, and counts.
        for match in sorted(matches, key=lambda match: match["mace"] is not None):
            key = match.string
            subject = (match["kind"] or _WHOLE_FRAME).lower()
            weight = _checked(info[key], key, place)
            # GPUMD's weight of a frame multiplies the errors. All the others multiply their squares.
            factor = weight * weight if key.lower() == "weight" else weight
            earlier_key, earlier_weight = given.setdefault(subject, (key, weight))
            if weight not in (earlier_weight, self._factors.get(subject)):
                raise UserError(f"{place} has the weights {earlier_key} and {key}, which differ. Keep one.")
            self._factors[subject] = factor
        self.frame = self._factors.pop(_WHOLE_FRAME, 1.0)
        if not math.isfinite(self.frame * max(self._factors.values(), default=1.0)):
            raise UserError(f"{place} has weights whose product is too large for a number.")

    def factor(self, kind: str, value: Any) -> float:
        """Return the factor of an energy, force, virial or stress that has this value in the file."""
        if kind in self._factors:
            return self.frame * self._factors[kind]
        # Virial and stress are one label, so the weight of either serves for both. But in MACE's files a
        # weight of 0 only marks its own tensor as a placeholder, and the other may be real.
        shared = self._factors.get(_OTHER_TENSOR.get(kind, ""), 1.0)
        if shared == 0 and np.any(np.asarray(value, object) != 0):
            shared = 1.0
        return self.frame * shared


def _checked(value: Any, key: str, place: str) -> float:
    """Return a weight, which must be one finite number of 0 or more."""
    number = np.asarray(value, object).ravel()
    is_number = number.size == 1 and np.asarray(number[0]).dtype.kind in "fiu" and np.ndim(number[0]) == 0
    if not (is_number and 0 <= number[0] < math.inf):
        raise UserError(
            f"{place} has {key}={shortened(str(value))}, and a weight must be a finite number of 0 or more. "
            "Correct it, or rename the key if it is no weight for the loss."
        )
    return float(number[0])
