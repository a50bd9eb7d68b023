"""Taking the frames of a system a few at a time, so that the memory of a pass does not grow with the data."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

# The atoms of the frames that are read from disk and held together.
READ_ATOMS = 10_000
# The atoms of the frames that go through a model together. Larger batches are no faster on a CPU.
EVALUATED_ATOMS = 200


def frame_chunks(
    indices: Sequence[int] | NDArray[np.integer], n_atoms: int, max_atoms: int = READ_ATOMS
) -> Iterator[list[int]]:
    """Yield the indices of frames in order, in chunks of at most `max_atoms` atoms or of one larger frame.

    Args:
        n_atoms: The atoms in each frame, or in the largest.
    """
    size = max(1, max_atoms // n_atoms)
    for start in range(0, len(indices), size):
        yield np.asarray(indices[start : start + size]).tolist()
