"""Writing and opening a `.pt2` package. Neither is done until its code has given the model's results."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from dptrain.compile.ahead import build_package
from dptrain.compile.check import check_package
from dptrain.compile.errors import CompileError
from dptrain.compile.example import example_graph, example_structure
from dptrain.compile.package import Package
from dptrain.deploy.table import choose_table
from dptrain.errors import UserError
from dptrain.files import drop_partial, replacing
from dptrain.formats.package import read_packaged_model
from dptrain.formats.stored import StoredModel
from dptrain.graph.build import build_batch
from dptrain.graph.graph import Graph
from dptrain.model.device import choose_device, keep_freed_memory
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


def freeze_package(stored: StoredModel, source: Path, target: Path, *, tabulate: bool) -> None:
    model = stored.model.to(choose_device())
    table = choose_table(model, stored.survey.shortest, source) if tabulate else None
    drop_partial(target.parent, re.escape(target.name))
    try:
        with replacing(target) as scratch, TemporaryDirectory() as folder:
            # A folder that cannot be written is better found before compiling.
            scratch.touch()
            scratch.unlink()
            # The package is built and checked elsewhere, so that a kill leaves nothing beside the target.
            built = Path(folder, target.name)
            build_package(built, stored, table)
            package = Package(built, read_packaged_model(built).model)
            with _several_threads():
                error = max(check_package(package, model, graph) for graph in _other_sizes(model))
            scratch.write_bytes(built.read_bytes())
    except CompileError as failure:
        raise UserError(f"{target} was not written: {failure}. A .dp file needs no compiling.") from failure
    log.info(
        f"Wrote {target} from {source}, for this kind of {model.device.type.upper()} and torch "
        f"{torch.__version__}. Read back, it agrees to {error:.0e} on 1 to 150 atoms."
    )


def open_package(path: Path, model: Potential, device: str | None) -> Package:
    """`model` is the one in the file. A small check finds code that no longer suits this dptrain."""
    package = Package(path, model, device)
    try:
        check_package(package, model, example_graph(model, cells=2))
    except CompileError as failure:
        raise package.refusal(f"cannot be trusted here: {failure}") from failure
    if model.device.type == "cpu":
        keep_freed_memory()  # page faults would take a fifth to two fifths of each call
    return package


def _other_sizes(model: Potential) -> Iterator[Graph]:
    """A lone atom, a cluster, and cells that are smaller and larger than the traced one."""
    small = example_structure(model, cells=2, seed=1)
    lone = replace(small, coord=small.coord[:1], atype=small.atype[:1], box=None)
    cluster = replace(small, box=None)
    for structures in [lone], [cluster], [small, lone, cluster], [example_structure(model, cells=5, seed=2)]:
        yield build_batch(structures, model.graph_spec, model.device).graph


@contextmanager
def _several_threads() -> Iterator[None]:
    """A package may be run with more threads than built it, and some faults show only then."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
