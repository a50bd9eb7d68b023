"""The columns of the learning curve, `lcurve.out`, and of `val.log`. They are DeePMD-kit's."""

import math
from collections.abc import Mapping

from dptrain.train.reporting.examination import QUANTITIES, Result
from dptrain.train.task import Task

Errors = Mapping[str, float]


class CurveColumns:
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._groups = [
            (name, error, ("trn",) if task.validation is None else ("val", "trn"))
            for name, task in tasks.items()
            for error in task.head.loss.columns
        ]

    def header(self) -> list[str]:
        names = "".join(
            "  " + "".join(f" {_of_task(f'{error}_{side}', task):>11}" for side in sides)
            for task, error, sides in self._groups
        )
        return [
            f"# step {names}   lr      ",
            "# If there is no available reference data, rmse_*_{val,trn} will print nan",
        ]

    def row(
        self, step: int, training: Mapping[str, Errors], validation: Mapping[str, Errors], rate: float
    ) -> str:
        values = {"trn": training, "val": validation}
        cells = (
            "  " + "".join(f" {values[side].get(task, {}).get(error, math.nan):11.2e}" for side in sides)
            for task, error, sides in self._groups
        )
        return f"{step:7d}{''.join(cells)}   {rate:8.1e}"


class ValidationColumns:
    """The last two are the stress or, if that is the `metric`, the virial."""

    def __init__(self, tasks: Mapping[str, Task], metric: str) -> None:
        self._titles = {
            (name, f"{letter}:{mean}"): f"{_of_task(f'{letter}_{mean}', name)}({QUANTITIES[letter].unit})"
            for name, task in tasks.items()
            for letter in ("E", "F", "V" if metric[0] == "V" else "S")
            for mean in ("MAE", "RMSE")
            if task.validation is not None
        }

    def header(self) -> list[str]:
        return ["#  step   " + "   ".join(self._titles.values())]

    def row(self, step: int, results: Mapping[str, Result]) -> str:
        cells = (
            f"   {1000 * results[task].errors.get(error, math.nan):{len(title)}.6g}"
            for (task, error), title in self._titles.items()
        )
        return f"{step:7d}{''.join(cells)}"


def _of_task(name: str, task: str) -> str:
    return f"{name}_{task}" if task else name
