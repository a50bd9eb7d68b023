"""Files that are parsed once from start to end, into the packed layout: XYZ, `.traj` and DFT output."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from pydantic import BaseModel

from dptrain.config.limits import MAX_TYPES
from dptrain.data.faults import cause, changed_in_use, few_of, refuse_all
from dptrain.data.predictions import CREDIT, CREDIT_KEY
from dptrain.data.readers.cache import cached, state_of
from dptrain.data.readers.file_kinds import DECOMPRESSION_ERRORS, DFT_KINDS, VASP_KINDS, FileKind
from dptrain.data.readers.hdf5 import H5PY_ERRORS, Hdf5File, fixed_text
from dptrain.data.readers.key_choice import listed_keys
from dptrain.data.readers.label_keys import FileWideError, LabelFinder, Unread, config_type_of
from dptrain.data.readers.packed import Packed, PackWriter, create
from dptrain.data.readers.parsed import DFT_KEYS, LeftOut, ParsedFrame, Remark, Step, Steps
from dptrain.data.readers.xyz import read_xyz
from dptrain.data.source import BIT, Record, Source, Subset
from dptrain.errors import UserError
from dptrain.targets import LABELS, VALUE_LABELS, Label

MAX_FAULTS = 100
# The attribute of a copy that holds its `ParseNotes`.
_NOTES_ATTRIBUTE = "dptrain_findings"


class ParseNotes(BaseModel):
    """What parsing a file showed besides its frames. It is kept with the copy, so every start reports it.

    Attributes:
        n_frames: The number of frames in the file, including those that are left out.
        left_out: The numbers of the frames that are left out, by the reason.
        predicted: The numbers of the frames whose labels are a model's predictions.
        remarks: The text of each `Remark`.
        unread_columns, unread_keys, warnings, has_respelled_keys: What the `LabelFinder` noted.
    """

    n_frames: int = 0
    left_out: dict[str, list[int]] = {}
    predicted: list[int] = []
    remarks: list[str] = []
    unread_columns: list[str] = []
    unread_keys: list[str] = []
    warnings: list[str] = []
    has_respelled_keys: bool = False


class ReadOptions(NamedTuple):
    """How a file is to be read.

    Attributes:
        keys: The `label_keys`, or None to pass over all labels.
        keep_unreadable: Whether a damaged frame after a sound one gets a stand-in with NaN for its positions.
            Only that frame is then refused, when it is read, and not the whole file.
        energy_labels, value_labels: Which labels are looked for; see `Needs`.
        is_lenient: Whether a value that does not fit one of `value_labels` is passed over, and not kept.
    """

    keys: Mapping[str, str] | None
    keep_unreadable: bool = False
    energy_labels: bool = True
    value_labels: tuple[Label, ...] = ()
    is_lenient: bool = False


class ConvertedFile(Subset):
    """A packed copy that stands in for a file.

    Args:
        in_memory: Whether the copy is made anew in memory, and not kept in the cache.
    """

    def __init__(self, path: Path, kind: FileKind, options: ReadOptions, *, in_memory: bool) -> None:
        if path.stat().st_size == 0:
            raise UserError(f"{path} is empty. Write or copy it again.")
        self._path = path
        self._kind = kind
        self._options = options
        self._state = state_of(path)
        self._copy: Hdf5File | None = None
        if in_memory:
            content = io.BytesIO()
            _convert(path, kind, options, content)
            with h5py.File(content) as root:
                self.notes = ParseNotes.model_validate_json(root.attrs[_NOTES_ATTRIBUTE])
            packed = Packed(str(path), content) if self._has_frames() else None
        else:
            packed = self._open_cached()

        kept = np.ones(self.notes.n_frames, bool)
        for frames in self.notes.left_out.values():
            kept[frames] = False
        stored_rows = np.where(kept, np.cumsum(kept) - 1, -1)
        super().__init__(str(path), packed, stored_rows, np.array(self.notes.predicted, np.int64))
        self.has_respelled_keys = self.notes.has_respelled_keys

    def answers_to(self, label: str, key: str) -> bool:
        """Return whether this entry of `label_keys` gave any frame its label."""
        if self._kind in DFT_KINDS and _dft_key(label, key) is None:
            return False
        return bool((self.contents & BIT["virial" if label == "stress" else label]).any())

    def read(self, rows: Sequence[int]) -> list[Record]:
        copy = self._copy
        try:
            return super().read(rows)
        except UserError:
            if copy is None or (copy.path.exists() and Hdf5File.at(copy.path) == copy):
                raise
        # The user or another job has trimmed the cache.
        if not self._path.exists() or state_of(self._path) != self._state:
            raise changed_in_use(self._path)
        self._stored = self._open_cached()
        return super().read(rows)

    def _has_frames(self) -> bool:
        return self.notes.n_frames > sum(map(len, self.notes.left_out.values()))

    def _open_cached(self) -> Packed | None:
        """Open the copy in the cache, after making it if need be; return None if it has no frames."""
        settings = json.dumps(self._options, sort_keys=True, default=repr)
        write = partial(_convert, self._path, self._kind, self._options)
        copy = cached(self._path, settings, write)
        try:
            return self._open_copy(copy)
        except (UserError, *H5PY_ERRORS):  # a damaged copy costs only the time to make it again
            copy.unlink(missing_ok=True)
            return self._open_copy(cached(self._path, settings, write))

    def _open_copy(self, path: Path) -> Packed | None:
        self._copy = Hdf5File.at(path)
        with self._copy.opened() as root:
            self.notes = ParseNotes.model_validate_json(root.attrs[_NOTES_ATTRIBUTE])
        return Packed(str(self._path), self._copy) if self._has_frames() else None


def unread_in(sources: Sequence[Source]) -> Unread:
    """Return the columns and keys that were put to no use in any of the sources."""
    all_notes = [source.notes for source in sources if isinstance(source, ConvertedFile)]
    columns = dict.fromkeys(name for notes in all_notes for name in notes.unread_columns)
    keys = dict.fromkeys(name for notes in all_notes for name in notes.unread_keys)
    return Unread(list(columns), list(keys))


def omissions(sources: Sequence[ConvertedFile]) -> list[str]:
    """Return a sentence for each reason why steps were left out of these files, and for each remark."""
    frames_by_reason: dict[str, list[tuple[str, list[int]]]] = defaultdict(list)
    files_by_remark: dict[str, list[str]] = defaultdict(list)
    for source in sources:
        for reason, frames in source.notes.left_out.items():
            frames_by_reason[reason].append((source.name, frames))
        for remark in source.notes.remarks:
            files_by_remark[remark].append(source.name)
    sentences = [warning for source in sources for warning in source.notes.warnings]
    for reason, files in frames_by_reason.items():
        count = sum(len(frames) for _, frames in files)
        places = [
            f"{name} ({'frame' if len(frames) == 1 else 'frames'} {few_of(list(map(str, frames)))})"
            for name, frames in files
        ]
        sentences.append(f"Left out {count} {'step' if count == 1 else 'steps'} {reason}: {few_of(places)}.")
    return sentences + [f"{remark}: {few_of(names)}." for remark, names in files_by_remark.items()]


def _convert(path: Path, kind: FileKind, options: ReadOptions, target: Path | io.BytesIO) -> None:
    """Write the packed copy of a file. The values of its frames are checked later, when they are read."""
    # A DFT reader has already chosen the energy, and the other keys of `label_keys` are meant for XYZ files.
    has_own_keys = kind in DFT_KINDS and options.keys is not None
    finder = LabelFinder(
        path,
        {} if has_own_keys else options.keys,
        energy_labels=options.energy_labels,
        value_labels=options.value_labels,
        is_lenient=options.is_lenient,
    )
    with create(target) as file:
        converter = _Converter(path, options, finder, PackWriter(file))
        try:
            for step in _steps(path, kind, options.keys):
                converter.take(step)
        except FileWideError as error:
            converter.faults.append(error)
        except UserError as error:  # the reader cannot go on
            converter.note_fault(error)
            converter.notes.n_frames += 1
        refuse_all(converter.faults)
        converter.finish()
        file.attrs[_NOTES_ATTRIBUTE] = fixed_text(converter.notes.model_dump_json())


class _Converter:
    """Writes the steps of a parser into a packed copy. Frames of one size and periodicity make a system."""

    def __init__(self, path: Path, options: ReadOptions, finder: LabelFinder, writer: PackWriter) -> None:
        self.notes = ParseNotes()
        self.faults: list[UserError] = []
        self._path = path
        self._options = options
        self._finder = finder
        self._writer = writer
        self._elements: dict[str, int] = {}
        self._systems: dict[str, int] = {}
        self._last: tuple[Record, int] | None = None  # the last sound frame, and its system

    def take(self, step: Step) -> None:
        """Write a frame, or note why it is left out."""
        if isinstance(step, Remark):
            if step.text not in self.notes.remarks:
                self.notes.remarks.append(step.text)
            return
        if isinstance(step, LeftOut) and step.parsed is not None and self._options.keys is None:
            step = step.parsed
        try:
            if isinstance(step, UserError):
                raise step
            if isinstance(step, LeftOut):
                self.notes.left_out.setdefault(step.reason, []).append(self.notes.n_frames)
            else:
                self._add(step, self.notes.n_frames)
        except FileWideError:
            raise
        except UserError as error:
            self.note_fault(error)
        self.notes.n_frames += 1
        if len(self.faults) == MAX_FAULTS:
            raise FileWideError(f"{self._path} was not read beyond these {MAX_FAULTS} faulty frames.")

    def note_fault(self, error: UserError) -> None:
        """Keep the fault for the refusal of the file or, with `keep_unreadable`, write a stand-in frame."""
        if not self._options.keep_unreadable or self._last is None:
            self.faults.append(error)
            return
        last, system = self._last
        stand_in = {name: values for name, values in last.items() if name not in LABELS | VALUE_LABELS}
        stand_in["coord"] = np.full(last["coord"].shape, np.nan)
        self._writer.add(stand_in, system, partial(str, self._path))

    def finish(self) -> None:
        """Complete the copy, and refuse a file whose labels are in doubt or that has no frames."""
        if self._systems:
            self._finder.finish()
            self.notes.unread_columns = self._finder.unread_columns
            self.notes.unread_keys = self._finder.unread_keys
            self.notes.has_respelled_keys = self._finder.has_respelled_keys
            self.notes.warnings = self._finder.warnings
            self._writer.finish(list(self._elements), declared=False)
        elif not (self.notes.left_out or self.notes.remarks):
            raise UserError(f"{self._path} has no frames.")

    def _add(self, parsed: ParsedFrame, frame: int) -> None:
        if not parsed.elements:
            raise UserError(f"{self._path}: frame {frame} has no atoms.")
        record = self._finder.record(parsed, frame)
        elements = self._elements
        record["atype"] = np.array([elements.setdefault(name, len(elements)) for name in parsed.elements])
        if len(elements) > MAX_TYPES:
            raise FileWideError(f"{self._path} names more than the limit of {MAX_TYPES:,} elements.")
        name = f"{len(parsed.elements)}-atoms{'' if parsed.pbc.any() else '-nopbc'}"
        if name not in self._systems:
            self._systems[name] = self._writer.add_system(name, len(parsed.elements))
        group = config_type_of(parsed, f"{self._path}: frame {frame}")
        self._writer.add(record, self._systems[name], lambda: f"{self._path}: frame {frame}", group)
        self._last = record, self._systems[name]
        if self._finder.is_predicted(parsed):
            self.notes.predicted.append(frame)


def _steps(path: Path, kind: FileKind, keys: Mapping[str, str] | None) -> Steps:
    """Yield the steps of the file's parser."""
    # ASE and dpdata take a second to import, so they load only here.
    try:
        if kind == "xyz":
            yield from read_xyz(path, labels=keys is not None)
        elif kind == "traj":
            yield from _read_trajectory(path)
        elif kind in VASP_KINDS:
            from dptrain.data.readers.vasp import read_outcar, read_vasprun

            read = read_outcar if kind == "outcar" else read_vasprun
            yield from read(path, free_energy=_dft_key("energy", (keys or {}).get("energy", "")) != "energy")
        else:
            from dptrain.data.readers.dft_codes import read_dft_output

            yield from read_dft_output(path, kind)
    except DECOMPRESSION_ERRORS as error:
        raise UserError(f"{path} is cut short or cannot be read ({cause(error)}). Copy it again.") from error


