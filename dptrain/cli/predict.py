"""`dptrain predict`"""

import os
from dataclasses import replace
from pathlib import Path

import click

from dptrain.cli.common import HEAD, LABEL_KEYS, PATH, log, logged
from dptrain.cli.options import COMPILE, DATAFILE, MODEL, SYSTEM, check_folder, data_paths, open_model
from dptrain.errors import UserError

_XYZ = (".xyz", ".extxyz")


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
@click.option("-a", "--atomic", is_flag=True, help="Write each atom's energy and virial too.")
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
    """Label structures with a model's energies, forces and virials."""
    paths, as_xyz = data_paths(system, datafile), output.suffix.lower() in _XYZ
    if compiled and (atomic or descriptor):
        raise click.UsageError("--atomic and --descriptor are not compiled. Leave out --compile.")
    if output.suffix[1:2].isalpha() and not as_xyz:  # a folder may well be called data.000
        raise UserError(f"{output}: predict writes .xyz, .extxyz or, under a folder's name, deepmd/npy.")
    if os.path.lexists(output):
        raise UserError(f"{output} exists. Remove it, or name another with -o.")
    check_folder(output.parent)

    from dptrain.data.find import find_systems
    from dptrain.deploy.label import label_systems

    predictor, needs, model = open_model(model, head, compiled)
    systems = find_systems(paths, replace(needs, labels=False), None, label_keys)
    label_systems(predictor, str(model), systems, output, as_xyz=as_xyz, atomic=atomic, descriptor=descriptor)
    log.info(
        f"Wrote {sum(each.n_frames for each in systems)} frames, model-labelled by {model}, to {output}."
    )
