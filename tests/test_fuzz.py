"""A quick round of the fuzzer in `fuzz/`. `DPTRAIN_TEST_FUZZ=1000` runs that many cases of each target."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CASES = os.environ.get("DPTRAIN_TEST_FUZZ", "40")
# Not data.lmdb_bytes: damage to its pages can end a process inside the LMDB library.
TARGETS = {
    "inputs": "structure json_text yaml_text",
    "data": "npy raw hdf5 hdf5_bytes packed packed_bytes lmdb_entries xyz traj",
    "models": "dp_tree dp_arrays dp_bytes own_dp_bytes checkpoint",
}


@pytest.mark.parametrize("module", TARGETS)
def test_a_mutated_file_gives_a_right_result_or_a_clear_error(module):
    targets = [f"{module}.{name}" for name in TARGETS[module].split()]
    command = [sys.executable, "-m", "fuzz", CASES, *targets]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # A reader that refused everything would have no faults either.
    assert len(re.findall(r": [1-9]\d* accepted, [1-9]\d* refused", done.stdout)) == len(targets), done.stdout
