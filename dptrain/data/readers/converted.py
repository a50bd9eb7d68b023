"""Files that are parsed once from start to end, into the packed layout: XYZ, `.traj` and DFT output."""

import io
import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from pydantic import BaseModel

from dptrain.config.limits import MAX_TYPES
from dptrain.data.predictions import CREDIT, CREDIT_KEY, frame_is_predicted
from dptrain.data.readers.cache import cached, state_of
from dptrain.data.readers.dft_steps import DFT_KEYS, LeftOut, Remark, Steps
from dptrain.data.readers.file_kinds import DECOMPRESSION_ERRORS, DFT_KINDS, VASP_KINDS, FileKind
from dptrain.data.readers.hdf5 import H5PY_ERRORS, Hdf5File, fixed_text
from dptrain.data.readers.label_keys import Entry, FileWideError, Labeller
from dptrain.data.readers.packed import Packed, PackWriter, create
from dptrain.data.readers.xyz import read_xyz
from dptrain.data.source import BIT, LABELS, Record, cause, changed_in_use, few_of, refuse_all
from dptrain.data.subset import Subset
from dptrain.errors import UserError

MAX_FAULTS = 100
_FINDINGS = "dptrain_findings"


class Findings(BaseModel):
    """What parsing a file showed besides its frames. It is kept with the copy, so every start reports it."""

    n_frames: int = 0
    left_out: dict[str, list[int]] = {}  # frame numbers by reason
    predicted: list[int] = []
    remarks: list[str] = []
    # These three are the Labeller's.
    unread_columns: list[str] = []
    unread_keys: list[str] = []
    warnings: list[str] = []


class Reading(NamedTuple):
    """How a file is to be read.

    Attributes:
        keys: The `label_keys`, or None to pass over all labels.
        keep_unreadable: Whether a damaged frame after a sound one gets a stand-in with NaN for its positions.
            Only that frame is then refused, when it is read, and not the whole file.
    """

    keys: Mapping[str, str] | None
    keep_unreadable: bool = False


class Converted(Subset):
    """A packed copy that stands in for a file.

    Args:
        in_memory: Whether the copy is made anew in memory, and not kept in the cache.
    """

    def __init__(self, path: Path, kind: FileKind, reading: Reading, *, in_memory: bool) -> None:
        if path.stat().st_size == 0:
            raise UserError(f"{path} is empty. Write or copy it again.")
        self._path = path
        self._kind = kind
        self._reading = reading
        self._state = state_of(path)
        self._copy: Hdf5File | None = None
        self._renewing = threading.Lock()
        if in_memory:
            _convert(path, kind, reading, content := io.BytesIO())
            with h5py.File(content) as root:
                self.findings = Findings.model_validate_json(root.attrs[_FINDINGS])
            packed = Packed(str(path), content) if self._has_frames() else None
        else:
            packed = self._open_cached()

        kept = np.ones(self.findings.n_frames, bool)
        for frames in self.findings.left_out.values():
            kept[frames] = False
        stored_rows = np.where(kept, np.cumsum(kept) - 1, -1)
        super().__init__(str(path), packed, stored_rows, np.array(self.findings.predicted, np.int64))

    def answers_to(self, label: str, key: str) -> bool:
        """Return whether this entry of `label_keys` gave any frame its label."""
        if self._kind in DFT_KINDS and key.lower() not in DFT_KEYS[label]:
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
        with self._renewing:
            if not self._path.exists() or state_of(self._path) != self._state:
                raise changed_in_use(self._path)
            self._stored = self._open_cached()
        return super().read(rows)

    def _has_frames(self) -> bool:
        return self.findings.n_frames > sum(map(len, self.findings.left_out.values()))

    def _open_cached(self) -> Packed | None:
        settings = json.dumps(self._reading, sort_keys=True)
        write = partial(_convert, self._path, self._kind, self._reading)
        copy = cached(self._path, settings, write)
        try:
            return self._open_copy(copy)
        except (UserError, *H5PY_ERRORS):  # a damaged copy costs only the time to make it again
            copy.unlink(missing_ok=True)
            return self._open_copy(cached(self._path, settings, write))

    def _open_copy(self, path: Path) -> Packed | None:
        self._copy = Hdf5File.at(path)
        with self._copy.opened() as root:
            self.findings = Findings.model_validate_json(root.attrs[_FINDINGS])
        return Packed(str(self._path), self._copy) if self._has_frames() else None


def omissions(sources: Sequence[Converted]) -> list[str]:
    """Return a sentence for each reason why steps were left out of these files, and for each remark."""
    frames_by_reason: dict[str, list[tuple[str, list[int]]]] = defaultdict(list)
    files_by_remark: dict[str, list[str]] = defaultdict(list)
    for source in sources:
        for reason, frames in source.findings.left_out.items():
            frames_by_reason[reason].append((source.name, frames))
        for remark in source.findings.remarks:
            files_by_remark[remark].append(source.name)
    sentences = [warning for source in sources for warning in source.findings.warnings]
    for reason, files in frames_by_reason.items():
        count = sum(len(frames) for _, frames in files)
        places = [
            f"{name} ({'frame' if len(frames) == 1 else 'frames'} {few_of(list(map(str, frames)))})"
            for name, frames in files
        ]
        sentences.append(f"Left out {count} {'step' if count == 1 else 'steps'} {reason}: {few_of(places)}.")
    return sentences + [f"{remark}: {few_of(names)}." for remark, names in files_by_remark.items()]


