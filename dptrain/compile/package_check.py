"""Comparing a package's programs with eager mode before they are trusted.

Inductor's faults can give wrong numbers without an error, and it takes every size for at least 2. So the
programs are run on the inputs of each kind of caller, down to a rank without atoms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dptrain.compile.aot import Package
from dptrain.compile.check import compare, full_precision
from dptrain.compile.errors import failures_explained
from dptrain.compile.example import example_structure
from dptrain.compile.ranks import stand_in_communication
from dptrain.graph.ghosts import EngineInputs, engine_inputs
from dptrain.graph.graph import make_grid
from dptrain.graph.structure import Structure
from dptrain.model.potential import Potential
from dptrain.model.prediction import EngineOutputs, PredictionFunction


def check_briefly(package: Package) -> None:
    """Raise `CompileError` unless a program agrees with eager mode on a small cell."""
    inputs = _from_python(package.model, [_cell(package.model, cells=2)])
    _check(package, inputs)


def check_program(package: Package) -> float:
    """Raise `CompileError` unless a program agrees with eager mode for LAMMPS, `dp test` and Python.

    It returns the largest error of any kind of result, relative to its size.
    """
    model = package.model
    structures = _structures(package)
    cell = _from_engine(model, _cell(model, cells=2))
    three_frames = cell.with_tensors([torch.cat([tensor] * 3) for tensor in cell.tensors()])
    three_frames.coord[1] *= 1.05
    cases = [*_on_ranks(model, structures), three_frames, _from_python(model, structures[:3])]
    return max(_check(package, inputs) for inputs in cases)


def check_program_for_ranks(package: Package) -> float:
    """Like `check_program`, for the program that exchanges features.

    A stand-in for the exchange takes each ghost's features from its owner in the same process. The results
    must be those that eager mode finds through the mapping, which this program is not given.
    """
    errors = []
    for inputs in _on_ranks(package.model, _structures(package)):
        communication = stand_in_communication(inputs.mapping[0], n_own=inputs.nlist.shape[1])
        unmapped = inputs._replace(mapping=torch.zeros_like(inputs.mapping))
        with failures_explained("run"):
            actual = package(unmapped, communication)
        errors.append(_compare_with_eager(package, inputs, actual))
    return max(errors)


def _check(package: Package, inputs: EngineInputs) -> float:
    with failures_explained("run"):
        actual = package(inputs)
    return _compare_with_eager(package, inputs, actual)


def _compare_with_eager(package: Package, inputs: EngineInputs, actual: EngineOutputs) -> float:
    model = package.model
    grid = None if package.table is None else make_grid(*package.table, model.device)
    with full_precision():
        expected = PredictionFunction(model, grid)(inputs)
    return compare(
        _by_scale(expected, inputs, model), _by_scale(actual, inputs, model), model.config.precision
    )


def _by_scale(outputs: EngineOutputs, inputs: EngineInputs, model: Potential) -> list[dict[str, Tensor]]:
    """Group the results that share a scale, under the names that a message gives them."""
    n_own = inputs.nlist.shape[1]
    # The bias is so large that it would hide a fault. The 1 gives a scale to a lone atom's energy.
    bias = (model.bias * model.counted)[inputs.atype[:, :n_own], None]
    return [
        {
            "the forces": _at_owners(outputs.force, inputs),
            "the atomic virials": _at_owners(outputs.atom_virial, inputs),
            "the virial": outputs.virial,
        },
        {
            "the atomic energies": outputs.atom_energy - bias + 1,
            "the energy": outputs.energy - bias.sum(1) + 1,
        },
        {"its descriptors": outputs.descriptor[outputs.position]},
    ]


def _at_owners(values: Tensor, inputs: EngineInputs) -> Tensor:
    """Add the shares of the ghosts, (frames, all, 1, components), to those of their owners."""
    return torch.zeros_like(values).scatter_add(1, inputs.mapping[..., None, None].expand_as(values), values)


def _structures(package: Package) -> list[Structure]:
    """Return a lone atom, a cluster, and cells that are smaller and larger than the traced one.

    For a table, clusters with their closest pair just within its reach and just beyond follow.
    """
    small = _cell(package.model, cells=2)
    cluster = replace(small, box=None)
    first_aparam = None if small.aparam is None else small.aparam[:1]
    lone = replace(cluster, coord=small.coord[:1], atype=small.atype[:1], aparam=first_aparam)
    structures = [lone, cluster, small, _cell(package.model, cells=5)]
    if package.table is not None:
        shortest = float(torch.pdist(torch.from_numpy(cluster.coord)).min())
        at_reach = cluster.coord * package.table.reach / shortest
        structures += [replace(cluster, coord=scale * at_reach) for scale in (1.05, 0.95)]
    return structures


def _cell(model: Potential, cells: int) -> Structure:
    """Return an example in which the further inputs are not zero."""
    structure = example_structure(model, cells, seed=cells)
    rng = np.random.default_rng(0)
    extras = model.graph_spec.extras
    if "fparam" in extras:
        structure = replace(structure, fparam=rng.random(extras["fparam"].width))
    if "aparam" in extras:
        structure = replace(structure, aparam=rng.random((len(structure.atype), extras["aparam"].width)))
    if "charge_spin" in extras:
        structure = replace(structure, charge_spin=np.array([-1.0, 2.0]))
    return structure


def _on_ranks(model: Potential, structures: Sequence[Structure]) -> Iterator[EngineInputs]:
    """Yield the inputs that LAMMPS gives for each structure, and then those of a rank without atoms."""
    for structure in structures:
        yield _from_engine(model, structure)
    lone = _from_engine(model, structures[0])
    yield lone._replace(
        coord=lone.coord[:, :0],
        atype=lone.atype[:, :0],
        nlist=lone.nlist[:, :0],
        mapping=lone.mapping[:, :0],
        aparam=None if lone.aparam is None else lone.aparam[:, :0],
    )


def _from_engine(model: Potential, structure: Structure) -> EngineInputs:
    """Return the inputs as an engine gives them, without the columns that Python adds."""
    inputs = engine_inputs([structure], model.graph_spec, model.device)
    return inputs._replace(coord=inputs.coord[..., :3].contiguous())


def _from_python(model: Potential, structures: Sequence[Structure]) -> EngineInputs:
    """Return the inputs of several structures at once, in which the atoms' energies have unequal weights."""
    return engine_inputs(structures, model.graph_spec, model.device).weighted_by_position(0)
