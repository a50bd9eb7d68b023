"""Systems, which check the records of a source as they are read and turn them into a model's `Frame`s."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dptrain.config.model import ModelConfig
from dptrain.data.convention import AS_READ, Convention
from dptrain.data.faults import listed, refuse_all
from dptrain.data.source import (
    ABOUT_LABELS,
    BIT,
    DEFAULT_GROUP,
    OPEN_WIDTHS,
    PARAMETERS,
    WEIGHTED_LABELS,
    Record,
    Source,
    Widths,
    frame_shapes,
)
from dptrain.errors import UserError, one_line
from dptrain.graph.structure import Floats, Ints, Structure, completed, has_volume
from dptrain.targets import ANY_WIDTH, ATOM_ENERGY, ATOM_WEIGHT, FORCE, LABELS, VALUE_LABELS, VIRIAL, Label

# The atoms of the frames that are read from disk and held together.
READ_ATOMS = 10_000
# The atoms of the frames that go through a model together. Larger batches are no faster on a CPU.
EVALUATED_ATOMS = 200
# The most config_types that `check` and a training list. `dptrain test` lists any number.
LISTED_GROUPS = 40
# The bounds of `System.chunks`.
_FRAMES_IN_MEMORY = 1000
_ATOMS_IN_MEMORY = 100_000

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Frame:
    """A structure and the labels that it has.

    Attributes:
        labels: Any of those in `targets.py`, by name and in the shapes and units that are declared there.
        source: The folder or file that it comes from and its number there, as `exclude_frames` takes them.
        weights: The positive factor of a label's term in the loss, for the labels where that is not 1.
        config_type: The name of its group.
    """

    structure: Structure
    labels: dict[str, Floats] = field(default_factory=dict)
    source: tuple[str, int] = ("", 0)
    weights: dict[str, float] = field(default_factory=dict)
    config_type: str = DEFAULT_GROUP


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
        energy_labels: Whether those include `LABELS`.
        value_labels: Those of `VALUE_LABELS` that they include, with the model's widths and names.
        excluded_types: The types whose atoms have no value. An array of atomic values may leave them out.
    """

    type_map: list[str]
    numb_fparam: int = 0
    numb_aparam: int = 0
    charge_spin: bool = False
    optional: frozenset[str] = frozenset()
    everything: bool = False
    labels: bool = True
    energy_labels: bool = True
    value_labels: tuple[Label, ...] = ()
    excluded_types: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: ModelConfig) -> "Needs":
        """Return what a model of this configuration asks of data."""
        fitting = model.fitting_net
        defaults = {
            "fparam": fitting.default_fparam,
            "charge_spin": getattr(model.descriptor, "default_chg_spin", None),
        }
        value_labels = () if fitting.observable is None else fitting.observable.labels
        return cls(
            type_map=model.type_map,
            numb_fparam=fitting.numb_fparam,
            numb_aparam=0 if fitting.use_aparam_as_mask else fitting.numb_aparam,
            charge_spin=getattr(model.descriptor, "add_chg_spin_ebd", False),
            optional=frozenset(name for name, default in defaults.items() if default is not None),
            energy_labels=fitting.observable is None,
            value_labels=(*value_labels, ATOM_WEIGHT) if fitting.reads_vectors else value_labels,
            excluded_types=tuple(model.atom_exclude_types),
        )

    @cached_property
    def known_labels(self) -> dict[str, Label]:
        """The labels that have a meaning for the model, by name."""
        return (LABELS if self.energy_labels else {}) | {label.name: label for label in self.value_labels}

    @cached_property
    def widths(self) -> Widths:
        """The widths that the model gives to fields."""
        labels = [label for label in self.value_labels if label.name in OPEN_WIDTHS]
        of_labels = [(label.name, label.shape[0]) for label in labels if ANY_WIDTH not in label.shape]
        return ("fparam", self.numb_fparam), ("aparam", self.numb_aparam), *of_labels

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters that the model reads."""
        taken = {"fparam": self.numb_fparam, "aparam": self.numb_aparam, "charge_spin": self.charge_spin}
        return tuple(name for name in PARAMETERS if taken[name])

    @cached_property
    def ignored(self) -> frozenset[str]:
        """The fields of a record that are neither checked nor kept."""
        unused = frozenset(PARAMETERS) - set(self.parameters)
        labels = {*LABELS, *VALUE_LABELS}
        return unused | (labels - self.known_labels.keys() if self.labels else {*labels, *ABOUT_LABELS})


@dataclass(frozen=True, eq=False)
class System:
    """Frames that share a batch size and a probability, read on demand.

    Attributes:
        name: Its path, as the user would recognise it.
        n_atoms: The most atoms that a frame has, padding included.
        rows: (frames,) its frames' numbers in `source`, rising.
        types: The model's type for each of the source's; −1 where it has none.
        convention: How the source has written its virials. Frames come with them corrected.
        config_type_weights: A further factor in the loss, for the frames of each of some groups.
    """

    name: str
    n_atoms: int
    rows: Ints
    source: Source
    types: Ints
    needs: Needs
    convention: Convention = AS_READ
    config_type_weights: Mapping[str, float] = field(default_factory=dict)

    @property
    def n_frames(self) -> int:
        return len(self.rows)

    @cached_property
    def periodic(self) -> bool:
        """Whether any frame is periodic in any direction."""
        return self.count("box") > 0

    @cached_property
    def label_counts(self) -> dict[str, int]:
        """The number of frames that carry each label. Absent labels have no entry."""
        return {label: count for label in self.needs.known_labels if (count := self.count(label))}

    def count(self, field: str) -> int:
        """Return the number of frames that have a field."""
        return sum(count for contents, count in self._contents.items() if contents & BIT[field])

    def count_lacking(self, field: str) -> int:
        """Return the number of frames that lack a field. A single atom needs no force."""
        lacking = self.n_frames - self.count(field)
        if lacking and field == FORCE.name:
            return int(np.count_nonzero(~self.has(field) & (self.sizes() > 1)))
        return lacking

    def has(self, field: str) -> NDArray[np.bool_]:
        """Return whether each frame has a field."""
        return self.source.contents[self.rows] & BIT[field] > 0

    def sizes(self) -> NDArray[np.integer[Any]]:
        """Return the number of atoms in each frame."""
        return self.source.sizes(self.rows)

    def config_type_indices(self) -> NDArray[np.integer[Any]]:
        """Return the place of each frame's group in the source's `config_types`."""
        return self.source.config_type_indices(self.rows)

    def only(self, kept: NDArray[np.bool_]) -> "System":
        """Return the system with only the frames for which `kept` is true."""
        return self if kept.all() else replace(self, rows=self.rows[kept])

    def frames(self, indices: Sequence[int]) -> list[Frame]:
        """Return copies of these frames, with atoms in file order and the model's type indices."""
        rows = [self.rows.item(index) for index in indices]
        return [self._frame(row, record) for row, record in zip(rows, self.source.read(rows), strict=True)]

    def chunks(self) -> Iterator[range]:
        """Yield the indices of all frames, in runs that fit in memory."""
        step = min(_FRAMES_IN_MEMORY, math.ceil(_ATOMS_IN_MEMORY / self.n_atoms))
        for start in range(0, self.n_frames, step):
            yield range(start, min(start + step, self.n_frames))

    def all_frames(self) -> Iterator[Frame]:
        """Yield every frame in order, with only a bounded number in memory."""
        for indices in self.chunks():
            yield from self.frames(indices)

    @cached_property
    def _contents(self) -> Counter[int]:
        return Counter(self.source.contents[self.rows].tolist())

    def _frame(self, row: int, record: Record) -> Frame:
        atype = self._model_types(row, record)
        values = self._checked_values(row, record, len(atype))
        from_stress = values.pop("from_stress", None) is not None
        labels = {label: values.pop(label) for label in self.needs.known_labels if label in values}
        if VIRIAL.name in labels:
            labels[VIRIAL.name] = self.convention.corrected(labels[VIRIAL.name], from_stress=from_stress)
        config_type = self.source.config_types[self.source.config_type_indices(np.array([row]))[0]]
        own_factors = values.pop("label_weights", np.ones(len(WEIGHTED_LABELS)))
        group_factor = self.config_type_weights.get(config_type, 1)
        factors = dict(zip(WEIGHTED_LABELS, (own_factors * group_factor).tolist(), strict=True))
        factors |= {label.name: factors[ATOM_ENERGY.name] for label in self.needs.value_labels}
        weights = {label: factor for label, factor in factors.items() if factor != 1 and label in labels}
        file, number = self.source.locate(row)
        structure = Structure(atype=atype, origin=f"{file} frame {number}", **values)
        return Frame(structure, labels, (self.source.name, row), weights, config_type)

    def _model_types(self, row: int, record: Record) -> Ints:
        """Return the model's type of each atom, and refuse the elements that the model lacks."""
        source_types = self.source.types_of(row, record, len(self.types))
        atype = self.types[source_types]
        if atype.min() < 0:
            assert self.source.elements is not None
            file, frame = self.source.locate(row, "atype")
            foreign = listed(self.source.elements[index] for index in np.unique(source_types[atype < 0]))
            raise UserError(
                f"{file}: frame {frame} has {foreign}, but the model's "
                f"type_map has only {', '.join(self.needs.type_map)}. Add what is missing to type_map."
            )
        return atype

    def _checked_values(self, row: int, record: Record, n_atoms: int) -> dict[str, Any]:
        """Return the fields that the model needs in their shapes, or raise all of their faults."""
        values: dict[str, Any] = {}
        faults = []
        for name, shape in frame_shapes(n_atoms, self.needs.widths).items():
            array = record.get(name)
            if array is None or name in self.needs.ignored:
                continue
            if array.size != math.prod(shape):
                setting = f" and numb_{name} {shape[-1]}" if name in ("fparam", "aparam") else ""
                fault = f"has {array.size} values of {name}; {n_atoms} atoms{setting} take {shape or 1}"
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
        if "label_weights" in values and (values["label_weights"] < 0).any():
            faults.append(self._fault(row, "label_weights", "has a negative weight"))
        refuse_all(faults)
        return values

    def _fault(self, row: int, field: str, fault: str) -> UserError:
        file, frame = self.source.locate(row, field)
        way_out = exclusion({self.source.name: [row]})
        return UserError(f"{file}: frame {frame} {fault}. Correct it, or leave it out with {way_out}.")


