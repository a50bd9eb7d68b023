"""The reader of DeePMD-kit's systems: `deepmd/npy`, `deepmd/raw` and mixed type, on disk or in HDF5."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dptrain.config.limits import MAX_TYPES
from dptrain.config.report import shortened
from dptrain.data.faults import listed, refuse_all, reporting
from dptrain.data.needs import Needs
from dptrain.data.readers.folder import Folder
from dptrain.data.readers.sets import Set
from dptrain.data.source import EXAMPLES, Group, Record, Source, contents_of
from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Ints

_TYPES_IN_MEMORY = 1_000_000


class DeepmdSystem(Source):
    """A folder with `type.raw`. Frames are numbered through its sorted sets."""

    def __init__(self, folder: Folder, needs: Needs) -> None:
        self.name, entries = folder.name, folder.entries()
        faults: list[UserError] = []
        self.elements = None
        if "type_map.raw" in entries:
            with reporting(faults.append):
                self.elements = _words(folder, "type_map.raw", "the element names, such as O H")
        words = _words(folder, "type.raw", "one type index per atom")
        with reporting(faults.append):
            self._atype = _types(words, folder.name)

        # An archive such as set.000.tar is no set.
        names = sorted(name for name, is_file in entries.items() if name.startswith("set.") and not is_file)
        if not names and "coord.raw" not in entries:
            raise UserError(
                f"{self.name} has type.raw but no frames. They belong in set.000/coord.npy or in coord.raw."
            )
        self._sets: list[Set] = []
        for part, suffix in [(folder.child(name), ".npy") for name in names] or [(folder, ".raw")]:
            with reporting(faults.append):
                self._sets.append(Set(part, suffix, len(words), "nopbc" not in entries, needs))
        plain = [part for part in self._sets if "atype" not in part.files]
        if 0 < len(plain) < len(self._sets):
            faults.append(UserError(f"{plain[0].name}/real_atom_types.npy is missing; other sets have it."))
        refuse_all(faults)

        self._mixed, counts = not plain, [part.n_frames for part in self._sets]
        self._starts = list(accumulate(counts[:-1], initial=0))
        self.contents = np.array([contents_of(part.files) for part in self._sets], np.uint16).repeat(counts)

    def read(self, rows: Sequence[int]) -> list[Record]:
        if len(self._sets) == 1:
            return self._sets[0].read(rows, self._atype)
        places_by_set = defaultdict(list)
        for place, row in enumerate(rows):
            places_by_set[bisect_right(self._starts, row) - 1].append(place)
        records: dict[int, Record] = {}
        for number, places in places_by_set.items():
            own = [rows[place] - self._starts[number] for place in places]
            records.update(zip(places, self._sets[number].read(own, self._atype), strict=True))
        return [records[place] for place in range(len(rows))]

    def groups(self) -> list[Group]:
        return [Group(self.name, len(self._atype), np.arange(len(self.contents)))]

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        return self._real_sizes[rows] if self._mixed else np.full(len(rows), len(self._atype))

    def examples(self) -> Mapping[int, Sequence[int]]:
        if not self._mixed:
            return dict.fromkeys(self._atype.tolist(), range(min(EXAMPLES, len(self.contents))))
        examples: dict[int, list[int]] = defaultdict(list)
        for first, types in self._types_by_frame():
            for kind in np.unique(types[(types >= 0) & (types < MAX_TYPES)]).astype(int).tolist():
                if missing := EXAMPLES - len(examples[kind]):
                    examples[kind] += (first + np.flatnonzero((types == kind).any(1))[:missing]).tolist()
        return examples

    def locate(self, row: int, field: str | None = None) -> tuple[str, int]:
        if field == "elements":
            return f"{self.name}/type_map.raw", row
        number = bisect_right(self._starts, row) - 1
        part = self._sets[number]
        return str(part.files[field].path) if field in part.files else part.name, row - self._starts[number]

    def check_types(self, type_map: list[str]) -> None:
        super().check_types(type_map)
        names = self.elements or type_map
        if not self._mixed and self._atype.max() >= len(names):
            atom = int((self._atype >= len(names)).argmax())
            source = "type_map.raw" if self.elements else "the model's type_map (there is no type_map.raw)"
            raise UserError(
                f"{self.name}/type.raw: atom {atom} has type {self._atype[atom]}, but types are whole "
                f"numbers from 0 to {len(names) - 1}, for {listed(names)} in {source}."
            )

    @cached_property
    def _real_sizes(self) -> Ints:
        return np.concatenate([(types != -1).sum(1) for _, types in self._types_by_frame()])

    def _types_by_frame(self) -> Iterator[tuple[int, Floats]]:
        """Blocks of (frames, atoms) mixed types, each with the number of its first frame."""
        step = math.ceil(_TYPES_IN_MEMORY / len(self._atype))
        for start, part in zip(self._starts, self._sets, strict=True):
            for first in range(0, part.n_frames, step):
                rows = range(first, min(first + step, part.n_frames))
                yield start + first, part.files["atype"].rows(rows, len(self._atype))


def _words(folder: Folder, name: str, expected: str) -> list[str]:
    if not (words := folder.words(name)):
        raise UserError(f"{folder.name}/{name} is empty. It should hold {expected}.")
    return words


def _types(words: list[str], folder: str) -> Ints:
    index = {}
    for word in dict.fromkeys(words):
        try:
            # numpy.savetxt writes integers as 1.000000000000000000e+00 unless told otherwise.
            value = float(word)
        except ValueError:
            value = math.nan
        if "_" in word or not (value.is_integer() and 0 <= value < MAX_TYPES):
            raise UserError(
                f"{folder}/type.raw: atom {words.index(word)} has type {shortened(word)}, but types are "
                "whole numbers from 0, with spaces or line breaks between them."
            )
        index[word] = int(value)
    return np.array([index[word] for word in words], np.int64)
