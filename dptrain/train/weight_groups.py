"""Weights that lie in one buffer and are updated as one tensor, and their moving average.

A model has up to hundreds of weights. An operator for each would cost a CPU more than the arithmetic of a
small model, and a GPU far more. So the weights of a group become views of the group's buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn

# On CUDA, a compiled model copies in every call each input whose address is not a multiple of this.
ALIGNMENT_BYTES = 16


class WeightGroup(nn.Module):
    """Weights of one dtype that belong to the same tasks and follow the same rule, which a subclass adds.

    The module's buffers are all that a step reads and changes. None of them ever moves.

    Attributes:
        members: The models' weights, by name.
        sizes: The room of each member in `weights`, which may be a little more than it needs.
        weights: (sum of sizes,) the memory of the members.
        average: The moving average of `weights`, or None if the run keeps none.
    """

    weights: Tensor
    average: Tensor | None

    def __init__(self, members: Mapping[str, Tensor], sizes: Sequence[int]) -> None:
        """Move the members into one buffer. They stay the same objects, with the same values."""
        super().__init__()
        self.members = members
        self.sizes = sizes
        self.register_buffer("weights", next(iter(members.values())).new_zeros(sum(sizes)))
        self.register_buffer("average", None)
        for member, view in zip(members.values(), self.views(self.weights), strict=True):
            member.data = view.copy_(member.detach())

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Return each member's part of a buffer that is laid out as `weights` is, in the member's shape."""
        return [
            part[: member.numel()].view(member.shape)
            for part, member in zip(buffer.split(list(self.sizes)), self.members.values(), strict=True)
        ]

    def gradient_index(self, starts: Sequence[int]) -> Tensor:
        """Return where each number of `weights` has its gradient, in a vector with the members at `starts`.

        The padding takes the vector's first number. It then drifts as a weight does, and nothing reads it.
        """
        index = torch.zeros(len(self.weights), dtype=torch.int32)
        places = accumulate(self.sizes, initial=0)
        for member, start, place in zip(self.members.values(), starts, places, strict=False):
            index[place : place + member.numel()] = torch.arange(start, start + member.numel())
        return index.to(self.weights.device)

    def advance_average(self, share: Tensor | float) -> None:
        """Move the average by this share of the way to the weights."""
        assert self.average is not None
        self.average.lerp_(self.weights, share)

    @classmethod
    def step_on_device(cls, gradients: Mapping[Self, Tensor], lr: Tensor, running: Tensor) -> None:
        """Update the weights and the moments of some groups, without reading any number on the host.

        Args:
            gradients: That of each group, laid out as its `weights`, and finite.
            running: Whether to take the step. If it is false, nothing changes.
        """
        raise NotImplementedError

    def step_on_cpu(self, grads: Sequence[Tensor], lr: Tensor) -> None:
        """Take a step in the way that suits a CPU, from a flat gradient for each member."""
        raise NotImplementedError

    def moments(self) -> dict[str, dict[str, Tensor]]:
        """Return views of the rule's memory of each member, under the names that checkpoints have."""
        raise NotImplementedError


class EMA:
    """An exponential moving average of the weights, which each step of the optimiser advances.

    It starts from the first weights, with no correction for them, as in DeePMD-kit.
    """

    def __init__(self, groups: Sequence[WeightGroup]) -> None:
        """Give each of these groups an average."""
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._averages: dict[str, Tensor] = {}
        for group in groups:
            group.average = group.weights.clone()
            self._pairs.append((group.weights, group.average))
            self._averages.update(zip(group.members, group.views(group.average), strict=True))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the models the averages in place of their weights, for the length of a block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take up saved averages. A weight that had none starts from its present value."""
        for name in self._averages.keys() & state.keys():
            self._averages[name].copy_(state[name])

    def _swap(self) -> None:
        """Exchange the values and not the tensors, since CUDA graphs hold the addresses of the weights."""
        for weights, average in self._pairs:
            held = weights.clone()
            weights.copy_(average)
            average.copy_(held)
