"""Noticing that updates have wrecked the weights, and keeping a state from before that.

The optimiser refuses a gradient that is not finite. But by then the updates before it, whose gradients were
finite, may have left weights that predict nothing finite.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from dptrain.errors import UserError
from dptrain.formats.checkpoint import Checkpoint, checkpoint_from_bytes, checkpoint_to_bytes
from dptrain.train.run import NotFiniteError, Run

# Factors by which the largest weight, atomic energy or force has grown in a job. Past the first, a run may
# still recover, but is nothing to go back to. Past the second, its loss is about to overflow.
_EXPLODED = 1e3
_WRECKED = 1e12
# Growth is measured from at least this size, in eV and Å, since a fresh model predicts almost no force.
_LEAST_SIZE = 10.0
_PROBED_ATOMS = 32


class DivergenceGuard:
    """Compares the weights, and their predictions for a few training atoms, with those at the job's start.

    It uses no labels, so a bad frame cannot make sound weights look wrecked. Every rank has one.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._probes = {}
        for task in run.tasks.values():
            # The first batch will not do: data often begins with lone atoms, which have no forces.
            batches = (frames for frames, _ in task.training.typical_batches())
            frames = max(batches, key=lambda frames: len(frames[0].structure.atype))
            self._probes[task] = task.cropped_inputs(frames, _PROBED_ATOMS)
        self._first_sizes = self._sizes()
        self._fallback = b""
        if not self._first_sizes["weight"] < _WRECKED:
            raise UserError(
                f"The weights at step {run.step} are those of a run that had diverged. Move that checkpoint "
                "away, lower learning_rate.start_lr, and continue from an earlier one with --restart."
            )

    def has_exploded(self) -> bool:
        """Tell whether the weights, and not the frames, are to blame for a loss that is not finite."""
        return self._growth() > _EXPLODED

    def check_before_saving(self) -> bool:
        """Raise if the weights are wrecked, and else return whether they are sound enough to go back to."""
        growth = self._growth()
        if growth > _WRECKED:
            raise NotFiniteError(
                f"After step {self._run.step}, the model's predictions are not finite, or about to overflow."
            )
        return growth <= _EXPLODED

    def remember(self, checkpoint: Checkpoint) -> None:
        """Copy a sound state to memory, since later checkpoints may push its file out of those kept."""
        self._fallback = checkpoint_to_bytes(checkpoint)

    def last_sound(self) -> Checkpoint:
        """Return the state that was remembered last."""
        return checkpoint_from_bytes(self._fallback)

    def _growth(self) -> float:
        """Return the largest factor that any rank finds, in the weights or in their moving average."""
        sizes = list(self._sizes().items())
        if self._run.config.training.enable_ema:
            with self._run.ema.applied():
                sizes += self._sizes().items()
        growth = max(
            size / max(self._first_sizes[name], _LEAST_SIZE)
            for name, size in sizes
            if math.isfinite(self._first_sizes[name])  # else the probed frame is at fault
        )
        return float(self._run.ranks.all_gather([growth]).max())

    def _sizes(self) -> dict[str, float]:
        """Return the largest weight, and the largest energy, force or value of the probed atoms."""
        results: dict[str, list[Tensor]] = defaultdict(list)
        for task, inputs in self._probes.items():
            results["weight"] += task.weights
            for name, term in task.view.atom_terms(inputs.graph)._asdict().items():
                results[name].append(term[inputs.position])
        results.pop("virial", None)
        return {name: _largest(tensors) for name, tensors in results.items()}


def _largest(tensors: Iterable[Tensor]) -> float:
    """Return the largest magnitude, which is infinite if any element is not a number."""
    maxima = [tensor.detach().abs().max().double() for tensor in tensors if tensor.numel()]
    largest = float(torch.stack(maxima).max())
    return math.inf if math.isnan(largest) else largest