def _convert(path: Path, kind: FileKind, reading: Reading, target: Path | io.BytesIO) -> None:
    """Write the packed copy of a file. The values of its frames are checked later, when they are read."""
    # A DFT reader has already chosen the energy, and the other keys of `label_keys` are meant for XYZ files.
    has_own_keys = kind in DFT_KINDS and reading.keys is not None
    labeller = Labeller(path, {} if has_own_keys else reading.keys)
    with create(target) as file:
        copy = _Copy(path, reading, labeller, PackWriter(file))
        try:
            for step in _steps(path, kind, reading.keys):
                copy.take(step)
        except FileWideError as error:
            copy.faults.append(error)
        except UserError as error:  # the reader cannot go on
            copy.note_fault(error)
            copy.findings.n_frames += 1
        refuse_all(copy.faults)
        copy.finish()
        file.attrs[_FINDINGS] = fixed_text(copy.findings.model_dump_json())


class _Copy:
    """Takes a file's steps one by one. Frames of one size and periodicity make a system."""

    def __init__(self, path: Path, reading: Reading, labeller: Labeller, writer: PackWriter) -> None:
        self.findings = Findings()
        self.faults: list[UserError] = []
        self._path = path
        self._reading = reading
        self._labeller = labeller
        self._writer = writer
        self._elements: dict[str, int] = {}
        self._systems: dict[str, int] = {}
        self._last: tuple[Record, int] | None = None  # the last sound frame, and its system

    def take(self, step: Entry | LeftOut | Remark | UserError) -> None:
        if isinstance(step, Remark):
            if step.text not in self.findings.remarks:
                self.findings.remarks.append(step.text)
            return
        if isinstance(step, LeftOut) and step.entry is not None and self._reading.keys is None:
            step = step.entry
        try:
            if isinstance(step, UserError):
                raise step
            if isinstance(step, LeftOut):
                self.findings.left_out.setdefault(step.reason, []).append(self.findings.n_frames)
            else:
                self._add(step, self.findings.n_frames)
        except FileWideError:
            raise
        except UserError as error:
            self.note_fault(error)
        self.findings.n_frames += 1
        if len(self.faults) == MAX_FAULTS:
            raise FileWideError(f"{self._path} was not read beyond these {MAX_FAULTS} faulty frames.")

    def note_fault(self, error: UserError) -> None:
        if not self._reading.keep_unreadable or self._last is None:
            self.faults.append(error)
            return
        last, system = self._last
        stand_in = {name: values for name, values in last.items() if name not in LABELS}
        stand_in["coord"] = np.full(last["coord"].shape, np.nan)
        self._writer.add(stand_in, system, partial(str, self._path))

    def finish(self) -> None:
        if self._systems:
            self._labeller.finish()
            self.findings.unread_columns = self._labeller.unread_columns
            self.findings.unread_keys = self._labeller.unread_keys
            self.findings.warnings = self._labeller.warnings
            self._writer.finish(list(self._elements), declared=False)
        elif not (self.findings.left_out or self.findings.remarks):
            raise UserError(f"{self._path} has no frames.")

    def _add(self, entry: Entry, frame: int) -> None:
        if not entry.elements:
            raise UserError(f"{self._path}: frame {frame} has no atoms.")
        record = self._labeller.record(entry, frame)
        elements = self._elements
        record["atype"] = np.array([elements.setdefault(name, len(elements)) for name in entry.elements])
        if len(elements) > MAX_TYPES:
            raise FileWideError(f"{self._path} names more than the limit of {MAX_TYPES:,} elements.")
        name = f"{len(entry.elements)}-atoms{'' if entry.pbc.any() else '-nopbc'}"
        if name not in self._systems:
            self._systems[name] = self._writer.add_system(name, len(entry.elements))
        self._writer.add(record, self._systems[name], partial("{}: frame {}".format, self._path, frame))
        self._last = record, self._systems[name]
        if frame_is_predicted(entry.info, self._reading.keys or {}):
            self.findings.predicted.append(frame)


def _steps(path: Path, kind: FileKind, keys: Mapping[str, str] | None) -> Steps:
    """Yield what the file's reader does. ASE and dpdata take a second to import, so they load only here."""
    try:
        if kind == "xyz":
            yield from read_xyz(path, labels=keys is not None)
        elif kind == "traj":
            yield from _read_trajectory(path)
        elif kind in VASP_KINDS:
            from dptrain.data.readers.vasp import read_outcar, read_vasprun

            read = read_outcar if kind == "outcar" else read_vasprun
            yield from read(path, free_energy=(keys or {}).get("energy", "").lower() != "energy")
        else:
            from dptrain.data.readers.dft_codes import read_dft_output

            yield from read_dft_output(path, kind)
    except DECOMPRESSION_ERRORS as error:
        raise UserError(f"{path} is cut short or cannot be read ({cause(error)}). Copy it again.") from error


def _read_trajectory(path: Path) -> Iterator[Entry]:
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
            yield Entry(atoms.get_chemical_symbols(), atoms.positions, atoms.cell[:], atoms.pbc, info, arrays)
            frame += 1
    except Exception as error:  # ASE's parsers fail in every way that Python has
        raise UserError(
            f"{path} is cut short or damaged at frame {frame}: ASE cannot read it as traj "
            f"({cause(error)}). Write or copy it again."
        ) from error
