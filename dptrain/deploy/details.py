"""The files of `test -d`: labels beside predictions, in DeePMD-kit's columns."""

from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np

from dptrain.deploy.names import one_line
from dptrain.files import replacing, set_aside
from dptrain.metrics import Pair

_TENSOR = [first + second for first in "xyz" for second in "xyz"]
_COLUMNS = {
    "e": ["e"],
    "e_peratom": ["e"],
    "f": ["fx", "fy", "fz"],
    "v": [f"v{each}" for each in _TENSOR],
    "v_peratom": [f"v{each}" for each in _TENSOR],
    "s": [f"s{each}" for each in _TENSOR],
}


class DetailFiles(ExitStack):
    """Writes `PREFIX.QUANTITY.out` for each quantity that turns up; the files appear when the block ends."""

    def __init__(self, prefix: Path) -> None:
        super().__init__()
        self._prefix = prefix
        self._files: dict[str, TextIO] = {}
        self.push(self._set_aside_stale)

    def add(self, system: str, pairs: dict[str, Pair]) -> None:
        for name in pairs.keys() & _COLUMNS.keys():
            header = ""
            if name not in self._files:
                scratch = self.enter_context(replacing(Path(f"{self._prefix}.{name}.out")))
                self._files[name] = self.enter_context(scratch.open("w", encoding="utf-8"))
                columns = [f"{side}_{column}" for side in ("data", "pred") for column in _COLUMNS[name]]
                header = f"{one_line(system)}{' (eV/Å³)' * (name == 's')}: {' '.join(columns)}"
            np.savetxt(self._files[name], np.hstack(pairs[name][:2]), header=header)

    def _set_aside_stale(self, failure: type[BaseException] | None, *_: object) -> None:
        """An earlier test's file of a quantity that this one lacks would pass for a part of it."""
        for name in _COLUMNS.keys() - self._files.keys() if failure is None else ():
            set_aside(Path(f"{self._prefix}.{name}.out"))
