"""Opening the data that paths lead to, and refusing at once what can be found quickly."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dptrain.data.predictions import reference_data
from dptrain.data.readers import cache
from dptrain.data.readers.converted import Converted, Reading, omissions
from dptrain.data.readers.deepmd import DeepmdSystem
from dptrain.data.readers.file_kinds import OTHER_DFT_KINDS, is_compressed
from dptrain.data.readers.folder import DiskFolder
from dptrain.data.readers.hdf5 import Hdf5Folder
from dptrain.data.readers.lmdb import Lmdb
from dptrain.data.readers.packed import MARK, Packed
from dptrain.data.sample import examples_in
from dptrain.data.search import MAX_DEPTH, Place, search
from dptrain.data.source import BIT, OnFault, Source, few_of, refuse, reporting
from dptrain.data.system import Needs, System, systems_of
from dptrain.errors import UserError, message_of

log = logging.getLogger(__name__)

# The work of checking values on opening, in atoms: about a second. Frames and systems cost some themselves.
CHECKED_ON_OPENING = 2_000_000
_FRAME_COST, _SYSTEM_COST = 100, 1000
# Of the files that are converted, this many bytes are parsed at every start. The rest go to the cache.
PARSED_IN_MEMORY = 2**22
_FILE_COST = 2**15
_USUAL_COMPRESSION = 5


def find_systems(
    paths: Sequence[str],
    needs: Needs,
    rglob_patterns: Sequence[str] | None = None,
    label_keys: Mapping[str, str] | None = None,
) -> list[System]:
    """Open every system at or below each path, and check as many values as is quick."""
    systems = systems_for(open_sources(paths, needs, rglob_patterns, label_keys), needs)
    check_fit(systems)
    check_values(systems)
    return systems


def open_sources(
    paths: Sequence[str],
    needs: Needs,
    rglob_patterns: Sequence[str] | None = None,
    label_keys: Mapping[str, str] | None = None,
    report: OnFault = refuse,
    *,
    keep_unreadable: bool = False,
) -> list[Source]:
    """The order of `paths` is kept and the data below each is sorted, because lists of batch sizes and
    probabilities index the result.

    Args:
        rglob_patterns: If given, keep only what matches one of these recursive globs.
        label_keys: For XYZ, `.traj` and VASP files, the key under which they hold a label.
        keep_unreadable: As in `Reading`.
    """
    if not paths:
        raise UserError("The list of systems is empty. Give at least one folder or file of data.")
    keys = dict(label_keys or {})
    opener = _Opener(needs, Reading(keys if needs.labels or keys else None, keep_unreadable), report)
    sources: list[Source] = []
    for path in paths:
        places = []
        with reporting(report):
            places = search(path, rglob_patterns, report)
        opened = [(place, source) for place in places for source in opener.open(place)]
        found = [source for _, source in opened]
        named = [source for place, source in opened if place.named]
        sources += reference_data(found, named) if needs.labels else found
    opener.finish(sources)
    return sources


class _Opener:
    """Opens places one by one, and reports at the end what they lacked."""

    def __init__(self, needs: Needs, reading: Reading, report: OnFault) -> None:
        self._needs = needs
        self._reading = reading
        self._report = report
        self._parsed_in_memory = 0
        self._converted: list[Converted] = []
        self._unreadable: list[str] = []
        self._all_opened = True

    def open(self, place: Place) -> list[Source]:
        try:
            return self._sources_at(place)
        except (UserError, OSError) as error:
            # A search comes upon logs of all kinds of runs, which the user need not have meant as data.
            if place.kind in OTHER_DFT_KINDS and not place.named:
                self._unreadable.append(message_of(error))
            else:
                self._all_opened = False
                self._report(error if isinstance(error, UserError) else UserError(message_of(error)))
            return []

    def finish(self, sources: Sequence[Source]) -> None:
        if any(isinstance(source, Lmdb) for source in sources) or self._converted:
            cache.trim()
        notes = omissions(self._converted)
        if self._unreadable:
            reasons = few_of(self._unreadable, "\n")
            notes.append(f"Passed over DFT output that cannot be read:\n{reasons}")
        if notes and not any(source.contents.any() for source in sources):
            self._report(UserError("\n".join(["The data has no frame that can be used.", *notes])))
            return
        for note in notes:
            log.warning(note)
        if not self._all_opened:
            return
        for label, key in (self._reading.keys or {}).items():
            if not any(source.answers_to(label, key) for source in self._converted):
                fault = f"No frame of an XYZ, .traj or VASP file has {key}, the key given for {label}."
                self._report(UserError(fault))

    def _sources_at(self, place: Place) -> list[Source]:
        assert place.kind is not None
        if place.kind == "folder":
            return [DeepmdSystem(DiskFolder(place.path), self._needs)]
        if place.kind == "hdf5":
            return _in_hdf5(Hdf5Folder.at(place.path, place.inside), self._needs, self._report)
        if place.kind == "lmdb":
            return [Lmdb(place.path)]
        size = place.path.stat().st_size * (_USUAL_COMPRESSION if is_compressed(place.path.name) else 1)
        in_memory = self._parsed_in_memory + size + _FILE_COST <= PARSED_IN_MEMORY
        if in_memory:
            self._parsed_in_memory += size + _FILE_COST
        self._converted.append(Converted(place.path, place.kind, self._reading, in_memory=in_memory))
        return [self._converted[-1]]


def _in_hdf5(top: Hdf5Folder, needs: Needs, report: OnFault) -> list[Source]:
    with top.file.opened() as root:
        packed = top.name == str(top.file.path) and MARK in root.attrs
    if packed:
        return [Packed(top.name, top.file)]
    sources: list[Source] = []
    found = False
    for folder in _hdf5_systems(top):
        found = True
        with reporting(report):
            sources.append(DeepmdSystem(folder, needs))
    if not found:
        raise UserError(f"There is no system in {top.name}. A system is a group with type.raw.")
    return sources


def _hdf5_systems(top: Hdf5Folder) -> Iterator[Hdf5Folder]:
    waiting, seen = [iter([top])], set()
    while waiting:
        if (folder := next(waiting[-1], None)) is None:
            waiting.pop()
        elif len(waiting) > MAX_DEPTH + 1:
            raise UserError(f"{top.name} nests its groups deeper than the limit of {MAX_DEPTH} levels.")
        elif (identity := folder.identity()) not in seen:  # a group may be linked into itself
            seen.add(identity)
            if any(name == "type.raw" or name.startswith("set.") for name in folder.entries()):
                yield folder
            waiting.append(folder.subfolders())


def systems_for(sources: Sequence[Source], needs: Needs, report: OnFault = refuse) -> list[System]:
    systems = []
    for source in sources:
        with reporting(report):
            systems += systems_of(source, needs)
    return systems


def check_fit(systems: Sequence[System]) -> None:
    """Refuse what an index shows, however large the data: foreign elements and missing parameters."""
    foreign = [system for system in systems if not system.source.declared and system.types.min() < 0]
    for kind, number, index in examples_in(foreign):
        if kind < 0:
            foreign[number].frames([index])  # which raises
    for system in systems:
        check_parameters(system)


def check_parameters(system: System) -> None:
    for name in system.needs.parameters:
        if name not in system.needs.optional and system.count(name) < system.n_frames:
            lacking = system.source.contents[system.rows] & BIT[name] == 0
            file, frame = system.source.locate(int(system.rows[np.argmax(lacking)]))
            raise UserError(f"{file}: frame {frame} has no {name}. The model takes it, and has no default.")


def check_values(systems: Sequence[System]) -> None:
    """Raise now whatever reading would raise later, for as many systems as is quick."""
    budget = CHECKED_ON_OPENING
    for system in systems:
        if (cost := _SYSTEM_COST + system.n_frames * (system.n_atoms + _FRAME_COST)) <= budget:
            budget -= cost
            for indices in system.portions():
                system.frames(indices)
