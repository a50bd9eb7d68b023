"""Runs in DeePMD-kit's own environment: `python other_side.py TASK ARGUMENT...`."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from deepmd.dpmodel.utils.serialization import load_dp_model, save_dp_model
from deepmd.infer import DeepPot
from deepmd.main import main
from deepmd.pt.loss import EnergyStdLoss
from deepmd.pt.model.model import BaseModel, get_model
from deepmd.pt.train.training import Trainer
from deepmd.utils.argcheck import model_args


def train():
    """Train input.json and freeze it. Keep the fresh model, and each step's frames, loss and errors."""
    steps, run, forward = [], Trainer.run, EnergyStdLoss.forward

    def recorded_run(self):
        fresh = self.model.serialize() | {"preset_out_bias": None}  # an array, which it cannot save
        save_dp_model("fresh.dp", {"model": fresh, "model_def_script": {}})
        run(self)

    def recorded_forward(self, inputs, model, label, natoms, learning_rate, **options):
        result = forward(self, inputs, model, label, natoms, learning_rate, **options)
        errors = {name: float(value) for name, value in result[2].items()}
        steps.append({"energies": label["energy"].ravel().tolist(), "loss": result[1].item(), **errors})
        return result

    Trainer.run, EnergyStdLoss.forward = recorded_run, recorded_forward
    main(["--pt", "train", "input.json"])
    main(["--pt", "freeze", "-o", "theirs.pth"])
    Path("steps.json").write_text(json.dumps(steps))


def evaluate(structure, *paths):
    """Evaluate frozen models as a user of DeePMD-kit would."""
    given = np.load(structure)
    for path in paths:
        results = DeepPot(path).eval(given["coord"][None], given["box"][None], given["atype"])
        np.savez(f"{path}.npz", **dict(zip(("energy", "force", "virial"), results, strict=True)))


def evaluate_portable(structure, *paths):
    """Load `.dp` files straight into the PyTorch backend, and check that their scripts build them."""
    given = {name: torch.from_numpy(value)[None] for name, value in np.load(structure).items()}
    for path in paths:
        content = load_dp_model(path)
        script = model_args().normalize_value(content["model_def_script"])
        model_args().check_value(script, strict=True)
        kind, build = BaseModel, get_model
        if script["descriptor"]["type"] == "dpa4c":  # only this backend has it
            from deepmd.pt_expt import model as exportable

            kind, build = exportable.BaseModel, exportable.get_model
        model = kind.deserialize(content["model"]).eval()
        build(script).load_state_dict(model.state_dict())
        out = model(**{name: value.clone() for name, value in given.items()}, do_atomic_virial=True)
        np.savez(f"{path}.npz", **{name: value.detach().numpy() for name, value in out.items()})


def make_reference(folder, other):
    """Fill a folder of `tests/reference` from its input.json, on the structures of an `other` case."""
    script = model_args().normalize_value(json.loads(Path(folder, "input.json").read_text())["model"])
    torch.manual_seed(0)
    model = get_model(script)
    descriptor, bias = model.get_descriptor(), model.get_out_bias()
    with torch.no_grad():
        for tensor in (*model.parameters(), bias):
            tensor += 0.2 * torch.randn_like(tensor)
        for tensor, least in zip(descriptor.get_stat_mean_and_stddev(), (0.0, 0.1), strict=True):
            tensor[..., 0] = least + 0.05 * torch.rand(len(tensor), 1)
    content = {"model": model.serialize(), "model_def_script": script}
    save_dp_model(str(Path(folder, "model.dp")), content)

    known = np.load(Path(other, "expected.npz"))
    arrays = {key: known[key] for key in known if key.endswith((".coord", ".atype", ".box"))}
    seen = {}
    descriptor.register_forward_hook(lambda module, inputs, outputs: seen.update(descriptor=outputs[0]))
    for name in sorted({key.partition(".")[0] for key in arrays}):
        given = {key: arrays.get(f"{name}.{key}") for key in ("coord", "atype", "box")}
        inputs = {key: torch.tensor(value)[None] for key, value in given.items() if value is not None}
        out = model(**inputs, do_atomic_virial=True) | seen
        shapes = {"energy": (), "atom_energy": (-1,), "force": (-1, 3), "virial": (3, 3)}
        shapes |= {"atom_virial": (-1, 3, 3), "descriptor": (len(given["atype"]), -1)}
        arrays |= {f"{name}.{key}": out[key].detach().numpy().reshape(shape) for key, shape in shapes.items()}
    np.savez_compressed(Path(folder, "expected.npz"), **arrays)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
