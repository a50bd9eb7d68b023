"""Reading every frame of an input's data, to report all that training would refuse."""

import hashlib
import logging
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from dptrain.config.data import DataConfig
from dptrain.config.input import Input, Plan
from dptrain.config.model import ModelConfig
from dptrain.config.multi_task import of_task
from dptrain.data.find import check_parameters
from dptrain.data.sampling import Sampler
from dptrain.data.source import Source, reporting
from dptrain.data.stress import check_stresses
from dptrain.data.system import Frame, System, exclusion
from dptrain.errors import UserError
from dptrain.graph.edges import Edges, find_edges
from dptrain.graph.neighbor_stats import NeighborStats
from dptrain.graph.structure import Floats, Structure
from dptrain.train.datasets import check_coverage, check_labels, open_systems
from dptrain.train.loss import Loss
from dptrain.train.virials.check import check_virials

log = logging.getLogger(__name__)

# An outlier lies this many robust standard deviations from the median, and at least the floor.
_DEVIATIONS, _ENERGY_FLOOR, _FORCE_FLOOR = 10, 0.5, 10.0
_LISTED = 5


class DataSummary:
    def __init__(self, model: ModelConfig) -> None:
        self._type_map, self._lists = model.type_map, model.descriptor.neighbor_lists()
        self.survey, self._closest = NeighborStats(), ""
        self._labels: Counter[str] = Counter()
        self._formulas: dict[tuple[tuple[int, int], ...], int] = {}
        self._sources: list[Source] = []
        # For each frame. NaN stands for a label that it lacks.
        self._rows, self._formula, self._digests = array("q"), array("q"), array("q")
        self._energies, self._forces = array("d"), array("d")

    def add(self, frame: Frame, source: Source, edges: Edges) -> None:
        structure, labels, before = frame.structure, frame.labels, self.survey.shortest
        self.survey.add(structure, self._lists, len(self._type_map), edges)
        if self.survey.shortest != before:
            pair = (structure.atype[end[edges.distance.argmin()]] for end in (edges.center, edges.neighbor))
            self._closest = f"{' to '.join(self._type_map[kind] for kind in pair)} in {structure.origin}"
        self._labels.update(labels.keys())
        formula = tuple(sorted(Counter(structure.atype.tolist()).items()))
        self._formula.append(self._formulas.setdefault(formula, len(self._formulas)))
        self._sources.append(source)
        self._rows.append(frame.source[1])
        self._digests.append(_digest(structure))
        self._energies.append(float(labels.get("energy", np.nan)) / len(structure.atype))
        self._forces.append(np.hypot.reduce(labels["force"], axis=1).max() if "force" in labels else np.nan)

    def lines(self) -> Iterator[tuple[str, str]]:
        """Pairs of a heading and what there is to say under it."""
        if not self._rows:
            return
        frames = np.bincount(self._formula)
        atoms = np.zeros((len(frames), len(self._type_map)), np.float32)
        for formula, number in self._formulas.items():
            for kind, count in formula:
                atoms[number, kind] = count
        sizes = atoms.sum(1)
        span = " to ".join(f"{size:.0f}" for size in sorted({sizes.min(), sizes.max()}))
        yield "frames", f"{len(self._rows)}, of {span} atoms"
        having = (int(frames[column > 0].sum()) for column in atoms.T)
        yield "elements", _in_frames(dict(zip(self._type_map, having, strict=True)))
        yield "labels", _in_frames(self._labels) or "none"

        energies, forces = np.asarray(self._energies), np.asarray(self._forces)
        if self._labels["energy"]:
            yield "energy", f"{np.nanmin(energies):.6g} to {np.nanmax(energies):.6g} eV per atom"
            excess = _excess(energies, np.asarray(self._formula), atoms / sizes[:, None])
            words = "{:+.3g} eV per atom from what its elements suggest"
            yield from self._outliers("energy outliers", excess, _ENERGY_FLOOR, words)
        if self._labels["force"]:
            yield "largest force", f"{np.nanmin(forces):.3g} to {np.nanmax(forces):.3g} eV/Å in a frame"
            yield from self._outliers("force outliers", forces, _FORCE_FLOOR, "{:.3g} eV/Å")
        if self.survey.shortest is not None:
            yield "shortest distance", f"{self.survey.shortest:.3f} Å, {self._closest}"
        for key, request in self._lists.items():
            most = self.survey.largest[key] if request.per_type else self.survey.largest[key][0]
            yield "most neighbours", f"{most} within {request.rcut:g} Å; {key} is {request.sel}"

    def shared_with(self, other: "DataSummary") -> list[str]:
        """Lines on the frames of this set whose structure is also in the other."""
        mine, theirs = np.asarray(self._digests), np.asarray(other._digests)
        shared = np.flatnonzero(np.isin(mine, theirs))
        twins = [(int(number), int((theirs == mine[number]).argmax())) for number in shared[:_LISTED]]
        return [f"{len(shared)} frames", *(f"{self._origin(a)} is {other._origin(b)}" for a, b in twins)]

    def _outliers(self, heading: str, values: Floats, floor: float, words: str) -> Iterator[tuple[str, str]]:
        distance = np.abs(values - np.nanmedian(values))
        far = np.flatnonzero(distance > max(floor, _DEVIATIONS * 1.4826 * np.nanmedian(distance)))
        yield heading, str(len(far) or "none")
        for number in far[np.argsort(-distance[far], kind="stable")][:_LISTED].tolist():
            yield "", f"{self._origin(number)}: {words.format(values[number])}"

    def _origin(self, number: int) -> str:
        return "{} frame {}".format(*self._sources[number].locate(self._rows[number]))


