"""How much a model evaluates at once on its device: the size of a batch, and of a large frame's domains.

A model's memory follows the *slots* of its neighbour list, which are its atoms times the most neighbours of
any of them. What a slot costs depends on the networks, and with attention or angles on the density too. So it
is measured, on a few atoms of the structure at hand.
"""

import logging
import math
import resource
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dptrain.graph.ghosts import engine_inputs
from dptrain.graph.neighbor_list import NeighborList
from dptrain.graph.structure import Structure
from dptrain.model.potential import Potential
from dptrain.model.prediction import eager_function

log = logging.getLogger(__name__)

# On a CPU, batches of more slots than these are no faster. They are about 200 atoms of water.
CPU_BATCH_SLOTS = 20_000
# The atoms that are searched before any of them is evaluated, which also bounds a batch.
_CPU_CHUNK_ATOMS = 2_000
_GPU_CHUNK_ATOMS = 20_000
# The share of the free memory that is planned for. A model that passes messages may have all of it for a
# frame that then stays whole, since in domains that would take several times as long.
_USUAL_SHARE = 0.5
# On a CPU, domains of more bytes than these are no faster.
_CPU_DOMAIN_BYTES = 2**30

_PROBED_SLOTS = 3_000
# The peak of a pass, in units of what it saves for its gradient. The benchmark's models have 1.1 to 1.6.
_PEAK_PER_SAVED = 2.0
# One measurement serves all lists whose widths are within this factor of one another.
_WIDTH_STEP = 1.25


class MemoryPlan:
    """Sizes the work of one model for the memory that its device had free when that was first asked.

    Attributes:
        chunk_atoms: The most atoms of several structures that are worth handing to the model together.
    """

    def __init__(self, model: Potential) -> None:
        self._model = model
        self._is_on_gpu = model.device.type == "cuda"
        self._slot_bytes: dict[tuple[float, int], float] = {}
        self._has_warned = False
        self.chunk_atoms = _GPU_CHUNK_ATOMS if self._is_on_gpu else _CPU_CHUNK_ATOMS

    def batch_slots(self, structure: Structure, neighbors: NeighborList) -> int:
        """Return the most slots of a batch of several structures, of which this one is the densest."""
        if not self._is_on_gpu:
            return CPU_BATCH_SLOTS
        return int(_USUAL_SHARE * self._free_bytes / self._bytes_per_slot(structure, neighbors))

    def domain_atoms(self, structure: Structure, neighbors: NeighborList) -> int | None:
        """Return the most atoms of a domain, or None if the structure is evaluated whole."""
        width = max(neighbors.width, 1)
        if neighbors.n_own * width <= CPU_BATCH_SLOTS:
            return None
        atom_bytes = width * self._bytes_per_slot(structure, neighbors)
        domain_bytes = _USUAL_SHARE * self._free_bytes
        if not self._is_on_gpu:
            domain_bytes = min(domain_bytes, _CPU_DOMAIN_BYTES)
        whole_bytes = self._free_bytes if self._model.descriptor.exchanges else domain_bytes
        if neighbors.n_own * atom_bytes <= whole_bytes:
            return None
        if self._model.descriptor.exchanges and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{structure.origin} could take {neighbors.n_own * atom_bytes / 1e9:.2g} GB, and "
                f"{self._free_bytes / 1e9:.2g} GB are free. It is evaluated in parts and uncompiled, which "
                "gives the same results and takes several times as long."
            )
        return max(1, int(domain_bytes / atom_bytes))

    @cached_property
    def _free_bytes(self) -> int:
        # Asked only once, since the allocators keep what an evaluation has freed.
        return free_memory(self._model.device)

    def _bytes_per_slot(self, structure: Structure, neighbors: NeighborList) -> float:
        width = max(neighbors.width, 1)
        key = (neighbors.rcut, int(math.log(width, _WIDTH_STEP)))
        if key not in self._slot_bytes:
            probed = _most_crowded(neighbors)
            saved = _saved_bytes(self._model, structure, probed)
            self._slot_bytes[key] = _PEAK_PER_SAVED * saved / (probed.n_own * width)
        return self._slot_bytes[key]


def saved_per_atom(model: Potential, structure: Structure, neighbors: NeighborList) -> float:
    """Return the bytes that each further atom like these makes an eager pass save for its gradient."""
    probed = _most_crowded(neighbors)
    once, twice = (_saved_bytes(model, structure, probed, copies) for copies in (1, 2))
    return (twice - once) / probed.n_own


def _most_crowded(neighbors: NeighborList) -> NeighborList:
    """Return the list of the few atoms on which a model is measured."""
    return neighbors.domain(np.argsort(-neighbors.length)[: -(-_PROBED_SLOTS // max(neighbors.width, 1))])


def _saved_bytes(model: Potential, structure: Structure, neighbors: NeighborList, copies: int = 1) -> int:
    """Return the bytes that an eager pass over a list saves for its gradient, without the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    sizes = {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    inputs = engine_inputs([structure] * copies, model.graph_spec, model.device, found=[neighbors] * copies)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        eager_function(model)(inputs)
    return sum(sizes.values())


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still take on a device, within the limits of its job."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    used = _sizes_in(Path("/proc/self/status"))
    free = [_sizes_in(Path("/proc/meminfo"))["MemAvailable"]]
    free += [limit - used["VmRSS"] for limit in _cgroup_limits()]
    for kind, name in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            free.append(limit - used[name])
    return min(free)


def _sizes_in(path: Path) -> dict[str, int]:
    """Read the lines of the form `Name: 123 kB`, as bytes."""
    rows = (line.split() for line in path.read_text(errors="replace").splitlines() if line.endswith(" kB"))
    return {row[0].removesuffix(":"): 1024 * int(row[1]) for row in rows}


def _cgroup_limits() -> list[int]:
    """Return the limits on the memory of this process's control group and its parents, as Slurm sets them."""
    files = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            if not controllers:  # version 2
                files.append(Path(f"/sys/fs/cgroup{folder}/memory.max"))
            elif controllers == "memory":
                files.append(Path(f"/sys/fs/cgroup/memory{folder}/memory.limit_in_bytes"))
    values = (file.read_text().strip() for file in files if file.exists())
    return [int(value) for value in values if value != "max"]
