"""The commands that run models on structures: `predict`, `eval-desc` and `model-devi`."""

import math
import os
from dataclasses import replace
from pathlib import Path

import click

from dptrain.cli.common import PATH, log, logged
from dptrain.cli.options import (
    COMPILE,
    DATAFILE,
    HEAD,
    LABEL_KEYS,
    MODEL,
    SYSTEM,
    check_file,
    check_folder,
    data_paths,
    open_model,
)
from dptrain.errors import UserError

_XYZ_SUFFIXES = (".xyz", ".extxyz")
_PRECISIONS = {"native": None, "fp32": "float32", "fp64": "float64"}


@click.command()
@MODEL
@SYSTEM
@DATAFILE
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help="A new .xyz or .extxyz file, or a new folder for deepmd/npy.",
)
@click.option("-a", "--atomic", is_flag=True, help="Write each atom's energy and virial, or its value, too.")
@click.option("--descriptor", "--descriptors", is_flag=True, help="Write each atom's descriptor too.")
@COMPILE
@LABEL_KEYS
@HEAD
@logged
def predict(
    model: Path,
    system: str | None,
    datafile: Path | None,
    output: Path,
    atomic: bool,
    descriptor: bool,
    compiled: bool,
    label_keys: dict[str, str],
    head: str | None,
) -> None:
    """Label structures with a model's energies, forces and virials, or its values."""
    paths = data_paths(system, datafile)
    as_xyz = output.suffix.lower() in _XYZ_SUFFIXES
    names_a_format = output.suffix[1:2].isalpha()  # a folder may well be called data.000
    if names_a_format and not as_xyz:
        raise UserError(f"{output}: predict writes .xyz, .extxyz or, under a folder's name, deepmd/npy.")
    if os.path.lexists(output):
        raise UserError(f"{output} exists. Remove it, or name another with -o.")
    check_folder(output.parent)

    from dptrain.data.find import find_systems
    from dptrain.deploy.predict import label_systems
    from dptrain.deploy.workload import prepare_for

    predictor, needs, model = open_model(model, head)
    systems = find_systems(paths, replace(needs, labels=False), None, label_keys)
    prepare_for(predictor, model, systems, compiled=compiled)
    label_systems(predictor, str(model), systems, output, as_xyz=as_xyz, atomic=atomic, descriptor=descriptor)
    n_frames = sum(system.n_frames for system in systems)
    log.info(f"Wrote {n_frames} frames, model-labelled by {model}, to {output}.")


@click.command("eval-desc")
@MODEL
@SYSTEM
@DATAFILE
@click.option("-o", "--output", type=PATH, default="desc", show_default=True, help="The folder to write to.")
@click.option(
    "--dtype", type=click.Choice(list(_PRECISIONS)), default="native", help="native is the descriptor's own."
)
@LABEL_KEYS
@HEAD
@logged
def eval_desc(
    model: Path,
    system: str | None,
    datafile: Path | None,
    output: Path,
    dtype: str,
    label_keys: dict[str, str],
    head: str | None,
) -> None:
    """Write each system's descriptors as an array of (frames, atoms, channels)."""
    paths = data_paths(system, datafile)
    check_folder(output)

    from dptrain.data.find import find_systems
    from dptrain.deploy.descriptors import DescriptorPredictor, write_descriptors
    from dptrain.deploy.workload import tabulate_for

    predictor, needs, model = open_model(model, head)
    systems = find_systems(paths, replace(needs, labels=False), None, label_keys)
    describer = DescriptorPredictor(predictor)
    tabulate_for(describer, model, systems)
    write_descriptors(describer, systems, output, _PRECISIONS[dtype])


def _check_level(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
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
@click.option(
    "--relative", type=float, callback=_check_level, help="Divide force deviations by |force| plus this."
)
@click.option(
    "--relative_v",
    "--relative-v",
    type=float,
    callback=_check_level,
    help="The same for the virial per atom.",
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
    from dptrain.deploy.deviation import DeviationMeasure, common_needs, write_deviations
    from dptrain.deploy.workload import prepare_for

    opened = [open_model(path, head) for path in paths]
    predictors = [model.of_energy() for model in opened]
    files = [model.path for model in opened]
    if output.exists() and any(map(output.samefile, files)):
        raise UserError(f"-o is {output}, which is one of the models. Name another file.")
    if len({file.resolve() for file in files}) < len(files):
        log.warning("A model is given twice, which makes the deviations too small.")
    needs = replace(common_needs([model.needs for model in opened], files), labels=real_error)
    # Unlike other commands, this one leaves the values of a frame unchecked until it gets there.
    sources = open_sources([system or "."], needs, None, label_keys, keep_unreadable=True)
    systems = systems_for(sources, needs)
    check_fit(systems)
    if any(Path(system.source.name).resolve() == output.resolve() for system in systems):
        raise UserError(f"-o is {output}, which is the data. Name another file.")
    for predictor, file in zip(predictors, files, strict=True):
        prepare_for(predictor, file, systems, compiled=compiled, n_models=len(files))
    measure = DeviationMeasure(from_labels=real_error, force_level=relative, virial_level=relative_v)
    write_deviations(predictors, systems, output, measure, frequency=frequency, atomic=atomic)
