"""Data that differs from a stored model's predictions by a known energy for each element."""

from pathlib import Path

import numpy as np
from models import random_structure
from systems import write_system

import dptrain

SHIFTS = {"O": -3.0, "H": 0.5, "C": 20.0, "N": -7.0}


def predict(path, structure, names):
    model = dptrain.load(path)
    return model.predict(structure.coord, [model.type_map.index(each) for each in names], structure.box)


def shifted_data(source, elements):
    """The source's own energies with a shift for each element, and wrong forces. Compositions differ."""
    systems, known = [], dptrain.load(source).type_map
    for seed in range(5):
        cell = random_structure(7 + seed, periodic=True, seed=seed)
        atype = np.random.default_rng(seed).integers(len(elements), size=len(cell.atype))
        names = [elements[each] for each in atype]
        energy = predict(source, cell, [each if each in known else known[0] for each in names]).energy
        labels = {
            "energy": np.array([energy + sum(map(SHIFTS.get, names))]),
            "force": np.zeros((1, len(atype), 3)),
        }
        path = Path(f"data/{seed}").absolute()
        systems.append(
            str(
                write_system(
                    path, atype=atype, coord=cell.coord[None], box=cell.box, type_map=elements, **labels
                )
            )
        )
    return systems
