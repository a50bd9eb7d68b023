"""Write two variants of a benchmark input, for `scripts/benchmark` to time beside it.

`NAME_supercell.json` repeats each cell, and `NAME_elements.json` deals the atoms of the same geometry out to
20 elements. The labels of the second mean nothing.
"""

import argparse
import copy
import json
from pathlib import Path

import numpy as np

ELEMENTS = "H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca"
FRAMES = 20


def write_system(folder: Path, atype: np.ndarray, **arrays: np.ndarray) -> list[str]:
    (folder / "set.000").mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "type.raw", atype, fmt="%d")
    for name, values in arrays.items():
        np.save(folder / "set.000" / f"{name}.npy", values.reshape(len(values), -1))
    return [folder.name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="its first system is used, and must be periodic deepmd/npy")
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--repeat", type=int, nargs=3, default=[1, 2, 5], help="copies along each cell vector"
    )
    options = parser.parse_args()
    config, name = json.loads(options.input.read_text()), options.input.stem
    source = options.input.parent / config["training"]["training_data"]["systems"][0]
    atype = np.loadtxt(source / "type.raw", dtype=int)
    coord, box, energy, force = (
        np.load(source / "set.000" / f"{each}.npy")[:FRAMES] for each in ("coord", "box", "energy", "force")
    )
    config["training"].pop("validation_data", None)

    large, cells = copy.deepcopy(config), box.reshape(-1, 3, 3)
    shifts = np.indices(options.repeat).reshape(3, -1).T @ cells
    copies = shifts.shape[1]
    large["training"]["training_data"]["systems"] = write_system(
        options.folder / f"supercell_{copies}",
        np.tile(atype, copies),
        coord=coord.reshape(len(coord), 1, -1, 3) + shifts[:, :, None],
        box=cells * np.array(options.repeat)[:, None],
        energy=copies * energy,
        force=np.tile(force, copies),
    )
    (options.folder / f"{name}_supercell.json").write_text(json.dumps(large))

    config["model"]["type_map"] = ELEMENTS.split()
    if config["model"]["descriptor"]["type"] == "se_e2_a":
        config["model"]["descriptor"]["sel"] = "auto"
    config["training"]["training_data"]["systems"] = write_system(
        options.folder / "elements",
        np.arange(len(atype)) % 20,
        coord=coord,
        box=box,
        energy=energy,
        force=force,
    )
    (options.folder / f"{name}_elements.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
