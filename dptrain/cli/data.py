"""The commands that look at data: `check`, `init`, `pack` and `neighbor-stat`."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dptrain.cli.common import PATH, log, logged, read_plan
from dptrain.cli.options import LABEL_KEYS, data_section, parse_seconds, virial_options
from dptrain.errors import UserError
from dptrain.files import replacing

if TYPE_CHECKING:
    from dptrain.config.recipe import Purpose

_LONGEST_RUN_DAYS = 365
_TYPE_MAP = click.option(
    "-t", "--type-map", default="", help="Names for types that the data only numbers, such as O,H."
)


@click.command()
@click.argument("input_path", metavar="INPUT", type=PATH)
@logged
def check(input_path: Path) -> None:
    """Read all the data of INPUT, report every problem, and summarise it."""
    plan, notes = read_plan(input_path)
    for note in notes:
        log.info(f"{note}.")

    from dptrain.check import check

    for line in check(plan):
        click.echo(line)


@click.command()
@click.argument("paths", metavar="DATA...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, default="input.yaml", show_default=True, help="The file to write.")
@click.option(
    "--valid",
    "validation_paths",
    multiple=True,
    metavar="DATA",
    help="Data to validate on, in place of held-out frames; once for each path.",
)
@click.option(
    "--time",
    "seconds",
    callback=parse_seconds,
    metavar="TIME",
    help="How long the training is to take, such as 20m or 2h (default: steps that suit the data).",
)
@click.option(
    "--for",
    "purpose",
    type=click.Choice(["speed", "accuracy", "deepmd"]),
    help="Fast MD, the least error, or a model for a .pth (default: a balance of the first two).",
)
@_TYPE_MAP
@click.option("--no-forces", is_flag=True, help="Write an input that does not train on forces.")
@LABEL_KEYS
@virial_options
@logged
def init(
    paths: tuple[str, ...],
    output: Path,
    validation_paths: tuple[str, ...],
    seconds: float | None,
    purpose: "Purpose | None",
    type_map: str,
    no_forces: bool,
    **data_flags: Any,
) -> None:
    """Look at folders, files or globs of labelled data, and write an input that trains on them."""
    if output.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{output}: the input has comments, so its name must end in .yaml or .yml.")
    if output.exists():
        raise UserError(f"{output} exists. Remove it, or name another file with -o.")
    if seconds is not None and not 1 <= seconds <= _LONGEST_RUN_DAYS * 86400:
        raise click.UsageError(f"--time must be from 1s to {_LONGEST_RUN_DAYS}d.")

    from dptrain.config.recipe import Recipe
    from dptrain.data.outline import outline

    section = data_section(paths, **data_flags)
    data = outline(section, _type_names([type_map]), validation_paths, forces=not no_forces)
    recipe = Recipe(data, purpose, None if seconds is None else seconds / 60)
    with replacing(output) as scratch:
        scratch.write_text(recipe.text(), encoding="utf-8")
    if purpose != "deepmd" and not recipe.has_core:
        log.warning(
            "The model gets no repulsive core, since that needs the symbols of elements as its types."
        )
    for name in data.unused:
        advice = (
            "DPA3, DPA4 and DPA4C take it, with add_chg_spin_ebd"
            if name == "charge_spin"
            else "other frames lack it"
        )
        log.warning(f"The data has {name}, which this input does not use: {advice}.")
    length = f"{recipe.n_steps} steps" if recipe.minutes is None else f"{recipe.minutes:g} minutes"
    log.info(
        f"Wrote {output}: {length} on {data.n_frames} frames of {', '.join(data.elements)}. "
        f"From this folder, run:\n  dptrain train {shlex.quote(str(output))}"
    )


@click.command()
@click.argument("paths", metavar="DATA...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The file to write, such as train.hdf5.")
@_TYPE_MAP
@LABEL_KEYS
@logged
def pack(paths: tuple[str, ...], output: Path, type_map: str, label_keys: dict[str, str]) -> None:
    """Copy folders, files or globs of any format into one HDF5 file that opens at once."""
    from dptrain.data.pack import pack

    n_systems, n_frames = pack(paths, output, _type_names([type_map]), label_keys)
    log.info(f"Packed {n_frames} frames of {n_systems} systems into {output}.")


@click.command("neighbor-stat")
@click.option(
    "-s", "--system", "path", default=".", help="A folder, file or glob of data (default: this folder)."
)
@click.option("-r", "--rcut", type=click.FloatRange(0, min_open=True), required=True, help="The cutoff in Å.")
@click.option("-t", "--type-map", metavar="NAME...", help="The types, such as O H (default: the data's).")
@click.argument("more_types", metavar="", nargs=-1)  # click has no option with any number of values
@click.option("--mixed-type", "--one-type", is_flag=True, help="Count neighbours of all types together.")
@LABEL_KEYS
@logged
def neighbor_stat(
    path: str,
    rcut: float,
    type_map: str | None,
    more_types: tuple[str, ...],
    mixed_type: bool,
    label_keys: dict[str, str],
) -> None:
    """Report the shortest distance and the most neighbours of any atom, over every frame."""
    if more_types and type_map is None:
        raise click.UsageError(f"Got an unexpected argument ({more_types[0]}). Name the data with --system.")
    if not math.isfinite(rcut):
        raise click.UsageError("--rcut must be a finite number.")

    from dptrain.config.descriptors import ListRequest
    from dptrain.data.datasets import elements_of
    from dptrain.data.find import open_sources, systems_for
    from dptrain.data.system import Needs
    from dptrain.graph.neighbor_stats import NeighborStats

    sources = open_sources([path], Needs([]), None, label_keys)
    names = _type_names([type_map or "", *more_types])
    if not names and not any(source.elements for source in sources):
        highest_type = max(max(source.examples(), default=0) for source in sources)
        names = [str(kind) for kind in range(1 + highest_type)]
    names = names or elements_of(sources, "Give the names of its types with --type-map.")
    lists = {"sel": ListRequest(rcut, "auto", per_type=not mixed_type)}
    stats = NeighborStats()
    for system in systems_for(sources, Needs(names)):
        for frame in system.all_frames():
            stats.add(frame.structure, lists, len(names))
    log.info(f"type_map: {' '.join(names)}")
    shortest = f"over {rcut:f}" if stats.shortest is None else f"{stats.shortest:f}"
    log.info(f"min_nbor_dist: {shortest}")
    log.info(f"max_nbor_size: [{' '.join(map(str, stats.largest['sel']))}]")


def _type_names(words: list[str]) -> list[str]:
    """Return the names in the words of `--type-map`, which spaces or commas separate."""
    names = " ".join(words).replace(",", " ").split()
    if len(set(names)) < len(names):
        raise click.UsageError("--type-map should name each type once.")
    return names
