"""Reading the tables that dptrain and DeePMD-kit write."""

import re
from pathlib import Path

import numpy as np


def deviation_blocks(path="model_devi.out"):
    """Return each system's rows of a model deviation, by the system's name."""
    parts = re.split(r"^# (.*)\n# step .*\n", Path(path).read_text(), flags=re.MULTILINE)[1:]
    assert len(set(parts[::2])) == len(parts[::2])
    return {
        name: np.loadtxt(rows.splitlines(), ndmin=2)
        for name, rows in zip(parts[::2], parts[1::2], strict=True)
    }
