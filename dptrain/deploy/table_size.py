"""Choosing the size of the table that replaces the embedding nets in a package, by measuring its errors."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dptrain.compile.example import example_structure
from dptrain.errors import UserError
from dptrain.graph.build import build_batch
from dptrain.graph.graph import REACH, SIZES, Graph, TableSize, make_grid
from dptrain.model.forces import differentiate
from dptrain.model.potential import Potential

log = logging.getLogger(__name__)


class NoTableError(UserError):
    """A model has no embedding that a table can replace, or none that is smooth enough."""


class _TableTolerance(NamedTuple):
    """The largest errors of a table.

    Attributes:
        net: Relative, of any net anywhere in the table.
        force: Of the forces on the probes, relative to the largest of them.
        negligible_force: An error of the forces, in eV/Å, that is allowed however small they are.
    """

    net: float
    force: float
    negligible_force: float


_TABLE_TOLERANCES = {"float64": _TableTolerance(1e-9, 1e-10, 1e-9), "float32": _TableTolerance(1e-6, 1e-4, 0)}
_SHORT_BOND = 0.75  # to H, in Å; it stands in for a shortest distance that is unknown
_N_PROBED_PAIRS = 200


def choose_table(model: Potential, shortest: float | None, source: Path, limit: int = SIZES[-1]) -> TableSize:
    """Return the smallest table whose errors are within the tolerances of the model's precision.

    Args:
        shortest: The shortest distance in training, in Å, if it is known.
        source: Names the model in messages.
        limit: The most points that are tried.

    Raises:
        NoTableError: If no table can stand in for the model's nets.
    """
    if not model.descriptor.tabulated_nets:
        raise NoTableError(
            f"The {model.config.descriptor.type} in {source} has no embedding that a table can replace: "
            "that takes a net whose outputs are only summed over the neighbours."
        )
    reach = REACH * min(shortest or _SHORT_BOND, model.graph_spec.rcut)
    tolerance = _TABLE_TOLERANCES[model.config.precision]
    probes = _table_probes(model, reach)
    exact = differentiate(model, probes, training=False)
    largest_force = max(float(exact.force.abs().max()), 1e-10)
    for points in (size for size in SIZES if size <= limit):
        table = TableSize(points, reach)
        error = _largest_net_error(model, table)
        if not error <= tolerance.net:  # written so that NaN fails
            continue
        tabulated = differentiate(model, probes.with_table(*table), training=False)
        energy_error = float((tabulated.energy - exact.energy).abs().max())
        force_error = float((tabulated.force - exact.force).abs().max())
        error = force_error / largest_force
        if error <= tolerance.force or force_error <= tolerance.negligible_force:
            line = (
                f"The table has {points} points. On test structures, its largest errors are "
                f"{energy_error:.0e} eV in an atom's energy and {force_error:.0e} eV/Å in a force."
            )
            if not model.descriptor.table_has_no_reach:
                line += f" A structure with atoms closer than {reach:.3g} Å gets the exact form."
            log.info(line)
            return table
    raise NoTableError(
        f"The embedding in {source} is not smooth enough for a table: {points} points leave a relative "
        f"error of {error:.0e}."
    )


@torch.no_grad()
def _largest_net_error(model: Potential, table: TableSize) -> float:
    """Return the relative error of the worst net, measured on a grid of twice the points."""
    grid, finer = (make_grid(factor * table.points, table.reach, model.device) for factor in (1, 2))
    return float(model.descriptor.table_error(grid, finer))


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
