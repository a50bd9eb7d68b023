"""Checking a model that was read from a `.pb` file against TensorFlow's own results.

DeePMD-kit 3.2.0's conversion from `.pb` drops the `out_bias` of a model that began in PyTorch, silently.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dptrain.errors import UserError
from dptrain.formats import deepmd
from dptrain.graph.build import build_batch
from dptrain.graph.structure import Structure
from dptrain.model.forces import collect, differentiate
from dptrain.model.potential import Potential


def check_against_tensorflow(model: Potential, path: Path) -> None:
    """Both evaluate a bent chain of all the elements, too sparse to fill any list."""
    spec, rng = model.graph_spec, np.random.default_rng(0)
    rcut, atype = spec.lists[0].rcut, np.resize(np.arange(spec.n_types), max(4, spec.n_types))
    coord = rcut * (np.outer(np.arange(len(atype)), [0.4, 0, 0]) + rng.uniform(0, 0.1, (len(atype), 3)))
    arrays: dict[str, Any] = {"coord": coord, "box": np.diag(coord.max(0) + 2 * rcut)}
    for name, extra in spec.extras.items():
        arrays[name] = np.ones((len(atype), extra.width) if name == "aparam" else extra.width)
    batch = build_batch([Structure(atype=atype, origin=str(path), **arrays)], spec)
    ours = collect(differentiate(model, batch.graph, training=False), batch)

    with TemporaryDirectory() as folder:
        system = Path(folder)
        (system / "set.000").mkdir()
        np.savetxt(system / "type.raw", atype, fmt="%d")
        for name, array in (arrays | {"energy": ours.energy.numpy(), "force": ours.force.numpy()}).items():
            np.save(system / "set.000" / f"{name}.npy", array.reshape(1, -1))
        deepmd.test(path, system, detail=system / "out")
        tolerance = {"float64": 1e-8, "float32": 1e-4}[model.config.precision]
        for name, suffix in (("energies", "e"), ("forces", "f")):
            here, there = np.hsplit(np.loadtxt(system / f"out.{suffix}.out", ndmin=2), 2)
            if not np.allclose(here, there, rtol=tolerance, atol=tolerance):
                raise UserError(
                    f"{path}: once DeePMD-kit has converted it, the model's {name} are off by "
                    f"{np.abs(here - there).max():.1e}. Use the .pth or .dp file of this model."
                )
