"""Choosing among the files that a search finds, so that no backup or repeated frame is read by accident."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dptrain.data.readers.file_kinds import (
    DECOMPRESSION_ERRORS,
    OTHER_DFT_KINDS,
    VASP_KINDS,
    FileKind,
    head_of,
    is_compressed,
    kind_by_name,
    kind_of,
    may_be_dft_output,
    open_bytes,
    uncompressed,
)

# Each reason completes "Passed over ...".
HIDDEN = "hidden folders, which are read only if named"
BESIDE_SYSTEMS = "files beside systems with type.raw, which are read only if named"
_BACKUP = "backups, which are read only if named"
_REPEATED = "files that repeat the frames of one beside them"
_SAME_RUN = (
    "VASP files with another of the same run beside them, which are read only if named "
    "(name an OUTCAR that joins several runs)"
)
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
_TAIL_BYTES = 256
_VASP_HDF5 = ("vaspout.h5", "vaspwave.h5", "vaspin.h5")


def looks_like_data(name: str) -> bool:
    """Return whether a user could expect a file of this name to be read."""
    if kind_by_name(name):
        return True
    return bool(_DATA_LIKE_NAME.fullmatch(name.lower())) and not _SCRIPT_OR_FIGURE.fullmatch(name.lower())


def is_candidate(name: str) -> bool:
    """Return whether a search should consider a file of this name."""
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
        second_outputs = _second_outputs(files)
        has_run = any(kind in OTHER_DFT_KINDS for kind in files.values())
        for path, kind in files.items():
            if path in repeated:
                passed_over[_REPEATED].append(path)
            elif path in second_outputs:
                passed_over[_SAME_RUN].append(path)
            elif has_run and kind == "xyz" and not _is_extended_xyz(path):
                passed_over[_PART_OF_RUN].append(path)  # CP2K keeps positions, and even forces, in them
            else:
                chosen[path] = kind
    return chosen


def _is_extended_xyz(path: Path) -> bool:
    return re.search(rb"(?i)properties\s*=", head_of(path)) is not None


def _repeated(files: dict[Path, FileKind]) -> set[Path]:
    """Return those files of one folder whose frames another of them has too."""
    repeated = {
        path
        for path in files
        if is_compressed(path.name) and path.with_name(uncompressed(path.name)) in files
    }
    # A job that runs VASP several times copies each output, and leaves the last under VASP's own name too.
    outputs = [path for path, kind in files.items() if kind in VASP_KINDS and path.is_file()]
    for own in (path for path in outputs if not _run_name(path)):
        repeated |= {path for path in outputs if _run_name(path) and filecmp.cmp(own, path, shallow=False)}
    return repeated


def _second_outputs(files: dict[Path, FileKind]) -> set[Path]:
    """Return the file to pass over of each VASP run that has both an OUTCAR and a vasprun.xml.

    That is the OUTCAR, unless the vasprun.xml is cut short and has fewer steps or none. Steps are counted
    only then, since every start would otherwise read all the files of a large search.
    """
    vaspruns = defaultdict(list)
    for path, kind in files.items():
        if kind == "vasprun":
            vaspruns[_run_name(path)].append(path)
    second = set()
    for path, kind in files.items():
        if kind != "outcar" or not (own := vaspruns.get(_run_name(path))):
            continue
        if all(_is_worse_than(vasprun, path) for vasprun in own):
            second.update(own)
        else:
            second.add(path)
    return second


def _is_worse_than(vasprun: Path, outcar: Path) -> bool:
    """Return whether an unpacked vasprun.xml is cut short, and the OUTCAR of its run has more to give."""
    if is_compressed(vasprun.name) or not (vasprun.is_file() and outcar.is_file()):
        return False
    try:
        with vasprun.open("rb") as file:
            file.seek(max(0, vasprun.stat().st_size - _TAIL_BYTES))
            if b"</modeling>" in file.read():
                return False
        n_steps = _count_lines(vasprun, b"</calculation>")
        return n_steps == 0 or n_steps < _count_lines(outcar, b"free  energy   TOTEN")
    except DECOMPRESSION_ERRORS:  # the reader of the vasprun.xml reports what is wrong with that
        return False


def _count_lines(path: Path, mark: bytes) -> int:
    with open_bytes(path) as file:
        return sum(mark in line for line in file)


def _run_name(path: Path) -> str:
    """Return what the user added to VASP's name of a file: 600k for OUTCAR.600K and vasprun_600K.xml."""
    return re.sub(r"outcar|vasprun|\.xml", "", uncompressed(path.name).lower()).strip("._-")
