"""`dptrain model-devi`"""

import math
from dataclasses import replace
from pathlib import Path

import click

from dptrain.cli.common import HEAD, LABEL_KEYS, PATH, log, logged
from dptrain.cli.options import COMPILE, SYSTEM, check_file, open_model
from dptrain.errors import UserError


def _level(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("give a finite number that is not negative.")
    return value


@click.command("model-devi")
@click.option(
    "-m",
    "--models",
    type=PATH,
    multiple=True,
    metavar="MODEL...",
    help="Frozen models or checkpoints (default: graph.000 to graph.003).",
)
@click.argument("more_models", metavar="", type=PATH, nargs=-1)  # no option takes any number of values
@SYSTEM
@click.option("-o", "--output", type=PATH, default="model_devi.out", show_default=True, help="The table.")
@click.option("-f", "--frequency", type=click.IntRange(1), default=1, help="MD steps between frames.")
@click.option(
    "--real_error", "--real-error", is_flag=True, help="Measure from the labels, not the models' mean."
)
@click.option("--atomic", is_flag=True, help="Add each atom's force deviation.")
@click.option("--relative", type=float, callback=_level, help="Divide force deviations by |force| plus this.")
@click.option(
    "--relative_v", "--relative-v", type=float, callback=_level, help="The same for the virial per atom."
)
@COMPILE
@LABEL_KEYS
@HEAD
@logged
def model_devi(
    models: tuple[Path, ...],
    more_models: tuple[Path, ...],
    system: str | None,
    output: Path,
    frequency: int,
    real_error: bool,
    atomic: bool,
    relative: float | None,
    relative_v: float | None,
    compiled: bool,
    label_keys: dict[str, str],
    head: str | None,
) -> None:
    """Write how far several models disagree on each frame."""
    if more_models and not models:
        raise click.UsageError(f"Got an unexpected argument ({more_models[0]}). Name the models after -m.")
    paths = [*models, *more_models] or [Path(f"graph.{number:03}") for number in range(4)]
    if len(paths) < 2 and not real_error:
        raise click.UsageError("One model cannot disagree with itself. Give two or more, or --real_error.")
    check_file(output)

    from dptrain.data.find import check_fit, open_sources, systems_for
    from dptrain.deploy.deviation import Measure, common_needs, write_deviations

    predictors, needs, files = zip(*(open_model(path, head, compiled) for path in paths), strict=True)
    if output.exists() and any(map(output.samefile, files)):
        raise UserError(f"-o is {output}, which is one of the models. Name another file.")
    if len({file.resolve() for file in files}) < len(files):
        log.warning("A model is given twice, which makes the deviations too small.")
    wanted = replace(common_needs(needs, files), labels=real_error)
    # Unlike other commands, this one leaves the values of a frame unchecked until it gets there.
    sources = open_sources([system or "."], wanted, None, label_keys, keep_unreadable=True)
    systems = systems_for(sources, wanted)
    check_fit(systems)
    if any(Path(each.source.name).resolve() == output.resolve() for each in systems):
        raise UserError(f"-o is {output}, which is the data. Name another file.")
    measure = Measure(real_error, relative, relative_v)
    write_deviations(predictors, systems, output, measure, frequency=frequency, atomic=atomic)
