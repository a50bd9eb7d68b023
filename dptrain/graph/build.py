"""Building the packed graph of some structures, on the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.graph import MIN_SIZE, Batch, ExtraInput, GraphSpec
from dptrain.graph.layout import pick
from dptrain.graph.pack import Pairs, pack
from dptrain.graph.padding import round_up
from dptrain.graph.structure import CHARGES, SPINS, Floats, Structure

_CPU = torch.device("cpu")


def build_batch(
    structures: Sequence[Structure],
    spec: GraphSpec,
    device: torch.device = _CPU,
    *,
    found: Sequence[Edges] | None = None,
    padded: bool = False,
) -> Batch:
    """Pack structures of any sizes, periodic or not, into one graph.

    Args:
        found: The edges of each structure within `spec.rcut`, if they have been searched already.
        padded: Whether to round every size of the graph up, so that few shapes serve all batches. The graph
            then has `round_up(atoms)` atoms. The results are the same.
    """
    sizes = [len(structure.atype) for structure in structures]
    n_own = sum(sizes)
    n_atoms = round_up(n_own) if padded else max(n_own, MIN_SIZE)
    frame = np.repeat(np.arange(len(sizes)), sizes)
    atype = np.concatenate([structure.atype for structure in structures], dtype=np.int64)
    first_type = np.array([structure.atype[0] for structure in structures], np.int64)
    extras = {}
    for name, extra in spec.extras.items():
        values = np.concatenate([extra_input(structure, name, extra) for structure in structures])
        extras[name] = torch.from_numpy(values)

    edges = _join(found or [find_edges(structure, spec.rcut) for structure in structures], sizes)
    shortest = float(edges.distance.min(initial=np.inf))
    if not len(edges.center):
        edges = _pair_beyond(spec.rcut)
    center, neighbor, vector, distance = map(torch.from_numpy, edges)
    graph, _, position = pack(
        Pairs(center, neighbor, vector.unbind(1), distance),
        torch.from_numpy(atype),
        n_own,
        spec,
        first_type=torch.from_numpy(first_type[frame]),
        extras=extras,
        n_padding=n_atoms - n_own,
        padded=padded,
    )

    # There are no ghosts, so neighbours can go by their places in the graph. Padding has not moved.
    place = torch.cat([position, torch.arange(n_own, n_atoms)])
    for name, rows in graph.neighbor_lists.items():
        graph.neighbor_lists[name] = rows._replace(neighbor=pick(place, rows.neighbor))
    if spec.lists_types:
        graph = graph._replace(present_types=_present_types(graph.group_sizes, padded))
    if spec.idle_types:
        graph = graph._replace(selected=selected_atoms(graph.atype, spec, padded=padded))
    batch = Batch(graph, position, torch.from_numpy(frame), len(sizes), shortest)
    return batch if device == _CPU else batch.to(device)


def selected_atoms(atype: Tensor, spec: GraphSpec, *, padded: bool = False) -> Tensor:
    """Return `Graph.selected`, given the types of a graph's atoms."""
    is_idle = torch.isin(atype, atype.new_tensor(spec.idle_types))
    count = len(atype) - int(is_idle.sum())
    size = round_up(count) if padded else max(count, MIN_SIZE)
    return is_idle.argsort(stable=True)[:size].sort().values


def _present_types(atoms_per_type: Tensor, padded: bool) -> Tensor:
    present = atoms_per_type.nonzero().flatten()
    size = round_up(len(present)) if padded else max(len(present), MIN_SIZE)
    return present[torch.arange(size).clamp(max=len(present) - 1)]


def _join(found: Sequence[Edges], sizes: Sequence[int]) -> Edges:
    """Join the edges of structures that have `sizes` atoms, and number the atoms through all of them."""
    if len(found) == 1:
        return found[0]
    edges = Edges(*map(np.concatenate, zip(*found, strict=True)))
    offset = np.repeat(np.cumsum(sizes) - sizes, [len(frame_edges.center) for frame_edges in found])
    return edges._replace(center=edges.center + offset, neighbor=edges.neighbor + offset)


def _pair_beyond(rcut: float) -> Edges:
    """Return one pair that is in no list, since the packer needs at least one."""
    first_atom = np.zeros(1, np.int64)
    return Edges(first_atom, first_atom, np.array([[rcut + 1, 0.0, 0.0]]), np.array([rcut + 1.0]))


def extra_input(structure: Structure, name: str, extra: ExtraInput) -> Floats:
    """Return a structure's extra input, or else its default, as (atoms, width)."""
    value = getattr(structure, name)
    if value is None:
        value = extra.default
    if value is None:
        raise UserError(
            f"{structure.origin}: the model needs {name} (width {extra.width}), and none is given."
        )
    if name == "charge_spin" and not (int(value[0]) in CHARGES and int(value[1]) in SPINS):
        raise UserError(
            f"{structure.origin}: charge_spin is [{value[0]:g}, {value[1]:g}]; the charge must be from "
            f"{min(CHARGES)} to {max(CHARGES)} and the spin from {min(SPINS)} to {max(SPINS)}."
        )
    if extra.is_whole and np.any(np.round(value) != value):
        raise UserError(f"{structure.origin}: {name} is {np.asarray(value).tolist()}; give whole numbers.")
    return np.broadcast_to(np.asarray(value, np.float64), (len(structure.atype), extra.width))
