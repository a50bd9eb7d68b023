"""The atom types of a system: `type.raw` and `type_map.raw`."""

from pathlib import Path

import numpy as np

from dptrain.errors import UserError
from dptrain.graph.structure import Ints


def read_atom_types(folder: Path, type_map: list[str]) -> Ints:
    """Return (atoms,) indices into the model's `type_map`."""
    types_file, names_file = folder / "type.raw", folder / "type_map.raw"
    # A broken link must be reported: taking it for an absent file could swap the elements.
    if names_file.exists() or names_file.is_symlink():
        names, source = _words(names_file, "the element names, such as O H"), "type_map.raw"
    else:
        names, source = type_map, "the model's type_map (there is no type_map.raw)"
    if len(set(names)) < len(names):
        raise UserError(f"{names_file} has {' '.join(names)}. It should name each type once.")
    if unknown := [name for name in names if name not in type_map]:
        raise UserError(
            f"{names_file} names {', '.join(unknown)}, but the model's type_map has only "
            f"{', '.join(type_map)}. Add what is missing to type_map, or leave this system out."
        )

    words = _words(types_file, "one type index per atom")
    model_index = {}
    for word in dict.fromkeys(words):
        index = _whole_number(word)
        if index is None or not 0 <= index < len(names):
            raise UserError(
                f"{types_file}: atom {words.index(word)} has type {word}, but types are whole numbers "
                f"from 0 to {len(names) - 1}, for {', '.join(names)} in {source}."
            )
        model_index[word] = type_map.index(names[index])
    return np.array([model_index[word] for word in words], dtype=np.int64)


def _words(path: Path, expected: str) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, with {expected}.") from error
    words = [word for line in text.splitlines() for word in line.partition("#")[0].split()]
    if not words:
        raise UserError(f"{path} is empty. It should hold {expected}.")
    return words


def _whole_number(word: str) -> int | None:
    # numpy.savetxt writes integers as 1.000000000000000000e+00 unless told otherwise.
    try:
        value = float(word)
    except ValueError:
        return None
    return int(value) if value.is_integer() else None
