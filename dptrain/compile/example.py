"""The synthetic structure on which every model is traced, and on which frozen files are checked.

It is apart from `trace.py`, whose import of Dynamo takes seconds and fixes the folder of the compile cache.
"""

import numpy as np

from dptrain.graph.build import build_batch
from dptrain.graph.graph import Graph
from dptrain.graph.structure import Structure
from dptrain.model.potential import Potential


def example_graph(model: Potential, cells: int = 4, seed: int = 0) -> Graph:
    """Return the graph of `example_structure`, on which every model is traced and compiled.

    Inductor decides from the example's sizes which loops get threads, and its cache does not record them.
    Compiled on a user's small molecule, a model would run on one core ever after.
    """
    return build_batch([example_structure(model, cells, seed)], model.graph_spec, model.device).graph


def example_structure(model: Potential, cells: int, seed: int) -> Structure:
    """Return a rattled lattice of cells² (cells + 1) atoms of random types.

    Each atom has about 30 neighbours within the model's longest cutoff.
    """
    spec = model.graph_spec
    rng = np.random.default_rng(seed)
    spacing = spec.rcut / 2
    sites = np.indices((cells, cells, cells + 1)).reshape(3, -1).T
    extras = {name: np.zeros(extra.width) for name, extra in spec.extras.items()}
    return Structure(
        coord=spacing * (sites + rng.uniform(-0.3, 0.3, sites.shape)),
        atype=rng.integers(spec.n_types, size=len(sites)),
        box=spacing * np.diag([cells, cells, cells + 1.0]),
        **extras,  # type: ignore[arg-type]
    )
