"""Extended XYZ, as its specification, ASE, MACE and GPUMD write it.

This module finds the frames and their key=value pairs. ASE parses each value and NumPy each column, from
the text as it stands. No library takes a whole file or line of all those programs:

- ASE's reader ends the file at a blank line, and ignores `lattice=` and `properties=`. Its parser of lines
  garbles nested arrays, refuses six stresses, and takes the next pair for the value of `name=`.
- The `extxyz` package (0.4.6) drops all the keys of a line that ASE wrote with `smiles=C=O` or `name=`.
  Its C parser can also crash the interpreter on a damaged file.
"""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dptrain.config.findings import shortened
from dptrain.data.faults import cause
from dptrain.data.readers.file_kinds import DECOMPRESSION_ERRORS, open_bytes
from dptrain.data.readers.parsed import ParsedFrame
from dptrain.errors import UserError
from dptrain.graph.structure import Floats

_STRING = r'"(?:\\.|[^"\\])*+"'
_ROW = re.compile(rf'\[(?:{_STRING}|[^]["])*+\]')
_MATRIX = re.compile(rf"\[\s*{_ROW.pattern}(?:\s*,\s*{_ROW.pattern})*+\s*\]")
_ENCLOSED = rf"{_STRING}|'[^']*+'|\{{[^{{}}]*+\}}|{_MATRIX.pattern}|{_ROW.pattern}"
_PAIR = re.compile(
    rf"""
    (?P<key>{_STRING}|[^\s=]++)
    (?:\s*+=(?:
        (?=\s++[\w-]++\s*+=)  # an empty value, before the next pair
        |\s*+(?P<value>(?P<enclosed>{_ENCLOSED})?+(?P<bare>(?:\\.|\S)*+))
    ))?
    """,
    re.VERBOSE,
)
_STRUCTURE_KEY = re.compile("lattice|properties|pbc|fparam|charge|spin|charge_spin", re.IGNORECASE)
_LABEL_KEY = re.compile("energ|virial|stress|weight", re.IGNORECASE)
# Files that were joined with `cat` may each have brought a byte-order mark.
_COUNT = re.compile(r"\ufeff?\s*0*([1-9][0-9]{0,8})\s*")
_NUMBER_START = re.compile(r"[-+]?(\.?\d|(nan|inf|infinity)$)", re.IGNORECASE)
_PLAIN_COLUMNS = "species:S:1:pos:R:3"
# ASE's own names for them work in its files too.
_OWN_COLUMNS = {
    "pos": "pos",
    "positions": "pos",
    "species": "species",
    "symbols": "species",
    "z": "Z",
    "numbers": "Z",
}
_FORTRAN_EXPONENTS = str.maketrans("dD", "ee")
# The lines that are kept beyond a frame's end. They reach the first atom of a frame whose count is damaged.
_EXTRA_LINES = 3


class Line(NamedTuple):
    """A line of the file, with its number from 1."""

    number: int
    text: str


def read_xyz(path: Path, *, labels: bool) -> Iterator[ParsedFrame | UserError]:
    """Yield each frame, or what is wrong with it. A wrong count of atoms spoils only its own frame.

    Args:
        labels: Whether the labels are wanted. If not, what could only hide or confuse a label is no fault.
    """
    try:
        # Bytes that are not UTF-8 do no harm in a comment, and spoil only their own frame in a number.
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="replace") as file:
            for frame, block in enumerate(_frames(file)):
                place = f"{path}, line {block[0].number}: frame {frame}"
                try:
                    comment, rows = _comment_and_atoms(block, place)
                    info = _keys(comment, labels=labels) if "=" in comment else {}
                    yield _parsed_frame(info, _columns(info, rows, path, frame, labels=labels))
                except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
                    yield UserError(f"{place} is not valid extended XYZ: {cause(error)}.")
                except UserError as error:
                    yield error
    except DECOMPRESSION_ERRORS as error:
        yield UserError(f"{path} is cut short or cannot be read ({cause(error)}). Write or copy it again.")


def _frames(file: Iterable[str]) -> Iterator[list[Line]]:
    """Yield the lines of each frame.

    Text after a complete frame, such as the message of a crashed job, is a fault of what follows. It takes a
    frame number only if it has atoms or ends the file, so that later frames keep their numbers.
    """
    stray: list[Line] = []
    for block in _blocks(file):
        own, extra = _split_after_atoms(block)
        yield stray + own
        stray = extra
        if any(_has_same_columns(line, own[-1]) for line in extra):  # a frame whose count is damaged
            yield extra
            stray = []
    if stray:
        yield stray


