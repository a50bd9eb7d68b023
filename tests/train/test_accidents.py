"""Signals, closed terminals and changed names, for a job of one process."""

import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from inputs import assert_same_run, enter, terminate, train, whole_input
from processes import TRAIN, folder_with

from dptrain.formats.checkpoint import read_checkpoint

WARNINGS = [signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU]


@pytest.fixture
def set_signal():
    """Set what the caller of a job does with a signal, for one test."""
    before = {number: signal.getsignal(number) for number in WARNINGS}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", WARNINGS)
def test_a_warning_saves_and_stops_unless_the_caller_ignores_it(systems, in_step, set_signal, number):
    set_signal(number, signal.SIG_DFL)
    in_step[6] = lambda: (signal.raise_signal(number), signal.raise_signal(number))
    assert f"{number.name} after step 6 of 12" in train(whole_input(systems), status=75)
    assert read_checkpoint(Path("model.ckpt.pt")).steps == 6

    set_signal(number, signal.SIG_IGN)
    in_step[9] = lambda: signal.raise_signal(number)
    assert "Finished" in train(whole_input(systems))


@pytest.mark.slow
def test_a_terminal_that_is_closed_and_repeated_hang_ups_cost_no_step(systems, set_signal):
    set_signal(signal.SIGHUP, signal.SIG_DFL)
    folder = folder_with(whole_input(systems, numb_steps=10**8, save_freq=10**8, disp_freq=1), "run")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))  # or the progress bar would be empty
    with subprocess.Popen(TRAIN, cwd=folder, stdin=theirs, stdout=theirs, stderr=theirs) as job:
        try:
            os.close(theirs)
            while not (folder / "lcurve.out").exists() or (folder / "lcurve.out").stat().st_size < 1000:
                os.read(ours, 4096)
            os.close(ours)
            while job.poll() is None:
                job.send_signal(signal.SIGHUP)
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.01)
        finally:
            job.kill()
    assert job.returncode == 75
    last_row = (folder / "lcurve.out").read_text().splitlines()[-1]
    assert read_checkpoint(folder / "model.ckpt.pt").steps == int(last_row.split()[0])


@pytest.mark.parametrize(("old", "new"), [("model.ckpt", "other.ckpt"), ("a/model.ckpt", "b/model.ckpt")])
def test_a_changed_name_says_that_it_begins_another_run_and_how_to_go_on(systems, in_step, old, new):
    assert "another run" not in train(whole_input(systems, save_ckpt=old))
    enter("shared")
    in_step[5] = terminate
    train(whole_input(systems, save_ckpt=old), status=75)

    output = train(whole_input(systems, save_ckpt=new, seed=9))
    assert "begins another run" in output and f'set save_ckpt back to "{old}"' in output
    restart = re.search(r"add (--restart) (\S+)\.", output).groups()
    assert restart[1] == f"{old}-5.pt"
    others = {Path(name).read_bytes() for name in ("lcurve.out", "out.json", "checkpoint")}

    output = train(whole_input(systems, save_ckpt=old))
    assert "at step 5 of 12" in output and "another run" not in output
    assert Path("lcurve.out").read_text() == Path("../lcurve.out").read_text()
    assert others <= {path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_a_run_goes_on_under_a_new_name_with_restart(systems, in_step):
    train(whole_input(systems))
    enter("renamed")
    in_step[5] = terminate
    train(whole_input(systems, save_ckpt="first"), status=75)
    assert "another run" not in train(whole_input(systems), "--restart", "first-5.pt")
    assert_same_run(".", "..")
