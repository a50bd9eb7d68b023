"""Writing a model as a file for other programs, and proving that the file holds it.

This is the work of `dptrain freeze`, `convert` and `compress`. Packages are written by `package.py`.
"""

import logging
from pathlib import Path

import torch

from dptrain.compile.example import example_graph
from dptrain.compile.options import use_lasting_cache
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.formats import deepmd, pt2
from dptrain.formats.any_model import ModelFormat, identify, read_model
from dptrain.formats.capacity import CannotWidenError, describe_overflow, with_room
from dptrain.formats.dp.model import deepmd_objection, unscriptable_part, write_dp
from dptrain.formats.stored import StoredModel
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


def freeze(
    source: Path,
    target: Path,
    head: str | None = None,
    *,
    tabulate: bool | None = None,
    cpu: str | None = None,
) -> None:
    """Write any model file as `target`, in the format that its suffix names.

    Args:
        head: The branch of a multi-task checkpoint.
        tabulate, cpu: For a package; see `freeze_package`.
    """
    if (tabulate or cpu) and target.suffix != pt2.SUFFIX:
        flag = "--tabulate" if tabulate else "--cpu"
        raise UserError(f"{target}: {flag} needs an output that ends in .pt2.")
    check_target(target)
    file = identify(source)
    write_model(file.read(head), file.path, target, tabulate=tabulate, cpu=cpu)


def compress(source: Path, target: Path, options: list[str], head: str | None) -> None:
    """Write a `.pth` that DeePMD-kit has compressed, with these options of `dp compress`.

    A `.pth` of DeePMD-kit's goes to it as it is, and any other model is frozen as one first.
    """
    deepmd.find_dp(target.suffix)
    file = identify(source, first_suffix=".pth")
    source = file.path
    if target.exists() and target.samefile(source):
        raise UserError(f"{target} is the input, and compression cannot be undone. Name another with -o.")
    is_torchscript = file.format is ModelFormat.DEEPMD_FROZEN and source.suffix == ".pth"
    with deepmd.work_folder() as folder:
        frozen = source
        if not is_torchscript or head is not None:
            frozen = folder / f"{source.stem}.pth"
            write_model(file.read(head), source, frozen)
        compressed = folder / f"{source.stem}_compressed.pth"
        deepmd.compress(frozen, compressed, options, name=source)
        content = compressed.read_bytes()
    with replacing(target) as scratch:
        scratch.write_bytes(content)
    log.info(f"Wrote {target}, which DeePMD-kit has compressed from {source}.")


def check_target(target: Path) -> None:
    """Refuse a target that `write_model` could not write, before any work is done."""
    if target.suffix not in (".dp", pt2.SUFFIX, *deepmd.WRITABLE):
        raise UserError(
            f"{target}: the suffix picks the format, and must be .dp, .pt2, {' or '.join(deepmd.WRITABLE)}."
        )
    if target.suffix in deepmd.WRITABLE:
        deepmd.find_dp(target.suffix)
    if target.suffix == pt2.SUFFIX:
        use_lasting_cache()


def write_model(
    stored: StoredModel, source: Path, target: Path, *, tabulate: bool | None = None, cpu: str | None = None
) -> None:
    """Write the model as `target` if, read back, it gives the same results. `source` names it in messages."""
    if stored.model.readout is not None and target.suffix not in (".dp", ".pth"):
        raise UserError(
            f"{source} is a {stored.model.config.fitting_net.type} model, and only energy models have a "
            f"{target.suffix}. Freeze it as a .pth, which runs in LAMMPS, or as a .dp."
        )
    if target.suffix == pt2.SUFFIX:
        from dptrain.deploy.package import freeze_package  # Inductor takes seconds to import

        freeze_package(stored, source, target, tabulate=tabulate, cpu=cpu)
        return
    stored = _adapted_to_deepmd(stored, source, target)
    with replacing(target) as scratch:
        if target.suffix == ".dp":
            write_dp(scratch, stored)
            read_back = read_model(scratch)
        else:
            with deepmd.work_folder() as folder:
                portable = folder / "model.dp"
                converted = folder / f"converted{target.suffix}"
                write_dp(portable, stored, for_tensorflow=target.suffix == ".pb")
                deepmd.convert(portable, converted, name=target)
                read_back = read_model(converted)
                content = converted.read_bytes()
            scratch.write_bytes(content)
        if difference := _first_difference(stored.model, read_back.model):
            raise UserError(f"{target} was not written: read back, it differs from {source} in {difference}.")
    _report_capacities(stored)
    log.info(f"Wrote {target} from {source}; read back, it gives the same results.")


