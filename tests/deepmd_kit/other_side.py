"""Runs in DeePMD-kit's own environment: `python other_side.py TASK ARGUMENT...`."""

import json
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from deepmd.dpmodel.utils.serialization import load_dp_model, save_dp_model
from deepmd.infer import DeepPot
from deepmd.main import main
from deepmd.pt.loss import EnergyStdLoss
from deepmd.pt.train.training import Trainer
from deepmd.pt.train.wrapper import ModelWrapper
from deepmd.utils.argcheck import model_args

# DeePMD-kit's names for the value of a frame and those of its atoms.
VALUE_KEYS = [
    ("global_dipole", "dipole"),
    ("global_polar", "polar"),
    ("dos", "atom_dos"),
    ("gap", "atom_gap"),
]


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


def train_from_random_weights(backend):
    """Train input.json after moving every weight at random, since several layers start at zero.

    Keep the model before and after that move, and at the end; and each step's frames, loss and errors.
    """
    package = f"deepmd.{backend.strip('-').replace('-', '_')}.train"
    trainer = import_module(f"{package}.training").Trainer
    wrapper = import_module(f"{package}.wrapper").ModelWrapper
    steps, run, forward = [], trainer.run, wrapper.forward

    def recorded_run(self):
        def save(path):
            save_dp_model(path, {"model": self.model.serialize(), "model_def_script": {}})

        save("fresh.dp")
        _move_at_random(self.model.parameters())
        save("start.dp")
        run(self)
        save("end.dp")

    def recorded_forward(self, *arguments, label, **options):
        result = forward(self, *arguments, label=label, **options)
        errors = {name: float(value) for name, value in result[2].items()}
        steps.append({"energies": label["energy"].ravel().tolist(), "loss": result[1].item(), **errors})
        return result

    trainer.run, wrapper.forward = recorded_run, recorded_forward
    main([backend, "train", "input.json"])
    Path("steps.json").write_text(json.dumps(steps))


def train_in_folders(*folders):
    """Train the input.json of each folder, with any loss. Keep the fresh model, the last, and each step."""
    steps, run, forward = [], Trainer.run, ModelWrapper.forward

    def recorded_run(self):
        save_dp_model("fresh.dp", {"model": self.model.serialize(), "model_def_script": {}})
        run(self)
        save_dp_model("end.dp", {"model": self.model.serialize(), "model_def_script": {}})

    def recorded_forward(self, coord, *arguments, **options):
        result = forward(self, coord, *arguments, **options)
        errors = {name: float(value) for name, value in result[2].items()}
        steps.append({"coord": coord.flatten(1).sum(1).tolist(), "loss": result[1].item(), **errors})
        return result

    Trainer.run, ModelWrapper.forward = recorded_run, recorded_forward
    for folder in folders:
        with chdir(folder):
            main(["--pt", "train", "input.json"])
            Path("steps.json").write_text(json.dumps(steps))
            steps.clear()


@torch.no_grad()
def _move_at_random(tensors):
    torch.manual_seed(0)
    for tensor in tensors:
        tensor += 0.2 * torch.randn_like(tensor)


def _backend_for(script):
    """Return the module that builds and loads a model. Only the exportable backend has DPA4C."""
    return import_module(
        "deepmd.pt_expt.model"
        if script.get("descriptor", {}).get("type") == "dpa4c"
        else "deepmd.pt.model.model"
    )


def _outputs(model, inputs):
    """Return a model's results. DPA4 gives half of an edge's virial to each atom, which dptrain does not."""
    out = model(**{name: value.clone() for name, value in inputs.items()}, do_atomic_virial=True)
    if getattr(model, "model_type", None) == "SeZM":
        del out["atom_virial"]
    for of_frame, of_atom in VALUE_KEYS:
        if of_frame in out:
            return {"value": out[of_frame], "atom_value": out[of_atom]}
    return out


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
        backend = _backend_for(script)
        model = backend.BaseModel.deserialize(content["model"]).eval()
        backend.get_model(script).load_state_dict(model.state_dict())
        out = _outputs(model, given)
        np.savez(f"{path}.npz", **{name: value.detach().numpy() for name, value in out.items()})


def make_reference(folder, other):
    """Fill a folder of `tests/reference` from its input.json, on the structures of an `other` case."""
    script = model_args().normalize_value(json.loads(Path(folder, "input.json").read_text())["model"])
    with chdir(folder):  # where its pair table lies
        model = _backend_for(script).get_model(script).eval()
    _move_at_random([*model.parameters(), model.get_out_bias()])
    for name, tensor in model.named_buffers():
        least = {"mean": 0.0, "stddev": 0.1}.get(name.rpartition(".")[2])
        if least is not None and tensor.dim() == 1:  # DPA4C has one number for each output
            tensor.copy_(10 * least + torch.rand_like(tensor))
        elif least is not None:
            tensor[..., 0] = least + 0.05 * torch.rand(len(tensor), 1)
    content = {"model": model.serialize(), "model_def_script": script}
    save_dp_model(str(Path(folder, "model.dp")), content)

    known = np.load(Path(other, "expected.npz"))
    arrays = {key: known[key] for key in known if key.endswith((".coord", ".atype", ".box"))}
    seen = {}
    if hasattr(model.atomic_model, "descriptor"):  # a linear model has none
        model.get_descriptor().register_forward_hook(
            lambda _, __, outputs: seen.update(descriptor=outputs[0])
        )
    for name in sorted({key.partition(".")[0] for key in arrays}):
        given = {key: arrays.get(f"{name}.{key}") for key in ("coord", "atype", "box")}
        inputs = {key: torch.tensor(value)[None] for key, value in given.items() if value is not None}
        out = _outputs(model, inputs) | seen
        shapes = {"energy": (), "atom_energy": (-1,), "force": (-1, 3), "virial": (3, 3)}
        shapes |= {"atom_virial": (-1, 3, 3), "descriptor": (len(given["atype"]), -1)}
        shapes |= {"value": (-1,), "atom_value": (len(given["atype"]), -1)}
        arrays |= {
            f"{name}.{key}": out[key].detach().numpy().reshape(shape)
            for key, shape in shapes.items()
            if key in out
        }
    np.savez_compressed(Path(folder, "expected.npz"), **arrays)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
