"""A model together with what its file says about it."""

from dataclasses import dataclass
from importlib.metadata import version

from dptrain.graph.survey import Survey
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
    survey: Survey
    maker: str
    steps: int | None
