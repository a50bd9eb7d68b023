"""Telling dptrain's own predictions from reference labels, in each format that it writes.

| Format | Mark |
| --- | --- |
| Extended XYZ | The key `labels` of a frame |
| `deepmd/npy` | The file `labels.txt` of a system |
| Packed | The dataset `predicted`, which lists frames |
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dptrain.data.faults import few_of
from dptrain.data.readers.hdf5 import Hdf5File, member
from dptrain.data.readers.packed import Packed
from dptrain.data.source import Source, Subset
from dptrain.graph.structure import Ints

log = logging.getLogger(__name__)

CREDIT = "model-labelled by"
CREDIT_FILE = "labels.txt"
CREDIT_KEY = "labels"
_PACKED_DATASET = "predicted"


class OpenedPath(NamedTuple):
    """One entry of `systems`, the sources that it leads to, and those of them that it names itself."""

    path: str
    sources: list[Source]
    named: list[Source]


def frame_is_predicted(info: Mapping[str, Any], energy_keys: Sequence[str]) -> bool:
    """Return whether a frame is marked, and has not been given a reference energy since.

    Args:
        energy_keys: The keys from which the frame's energy is read.
    """
    is_marked = str(info.get(CREDIT_KEY)).startswith(CREDIT)
    return is_marked and all(key.lower() in ("energy", "free_energy") for key in energy_keys)


def folder_is_predicted(folder: Path) -> bool:
    """Return whether a system folder is marked as holding predictions."""
    try:
        with (folder / CREDIT_FILE).open("rb") as file:
            return file.read(len(CREDIT)) == CREDIT.encode()
    except OSError:
        return False


def predicted_frames(source: Source) -> Ints:
    """Return the numbers of the frames whose labels are predictions."""
    if isinstance(source, Subset):
        return source.predicted
    if isinstance(source, Packed):
        file = Hdf5File.at(Path(source.name))
        with file.opened() as root:
            rows = []
            if root.id.links.exists(_PACKED_DATASET.encode()):
                place = f"{source.name}#/{_PACKED_DATASET}"
                rows = h5py.Dataset(member(root.id, _PACKED_DATASET, place, file.length))[()]
            return np.flatnonzero(np.isin(np.arange(len(source.contents)), rows))
    return np.arange(len(source.contents) if folder_is_predicted(Path(source.name)) else 0)


def mark_packed(file: Any, sources: Sequence[Source]) -> None:
    """Carry the marks of these sources into the file that they were packed into, system after system."""
    marks = []
    for source in sources:
        predicted = predicted_frames(source)
        marks += [np.isin(group.rows, predicted) for group in source.groups()]
    if len(rows := np.flatnonzero(np.concatenate(marks))):
        file[_PACKED_DATASET] = rows


def without_predicted_paths(entries: Sequence[OpenedPath]) -> list[OpenedPath]:
    """Leave out the entries that hold only predictions, unless all do.

    A shell expands `data/*.xyz` into such entries, so a command cannot tell that they are meant.
    """
    kept = []
    dropped = []
    for entry in entries:
        n_frames = sum(np.count_nonzero(source.contents) for source in entry.sources)
        n_predicted = sum(len(predicted_frames(source)) for source in entry.sources)
        if 0 < n_frames == n_predicted:
            dropped.append(entry.path)
        else:
            kept.append(entry)
    if not dropped or not kept:
        return list(entries)
    log.warning(
        f"Left out model-labelled data, which dptrain predicted: {few_of(dropped)}. "
        "To train on it too, add it to training.training_data.systems in the input."
    )
    return kept


def reference_data(found: Sequence[Source], named: Sequence[Source]) -> list[Source]:
    """Return the sources of one entry of `systems`, less the predictions that it leads to by accident.

    Predictions are meant if the entry names their very file or folder, or if it leads to nothing else.
    """
    predicted = {source: rows for source in found if len(rows := predicted_frames(source))}
    if not predicted:
        return list(found)
    sizes = {source: np.count_nonzero(source.contents) for source in found}
    has_reference = sum(sizes.values()) > sum(map(len, predicted.values()))
    accidental = [source for source in predicted if has_reference and source not in named]
    meant = [source for source in predicted if source not in accidental]

    def listed(sources: Sequence[Source]) -> str:
        return few_of(
            [f"{source.name} ({len(predicted[source])} of {sizes[source]} frames)" for source in sources]
        )

    if meant:
        log.warning(
            f"Model-labelled frames, which dptrain predicted, count as reference data: {listed(meant)}."
        )
    if accidental:
        log.warning(
            f"Left out model-labelled frames, which dptrain predicted: {listed(accidental)}. "
            "To use them as reference data, give their own file or folder. If you have replaced their "
            f"labels, remove the key {CREDIT_KEY} from the XYZ file, or {CREDIT_FILE} from the folder."
        )
    kept = []
    for source in found:
        if source not in predicted or source in named or not has_reference:
            kept.append(source)
        elif len(predicted[source]) < sizes[source]:
            rows = np.arange(len(source.contents))
            rows[predicted[source]] = -1
            kept.append(Subset(source.name, source, rows, np.arange(0)))
    return kept
