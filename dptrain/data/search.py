"""Searching the paths and globs that a user gives for the folders and files that hold data."""

import glob
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

from dptrain.data.faults import OnFault, few_of
from dptrain.data.file_choice import (
    BESIDE_SYSTEMS,
    HIDDEN,
    PassedOver,
    choose_files,
    is_candidate,
    looks_like_data,
)
from dptrain.data.predictions import folder_is_predicted
from dptrain.data.readers.file_kinds import FileKind, kind_by_name, kind_of
from dptrain.errors import UserError

log = logging.getLogger(__name__)

MAX_DEPTH = 100
MAX_VISITS = 1000  # folders that link to each other can be reached in more ways than any search could try

Identity = tuple[int, int]
"""The device and inode of a folder, which are the same under all of its names."""
_KNOWN = (
    "a folder with type.raw, or a file: .hdf5, .h5, .lmdb, .xyz, .extxyz, .traj, or the output of VASP, "
    "ABACUS, CP2K, Quantum ESPRESSO or Gaussian"
)


class DataLocation(NamedTuple):
    """A folder or file of data.

    Attributes:
        kind: Its format; None for a file that a search has not yet looked into.
        inside: The group of an HDF5 file.
        named: Whether the user gave this very path, and not a glob or a folder above it.
    """

    path: Path
    kind: FileKind | Literal["folder"] | None
    inside: str = ""
    named: bool = False


def search(given: str, patterns: Sequence[str] | None, report: OnFault) -> list[DataLocation]:
    """Return the data at or below a path, or among the matches of a glob, sorted.

    What looks like data and is not returned is named in the log.
    """
    named = _existing(given)
    locations: dict[DataLocation, bool] = {}  # each with whether the patterns keep it
    passed_over: PassedOver = defaultdict(list)
    searched: set[Path] = set()
    faults: list[UserError] = []
    roots = [named] if named else _matches_of(given)
    for root, inside in roots:
        if not searched.isdisjoint(root.parents):
            continue
        if root.is_dir():
            searched.add(root)
            for location in _below(root, passed_over, faults.append):
                is_named = named is not None and location.path == root
                is_kept = _kept(location.path.relative_to(root), patterns)
                locations[location._replace(named=is_named)] = is_kept
        elif named is None:
            if is_candidate(root.name.lstrip(".")) or kind_of(root):
                locations[DataLocation(root, None, inside)] = _kept(Path(root.name), patterns)
        elif kind := kind_of(root):
            locations[DataLocation(root, kind, inside, named=True)] = _kept(Path(root.name), patterns)
        else:
            raise UserError(f"{given} is a file of no format that dptrain reads. Give {_KNOWN}.")
    for fault in faults:
        report(fault)

    kept = [location for location, is_kept in locations.items() if is_kept]
    kinds = choose_files([location.path for location in kept if location.kind is None], passed_over)
    identified = [location._replace(kind=location.kind or kinds.get(location.path)) for location in kept]
    found = [location for location in identified if location.kind is not None]
    for reason, paths in passed_over.items():
        log.info(f"Passed over {reason}: {few_of([str(path) for path in paths])}.")
    if not found and len(kept) < len(locations):
        raise UserError(f"There are systems below {given}, but none matches rglob_patterns {patterns}.")
    if not found and not faults:
        raise UserError(f"There is no system in or below {given}. A system is {_KNOWN}.")
    return found


def _matches_of(given: str) -> list[tuple[Path, str]]:
    """Return the paths that a glob matches, each with the HDF5 group that it names after #."""
    pattern, _, inside = given.partition("#")
    matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207
    if not matches or (inside and not all(kind_by_name(path.name) == "hdf5" for path in matches)):
        start = "" if Path(given).is_absolute() else f" Relative paths start from {Path.cwd()}."
        raise UserError(f"The data {given} does not exist.{start}")
    return [(path, inside) for path in matches]


def _existing(given: str) -> tuple[Path, str] | None:
    """Return the path and the HDF5 group that a text names, or None if there is no such path."""
    if os.path.exists(given):  # noqa: PTH110 (Path("") would be this folder)
        return Path(given), ""
    # The name of the file may have a # of its own.
    for index, character in enumerate(given):
        if character == "#":
            path = Path(given[:index])
            if kind_by_name(path.name) == "hdf5" and path.is_file():
                return path, given[index + 1 :]
    return None


def _below(root: Path, passed_over: PassedOver, report: OnFault) -> list[DataLocation]:
    """Return the data below a folder.

    Files count only where there are no system folders, which were often made from those very files.
    """
    locations = list(_walk(root, frozenset(), Counter(), passed_over, report))
    folders = [location for location in locations if location.kind == "folder"]
    # Predictions displace no reference data.
    if all(folder_is_predicted(location.path) for location in folders):
        return locations
    for location in locations:
        is_file = location.kind is None
        if location.kind == "lmdb" or (
            is_file and (looks_like_data(location.path.name) or kind_of(location.path))
        ):
            passed_over[BESIDE_SYSTEMS].append(location.path)
    return folders


def _walk(
    folder: Path,
    ancestors: frozenset[Identity],
    visits: Counter[Identity],
    passed_over: PassedOver,
    report: OnFault,
) -> Iterator[DataLocation]:
    """Yield the data below a folder in sorted order.

    Links are followed, as DP-GEN builds its data of them.
    """
    try:
        status = folder.stat()
        if (identity := (status.st_dev, status.st_ino)) in ancestors:
            return
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries}
    except OSError as error:
        report(UserError(f"{folder} cannot be searched for systems: {error.strerror}."))
        return
    visits[identity] += 1
    if len(ancestors) > MAX_DEPTH:
        raise UserError(f"{folder} lies deeper than the limit of {MAX_DEPTH} folders. Name the data itself.")
    if visits[identity] > MAX_VISITS:
        raise UserError(
            f"Links lead to {folder.resolve()} in more than the limit of {MAX_VISITS} ways. "
            "Name the data itself."
        )

    names = sorted(is_folder)
    if "type.raw" in is_folder:
        yield DataLocation(folder, "folder")
        names = [name for name in names if is_folder[name] and not name.startswith("set.")]
    elif "coord.raw" in is_folder or any(
        name.startswith("set.") and (folder / name / "coord.npy").exists() for name in names
    ):
        report(UserError(f"{folder / 'type.raw'} is missing. It should hold one type index per atom."))
    for name in names:
        if is_folder[name] and name.startswith("."):
            passed_over[HIDDEN].append(folder / name)
        elif is_folder[name]:
            yield from _walk(folder / name, ancestors | {identity}, visits, passed_over, report)
        elif name == "data.mdb":
            yield DataLocation(folder, "lmdb")
        elif is_candidate(name):
            yield DataLocation(folder / name, None)


def _kept(path: Path, patterns: Sequence[str] | None) -> bool:
    """Return whether `rglob_patterns` keep a path that is relative to the root of the search."""
    return not patterns or any(_matches(path.parts, ("**", *Path(pattern).parts)) for pattern in patterns)


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    # Path.rglob would not follow links, and Path.match takes ** for one folder.
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
