"""Writing frames one by one, as `deepmd/npy` or as extended XYZ."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from dptrain.data.predictions import CREDIT_FILE, CREDIT_KEY
from dptrain.data.source import PARAMETERS, PER_ATOM
from dptrain.data.system import Frame
from dptrain.deploy.names import file_names, numbered, one_line
from dptrain.errors import UserError
from dptrain.files import flush_to_disk, replacing
from dptrain.graph.structure import Floats, Ints


class GrowingArray:
    """It is open only while a row is added, so any number of them can grow side by side."""

    def __init__(self, path: Path) -> None:
        self.shape: tuple[int, ...] = (0,)
        self._path, self._dtype = path, ""

    def append(self, row: NDArray[Any]) -> None:
        with self._path.open("ab") as file:
            self.shape, self._dtype = (self.shape[0] + 1, *row.shape), row.dtype.str
            if self.shape[0] == 1:
                self._write_header(file)
            file.write(row.tobytes())

    def finish(self) -> None:
        # NumPy pads a header so that the first axis can grow without moving the data.
        with self._path.open("r+b") as file:
            self._write_header(file)

    def _write_header(self, file: BinaryIO) -> None:
        header = {"descr": self._dtype, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(file, header)


_PER_ATOM = (*PER_ATOM, "atom_virial", "descriptor")


def write_npy(
    target: Path, systems: Sequence[tuple[str, Iterable[Frame]]], type_map: list[str], credit: str
) -> None:
    """Write a folder for each composition of each named system; a single one is `target` itself."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        folders: list[Path] = []
        names = []
        for (source, frames), name in zip(systems, file_names([name for name, _ in systems]), strict=True):
            parts: dict[object, _System] = {}
            for frame in frames:
                arrays, atype = _arrays(frame), frame.structure.atype
                if (key := (np.bincount(atype).tobytes(), *arrays)) not in parts:
                    folders.append(Path(scratch, str(len(folders))))
                    parts[key] = _System(folders[-1], atype)
                parts[key].add(atype, arrays)
            for part in parts.values():
                part.finish(type_map, one_line(f"{credit}, from {source}"))
                names.append(name if len(parts) == 1 else f"{name}_{part.formula(type_map)}")
        whole = folders[0]
        if len(folders) > 1:
            (whole := Path(scratch, "all")).mkdir()
            for folder, name in zip(folders, numbered(names), strict=True):
                folder.rename(whole / name)
        whole.rename(target)


def _arrays(frame: Frame) -> dict[str, Floats]:
    structure = frame.structure
    if structure.box is not None and not all(structure.pbc):
        raise UserError(
            f"{structure.origin} is periodic in some directions only, which deepmd/npy cannot hold. "
            "Give -o a name that ends in .xyz."
        )
    given = {name: getattr(structure, name) for name in ("coord", "box", *PARAMETERS)}
    arrays = {name: value for name, value in given.items() if value is not None} | frame.labels
    return arrays | {"source_frame": np.array(frame.source[1])}


class _System:
    """Frames of one composition, with their atoms in the order of the first one's types."""

    def __init__(self, folder: Path, atype: Ints) -> None:
        self._folder, self._atype = folder, atype
        self._places = np.argsort(np.argsort(atype, kind="stable"))
        self._arrays: dict[str, GrowingArray] = {}
        (folder / "set.000").mkdir(parents=True)

    def add(self, atype: Ints, arrays: dict[str, Floats]) -> None:
        order = np.argsort(atype, kind="stable")[self._places]
        for name, value in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = GrowingArray(self._folder / "set.000" / f"{name}.npy")
            row = value[order] if name in _PER_ATOM else np.asarray(value)
            self._arrays[name].append(row.ravel() if row.ndim and name != "descriptor" else row)

    def formula(self, type_map: list[str]) -> str:
        counts = sorted(Counter(self._atype.tolist()).items())
        return "".join(f"{type_map[kind]}{count}" for kind, count in counts).replace("/", "_")

    def finish(self, type_map: list[str], credit: str) -> None:
        texts = {"type.raw": self._atype.tolist(), "type_map.raw": type_map, CREDIT_FILE: [credit]}
        if "box" not in self._arrays:
            texts["nopbc"] = []
        for name, lines in texts.items():
            (self._folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        for array in self._arrays.values():
            array.finish()
        for path in self._folder.rglob("*.*"):
            if path.is_file():
                flush_to_disk(path)


_SYMBOLS = (
    "X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr "
    "Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu "
    "Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr "
    "Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og"
)
_COLUMNS = {
    "force": "forces",
    "atom_ener": "atom_ener",
    "atom_virial": "atom_virial",
    "descriptor": "descriptor",
}


def write_xyz(path: Path, frames: Iterable[Frame], type_map: list[str], credit: str) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for frame in frames:
            file.writelines(f"{line}\n" for line in _lines(frame, type_map, credit))


def _lines(frame: Frame, type_map: list[str], credit: str) -> Iterator[str]:
    structure, labels = frame.structure, frame.labels
    species = [type_map[kind] for kind in structure.atype.tolist()]
    if odd := sorted(set(species).difference(_SYMBOLS.split())):
        raise UserError(
            f'{structure.origin} has the type "{odd[0]}", and XYZ takes only symbols of elements. '
            "Give -o a folder's name, for deepmd/npy."
        )
    arrays = {"pos": structure.coord, **{key: labels.get(name) for name, key in _COLUMNS.items()}}
    arrays["aparam"] = structure.aparam
    columns = {key: array.reshape(len(species), -1) for key, array in arrays.items() if array is not None}

    keys, box = {}, structure.box
    if box is not None:
        keys["Lattice"] = _numbers(box)
    keys["Properties"] = "species:S:1" + "".join(f":{key}:R:{each.shape[1]}" for key, each in columns.items())
    keys["energy"] = _numbers(labels["energy"])
    if box is not None:
        keys["virial"] = _numbers(labels["virial"].T)  # ASE reads it column by column
        if all(structure.pbc):
            keys["stress"] = _numbers(labels["virial"].T / -abs(np.linalg.det(box)))
    for name in ("fparam", "charge_spin"):
        if (value := getattr(structure, name)) is not None:
            keys[name] = _numbers(value)
    keys["pbc"] = " ".join("T" if box is not None and each else "F" for each in structure.pbc)
    keys[CREDIT_KEY] = _text(credit)
    keys["origin"] = _text("{} frame {}".format(*frame.source))

    yield str(len(species))
    yield " ".join(f'{key}="{text}"' if " " in text else f"{key}={text}" for key, text in keys.items())
    for symbol, row in zip(species, np.hstack(list(columns.values())), strict=True):
        yield f"{symbol:<2} {_numbers(row)}"


def _numbers(values: Floats) -> str:
    return " ".join(map(repr, np.ravel(values).tolist()))


def _text(text: str) -> str:
    """Percent-encoded where it could end the value or pass for a key. Readers differ on backslashes."""
    return "".join(
        each if each.isprintable() and each not in "\"'\\=%" else quote(each, errors="surrogateescape")
        for each in text
    )
