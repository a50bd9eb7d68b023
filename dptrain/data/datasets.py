"""The training and validation systems that an input describes, and the type map that they imply.

A `Dataset` applies the keys that choose frames: `exclude_frames` and `validation_fraction`. It also
gives the systems their `config_type_weights`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dptrain.config.data import DataConfig
from dptrain.config.findings import shown
from dptrain.config.model import ModelConfig
from dptrain.config.training import TrainingConfig
from dptrain.data.convention import conventions_of
from dptrain.data.faults import OnFault, listed, refuse
from dptrain.data.find import open_paths, systems_for
from dptrain.data.source import Source
from dptrain.data.system import Needs, System
from dptrain.errors import UserError
from dptrain.graph.structure import Ints

_HERE = Path()
# A config_type with fewer frames than this needs them all for training.
_FEWEST_TO_SPLIT = 4
# Covering the groups may double the held-out frames, or add this many if that is more.
_MOST_FURTHER_FRAMES = 10


def excluded_rows(
    sources: Sequence[Source], excluded: Mapping[str, Sequence[int]], report: OnFault = refuse
) -> dict[Source, list[int]]:
    """Return the frames to leave out of each source, and report the entries that name no frame.

    Args:
        excluded: Frame numbers by the path of their folder or file.
    """
    if not sources or not excluded:
        return {}
    by_path: dict[Path, list[Source]] = {}
    for source in sources:
        by_path.setdefault(Path(source.name).resolve(), []).append(source)
    dropped: dict[Source, list[int]] = {}
    for name, frames in excluded.items():
        named = by_path.get(Path(name).resolve(), [])
        if not named:
            first = sources[0].name
            report(UserError(f"exclude_frames names {name}, which is none of the systems, such as {first}."))
        for source in named:
            if max(frames, default=0) >= len(source.contents):
                report(
                    UserError(
                        f"exclude_frames names frame {max(frames)} of {source.name}, "
                        f"whose frames go from 0 to {len(source.contents) - 1}."
                    )
                )
            dropped.setdefault(source, []).extend(frames)
    return dropped


def without_rows(systems: Sequence[System], dropped: Mapping[Source, Sequence[int]]) -> list[System]:
    """Return the systems without these frames, and without any system that has no frame left."""
    masks = {source: ~np.isin(np.arange(len(source.contents)), rows) for source, rows in dropped.items()}
    kept = (
        system.only(masks[system.source][system.rows]) if system.source in masks else system
        for system in systems
    )
    return [system for system in kept if system.n_frames]


def split(
    systems: Sequence[System], fraction: float, seed: int, *, keep_systems: bool
) -> tuple[list[System], list[System]]:
    """Return the systems to train on and those to validate on. Either may have empty ones.

    The frames with the lowest random keys are held out. A frame's key depends only on the seed, its system's
    number and its own, so systems that are appended later move hardly any frame to the other side. Each
    config_type that this passes over then gives up a frame too.

    Args:
        keep_systems: Leave each system a frame to train on, since lists in the input index them.
    """
    counts = np.array([system.n_frames for system in systems])
    starts = np.cumsum(counts) - counts
    total = int(counts.sum())
    indices = (np.arange(total) - starts.repeat(counts)).astype(np.uint64)
    seed_key = _scrambled(np.array([seed], np.uint64))
    system_keys = _scrambled(np.add(seed_key, np.arange(len(counts)), dtype=np.uint64, casting="unsafe"))
    keys = _scrambled(system_keys.repeat(counts) + indices)

    order = np.argsort(keys, kind="stable")
    if keep_systems:
        is_last_of_system = keys == np.maximum.reduceat(keys, starts).repeat(counts)
        order = order[~is_last_of_system[order]]
    wanted = max(1, round(fraction * total))
    if wanted > min(len(order), total - 1):
        emptied = "a system that batch_size, sys_probs or auto_prob lists" if keep_systems else "training"
        raise UserError(
            f"training.validation_fraction = {fraction:g} takes {wanted} of {total} frames, which would "
            f"leave none for {emptied}. Lower it, or give validation_data.systems."
        )
    held = np.zeros(total, bool)
    held[_covering(order, _group_numbers(systems), wanted)] = True
    pairs = list(zip(systems, np.split(held, starts[1:]), strict=True))
    return [system.only(~mask) for system, mask in pairs], [system.only(mask) for system, mask in pairs]


def _group_numbers(systems: Sequence[System]) -> Ints:
    """Return a number for each frame's config_type, system after system."""
    numbers: dict[str, int] = {}
    of_source = {
        source: np.array([numbers.setdefault(name, len(numbers)) for name in source.config_types])
        for source in dict.fromkeys(system.source for system in systems)
    }
    return np.concatenate([of_source[system.source][system.config_type_indices()] for system in systems])


def _covering(order: Ints, groups: Ints, wanted: int) -> Ints:
    """Choose the first `wanted` frames of `order`, and one more of each group that those pass over.

    Each group keeps a frame to train on. If there are more groups than frames to spare, the largest are
    covered. Groups are ignored if they hold only a frame or two on average, since they are then mere names.
    """
    sizes = np.bincount(groups)
    _, from_the_end = np.unique(groups[order][::-1], return_index=True)
    spare = np.delete(order, len(order) - 1 - from_the_end)
    if len(spare) < max(wanted, len(groups) / 2):
        return order[:wanted]
    present, first_places = np.unique(groups[spare], return_index=True)
    is_missed = (first_places >= wanted) & (sizes[present] >= _FEWEST_TO_SPLIT)
    largest_first = first_places[is_missed][np.argsort(-sizes[present][is_missed], kind="stable")]
    return np.concatenate([spare[:wanted], spare[largest_first[: max(wanted, _MOST_FURTHER_FRAMES)]]])


