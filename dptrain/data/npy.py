"""The reader of `deepmd/npy` systems."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from dptrain.data.array_file import ArrayFile
from dptrain.data.atom_types import read_atom_types
from dptrain.data.frame import Frame
from dptrain.data.system import Needs
from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Structure

LABELS = ("energy", "force", "virial", "atom_ener", "atom_pref", "atom_ener_coeff")

# Reading a set as if these files were absent would train on something else than the user means.
_REFUSED = {
    "real_atom_types.npy": "the mixed-type layout is not supported. Convert it to deepmd/npy with dpdata",
    "numb_copy.npy": "repeating frames is not supported. Remove it, and weight systems with sys_probs",
    "spin.npy": "spin models are not supported. Remove it to train without spins",
}

# As a fraction of the volume of a right-angled cell with the same edges; above float32 rounding.
_FLAT_CELL = 1e-6
_CHECKED_ATOMS_AT_ONCE = 100_000

Shapes = dict[str, tuple[int, ...]]


class NpySystem:
    """A folder with `type.raw` and `set.*` folders. Frames are numbered through the sorted sets."""

    def __init__(self, folder: Path, needs: Needs) -> None:
        self.name = str(folder)
        self.periodic = not (folder / "nopbc").exists()
        self._atype = read_atom_types(folder, needs.type_map)
        self.n_atoms = len(self._atype)

        shapes = _frame_shapes(self.n_atoms, self.periodic, needs)
        self._sets = [_Set(path, shapes, needs.optional) for path in _set_folders(folder)]
        *self._starts, self.n_frames = accumulate((part.n_frames for part in self._sets), initial=0)
        counts: Counter[str] = Counter()
        for part in self._sets:
            counts.update(dict.fromkeys(part.files, part.n_frames))
        self.label_counts = {label: counts[label] for label in LABELS if counts[label]}

    def frames(self, indices: Sequence[int]) -> list[Frame]:
        """Return copies of these frames, with atoms in file order and the model's type indices."""
        places_by_set = defaultdict(list)
        for place, index in enumerate(indices):
            if not 0 <= index < self.n_frames:
                raise IndexError(f"{self.name} has {self.n_frames} frames, and no frame {index}")
            places_by_set[bisect_right(self._starts, index) - 1].append(place)

        frames = {}
        for number, places in places_by_set.items():
            part = self._sets[number]
            rows = [int(indices[place]) - self._starts[number] for place in places]
            arrays = part.read(rows)
            for k, (place, row) in enumerate(zip(places, rows, strict=True)):
                # The ellipsis keeps an energy an array without axes, and not a NumPy scalar.
                values = {name: array[k, ...] for name, array in arrays.items()}
                labels = {label: values.pop(label) for label in LABELS if label in values}
                origin = f"{part.folder} frame {row}"
                structure = Structure(atype=self._atype.copy(), origin=origin, **values)
                frames[place] = Frame(structure, labels, (self.name, int(indices[place])))
        return [frames[place] for place in range(len(indices))]

    def check_values(self) -> None:
        """Raise now whatever reading any of the frames would raise later."""
        step = math.ceil(_CHECKED_ATOMS_AT_ONCE / self.n_atoms)
        for part in self._sets:
            for start in range(0, part.n_frames, step):
                part.read(range(start, min(start + step, part.n_frames)))


