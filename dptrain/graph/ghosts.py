"""The inputs that an MD engine gives to a model, and making them from structures.

They are those of DeePMD-kit's `pair_style deepmd`. There is no cell: the *own* atoms of a rank come first,
and after them the *ghosts*, which stand for periodic images and for the atoms of other ranks.

Python needs more than an engine: structures of different sizes in one call, and a weight for each atom's
energy. So it joins its structures to one frame, and adds three columns to the coordinates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dptrain.graph.build import extra_input
from dptrain.graph.graph import MIN_SIZE, GraphSpec, to_device
from dptrain.graph.neighbor_list import NeighborList, find_neighbors
from dptrain.graph.structure import Ints, Structure

_CPU = torch.device("cpu")
# The column of the coordinates that holds the weights.
_WEIGHT = 3


class EngineInputs(NamedTuple):
    """The inputs of the prediction function, in the engine's order. All are float64 or int64.

    Attributes:
        coord: (frames, all, 3) in Å. Three more columns, if present, hold the weight of each atom's energy,
            its row of `fparam` and `charge_spin`, and the type of its structure's first atom.
        atype: (frames, all); −1 marks a virtual atom, which has no energy and is in no row of the list.
        nlist: (frames, own, width) at least the neighbours within the cutoff, in any order, padded with −1.
        mapping: (frames, all) the own atom that each atom is a copy of. On several ranks it means nothing.
        fparam, charge_spin: (frames or structures, width), if the model reads them.
        aparam: (frames, own, width), if the model reads it.
    """

    coord: Tensor
    atype: Tensor
    nlist: Tensor
    mapping: Tensor
    fparam: Tensor | None = None
    aparam: Tensor | None = None
    charge_spin: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        """Return the inputs that are present, as an engine passes them."""
        return list(self._present().values())

    def varying_axes(self) -> list[tuple[int, ...]]:
        """Return, for each of `tensors`, the axes that change size from call to call."""
        n_varying = {"coord": 3, "nlist": 3, "fparam": 1, "charge_spin": 1}
        return [tuple(range(n_varying.get(name, 2))) for name in self._present()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "EngineInputs":
        """Return inputs of the same form that hold other tensors, given in the order of `tensors`."""
        return EngineInputs(**dict(zip(self._present(), tensors, strict=True)))

    def weighted_by_position(self, axis: int) -> "EngineInputs":
        """Return the inputs with one of each atom's coordinates as the weight of its energy."""
        coord = self.coord.clone()
        coord[..., _WEIGHT] = coord[..., axis]
        return self._replace(coord=coord)

    def _present(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}


def engine_inputs(
    structures: Sequence[Structure],
    spec: GraphSpec,
    device: torch.device = _CPU,
    *,
    found: Sequence[NeighborList] | None = None,
) -> EngineInputs:
    """Join structures of any sizes, periodic or not, to one frame.

    The own atoms keep their order, and each atom's energy has the weight 1. `mapping` counts through all
    atoms of the structures, also if a list has only some of them as its own.

    Args:
        found: The list of each structure, if it has been searched already.
    """
    found = found or [find_neighbors(structure, spec.rcut) for structure in structures]
    sizes = np.array([len(structure.atype) for structure in structures])
    first_atom = np.cumsum(sizes) - sizes
    n_all = np.array([len(neighbors.owner) for neighbors in found])
    n_own = np.array([neighbors.n_own for neighbors in found])
    source = np.repeat(np.arange(len(found)), n_all)
    is_ghost = np.arange(len(source)) >= (np.cumsum(n_all) - n_all + n_own)[source]
    order = np.argsort(is_ghost, kind="stable")
    source = source[order]

    mapping = np.concatenate([neighbors.owner for neighbors in found])[order] + first_atom[source]
    atype = np.concatenate([structure.atype for structure in structures])
    position = np.concatenate([neighbors.coord for neighbors in found]).take(order, axis=0)
    coord = np.column_stack([position, np.ones(len(source)), source, atype[first_atom][source]])
    arrays = {
        "coord": coord[None],
        "atype": atype[mapping][None],
        "nlist": _padded_list(found, order)[None],
        "mapping": mapping[None],
    }
    for name, extra in spec.extras.items():
        values = [extra_input(structure, name, extra) for structure in structures]
        if name == "aparam":
            arrays[name] = np.concatenate(values)[mapping[: n_own.sum()]][None]
        else:
            arrays[name] = np.array([per_atom[0] for per_atom in values])
    return EngineInputs(
        **{name: to_device(torch.from_numpy(array), device) for name, array in arrays.items()}
    )


def _padded_list(found: Sequence[NeighborList], order: Ints) -> Ints:
    """Return the rows of all lists as (own, width). `order` gives the new order of the lists' atoms."""
    count = np.concatenate([neighbors.length for neighbors in found])
    nlist = np.full((len(count), max(MIN_SIZE, count.max())), -1)
    neighbor = np.concatenate([neighbors.neighbor for neighbors in found])
    if len(found) > 1:
        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        n_all = np.array([len(neighbors.owner) for neighbors in found])
        n_pairs = [len(neighbors.neighbor) for neighbors in found]
        neighbor = place.take(neighbor + np.repeat(np.cumsum(n_all) - n_all, n_pairs))
    nlist[np.arange(nlist.shape[1]) < count[:, None]] = neighbor
    return nlist
