"""Holding frames out of the training data, for `validation_fraction`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dptrain.data.system import System
from dptrain.errors import UserError


def split(
    systems: Sequence[System], fraction: float, seed: int, *, keep_systems: bool
) -> tuple[list[System], list[System]]:
    """Return the systems to train on and those to validate on. Either may have empty ones.

    A frame's lot depends only on the seed, its system's number and its own, so systems that are appended
    later move hardly any frame to the other side.

    Args:
        keep_systems: Leave each system a frame to train on, since lists in the input index them.
    """
    counts = np.array([system.n_frames for system in systems])
    starts, total = np.cumsum(counts) - counts, int(counts.sum())
    own = (np.arange(total) - starts.repeat(counts)).astype(np.uint64)
    first = _scrambled(np.array([seed], np.uint64))
    salts = _scrambled(np.add(first, np.arange(len(counts)), dtype=np.uint64, casting="unsafe"))
    lots = _scrambled(salts.repeat(counts) + own)

    order = np.argsort(lots, kind="stable")
    if keep_systems:
        order = order[(lots != np.maximum.reduceat(lots, starts).repeat(counts))[order]]
    wanted = max(1, round(fraction * total))
    if wanted > min(len(order), total - 1):
        emptied = "a system that batch_size, sys_probs or auto_prob lists" if keep_systems else "training"
        raise UserError(
            f"training.validation_fraction = {fraction:g} takes {wanted} of {total} frames, which would "
            f"leave none for {emptied}. Lower it, or give validation_data.systems."
        )
    held = np.zeros(total, bool)
    held[order[:wanted]] = True
    pairs = list(zip(systems, np.split(held, starts[1:]), strict=True))
    return [system.only(~mask) for system, mask in pairs], [system.only(mask) for system, mask in pairs]


def _scrambled(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64: a random-looking number for each, on every machine and version of NumPy."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