class _Set:
    """One `set.*` folder, whose arrays are known to agree in their frame and atom counts."""

    def __init__(self, folder: Path, shapes: Shapes, optional: frozenset[str]) -> None:
        self.folder = folder
        self._shapes = shapes
        self.files = _inspect_files(folder, shapes, optional)

        coord, (n_atoms, _) = self.files["coord"], shapes["coord"]
        if 0 in coord.shape:
            raise UserError(f"{coord.path} has no frames. Remove this set, or write it again.")
        self.n_frames = math.prod(coord.shape) // (3 * n_atoms)
        if not _fits(coord.shape, self.n_frames, shapes["coord"]):
            raise UserError(
                f"{coord.path} has shape {coord.shape}, but type.raw has {n_atoms} atoms, "
                f"which take (frames, {3 * n_atoms}) or (frames, {n_atoms}, 3)."
            )
        for name, file in self.files.items():
            if not _fits(file.shape, self.n_frames, shapes[name]):
                setting = f" and numb_{name} is {shapes[name][-1]}" if name in ("fparam", "aparam") else ""
                raise UserError(
                    f"{file.path} has shape {file.shape}, but coord.npy has {self.n_frames} frames of "
                    f"{n_atoms} atoms{setting}, so it should be {(self.n_frames, math.prod(shapes[name]))}."
                )

    def read(self, rows: Sequence[int]) -> dict[str, Floats]:
        """Return each array's checked values for these frames, with a leading frame axis."""
        arrays = {}
        for name, file in self.files.items():
            values = file.rows(rows, math.prod(self._shapes[name]))
            if not np.isfinite(values).all():
                k, column = np.argwhere(~np.isfinite(values))[0]
                raise UserError(
                    f"{file.path}: frame {rows[k]} holds {values[k, column]}, and every value must be "
                    "finite. Remove that frame from all the files of the set, or compute it again."
                )
            arrays[name] = values.reshape(len(rows), *self._shapes[name])
        if "box" in arrays:
            box = arrays["box"]
            flat = np.abs(np.linalg.det(box)) <= _FLAT_CELL * np.linalg.norm(box, axis=2).prod(axis=1)
            if flat.any():
                raise UserError(
                    f"{self.files['box'].path}: the cell of frame {rows[int(flat.argmax())]} has no volume. "
                    "Give three independent vectors or, if the system is not periodic, "
                    "put an empty file named nopbc beside type.raw."
                )
        return arrays


def _frame_shapes(n_atoms: int, periodic: bool, needs: Needs) -> Shapes:
    """Return the shape, in one frame, of each array that is to be read."""
    shapes: Shapes = {"coord": (n_atoms, 3)}
    if periodic:
        shapes["box"] = (3, 3)
    if needs.numb_fparam:
        shapes["fparam"] = (needs.numb_fparam,)
    if needs.numb_aparam:
        shapes["aparam"] = (n_atoms, needs.numb_aparam)
    if needs.charge_spin:
        shapes["charge_spin"] = (2,)
    shapes |= {"energy": (), "force": (n_atoms, 3), "virial": (3, 3)}
    return shapes | {label: (n_atoms,) for label in LABELS if label.startswith("atom_")}


def _set_folders(folder: Path) -> list[Path]:
    # Broken links stay in, so that they are reported; an archive such as set.000.tar does not.
    sets = sorted(path for path in folder.glob("set.*") if not path.is_file())
    if sets:
        return sets
    if (folder / "coord.raw").exists():
        raise UserError(
            f"{folder} is in the deepmd/raw layout, which is not supported. "
            "Convert it to deepmd/npy with dpdata."
        )
    raise UserError(f"{folder} has type.raw but no frames. They belong in set.000/coord.npy.")


def _inspect_files(folder: Path, shapes: Shapes, optional: frozenset[str]) -> dict[str, ArrayFile]:
    try:
        present = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from error
    for file_name, reason in _REFUSED.items():
        if file_name in present:
            raise UserError(f"{folder / file_name}: {reason}.")

    files = {}
    for name in shapes:
        spellings = sorted(present & {f"{name}.npy", f"{name.replace('atom_', 'atomic_')}.npy"})
        if len(spellings) > 1:
            raise UserError(f"{folder} has both {' and '.join(spellings)}, which are one label. Keep one.")
        if spellings:
            files[name] = ArrayFile.inspect(folder / spellings[0])
        elif name not in LABELS and name not in optional:
            raise UserError(f"{folder / name}.npy is missing. {_why_required(name, shapes[name])}")
    return files


def _why_required(name: str, shape: tuple[int, ...]) -> str:
    if name == "coord":
        return "Every set needs its positions."
    if name == "box":
        return "Add it or, if the system is not periodic, put an empty file named nopbc beside type.raw."
    return f"The model takes {name} and has no default for it: give an array of (frames, {math.prod(shape)})."


def _fits(shape: tuple[int, ...], n_frames: int, frame_shape: tuple[int, ...]) -> bool:
    """Whether an array holds these frames. Size alone would let a transposed array through."""

    def long_axes(axes: tuple[int, ...]) -> list[int]:
        return [length for length in axes if length != 1]

    width = math.prod(frame_shape)
    layouts = ((n_frames, *frame_shape), (n_frames, width), (n_frames * width,))
    return any(long_axes(shape) == long_axes(layout) for layout in layouts)
