"""Writing and opening a `.pt2` package. Neither is done until its code has given the model's results."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from dptrain.compile.aot import Package, TableSize, build_package
from dptrain.compile.check import check_package
from dptrain.compile.errors import CompileError
from dptrain.compile.trace import example_graph, example_structure
from dptrain.errors import UserError
from dptrain.files import drop_partial, replacing
from dptrain.formats.pt2 import read_packaged_model
from dptrain.formats.stored import StoredModel
from dptrain.graph.build import build_batch
from dptrain.graph.graph import REACH, SIZES, Graph, make_grid
from dptrain.model.device import choose_device, keep_freed_memory
from dptrain.model.forces import differentiate
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)

# The largest errors: of any net anywhere in the table, and of the forces on the probes. Both are relative.
_BOUNDS = {"float64": (1e-9, 1e-8), "float32": (1e-6, 1e-4)}
_SHORT_BOND = 0.75  # to H, in Å; it stands in for a shortest distance that is unknown
_PROBES = 200


def choose_table(model: Potential, shortest: float | None, name: Path) -> TableSize:
    """The smallest table within the bounds. `shortest` is the shortest distance in training, in Å."""
    if not model.descriptor.tabulated_nets:
        raise UserError(
            f"The {model.config.descriptor.type} in {name} has no embedding that a table can replace: "
            "that takes a net whose outputs are only summed over the neighbours. Leave out --tabulate."
        )
    reach = REACH * min(shortest or _SHORT_BOND, model.graph_spec.lists[0].rcut)
    net_bound, force_bound = _BOUNDS[model.config.precision]
    probes = _probes(model, reach)
    exact = differentiate(model, probes, training=False)
    for table in (TableSize(points, reach) for points in SIZES):
        if not (error := _error_of_nets(model, table)) <= net_bound:
            continue
        tabulated = differentiate(model, probes.with_table(*table), training=False)
        energy, force = (float((a - b).abs().max()) for a, b in zip(tabulated[:2], exact[:2], strict=True))
        if (error := force / max(float(exact.force.abs().max()), 1e-10)) <= force_bound:
            log.info(
                f"The table has {table.points} points. On test structures, its largest errors are "
                f"{energy:.0e} eV in an atom's energy and {force:.0e} eV/Å in a force. A structure with "
                f"atoms closer than {reach:.3g} Å gets the exact form."
            )
            return table
    raise UserError(
        f"The embedding in {name} is not smooth enough for a table: {SIZES[-1]} points leave a relative "
        f"error of {error:.0e}. Leave out --tabulate."
    )


@torch.no_grad()
def _error_of_nets(model: Potential, table: TableSize) -> float:
    """A bound for the worst net over the whole range, taking a series of twice the points as exact.

    No polynomial of a series exceeds 1, so the differences of the coefficients add up to a bound.
    """
    coarse, fine = (
        model.descriptor.series(make_grid(points, table.reach, model.device)).double()
        for points in (table.points, 2 * table.points)
    )
    difference = fine - torch.nn.functional.pad(coarse, (0, 0, 0, table.points))
    error, size = (each.norm(dim=2).sum(1) for each in (difference, fine))
    return float((error / size.clamp(min=1e-300)).max())


def _probes(model: Potential, reach: float) -> Graph:
    """A cell, and pairs of atoms of any types at distances all through the table."""
    spec, rng = model.graph_spec, np.random.default_rng(0)
    cell = example_structure(model, cells=3, seed=1)
    pairs = [
        replace(
            cell, coord=np.array([[0, 0, 0], [r, 0, 0]]), atype=rng.integers(spec.n_types, size=2), box=None
        )
        for r in np.geomspace(reach, spec.lists[0].rcut, _PROBES)
    ]
    within_reach = build_batch([cell], spec).shortest >= reach
    return build_batch(pairs + [cell] * within_reach, spec, model.device).graph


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
