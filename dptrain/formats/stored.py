"""A model together with what its file says about it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.overrides import TorchFunctionMode

from dptrain.errors import UserError
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.potential import Potential

THIS_PROGRAM = f"dptrain {version('dptrain')}"


@dataclass(frozen=True)
class StoredModel:
    """A model on the CPU.

    Attributes:
        survey: Of its training data, as far as known.
        maker: The program that trained it, with its version.
        steps: How many steps it was trained for, if known.
    """

    model: Potential
    survey: NeighborStats
    maker: str
    steps: int | None


_FACTS = TypeAdapter(tuple[NeighborStats, str, int | None])


def stored_model(model: Potential, survey: dict[str, Any], maker: Any, steps: Any) -> StoredModel:
    """From what a file says. Raises `ValueError` if that is of the wrong kind."""
    return StoredModel(model, *_FACTS.validate_python((survey, maker, steps)))


# A smaller excess is left to the comparison of shapes, which names the array.
_SLACK = 100_000


class WeightLimit(TorchFunctionMode):
    """Within it, building models fails before they take more numbers than `n_bytes`, the file's size.

    Counting them on torch's meta device would take a second for its imports.
    """

    def __init__(self, name: object, n_bytes: int) -> None:
        super().__init__()
        self._name, self._n_bytes, self._taken = name, n_bytes, 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if args and func in (torch.randn, torch.zeros, torch.ones, torch.empty, torch.full):
            self._taken += math.prod(args[0] if isinstance(args[0], Sequence) else args)
            if self._taken > self._n_bytes + _SLACK:
                raise UserError(
                    f"{self._name} is damaged: its options call for {self._taken:,} weights or more, and it "
                    f"has only {self._n_bytes:,} bytes. Copy or write it again."
                )
        return func(*args, **(kwargs or {}))
