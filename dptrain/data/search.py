"""From the paths that a user gives to the folders and files that hold data."""

import filecmp
import glob
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

from dptrain.data.predictions import folder_is_predicted
from dptrain.data.readers.file_kinds import (
    OTHER_DFT_KINDS,
    VASP_KINDS,
    FileKind,
    head_of,
    is_compressed,
    kind_by_name,
    kind_of,
    may_be_dft_output,
    uncompressed,
)
from dptrain.data.source import OnFault, few_of
from dptrain.errors import UserError

log = logging.getLogger(__name__)

# Each reason completes "Passed over ...".
HIDDEN = "hidden folders, which are read only if named"
BESIDE_SYSTEMS = "files beside systems with type.raw, which are read only if named"
_BACKUP = "backups, which are read only if named"
_REPEATED = "files that repeat the frames of one beside them"
_PART_OF_RUN = "plain XYZ files beside the output of a DFT run"
_FOREIGN = "files that may hold frames, in a format that dptrain does not read"

PassedOver = dict[str, list[Path]]
"""Paths by the reason why they were not read."""

_BACKUP_NAME = re.compile(r".*(~|[._-](bak|backup|old|orig|save|swp|tmp)[0-9]*)(\.xml)?|#.*#")
_DATA_LIKE_NAME = re.compile(
    r".*\.((ext)?xyz|traj|hdf5|h5|lmdb|aselmdb|db|npz|cfg|lammpstrj|dump|fchk|tar|tgz|zip)([.~_-].*)?"
    r"|.*(outcar|vasprun|xdatcar).*|ml_abn?([._-].*)?"
)
_SCRIPT_OR_FIGURE = re.compile(r".*\.(py|sh|ipynb|png|pdf|svg|jpg|md)")
_VASP_HDF5 = ("vaspout.h5", "vaspwave.h5", "vaspin.h5")


def looks_like_data(name: str) -> bool:
    """Return whether a user could expect a file of this name to be read."""
    if kind_by_name(name):
        return True
    return bool(_DATA_LIKE_NAME.fullmatch(name.lower())) and not _SCRIPT_OR_FIGURE.fullmatch(name.lower())


def is_candidate(name: str) -> bool:
    return not name.startswith(".") and (looks_like_data(name) or may_be_dft_output(name))


def choose_files(candidates: Sequence[Path], passed_over: PassedOver) -> dict[Path, FileKind]:
    """Return the files to read with their kinds, and add the others that look like data to `passed_over`."""
    folders: dict[Path, dict[Path, FileKind]] = defaultdict(dict)
    for path in candidates:
        name = uncompressed(path.name).lower()
        kind = None if name in _VASP_HDF5 else kind_of(path)
        if _BACKUP_NAME.fullmatch(name) and (kind or looks_like_data(name)):
            passed_over[_BACKUP].append(path)
        elif kind:
            folders[path.parent][path] = kind
        elif looks_like_data(name):
            passed_over[_FOREIGN].append(path)

    chosen = {}
    for files in folders.values():
        repeated = _repeated(files)
        has_run = any(kind in OTHER_DFT_KINDS for kind in files.values())
        for path, kind in files.items():
            if path in repeated:
                passed_over[_REPEATED].append(path)
            elif has_run and kind == "xyz" and not re.search(rb"(?i)properties\s*=", head_of(path)):
                passed_over[_PART_OF_RUN].append(path)  # CP2K keeps positions, and even forces, in them
            else:
                chosen[path] = kind
    return chosen


def _repeated(files: dict[Path, FileKind]) -> set[Path]:
    """Return those files of one folder whose frames another of them has too."""
    repeated = {
        path
        for path in files
        if is_compressed(path.name) and path.with_name(uncompressed(path.name)) in files
    }
    # One VASP run writes the same frames to both of its files.
    vaspruns = {_run_name(path) for path, kind in files.items() if kind == "vasprun"}
    repeated |= {path for path, kind in files.items() if kind == "outcar" and _run_name(path) in vaspruns}
    # A job that runs VASP several times copies each output, and leaves the last under VASP's own name too.
    outputs = [path for path, kind in files.items() if kind in VASP_KINDS and path.is_file()]
    for own in (path for path in outputs if not _run_name(path)):
        repeated |= {path for path in outputs if _run_name(path) and filecmp.cmp(own, path, shallow=False)}
    return repeated


