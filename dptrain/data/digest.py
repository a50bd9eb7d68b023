"""A digest of training data, by which a job notices that the data of its run has changed."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from dptrain.data.convention import AS_READ, Convention
from dptrain.data.source import BIT, Record, Source
from dptrain.data.subsample import FRAME_COST
from dptrain.errors import UserError

_SAMPLED_SOURCES = 64
# The most work that goes into reading every frame, in the units of `subsample.py`: about a second.
READ_WHOLE = 500_000
_SOURCE_COST = 200
_FRAMES_AT_ONCE = 100


def digests_of(conventions: Mapping[Source, Convention]) -> tuple[str, str]:
    """Return two digests of these sources, whatever their paths are and whichever frames are excluded.

    The first covers their sizes and a few frames, and the second every frame of small data.
    A checkpoint stores them joined.
    """
    return _digest_of_sample(conventions), _digest_of_whole(list(conventions))


def is_same_data(stored: str, current: str) -> bool:
    """Compare as much as a checkpoint has stored: both digests, the first, or none."""
    return current.startswith(stored)


def _digest_of_sample(conventions: Mapping[Source, Convention]) -> str:
    """Return a digest of the sizes of the sources, a few of their frames, and their corrections.

    Stored checkpoints depend on this value for data that has neither weights nor corrections.
    """
    sources = list(conventions)
    digest = hashlib.sha256(np.array([len(source.contents) for source in sources]).tobytes())
    for source in sources[:: 1 + len(sources) // _SAMPLED_SOURCES]:
        digest.update(ascii(source.elements).encode())
        last = len(source.contents) - 1
        for record in _one_by_one(source, [0, last // 2, last]):
            digest.update(_values(record))
    for number, (source, convention) in enumerate(conventions.items()):
        if (source.contents & BIT["label_weights"]).any():
            digest.update(f"{number} has weights".encode())
        if source.has_respelled_keys:  # 0.2.0 left those frames without the label
            digest.update(f"{number} has keys in other spellings".encode())
        if _correction(convention) != _correction(AS_READ):
            digest.update(f"{number} is corrected by {_correction(convention)}".encode())
    return digest.hexdigest()


def _correction(convention: Convention) -> tuple[float, int, list[str]]:
    """Return what a convention does to the labels. A key that only confirms them does nothing."""
    return convention.unit_in_ev, convention.sign, convention.order


def _digest_of_whole(sources: Sequence[Source]) -> str:
    """Return a digest of every frame, or a constant one if the data is large."""
    digest = hashlib.sha256()
    if not _is_small(sources):
        return digest.hexdigest()
    for source in sources:
        digest.update(ascii(source.elements).encode())
        for group in source.groups():
            for start in range(0, len(group.rows), _FRAMES_AT_ONCE):
                rows = group.rows[start : start + _FRAMES_AT_ONCE].tolist()
                try:
                    records = source.read(rows)
                except UserError:
                    records = list(_one_by_one(source, rows))
                for record in records:
                    digest.update(_values(record))
    return digest.hexdigest()


def _is_small(sources: Sequence[Source]) -> bool:
    """Return whether reading every frame takes no more than `READ_WHOLE`."""
    work = 0
    for source in sources:
        work += _SOURCE_COST + FRAME_COST * len(source.contents)
        if work <= READ_WHOLE:
            work += sum(group.n_atoms * len(group.rows) for group in source.groups())
        if work > READ_WHOLE:
            return False
    return True


def _one_by_one(source: Source, rows: Sequence[int]) -> Iterator[Record]:
    """Yield the frames that can be read. One that cannot may be an excluded one."""
    for row in rows:
        with suppress(UserError):
            yield source.read([row])[0]


def _values(record: Record) -> bytes:
    """Return the numbers of a frame, without `from_stress`, which makes no difference to a run."""
    fields = sorted(record.keys() - {"from_stress"})
    return b"".join(np.asarray(record[name], np.float64).tobytes() for name in fields)
