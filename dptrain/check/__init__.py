"""`dptrain check`: reading every frame of an input's data, to report all that training would refuse."""

from dptrain.check.problems import check

__all__ = ["check"]
