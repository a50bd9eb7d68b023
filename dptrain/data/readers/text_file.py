"""Rows of a `.raw` text file, found once and parsed when they are asked for."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from dptrain.config.findings import shortened
from dptrain.data.source import changed_in_use
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

_KEPT = "surrogateescape"  # a comment may be in any encoding


class TextFile:
    """Lines of equally many numbers. Blank lines and `#` comments do not count."""

    def __init__(self, path: Path) -> None:
        self.path, self._offsets = path, array("q")
        self._length, first, last = 0, "", ""
        try:
            with self._opened() as file:
                for line in file:
                    if _content(line).strip():
                        self._offsets.append(self._length)
                        first, last = first or line, line
                    self._length += len(line.encode(errors=_KEPT))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error
        if not first:
            raise UserError(f"{path} is empty. Write or copy it again.")
        self._per_line = len(_content(first).split())
        self.shape: tuple[int, ...] = (len(self._offsets), self._per_line)
        self._numbers(first, 0)
        self._numbers(last, len(self._offsets) - 1)

    def rows(self, indices: Sequence[int], width: int) -> Floats:
        """Return (len(indices), width), from the numbers seen as rows of `width`."""
        values, lines = np.empty((len(indices), width)), {}
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != self._length:
                    raise changed_in_use(self.path)
                for row, index in zip(values, indices, strict=True):
                    first, skipped = divmod(index * width, self._per_line)
                    spanned = range(first, first + (skipped + width - 1) // self._per_line + 1)
                    for number in spanned:
                        if number not in lines:
                            start, stop = [*self._offsets[number : number + 2], self._length][:2]
                            line = os.pread(file.fileno(), stop - start, start).decode(errors=_KEPT)
                            lines[number] = self._numbers(line, number)
                    parts = [lines[number] for number in spanned]
                    row[:] = (parts[0] if len(parts) == 1 else np.concatenate(parts))[skipped:][:width]
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}.") from error
        return values

    def _opened(self) -> TextIO:
        """Its lines may end in any way, and encode to the bytes of the file."""
        return self.path.open(encoding="utf-8", errors=_KEPT, newline="")

    def _numbers(self, line: str, number: int) -> Floats:
        words = (content := _content(line)).split()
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
        offset, line = 0, 1
        with self._opened() as file:
            while offset < self._offsets[number] and (text := file.readline()):
                offset, line = offset + len(text.encode(errors=_KEPT)), line + 1
        return f"{self.path}, line {line}"


def _content(lines: str) -> str:
    """Of a line, which may be followed by others that are blank or comments."""
    return lines.partition("#")[0].replace("\ufeff", "")
