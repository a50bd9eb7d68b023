"""`deepmd/npy`, in which the frames of a system share one list of types."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dptrain.data.frame import Frame
from dptrain.data.predictions import CREDIT_FILE
from dptrain.data.source import PARAMETERS, PER_ATOM
from dptrain.deploy.names import file_names, numbered, one_line
from dptrain.deploy.writers.growing import GrowingArray
from dptrain.errors import UserError
from dptrain.files import flush_to_disk
from dptrain.graph.structure import Floats, Ints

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
