"""Reporting faults in data: at once or all together, and with text from files kept short."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from dptrain.config.findings import shortened
from dptrain.errors import UserError

_MOST_LISTED = 10

OnFault = Callable[[UserError], None]
"""A function that takes a fault. If it returns, the caller goes on without whatever had the fault."""


def refuse(error: UserError) -> None:
    """Raise the fault. This is the `OnFault` of the commands that stop at the first one."""
    raise error


@contextmanager
def reporting(report: OnFault) -> Iterator[None]:
    """End the block at a `UserError`, and pass that to `report`."""
    try:
        yield
    except UserError as error:
        report(error)


def refuse_all(errors: list[UserError]) -> None:
    """Raise the faults of one system or frame as one error, with a line for each."""
    if errors:
        raise UserError("\n".join(map(str, errors)))


def cause(error: Exception) -> str:
    """Return a library's message, cut to fit into one line of ours."""
    return textwrap.shorten(str(error)[:1000], 200, placeholder=" …") or type(error).__name__


def listed(names: Iterable[str]) -> str:
    """Join names from a file, and shorten them, since they may be of any length."""
    return textwrap.shorten(", ".join(map(shortened, names)), 600, placeholder=" …")


def few_of(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    shown = list(items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        shown.append(f"and {len(items) - _MOST_LISTED:,} more")
    return separator.join(shown)


def changed_in_use(path: object) -> UserError:
    """Return the error for a file that changed after it was opened."""
    return UserError(f"{path} was cut short or rewritten after it was opened. Leave data unchanged in a run.")
