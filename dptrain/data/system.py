"""Systems: frames of a source, checked and put in a model's terms as they are read."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dptrain.config.model import ModelConfig
from dptrain.data.convention import AS_READ, Convention
from dptrain.data.source import (
    ABOUT_LABELS,
    BIT,
    LABELS,
    PARAMETERS,
    WEIGHTED_LABELS,
    Record,
    Shapes,
    Source,
    frame_shapes,
    listed,
    refuse_all,
)
from dptrain.errors import UserError
from dptrain.graph.structure import Floats, Ints, Structure, completed, has_volume


@dataclass(frozen=True)
class Frame:
    """A structure and the labels that it has.

    Attributes:
        labels: Any of `energy` () in eV, `force` (atoms, 3) in eV/Å, `virial` (3, 3) in eV,
            `atom_ener` (atoms,) in eV, `atom_pref` (atoms,) and `atom_ener_coeff` (atoms,).
        source: The folder or file that it comes from and its number there, as `exclude_frames` takes them.
        weights: The positive factor of a label's term in the loss, for the labels where that is not 1.
    """

    structure: Structure
    labels: dict[str, Floats] = field(default_factory=dict)
    source: tuple[str, int] = ("", 0)
    weights: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Needs:
    """What a model asks of data.

    Attributes:
        type_map: The model's elements. Atom types are remapped to index this list. It is empty while
            they are still to be taken from the data.
        numb_fparam: Parameters per frame; 0 if the model takes none.
        numb_aparam: Parameters per atom; 0 if the model takes none.
        charge_spin: Whether the model takes a total charge and spin.
        optional: Those of `fparam` and `charge_spin` for which the model has a default.
            Frames without them hold None.
        everything: Read whatever parameters there are, in order to copy them.
        labels: Whether frames come with their labels. Without, a faulty label does not matter.
    """

    type_map: list[str]
    numb_fparam: int = 0
    numb_aparam: int = 0
    charge_spin: bool = False
    optional: frozenset[str] = frozenset()
    everything: bool = False
    labels: bool = True

    @classmethod
    def of(cls, model: ModelConfig) -> "Needs":
        fitting = model.fitting_net
        defaults = {
            "fparam": fitting.default_fparam,
            "charge_spin": getattr(model.descriptor, "default_chg_spin", None),
        }
        return cls(
            model.type_map,
            fitting.numb_fparam,
            0 if fitting.use_aparam_as_mask else fitting.numb_aparam,
            getattr(model.descriptor, "add_chg_spin_ebd", False),
            frozenset(name for name, default in defaults.items() if default is not None),
        )

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """Those that the model reads."""
        taken = (self.numb_fparam, self.numb_aparam, self.charge_spin)
        return tuple(name for name, on in zip(PARAMETERS, taken, strict=True) if on)


__all__ = ["Needs", "System", "exclusion", "systems_of"]

_ATOMS_IN_MEMORY, _FRAMES_IN_MEMORY = 100_000, 1000


@dataclass(frozen=True, eq=False)
class System:
    """Frames that share a batch size and a probability, read on demand.

    Attributes:
        name: Its path, as the user would recognise it.
        n_atoms: The most that a frame has, padding included.
        rows: (frames,) its frames' numbers in `source`, rising.
        types: The model's type for each of the source's; −1 where it has none.
        convention: How the source has written its virials. Frames come with them corrected.
    """

    name: str
    n_atoms: int
    rows: Ints
    source: Source
    types: Ints
    needs: Needs
    convention: Convention = AS_READ

    @property
    def n_frames(self) -> int:
        return len(self.rows)

    @cached_property
    def periodic(self) -> bool:
        """Whether any frame is, in any direction."""
        return self.count("box") > 0

    @cached_property
    def label_counts(self) -> dict[str, int]:
        """The number of frames that carry each label. Absent labels have no entry."""
        return {label: count for label in LABELS if (count := self.count(label))}

    def count(self, field: str) -> int:
        return sum(count for contents, count in self._contents.items() if contents & BIT[field])

    def sizes(self) -> NDArray[np.integer[Any]]:
        return self.source.sizes(self.rows)

    def only(self, kept: NDArray[np.bool_]) -> "System":
        return self if kept.all() else replace(self, rows=self.rows[kept])

    def frames(self, indices: Sequence[int]) -> list[Frame]:
        """Return copies of these frames, with atoms in file order and the model's type indices."""
        rows = [self.rows.item(index) for index in indices]
        return [self._frame(row, record) for row, record in zip(rows, self.source.read(rows), strict=True)]

    def portions(self) -> Iterator[range]:
        """All indices, in runs whose frames fit in memory."""
        step = min(_FRAMES_IN_MEMORY, math.ceil(_ATOMS_IN_MEMORY / self.n_atoms))
        for start in range(0, self.n_frames, step):
            yield range(start, min(start + step, self.n_frames))

    def all_frames(self) -> Iterator[Frame]:
        for indices in self.portions():
            yield from self.frames(indices)

    @cached_property
    def _contents(self) -> Counter[int]:
        return Counter(self.source.contents[self.rows].tolist())

    def _frame(self, row: int, record: Record) -> Frame:
        own = self.source.types_of(row, record, len(self.types))
        atype, faults = self.types[own], []
        if atype.min() < 0:
            assert self.source.elements is not None
            file, frame = self.source.locate(row, "atype")
            foreign = listed(self.source.elements[kind] for kind in np.unique(own[atype < 0]))
            raise UserError(
                f"{file}: frame {frame} has {foreign}, but the model's "
                f"type_map has only {', '.join(self.needs.type_map)}. Add what is missing to type_map."
            )

        values: dict[str, Any] = {}
        for name, shape in _shapes(len(atype), self.needs.numb_fparam, self.needs.numb_aparam).items():
            array = record.get(name)
            if array is None or (name in PARAMETERS and name not in self.needs.parameters):
                continue
            if name in (*LABELS, *ABOUT_LABELS) and not self.needs.labels:
                continue
            if array.size != math.prod(shape):
                setting = f" and numb_{name} {shape[-1]}" if name in ("fparam", "aparam") else ""
                fault = f"has {array.size} values of {name}; {len(atype)} atoms{setting} take {shape or 1}"
                faults.append(self._fault(row, name, fault))
            elif not np.isfinite(array).all():
                fault = f"holds {array[~np.isfinite(array)][0]} in {name}, and every value must be finite"
                faults.append(self._fault(row, name, fault))
            else:
                values[name] = array.reshape(shape)
        if "pbc" in values:
            values["pbc"] = tuple(values["pbc"].astype(bool).tolist())
            if "box" in values and not has_volume(values["box"]):
                values["box"] = completed(values["box"], values["pbc"])
        if "box" in values and not has_volume(values["box"]):
            fault = (
                "has no volume in its cell, which needs three independent vectors (without periodicity, put "
                'an empty file named nopbc beside type.raw, or write pbc="F F F" in XYZ)'
            )
            faults.append(self._fault(row, "box", fault))
        if (values.get("label_weights", np.ones(1)) < 0).any():
            faults.append(self._fault(row, "label_weights", "has a negative weight"))
        refuse_all(faults)

        from_stress = values.pop("from_stress", None) is not None
        if "virial" in values:
            values["virial"] = self.convention.corrected(values["virial"], from_stress=from_stress)
        labels = {label: values.pop(label) for label in LABELS if label in values}
        factors = zip(WEIGHTED_LABELS, values.pop("label_weights", ()), strict=False)
        weights = {label: float(factor) for label, factor in factors if factor != 1 and label in labels}
        origin = "{} frame {}".format(*self.source.locate(row))
        return Frame(
            Structure(atype=atype, origin=origin, **values), labels, (self.source.name, row), weights
        )

    def _fault(self, row: int, field: str, fault: str) -> UserError:
        file, frame = self.source.locate(row, field)
        way_out = exclusion({self.source.name: [row]})
        return UserError(f"{file}: frame {frame} {fault}. Correct it, or leave it out with {way_out}.")


def exclusion(frames: Mapping[str, Sequence[int]]) -> str:
    """The line of an input that leaves these frames out."""
    return f'"exclude_frames": {json.dumps(frames, ensure_ascii=False)}'


def systems_of(source: Source, needs: Needs) -> list[System]:
    source.check_types(needs.type_map)
    index = {name: number for number, name in enumerate(needs.type_map)}
    types = np.array([index.get(name, -1) for name in source.elements or needs.type_map], np.int64)
    return [System(*group, source, types, needs) for group in source.groups()]


@lru_cache(1024)
def _shapes(n_atoms: int, numb_fparam: int, numb_aparam: int) -> Shapes:
    return frame_shapes(n_atoms, numb_fparam, numb_aparam)
