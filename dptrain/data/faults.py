"""Faults in data: raised at the first, or gathered so that one pass reports them all."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from dptrain.config.report import shortened
from dptrain.errors import UserError

Report = Callable[[UserError], None]
"""Takes a fault. If it returns, the caller goes on without whatever had the fault."""


def refuse(error: UserError) -> None:
    raise error


@contextmanager
def reporting(report: Report) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        report(error)


def refuse_all(errors: list[UserError]) -> None:
    """Raise the faults of one system or frame as one error, with a line for each."""
    if errors:
        raise UserError("\n".join(map(str, errors)))


def cause(error: Exception) -> str:
    """What a library said, as part of one line."""
    return textwrap.shorten(str(error)[:1000], 200, placeholder=" …") or type(error).__name__


def listed(names: Iterable[str]) -> str:
    """Names from a file, which may be anything."""
    return textwrap.shorten(", ".join(map(shortened, names)), 600, placeholder=" …")


def few_of(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first ten items, and count the rest."""
    rest = [f"and {len(items) - 10:,} more"] if len(items) > 10 else []
    return separator.join([*items[:10], *rest])


def changed_in_use(path: object) -> UserError:
    return UserError(f"{path} was cut short or rewritten after it was opened. Leave data unchanged in a run.")