def _dft_key(label: str, value: str) -> str | None:
    """Return the first key in a value of `label_keys` that DFT output answers to."""
    return next((key for key in listed_keys(value.lower()) if key in DFT_KEYS.get(label, ())), None)


def _read_trajectory(path: Path) -> Iterator[ParsedFrame]:
    """Yield the frames of one of ASE's `.traj` files."""
    from ase.io import iread

    frame = 0
    try:
        for atoms in iread(path.absolute(), ":", "traj", parallel=False, do_not_split_by_at_sign=True):
            # The results as they were computed: get_forces() would zero those of fixed atoms.
            results = {} if atoms.calc is None else atoms.calc.results
            info = {str(key): value for key, value in atoms.info.items()}
            arrays = dict(atoms.arrays)
            for name, value in results.items():
                if value is not None:
                    values = arrays if name in ("forces", "energies", "stresses") else info
                    if name in values:  # a second candidate, which must not be lost from sight
                        values[name.upper()] = values[name]
                    values[name] = value
            if results and atoms.calc.name == "dptrain":
                info[CREDIT_KEY] = f"{CREDIT} dptrain's calculator"
            if (atoms.numbers < 0).any():  # ASE would count from the end of its table
                raise ValueError("an atomic number is negative")
            yield ParsedFrame(
                atoms.get_chemical_symbols(), atoms.positions, atoms.cell[:], atoms.pbc, info, arrays
            )
            frame += 1
    except Exception as error:  # ASE's parsers fail in every way that Python has
        raise UserError(
            f"{path} is cut short or damaged at frame {frame}: ASE cannot read it as traj "
            f"({cause(error)}). Write or copy it again."
        ) from error