def _in_frames(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} in {count}" for name, count in counts.items() if count)


def _excess(energies: Floats, formula: np.ndarray, shares: np.ndarray) -> Floats:
    """Energies per atom, less a fit to the shares of the elements that outliers do not pull."""
    known = ~np.isnan(energies)
    own, values = formula[known], np.clip(energies[known], -1e100, 1e100)
    residual = values - np.median(values)
    for _ in range(30):  # least absolute deviations, by reweighting
        weight = 1 / np.maximum(np.abs(residual), 1e-3)
        total, moment = (np.bincount(own, each, len(shares)) for each in (weight, weight * values))
        fit = np.linalg.lstsq((shares.T * total) @ shares, shares.T @ moment, rcond=None)[0]
        residual = values - (shares @ fit)[own]
    return energies - (shares @ fit)[formula]


def _digest(structure: Structure) -> int:
    """The same for a copy in float32, or with its atoms in another order."""
    with np.errstate(over="ignore"):
        atoms = np.column_stack([structure.atype, structure.coord]).astype(np.float32) + 0  # no −0
        digest = hashlib.blake2b(atoms[np.lexsort(atoms.T)].tobytes(), digest_size=8)
        for values in (structure.box, structure.fparam, structure.charge_spin):
            digest.update(b"" if values is None else (values.astype(np.float32) + 0).tobytes())
    return int.from_bytes(digest.digest(), signed=True)


_MOST_EXCLUDED = 1000


class _Problems:
    """Logs each as it is found."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: UserError) -> None:
        for line in str(error).splitlines():
            self.count += 1
            log.error(line)


def check(plan: Plan) -> Iterator[str]:
    """Log the problems, yield the lines of a summary, and raise at the end if there were problems."""
    count = 0
    for task, config in plan.tasks.items():
        yield from _check_task(task, config, problems := _Problems())
        count += problems.count
    if count:
        raise UserError(f"The data has {count} problem{'s' * (count > 1)}, listed above.")
    yield "No problems found."


def _check_task(task: str, config: Input, problems: _Problems) -> Iterator[str]:
    training = config.training
    model, *parts, _ = open_systems(config, problems)
    if model.type_map:
        with reporting(problems):
            model.check_lone_atoms()
    excluded: dict[str, dict[str, list[int]]] = {}
    all_opened, censuses, summary = not problems.count, [], []
    sections = {"Training data": training.training_data, "Validation data": training.validation_data}
    for (title, data), systems in zip(sections.items(), parts, strict=True):
        if data is None or not systems:
            continue
        if all_opened:  # else lists in the input would seem not to fit the systems
            with reporting(problems):
                sampler = _sampler(systems, data)
                if data is training.training_data:
                    check_labels(Loss(config.loss), sampler, parts[1], task)
        census, faulty = _read_all(systems, model, problems)
        # A collapsed cell has a huge stress too, and is reported once.
        sound = [each.only(~np.isin(each.rows, faulty.get(each.source.name, []))) for each in systems]
        check_stresses([each for each in sound if each.n_frames], None, problems)
        # Frames that are held out belong to the training data's section.
        section = (
            "training_data"
            if training.validation_fraction or data is training.training_data
            else "validation_data"
        )
        if 0 < sum(map(len, faulty.values())) <= _MOST_EXCLUDED:
            frames = excluded.setdefault(section, dict(getattr(training, section).exclude_frames))
            frames |= {name: sorted([*frames.get(name, ()), *rows]) for name, rows in faulty.items()}
        censuses.append(census)
        lines = list(census.lines())
        if data is training.training_data and not problems.count and not task:
            check_coverage(model, census.survey, inherited=False)
        elif len(censuses) == 2:
            first, *rest = census.shared_with(censuses[0])
            lines += [("also in training", first), *(("", line) for line in rest)]
        summary.append(
            f"{title}{f' of {task}' * bool(task)}: {len(systems)} system{'s' * (len(systems) > 1)}"
        )
        summary += [f"  {heading:<19}{text}" for heading, text in lines]
    if parts[0] and not problems.count:
        with reporting(problems):
            check_virials(config, parts[0], parts[1], task)
    yield from summary
    for section, frames in excluded.items():
        key = of_task(task, f"training.{section}")
        yield f"To leave out the faulty frames, set in {key}:\n  {exclusion(frames)}"


def _sampler(systems: Sequence[System], data: DataConfig) -> Sampler:
    """One with the same objections and probabilities, for which no frame is read."""
    by_edges = isinstance(data.batch_size, str) and data.batch_size.startswith("edges:")
    return Sampler(
        systems, "mixed:1" if by_edges else data.batch_size, data.auto_prob, data.sys_probs, seed=0
    )


def _read_all(
    systems: Sequence[System], model: ModelConfig, problems: _Problems
) -> tuple[DataSummary, dict[str, list[int]]]:
    """Also return the frames that have a fault, as `exclude_frames` takes them."""
    census, rcut = DataSummary(model), model.cutoff
    faulty: dict[str, list[int]] = {}
    for system in systems:
        with reporting(problems):
            check_parameters(system)
        for indices in system.portions():
            frames: list[Frame] | None
            try:
                frames = system.frames(indices)
            except UserError:
                frames = None  # they are read again one by one, to find each fault
            for place, index in enumerate(indices):
                try:
                    frame = system.frames([index])[0] if frames is None else frames[place]
                    census.add(frame, system.source, find_edges(frame.structure, rcut))
                except UserError as error:
                    problems(error)
                    faulty.setdefault(system.source.name, []).append(int(system.rows[index]))
    return census, faulty
