"""A compiled trainer of Deep Potential models."""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dptrain.deploy.predictor import Predictor, ValuePredictor


def load(
    path: str | PathLike[str], *, head: str | None = None, device: str | None = None, compile: bool = False
) -> "Predictor | ValuePredictor":
    """Open a frozen model, a package or a checkpoint for prediction.

    Args:
        head: The branch of a multi-task checkpoint.
        device: Such as "cpu" or "cuda:1". By default, CUDA where there is one; for a package, the kind
            that it was built for.
        compile: Compile the model first, which pays off over many calls. A package needs no compiling.
    """
    # Imported here so that the command line can check an input without waiting for torch.
    from dptrain.deploy.predictor import open_predictor

    return open_predictor(path, head=head, device=device, compiled=compile)
