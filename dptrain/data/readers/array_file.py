"""Rows of a `.npy` file, read without keeping the file open or its content in memory."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from dptrain.data.source import as_floats, changed_in_use
from dptrain.errors import UserError
from dptrain.graph.structure import Floats


@lru_cache(256)  # many small systems have the same few headers, and parsing one takes longer than reading it
def _parse(header: bytes, version: tuple[int, int]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    # Version 3 differs from 2 only in the encoding of the names of fields, which numbers do not have.
    read = {(1, 0): npy_format.read_array_header_1_0}
    read |= dict.fromkeys([(2, 0), (3, 0)], npy_format.read_array_header_2_0)
    shape, fortran_order, dtype = read[version](io.BytesIO(header))
    if len(shape) > 32 or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise ValueError("NumPy checks the shape only when it reads the array")
    return shape, fortran_order, dtype


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """Where the numbers of an array lie in a file of `length` bytes. `path` is its name in messages.

    A memory map would hold a file descriptor, and thousands of systems would use them all up.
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
                count = file.read(2 if version == (1, 0) else 4)
                header = count + file.read(min(int.from_bytes(count, "little"), 2**16))
                shape, fortran_order, dtype = _parse(header, version)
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
                values = (
                    self._gather(indices, width) if self.fortran_order else self._seek(file, indices, width)
                )
            finally:
                os.close(file)
            return as_floats(values).reshape(len(indices), width)
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}.") from error
        except ValueError as error:
            raise changed_in_use(self.path) from error

    def _seek(self, file: int, indices: Sequence[int], width: int) -> np.ndarray[Any, Any]:
        row_bytes = width * self.dtype.itemsize
        chunks = [os.pread(file, row_bytes, self.offset + index * row_bytes) for index in indices]
        return np.frombuffer(b"".join(chunks), self.dtype)

    def _gather(self, indices: Sequence[int], width: int) -> np.ndarray[Any, Any]:
        # numpy.save keeps a transposed array in column order, which scatters each row over the file.
        whole = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, "F")
        return whole.flat[np.asarray(indices)[:, None] * width + np.arange(width)]
