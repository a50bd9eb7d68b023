"""The commands on model files: `freeze`, `convert`, `compress`, `change-bias` and `show`."""

import math
from pathlib import Path

import click
from click.core import ParameterSource

from dptrain.cli.common import PATH, logged, prepare_host
from dptrain.cli.options import DATAFILE, HEAD, LABEL_KEYS, SYSTEM, check_file, data_paths, model_suffix
from dptrain.errors import UserError
from dptrain.job import Job


@click.command()
@click.option(
    "-c",
    "--checkpoint",
    "--checkpoint-folder",
    type=PATH,
    default=".",
    help="A checkpoint, or a run's folder.",
)
@click.option(
    "-o", "--output", type=PATH, help="Ends in .dp (default), .pt2 (for LAMMPS and ASE), .pth or .pb."
)
@click.option(
    "--tabulate/--no-tabulate",
    default=None,
    help="Whether a faster table replaces the embedding nets in a .pt2. By default it does where it can.",
)
@click.option(
    "--cpu",
    metavar="LEVEL",
    help="Build a .pt2 for an older CPU: x86-64-v2, x86-64-v3 (AVX2) or x86-64-v4 (AVX-512).",
)
# DP-GEN passes this. `nlist` is DeePMD-kit's name for the inputs that every package takes.
@click.option("--lower-kind", type=click.Choice(["nlist"]), hidden=True, expose_value=False)
@HEAD
@logged
def freeze(
    checkpoint: Path, output: Path | None, tabulate: bool | None, cpu: str | None, head: str | None
) -> None:
    """Write a checkpoint's model as a file for testing and molecular dynamics."""
    from dptrain.deploy.freeze import freeze

    prepare_host(Job())
    if output is None or output.is_dir():
        output = Path(output or ".", "frozen_model")
    if not output.suffix:
        output = Path(f"{output}{model_suffix()}")
    freeze(checkpoint, output, head, tabulate=tabulate, cpu=cpu)


@click.command()
@click.argument("source", metavar="IN", type=PATH)
@click.argument("target", metavar="OUT", type=PATH)
@HEAD
@logged
def convert(source: Path, target: Path, head: str | None) -> None:
    """Convert any model file to .dp, to a .pt2 package, or to DeePMD-kit's .pth or .pb."""
    from dptrain.deploy.freeze import freeze

    prepare_host(Job())
    freeze(source, target, head)


@click.command()
@click.option("-i", "--input", "source", type=PATH, default="frozen_model", help="Any model file.")
@click.option(
    "-o", "--output", type=PATH, default="frozen_model_compressed", help="The .pth or .pt2 to write."
)
@click.option(
    "-s", "--step", type=click.FloatRange(0, min_open=True), default=0.01, help="The table's spacing."
)
@click.option(
    "-e",
    "--extrapolate",
    type=click.IntRange(1),
    default=5,
    help="A coarser table reaches this many times as far.",
)
@click.option(
    "-f", "--frequency", type=int, default=-1, help="Steps between checks for overflow; -1 for none."
)
@click.option(
    "-t",
    "--training-script",
    type=PATH,
    help="An input, for a model that does not record its shortest distance.",
)
@HEAD
@logged
def compress(
    source: Path,
    output: Path,
    step: float,
    extrapolate: int,
    frequency: int,
    training_script: Path | None,
    head: str | None,
) -> None:
    """Tabulate a model's embedding nets: in a .pth by `dp compress`, and in a .pt2 as freeze does."""
    if not math.isfinite(step):
        raise click.UsageError("--step must be a finite number.")
    if not output.suffix:
        output = Path(f"{output}{'.pt2' if model_suffix() == '.pt2' else '.pth'}")
    if output.suffix not in (".pth", ".pt2"):
        raise UserError(f"{output}: the name of a compressed model must end in .pth or .pt2.")
    check_file(output)
    if output.suffix == ".pt2":
        _compress_as_package(source, output, head)
        return
    options = [f"--step={step}", f"--extrapolate={extrapolate}", f"--frequency={frequency}"]
    if training_script is not None:
        options.append(f"--training-script={training_script.resolve(strict=True)}")

    from dptrain.deploy.freeze import compress

    compress(source, output, options, head)


def _compress_as_package(source: Path, output: Path, head: str | None) -> None:
    """Freeze a package with a table, and refuse the options that describe DeePMD-kit's table."""
    context = click.get_current_context()
    for name in ("step", "extrapolate", "frequency", "training_script"):
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} is for a .pth. The table of a .pt2 chooses its own size.")

    from dptrain.deploy.freeze import freeze
    from dptrain.formats.any_model import locate_model

    prepare_host(Job())
    freeze(locate_model(source, ".pt2"), output, head, tabulate=True)


def _parse_energies(text: str) -> list[float]:
    try:
        values = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise click.UsageError(f"-b takes one number for each type, not {text}.") from None
    if not all(map(math.isfinite, values)):
        raise click.UsageError("The energies after -b must be finite.")
    return values


class _ChangeBiasCommand(click.Command):
    """Joins the numbers after `--bias-value` into one argument.

    click has no option with any number of values, and would take a negative one for an option.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_a_value = len(words) >= 2 and words[-2] in ("-b", "--bias-value")
            is_number = word.lstrip("+-.")[:1].isdigit()
            if follows_a_value and is_number:
                words[-1] += f" {word}"
            else:
                words.append(word)
        return super().parse_args(ctx, words)


@click.command("change-bias", cls=_ChangeBiasCommand)
@click.argument("model", type=PATH)
@SYSTEM
@DATAFILE
@click.option(
    "-b", "--bias-value", metavar="ENERGY...", help="The bias of each type in eV, in place of data."
)
@click.option(
    "-n", "--numb-batch", type=click.IntRange(0), default=0, help="Frames of each system; 0 for all."
)
@click.option(
    "-m",
    "--mode",
    type=click.Choice(["change", "set"]),
    help="Fit to what the model misses (change, the default), or to the energies themselves.",
)
@click.option("-o", "--output", type=PATH, help="The file to write (default: NAME_updated).")
@LABEL_KEYS
@HEAD
@logged
def change_bias(
    model: Path,
    system: str | None,
    datafile: Path | None,
    bias_value: str | None,
    numb_batch: int,
    mode: str | None,
    output: Path | None,
    label_keys: dict[str, str],
    head: str | None,
) -> None:
    """Write a copy of MODEL in which the energy of each type suits other data."""
    values = None if bias_value is None else _parse_energies(bias_value)
    asks_for_fit = system or datafile or numb_batch or label_keys or mode == "change"
    if values is not None and asks_for_fit:
        raise click.UsageError(
            "--bias-value sets the bias, and takes no data, --numb-batch or --mode change."
        )
    paths = data_paths(system, datafile)
    if output is not None:
        check_file(output)

    from dptrain.data.find import find_systems
    from dptrain.data.system import Needs
    from dptrain.deploy.bias import BiasChange

    change = BiasChange(model, head, output)
    if values is None:
        systems = find_systems(paths, Needs.of(change.model.config), None, label_keys)
        change.fit(systems, numb_batch, residual=mode != "set")
    else:
        change.set(values)
    change.write()


@click.command()
@click.argument("model", type=PATH)
@HEAD
@logged
def show(model: Path, head: str | None) -> None:
    """Describe MODEL, and print the input that would build it."""
    from dptrain.formats.any_model import NoHeadError, identify
    from dptrain.formats.stored import describe_model

    file = identify(model)
    try:
        click.echo("\n".join(describe_model(file.path, file.read(head))))
    except NoHeadError as error:
        click.echo(error)  # it lists the branches, which is what there is to show
