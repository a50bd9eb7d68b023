"""What all commands share: the log, errors without tracebacks, and the reading of a training input."""

import atexit
import functools
import gc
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
    from dptrain.config.model import ModelConfig

log = logging.getLogger("dptrain")

PATH = click.Path(path_type=Path)

_LEVEL_NAMES = ("ERROR", "WARNING", "INFO", "DEBUG")
# As in DeePMD-kit, a level is given by its name or by its number.
_LEVELS = {name: name for name in _LEVEL_NAMES} | {
    str(index): name for index, name in enumerate(_LEVEL_NAMES)
}


class _Formatter(logging.Formatter):
    """Starts warnings and errors with their level, and leaves other lines bare."""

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
        # What a progress bar already shows goes only to the log file.
        console.addFilter(lambda record: not getattr(record, "in_bar", False))
        log.handlers = []
        log.propagate = False
        log.setLevel(_LEVELS[log_level])
        _add_handler(console)
        try:
            if log_path is not None:
                log_path.parent.mkdir(parents=True, exist_ok=True)
                _add_handler(logging.FileHandler(log_path, encoding="utf-8"))
            command(**options)
        except (UserError, OSError) as error:
            log.error(message_of(error), exc_info=log.isEnabledFor(logging.DEBUG))
            sys.exit(1)
        except StoppedError as stop:
            log.warning(stop)
            sys.exit(stop.status)

    return run


def read_plan(path: Path, *, pretrain_script: bool = False) -> "tuple[Plan, list[str]]":
    """Check an input, and return it with the notes on it. Only frozen models in it make this import torch."""
    from dptrain.config.load import load_plan

    def read_frozen(file: str) -> "ModelConfig":
        from dptrain.formats.any_model import read_model

        return read_model(Path(file)).model.config

    return load_plan(path, pretrain_script=pretrain_script, read_frozen=read_frozen)


def read_training_input(path: Path, job: Job, *, pretrain_script: bool = False) -> "Plan":
    """Check an input and, only then, import torch, set its threads and place its compile cache."""
    if job.rank > 0 and not log.isEnabledFor(logging.DEBUG):
        log.setLevel(logging.ERROR)  # the first process speaks for all
    plan, notes = read_plan(path, pretrain_script=pretrain_script)
    for note in notes:
        log.info(f"{note}.")

    from dptrain.compile.options import use_lasting_cache

    prepare_host(job)
    cache = use_lasting_cache()
    log.debug(f"The compile cache is {cache}.")
    return plan


def prepare_host(job: Job) -> None:
    """Import torch, and set up its threads and its memory for a process that is dptrain's alone."""
    from dptrain.model.device import keep_freed_memory, limit_threads
    from dptrain.threads import sleep_when_crowded

    limit_threads(job.cores())
    sleep_when_crowded()
    keep_freed_memory()
    atexit.register(gc.freeze)  # Python would end with half a second of collecting torch's modules


def _add_handler(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
