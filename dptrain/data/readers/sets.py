"""One set of a system: arrays with a row for each frame."""

import math
from collections.abc import Sequence

from dptrain.data.faults import refuse_all, reporting
from dptrain.data.needs import Needs
from dptrain.data.readers.folder import Array, Folder
from dptrain.data.source import LABELS, PARAMETERS, Record, frame_shapes, without_padding
from dptrain.errors import UserError
from dptrain.graph.structure import Ints

# Reading a set as if these files were absent would train on something else than the user means.
REFUSED = {
    "numb_copy": "repeating frames is not supported. Remove it, and weight systems with sys_probs",
    "spin": "spin models are not supported, and a model without the spins would be another one. "
    "Train it with DeePMD-kit",
}


class Set:
    """Arrays that are known to agree in their frame and atom counts.

    Attributes:
        files: By field. The mixed-type layout also has `atype`.
    """

    def __init__(self, folder: Folder, suffix: str, n_atoms: int, periodic: bool, needs: Needs) -> None:
        self.name, self._n_atoms = folder.name, n_atoms
        faults: list[UserError] = []
        required = ["coord", *["box"] * periodic, *(p for p in needs.parameters if p not in needs.optional)]
        wanted = [*required, *(PARAMETERS if needs.everything else needs.parameters)]
        wanted += [*LABELS * needs.labels, "atype"]
        shapes = frame_shapes(n_atoms, needs.numb_fparam, needs.numb_aparam) | {"atype": (n_atoms,)}

        present = folder.entries().keys()
        for name, reason in REFUSED.items():
            if name + suffix in present:
                faults.append(UserError(f"{self.name}/{name}{suffix}: {reason}."))
        self.files: dict[str, Array] = {}
        for name in dict.fromkeys(wanted):
            stems = {"real_atom_types"} if name == "atype" else {name, name.replace("atom_", "atomic_")}
            spellings = sorted(present & {stem + suffix for stem in stems})
            if len(spellings) > 1:
                both = " and ".join(spellings)
                faults.append(UserError(f"{self.name} has both {both}, which are one label. Keep one."))
            elif spellings:
                with reporting(faults.append):
                    self.files[name] = folder.array(spellings[0])
            elif name in required:
                why = _why_required(name, shapes[name])
                faults.append(UserError(f"{self.name}/{name}{suffix} is missing. {why}"))
        if "coord" in self.files:
            with reporting(faults.append):
                self.n_frames = _count_frames(self.files["coord"], n_atoms)
                if needs.everything:
                    shapes |= self._shapes_of_parameters()
                faults += [self._misfit(name, shapes[name]) for name in self._misfits(shapes)]
        refuse_all(faults)
        self._widths = [math.prod(shapes[name]) for name in self.files]

    def read(self, rows: Sequence[int], atype: Ints) -> list[Record]:
        """`atype` serves the frames that have none of their own."""
        columns = [file.rows(rows, n) for file, n in zip(self.files.values(), self._widths, strict=True)]
        records = [
            {"atype": atype, **dict(zip(self.files, row, strict=True))} for row in zip(*columns, strict=True)
        ]
        return list(map(without_padding, records)) if "atype" in self.files else records

    def _shapes_of_parameters(self) -> dict[str, tuple[int, ...]]:
        sizes = {name: math.prod(file.shape) // self.n_frames for name, file in self.files.items()}
        return {
            "fparam": (sizes.get("fparam", 0),),
            "aparam": (self._n_atoms, sizes.get("aparam", 0) // self._n_atoms),
        }

    def _misfits(self, shapes: dict[str, tuple[int, ...]]) -> list[str]:
        return [name for name, file in self.files.items() if not _fits(file, self.n_frames, shapes[name])]

    def _misfit(self, name: str, shape: tuple[int, ...]) -> UserError:
        setting = f" and numb_{name} is {shape[-1]}" if name in ("fparam", "aparam") else ""
        return UserError(
            f"{self.files[name].path} has shape {self.files[name].shape}, but coord has {self.n_frames} "
            f"frames of {self._n_atoms} atoms{setting}, so it should be {(self.n_frames, math.prod(shape))}."
        )


def _count_frames(coord: Array, n_atoms: int) -> int:
    if 0 in coord.shape:
        raise UserError(f"{coord.path} has no frames. Remove this set, or write it again.")
    n_frames = math.prod(coord.shape) // (3 * n_atoms)
    if not _fits(coord, n_frames, (n_atoms, 3)):
        raise UserError(
            f"{coord.path} has shape {coord.shape}, but type.raw has {n_atoms} atoms, "
            f"which take (frames, {3 * n_atoms}) or (frames, {n_atoms}, 3)."
        )
    return n_frames


def _why_required(name: str, shape: tuple[int, ...]) -> str:
    if name == "coord":
        return "Every set needs its positions."
    if name == "box":
        return "Add it or, if the system is not periodic, put an empty file named nopbc beside type.raw."
    return f"The model takes {name} and has no default for it: give an array of (frames, {math.prod(shape)})."


def _fits(file: Array, n_frames: int, frame_shape: tuple[int, ...]) -> bool:
    """Whether an array holds these frames. Size alone would let a transposed array through."""

    def long_axes(axes: tuple[int, ...]) -> list[int]:
        return [length for length in axes if length != 1]

    width = math.prod(frame_shape)
    if file.shape == (n_frames, width):
        return True
    layouts = [(n_frames, *frame_shape), (n_frames, width), (n_frames * width,)]
    if str(file.path).endswith(".raw") and len(frame_shape) == 2:  # text with an atom or a vector on a line
        layouts.append((n_frames * frame_shape[0], frame_shape[1]))
    return any(long_axes(file.shape) == long_axes(layout) for layout in layouts)
