"""Upper bounds on sizes, so that a slip of the finger is refused before it can fill the memory.

A bound stands on the field of its key, in the outermost `Annotated`. It mostly comes with a kind of value
from `values.py`, such as `Width`. Unlike pydantic's own bounds, these have a message that names the limit,
and they let the other checks of the section go on.
"""

from dataclasses import dataclass

MAX_TYPES = 10_000
MAX_LAYERS = 256
MAX_PARTS = 64  # of a hybrid descriptor or a linear model
MAX_WIDTH = 65_536  # also of a number of heads
MAX_DEGREE = 6
MAX_ENVELOPE_EXPONENT = 32
MAX_CAPACITY = 1_000_000
MAX_RATIO = 10  # of "auto:RATIO", which so keeps a capacity below its own limit
MAX_CUTOFF = 10_000  # in Å


@dataclass(frozen=True)
class AtMost:
    """The largest value of a number, or of each number in a list."""

    limit: int

    def problem(self, value: object) -> str | None:
        """Say what is wrong with a value that is past the limit."""
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, int | float) and item > self.limit for item in items):
            return f"exceeds the limit of {self.limit:,}"
        return None


@dataclass(frozen=True)
class MaxEntries:
    """The greatest length of a list."""

    limit: int

    def problem(self, value: object) -> str | None:
        """Say what is wrong with a value that is past the limit."""
        if isinstance(value, list) and len(value) > self.limit:
            return f"has more than the limit of {self.limit:,} entries"
        return None
