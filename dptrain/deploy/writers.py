"""Writing frames one by one, as `deepmd/npy` or as extended XYZ, and naming the files of systems."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from dptrain.data.predictions import CREDIT_FILE, CREDIT_KEY
from dptrain.data.source import PARAMETERS
from dptrain.data.system import Frame
from dptrain.errors import UserError, one_line
from dptrain.files import flush_to_disk, replacing
from dptrain.graph.structure import Floats, Ints

_LONGEST_NAME = 200  # bytes; a file's name may have 255, and a scratch file adds to it


class GrowingArray:
    """A `.npy` file that is written row by row.

    The file is open only while a row is added, so any number of them can grow side by side.
    """

    def __init__(self, path: Path) -> None:
        self.shape: tuple[int, ...] = (0,)
        self._path = path
        self._dtype = ""

    def append(self, row: NDArray[Any]) -> None:
        self.shape = (self.shape[0] + 1, *row.shape)
        self._dtype = row.dtype.str
        with self._path.open("ab") as file:
            if self.shape[0] == 1:
                self._write_header(file)
            file.write(row.tobytes())

    def finish(self) -> None:
        """Put the final number of rows into the header. NumPy pads a header so that this moves no data."""
        with self._path.open("r+b") as file:
            self._write_header(file)

    def _write_header(self, file: BinaryIO) -> None:
        header = {"descr": self._dtype, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(file, header)


class _NpyFolder:
    """A `deepmd/npy` folder that is being written.

    Its frames have one composition. Their atoms are reordered so that the types match the first frame's.
    """

    def __init__(self, path: Path, atype: Ints) -> None:
        self.path = path
        self._atype = atype
        self._rank_by_type = np.argsort(np.argsort(atype, kind="stable"))
        self._arrays: dict[str, GrowingArray] = {}
        (path / "set.000").mkdir(parents=True)

    def add(self, atype: Ints, arrays: dict[str, Floats]) -> None:
        order = np.argsort(atype, kind="stable")[self._rank_by_type]
        for name, value in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = GrowingArray(self.path / "set.000" / f"{name}.npy")
            row = value[order] if _is_per_atom(name) else np.asarray(value)
            keeps_shape = row.ndim == 0 or name == "descriptor"
            self._arrays[name].append(row if keeps_shape else row.ravel())

    def formula(self, type_map: list[str]) -> str:
        """Return the composition, such as O64H128, as a part of a folder's name."""
        counts = sorted(Counter(self._atype.tolist()).items())
        return "".join(f"{type_map[kind]}{count}" for kind, count in counts).replace("/", "_")

    def finish(self, type_map: list[str], credit: str) -> None:
        """Write the text files, complete the arrays, and flush everything to the disk."""
        texts = {"type.raw": self._atype.tolist(), "type_map.raw": type_map, CREDIT_FILE: [credit]}
        if "box" not in self._arrays:
            texts["nopbc"] = []
        for name, lines in texts.items():
            (self.path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        for array in self._arrays.values():
            array.finish()
        for path in self.path.rglob("*.*"):
            if path.is_file():
                flush_to_disk(path)


def write_npy(
    target: Path, systems: Sequence[tuple[str, Iterable[Frame]]], type_map: list[str], credit: str
) -> None:
    """Write a folder in `target` for each composition of each named system.

    If there is only one such folder, it is `target` itself. Nothing appears there until all is written.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    base_names = file_names([system_name for system_name, _ in systems])
    with TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        paths: list[Path] = []
        names = []
        for (system_name, frames), base_name in zip(systems, base_names, strict=True):
            folders: dict[object, _NpyFolder] = {}
            for frame in frames:
                atype = frame.structure.atype
                arrays = _npy_arrays(frame)
                # All frames of a folder must have the same composition and the same arrays.
                key = (np.bincount(atype).tobytes(), *arrays)
                if key not in folders:
                    paths.append(Path(scratch, str(len(paths))))
                    folders[key] = _NpyFolder(paths[-1], atype)
                folders[key].add(atype, arrays)
            for folder in folders.values():
                folder.finish(type_map, one_line(f"{credit}, from {system_name}"))
                names.append(base_name if len(folders) == 1 else f"{base_name}_{folder.formula(type_map)}")
        if len(paths) == 1:
            paths[0].rename(target)
            return
        parent = Path(scratch, "all")
        parent.mkdir()
        for path, name in zip(paths, _number_repeats(names), strict=True):
            path.rename(parent / name)
        parent.rename(target)


def _is_per_atom(name: str) -> bool:
    """Tell whether an array has a row for each atom. The user's name for a property is none of these."""
    return name in ("coord", "aparam", "force", "descriptor") or name.startswith("atom_")


def _npy_arrays(frame: Frame) -> dict[str, Floats]:
    """Return the frame's row of each `.npy` file, by the file's name."""
    structure = frame.structure
    if structure.box is not None and not all(structure.pbc):
        raise UserError(
            f"{structure.origin} is periodic in some directions only, which deepmd/npy cannot hold. "
            "Give -o a name that ends in .xyz."
        )
    inputs = {name: getattr(structure, name) for name in ("coord", "box", *PARAMETERS)}
    present = {name: value for name, value in inputs.items() if value is not None}
    _, number = frame.source
    return present | frame.labels | {"source_frame": np.array(number)}


def write_xyz(path: Path, frames: Iterable[Frame], type_map: list[str], credit: str) -> None:
    """Write the frames as one extended XYZ file, with every digit of their numbers."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for frame in frames:
            file.writelines(f"{line}\n" for line in _xyz_lines(frame, type_map, credit))


def _xyz_lines(frame: Frame, type_map: list[str], credit: str) -> Iterator[str]:
    from ase.data import chemical_symbols  # ASE is slow to import, and only this format needs it

    structure = frame.structure
    species = [type_map[kind] for kind in structure.atype.tolist()]
    if unknown := sorted(set(species).difference(chemical_symbols)):
        raise UserError(
            f'{structure.origin} has the type "{unknown[0]}", and XYZ takes only symbols of elements. '
            "Give -o a folder's name, for deepmd/npy."
        )
    arrays = {
        "pos": structure.coord,
        **{
            "forces" if name == "force" else name: array
            for name, array in frame.labels.items()
            if _is_per_atom(name)
        },
        "aparam": structure.aparam,
    }
    columns = {name: array.reshape(len(species), -1) for name, array in arrays.items() if array is not None}

    yield str(len(species))
    keys = _xyz_keys(frame, columns, credit)
    yield " ".join(f'{key}="{text}"' if " " in text else f"{key}={text}" for key, text in keys.items())
    for symbol, row in zip(species, np.hstack(list(columns.values())), strict=True):
        yield f"{symbol:<2} {_format_numbers(row)}"


def _xyz_keys(frame: Frame, columns: dict[str, Floats], credit: str) -> dict[str, str]:
    """Return the keys and values of a frame's comment line."""
    structure = frame.structure
    box = structure.box
    keys = {}
    if box is not None:
        keys["Lattice"] = _format_numbers(box)
    properties = [f"{name}:R:{column.shape[1]}" for name, column in columns.items()]
    keys["Properties"] = ":".join(["species:S:1", *properties])
    keys |= {name: _format_numbers(value) for name, value in frame.labels.items() if not _is_per_atom(name)}
    if box is not None and "virial" in frame.labels:
        virial = frame.labels["virial"].T  # ASE reads it column by column
        keys["virial"] = _format_numbers(virial)
        if all(structure.pbc):
            keys["stress"] = _format_numbers(virial / -abs(np.linalg.det(box)))
    for name in ("fparam", "charge_spin"):
        if (value := getattr(structure, name)) is not None:
            keys[name] = _format_numbers(value)
    keys["pbc"] = " ".join("T" if box is not None and periodic else "F" for periodic in structure.pbc)
    keys[CREDIT_KEY] = _escape(credit)
    source, number = frame.source
    keys["origin"] = _escape(f"{source} frame {number}")
    return keys


def _format_numbers(values: Floats) -> str:
    return " ".join(map(repr, np.ravel(values).tolist()))


def _escape(text: str) -> str:
    """Percent-encode what could end a value or pass for a key. Readers of XYZ differ on backslashes."""
    return "".join(
        char if char.isprintable() and char not in "\"'\\=%" else quote(char, errors="surrogateescape")
        for char in text
    )


def file_names(systems: Sequence[str]) -> list[str]:
    """Return a distinct file name for each system.

    It is the last part of the system's path, after as many other parts as tell it from the rest.
    """
    paths = [_path_parts(system) for system in systems]
    names = [parts[-1] for parts in paths]
    for depth in range(2, max(map(len, paths)) + 1):
        counts = Counter(names)
        names = [
            name if counts[name] == 1 else "_".join(parts[-depth:])
            for name, parts in zip(names, paths, strict=True)
        ]
    shortened = [one_line(name).encode()[-_LONGEST_NAME:].decode(errors="ignore") for name in names]
    return _number_repeats(shortened)


def _path_parts(system: str) -> list[str]:
    path = Path(system)
    absolute = path.resolve() if path.name in ("", "..") else path.absolute()
    parts = re.split("#?/", str(absolute))
    # DP-GEN and dpdata take a path with # for a group of an HDF5 file.
    return [part.replace("#", "_") for part in parts if part not in ("", ".", "..")] or ["system"]


def _number_repeats(names: Sequence[str]) -> list[str]:
    """Make the names distinct, by ending repeats with `-2`, `-3` and so on."""
    taken = set(names)
    counts = Counter[str]()
    distinct = []
    for name in names:
        counts[name] += 1
        if counts[name] == 1:
            distinct.append(name)
            continue
        while f"{name}-{counts[name]}" in taken:
            counts[name] += 1
        distinct.append(f"{name}-{counts[name]}")
        taken.add(distinct[-1])
    return distinct
