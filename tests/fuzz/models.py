"""Model files. What is accepted must predict as before, unless a value that matters was hit."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import torch

from dptrain.errors import UserError
from dptrain.formats.any_model import read_model
from dptrain.formats.dp.model import write_dp
from dptrain.formats.stored import describe_model
from dptrain.graph.build import build_batch
from dptrain.graph.structure import Structure
from fuzz import mutations

TESTS = Path(__file__).resolve().parents[1]
CASES = [
    "se_e2_a_exclude",
    "dpa1_v2_attention",
    "dpa2_medium",
    "dpa3_defaults",
    "polar",
    "hybrid",
    "srtab",
    "linear",
]
THEIRS = [TESTS / "reference" / name / "model.dp" for name in CASES]
CHECKPOINT = TESTS / "stored/format-3/se_e2_a_one_side/model.ckpt.pt"
SECTIONS = {"descriptor": "descriptor", "fitting": "fitting_net"}
SECTIONS |= {f"{name}_args": name for name in ("repinit", "repformer", "repflow")}


def energies(stored):
    """Return the atomic energies of a cluster of all types, or None if it does not suit the model."""
    model = stored.model
    rng = np.random.default_rng(0)
    structure = Structure(rng.uniform(0, 3, (6, 3)), np.arange(6) % len(model.config.type_map))
    try:
        graph = build_batch([structure], model.graph_spec).graph
    except UserError:
        return None
    with torch.no_grad():
        return model(graph)[0].numpy()


def opened(path):
    stored = read_model(path)
    list(describe_model(path, stored))
    return stored


def content(path):
    """The tree and the arrays, by h5py alone."""
    with h5py.File(path) as file:
        return json.loads(file.attrs["json"]), {name: file[name][()] for name in file}


def same(first, second):
    return first is not None and np.array_equal(first, second)


BEFORE = {path: energies(read_model(path)) for path in (*THEIRS, CHECKPOINT)}
with TemporaryDirectory() as _folder:
    write_dp(Path(_folder, "ours.dp"), read_model(CHECKPOINT))
    OURS = Path(_folder, "ours.dp").read_bytes()
    OUR_TREE = content(Path(_folder, "ours.dp"))[0]


def sample(rng, folder):
    source = rng.choice([*THEIRS, CHECKPOINT])
    path = folder / "model.dp"
    path.write_bytes(OURS if source == CHECKPOINT else source.read_bytes())
    return path, BEFORE[source]


def dp_tree(rng, folder):
    path, before = sample(rng, folder)
    with h5py.File(path, "r+") as file:
        tree = json.loads(file.attrs["json"])
        del tree["model_def_script"]  # which is not read, and would draw most mutations
        place = mutations.of_tree(rng, tree)
        file.attrs["json"] = json.dumps(tree)
    if same(energies(stored := opened(path)), before) or "@variables" in place:
        return
    # An option has changed the result, so the model must have what the file now says.
    if place[0] == "dptrain":
        assert place[1:] in [(), ("truncate_neighbors",)], place
        return
    place = place[: next((n for n, key in enumerate(place) if isinstance(key, int)), None)]
    ours = mutations.at_path(stored.model.config.model_dump(), [SECTIONS.get(key, key) for key in place[1:]])
    node = mutations.at_path(tree, place[:-1])
    if node.get(place[-1]) is None:  # older files lack some options, but none lacks a length
        assert "rcut" not in place[-1], place
    else:
        given = node[place[-1]]
        assert ours == (sum(given) if isinstance(ours, int) and isinstance(given, list) else given), place


def dp_arrays(rng, folder):
    path, before = sample(rng, folder)
    arrays = content(path)[1]
    name, hollow = mutations.of_hdf5(rng, path)
    after = energies(opened(path))
    assert not hollow, "values that the file does not hold were read"
    if not same(after, before):
        changed = content(path)[1][name]
        sizes = np.abs(changed[changed != 0].astype(float))
        assert np.isfinite(after).all() or sizes.max() > 1e8 or sizes.min() < 1e-99  # these may overflow
        assert changed.dtype.kind in "fiub" and changed.shape == arrays[name].shape
        assert not np.array_equal(changed, arrays[name])


def dp_bytes(rng, folder):
    """DeePMD-kit's files have no checksums."""
    source = rng.choice(THEIRS[:2])
    path = folder / "model.dp"
    path.write_bytes(mutations.of_bytes(rng, source.read_bytes()))
    if not same(energies(opened(path)), BEFORE[source]):
        tree, arrays = content(path)
        old_tree, old_arrays = content(source)
        assert tree != old_tree or any(not np.array_equal(arrays[k], old_arrays[k]) for k in arrays)


def own_dp_bytes(rng, folder):
    """Damage a .dp file of ours, in which only the options have no checksum."""
    (path := folder / "model.dp").write_bytes(mutations.of_bytes(rng, OURS))
    assert same(energies(opened(path)), BEFORE[CHECKPOINT]) or content(path)[0] != OUR_TREE


def checkpoint(rng, folder):
    path = Path(shutil.copy(CHECKPOINT, folder))
    if rng.random() < 0.5:
        # The archive's directory is at its end.
        stored = path.read_bytes()
        start = rng.choice([0, -6000])
        path.write_bytes(stored[:start] + mutations.of_bytes(rng, stored[start:]))
        assert same(energies(opened(path)), BEFORE[CHECKPOINT])
    else:
        mutations.of_tree(rng, tree := torch.load(path, weights_only=True) | {"run": {}})
        torch.save(tree, path)
        energies(opened(path))
