"""Model files that are damaged, foreign, old or hostile."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from inputs import dptrain_command
from models import DESCRIPTORS, random_model
from paths import REFERENCE

from dptrain.deploy import freeze
from dptrain.errors import UserError
from dptrain.formats.any_model import read_model
from dptrain.formats.checkpoint import Checkpoint, write_checkpoint
from dptrain.formats.stored import StoredModel
from dptrain.graph.neighbor_stats import NeighborStats

pytestmark = pytest.mark.usefixtures("scratch")


def edited(case, place, value):
    """A copy of a reference model with one entry of its JSON replaced, or removed if `value` is `...`."""
    shutil.copy(REFERENCE / case / "model.dp", "edited.dp")
    with h5py.File("edited.dp", "a") as file:
        node = tree = json.loads(file.attrs["json"])
        *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
        for key in parents:
            node = node[key]
        if isinstance(value, np.ndarray):
            file[node[last]][...] = value
        elif value is ...:
            del node[last]
        else:
            node[last] = value
        file.attrs["json"] = json.dumps(tree)
    return Path("edited.dp")


def save(model, path="model.ckpt.pt"):
    write_checkpoint(
        Path(path),
        Checkpoint({"": StoredModel(model, NeighborStats({"sel": [9, 9, 9]}, 0.9), "a test", 1)}, {}),
    )
    return Path(path)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("model.type", "spin_ener", "spin_ener"),
        ("model.descriptor.type", "se_a_mask", "se_a_mask"),
        ("model.descriptor.@version", 9, "version 9"),
        ("model.fitting.@version", 9, "version 9"),
        ("model.descriptor.use_econf_tebd", True, "use_econf_tebd"),
        ("model.fitting.type", "population", "population"),
        ("model.fitting.exclude_types", [1], "exclude_types"),
        ("model.descriptor.@variables.davg", np.arange(4.0), "davg differs"),
        ("model.@variables.out_bias", np.array(np.nan), "out_bias holds NaN"),
        ("model.descriptor.attn", 11, "in_proj.w has shape"),
        (
            "model.descriptor.attention_layers.attention_layers.1.attention_layer.smooth",
            True,
            "smooth is true",
        ),
        ("model.descriptor.embeddings", ..., "embeddings is missing"),
        ("model.descriptor", ..., "damaged"),
        ("model.@variables.out_bias", "/elsewhere", "not stored in the file"),
        ("model.descriptor.rcut_smth", ..., "rcut_smth is missing"),
        ("model.descriptor.@variables.dstd", np.array(0.0), "holds a zero"),
        ("dptrain", {"format": 99}, "newer dptrain"),
    ],
)
def test_what_we_cannot_reproduce_is_refused_by_name(place, value, message):
    with pytest.raises(UserError, match=f"edited.dp: .*{message}"):
        read_model(edited("dpa1_water", place, value))


def test_a_radial_model_with_a_net_for_each_pair_is_refused():
    with pytest.raises(UserError, match="a net for each pair of types"):
        read_model(edited("se_e2_r_exclude", "model.descriptor.type_one_side", False))


def test_older_files_are_read():
    def bias(path):
        return read_model(path).model.bias

    both = bias(REFERENCE / "se_e2_a_water/model.dp")
    fitting_only = bias(edited("se_e2_a_water", "model.@variables", ...))
    out_only = bias(edited("se_e2_a_water", "model.fitting.@variables.bias_atom_e", np.array(0.0)))
    assert out_only.all() and fitting_only.all()
    torch.testing.assert_close(fitting_only + out_only, both)
    assert read_model(
        edited("dpa1_concat_davg", "model.descriptor.use_tebd_bias", ...)
    ).model.config.descriptor.use_tebd_bias


@pytest.mark.parametrize("name", ["model.ckpt.pt", "frozen_model.dp"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_file_that_is_cut_short_gets_a_clear_error(name, kept):
    save(random_model("se_e2_a"))
    dptrain_command("freeze", "-c", "model.ckpt")
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(kept * len(content))])
    assert "cut short" in dptrain_command("show", name, status=1)


@pytest.mark.parametrize("name", ["model.ckpt.pt", "frozen_model.dp"])
def test_a_flipped_bit_is_noticed(name):
    save(model := random_model("se_e2_a"))
    dptrain_command("freeze", "-c", "model.ckpt")
    content = bytearray(Path(name).read_bytes())
    content[content.index(model.bias.numpy().tobytes())] ^= 1
    Path(name).write_bytes(content)
    assert "damaged" in dptrain_command("show", name, status=1)


def test_options_far_beyond_the_files_size_build_nothing():
    with pytest.raises(UserError, match=r"edited\.dp is damaged: its options call for"):
        read_model(edited("dpa1_water", "model.fitting.neuron", [4000, 4000]))


def test_our_files_are_recognised_under_any_name():
    model = random_model("se_e2_a")
    freeze.freeze(save(model, "graph.000.pth"), Path("frozen.dp"))
    stored = read_model(Path("frozen.dp").rename("graph.001.pb"))
    assert (stored.model.config.descriptor.sel, stored.neighbor_stats.shortest) == (
        model.config.descriptor.sel,
        0.9,
    )


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("name", ["model.ckpt.pt", "model.dp"])
def test_loading_runs_no_code(name):
    torch.save({"dptrain_format": 1, "model": RunsCode()}, name)
    assert "holds Python objects" in dptrain_command("show", name, status=1)
    assert not Path("ran").exists()


def test_a_multi_task_checkpoint_names_its_branches():
    torch.save({"model": {"_extra_state": {"model_params": {"model_dict": {"a": {}, "b": {}}}}}}, "theirs.pt")
    assert "branches a, b. Pick one with --head" in dptrain_command("freeze", "-c", "theirs.pt", status=1)


def test_deepmds_formats_say_how_to_get_dp(monkeypatch):
    monkeypatch.setenv("PATH", "")
    save(random_model("se_e2_a"))
    assert "pip install 'deepmd-kit[torch]" in dptrain_command(
        "convert", "model.ckpt.pt", "out.pth", status=1
    )
    assert "must be .dp, .pt2, .pth or .pb" in dptrain_command("convert", "model.ckpt.pt", "out.h5", status=1)


def test_a_file_that_reads_back_wrongly_does_not_replace_the_old_one(monkeypatch):
    write = freeze.write_dp
    monkeypatch.setattr(
        freeze, "write_dp", lambda path, _: write(path, StoredModel(other, NeighborStats(), "", 0))
    )
    other = random_model("se_e2_a", activation="silu")  # the same weights
    save(random_model("se_e2_a"))
    Path("frozen_model.dp").write_text("earlier")
    assert "differs from model.ckpt.pt in its energy" in dptrain_command(
        "freeze", "-c", "model.ckpt", status=1
    )
    assert sorted(path.name for path in Path().iterdir()) == ["frozen_model.dp", "model.ckpt.pt"]
    assert Path("frozen_model.dp").read_text() == "earlier"


@pytest.mark.parametrize("g1_dim", [12, 16])
def test_a_model_that_deepmd_would_misread_is_marked_as_ours(g1_dim):
    save(
        random_model("dpa2", descriptor={"repformer": DESCRIPTORS["dpa2"]["repformer"] | {"g1_dim": g1_dim}})
    )
    assert "Only dptrain will load" in dptrain_command("freeze", "-c", "model.ckpt")
    with h5py.File("frozen_model.dp") as file:
        assert json.loads(file.attrs["json"])["model"]["descriptor"]["@version"] > 4
