"""The command `probe`."""

import math
import sys
from pathlib import Path

import click

from dptrain.cli.common import PATH, logged
from dptrain.cli.options import COMPILE, DATAFILE, HEAD, LABEL_KEYS, check_folder, data_paths, open_model
from dptrain.errors import UserError

# The exit status if the model fails. It differs from that of an error, after which nothing is known.
_FAILED = 3


@click.command()
@click.argument("model", type=PATH, default="frozen_model")
@click.option("-s", "--system", help="A folder, file or glob of frames, such as the training data.")
@DATAFILE
@click.option("-o", "--output", type=PATH, default="probe", show_default=True, help="The folder to write to.")
@click.option(
    "--frames",
    type=click.IntRange(1, 1000),
    default=4,
    show_default=True,
    help="How many typical frames are scaled, and start a run of dynamics.",
)
@click.option(
    "--md-time",
    type=click.FloatRange(0, 10_000),
    default=1.0,
    show_default=True,
    metavar="PS",
    help="The length of each run in picoseconds; 0 for none.",
)
@click.option(
    "--temperature",
    type=click.FloatRange(1, 100_000),
    metavar="K",
    help="That of the runs (default: 1.5 times each frame's own, from 600 to 5,000 K).",
)
@COMPILE
@LABEL_KEYS
@HEAD
@logged
def probe(
    model: Path,
    system: str | None,
    datafile: Path | None,
    output: Path,
    frames: int,
    md_time: float,
    temperature: float | None,
    compiled: bool,
    label_keys: dict[str, str],
    head: str | None,
) -> None:
    """Look for holes in MODEL: in dimers, under compression, in crystals and in hot dynamics."""
    if math.isnan(md_time + (temperature or 0)):
        raise click.UsageError("--md-time and --temperature must be numbers.")
    has_data = system is not None or datafile is not None
    if not has_data and (temperature is not None or label_keys):
        raise click.UsageError("--temperature and --label-key need frames. Name them with --system.")
    paths = data_paths(system, datafile) if has_data else []
    check_folder(output)

    from dptrain.data.find import find_systems
    from dptrain.probe.report import REPORT, ProbeOptions, probe_model

    if output.exists() and any(output.iterdir()) and not (output / REPORT).exists():
        raise UserError(f"{output} holds other files than those of a probe. Name another folder with -o.")
    opened = open_model(model, head, compiled)
    predictor = opened.of_energy()
    systems = find_systems(paths, opened.needs, None, label_keys) if has_data else []
    if (
        probe_model(predictor, str(opened.path), systems, ProbeOptions(frames, md_time, temperature), output)
        == "fail"
    ):
        sys.exit(_FAILED)
