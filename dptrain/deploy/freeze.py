"""Writing a model as a file for other programs, and proving that the file holds it."""

import logging
from pathlib import Path

import torch

from dptrain.compile.options import use_lasting_cache
from dptrain.compile.trace import example_graph
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.formats import deepmd, pt2
from dptrain.formats.any_model import locate_model, read_model
from dptrain.formats.capacity import CannotWidenError, describe_overflow, with_room
from dptrain.formats.checkpoint import is_torch_data
from dptrain.formats.dp.container import is_hdf5
from dptrain.formats.dp.model import deepmd_objection, write_dp
from dptrain.formats.stored import StoredModel
from dptrain.model.forces import differentiate
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


def freeze(source: Path, target: Path, head: str | None = None, *, tabulate: bool = False) -> None:
    """Write any model file as `target`, in the format that its suffix names.

    Args:
        tabulate: Give a package a table in place of its embedding nets.
    """
    check_target(target, tabulate=tabulate)
    source = locate_model(source)
    write_model(read_model(source, head), source, target, tabulate=tabulate)


def check_target(target: Path, *, tabulate: bool = False) -> None:
    """Refuse at once what `write_model` could not do."""
    if target.suffix not in (".dp", pt2.SUFFIX, *deepmd.WRITABLE):
        raise UserError(
            f"{target}: the suffix picks the format, and must be .dp, .pt2, {' or '.join(deepmd.WRITABLE)}."
        )
    if tabulate and target.suffix != pt2.SUFFIX:
        raise UserError(f"{target}: --tabulate needs an output that ends in .pt2.")
    if target.suffix in deepmd.WRITABLE:
        deepmd.find_dp(target.suffix)
    if target.suffix == pt2.SUFFIX:
        use_lasting_cache()


def write_model(stored: StoredModel, source: Path, target: Path, *, tabulate: bool = False) -> None:
    """`source` names the model in messages."""
    if target.suffix == pt2.SUFFIX:
        from dptrain.deploy.package import freeze_package  # Inductor takes seconds to import

        return freeze_package(stored, source, target, tabulate=tabulate)
    stored = _for_deepmd(stored, source, target)
    with replacing(target) as scratch:
        if target.suffix == ".dp":
            write_dp(scratch, stored)
            written = read_model(scratch)
        else:
            with deepmd.work_folder() as folder:
                portable = folder / "model.dp"
                converted = folder / f"converted{target.suffix}"
                write_dp(portable, stored, for_tensorflow=target.suffix == ".pb")
                deepmd.convert(portable, converted, name=target)
                written = read_model(converted)
                content = converted.read_bytes()
            scratch.write_bytes(content)
        if difference := _difference(stored.model, written.model):
            raise UserError(f"{target} was not written: read back, it differs from {source} in {difference}.")
    report_capacities(stored)
    log.info(f"Wrote {target} from {source}; read back, it gives the same results.")


def _for_deepmd(stored: StoredModel, source: Path, target: Path) -> StoredModel:
    """Return the model in a form that DeePMD-kit runs as it was trained.

    If there is none, only a `.dp` is allowed, since dptrain runs that too.
    """
    try:
        wide = with_room(stored)
    except CannotWidenError as error:
        if target.suffix != ".dp":
            raise UserError(
                f"DeePMD-kit would drop neighbours that the model in {source} was trained with: {error}.\n"
                "Either set model.truncate_neighbors: true in the input, and adapt the model to the cut by "
                f"training in another folder with --init-model {source.absolute()}; or train a new model "
                "with a larger sel. For use in dptrain and ASE, freeze a .dp or .pt2."
            ) from error
        log.warning(f"Run {target} only with dptrain. DeePMD-kit would drop neighbours: {error}.")
    else:
        if wide is not stored:
            _check_widened(stored.model, wide.model, source)
            log.info(f"{describe_overflow(stored)}. The file gets more slots, with the same results.")
            stored = wide
    if objection := deepmd_objection(stored.model):
        if target.suffix != ".dp":
            raise UserError(f"DeePMD-kit cannot run the model in {source}: {objection}.")
        log.warning(f"Only dptrain will load {target}. DeePMD-kit refuses it, since {objection}.")
    return stored


def _check_widened(model: Potential, wide: Potential, source: Path) -> None:
    """Compare the two on a test cell. Their weights differ, so they round differently."""
    precisions = (model.config.descriptor.precision, model.config.fitting_net.precision)
    tolerance = 1e-3 if "float32" in precisions else 1e-8
    expected, actual = (
        differentiate(each, example_graph(each, cells=2), training=False) for each in (model, wide)
    )
    for name, ours, theirs in zip(expected._fields, expected, actual, strict=True):
        if (ours - theirs).abs().max() > tolerance * (1 + ours.abs().max()):
            raise UserError(f"Widening the sel of {source} has changed its {name}. Freeze it as a .pt2.")


def report_capacities(stored: StoredModel) -> None:
    """DeePMD-kit drops the neighbours beyond `sel`, so its users should know how much room there is."""
    for key, request in stored.model.config.descriptor.neighbor_lists().items():
        if (largest := stored.survey.largest.get(key)) is not None:
            seen = largest if request.per_type else largest[0]
            log.info(f"{key} is {request.sel}; the most neighbours in training were {seen}.")


def _difference(model: Potential, copy: Potential) -> str | None:
    weights = copy.state_dict()
    for name, tensor in model.state_dict().items():
        if not torch.allclose(tensor, weights[name], rtol=1e-12, atol=0):
            return name
    graph = example_graph(model, cells=2)
    expected, actual = (differentiate(each, graph, training=False) for each in (model, copy))
    for name, ours, theirs in zip(expected._fields, expected, actual, strict=True):
        if not torch.allclose(ours, theirs, rtol=1e-9, atol=1e-12, equal_nan=True):
            return f"its {name}"
    return None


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
