"""The compile cache after kills, in odd places and without a compiler, and what its key depends on."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from inputs import weights, whole_input, write_labelled
from models import model_section

import dptrain
from dptrain import files
from dptrain.compile import cache
from dptrain.compile.native import operators
from dptrain.compile.options import use_lasting_cache
from dptrain.compile.scratch import scratch_folder

PACKAGE = Path(dptrain.__file__).parent
SHARES_HOME = pytest.mark.xdist_group("odd home")

# It leaves a stump of the first object file that it is asked for, and kills the whole job.
DYING_COMPILER = """#!/bin/sh
for word; do
    case $previous$word in -o*.o) echo stump > "$word"; kill -KILL 0;; esac
    previous=$word
done
exec g++ "$@"
"""


def run_training(folder, home, enable_compile=True, **variables):
    """Train a tiny model in a new folder and a process of its own, whose torch is installed under `home`."""
    folder.mkdir()
    systems = [write_labelled(folder / "data", 8, 4, periodic=True)]
    model = model_section("se_e2_r", descriptor={"neuron": [2]})
    config = whole_input(systems, model, numb_steps=2, enable_compile=enable_compile, enable_tabulation=False)
    (folder / "input.json").write_text(json.dumps(config))
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    environment["HOME"] = str(home)
    environment["TMPDIR"] = str(home / "tmp")
    environment["PYTHONPATH"] = os.pathsep.join([str(PACKAGE.parent), str(home / "packages")])
    command = [sys.executable, "-m", "dptrain", "train", "input.json"]
    return subprocess.run(
        command,
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
        start_new_session=True,
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A home with an awkward name, where one job was killed in the assembler and the next one compiled."""
    folder = tmp_path_factory.mktemp("accidents")
    home = folder / "Zoë O'Neil"
    (home / "tmp").mkdir(parents=True)
    (home / "packages").symlink_to(Path(torch.__file__).parents[1])
    compiler = folder / "dying-g++"
    compiler.write_text(DYING_COMPILER)
    compiler.chmod(0o755)

    killed = run_training(folder / "killed", home, CXX=str(compiler), TMPDIR=str(folder))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    after = run_training(folder / "after", home)
    assert after.returncode == 0 and "Compiled in" in after.stderr, after.stderr
    return home


@SHARES_HOME
@pytest.mark.slow
def test_a_warm_cache_trains_compiled_without_a_compiler(home, tmp_path):
    done = run_training(tmp_path / "node", home, CXX="/no/such/compiler", PATH="")
    assert done.returncode == 0 and "Loaded in" in done.stderr, done.stderr
    assert run_training(tmp_path / "eager", home, enable_compile=False).returncode == 0
    compiled, eager = (weights(tmp_path / name / "model.ckpt.pt") for name in ("node", "eager"))
    torch.testing.assert_close(compiled, eager, rtol=1e-7, atol=1e-9)


@SHARES_HOME
@pytest.mark.slow
def test_a_run_with_an_unwritable_home_uses_the_spare_cache(home, tmp_path):
    spare = tmp_path / f"dptrain-{os.getuid()}"
    shutil.copytree(home / ".cache" / "dptrain", spare)
    spare.chmod(0o700)
    done = run_training(tmp_path / "run", home, HOME="/dev/null/home", TMPDIR=str(tmp_path))
    assert done.returncode == 0 and "Loaded in" in done.stderr, done.stderr
    assert f"so the cache is in {spare}" in done.stderr


@pytest.fixture
def no_home(tmp_path, monkeypatch):
    """Leave only the temporary folder to write in, and return the usual name of the spare cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"dptrain-{os.getuid()}"


def test_the_spare_cache_is_private(no_home):
    assert files.cache_root() == no_home
    assert stat.S_IMODE(no_home.stat().st_mode) == 0o700


@pytest.mark.parametrize("flaw", ["open to others", "a link", "a file", "another user's"])
def test_a_spare_cache_that_others_could_fill_is_not_used(no_home, flaw, monkeypatch):
    if flaw == "open to others":
        no_home.mkdir()
        no_home.chmod(0o777)
    elif flaw == "a link":
        no_home.symlink_to(tempfile.mkdtemp())
    elif flaw == "a file":
        no_home.touch(mode=0o600)
    else:
        someone_else = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: someone_else)
        no_home = no_home.with_name(f"dptrain-{someone_else}")
        no_home.mkdir(mode=0o700)
    root = files.cache_root()
    assert root.resolve() != no_home.resolve()
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_a_cache_folder_that_cannot_be_made_is_passed_over(no_home, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/dev/null/inductor")
    assert use_lasting_cache().parent == no_home


def test_a_cache_that_has_become_read_only_is_still_read(no_home, tmp_path, monkeypatch):
    def place_entry():
        monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
        use_lasting_cache()
        return cache.entry_path("facts")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    cache.save_entry(place_entry(), {"name": b"content"})
    monkeypatch.setattr(files, "can_write_in", lambda folder: False)  # permissions do not bind root
    path = place_entry()
    assert path.is_relative_to(no_home)
    assert cache.load_entry(path, dict) == {"name": b"content"}


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped"])
def test_a_damaged_entry_counts_as_missing(tmp_path, damage):
    path = tmp_path / "entry"
    cache.save_entry(path, {"library.so": b"machine code"})
    whole = path.read_bytes()
    damaged = {"emptied": b"", "cut": whole[:-30], "flipped": whole.replace(b"machine", b"mAchine")}
    path.write_bytes(damaged[damage])
    assert cache.load_entry(path, dict) is None


def test_build_folders_that_were_left_long_ago_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    two_days_ago = time.time() - 2 * 24 * 3600
    for name in "dptrain-build-old", "dptrain-build-in-use", "other":
        (tmp_path / name / "ab").mkdir(parents=True)
    for name in "dptrain-build-old", "other":
        os.utime(tmp_path / name, (two_days_ago, two_days_ago))
    scratch_folder().cleanup()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dptrain-build-in-use", "other"]


MODULE = '''
"""A module."""
class Options(Section):
    """A class."""
    folded: ClassVar[dict[str, str]] = {"old": "An old key."}
    rcut: float = Field(6.0, description="The cutoff.")
    def scale(self, x):
        """A method."""
        return activation("tanh", 2 * x)  # a comment
'''


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("A module.", "Other\n\nwords.", True),
        ("A class.", "Other words.", True),
        ('"""A method."""', "", True),
        ("a comment", "other\n# words", True),
        ("The cutoff.", "Other words.", True),
        ("An old key.", "Other words.", True),
        ("2 * x", "3 * x", False),
        ("2 * x", "2 + x", False),
        ('"tanh"', '"silu"', False),
        ("6.0", "5.0", False),
    ],
)
def test_only_a_change_of_the_computation_changes_the_key(tmp_path, old, new, is_same):
    for name, text in {"before": MODULE, "after": MODULE.replace(old, new)}.items():
        (tmp_path / name / "model").mkdir(parents=True)
        (tmp_path / name / "model" / "module.py").write_text(text)
    assert (cache.source_hash(tmp_path / "before") == cache.source_hash(tmp_path / "after")) == is_same


@pytest.mark.parametrize(
    ("added", "is_same"), [('// a "remark\n\n/* and\nanother */', True), ("int more;", False)]
)
def test_only_a_change_of_their_code_rebuilds_the_kernels(tmp_path, added, is_same):
    copy = shutil.copytree(PACKAGE / "compile" / "native", tmp_path / "native")
    with (copy / "simd.h").open("a") as header:
        header.write(f"{added}\n")
    assert (operators.source(folder=copy) == operators.source()) == is_same
