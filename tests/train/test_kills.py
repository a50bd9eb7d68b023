"""Jobs that are killed, signalled or started twice, as real processes."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from inputs import assert_same_run, train, whole_input, write_labelled
from models import model_section
from processes import TRAIN, assert_ends, folder_with, running, wait_until

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("DPTRAIN_TEST_KILLS", "3"))


def test_a_job_killed_at_random_moments_ends_as_the_unbroken_one(scratch):
    systems = [write_labelled(scratch / f"s{n}", n, 7, periodic=True) for n in (64, 50)]
    keys = {
        "numb_steps": 25 * KILLS,
        "disp_avg": True,
        "disp_freq": 3,
        "max_ckpt_keep": 2,
        "enable_compile": True,
    }
    config = whole_input(systems, model_section("se_e2_a_one_side"), **keys)
    unbroken = folder_with(config, "unbroken")
    killed = folder_with(config, "killed")
    with running(unbroken) as job:
        assert_ends([job], 0)
        assert "is tabulated" in job.output()

    rng = random.Random(0)
    in_mid_save = 0
    for attempt in range(KILLS):
        with running(killed) as job:
            if attempt % 5 == 4:  # while it starts
                time.sleep(rng.uniform(0, 6))
                continue
            wait_until(lambda job=job: "| lr" in job.output(), job, pause=0.002)
            time.sleep(rng.uniform(0, 0.1))
            if attempt % 2:
                wait_until(lambda: any(killed.glob(".partial-*")), job, pause=0)
            assert job.poll() is None
        in_mid_save += any(killed.glob(".partial-*"))
    print(f"{in_mid_save} of {KILLS} kills left a file half written.")
    with running(killed) as job:
        assert_ends([job], 0)
    assert_same_run(killed, unbroken)
    assert {path.name for path in killed.glob("*ckpt*")} == {path.name for path in unbroken.glob("*ckpt*")}


def test_a_second_job_is_kept_out_and_the_time_limit_stops_the_first(systems):
    config = whole_input(systems, numb_steps=10**8, disp_freq=100, save_freq=10**8)
    folder = folder_with(config, "run")
    with running(folder.absolute(), [*TRAIN, "--max-time", "0:00:20"]) as job:
        wait_until(lambda: "step 1/" in job.output(), job)
        os.chdir(folder)
        assert f"Another job (process {job.pid} on " in train(config, status=1)
        assert_ends([job], 75, timeout=40)
        assert "Stopped by --max-time after step" in job.output()
    assert Path("model.ckpt.pt").exists() and not list(Path().glob(".*"))


def test_a_signal_during_compilation_ends_the_job_at_once(systems, scratch):
    folder = folder_with(whole_input(systems, enable_compile=None), "run")
    with running(folder, TORCHINDUCTOR_CACHE_DIR=str(scratch / "empty cache")) as job:
        wait_until(lambda: "Compiling" in job.output(), job)
        job.send_signal(signal.SIGUSR1)
        assert_ends([job], 75, timeout=15)
        assert "while starting or compiling" in job.output() and "match eager" not in job.output()
