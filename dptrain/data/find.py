"""From the paths that a user gives to the systems below them."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from dptrain.data.npy import NpySystem
from dptrain.data.system import Needs, System
from dptrain.errors import UserError

# Atoms, summed over frames, whose values are checked on opening: about a second of reading.
CHECKED_ON_OPENING = 2_000_000

_OTHER_FORMATS = {
    ".hdf5": "HDF5",
    ".h5": "HDF5",
    ".lmdb": "LMDB",
    ".mdb": "LMDB",
    ".xyz": "XYZ",
    ".extxyz": "XYZ",
}


def find_systems(
    paths: Sequence[str], needs: Needs, rglob_patterns: Sequence[str] | None = None
) -> list[System]:
    """Open every system at or below each path.

    The order of `paths` is kept and the systems below each are sorted, because lists of batch
    sizes and probabilities index the result.

    Args:
        rglob_patterns: If given, keep only the folders that match one of these recursive globs.
    """
    if not paths:
        raise UserError("The list of systems is empty. Give at least one folder of deepmd/npy data.")
    systems = [NpySystem(folder, needs) for path in paths for folder in _search(path, rglob_patterns)]
    budget = CHECKED_ON_OPENING
    for system in systems:
        if (size := system.n_frames * system.n_atoms) <= budget:
            system.check_values()
            budget -= size
    return list(systems)


def _search(path: str, patterns: Sequence[str] | None) -> list[Path]:
    root = Path(path)
    if not root.is_dir():
        _refuse_other_format(Path(path.partition("#")[0]))
        if root.exists():
            raise UserError(f"{path} is a file. Give a folder that has type.raw in it or below it.")
        start = "" if root.is_absolute() else f" Relative paths start from {Path.cwd()}."
        raise UserError(f"The data folder {path} does not exist.{start}")

    folders = list(_walk(root, frozenset()))
    if not folders:
        for entry in sorted(root.iterdir()):
            _refuse_other_format(entry)
        raise UserError(f"There is no system in or below {path}. A system is a folder with type.raw.")
    if patterns:
        globs = [("**", *Path(pattern).parts) for pattern in patterns]
        folders = [f for f in folders if any(_matches(f.relative_to(root).parts, glob) for glob in globs)]
        if not folders:
            raise UserError(f"There are systems below {path}, but none matches rglob_patterns {patterns}.")
    return folders


def _walk(folder: Path, ancestors: frozenset[tuple[int, int]]) -> Iterator[Path]:
    """Yield system folders in sorted order. Links are followed, as DP-GEN builds its data of them."""
    try:
        status = folder.stat()
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries}
    except OSError as error:
        raise UserError(f"{folder} cannot be searched for systems: {error.strerror}.") from error
    identity = (status.st_dev, status.st_ino)
    if identity in ancestors:
        return

    children = sorted(name for name in is_folder if is_folder[name])
    sets = [name for name in children if name.startswith("set.")]
    if "type.raw" in is_folder:
        yield folder
        children = [name for name in children if not name.startswith("set.")]
    elif any((folder / name / "coord.npy").exists() for name in sets):
        raise UserError(f"{folder / 'type.raw'} is missing. It should hold one type index per atom.")
    for name in children:
        yield from _walk(folder / name, ancestors | {identity})


def _matches(parts: tuple[str, ...], glob: tuple[str, ...]) -> bool:
    # Path.rglob would not follow links, and Path.match takes ** for one folder.
    if not glob:
        return not parts
    if glob[0] == "**":
        return any(_matches(parts[skipped:], glob[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])


def _refuse_other_format(path: Path) -> None:
    if (name := _OTHER_FORMATS.get(path.suffix.lower())) and path.exists():
        raise UserError(
            f"{path} is {name} data, which is not supported. Convert it to deepmd/npy with dpdata."
        )
