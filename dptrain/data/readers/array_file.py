"""Rows of a `.npy` file, read without keeping the file open or its content in memory."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from dptrain.errors import UserError
from dptrain.graph.structure import Floats


@lru_cache(256)  # many small systems have the same few headers, and parsing one takes longer than reading it
def _parse(header: bytes, version: tuple[int, int]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    return read(io.BytesIO(header))


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """Where the numbers of a `.npy` file lie.

    A memory map would hold a file descriptor, and thousands of systems would use them all up.
    """

    path: Path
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
                if length == 0:
                    raise UserError(f"{path} is empty. Write or copy it again.")
                version = npy_format.read_magic(file)
                count = file.read(2 if version == (1, 0) else 4)
                header = count + file.read(min(int.from_bytes(count, "little"), 2**16))
                shape, fortran_order, dtype = _parse(header, version)
                offset = file.tell()
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error
        except (ValueError, SyntaxError, TokenError) as error:
            raise UserError(
                f"{path} is cut short or is not a .npy file. Copy it again, or write it with numpy.save."
            ) from error
        if dtype.kind not in "fiub":
            content = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} values"
            raise UserError(f"{path} holds {content}. Save it as one float32 or float64 array.")
        expected = offset + math.prod(shape) * dtype.itemsize
        if length < expected:
            raise UserError(
                f"{path} is cut short: it has {length} bytes, and an array of shape {shape} "
                f"takes {expected}. Write or copy it again."
            )
        return cls(path, shape, dtype, fortran_order, offset)

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        """Return (len(indices), width) float64 copies, from the array seen as rows of `width`."""
        try:
            values = self._gather(indices, width) if self.fortran_order else self._seek(indices, width)
            return np.array(values, dtype=np.float64).reshape(len(indices), width)
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}.") from error
        except ValueError as error:
            raise UserError(
                f"{self.path} was cut short after it was opened. Leave data unchanged while it is in use."
            ) from error

    def _seek(self, indices: Sequence[int], width: int) -> np.ndarray[Any, Any]:
        row_bytes = width * self.dtype.itemsize
        file = os.open(self.path, os.O_RDONLY)
        try:
            chunks = [os.pread(file, row_bytes, self.offset + index * row_bytes) for index in indices]
        finally:
            os.close(file)
        return np.frombuffer(b"".join(chunks), self.dtype)

    def _gather(self, indices: Sequence[int], width: int) -> np.ndarray[Any, Any]:
        # numpy.save keeps a transposed array in column order, which scatters each row over the file.
        whole = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F")
        return whole.flat[np.asarray(indices)[:, None] * width + np.arange(width)]
