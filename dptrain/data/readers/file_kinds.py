"""Telling what a file of frames is, by its name or its first lines, and opening compressed files.

No library is left to guess a format, since some of ASE's readers unpickle or evaluate what they read.
"""

import bz2
import gzip
import lzma
import re
import zlib
from pathlib import Path
from typing import IO, Any, Literal

FileKind = Literal["hdf5", "lmdb", "xyz", "traj", "outcar", "vasprun", "abacus", "cp2k", "qe", "gaussian"]
VASP_KINDS = ("outcar", "vasprun")
OTHER_DFT_KINDS = ("abacus", "cp2k", "qe", "gaussian")
DFT_KINDS = (*VASP_KINDS, *OTHER_DFT_KINDS)

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# What reading from `open_bytes` can raise.
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_COMPRESSED = r"(\.gz|\.bz2|\.xz)?"
_NAMES: dict[FileKind, str] = {
    "hdf5": r".*\.(hdf5|h5)",
    "lmdb": r".*\.lmdb|data\.mdb",
    "xyz": rf".*\.(ext)?xyz{_COMPRESSED}",
    "traj": r".*\.traj",
    "vasprun": rf".*vasprun.*\.xml{_COMPRESSED}",
    "outcar": rf"(.*[._-])?outcar([._-]?[0-9]+|[_-][^.]*)?{_COMPRESSED}",
    "abacus": r"running_(scf|md|relax|cell-relax)\.log",
}
# Users name the output of DFT codes freely, so these files are told by what the code writes first.
_OUTPUT_NAMES = re.compile(r".*(outcar|vasprun).*|(.*\.)?(out|output|log|pwo)")
_FIRST_LINES: dict[FileKind, re.Pattern[bytes]] = {
    "vasprun": re.compile(rb"\A\s*(<\?xml[^>]*>\s*)?<modeling>"),
    "outcar": re.compile(rb"(?m)^ (POTCAR:|  TITEL +=) +\S+ +[A-Z]"),
    "cp2k": re.compile(rb"(?m)^ (CP2K\| version|DBCSR\| .*Multiplication driver)"),
    "qe": re.compile(rb"(?m)^( +Program PWSCF|! +total energy +=)"),
    "gaussian": re.compile(
        rb"(?m)^ (Entering Gaussian System|This is part of the Gaussian| +Input orientation:)"
    ),
}
_HEAD_BYTES = 2**16
_TAR_MAGIC = slice(257, 262)


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading, and unpack it on the way if its name ends in .gz, .bz2 or .xz."""
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def is_compressed(name: str) -> bool:
    return name.lower().endswith(tuple(_OPENERS))


def uncompressed(name: str) -> str:
    """Return the name that a file has once it is unpacked."""
    return name.rpartition(".")[0] if is_compressed(name) else name


def head_of(path: Path) -> bytes:
    """Return the first bytes of a file, or none if it cannot be read."""
    if not path.is_file():  # reading a pipe could wait for ever
        return b""
    try:
        with open_bytes(path) as file:
            return file.read(_HEAD_BYTES)
    except DECOMPRESSION_ERRORS:
        return b""


def kind_by_name(name: str) -> FileKind | None:
    """Return the kind of file that a name stands for, or None if the name does not tell."""
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, name.lower())), None)


def may_be_dft_output(name: str) -> bool:
    """Return whether a search should look into a file whose name does not give its kind."""
    return _OUTPUT_NAMES.fullmatch(uncompressed(name).lower()) is not None


def kind_of(path: Path) -> FileKind | None:
    """Return the kind of a file by its name or, failing that, by its first lines."""
    if kind := kind_by_name(path.name):
        return kind
    head = head_of(path)
    if head[_TAR_MAGIC] == b"ustar":  # a tar archive shows the first lines of its first member
        return None
    return next((kind for kind, pattern in _FIRST_LINES.items() if pattern.search(head)), None)
