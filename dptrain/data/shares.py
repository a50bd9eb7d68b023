"""Each system's batch size and probability, from `batch_size`, `auto_prob` and `sys_probs`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dptrain.data.system import System
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

_AUTO_ATOMS = 32
_SUM_TOLERANCE = 1e-5


class PoolingRule(NamedTuple):
    """A `batch_size` under which a batch holds frames of any systems.

    Attributes:
        measure: What the batch is measured in: "mixed" for frames, "atoms" or "edges".
        limit: How many of those it may have.
    """

    measure: str
    limit: int


def pooling_rule(batch_size: int | list[int] | str) -> PoolingRule | None:
    """Return the rule that a `batch_size` gives, or None if each batch is of one system."""
    measure, _, limit = str(batch_size).partition(":")
    return PoolingRule(measure, int(limit)) if measure in ("mixed", "atoms", "edges") else None


def resolve_batch_sizes(
    systems: Sequence[System], batch_size: int | list[int] | str
) -> tuple[list[System], list[int]]:
    """Return the systems that remain and the frames per batch of each."""
    if isinstance(batch_size, int):
        return list(systems), [batch_size] * len(systems)
    if not isinstance(batch_size, str):
        if len(batch_size) != len(systems):
            raise UserError(
                f"batch_size has {len(batch_size)} entries, but there are {len(systems)} systems. "
                "Give one for each system found, or one number for all."
            )
        return list(systems), list(batch_size)

    rule, _, number = batch_size.partition(":")
    atoms = int(number) if number else _AUTO_ATOMS
    if rule == "auto":
        return list(systems), [math.ceil(atoms / system.n_atoms) for system in systems]
    kept = [system for system in systems if rule == "max" or system.n_atoms <= atoms]
    if not kept:
        smallest = min(systems, key=lambda system: system.n_atoms)
        raise UserError(
            f'batch_size "{batch_size}" leaves no system: the smallest, {smallest.name}, has '
            f'{smallest.n_atoms} atoms. Raise the limit, or use "max:{atoms}".'
        )
    return kept, [max(1, atoms // system.n_atoms) for system in kept]


def resolve_probabilities(
    n_batches: Sequence[int], auto_prob: str, sys_probs: list[float] | None, n_filtered: int
) -> Floats:
    """Return (systems,) probabilities that sum to 1.

    Args:
        n_batches: The number of batches in one pass over each system.
        n_filtered: The number of systems that `filter:N` has removed, to explain a count that surprises.
    """
    sizes = np.array(n_batches, dtype=np.float64)
    found = f"there are {len(sizes)} systems"
    if n_filtered:
        found += f" after batch_size filtered out {n_filtered}"
    style, *blocks = "".join(auto_prob.split()).strip(";").split(";")
    if sys_probs is not None:
        weights = _from_sys_probs(sizes, sys_probs, found)
    elif style == "prob_uniform":
        weights = np.ones_like(sizes)
    else:
        weights = _from_blocks(sizes, blocks, found) if blocks else sizes
    return weights / weights.sum()


def _from_sys_probs(sizes: Floats, sys_probs: list[float], found: str) -> Floats:
    """Return the listed probabilities. Systems with a negative entry share the rest by their sizes."""
    if len(sys_probs) != len(sizes):
        raise UserError(f"sys_probs has {len(sys_probs)} entries, but {found}. Give one for each.")
    weights = np.array(sys_probs, dtype=np.float64)
    sharing = weights < 0
    rest = 1 - weights[~sharing].sum()
    if not (abs(rest) <= _SUM_TOLERANCE or (rest > 0 and sharing.any())):
        raise UserError(
            f"The probabilities in sys_probs sum to {1 - rest:.6g}. They must sum to 1, "
            "or to less if there are negative entries, which share the rest."
        )
    if sharing.any():
        weights[sharing] = max(rest, 0) * sizes[sharing] / sizes[sharing].sum()
    return weights


def _from_blocks(sizes: Floats, blocks: list[str], found: str) -> Floats:
    """Return the weights that blocks START:END:WEIGHT give. The systems of a block share by their sizes."""
    weights = np.zeros_like(sizes)
    covered = np.zeros(len(sizes), dtype=bool)
    for block in blocks:
        first, last, weight = block.split(":")
        start = int(first)
        stop = int(last)
        if not 0 <= start <= stop <= len(sizes):
            raise UserError(
                f'auto_prob has the block "{block}", but {found}. '
                f"A block a:b:weight needs 0 <= a <= b <= {len(sizes)}."
            )
        if covered[start:stop].any():
            raise UserError(f'The block "{block}" of auto_prob overlaps another. a:b leaves out system b.')
        covered[start:stop] = True
        # An empty block is let through: a workflow writes one when an iteration adds no data.
        if start < stop:
            weights[start:stop] = float(weight) * sizes[start:stop] / sizes[start:stop].sum()
    if not weights.any():
        raise UserError("auto_prob gives no system a probability. Give a block of systems a positive weight.")
    return weights
