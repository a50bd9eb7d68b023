"""The reader of DeePMD-kit's systems: `deepmd/npy`, `deepmd/raw` and mixed type, on disk or in HDF5."""

import logging
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dptrain.config.findings import shortened
from dptrain.config.limits import MAX_TYPES
from dptrain.data.faults import listed, refuse_all, reporting
from dptrain.data.readers.folder import Array, Folder
from dptrain.data.source import (
    EXAMPLES,
    OPEN_WIDTHS,
    PARAMETERS,
    PER_ATOM,
    Record,
    Shapes,
    Source,
    SystemRows,
    contents_of,
    frame_shapes,
    without_padding,
)
from dptrain.data.system import Needs
from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Ints
from dptrain.targets import VALUE_LABELS

log = logging.getLogger(__name__)

# Reading a set as if these files were absent would train on something else than the user means.
REFUSED = {
    "numb_copy": "repeating frames is not supported. Remove it, and weight systems with sys_probs",
    "spin": "spin models are not supported, and a model without the spins would be another one. "
    "Train it with DeePMD-kit",
}
_TYPES_IN_MEMORY = 1_000_000


class FrameSet:
    """The arrays of one `set.*` folder, or the `.raw` files of a system, which agree in frames and atoms.

    Attributes:
        files: The array of each field. The mixed-type layout also has `atype`.
        unread: The names of its other `.npy` files.
    """

    def __init__(
        self, folder: Folder, suffix: str, selected: NDArray[np.bool_], periodic: bool, needs: Needs
    ) -> None:
        """Open a set. `selected` tells, for each atom, whether the model gives it a value."""
        self.name = folder.name
        self.files: dict[str, Array] = {}
        self._n_atoms = len(selected)
        self._selected = selected
        self._needs = needs
        # The labels whose arrays have rows only for the selected atoms, as TensorFlow's inputs have them.
        self._compact: list[str] = []
        shapes = {**frame_shapes(self._n_atoms, needs.widths), "atype": (self._n_atoms,)}
        faults = self._open_files(folder, suffix, _wanted_fields(needs, periodic=periodic), shapes)
        if "coord" in self.files:
            with reporting(faults.append):
                self.n_frames = _count_frames(self.files["coord"], self._n_atoms)
                if needs.everything:
                    shapes |= self._shapes_in_files()
                faults += self._check_shapes(shapes)
        refuse_all(faults)
        self._widths = [math.prod(shapes[name]) for name in self.files]

    def read(self, rows: Sequence[int], atype: Ints) -> list[Record]:
        """Return the records of these frames. `atype` serves unless the set has types for each frame."""
        files = zip(self.files.items(), self._widths, strict=True)
        columns = {name: file.rows(rows, width) for (name, file), width in files}
        for name in self._compact:
            compact = columns[name].reshape(len(rows), self._selected.sum(), -1)
            columns[name] = np.zeros((len(rows), self._n_atoms, compact.shape[2]))
            columns[name][:, self._selected] = compact
        records = [
            {"atype": atype, **dict(zip(columns, row, strict=True))}
            for row in zip(*columns.values(), strict=True)
        ]
        return list(map(without_padding, records)) if "atype" in self.files else records

    def _check_shapes(self, shapes: Shapes) -> list[UserError]:
        """Return the faults of the arrays that do not fit `shapes`, and correct those of compact ones."""
        faults = []
        for name, file in list(self.files.items()):
            if _fits(file, self.n_frames, shapes[name]):
                continue
            compact_shape = (int(self._selected.sum()), *shapes[name][1:])
            may_be_compact = name in VALUE_LABELS and name in PER_ATOM and "atype" not in self.files
            if may_be_compact and compact_shape[0] and _fits(file, self.n_frames, compact_shape):
                self._compact.append(name)
                shapes[name] = compact_shape
            elif name in VALUE_LABELS and self._needs.everything:
                limit = " Rows for only the atoms of a sel_type cannot be packed." if may_be_compact else ""
                log.warning(f"{self._misfit(name, shapes[name])} It is left out.{limit}")
                del self.files[name]
            else:
                faults.append(self._misfit(name, shapes[name]))
        return faults

    def _open_files(
        self, folder: Folder, suffix: str, wanted: Mapping[str, bool], shapes: Shapes
    ) -> list[UserError]:
        """Open the arrays of the wanted fields, and return the faults."""
        faults = []
        present = folder.entries().keys()
        self.unread = {name.removesuffix(".npy") for name in present if name.endswith(".npy")} - {"box"}
        for name, reason in REFUSED.items():
            if name + suffix in present:
                faults.append(UserError(f"{self.name}/{name}{suffix}: {reason}."))
        for name, is_required in wanted.items():
            label = self._needs.known_labels.get(name)
            stems = {"real_atom_types" if name == "atype" else name} if label is None else label.spellings
            spellings = sorted(present & {stem + suffix for stem in stems})
            if len(spellings) > 1:
                both = " and ".join(spellings)
                faults.append(UserError(f"{self.name} has both {both}, which are one label. Keep one."))
            elif spellings:
                with reporting(faults.append):
                    self.files[name] = folder.array(spellings[0])
            elif is_required:
                why = _why_required(name, shapes[name])
                faults.append(UserError(f"{self.name}/{name}{suffix} is missing. {why}"))
            self.unread -= {spelling.removesuffix(suffix) for spelling in spellings}
        return faults

    def _shapes_in_files(self) -> Shapes:
        """Return the shapes that the files give to the fields of `OPEN_WIDTHS`."""
        shapes: Shapes = {}
        for name in self.files.keys() & OPEN_WIDTHS:
            size = math.prod(self.files[name].shape) // self.n_frames
            shapes[name] = (self._n_atoms, size // self._n_atoms) if name in PER_ATOM else (size,)
        return shapes

    def _misfit(self, name: str, shape: tuple[int, ...]) -> UserError:
        setting = f" and numb_{name} is {shape[-1]}" if name in ("fparam", "aparam") else ""
        if name in VALUE_LABELS and name in OPEN_WIDTHS:
            setting = f" and the model gives {shape[-1]} values"
        return UserError(
            f"{self.files[name].path} has shape {self.files[name].shape}, but coord has {self.n_frames} "
            f"frames of {self._n_atoms} atoms{setting}, so it should be {(self.n_frames, math.prod(shape))}."
        )


def _wanted_fields(needs: Needs, *, periodic: bool) -> dict[str, bool]:
    """Return the fields to read, each with whether a set must have it."""
    required = ["coord", "box"] if periodic else ["coord"]
    required += [name for name in needs.parameters if name not in needs.optional]
    wanted = [*required, *(PARAMETERS if needs.everything else needs.parameters)]
    if needs.labels:
        wanted += needs.known_labels
    return {name: name in required for name in [*wanted, "atype"]}


def _count_frames(coord: Array, n_atoms: int) -> int:
    if 0 in coord.shape:
        raise UserError(f"{coord.path} has no frames. Remove this set, or write it again.")
    n_frames = math.prod(coord.shape) // (3 * n_atoms)
    if not _fits(coord, n_frames, (n_atoms, 3)):
        raise UserError(
            f"{coord.path} has shape {coord.shape}, but type.raw has {n_atoms} atoms, "
            f"which take (frames, {3 * n_atoms}) or (frames, {n_atoms}, 3)."
        )
    return n_frames


def _why_required(name: str, shape: tuple[int, ...]) -> str:
    if name == "coord":
        return "Every set needs its positions."
    if name == "box":
        return "Add it or, if the system is not periodic, put an empty file named nopbc beside type.raw."
    return f"The model takes {name} and has no default for it: give an array of (frames, {math.prod(shape)})."


def _fits(file: Array, n_frames: int, frame_shape: tuple[int, ...]) -> bool:
    """Return whether an array holds these frames. Size alone would let a transposed array through."""

    def long_axes(axes: tuple[int, ...]) -> list[int]:
        return [length for length in axes if length != 1]

    width = math.prod(frame_shape)
    if file.shape == (n_frames, width):
        return True
    layouts = [(n_frames, *frame_shape), (n_frames, width), (n_frames * width,)]
    if str(file.path).endswith(".raw") and len(frame_shape) == 2:  # text with an atom or a vector on a line
        layouts.append((n_frames * frame_shape[0], frame_shape[1]))
    return any(long_axes(file.shape) == long_axes(layout) for layout in layouts)


class DeepmdSystem(Source):
    """A folder with `type.raw`. Frames are numbered through its sorted sets."""

    def __init__(self, folder: Folder, needs: Needs) -> None:
        self.name = folder.name
        entries = folder.entries()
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
        if names:
            set_folders = [folder.child(name) for name in names]
            suffix = ".npy"
        else:
            set_folders = [folder]
            suffix = ".raw"
        is_periodic = "nopbc" not in entries
        self._sets: list[FrameSet] = []
        selected = np.ones(len(words), bool) if faults else self._selected_atoms(needs)
        for set_folder in set_folders:
            with reporting(faults.append):
                self._sets.append(FrameSet(set_folder, suffix, selected, is_periodic, needs))
        plain = [frame_set for frame_set in self._sets if "atype" not in frame_set.files]
        if 0 < len(plain) < len(self._sets):
            faults.append(UserError(f"{plain[0].name}/real_atom_types.npy is missing; other sets have it."))
        refuse_all(faults)

        self._mixed = not plain
        counts = [frame_set.n_frames for frame_set in self._sets]
        self._starts = list(accumulate(counts[:-1], initial=0))
        self.contents = np.array(
            [contents_of(frame_set.files) for frame_set in self._sets], np.uint32
        ).repeat(counts)

    def read(self, rows: Sequence[int]) -> list[Record]:
        if len(self._sets) == 1:
            return self._sets[0].read(rows, self._atype)
        positions_by_set = defaultdict(list)
        for position, row in enumerate(rows):
            positions_by_set[bisect_right(self._starts, row) - 1].append(position)
        records: dict[int, Record] = {}
        for number, positions in positions_by_set.items():
            own = [rows[position] - self._starts[number] for position in positions]
            records.update(zip(positions, self._sets[number].read(own, self._atype), strict=True))
        return [records[position] for position in range(len(rows))]

    def groups(self) -> list[SystemRows]:
        return [SystemRows(self.name, len(self._atype), np.arange(len(self.contents)))]

    def sizes(self, rows: Ints) -> NDArray[np.integer[Any]]:
        return self._real_sizes[rows] if self._mixed else np.full(len(rows), len(self._atype))

    def examples(self) -> Mapping[int, Sequence[int]]:
        if not self._mixed:
            return dict.fromkeys(self._atype.tolist(), range(min(EXAMPLES, len(self.contents))))
        examples: dict[int, list[int]] = defaultdict(list)
        for first, types in self._types_by_frame():
            for atom_type in np.unique(types[(types >= 0) & (types < MAX_TYPES)]).astype(int).tolist():
                if missing := EXAMPLES - len(examples[atom_type]):
                    examples[atom_type] += (
                        first + np.flatnonzero((types == atom_type).any(1))[:missing]
                    ).tolist()
        return examples

    def locate(self, row: int, field: str | None = None) -> tuple[str, int]:
        if field == "elements":
            return f"{self.name}/type_map.raw", row
        number = bisect_right(self._starts, row) - 1
        frame_set = self._sets[number]
        return str(
            frame_set.files[field].path
        ) if field in frame_set.files else frame_set.name, row - self._starts[number]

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

    def unread(self) -> set[str]:
        """Return the names of the `.npy` files that no field was read from."""
        return {name for frame_set in self._sets for name in frame_set.unread}

    def _selected_atoms(self, needs: Needs) -> NDArray[np.bool_]:
        """Return whether the model gives a value to each atom of `type.raw`."""
        excluded = list(needs.excluded_types)
        if self.elements and needs.type_map:
            names = {needs.type_map[index] for index in excluded}
            excluded = [index for index, name in enumerate(self.elements) if name in names]
        return ~np.isin(self._atype, excluded)

    @cached_property
    def _real_sizes(self) -> Ints:
        return np.concatenate([(types != -1).sum(1) for _, types in self._types_by_frame()])

    def _types_by_frame(self) -> Iterator[tuple[int, Floats]]:
        """Yield blocks of (frames, atoms) mixed types, each with the number of its first frame."""
        step = math.ceil(_TYPES_IN_MEMORY / len(self._atype))
        for start, frame_set in zip(self._starts, self._sets, strict=True):
            for first in range(0, frame_set.n_frames, step):
                rows = range(first, min(first + step, frame_set.n_frames))
                yield start + first, frame_set.files["atype"].rows(rows, len(self._atype))


def _words(folder: Folder, name: str, expected: str) -> list[str]:
    if not (words := folder.words(name)):
        raise UserError(f"{folder.name}/{name} is empty. It should hold {expected}.")
    return words


def _types(words: list[str], folder: str) -> Ints:
    """Parse the words of type.raw."""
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
