"""Extended XYZ. ASE parses each frame's line of keys; the frames are found here.

ASE's own loop takes a blank line for the end of the file, and its errors name no line.
"""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dptrain.config.report import shortened
from dptrain.data.faults import import_extra
from dptrain.data.readers.label_keys import Entry
from dptrain.errors import UserError

# ASE insists on nine numbers under these keys, where others write six. Under another name it lets them be.
_TENSOR_KEY, _RENAMED = re.compile(r"(?<!\S)(?=(?:stress|virial)\s*=)"), "\0"


def read_xyz(path: Path) -> Iterator[Entry]:
    ase = import_extra("ase.io.extxyz", "ase", path)
    symbols = import_extra("ase.data", "ase", path).chemical_symbols
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = enumerate(file, 1)
            filled = ((number, line) for number, line in lines if not line.isspace())
            for frame, (number, line) in enumerate(filled):
                place = f"{path}, line {number}: frame {frame}"
                if not re.fullmatch(r"0*[1-9][0-9]{0,8}", line.strip()):
                    found = shortened(line.strip())
                    raise UserError(f'{place} should begin with its number of atoms, and not with "{found}".')
                comment = next(lines, (0, ""))[1]
                if not comment.strip():  # blank lines may come before the keys, or in their place
                    rows = list(islice(filled, 1))
                    comment = rows.pop()[1] if rows and "=" in rows[0][1] else ""
                else:
                    rows = []
                rows += islice(filled, int(line) - len(rows))
                if len(rows) < int(line):
                    raise UserError(f"{place} is cut short: it has {len(rows)} of its {int(line)} atoms.")
                try:
                    yield _entry(ase, symbols, comment, rows, path, frame)
                except (ValueError, IndexError, KeyError, TypeError) as error:
                    raise UserError(f"{place} is not valid extended XYZ: {shortened(str(error))}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _entry(
    ase: Any, symbols: list[str], comment: str, rows: list[tuple[int, str]], path: Path, frame: int
) -> Entry:
    info = ase.key_val_str_to_dict(_TENSOR_KEY.sub(_RENAMED, comment)) if "=" in comment else {}
    for key in [key for key in info if key.startswith(_RENAMED)]:
        value = info.pop(key)
        info[key[1:]] = np.reshape(value, (3, 3), order="F") if np.shape(value) == (9,) else value
    own = {key.lower(): value for key, value in info.items()}
    cell = np.zeros((3, 3))
    if "lattice" in own:  # vector after vector; ASE has made columns of them if it knew the key
        cell = np.asarray(own["lattice"], np.float64).reshape(3, 3)
        cell = cell.T if "Lattice" in info else cell
    pbc = np.asarray(own.get("pbc", "lattice" in own))
    if pbc.dtype.kind not in "bi":
        raise ValueError('pbc should be like "T T F"')

    parts = str(own.get("properties", "species:S:1:pos:R:3")).split(":")
    names, kinds, widths = parts[::3], parts[1::3], [int(width) for width in parts[2::3]]
    table, width = [line.split() for _, line in rows], sum(widths)
    for (number, _), words in zip(rows, table, strict=True):
        if len(words) != width:
            raise UserError(
                f"{path}, line {number}: an atom of frame {frame} has {len(words)} columns, and Properties "
                f"gives {width}. The file is cut short, or that key or the number of atoms is wrong."
            )
    arrays, columns = {}, zip(*table, strict=True)
    for name, kind, count in zip(names, kinds, widths, strict=True):
        values = list(islice(columns, count))
        arrays[name] = np.array(values, np.float64 if kind in ("R", "I") else str).T
    if "pos" not in arrays or not arrays.keys() & {"species", "Z"}:
        raise ValueError("Properties needs pos, and species or Z")
    species = arrays["species"] if "species" in arrays else arrays["Z"]
    elements = [
        each.capitalize() if isinstance(each, str) else symbols[int(each)] for each in species[:, 0].tolist()
    ]
    return Entry(elements, arrays.pop("pos"), cell, np.broadcast_to(pbc.astype(bool), 3), info, arrays)
