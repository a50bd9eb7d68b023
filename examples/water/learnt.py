"""Compare the errors of two models on the held-out frames: `python learnt.py BEFORE AFTER`."""

import sys

import dptrain
from dptrain.data.find import find_systems
from dptrain.data.system import Needs
from dptrain.evaluation.test import test_systems

errors = []
for path in sys.argv[1:3]:
    model = dptrain.load(path)
    errors.append(test_systems(model, find_systems(["data/valid"], Needs(model.type_map))))

print(f"\n{'RMSE on held-out frames':<26}{'step 1':>10}{'trained':>10}{'fall':>9}")
for title, key in {
    "energy, eV/atom": "e_peratom",
    "force, eV/Å": "f",
    "virial, eV/atom": "v_peratom",
}.items():
    before, after = (each.rmse(key) for each in errors)
    print(f"{title:<26}{before:>10.4f}{after:>10.4f}{before / after:>8.1f}x")