def config_type_counts(systems: Iterable[System]) -> dict[str, int]:
    """Return the number of frames in each group, in the order of the names."""
    counts: Counter[str] = Counter()
    for system in systems:
        for index, count in zip(*np.unique(system.config_type_indices(), return_counts=True), strict=True):
            counts[system.source.config_types[index]] += int(count)
    return dict(sorted(counts.items()))


def has_groups(config_types: Iterable[str]) -> bool:
    """Tell whether frames with these config_types are sorted into groups at all."""
    return any(name != DEFAULT_GROUP for name in config_types)


def group_suffix(config_type: str) -> str:
    """Return what follows a frame's name in a line of text: its group in brackets, if it has one."""
    return "" if config_type == DEFAULT_GROUP else f" ({one_line(config_type)})"


def frame_chunks(
    indices: Sequence[int] | NDArray[np.integer], n_atoms: int, max_atoms: int = READ_ATOMS
) -> Iterator[list[int]]:
    """Yield the indices of frames in order, in chunks of at most `max_atoms` atoms or of one larger frame.

    Args:
        n_atoms: The atoms in each frame, or in the largest.
    """
    size = max(1, max_atoms // n_atoms)
    for start in range(0, len(indices), size):
        yield np.asarray(indices[start : start + size]).tolist()


def together_or_alone(
    function: Callable[[Sequence[int]], Sequence[_Result]], indices: Sequence[int]
) -> Iterator[_Result | UserError]:
    """Yield, for each of the frames, the result of `function` or else what is wrong with that frame.

    The function gets all frames at once, which is faster, and only if that fails each by itself.
    """
    try:
        results: Sequence[_Result | UserError] | None = function(indices)
    except UserError as error:
        results = [error] if len(indices) == 1 else None
    if results is not None:
        yield from results
        return
    for index in indices:
        yield from together_or_alone(function, [index])


def exclusion(frames: Mapping[str, Sequence[int]]) -> str:
    """Return the line of an input that leaves these frames out."""
    return f'"exclude_frames": {json.dumps(frames, ensure_ascii=False)}'


def systems_of(source: Source, needs: Needs) -> list[System]:
    """Return the systems of a source, with its types mapped to those of the model."""
    source.check_types(needs.type_map)
    index = {name: number for number, name in enumerate(needs.type_map)}
    types = np.array([index.get(name, -1) for name in source.elements or needs.type_map], np.int64)
    return [System(group.name, group.n_atoms, group.rows, source, types, needs) for group in source.groups()]
