"""Marks that say what a key means to the rest of the program.

A mark stands on the field of its key, as in `seed: Annotated[Seed | None, InitOnly, Untraced]`. It must be in
the outermost `Annotated`, and not inside a union. A mark on a section holds for all the keys in it.

A key without marks gets the safe treatment. It cannot change once a model has weights or a run has begun, and
in a model each of its values gets a compiled program of its own.
"""


class Mark:
    """The base of all marks. The classes themselves are the marks; they have no instances."""


class InitOnly(Mark):
    """A key of the model that acts only when the model is first made.

    An input may differ from a stored model in it. The stored value then stays, and the log says so.
    """


class Changeable(Mark):
    """A key of the model that follows the input under `--restart`, `--init-model` and `--finetune`."""


class FreeOnInitModel(Mark):
    """A key of the model that follows the input when `--init-model` gives the weights."""


class FreeOnFinetune(Mark):
    """A key of the model that follows the input under `--finetune`.

    It goes with the data, and is no part of the architecture.
    """


class FreeOnResume(Mark):
    """A key outside the model that may change between the jobs of one run, without `--restart`."""


class Untraced(Mark):
    """A key of the model that reaches a compiled program only through the values of its inputs.

    Models that differ only in such keys share one program. The tasks of a run often do.
    """


class PerTask(Mark):
    """A key of `training` that a multi-task input gives for each task, in `data_dict`."""


class ComparedWhole(Mark):
    """A table of values whose change is reported in one line, and not in a line for each entry."""
