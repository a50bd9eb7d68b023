"""The one protocol by which the parts of a run are saved and resumed."""

from collections.abc import Mapping
from typing import Any, Protocol


class Stateful(Protocol):
    """A part whose state goes into checkpoints. That is plain data and tensors, and most often a dict."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Parts:
    """Several parts that are saved as one, each under its name.

    A part that a state does not name stays as it was made. So a new run, and one from a checkpoint that is
    older than the part, need no entry for it.
    """

    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name])
