"""A model together with what its file says about it, whatever the file's format.

This module also describes such a model for `dptrain show`, and guards the building of one from a file.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.overrides import TorchFunctionMode

from dptrain.errors import UserError
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.model.potential import Potential
from dptrain.version import __version__

THIS_PROGRAM = f"dptrain {__version__}"

_METADATA = TypeAdapter(tuple[NeighborStats, str, int | None])
_TENSOR_FACTORIES = (torch.randn, torch.zeros, torch.ones, torch.empty, torch.full)
# The numbers that `WeightLimit` allows beyond a file's size. A smaller excess is left to the comparison of
# shapes, which names the array.
_SLACK = 100_000


@dataclass(frozen=True)
class StoredModel:
    """A model as it is read from a file or written to one. It is read onto the CPU.

    Attributes:
        neighbor_stats: The neighbour statistics of its training data, as far as they are known.
        maker: The program that trained it, with its version.
        steps: How many steps it was trained for, if that is known.
    """

    model: Potential
    neighbor_stats: NeighborStats
    maker: str
    steps: int | None


def stored_model(model: Potential, neighbor_stats: dict[str, Any], maker: Any, steps: Any) -> StoredModel:
    """Make a `StoredModel` of values from a file. Raise `ValueError` if one is of the wrong kind."""
    return StoredModel(model, *_METADATA.validate_python((neighbor_stats, maker, steps)))


def describe_model(path: Path, stored: StoredModel) -> Iterator[str]:
    """Yield the text of `dptrain show`: the main facts of the model, and then the input that builds it."""
    model = stored.model
    config = model.config
    n_descriptor = sum(weight.numel() for weight in model.descriptor.parameters())
    n_fitting = sum(weight.numel() for weight in model.fitting.parameters())
    shares = f"{n_descriptor:,} in the descriptor, {n_fitting:,} in the fitting net"
    facts = {
        "file": str(path),
        "made by": stored.maker if stored.steps is None else f"{stored.maker}, in {stored.steps} steps",
        "elements": " ".join(config.type_map),
        "cutoff": f"{model.graph_spec.rcut:g} Å",
        "descriptor": f"{config.descriptor.type}, {config.descriptor.precision}",
        "parameters": f"{n_descriptor + n_fitting:,} ({shares})",
        "neighbours": "cut at sel" if model.graph_spec.truncate else "all are kept",
    }
    if (observable := config.fitting_net.observable) is not None:
        facts["gives"] = f"{observable.of_frame.key}, of shape {observable.of_frame.shape}"
    if model.core is not None:
        facts["core"] = "repulsive, where atoms come closer than in the training data"
    for name, fact in facts.items():
        yield f"{name:<12}{fact}"
    yield "The input that builds it:"
    yield json.dumps({"model": config.model_dump(mode="json")}, indent=2, ensure_ascii=False)


class WeightLimit(TorchFunctionMode):
    """A context in which building models fails before they have more weights than their file has bytes.

    A small file with damaged options could otherwise fill the memory. Building the model on torch's meta
    device first would count the weights too, but that device's first use imports much of torch's compiler:
    1.6 s with torch 2.13, where reading a small model takes 0.04 s.

    Args:
        name: Names the file in the message.
    """

    def __init__(self, name: object, n_bytes: int) -> None:
        super().__init__()
        self._name = name
        self._n_bytes = n_bytes
        self._n_weights = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if args and func in _TENSOR_FACTORIES:
            shape = args[0] if isinstance(args[0], Sequence) else args
            self._n_weights += math.prod(shape)
            if self._n_weights > self._n_bytes + _SLACK:
                raise UserError(
                    f"{self._name} is damaged: its options call for {self._n_weights:,} weights or more, and "
                    f"it has only {self._n_bytes:,} bytes. Copy or write it again."
                )
        return func(*args, **(kwargs or {}))
