"""What a new user meets first: the example, `--help` and `--version`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from inputs import dptrain_command
from paths import ROOT

WATER = ROOT / "examples/water"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run(program, **variables):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | variables
    )


def test_the_example_is_written_whole_as_plain_files(scratch):
    assert "cd 'my runs/water'" in dptrain_command("example", "my runs/water")
    expected = contents(WATER)
    del expected[Path("learnt.py")]
    assert contents("my runs/water") == expected
    assert not any(path.is_symlink() for path in scratch.rglob("*"))


@pytest.mark.parametrize("name", ["input.yaml", "data"])
def test_the_example_overwrites_nothing(scratch, name):
    Path("notes.txt").write_text("mine")
    Path(name).write_text("mine too")
    before = contents(".")
    assert f"{name} exists" in dptrain_command("example", ".", status=1)
    assert contents(".") == before

    Path(name).unlink()
    Path(name).symlink_to("elsewhere")  # which does not exist
    assert f"{name} exists" in dptrain_command("example", ".", status=1)
    Path(name).unlink()
    dptrain_command("example", ".")
    assert Path("notes.txt").read_text() == "mine"


def test_help_imports_nothing_slow():
    slow = "torch=None, ase=None, dpdata=None, numpy=None, pydantic=None, h5py=None, yaml=None"
    done = run(f"import sys; sys.modules.update({slow}); sys.argv[1:] = ['--help']; import dptrain.__main__")
    assert (done.returncode, "example" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
def test_version_has_what_a_bug_report_needs(tmp_path):
    program = "import sys; sys.argv[1:] = ['--version']; import dptrain.__main__"
    done = run(program, CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    facts = dict(line.split(None, 1) for line in done.stdout.splitlines())
    assert facts.keys() == {"dptrain,", "Python", "torch", "Device", "Cache", "Compiler"}
    assert (facts["torch"], facts["Cache"]) == (torch.__version__, str(tmp_path))
    assert "install g++" in facts["Compiler"]
    assert "none found" not in dptrain_command("--version")
