"""The learning curve, `lcurve.out`, in DeePMD-kit's columns and format."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from dptrain.files import replacing, set_aside

Errors = Mapping[str, float]


class Curve:
    """Opens the file for a run that has done `step` steps.

    If the file is the run's `own`, its rows past that step are about to be redone. Another run's is kept.
    """

    def __init__(self, path: Path, columns: Sequence[str], *, validated: bool, step: int, own: bool) -> None:
        self.path, self.columns = path, columns
        sides = ("val", "trn") if validated else ("trn",)
        names = "".join("  " + "".join(f" {f'{column}_{side}':>11}" for side in sides) for column in columns)
        header = [
            f"# step {names}   lr      ",
            "# If there is no available reference data, rmse_*_{val,trn} will print nan",
        ]
        if not own:
            set_aside(path)
        lines = _lines_until(path, step) if path.exists() else []
        if [line for line in lines if line.startswith("#")][-2:] != header:
            lines += header
        with replacing(path) as scratch:
            scratch.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def add(self, step: int, training: Errors, validation: Errors | None, rate: float) -> None:
        sides = [training] if validation is None else [validation, training]
        cells = (
            "  " + "".join(f" {side.get(column, math.nan):11.2e}" for side in sides)
            for column in self.columns
        )
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{step:7d}{''.join(cells)}   {rate:8.1e}\n")


def _lines_until(path: Path, step: int) -> list[str]:
    # A kill can cut the last line short.
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    return [
        line
        for line in lines
        if not (first := line.strip().partition(" ")[0]).isdigit() or int(first) <= step
    ]