def _run_name(path: Path) -> str:
    """Return what the user added to VASP's name of a file: 600k for OUTCAR.600K and vasprun_600K.xml."""
    return re.sub(r"outcar|vasprun|\.xml", "", uncompressed(path.name).lower()).strip("._-")


MAX_DEPTH = 100
MAX_VISITS = 1000  # folders that link to each other can be reached in more ways than any search could try

Identity = tuple[int, int]
_KNOWN = (
    "a folder with type.raw, or a file: .hdf5, .h5, .lmdb, .xyz, .extxyz, .traj, or the output of VASP, "
    "ABACUS, CP2K, Quantum ESPRESSO or Gaussian"
)


class Place(NamedTuple):
    """A folder or file of data.

    Attributes:
        kind: None for a file that a search has not yet looked into.
        inside: The group of an HDF5 file.
        named: Whether the user gave this very path, and not a glob or a folder above it.
    """

    path: Path
    kind: FileKind | Literal["folder"] | None
    inside: str = ""
    named: bool = False


def search(given: str, patterns: Sequence[str] | None, report: OnFault) -> list[Place]:
    """Return the data at or below a path, or among the matches of a glob, sorted.

    What looks like data and is not returned is named in the log.
    """
    named = _existing(given)
    places: dict[Place, bool] = {}  # and whether the patterns keep each
    passed_over: PassedOver = defaultdict(list)
    searched: set[Path] = set()
    faults: list[UserError] = []
    for root, inside in [named] if named else _matches_of(given):
        if not searched.isdisjoint(root.parents):
            continue
        if root.is_dir():
            searched.add(root)
            for place in _below(root, passed_over, faults.append):
                is_named = named is not None and place.path == root
                places[place._replace(named=is_named)] = _kept(place.path.relative_to(root), patterns)
        elif named is None:
            if is_candidate(root.name.lstrip(".")) or kind_of(root):
                places[Place(root, None, inside)] = _kept(Path(root.name), patterns)
        elif kind := kind_of(root):
            places[Place(root, kind, inside, named=True)] = _kept(Path(root.name), patterns)
        else:
            raise UserError(f"{given} is a file of no format that dptrain reads. Give {_KNOWN}.")
    for fault in faults:
        report(fault)

    kept = [place for place, is_kept in places.items() if is_kept]
    kinds = choose_files([place.path for place in kept if place.kind is None], passed_over)
    told = [place._replace(kind=place.kind or kinds.get(place.path)) for place in kept]
    found = [place for place in told if place.kind is not None]
    for reason, paths in passed_over.items():
        log.info(f"Passed over {reason}: {few_of([str(path) for path in paths])}.")
    if not found and len(kept) < len(places):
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
    if os.path.exists(given):  # noqa: PTH110 (Path("") would be this folder)
        return Path(given), ""
    for at in (at for at, character in enumerate(given) if character == "#"):
        if kind_by_name((path := Path(given[:at])).name) == "hdf5" and path.is_file():
            return path, given[at + 1 :]
    return None


def _below(root: Path, passed_over: PassedOver, report: OnFault) -> list[Place]:
    """Files count only where there are no system folders, which were often made from those very files."""
    places = list(_walk(root, frozenset(), Counter(), passed_over, report))
    folders = [place for place in places if place.kind == "folder"]
    if all(folder_is_predicted(place.path) for place in folders):  # predictions displace no reference data
        return places
    for place in places:
        if place.kind == "lmdb" or (place.kind is None and looks_like_data(place.path.name)):
            passed_over[BESIDE_SYSTEMS].append(place.path)
    return folders


def _walk(
    folder: Path,
    ancestors: frozenset[Identity],
    visits: Counter[Identity],
    passed_over: PassedOver,
    report: OnFault,
) -> Iterator[Place]:
    """Yield in sorted order. Links are followed, as DP-GEN builds its data of them."""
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
        yield Place(folder, "folder")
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
            yield Place(folder, "lmdb")
        elif is_candidate(name):
            yield Place(folder / name, None)


def _kept(path: Path, patterns: Sequence[str] | None) -> bool:
    return not patterns or any(_matches(path.parts, ("**", *Path(pattern).parts)) for pattern in patterns)


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    # Path.rglob would not follow links, and Path.match takes ** for one folder.
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
