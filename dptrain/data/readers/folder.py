"""The folders and arrays that DeePMD-kit's layouts are made of, and their form on disk.

`Folder` and `Array` are the interfaces, which `hdf5.py` implements too. On disk, an array is a `.npy` or a
`.raw` file. Its rows are read when they are asked for, and no file is kept open.
"""

import io
import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TextIO

import numpy as np
from numpy.lib import format as npy_format

from dptrain.config.findings import shortened
from dptrain.data.faults import changed_in_use
from dptrain.data.source import as_floats
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

# Version 3 differs from 2 only in the encoding of the names of fields, which numbers do not have.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}
_KEEP_BYTES = "surrogateescape"  # a comment may be in any encoding


class Array(Protocol):
    """A stored array of numbers. `path` is its name in messages."""

    @property
    def path(self) -> object: ...
    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        """Return (len(indices), width) float64 copies, from the array seen as rows of `width`."""
        ...


class Folder(Protocol):
    """A folder on disk, or a group of an HDF5 file. `name` is its name in messages."""

    name: str

    def entries(self) -> dict[str, bool]:
        """Return each name in it, and whether that is a file. A broken link is none, so it gets reported."""
        ...

    def child(self, name: str) -> "Folder":
        """Return a folder inside it."""
        ...

    def array(self, name: str) -> Array:
        """Return an array inside it, without reading its values."""
        ...

    def words(self, name: str) -> list[str]:
        """Return the words of a small file inside it, such as type.raw."""
        ...


class DiskFolder:
    """A `Folder` of the file system."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)

    def entries(self) -> dict[str, bool]:
        try:
            with os.scandir(self.name) as entries:
                return {entry.name: entry.is_file() for entry in entries}
        except OSError as error:
            raise UserError(f"{self.name} cannot be read: {error.strerror}.") from error

    def child(self, name: str) -> "DiskFolder":
        return DiskFolder(self._path / name)

    def array(self, name: str) -> Array:
        return TextFile(self._path / name) if name.endswith(".raw") else ArrayFile.inspect(self._path / name)

    def words(self, name: str) -> list[str]:
        path = self._path / name
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        return [word for line in text.split("\n") for word in line.partition("#")[0].split()]


@lru_cache(256)  # many small systems have the same few headers, and parsing one takes longer than reading it
def _parse_header(header: bytes, version: tuple[int, int]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, the `fortran_order` and the dtype that the header of a `.npy` file gives."""
    shape, fortran_order, dtype = _HEADER_READERS[version](io.BytesIO(header))
    if len(shape) > 32 or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise ValueError("NumPy checks the shape only when it reads the array")
    return shape, fortran_order, dtype


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """An `Array` whose numbers lie in one piece in a `.npy` or HDF5 file.

    A memory map would hold a file descriptor, and thousands of systems would use them all up.

    Attributes:
        length: The size of the file in bytes, by which a change is noticed.
        offset: The byte at which the numbers begin.
    """

    path: Path | str
    file: Path
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int

    @classmethod
    def inspect(cls, path: Path) -> "ArrayFile":
        """Read the header alone, and check that the file holds all that it promises."""
        try:
            with path.open("rb") as file:
                length = os.fstat(file.fileno()).st_size
                version = npy_format.read_magic(file)
                size_field = file.read(2 if version == (1, 0) else 4)
                header = size_field + file.read(min(int.from_bytes(size_field, "little"), 2**16))
                shape, fortran_order, dtype = _parse_header(header, version)
                offset = file.tell()
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error
        except Exception as error:  # NumPy parses the header as Python, which fails in many ways
            if length == 0:
                raise UserError(f"{path} is empty. Write or copy it again.") from error
            raise UserError(
                f"{path} is cut short or is not a .npy file. Copy it again, or write it with numpy.save."
            ) from error
        if dtype.kind not in "fiub":
            content = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype.name} values"
            raise UserError(f"{path} holds {content}. Save it as one float32 or float64 array.")
        expected = offset + math.prod(shape) * dtype.itemsize
        if length < expected:
            raise UserError(
                f"{path} is cut short: it has {length} bytes, and an array of shape {shape} "
                f"takes {expected}. Write or copy it again."
            )
        if length > expected:  # numpy.load would take the first of several arrays, and say nothing
            raise UserError(
                f"{path} has {length - expected} bytes after its array of shape {shape}: it was saved to "
                "more than once, or is damaged. Write all frames with one call of numpy.save."
            )
        return cls(path, path, length, shape, dtype, fortran_order, offset)

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        """Return (len(indices), width) float64 copies, from the array seen as rows of `width`."""
        try:
            file = os.open(self.file, os.O_RDONLY)
            try:
                if os.fstat(file).st_size != self.length:
                    raise changed_in_use(self.path)
                if self.fortran_order:
                    values = self._scattered_rows(indices, width)
                else:
                    values = self._contiguous_rows(file, indices, width)
            finally:
                os.close(file)
            return as_floats(values).reshape(len(indices), width)
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}.") from error
        except ValueError as error:
            raise changed_in_use(self.path) from error

    def _contiguous_rows(self, file: int, indices: Sequence[int], width: int) -> np.ndarray[Any, Any]:
        row_bytes = width * self.dtype.itemsize
        chunks = [os.pread(file, row_bytes, self.offset + index * row_bytes) for index in indices]
        return np.frombuffer(b"".join(chunks), self.dtype)

    def _scattered_rows(self, indices: Sequence[int], width: int) -> np.ndarray[Any, Any]:
        # numpy.save keeps a transposed array in column order, which scatters each row over the file.
        whole = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, "F")
        return whole.flat[np.asarray(indices)[:, None] * width + np.arange(width)]


