"""`dptrain init`"""

import shlex
from pathlib import Path
from typing import Any

import click

from dptrain.cli.common import LABEL_KEYS, PATH, log, logged, names_of_types
from dptrain.cli.options import data_section, virial_options
from dptrain.errors import UserError
from dptrain.files import replacing


@click.command()
@click.argument("paths", metavar="DATA...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, default="input.yaml", show_default=True, help="The file to write.")
@click.option("-t", "--type-map", default="", help="Names for types that the data only numbers, such as O,H.")
@click.option("--no-forces", is_flag=True, help="Write an input that does not train on forces.")
@LABEL_KEYS
@virial_options
@logged
def init(paths: tuple[str, ...], output: Path, type_map: str, no_forces: bool, **data_flags: Any) -> None:
    """Look at folders, files or globs of labelled data, and write an input that trains on them."""
    if output.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{output}: the input has comments, so its name must end in .yaml or .yml.")
    if output.exists():
        raise UserError(f"{output} exists. Remove it, or name another file with -o.")

    from dptrain.config.recipe import recipe
    from dptrain.data.outline import outline

    data = outline(data_section(paths, **data_flags), names_of_types([type_map]), forces=not no_forces)
    with replacing(output) as scratch:
        scratch.write_text(recipe(data), encoding="utf-8")
    for name in data.unused:
        advice = "DPA3 takes it, with add_chg_spin_ebd" if name == "charge_spin" else "other frames lack it"
        log.warning(f"The data has {name}, which this input does not use: {advice}.")
    log.info(
        f"Wrote {output}: {data.n_steps} steps on {data.n_frames} frames of {', '.join(data.elements)}. "
        f"From this folder, run:\n  dptrain train {shlex.quote(str(output))}"
    )
