"""Leaving out the frames that `exclude_frames` names."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dptrain.data.faults import Report, refuse
from dptrain.data.source import Source
from dptrain.data.system import System
from dptrain.errors import UserError


def excluded_rows(
    sources: Sequence[Source], excluded: Mapping[str, Sequence[int]], report: Report = refuse
) -> dict[Source, list[int]]:
    """`excluded` gives frame numbers by the path of their folder or file."""
    by_place: dict[Path, list[Source]] = {}
    for source in sources if excluded else ():
        by_place.setdefault(Path(source.name).resolve(), []).append(source)
    dropped: dict[Source, list[int]] = {}
    for name, frames in excluded.items() if sources else ():
        if not (named := by_place.get(Path(name).resolve(), [])):
            such = sources[0].name
            report(UserError(f"exclude_frames names {name}, which is none of the systems, such as {such}."))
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
    """A system that is left with no frame goes too."""
    masks = {source: ~np.isin(np.arange(len(source.contents)), rows) for source, rows in dropped.items()}
    kept = (each.only(masks[each.source][each.rows]) if each.source in masks else each for each in systems)
    return [system for system in kept if system.n_frames]
