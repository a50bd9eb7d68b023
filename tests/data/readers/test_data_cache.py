"""The data cache: what it drops, and that losing it stops nothing."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from dptrain.data import find
from dptrain.data.find import find_systems
from dptrain.data.readers import cache
from dptrain.data.system import Needs
from dptrain.errors import UserError


@pytest.fixture(autouse=True)
def root(scratch, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(scratch / "cache"))
    monkeypatch.setattr(find, "PARSED_IN_MEMORY", 0)
    return scratch / "cache/dptrain/data"


def opened(name):
    """Open a file as a new process would, writing it first if need be."""
    if not Path(name).exists():
        Path(name).write_text("1\nenergy=-7.0\nO 0 0 0\n")
    cache._in_use.clear()
    return find_systems([name], Needs(["O"]))[0]


def folders(root):
    """The cache's folders, by the name of the file that each stands for."""
    return {Path(json.loads(note.read_text())["path"]).name: note.parent for note in root.glob("*/*.json")}


def test_copies_of_files_that_are_gone_changed_or_long_unused_are_dropped(root):
    for name in ("gone.xyz", "changed.xyz", "unused.xyz", "kept.xyz"):
        opened(name)
    Path("gone.xyz").unlink()
    Path("changed.xyz").write_text("")
    os.utime(folders(root)["unused.xyz"], (0, 0))
    opened("new.xyz")
    assert folders(root).keys() == {"kept.xyz", "new.xyz"}


def test_the_least_recently_used_copies_go_beyond_the_bound(root, monkeypatch):
    opened("a.xyz")
    size = sum(file.stat().st_size for file in folders(root)["a.xyz"].iterdir())
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * size)
    opened("b.xyz")
    for folder in folders(root).values():
        os.utime(folder, (0, folder.stat().st_mtime - 60))
    opened("a.xyz")
    opened("c.xyz")
    assert folders(root).keys() == {"a.xyz", "c.xyz"}
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    opened("b.xyz")
    assert folders(root).keys() == {"b.xyz"}


def test_a_copy_that_is_lost_in_a_run_is_made_again(root):
    systems = [opened(f"{number}.xyz") for number in range(40)]  # more than stay open
    shutil.rmtree(root)
    assert systems[0].frames([0])[0].labels["energy"] == -7
    Path("1.xyz").write_text("1\nenergy=-8.25\nO 0 0 0\n")
    with pytest.raises(UserError, match="rewritten after it was opened"):
        systems[1].frames([0])


def test_a_damaged_copy_is_made_again(root):
    opened("a.xyz")
    (copy,) = (file for file in folders(root)["a.xyz"].iterdir() if not file.suffix)
    copy.unlink()
    copy.write_bytes(b"damaged")
    assert opened("a.xyz").frames([0])[0].labels["energy"] == -7


def test_a_cache_that_fills_up_does_not_stop_a_run(root, monkeypatch):
    def flush(path):
        if path.is_relative_to(root):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(cache, "flush_to_disk", flush)
    assert opened("a.xyz").frames([0])[0].labels["energy"] == -7
    assert [file.name for file in root.glob("*/*")] == ["original.json"]


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(scratch, monkeypatch):
    Path("cache").write_text("a file, in which no folder can be made")
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    assert opened("a.xyz").frames([0])[0].labels["energy"] == -7
