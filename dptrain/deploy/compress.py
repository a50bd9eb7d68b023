"""Handing a model to DeePMD-kit's `dp compress`."""

import logging
from pathlib import Path

from dptrain.deploy.freeze import freeze
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.formats import deepmd
from dptrain.formats.any_model import locate_model
from dptrain.formats.checkpoint import is_torch_data
from dptrain.formats.dp.container import is_hdf5

log = logging.getLogger(__name__)


def compress(source: Path, target: Path, options: list[str], head: str | None) -> None:
    """A `.pth` of DeePMD-kit's goes to it as it is, and any other model is frozen as one first."""
    source = locate_model(source, first_suffix=".pth")
    if target.exists() and target.samefile(source):
        raise UserError(f"{target} is the input, and compression cannot be undone. Name another with -o.")
    with deepmd.work_folder() as folder:
        script = source
        if source.suffix != ".pth" or is_hdf5(source) or is_torch_data(source) or head is not None:
            freeze(source, script := folder / f"{source.stem}.pth", head)
        compressed = folder / f"{source.stem}_compressed.pth"
        deepmd.compress(script, compressed, options, name=source)
        content = compressed.read_bytes()
    with replacing(target) as scratch:
        scratch.write_bytes(content)
    log.info(f"Wrote {target}, which DeePMD-kit has compressed from {source}.")