def _split_after_atoms(block: list[Line]) -> tuple[list[Line], list[Line]]:
    """Divide a block after the atoms that its count promises, unless yet another atom follows them."""
    if count := _COUNT.fullmatch(block[0].text):
        end = _header_length(block) + int(count[1])
        if len(block) > end and not _has_same_columns(block[end], block[end - 1]):
            return block[:end], block[end:]
    return block, []


def _has_same_columns(line: Line, atom: Line) -> bool:
    """Return whether a line has as many words as an atom's, and numbers in the same places."""

    def numeric(text: str) -> list[bool]:
        return [_NUMBER_START.match(word) is not None for word in text.split()]

    return numeric(line.text) == numeric(atom.text)


def _header_length(block: list[Line]) -> int:
    """Return the number of lines before the atoms. Blank lines may precede the keys, or take their place."""
    has_comment = len(block) > 1 and (block[1].number == block[0].number + 1 or "=" in block[1].text)
    return 2 if has_comment else 1


def _blocks(file: Iterable[str]) -> Iterator[list[Line]]:
    """Yield the lines that are not blank, from one count of atoms to the next."""
    block: list[Line] = []
    room = 0  # the lines of a whole frame, as its count gives them
    try:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            # The line right after a count is a comment, which may be a number too.
            is_comment = len(block) == 1 and room and block[0].number == number - 1
            if not is_comment and (count := _COUNT.fullmatch(line)):
                if block:
                    yield block
                block = []
                room = int(count[1]) + 2
            if len(block) < room + _EXTRA_LINES:
                block.append(Line(number, line))
    except DECOMPRESSION_ERRORS:
        if block and len(block) == room:  # the damage begins after a whole frame
            yield block
        raise
    if block:
        yield block


def _comment_and_atoms(block: list[Line], place: str) -> tuple[str, list[Line]]:
    """Return a frame's line of keys, and the lines of its atoms."""
    number, first = block[0]
    if number == 1 and "\0" in first:
        raise UserError(f"{place} is not UTF-8 text. Save it as UTF-8, or unpack it if it is compressed.")
    if not (count := _COUNT.fullmatch(first)):
        raise UserError(f'{place} should begin with its number of atoms, and not with "{_shown(first)}".')
    n_header = _header_length(block)
    comment = block[1].text if n_header == 2 else ""
    rows = block[n_header:]
    if len(rows) < (n_atoms := int(count[1])):
        raise UserError(f"{place} is cut short: it has {len(rows)} of its {n_atoms} atoms.")
    if len(rows) > n_atoms:
        number, line = rows[n_atoms]
        raise UserError(
            f'{place} goes on after its {n_atoms} atoms: line {number} has "{_shown(line)}", '
            "where the next frame should begin with its number of atoms."
        )
    return comment, rows


def _shown(line: str) -> str:
    return shortened(line.strip())


def _keys(comment: str, *, labels: bool) -> dict[str, Any]:
    """Return the values of a frame by their keys. The keys of the structure are put in lower case.

    A key without a value gets an empty array, which no label or cell accepts.
    """
    info: dict[str, Any] = {}
    texts: dict[str, str] = {}
    for pair in _PAIR.finditer(comment):
        key = pair["key"].strip('"')
        if _hides_pairs(pair):
            raise ValueError(f"a quote or bracket after {shortened(key)}= is not closed")
        text = pair["value"] or ""
        if of_structure := _STRUCTURE_KEY.fullmatch(key):
            key = key.lower()
        if texts.setdefault(key, text) != text and (of_structure or (labels and _LABEL_KEY.search(key))):
            raise ValueError(f"{shortened(key)} is given more than once, with different values")
        # GPUMD takes t and f, which ASE does not.
        value = _value(text.upper() if key == "pbc" else text)
        if key.lower() == "config_type" and not isinstance(value, str):  # a name may look like a number
            value = text.strip("\"'")
        if key.lower() in ("stress", "virial") and getattr(value, "shape", None) == (9,):
            value = np.reshape(value, (3, 3), order="F")  # ASE writes these two column by column
        info[key] = value
    return info


def _hides_pairs(pair: re.Match[str]) -> bool:
    """Return whether a value opens a quote or bracket that leaves it unclear where the later pairs begin."""
    if not pair["value"]:
        return False
    if pair["enclosed"]:  # it may have been closed by the quote that opens a later value
        return "=" in pair["enclosed"] and pair["enclosed"][0] in "\"'" and bool(pair["bare"].strip(",;"))
    return pair["bare"].startswith(tuple("\"'[{")) and "=" in pair.string[pair.end() :]


