"""Make the example's data: water clusters and small cells, labelled with GFN2-xTB.

    pip install tblite
    OMP_NUM_THREADS=1 python scripts/make_example_data.py examples/water/data

A periodic GFN2-xTB calculation takes seconds, which is too slow for dynamics. So a classical
force field proposes the structures, and GFN2-xTB computes every label.
"""

import argparse
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tblite.interface import Calculator

BOHR = 0.529177210903  # Å
HARTREE = 27.211386245988  # eV
BOLTZMANN = 8.617333e-5  # eV/K
MOLECULE_VOLUME = 29.9  # Å³ at 1 g/cm³

# Molecules: (training frames, held-out frames).
CLUSTERS = {1: (60, 10), 2: (160, 20), 3: (160, 20), 4: (160, 20), 6: (160, 20), 8: (160, 20)}
CELLS = {4: (100, 16), 6: (70, 12), 8: (44, 8), 12: (16, 4)}

# A flexible three-site model, with the bond and angle of a GFN2-xTB molecule.
BOND, BOND_STIFFNESS = 0.965, 40.0  # Å, eV/Å²
H_TO_H, BEND_STIFFNESS = 1.56, 8.0  # Å, eV/Å²
CHARGES = np.array([-0.84, 0.42, 0.42])
SIGMA, EPSILON = 3.1, 0.0067  # Å, eV; between oxygens
CUTOFF = 5.5  # Å
STEPS_PER_FRAME = 200


def classical_forces(coord: np.ndarray, box: np.ndarray | None) -> np.ndarray:
    """Return forces in eV/Å on (atoms, 3) positions ordered O H H O H H ..."""
    n_atoms = len(coord)
    vectors = coord[:, None] - coord[None]
    if box is None:
        shifts = np.zeros((1, 3))
    else:
        vectors -= np.round(vectors @ np.linalg.inv(box)) @ box
        shifts = np.array(list(itertools.product((0, -1, 1), repeat=3))) @ box
    vectors = vectors[None] + shifts[:, None, None]
    squares = np.einsum("sijx,sijx->sij", vectors, vectors)
    molecule = np.arange(n_atoms) // 3
    squares[0, molecule[:, None] == molecule] = np.inf
    image, i, j = np.nonzero(squares < CUTOFF**2)
    r = np.sqrt(squares[image, i, j])
    push = 14.4 * CHARGES[i % 3] * CHARGES[j % 3] * (1 / r**2 - 1 / CUTOFF**2)
    sixth = (SIGMA / r) ** 6
    push += (i % 3 + j % 3 == 0) * 24 * EPSILON * (2 * sixth**2 - sixth) / r
    push += 40 * np.maximum(1.45 - r, 0)  # or a hydrogen could fall into another molecule's oxygen
    forces = np.zeros_like(coord)
    np.add.at(forces, i, (push / r)[:, None] * vectors[image, i, j])

    springs = ((0, 1, BOND, BOND_STIFFNESS), (0, 2, BOND, BOND_STIFFNESS), (1, 2, H_TO_H, BEND_STIFFNESS))
    for a, b, rest, stiffness in springs:
        spring = coord[a::3] - coord[b::3]
        pull = stiffness * (1 - rest / np.linalg.norm(spring, axis=1, keepdims=True)) * spring
        forces[a::3] -= pull
        forces[b::3] += pull

    if box is None:  # a soft wall keeps a hot cluster from evaporating
        outward = coord - coord.mean(axis=0)
        radius = np.linalg.norm(outward, axis=1, keepdims=True)
        forces -= 0.5 * np.maximum(radius - 0.6 - 1.9 * (n_atoms / 3) ** (1 / 3), 0) * outward / radius
    return forces


def random_box(n_molecules: int, rng: np.random.Generator) -> np.ndarray:
    """Return a sheared cell with a density between 0.8 and 1.25 g/cm³."""
    strain = rng.uniform(-0.06, 0.06, (3, 3))
    box = np.eye(3) + (strain + strain.T) / 2
    volume = n_molecules * MOLECULE_VOLUME / rng.uniform(0.8, 1.25)
    return box * (volume / np.linalg.det(box)) ** (1 / 3)


