"""Opening the data that paths lead to, and refusing at once what can be found quickly."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dptrain.data.faults import OnFault, few_of, refuse, reporting
from dptrain.data.predictions import OpenedPath, reference_data, without_predicted_paths
from dptrain.data.readers import cache
from dptrain.data.readers.converted import ConvertedFile, ReadOptions, omissions
from dptrain.data.readers.deepmd import DeepmdSystem
from dptrain.data.readers.file_kinds import OTHER_DFT_KINDS, is_compressed
from dptrain.data.readers.folder import DiskFolder
from dptrain.data.readers.hdf5 import Hdf5Folder
from dptrain.data.readers.lmdb import Lmdb
from dptrain.data.readers.packed import MARK, Packed
from dptrain.data.search import MAX_DEPTH, DataLocation, search
from dptrain.data.source import Source
from dptrain.data.subsample import examples_in
from dptrain.data.system import Needs, System, systems_of
from dptrain.errors import UserError, message_of
from dptrain.targets import PROPERTY

log = logging.getLogger(__name__)

# The work of checking values on opening, in atoms: about a second. Frames and systems cost some themselves.
CHECKED_ON_OPENING = 2_000_000
_FRAME_COST = 100
_SYSTEM_COST = 1000
# Of the files that are converted, this many bytes are parsed at every start. The rest go to the cache.
PARSED_IN_MEMORY = 2**22
_FILE_COST = 2**15  # opening a file costs as much as parsing this many bytes
_USUAL_COMPRESSION = 5  # how many times larger a compressed file is taken to be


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
    """Return the sources of all the paths in one list. The arguments are those of `open_paths`."""
    opened = open_paths(paths, needs, rglob_patterns, label_keys, report, keep_unreadable=keep_unreadable)
    return [source for entry in opened for source in entry.sources]


def open_paths(
    paths: Sequence[str],
    needs: Needs,
    rglob_patterns: Sequence[str] | None = None,
    label_keys: Mapping[str, str] | None = None,
    report: OnFault = refuse,
    *,
    keep_unreadable: bool = False,
    prefer_reference: bool = False,
) -> list[OpenedPath]:
    """Open the folders and files of data at or below each path.

    The order of `paths` is kept and the data below each is sorted, because lists of batch sizes and
    probabilities index the result.

    Args:
        rglob_patterns: If given, keep only what matches one of these recursive globs.
        label_keys: For XYZ, `.traj` and VASP files, the key under which they hold a label.
        keep_unreadable: Whether a damaged frame spoils only itself, as `ReadOptions` explains.
        prefer_reference: Whether to leave out the paths that hold only predictions, if others hold more.
    """
    if not paths:
        raise UserError("The list of systems is empty. Give at least one folder or file of data.")
    keys = dict(label_keys or {})
    options = ReadOptions(
        keys if needs.labels or keys else None,
        keep_unreadable,
        energy_labels=needs.energy_labels,
        value_labels=needs.value_labels,
        is_lenient=needs.everything,
    )
    opener = _Opener(needs, options, report)
    entries = []
    for path in paths:
        locations = []
        with reporting(report):
            locations = search(path, rglob_patterns, report)
        opened = [(location, source) for location in locations for source in opener.open(location)]
        found = [source for _, source in opened]
        named = [source for location, source in opened if location.named]
        entries.append(OpenedPath(path, found, named))
    if prefer_reference:
        entries = without_predicted_paths(entries)
    if needs.labels:
        entries = [entry._replace(sources=reference_data(entry.sources, entry.named)) for entry in entries]
    opener.finish([source for entry in entries for source in entry.sources])
    return entries


class _Opener:
    """Opens the folders and files that a search found, and reports at the end what they lacked."""

    def __init__(self, needs: Needs, options: ReadOptions, report: OnFault) -> None:
        self._needs = needs
        self._options = options
        self._report = report
        self._parsed_in_memory = 0
        self._converted: list[ConvertedFile] = []
        self._unreadable: list[str] = []
        self._all_opened = True

    def open(self, location: DataLocation) -> list[Source]:
        """Return the sources in a folder or file, or report why there are none."""
        try:
            return self._sources_at(location)
        except (UserError, OSError) as error:
            # A search comes upon logs of all kinds of runs, which the user need not have meant as data.
            if location.kind in OTHER_DFT_KINDS and not location.named:
                self._unreadable.append(message_of(error))
            else:
                self._all_opened = False
                self._report(error if isinstance(error, UserError) else UserError(message_of(error)))
            return []

    def finish(self, sources: Sequence[Source]) -> None:
        """Trim the cache, and report what was left out and the `label_keys` that no frame has."""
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
        for label, key in (self._options.keys or {}).items():
            if not any(source.answers_to(label, key) for source in self._converted):
                fault = f"No frame of an XYZ, .traj or VASP file has {key}, the key given for {label}."
                self._report(UserError(fault))

    def _sources_at(self, location: DataLocation) -> list[Source]:
        assert location.kind is not None
        if location.kind == "folder":
            return [DeepmdSystem(DiskFolder(location.path), self._needs)]
        if location.kind == "hdf5":
            return _in_hdf5(Hdf5Folder.at(location.path, location.inside), self._needs, self._report)
        if location.kind == "lmdb":
            return [Lmdb(location.path, self._needs.value_labels)]
        size = location.path.stat().st_size * (_USUAL_COMPRESSION if is_compressed(location.path.name) else 1)
        in_memory = self._parsed_in_memory + size + _FILE_COST <= PARSED_IN_MEMORY
        if in_memory:
            self._parsed_in_memory += size + _FILE_COST
        self._converted.append(
            ConvertedFile(location.path, location.kind, self._options, in_memory=in_memory)
        )
        return [self._converted[-1]]


def _in_hdf5(top: Hdf5Folder, needs: Needs, report: OnFault) -> list[Source]:
    """Return the packed file, or the systems of DeePMD-kit at or below a group."""
    with top.file.opened() as root:
        packed = top.name == str(top.file.path) and MARK in root.attrs
    if packed:
        source = Packed(top.name, top.file)
        wanted = needs.known_labels.get(PROPERTY.of_frame.name) if needs.labels else None
        if source.property_name and wanted is not None and wanted.key != source.property_name:
            raise UserError(
                f"{top.name} holds the property {source.property_name}, and not {wanted.key}. "
                f"Pack the data with --label-key property={wanted.key}."
            )
        return [source]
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
    """Yield the groups that are systems, depth first."""
    waiting = [iter([top])]  # the groups that are left on each level
    seen = set()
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
    """Return the systems of all sources, and report each source whose types the model lacks."""
    systems = []
    for source in sources:
        with reporting(report):
            systems += systems_of(source, needs)
    return systems


def check_fit(systems: Sequence[System]) -> None:
    """Refuse what an index shows, however large the data: foreign elements and missing parameters."""
    foreign = [system for system in systems if not system.source.declared and system.types.min() < 0]
    for example in examples_in(foreign):
        if example.atom_type < 0:
            foreign[example.number].frames([example.frame])  # which raises
    for system in systems:
        check_parameters(system)


def check_parameters(system: System) -> None:
    """Refuse a system in which a frame lacks a parameter that the model requires."""
    for name in system.needs.parameters:
        if name not in system.needs.optional and system.count(name) < system.n_frames:
            first_lacking = np.argmin(system.has(name))
            file, frame = system.source.locate(int(system.rows[first_lacking]))
            raise UserError(f"{file}: frame {frame} has no {name}. The model takes it, and has no default.")


def check_values(systems: Sequence[System]) -> None:
    """Raise now whatever reading would raise later, for as many systems as is quick."""
    budget = CHECKED_ON_OPENING
    for system in systems:
        if (cost := _SYSTEM_COST + system.n_frames * (system.n_atoms + _FRAME_COST)) <= budget:
            budget -= cost
            for indices in system.chunks():
                system.frames(indices)
