"""The command lines of DP-GEN, with a stand-in for `dp`. tests/deepmd_kit runs the real ones."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from inputs import dptrain_command, enter, save_model, train, weights, whole_input

# What DP-GEN puts after `train input.json`, the file that it supplies for that, and where it takes it from.
STARTS = [
    (["--finetune", "old/init.pth"], "old/init.pth", "frozen_model.pth"),
    (["--init-model", "old/model.ckpt"], "old/model.ckpt.pt", "model.ckpt.pt"),
    (["--init-frz-model", "old/init.pth"], "old/init.pth", "frozen_model.pth"),
    (["--init-frz-model", "old/init.dp"], "old/init.dp", "frozen_model.pth"),
]


def calls(dp):
    return [line.split() for line in dp.with_suffix(".calls").read_text().splitlines()]


def task(folder, config, *start):
    """Run one training task, and leave only what DP-GEN copies back."""
    train(config, "--skip-neighbor-stat", *start)
    dptrain_command(
        "--pt", "train", "input.json", "--skip-neighbor-stat", "--restart", "model.ckpt"
    )  # a retry
    dptrain_command("--pt", "freeze")
    folder.mkdir()
    for name in ("frozen_model.pth", "model.ckpt.pt", "checkpoint", "lcurve.out"):
        shutil.copyfile(name, folder / name)


@pytest.mark.parametrize(("start", "supplied", "source"), STARTS)
@pytest.mark.slow
def test_a_task_starts_from_the_files_collected_of_the_one_before(
    dp, scratch, systems, start, supplied, source
):
    config = whole_input(systems, numb_steps=2, seed=2**32 - 1)
    config["model"]["descriptor"]["sel"] = [20, 20, 20]
    config["training"]["training_data"]["batch_size"] = [1, 2, 2, 1]
    enter(scratch / "remote0")
    task(scratch / "iter0", config)

    config["training"]["training_data"]["auto_prob"] = "prob_sys_size; 0:3:0.230769; 3:4:0.769231"
    config["model"]["descriptor"]["seed"] = config["model"]["fitting_net"]["seed"] = 2**32 - 2
    config["learning_rate"] |= {"start_lr": 1e-12, "stop_lr": 1e-13}
    enter(scratch / "remote1")
    Path("old").mkdir()
    Path(supplied).symlink_to(scratch / "iter0" / source)
    task(scratch / "iter1", config, *start)
    before = weights(scratch / "iter0/model.ckpt.pt")
    after = weights(scratch / "iter1/frozen_model.pth")
    del before["bias"], after["bias"]  # fine-tuning fits it anew
    torch.testing.assert_close(after, before, rtol=0, atol=1e-9)


def test_pt_changes_only_the_suffix_that_is_left_out(dp, systems):
    source = save_model("model.dp", "dpa1_plain")
    dptrain_command("-b", "pt", "freeze", "-c", source)
    dptrain_command("--pt", "freeze", "-c", source, "-o", "named")
    dptrain_command("--pt", "freeze", "-c", source, "-o", "named.dp")
    assert sorted(map(str, Path().glob("*.*"))) == ["frozen_model.pth", "model.dp", "named.dp", "named.pth"]
    save_model("frozen_model.dp")
    for before, name in ((["--pt"], "frozen_model.pth"), ([], "frozen_model.dp")):
        dptrain_command(*before, "test", "-s", systems[1], "--json")
        assert f'"model": "{name}"' in Path("test.json").read_text()


def test_compress_hands_over_a_pth_as_it_is_and_freezes_anything_else(dp, scratch):
    save_model("frozen_model.dp")
    with zipfile.ZipFile("frozen_model.pth", "w") as script:
        script.writestr("model/constants.pkl", "")
    dptrain_command("--pt", "compress")
    (call,) = calls(dp)
    assert call[:4] == ["--pt", "compress", "-i", str(scratch / "frozen_model.pth")]
    assert Path("frozen_model_compressed.pth").read_text() == "table\n"

    dptrain_command("compress", "-i", "frozen_model.dp", "-o", "md", "-s", 0.1, "-e", 2, "-f", 7)
    assert calls(dp)[1][0] == "convert-backend"
    assert calls(dp)[2][6:] == ["--step=0.1", "--extrapolate=2", "--frequency=7"]
    assert Path("md.pth").read_text() == "table\n"


def test_compress_destroys_no_model(dp):
    save_model("frozen_model.pth")
    assert "is the input" in dptrain_command("compress", "-o", "frozen_model", status=1)
    assert "must end in .pth" in dptrain_command("compress", "-o", "small.dp", status=1)
    Path("frozen_model_compressed.pth").write_text("earlier")
    dp.with_suffix(".fails").touch()
    assert "It said: no table" in dptrain_command("compress", status=1)
    assert Path("frozen_model_compressed.pth").read_text() == "earlier"
    assert not list(Path().glob(".partial*"))
