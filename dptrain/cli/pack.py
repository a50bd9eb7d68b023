"""`dptrain pack`"""

from pathlib import Path

import click

from dptrain.cli.common import LABEL_KEYS, PATH, log, logged, names_of_types


@click.command()
@click.argument("paths", metavar="DATA...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The file to write, such as train.hdf5.")
@click.option("-t", "--type-map", default="", help="Names for types that the data only numbers, such as O,H.")
@LABEL_KEYS
@logged
def pack(paths: tuple[str, ...], output: Path, type_map: str, label_keys: dict[str, str]) -> None:
    """Copy folders, files or globs of any format into one HDF5 file that opens at once."""
    from dptrain.data.pack import pack

    n_systems, n_frames = pack(paths, output, names_of_types([type_map]), label_keys)
    log.info(f"Packed {n_frames} frames of {n_systems} systems into {output}.")
