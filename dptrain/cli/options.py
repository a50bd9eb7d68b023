"""The options that several commands share, what they open, and checks of where results go.

Like every module of the command line, it imports slow modules only inside functions, so that `--help` and
the refusal of a wrong option come at once.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from dptrain.cli.common import PATH, prepare_host
from dptrain.errors import UserError
from dptrain.job import Job

if TYPE_CHECKING:
    from dptrain.config.data import DataConfig
    from dptrain.data.system import Needs
    from dptrain.deploy.predictor import Predictor, ValuePredictor

_PICTURE_SUFFIXES = (".png", ".pdf", ".svg")
# The seconds in each unit of a length of time.
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_seconds(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    """Read a length of time, such as the value of --max-time.

    "90" and "12:30" are refused, since they are minutes to Slurm and something else to PBS or to most people.
    """
    if value is None:
        return None
    if plain := re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]*)?) *([smhd])", value.strip()):
        seconds = float(plain[1]) * _UNITS[plain[2]]
    elif clock := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-9]{1,2}):([0-9]{1,2})", value.strip()):
        seconds = sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), _UNITS.values(), strict=True)
        )
    else:
        raise click.BadParameter(
            "give a number with s, m, h or d, such as 90m, or [DAYS-]HOURS:MINUTES:SECONDS."
        )
    return min(seconds, 1000 * _UNITS["d"])


def _parse_label_keys(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    """Return the key of each label, from values of the form LABEL=KEY."""
    if not values:
        return {}

    from dptrain.config.data import KEYED_LABELS

    keys = {label: key for label, _, key in (value.partition("=") for value in values)}
    is_repeated = len(keys) < len(values) or keys.keys() >= {"virial", "stress"}
    is_malformed = not keys.keys() <= set(KEYED_LABELS) or not all(keys.values())
    if is_repeated or is_malformed:
        raise click.BadParameter(
            f"give LABEL=KEY, once each for any of {', '.join(KEYED_LABELS)}, "
            "but not for both virial and stress."
        )
    return keys


MODEL = click.option(
    "-m", "--model", type=PATH, default="frozen_model", help="A frozen model or a checkpoint."
)
SYSTEM = click.option("-s", "--system", help="A folder, file or glob of data (default: this folder).")
DATAFILE = click.option("-f", "--datafile", type=PATH, help="A file that lists one system on each line.")
COMPILE = click.option("--compile", "compiled", is_flag=True, help="Compile the model first.")
HEAD = click.option("--head", "--model-branch", help="The branch of a multi-task checkpoint.")
LABEL_KEYS = click.option(
    "--label-key",
    "label_keys",
    multiple=True,
    callback=_parse_label_keys,
    metavar="LABEL=KEY",
    help="Where XYZ, .traj and VASP files hold a label, such as energy=REF_energy.",
)


def _parse_one_or_by_path(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> str | dict[str, str] | None:
    """Return one value for all the data, or a table from values of the form PATH=VALUE."""
    if not values:
        return None
    if len(values) == 1 and "=" not in values[0]:
        return values[0]
    # The split is at the last sign, since a path may hold one too.
    by_path = {path: value for path, _, value in (text.rpartition("=") for text in values)}
    if "" in by_path or len(by_path) < len(values):
        raise click.BadParameter("give one value for all the data, or PATH=VALUE once for each path.")
    return by_path


def virial_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that stand for an input's `stress_unit`, `virial_sign` and `shear_order`."""
    option = partial(click.option, multiple=True, callback=_parse_one_or_by_path)
    options = [
        option(
            "--stress-unit", metavar="[PATH=]UNIT", help="That of XYZ and .traj files, such as kbar or GPa."
        ),
        option(
            "--virial-sign", metavar="[PATH=]SIGN", help="opposite turns the sign of stresses and virials."
        ),
        option(
            "--shear-order", metavar="[PATH=]ORDER", help='The shear terms as stored, such as "xy yz xz".'
        ),
    ]
    for add_option in reversed(options):
        command = add_option(command)
    return command


def data_section(
    paths: Sequence[str], label_keys: dict[str, str], **virial_flags: str | dict[str, str] | None
) -> "DataConfig":
    """Return the data section of an input that says what these arguments and flags say."""
    from pydantic import ValidationError

    from dptrain.config.data import DataConfig

    if not paths:
        raise UserError("The list of systems is empty. Give at least one folder or file of data.")
    try:
        return DataConfig.model_validate({"systems": list(paths), "label_keys": label_keys, **virial_flags})
    except ValidationError as error:
        first = error.errors()[0]
        # The rest of the message describes the table of an input, which a flag spells otherwise.
        reason = first["msg"].removeprefix("Value error, ").partition("; or a table")[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise click.UsageError(f"{flag} {reason}.") from None


def model_suffix() -> str:
    """Return the suffix of a model named without one. It follows `--pt` or `--pt-expt`, as DP-GEN expects."""
    main_options = click.get_current_context().find_root().params
    if main_options.get("pt_expt") or main_options.get("backend") in ("pt-expt", "pytorch-exportable"):
        return ".pt2"
    return ".pth" if main_options.get("pt") or main_options.get("backend") else ".dp"


class OpenedModel(NamedTuple):
    """A model that is ready to evaluate, what it asks of data, and the file that it came from."""

    predictor: "Predictor | ValuePredictor"
    needs: "Needs"
    path: Path

    def of_energy(self) -> "Predictor":
        """Return the predictor, for a command that works only with energies and forces."""
        from dptrain.deploy.predictor import require_energy

        return require_energy(self.predictor, self.path, click.get_current_context().info_name or "this")


def open_model(path: Path, head: str | None, compiled: bool = False) -> OpenedModel:
    """Open the model that `--model` names, which may lack its suffix or be a run's folder."""
    from dptrain.data.system import Needs
    from dptrain.deploy.predictor import open_predictor
    from dptrain.formats.any_model import locate_model

    prepare_host(Job())
    path = locate_model(path, model_suffix())
    predictor = open_predictor(path, head=head, compiled=compiled)
    return OpenedModel(predictor, Needs.of(predictor.config), path)


def data_paths(system: str | None, datafile: Path | None) -> list[str]:
    """Return the data that `--system` or `--datafile` names, or else the current folder."""
    if datafile is None:
        return [system or "."]
    if system is not None:
        raise click.UsageError("Give either --system or --datafile.")
    lines = datafile.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip()]


def check_file(path: Path) -> None:
    """Refuse now a file that could not be written once the work is done."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise UserError(f"{path} is a folder, a link or a device. Name a file to write.")
    check_folder(path.parent)


def check_folder(path: Path) -> None:
    """Refuse now a folder that could not be made or written to once the work is done."""
    path = path.absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"{nearest} is not a folder that you can write to. Put the output elsewhere.")


def check_picture(path: Path) -> None:
    """Refuse now a picture that could not be drawn once the work is done."""
    if path.suffix.lower() not in _PICTURE_SUFFIXES:
        raise UserError(f"{path}: the suffix picks the picture's format, and must be .png, .pdf or .svg.")
    if find_spec("matplotlib") is None:
        raise UserError(f"Drawing {path} needs matplotlib: pip install matplotlib")
    check_file(path)
