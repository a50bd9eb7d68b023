"""OpenMP's threads on crowded cores. Each test has a process of its own, whose threads it may set."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SLEEPS = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import resource, threading, time, torch
from dptrain.threads import keep_spare_threads

torch.set_num_threads(2)
numbers = torch.rand(100_000)
before = numbers.sum()
threading.Thread(target=keep_spare_threads, args=(1, 600), daemon=True).start()
time.sleep(1)
sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
for _ in range(200):
    assert numbers.sum() == before
    pause = time.perf_counter()
    while time.perf_counter() < pause + 5e-4:  # far less than a thread would spin
        pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - sleeps)
"""

WAITS = """
import hashlib, os, threading
from dptrain.threads import waiting_share

def work():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)

for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
print(waiting_share(1.0), flush=True)
os._exit(0)
"""


def number_from(code):
    return float(subprocess.check_output([sys.executable, "-c", code], timeout=300))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU has no second thread")
def test_beside_a_spare_thread_the_others_sleep_between_loops():
    assert number_from(SLEEPS) > 50


def test_a_job_keeps_its_cores_when_openmp_binds_the_main_thread(monkeypatch):
    code = "from dptrain.job import Job; import torch; print(Job().cores())"
    unbound = number_from(code)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert number_from(code) == unbound


def test_three_threads_on_one_core_wait_for_most_of_the_time():
    assert number_from(WAITS) > 0.4
