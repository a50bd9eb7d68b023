"""The compiled form of a model: freezing it as a `.pt2`, opening one, and compiling for `compile=True`.

All three take their program from the same cache, and compare it with eager mode before anyone can use it.
"""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from dptrain.compile.aot import (
    Machine,
    Package,
    build_program,
    build_program_for_ranks,
    write_package,
)
from dptrain.compile.errors import CompileError, failures_explained
from dptrain.compile.native import standalone
from dptrain.compile.package_check import check_briefly, check_program, check_program_for_ranks
from dptrain.deploy.table_size import NoTableError, choose_table
from dptrain.errors import UserError
from dptrain.files import drop_partial, replacing
from dptrain.formats import pt2
from dptrain.formats.stored import StoredModel
from dptrain.graph.graph import TableSize
from dptrain.model.device import choose_device
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


def freeze_package(
    stored: StoredModel, source: Path, target: Path, *, tabulate: bool | None, cpu: str | None
) -> None:
    """Write the model as the package `target`, if its code gives the model's results at several sizes.

    Args:
        source: Names the model in messages.
        tabulate: Whether a table replaces the embedding nets. With None it does where it can, unless
            `source` is a package without one.
        cpu: The level of instructions to build for, if not this machine's.
    """
    model = stored.model.to(choose_device())
    level = _checked_level(cpu, model.device)
    if tabulate is None and pt2.is_package(source) and pt2.read_manifest(source)["table"] is None:
        tabulate = False
    table = _table_for(stored, source, tabulate)
    drop_partial(target.parent, re.escape(target.name))
    try:
        with replacing(target) as scratch, TemporaryDirectory() as folder:
            # A folder that cannot be written is better found before compiling.
            scratch.touch()
            scratch.unlink()
            # The package is built and checked elsewhere, so that a kill leaves nothing beside the target.
            built = Path(folder, target.name)
            error = _build_and_check(built, stored, table, level)
            scratch.write_bytes(built.read_bytes())
    except CompileError as failure:
        raise UserError(f"{target} was not written: {failure}. A .dp file needs no compiling.") from failure
    hardware = f"{level} CPUs" if model.device.type == "cpu" else "this kind of GPU"
    log.info(
        f"Wrote {target} from {source}, for {hardware}. Read back, it agrees with eager mode to "
        f"{error:.0e} on 0 to 150 atoms."
    )
    if (obstacle := model.obstacle_to_ranks) is not None:
        log.warning(f"LAMMPS will run {target} on one MPI rank only, since {obstacle}.")


def _checked_level(cpu: str | None, device: torch.device) -> str:
    """Return the level of instructions to build for. This machine must run it, to check the package."""
    if cpu is None:
        return standalone.this_cpu() if device.type == "cpu" else standalone.oldest_cpu()
    if device.type != "cpu":
        raise UserError("--cpu is for a package that runs on a CPU. Set CUDA_VISIBLE_DEVICES= to build one.")
    levels = [level for level in standalone.CPU_LEVELS if standalone.runs_here(level)]
    if cpu not in levels:
        choices = f"one of {', '.join(levels)}" if levels else "nothing"
        raise UserError(f'--cpu takes {choices} on this machine, and not "{cpu}".')
    return cpu


def _table_for(stored: StoredModel, source: Path, tabulate: bool | None) -> TableSize | None:
    """Return the size of a package's table, or None for the exact form alone."""
    if tabulate is False or (tabulate is None and not stored.model.descriptor.tabulated_nets):
        return None
    try:
        return choose_table(stored.model, stored.neighbor_stats.shortest, source)
    except NoTableError as error:
        if tabulate:
            raise
        log.info(f"{error} The package has the exact form alone.")
        return None


def _build_and_check(path: Path, stored: StoredModel, table: TableSize | None, cpu: str) -> float:
    """Write a package, and return the largest relative error of its programs against eager mode."""
    # A copy, since the file records which weights are trainable.
    model = deepcopy(stored.model).requires_grad_(False)
    program = build_program(model, table, cpu)
    for_ranks = build_program_for_ranks(model, table, cpu)
    write_package(path, stored, table, cpu, program, for_ranks)
    # The check runs the model as it was read back, so it covers the file's copy too.
    read_back = pt2.read_packaged_model(path).model.to(model.device).requires_grad_(False)
    with _several_threads():
        package = Package(path, read_back, table)
        error = check_program(package)
        if for_ranks is not None and model.obstacle_to_ranks is None:
            error = max(error, check_program_for_ranks(_loaded(for_ranks, read_back, table)))
    return error


def _loaded(program: pt2.Program, model: Potential, table: TableSize | None) -> Package:
    """Load a program from its files. torch loads programs only from an archive."""
    with failures_explained("load"), TemporaryDirectory() as folder:
        path = Path(folder, "program.pt2")
        path.write_bytes(pt2.program_archive(program, {}))
        return Package(path, model, table)


@contextmanager
def _several_threads() -> Iterator[None]:
    """Use at least two threads. A package may get more than built it, and some faults show only then."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def open_package(path: Path, stored: StoredModel, device: str | None) -> Package | None:
    """Return the program of the package at `path`, whose model is `stored`, and move that to its device.

    Code that cannot run here is built again from the model. If that fails too, as it does without a
    compiler, the result is None and the caller runs the model eagerly.

    Args:
        device: By default the CPU for a package that was built for one, and else a GPU if there is one.
    """
    manifest = pt2.read_manifest(path)
    if device is None and manifest["machine"]["device"] == "cpu":
        device = "cpu"
    model = stored.model.to(choose_device(device)).requires_grad_(False)
    has_table = manifest["table"] is not None
    if manifest["format"] < pt2.FORMAT:
        obstacle: str | None = "was built by an earlier dptrain"
    else:
        obstacle = Machine(**manifest["machine"]).misfit(model.device)
    if obstacle is None:
        try:
            package = Package(path, model, TableSize(**manifest["table"]) if has_table else None)
            check_briefly(package)
            return package
        except CompileError as failure:
            obstacle = f"cannot be used as it is ({failure})"

    command = shlex.join(["dptrain", "freeze", "-c", str(path), "-o", "new.pt2"])
    log.warning(f"{path} {obstacle}, so its code is built again. `{command}` writes a package for here.")
    try:
        return _compiled(model, _table_for(stored, path, tabulate=None if has_table else False))
    except CompileError as failure:
        log.warning(f"{path} runs uncompiled: {failure}.")
        return None


def compile_model(model: Potential, source: Path, table: TableSize | None = None) -> Package:
    """Return the program of a model, and leave no file outside the cache.

    A compiler is needed only if the cache lacks the program. `source` names the model in messages.
    """
    try:
        return _compiled(model, table)
    except CompileError as failure:
        raise UserError(f"{source} cannot be compiled: {failure}.") from failure


def _compiled(model: Potential, table: TableSize | None) -> Package:
    """Build, load and check the program of a model for this process."""
    package = _loaded(build_program(model, table, standalone.this_cpu()), model, table)
    check_program(package)
    return package