def _scrambled(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each number with SplitMix64, which gives the same on every machine and version of NumPy."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Dataset:
    """The opened sources of one section of the input, whose paths start from `root`.

    Attributes:
        paths: The entries of `systems`, less those that `prefer_reference` leaves out (see `open_paths`).
    """

    def __init__(
        self,
        data: DataConfig,
        needs: Needs,
        report: OnFault = refuse,
        root: Path = _HERE,
        *,
        prefer_reference: bool = False,
    ) -> None:
        self._report = report
        paths = [str(root / path) for path in data.systems]
        opened = open_paths(
            paths, needs, data.rglob_patterns, data.label_keys, report, prefer_reference=prefer_reference
        )
        kept = {entry.path for entry in opened}
        self.paths = [given for given, path in zip(data.systems, paths, strict=True) if path in kept]
        self.sources = [source for entry in opened for source in entry.sources]
        excluded: dict[str, list[int]] = {}
        for name, frames in data.exclude_frames.items():
            excluded.setdefault(str(root / name), []).extend(frames)
        self.conventions = conventions_of(self.sources, data, root, report)
        self._dropped = excluded_rows(self.sources, excluded, report)
        self._config_type_weights = data.config_type_weights
        known = sorted({name for source in self.sources for name in source.config_types})
        for name in data.config_type_weights:
            if known and name not in known:
                reason = f"which no frame has as its config_type. The data has {listed(known)}"
                report(UserError(f"config_type_weights names {shown(name)}, {reason}."))

    def systems(self, needs: Needs) -> list[System]:
        """Return all systems, without their excluded frames."""
        return self._remaining(self._all_systems(needs))

    def divided(self, needs: Needs, training: TrainingConfig) -> tuple[list[System], list[System]]:
        """Return the systems to train on, and those that `validation_fraction` holds out."""
        if training.validation_fraction is None:
            return self.systems(needs), []
        if not (systems := self._all_systems(needs)):
            return [], []
        self._check_distinct()
        data = training.training_data
        is_indexed = isinstance(data.batch_size, list) or data.sys_probs is not None or ";" in data.auto_prob
        # Exclusions come second, so that adding one moves no frame to the other side.
        kept, held = split(
            systems, training.validation_fraction, training.validation_seed, keep_systems=is_indexed
        )
        return self._remaining(kept), self._remaining(held)

    def _check_distinct(self) -> None:
        """Report data that is given twice."""
        names: dict[Path, str] = {}
        for source in self.sources:
            path = Path(source.name).resolve()
            if path in names:
                self._report(
                    UserError(
                        f"systems leads to the same data twice, as {names[path]} and {source.name}, so "
                        "validation_fraction would train on frames that it holds out. Give it once."
                    )
                )
            names[path] = source.name

    def _all_systems(self, needs: Needs) -> list[System]:
        systems = systems_for(self.sources, needs, self._report)
        weights = self._config_type_weights
        return [
            replace(system, convention=self.conventions[system.source], config_type_weights=weights)
            for system in systems
        ]

    def _remaining(self, systems: Sequence[System]) -> list[System]:
        if not (kept := without_rows(systems, self._dropped)) and systems:
            self._report(UserError("exclude_frames leaves no frame."))
        return kept


def elements_of(sources: Sequence[Source], remedy: str) -> list[str]:
    """Return all elements, in the order in which the data first names them.

    Args:
        remedy: The advice that ends the error if a source does not name its elements.
    """
    for source in sources:
        if source.elements is None:
            raise UserError(f"{source.name} does not name its elements. {remedy}")
    return list(dict.fromkeys(name for source in sources for name in source.elements or ()))


def order_is_declared(sources: Sequence[Source], elements: list[str]) -> bool:
    """Return whether every source lists these elements, or the first of them, in this order."""
    return all(
        source.declared and source.elements == elements[: len(source.elements or ())] for source in sources
    )


def with_type_map_of(model: ModelConfig, sources: Sequence[Source]) -> ModelConfig:
    """Return the model with the elements of the data as its `type_map`, unless it has one."""
    type_map = elements_of(sources, "Give model.type_map, or add type_map.raw.")
    if (keys := model.keys_by_type()) and len(type_map) > 1 and not order_is_declared(sources, type_map):
        raise UserError(
            f"model.{keys[0]} refers to types by their order, and the data gives {', '.join(type_map)} in no "
            "one order. Give model.type_map."
        )
    return with_type_map(model, type_map)


def with_type_map(model: ModelConfig, type_map: Sequence[str]) -> ModelConfig:
    """Return the model with this `type_map`, unless it has one."""
    if model.type_map:
        return model
    model = model.model_copy(update={"type_map": list(type_map)})
    if problems := [f"model.{key}: {reason}" for key, reason in model.problems()]:
        raise UserError(
            f"model.type_map is left out and taken to be {shown(model.type_map)}; {'; '.join(problems)}."
        )
    return model
