"""Sparing a compilation the work of Python and SymPy that does not change its result."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar
from unittest import mock

import sympy
from torch._inductor.codegen.cpp import stride_at_vec_range  # type: ignore[attr-defined]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The collector looks at new objects once there are this many. Its usual 700 cost a tenth of the time.
_NEW_OBJECTS = 200_000
# A frame of this many words gets a block of the stack that is twice as large.
_FRAME_WORDS = 2**17


def with_less_overhead(compiler: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Speed up a function that traces or compiles.

    CPython keeps its frames in blocks of 16 kB, and gives a block back to the system as soon as it is left.
    In torch's deep stacks, many calls cross into a new block, and those system calls take a fifth of the
    time. So the function runs below a very large frame, whose block has room for all later ones.
    """

    @wraps(compiler)
    def run(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with _rare_collections(), _strides_by_expansion():
            return compiler(*arguments, **named)

    run.__code__ = run.__code__.replace(co_stacksize=_FRAME_WORDS)  # type: ignore[attr-defined]
    return run


@contextmanager
def _rare_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _strides_by_expansion() -> AbstractContextManager[Any]:
    """Find the stride of an index by multiplying it out, where Inductor tries all of SymPy's rules.

    Only that module is changed. Others rely on `simplify` to cancel fractions.
    """
    module = sys.modules[stride_at_vec_range.__module__]
    return mock.patch.object(module, "sympy", SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand}))