def random_molecules(n_molecules: int, box: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (atoms, 3) positions of randomly turned molecules, spread over a cell."""
    centers = rng.random((1, 3))
    while len(centers) < n_molecules:
        candidates = rng.random((200, 3))
        gaps = candidates[:, None] - centers
        nearest = np.linalg.norm((gaps - np.round(gaps)) @ box, axis=-1).min(axis=1)
        centers = np.vstack([centers, candidates[nearest.argmax()]])
    height = np.sqrt(BOND**2 - H_TO_H**2 / 4)
    molecule = np.array([[0, 0, 0], [H_TO_H / 2, height, 0], [-H_TO_H / 2, height, 0]])
    turns = np.linalg.qr(rng.normal(size=(n_molecules, 3, 3))).Q
    return ((centers @ box)[:, None] + molecule @ turns).reshape(-1, 3)


def trajectory(
    n_molecules: int, periodic: bool, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield positions and cells from Langevin dynamics, with a new temperature and cell for each."""
    box = random_box(n_molecules, rng)
    coord = random_molecules(n_molecules, box, rng)
    velocity = np.zeros_like(coord)
    # Masses do not change which structures are sampled, so all are 1 and the step can be long.
    time_step, damping = 0.07, 0.97
    while True:
        thermal_speed = np.sqrt(BOLTZMANN * rng.uniform(300, 700))
        growth = (random_box(n_molecules, rng) - box) / (STEPS_PER_FRAME // 2)
        for step in range(STEPS_PER_FRAME):
            if periodic and step < STEPS_PER_FRAME // 2:
                coord = coord + np.repeat(coord[::3] @ np.linalg.solve(box, growth), 3, axis=0)
                box = box + growth
            # The clip matters only while the random start is being untangled.
            velocity += time_step * classical_forces(coord, box if periodic else None).clip(-10, 10)
            coord = coord + time_step / 2 * velocity
            kick = thermal_speed * np.sqrt(1 - damping**2) * rng.normal(size=coord.shape)
            velocity = damping * velocity + kick
            coord = coord + time_step / 2 * velocity
        if periodic:
            yield coord - np.repeat(np.floor(coord[::3] @ np.linalg.inv(box)) @ box, 3, axis=0), box
        else:
            yield coord - coord.mean(axis=0), None


def label(coord: np.ndarray, box: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the energy in eV, forces in eV/Å and, for a cell, virial = −dE/dstrain in eV."""
    calculator = Calculator(
        "GFN2-xTB",
        np.tile([8, 1, 1], len(coord) // 3),
        coord / BOHR,
        lattice=None if box is None else box / BOHR,
        periodic=np.full(3, box is not None),
    )
    calculator.set("verbosity", 0)
    result = calculator.singlepoint()
    labels = {"energy": result.get("energy") * HARTREE, "force": -result.get("gradient") * HARTREE / BOHR}
    if box is not None:
        labels["virial"] = -result.get("virial") * HARTREE
    return labels


def write_system(
    path: Path, n_molecules: int, periodic: bool, n_frames: int, rng: np.random.Generator
) -> None:
    rows = []
    compile_run = 5
    for coord, box in itertools.islice(
        trajectory(n_molecules, periodic, rng), compile_run, compile_run + n_frames
    ):
        # Round first, so that the labels belong to the stored structure exactly.
        coord = coord.astype(np.float32).astype(np.float64)
        if box is None:
            rows.append({"coord": coord, **label(coord, None)})
        else:
            box = box.astype(np.float32).astype(np.float64)
            rows.append({"coord": coord, "box": box, **label(coord, box)})

    shutil.rmtree(path, ignore_errors=True)
    (path / "set.000").mkdir(parents=True)
    (path / "type.raw").write_text("0\n1\n1\n" * n_molecules)
    (path / "type_map.raw").write_text("O\nH\n")
    if not periodic:
        (path / "nopbc").touch()
    for name in rows[0]:
        values = np.array([row[name] for row in rows])
        if name != "energy":
            values = values.reshape(n_frames, -1).astype(np.float32)
        np.save(path / "set.000" / f"{name}.npy", values)


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the example's water data with GFN2-xTB.")
    parser.add_argument("folder", type=Path, help="where train/ and valid/ are written")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for kind, periodic, sizes in (("cluster", False, CLUSTERS), ("cell", True, CELLS)):
        for n_molecules, counts in sizes.items():
            for held_out, split in enumerate(("train", "valid")):
                # Each system has a trajectory of its own, so held-out frames are independent.
                rng = np.random.default_rng([args.seed, periodic, n_molecules, held_out])
                path = args.folder / split / f"{kind}_{n_molecules:02d}"
                write_system(path, n_molecules, periodic, counts[held_out], rng)
                print(f"{path}: {counts[held_out]} frames", flush=True)


if __name__ == "__main__":
    main()