def _adapted_to_deepmd(stored: StoredModel, source: Path, target: Path) -> StoredModel:
    """Return the model in a form that DeePMD-kit runs as it was trained.

    If there is none, only a `.dp` is allowed, since dptrain runs that too.
    """
    needs_deepmd = target.suffix != ".dp"
    if needs_deepmd and (part := unscriptable_part(stored.model)):
        choices = "a .dp" if stored.model.readout else "a .pt2, which runs in LAMMPS, or as a .dp"
        raise UserError(
            f"DeePMD-kit has no {target.suffix} for the {part} in {source}. Freeze it as {choices}."
        )
    try:
        wide = with_room(stored)
    except CannotWidenError as error:
        if needs_deepmd:
            raise UserError(
                f"DeePMD-kit would drop neighbours that the model in {source} was trained with: {error}.\n"
                "Either set model.truncate_neighbors: true in the input, and adapt the model to the cut by "
                f"training in another folder with --init-model {source.absolute()}; or train a new model "
                "with a larger sel."
                + ("" if stored.model.readout else " A .pt2 keeps every neighbour, and runs in LAMMPS too.")
            ) from error
        log.warning(f"Run {target} only with dptrain. DeePMD-kit would drop neighbours: {error}.")
    else:
        if wide is not stored:
            _check_widened(stored.model, wide.model, source)
            log.info(f"{describe_overflow(stored)}. The file gets more slots, with the same results.")
            stored = wide
    if objection := deepmd_objection(stored.model):
        if needs_deepmd:
            raise UserError(f"DeePMD-kit cannot run the model in {source}: {objection}.")
        log.warning(f"Only dptrain will load {target}. DeePMD-kit refuses it, since {objection}.")
    return stored


def _check_widened(model: Potential, wide: Potential, source: Path) -> None:
    """Refuse a widened model whose results on a test cell differ by more than rounding."""
    tolerance = 1e-3 if model.config.precision == "float32" else 1e-8
    expected = model.atom_terms(example_graph(model, cells=2))
    actual = wide.atom_terms(example_graph(wide, cells=2))
    for name, before, after in zip(expected._fields, expected, actual, strict=True):
        if (before - after).nan_to_num().abs().max() > tolerance * (1 + before.nan_to_num().abs().max()):
            raise UserError(f"Widening the sel of {source} has changed its {name}. Freeze it as a .pt2.")


def _first_difference(model: Potential, copy: Potential) -> str | None:
    """Name the first weight, or result on a test cell, in which the two differ. Return None if none does."""
    copied_weights = copy.state_dict()
    for name, tensor in model.state_dict().items():
        if not torch.allclose(tensor, copied_weights[name], rtol=1e-12, atol=0):
            return name
    graph = example_graph(model, cells=2)
    expected = model.atom_terms(graph)
    actual = copy.atom_terms(graph)
    for name, original, copied in zip(expected._fields, expected, actual, strict=True):
        if not torch.allclose(original, copied, rtol=1e-9, atol=1e-12, equal_nan=True):
            return f"its {name}"
    return None


def _report_capacities(stored: StoredModel) -> None:
    """Log each `sel` beside the most neighbours in training, since DeePMD-kit drops those beyond it."""
    for key, request in stored.model.config.descriptor.neighbor_lists().items():
        if not request.is_unlimited and (largest := stored.neighbor_stats.largest.get(key)) is not None:
            seen = largest if request.per_type else largest[0]
            log.info(f"{key} is {request.sel}; the most neighbours in training were {seen}.")
