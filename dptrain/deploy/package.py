"""The compiled form of a model: freezing it as a `.pt2`, opening one, and compiling for `compile=True`.

All three use the same cached program, and compare its results with eager mode before anyone can use them.
This module also chooses the size of the table that `--tabulate` puts in a package.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from dptrain.compile.aot import Package, TableSize, build_package
from dptrain.compile.check import check_package
from dptrain.compile.errors import CompileError
from dptrain.compile.example import example_graph, example_structure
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


class _TableTolerance(NamedTuple):
    """The largest relative errors of a table: of any net anywhere in it, and of the forces on the probes."""

    net: float
    force: float


_TABLE_TOLERANCES = {"float64": _TableTolerance(1e-9, 1e-8), "float32": _TableTolerance(1e-6, 1e-4)}
_SHORT_BOND = 0.75  # to H, in Å; it stands in for a shortest distance that is unknown
_N_PROBED_PAIRS = 200


def freeze_package(stored: StoredModel, source: Path, target: Path, *, tabulate: bool) -> None:
    """Write the model as the package `target`, if its code gives the model's results at several sizes.

    Args:
        source: Names the model in messages.
        tabulate: Add a second program, with a table in place of the embedding nets.
    """
    model = stored.model.to(choose_device())
    table = choose_table(model, stored.neighbor_stats.shortest, source) if tabulate else None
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
                error = max(check_package(package, model, graph) for graph in _graphs_of_other_sizes(model))
            scratch.write_bytes(built.read_bytes())
    except CompileError as failure:
        raise UserError(f"{target} was not written: {failure}. A .dp file needs no compiling.") from failure
    log.info(
        f"Wrote {target} from {source}, for this kind of {model.device.type.upper()} and torch "
        f"{torch.__version__}. Read back, it agrees to {error:.0e} on 1 to 150 atoms."
    )


def open_package(path: Path, model: Potential, device: str | None) -> Package:
    """Load the code of a package that this version of dptrain built. `model` is the one in the file."""
    package = Package(path, model, device)
    try:
        _prepare_for_use(package, example_graph(model, cells=2))
    except CompileError as failure:
        raise package.refusal(f"cannot be trusted here: {failure}") from failure
    return package


def compile_model(stored: StoredModel, source: Path, device: str | None) -> Package:
    """Return the package that freezing the model would give, and leave no file outside the cache.

    A compiler is needed only if the cache lacks the program. `source` names the model in messages.
    """
    model = stored.model.to(choose_device(device))
    try:
        with TemporaryDirectory() as folder:
            built = Path(folder, "compiled.pt2")  # torch loads programs only from an archive
            build_package(built, stored, table=None)
            package = Package(built, model, device, name=source)
        _prepare_for_use(package, example_graph(model, cells=3, seed=1))
    except CompileError as failure:
        raise UserError(f"{source} cannot be compiled: {failure}.") from failure
    return package


def _prepare_for_use(package: Package, example: Graph) -> None:
    """Raise `CompileError` unless the code agrees with eager mode on `example`; then tune the allocator."""
    check_package(package, package.model, example)
    if package.model.device.type == "cpu":
        keep_freed_memory()  # page faults would take a fifth to two fifths of each call


def _graphs_of_other_sizes(model: Potential) -> Iterator[Graph]:
    """Yield a lone atom, a cluster, and cells that are smaller and larger than the traced one."""
    small = example_structure(model, cells=2, seed=1)
    large = example_structure(model, cells=5, seed=2)
    lone = replace(small, coord=small.coord[:1], atype=small.atype[:1], box=None)
    cluster = replace(small, box=None)
    for structures in ([lone], [cluster], [small, lone, cluster], [large]):
        yield build_batch(structures, model.graph_spec, model.device).graph


@contextmanager
def _several_threads() -> Iterator[None]:
    """Use at least two threads. A package may get more than built it, and some faults show only then."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def choose_table(model: Potential, shortest: float | None, source: Path) -> TableSize:
    """Return the smallest table whose errors are within the tolerances of the model's precision.

    Args:
        shortest: The shortest distance in training, in Å, if it is known.
        source: Names the model in messages.
    """
    if not model.descriptor.tabulated_nets:
        raise UserError(
            f"The {model.config.descriptor.type} in {source} has no embedding that a table can replace: "
            "that takes a net whose outputs are only summed over the neighbours. Leave out --tabulate."
        )
    reach = REACH * min(shortest or _SHORT_BOND, model.graph_spec.rcut)
    tolerance = _TABLE_TOLERANCES[model.config.precision]
    probes = _table_probes(model, reach)
    exact = differentiate(model, probes, training=False)
    largest_force = max(float(exact.force.abs().max()), 1e-10)
    for points in SIZES:
        table = TableSize(points, reach)
        error = _largest_net_error(model, table)
        if not error <= tolerance.net:  # written so that NaN fails
            continue
        tabulated = differentiate(model, probes.with_table(*table), training=False)
        energy_error = float((tabulated.energy - exact.energy).abs().max())
        force_error = float((tabulated.force - exact.force).abs().max())
        error = force_error / largest_force
        if error <= tolerance.force:
            log.info(
                f"The table has {points} points. On test structures, its largest errors are "
                f"{energy_error:.0e} eV in an atom's energy and {force_error:.0e} eV/Å in a force. A "
                f"structure with atoms closer than {reach:.3g} Å gets the exact form."
            )
            return table
    raise UserError(
        f"The embedding in {source} is not smooth enough for a table: {SIZES[-1]} points leave a relative "
        f"error of {error:.0e}. Leave out --tabulate."
    )


@torch.no_grad()
def _largest_net_error(model: Potential, table: TableSize) -> float:
    """Return a bound on the relative error of the worst net, over the table's whole range.

    A series of twice the points is taken as exact. No polynomial of a series exceeds 1, so the differences
    of the coefficients add up to a bound.
    """
    coarse = model.descriptor.series(make_grid(table.points, table.reach, model.device)).double()
    fine = model.descriptor.series(make_grid(2 * table.points, table.reach, model.device)).double()
    difference = fine - torch.nn.functional.pad(coarse, (0, 0, 0, table.points))
    error = difference.norm(dim=2).sum(1)
    size = fine.norm(dim=2).sum(1)
    return float((error / size.clamp(min=1e-300)).max())


def _table_probes(model: Potential, reach: float) -> Graph:
    """Return pairs of atoms of any types at distances all through the table, and a cell if that covers it."""
    spec = model.graph_spec
    rng = np.random.default_rng(0)
    cell = example_structure(model, cells=3, seed=1)
    structures = []
    for distance in np.geomspace(reach, spec.rcut, _N_PROBED_PAIRS):
        coord = np.array([[0, 0, 0], [distance, 0, 0]])
        structures.append(replace(cell, coord=coord, atype=rng.integers(spec.n_types, size=2), box=None))
    if build_batch([cell], spec).shortest >= reach:
        structures.append(cell)
    return build_batch(structures, spec, model.device).graph
