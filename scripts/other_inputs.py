"""Write an input for each kind of model beside the plain energy ones, for `scripts/benchmark` to time.

The networks have the sizes of DeePMD-kit's examples. The two pair tables are made up, which costs no time.
"""

import argparse
import json
from pathlib import Path

import numpy as np

WATER = ["O", "H"]
ENERGY_LOSS = {"start_pref_e": 0.02, "limit_pref_e": 1, "start_pref_f": 1000, "limit_pref_f": 1}
TENSOR_LOSS = {"type": "tensor", "pref": 1.0, "pref_atomic": 1.0}


def descriptor(kind: str, sel: int | list[int], rcut: float, **keys: object) -> dict:
    return {
        "type": kind,
        "sel": sel,
        "rcut": rcut,
        "rcut_smth": 0.5,
        "neuron": [25, 50, 100],
        "seed": 1,
    } | keys


def nets(section: dict, width: int = 240, **fitting: object) -> dict:
    return {"descriptor": section, "fitting_net": {"neuron": [width] * 3, "seed": 1} | fitting}


def write_table(path: Path, end: float, power: int, strength: float) -> str:
    """Write a power of the distance for the three pairs of water's elements, and return the file's path."""
    r = np.arange(0.001, end + 0.002, 0.001)
    np.savetxt(path, np.column_stack([r, *(strength * factor / (r + 0.5) ** power for factor in (4, 2, 1))]))
    return str(path.resolve())


def value_inputs() -> dict[str, tuple[dict, dict]]:
    """Return a model and a loss by name, which is also that of the data's folder."""
    one_side = {"type_one_side": True}
    oxygen = {"type_map": WATER, "atom_exclude_types": [1]}
    dipole = descriptor("se_e2_a", [46, 92], 4.0, rcut_smth=3.8, axis_neuron=6, **one_side)
    polar = descriptor("se_e2_a", [46, 92], 6.0, rcut_smth=5.8, axis_neuron=16, **one_side)
    dos = descriptor("se_e2_a", [90], 6.0, rcut_smth=1.8, axis_neuron=8, **one_side)
    dpa1 = descriptor("dpa1", 120, 6.0, axis_neuron=16, attn_layer=0, **one_side)
    bands = {"type": "property", "property_name": "band_prop", "task_dim": 3, "intensive": True}
    dos_loss = {f"{end}_pref_{term}": 1.0 for end in ("start", "limit") for term in ("dos", "ados")}
    return {
        "dipole": (oxygen | nets(dipole, 100, type="dipole"), TENSOR_LOSS),
        "polar": (oxygen | nets(polar, 100, type="polar", fit_diag=False), TENSOR_LOSS),
        "dos": ({"type_map": ["Si"]} | nets(dos, 120, type="dos", numb_dos=250), {"type": "dos"} | dos_loss),
        "property": ({"type_map": ["H", "C", "N", "O"]} | nets(dpa1, **bands), {"type": "property"}),
    }


def energy_models(folder: Path) -> dict[str, dict]:
    """Return models of water by name. Their tables are written into `folder`."""
    plain = nets(descriptor("se_atten_v2", 120, 6.0, axis_neuron=16, attn_layer=0))
    attention = nets(descriptor("se_atten", 138, 6.0, axis_neuron=16, type_one_side=True))
    repulsion = {"use_srtab": write_table(folder / "repulsion.txt", 6.0, 4, 1.0), "smin_alpha": 0.1}
    dispersion = write_table(folder / "dispersion.txt", 10.0, 6, -1.0)
    table = {"type": "pairtab", "tab_file": dispersion, "rcut": 10.0, "sel": 534}
    parts = [
        descriptor("se_e2_a", [20, 40], 4.0, neuron=[10, 20, 40], axis_neuron=4),
        descriptor("se_e2_r", [46, 92], 6.0, neuron=[5, 10, 20]),
    ]
    return {
        "srtab": plain | repulsion | {"sw_rmin": 0.8, "sw_rmax": 1.0},
        "linear": {"type": "linear_ener", "weights": "sum", "models": [plain, table]},
        "linear_attention": {"type": "linear_ener", "weights": "sum", "models": [attention, table]},
        "hybrid": nets({"type": "hybrid", "list": parts}),
        "se_e3": nets(descriptor("se_e3", [46, 92], 5.8, neuron=[2, 4, 8])),
        "se_e3_tebd": nets(descriptor("se_e3_tebd", 40, 4.0, neuron=[2, 4, 8])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has systems under water, dipole, polar, dos and property")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    values = value_inputs()
    energies = energy_models(options.folder)
    inputs = values | {name: ({"type_map": WATER} | model, ENERGY_LOSS) for name, model in energies.items()}
    for name, (model, loss) in inputs.items():
        data = options.data.resolve() / (name if name in values else "water")
        systems = sorted(str(path.parent) for path in data.glob("*/type.raw"))
        training = {"training_data": {"systems": systems, "batch_size": 1}, "numb_steps": 1000, "seed": 10}
        learning_rate = {"start_lr": 1e-3, "stop_lr": 1e-5, "decay_steps": 50}
        config = {"model": model, "learning_rate": learning_rate, "loss": loss, "training": training}
        (options.folder / f"{name}.json").write_text(json.dumps(config, indent=2))
        if name == "property":  # one of its molecules is very little work
            training["training_data"]["batch_size"] = 16
            (options.folder / "property_16.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
