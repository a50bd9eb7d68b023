"""What all commands share: the log, and errors without tracebacks."""

import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dptrain.errors import StoppedError, UserError, message_of
from dptrain.job import Job

if TYPE_CHECKING:
    from dptrain.config.input import Plan

PATH = click.Path(path_type=Path)
HEAD = click.option("--head", "--model-branch", help="The branch of a multi-task checkpoint.")

_LEVELS = {"ERROR": "ERROR", "WARNING": "WARNING", "INFO": "INFO", "DEBUG": "DEBUG"}
_LEVELS |= {str(number): name for number, name in enumerate(_LEVELS)}

log = logging.getLogger("dptrain")


def _label_keys(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    keys = {label: key for label, _, key in (value.partition("=") for value in values)}
    if values:
        from dptrain.config.data import KEYED_LABELS

        once = len(keys) == len(values) and not keys.keys() >= {"virial", "stress"}
        if not (once and keys.keys() <= set(KEYED_LABELS) and all(keys.values())):
            raise click.BadParameter("give LABEL=KEY, once each for energy, force, and virial or stress.")
    return keys


LABEL_KEYS = click.option(
    "--label-key",
    "label_keys",
    multiple=True,
    callback=_label_keys,
    metavar="LABEL=KEY",
    help="Where XYZ, .traj and VASP files hold a label, such as energy=REF_energy.",
)


def names_of_types(words: list[str]) -> list[str]:
    """The names of `--type-map`, which spaces or commas separate."""
    names = " ".join(words).replace(",", " ").split()
    if len(set(names)) < len(names):
        raise click.UsageError("--type-map should name each type once.")
    return names


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)


def logged(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command DeePMD-kit's log options, and end it with a message on an error of the user's."""

    @click.option(
        "-v",
        "--log-level",
        type=click.Choice(list(_LEVELS), case_sensitive=False),
        default="INFO",
        metavar="LEVEL",
        help="ERROR, WARNING, INFO or DEBUG, or 0 to 3.",
    )
    @click.option("-l", "--log-path", type=PATH, help="Also append the log to this file.")
    @functools.wraps(command)
    def run(log_level: str, log_path: Path | None, **options: Any) -> None:
        console = logging.StreamHandler()
        console.addFilter(lambda record: not getattr(record, "in_bar", False))
        log.handlers, log.propagate = [], False
        log.setLevel(_LEVELS[log_level])
        _attach(console)
        try:
            if log_path is not None:
                log_path.parent.mkdir(parents=True, exist_ok=True)
                _attach(logging.FileHandler(log_path, encoding="utf-8"))
            command(**options)
        except (UserError, OSError) as error:
            log.error(message_of(error), exc_info=log.isEnabledFor(logging.DEBUG))
            sys.exit(1)
        except StoppedError as stop:
            log.warning(stop)
            sys.exit(stop.status)

    return run


def read_training_input(path: Path, job: Job, *, pretrain_script: bool = False) -> "Plan":
    """Check an input and, only then, import torch, set its threads and place its compile cache."""
    from dptrain.config.load import load_plan

    if job.rank > 0 and not log.isEnabledFor(logging.DEBUG):
        log.setLevel(logging.ERROR)  # the first process speaks for all
    plan, notes = load_plan(path, pretrain_script=pretrain_script)
    for note in notes:
        log.info(f"{note}.")

    from dptrain.compile.options import use_lasting_cache
    from dptrain.model.device import limit_threads

    limit_threads(job.cores())
    cache = use_lasting_cache()
    log.debug(f"The compile cache is {cache}.")
    return plan


def _attach(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