class TextFile:
    """An `Array` in a `.raw` file, whose lines have equally many numbers.

    Blank lines and `#` comments do not count. The lines are found once, and parsed when they are asked for.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets = array("q")
        self._length = 0
        first = ""
        last = ""
        try:
            with self._opened() as file:
                for line in file:
                    if _content(line).strip():
                        self._offsets.append(self._length)
                        first = first or line
                        last = line
                    self._length += len(line.encode(errors=_KEEP_BYTES))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error
        if not first:
            raise UserError(f"{path} is empty. Write or copy it again.")
        self._per_line = len(_content(first).split())
        self.shape: tuple[int, ...] = (len(self._offsets), self._per_line)
        # Parsing the two ends refuses a file that is no table of numbers, or is cut short.
        self._numbers(first, 0)
        self._numbers(last, len(self._offsets) - 1)

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        """Return (len(indices), width), from the numbers seen as rows of `width`."""
        values = np.empty((len(indices), width))
        lines: dict[int, Floats] = {}
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != self._length:
                    raise changed_in_use(self.path)
                for row, index in zip(values, indices, strict=True):
                    first, skipped = divmod(index * width, self._per_line)
                    spanned = range(first, first + (skipped + width - 1) // self._per_line + 1)
                    for number in spanned:
                        if number not in lines:
                            lines[number] = self._read_line(file, number)
                    parts = [lines[number] for number in spanned]
                    numbers = parts[0] if len(parts) == 1 else np.concatenate(parts)
                    row[:] = numbers[skipped : skipped + width]
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}.") from error
        return values

    def _read_line(self, file: BinaryIO, number: int) -> Floats:
        start = self._offsets[number]
        stop = self._offsets[number + 1] if number + 1 < len(self._offsets) else self._length
        return self._numbers(os.pread(file.fileno(), stop - start, start).decode(errors=_KEEP_BYTES), number)

    def _opened(self) -> TextIO:
        """Open the file so that its lines may end in any way, and encode to the very bytes of the file."""
        return self.path.open(encoding="utf-8", errors=_KEEP_BYTES, newline="")

    def _numbers(self, line: str, number: int) -> Floats:
        """Parse the line of numbers that has this index."""
        content = _content(line)
        words = content.split()
        try:
            if "_" in content:  # Python would read 1_0 as 10
                raise ValueError("a number has an underscore")
            values = np.array(words, np.float64)
        except ValueError as error:
            raise UserError(
                f"{self._place(number)}: {shortened(str(error))}. The file should be UTF-8 text of numbers "
                "such as -1.5e-3, with spaces between them."
            ) from error
        if len(words) != self._per_line:
            raise UserError(
                f"{self._place(number)} has {len(words)} numbers, and the first has {self._per_line}. "
                "The file is cut short or uneven; write it again, with a frame on each line."
            )
        return values

    def _place(self, number: int) -> str:
        """Name a line of numbers as an editor counts it, with blank lines and comments."""
        offset = 0
        line = 1
        with self._opened() as file:
            while offset < self._offsets[number] and (text := file.readline()):
                offset += len(text.encode(errors=_KEEP_BYTES))
                line += 1
        return f"{self.path}, line {line}"


def _content(lines: str) -> str:
    """Return a line without its comment. It may be followed by others that are blank or comments."""
    return lines.partition("#")[0].replace("\ufeff", "")
