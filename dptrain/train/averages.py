"""Weighted means of errors over several batches."""

from collections.abc import Mapping

from torch import Tensor


class Averages:
    """Each error is averaged over the batches that have it. Sums stay on the device until they are read."""

    def __init__(self, state: Mapping[str, tuple[Tensor | float, float]] | None = None) -> None:
        self._sums: dict[str, tuple[Tensor | float, float]] = dict(state or {})

    def add(self, errors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        for name, value in errors.items():
            total, count = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + weight * value, count + weight

    def copy(self) -> "Averages":
        return Averages(self._sums)

    def clear(self) -> None:
        self._sums.clear()

    def means(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self._sums.items()}

    def state(self) -> dict[str, tuple[float, float]]:
        return {name: (float(total), count) for name, (total, count) in self._sums.items()}
