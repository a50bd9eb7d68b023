"""Compare the forces that LAMMPS dumped with dptrain's: compare.py MODEL DUMP"""

import sys

import ase.io
import numpy as np

from dptrain.ase import Calculator

model, dump = sys.argv[1:]
atoms = ase.io.read(dump, format="lammps-dump-text")
theirs, calculator = atoms.get_forces(), Calculator(model)
error = np.abs(calculator.get_forces(atoms) - theirs).max()
print(f"The forces of LAMMPS, up to {np.abs(theirs).max():.2f} eV/Å, are dptrain's to {error:.1e} eV/Å.")
if not error < (1e-6 if calculator.predictor.config.precision == "float64" else 1e-3):
    sys.exit("That is too far. Are the types mixed up?")