def _value(text: str) -> Any:
    """Parse one value with ASE. A nested array goes row by row, since ASE knows only flat ones."""
    from ase.io.extxyz import key_val_str_to_dict

    if _MATRIX.fullmatch(text):
        return [_value(row) for row in _ROW.findall(text[1:-1])]
    value = key_val_str_to_dict(f"value={text}")["value"]
    if isinstance(value, str) and (words := value.replace(",", " ").split()):
        with suppress(ValueError):  # it is text, and not numbers such as 1.5D-3
            return _reals(words).squeeze()[()]
    return value


def _reals(words: Iterable[str]) -> Floats:
    """Parse numbers, whose exponents may be Fortran's."""
    line = " ".join(words).translate(_FORTRAN_EXPONENTS)
    return np.loadtxt([line], comments=None, ndmin=1)


def _columns(
    info: dict[str, Any], rows: list[Line], path: Path, frame: int, *, labels: bool
) -> dict[str, Any]:
    """Return the values of the atoms by the names in `Properties`, each as (atoms, width)."""
    parts = str(info.get("properties", _PLAIN_COLUMNS)).split(":")
    names = parts[::3]
    names = [_usual_name(name, names) for name in names]
    kinds = [kind.upper() for kind in parts[1::3]]
    widths = [int(width) for width in parts[2::3]]
    if len(parts) % 3 or len(set(names)) < len(names) or min(widths) < 1 or set(kinds) - set("RISL"):
        raise ValueError("Properties should name each column once, as in species:S:1:pos:R:3:forces:R:3")

    table = [row.text.split() for row in rows]
    width = sum(widths)
    is_plain = "properties" not in info
    for (number, _), words in zip(rows, table, strict=True):
        # The specification passes over the further columns of plain XYZ, but they may be the forces.
        if len(words) == width or (len(words) > width and is_plain and not labels):
            continue
        found = f"{path}, line {number}: an atom of frame {frame} has {len(words)} columns"
        if is_plain and len(words) > width:
            raise UserError(
                f"{found}, and the frame has no Properties key. Name the columns in one, as in "
                f"Properties={_PLAIN_COLUMNS}:forces:R:3 if the positions are followed by forces."
            )
        raise UserError(
            f"{found}, and Properties gives {width}. "
            "The file is cut short, or that key or the number of atoms is wrong."
        )

    arrays = {}
    columns = zip(*table, strict=False)
    for name, kind, count in zip(names, kinds, widths, strict=True):
        values = list(islice(columns, count))
        if name != "pos" and kind in "SL":
            arrays[name] = np.array(values, object).T
            continue
        try:
            arrays[name] = _reals(map(" ".join, values)).reshape(count, -1).T
        except ValueError:
            _check_numbers(name, values, rows, path, frame)
            raise
    return arrays


def _usual_name(name: str, names: list[str]) -> str:
    """Return the specification's name for a column, unless another column has that name."""
    usual = _OWN_COLUMNS.get(name.lower(), name)
    return name if usual in names else usual


def _check_numbers(
    name: str, values: list[tuple[str, ...]], rows: list[Line], path: Path, frame: int
) -> None:
    """Name the first atom whose value in these columns is no number."""
    for (number, _), words in zip(rows, zip(*values, strict=True), strict=True):
        try:
            _reals(words)
        except ValueError as error:
            raise UserError(
                f'{path}, line {number}: an atom of frame {frame} has "{_shown(" ".join(words))}" for '
                f"{shortened(name)}, which should be numbers such as -1.5e-3."
            ) from error


def _parsed_frame(info: dict[str, Any], arrays: dict[str, Any]) -> ParsedFrame:
    """Take the elements, positions and cell out of a frame's keys and columns."""
    from ase.data import chemical_symbols

    if "pos" not in arrays or not arrays.keys() & {"species", "Z"}:
        raise ValueError("Properties needs pos, and species or Z")
    species = arrays["species"] if "species" in arrays else arrays["Z"]
    if species.dtype == object:
        elements = [name.capitalize() for name in species[:, 0].tolist()]
    elif np.isin(species, range(len(chemical_symbols))).all():
        elements = [chemical_symbols[int(number)] for number in species[:, 0].tolist()]
    else:
        raise ValueError("an atomic number is that of no element")

    pbc = np.asarray(info.get("pbc", "lattice" in info))
    if pbc.dtype.kind not in "bi" or pbc.shape not in ((), (3,)):
        raise ValueError('pbc should be like "T T F"')
    cell = np.asarray(info.get("lattice", np.zeros(3)), np.float64)
    if cell.shape not in ((3,), (9,), (3, 3)):
        raise ValueError("Lattice should be three vectors of three numbers")
    # Flat or nested, the numbers go vector after vector. Three alone are the diagonal.
    cell = np.diag(cell) if cell.shape == (3,) else cell.reshape(3, 3)
    return ParsedFrame(elements, arrays.pop("pos"), cell, np.broadcast_to(pbc.astype(bool), 3), info, arrays)
