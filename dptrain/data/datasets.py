"""The training and validation systems that an input describes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dptrain.config.data import DataConfig
from dptrain.config.training import TrainingConfig
from dptrain.data.convention import conventions_of
from dptrain.data.exclude import excluded_rows, without_rows
from dptrain.data.faults import Report, refuse
from dptrain.data.find import open_sources, systems_for
from dptrain.data.needs import Needs
from dptrain.data.source import Source
from dptrain.data.split import split
from dptrain.data.system import System
from dptrain.errors import UserError

_HERE = Path()


class Dataset:
    """The opened sources of one section of the input, whose paths start from `root`."""

    def __init__(self, data: DataConfig, needs: Needs, report: Report = refuse, root: Path = _HERE) -> None:
        self._report = report
        paths = [str(root / path) for path in data.systems]
        self.sources: list[Source] = open_sources(paths, needs, data.rglob_patterns, data.label_keys, report)
        excluded: dict[str, list[int]] = {}
        for name, frames in data.exclude_frames.items():
            excluded.setdefault(str(root / name), []).extend(frames)
        self.conventions = conventions_of(self.sources, data, root, report)
        self._dropped = excluded_rows(self.sources, excluded, report)

    def systems(self, needs: Needs) -> list[System]:
        return self._remaining(self._all_systems(needs))

    def divided(self, needs: Needs, training: TrainingConfig) -> tuple[list[System], list[System]]:
        """What is trained on, and what `validation_fraction` holds out."""
        if training.validation_fraction is None:
            return self.systems(needs), []
        if not (systems := self._all_systems(needs)):
            return [], []
        names: dict[Path, str] = {}
        for source in self.sources:
            if (place := Path(source.name).resolve()) in names:
                self._report(
                    UserError(
                        f"systems leads to the same data twice, as {names[place]} and {source.name}, so "
                        "validation_fraction would train on frames that it holds out. Give it once."
                    )
                )
            names[place] = source.name
        data = training.training_data
        listed = isinstance(data.batch_size, list) or data.sys_probs is not None or ";" in data.auto_prob
        # Exclusions come second, so that adding one moves no frame to the other side.
        kept, held = split(
            systems, training.validation_fraction, training.validation_seed, keep_systems=listed
        )
        return self._remaining(kept), self._remaining(held)

    def _all_systems(self, needs: Needs) -> list[System]:
        systems = systems_for(self.sources, needs, self._report)
        return [replace(system, convention=self.conventions[system.source]) for system in systems]

    def _remaining(self, systems: Sequence[System]) -> list[System]:
        if not (kept := without_rows(systems, self._dropped)) and systems:
            self._report(UserError("exclude_frames leaves no frame."))
        return kept
