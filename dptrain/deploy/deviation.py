"""Measuring how far several models disagree, and writing it as DeePMD-kit's `model_devi.out`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dptrain.data.system import Frame, Needs, System
from dptrain.deploy.predictor import Output, Predictor
from dptrain.deploy.stream import evaluate_trajectory
from dptrain.errors import UserError, one_line
from dptrain.files import replacing, set_aside
from dptrain.graph.structure import Floats
from dptrain.targets import ENERGY, FORCE, VIRIAL, Target

log = logging.getLogger(__name__)


class Deviation(NamedTuple):
    """The deviations of one frame. The fields are the columns of the file, under DeePMD-kit's names.

    Those of the energy and the virial are per atom.
    """

    max_devi_v: float
    min_devi_v: float
    avg_devi_v: float
    max_devi_f: float
    min_devi_f: float
    avg_devi_f: float
    devi_e: float


# DP-GEN counts a frame with inf as failed. With nan it would stop, or, with adaptive trust levels, take the
# frame for accurate.
_FAILED = Deviation(*[np.inf] * len(Deviation._fields))


@dataclass(frozen=True)
class DeviationMeasure:
    """How a deviation is measured: as the root mean square, over models, of the distance from their mean.

    Attributes:
        from_labels: Measure from the label in place of the mean. A frame without one gets NaN.
        force_level, virial_level: If given, divide by this plus the length of the mean or label.
    """

    from_labels: bool = False
    force_level: float | None = None
    virial_level: float | None = None

    def apply(self, frame: Frame, outputs: Sequence[Output]) -> tuple[Deviation, Floats]:
        """Return the deviations of the frame, and that of each atom's force."""
        energy, _ = self._spread(ENERGY, frame, outputs)
        force, central_force = self._spread(FORCE, frame, outputs)
        virial, central_virial = self._spread(VIRIAL, frame, outputs)
        force = np.linalg.norm(force, axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):  # a level of 0, on an atom at rest
            if self.force_level is not None:
                force /= np.linalg.norm(central_force, axis=1) + self.force_level
            if self.virial_level is not None:
                virial /= np.linalg.norm(central_virial) + self.virial_level
        deviation = Deviation(
            max_devi_v=virial.max(),
            min_devi_v=virial.min(),
            avg_devi_v=np.sqrt(np.mean(virial**2)),
            max_devi_f=force.max(),
            min_devi_f=force.min(),
            avg_devi_f=force.mean(),
            devi_e=float(energy),
        )
        return deviation, force

    def _spread(self, target: Target, frame: Frame, outputs: Sequence[Output]) -> tuple[Floats, Floats]:
        """Return the deviation of each component of a target, and the mean or label that it is from."""
        divisor = len(frame.structure.atype) if target.extensive else 1
        values = np.stack([getattr(output, target.output) for output in outputs]) / divisor
        centre = values.mean(0)
        if self.from_labels:
            centre = frame.labels.get(target.name, np.full_like(centre, np.nan)) / divisor
        return np.sqrt(np.mean((values - centre) ** 2, 0)), centre


class _Summary:
    """What the log says of all the frames: the one with the largest deviation, and those that failed."""

    def __init__(self) -> None:
        self.n_failed = 0
        self.first_fault = ""
        self._first_failed = ""
        self._largest = -np.inf
        self._largest_place: str | None = None

    def add(self, deviation: Deviation, place: str) -> None:
        if deviation.max_devi_f > self._largest:
            self._largest = deviation.max_devi_f
            self._largest_place = place

    def add_failure(self, fault: UserError, place: str) -> None:
        log.debug(fault)
        if not self.n_failed:
            self.first_fault = str(fault).splitlines()[0]
            self._first_failed = place
        self.n_failed += 1

    def report(self, n_frames: int) -> None:
        if self._largest_place is not None:
            log.info(f"The largest max_devi_f is {self._largest:.4g}, in {self._largest_place}.")
        if self.n_failed:
            log.warning(
                f"{self.n_failed} of the {n_frames} frames have blown up or cannot be read. Their rows hold "
                f"inf, which DP-GEN counts as failed. The first is {self._first_failed}."
            )


def common_needs(needs: Sequence[Needs], files: Sequence[Path]) -> Needs:
    """Return what all the models ask of the data. They must agree, since each frame is read only once."""
    first = needs[0]
    for other, file in zip(needs, files, strict=True):
        if other.type_map != first.type_map:
            raise UserError(
                f"{file} has the type_map {' '.join(other.type_map)}, and {files[0]} has "
                f"{' '.join(first.type_map)}. Give models with one type_map."
            )
        if replace(other, optional=first.optional) != first:
            raise UserError(
                f"{file} and {files[0]} differ in their fparam, aparam or charge_spin. Give models that take "
                "the same parameters."
            )
    return replace(first, optional=frozenset.intersection(*(other.optional for other in needs)))


def write_deviations(
    predictors: Sequence[Predictor],
    systems: Sequence[System],
    path: Path,
    measure: DeviationMeasure,
    *,
    frequency: int = 1,
    atomic: bool = False,
) -> None:
    """Write a block of rows for each system. A frame that has blown up gets inf in every column.

    Args:
        frequency: The column `step` is this times the frame's number in its folder or file.
        atomic: End each row with the force deviation of each atom.
    """
    if measure.from_labels:
        _check_labels(systems)
    columns = list(Deviation._fields)
    if atomic:
        columns.append("atm_devi_f(N)")
    header = f"{'step':10}" + "".join(f"{name:19}" for name in columns)
    n_frames = sum(system.n_frames for system in systems)
    summary = _Summary()
    with replacing(path) as scratch:
        with scratch.open("w", encoding="utf-8") as file:
            for system in systems:
                file.write(f"# {one_line(system.name)}\n# {header}\n")
                for number, deviation, of_atoms in _deviations(predictors, system, measure, summary):
                    row = list(deviation)
                    if atomic:
                        row.extend(
                            np.pad(of_atoms, (0, system.n_atoms - len(of_atoms)), constant_values=np.nan)
                        )
                    file.write(f"{number * frequency:12d}{''.join(f'{value:19.6e}' for value in row)}\n")
        if summary.n_failed == n_frames:  # a wrong unit or file, rather than a blow-up
            raise UserError(f"No frame can be evaluated. {summary.first_fault}")
        if path.is_file():  # LAMMPS writes under the same name, and its run is not so easily repeated
            set_aside(path)
            log.info(f"The earlier {path} is kept, with a number after its name.")
    log.info(f"Wrote {n_frames} frames of {len(predictors)} models to {path}.")
    summary.report(n_frames)


def _deviations(
    predictors: Sequence[Predictor], system: System, measure: DeviationMeasure, summary: _Summary
) -> Iterator[tuple[int, Deviation, Floats]]:
    """Yield each frame's number in its source, its deviations and those of its atoms; add it to `summary`."""
    results = evaluate_trajectory(predictors, system)
    for number, n_atoms, result in zip(system.rows.tolist(), system.sizes(), results, strict=True):
        if isinstance(result, UserError):
            summary.add_failure(result, f"{one_line(system.source.name)} frame {number}")
            yield number, _FAILED, np.full(n_atoms, np.inf)
        else:
            deviation, of_atoms = measure.apply(result.frame, result.outputs)
            source, row = result.frame.source
            summary.add(deviation, f"{one_line(source)} frame {row}")
            yield number, deviation, of_atoms


def _check_labels(systems: Sequence[System]) -> None:
    """Refuse data without any label to measure from, and say which labels some frames lack."""
    n_frames = sum(system.n_frames for system in systems)
    n_lacking = {
        target.name: n_frames - sum(system.count(target.name) for system in systems)
        for target in (ENERGY, FORCE, VIRIAL)
    }
    if min(n_lacking.values()) == n_frames:
        raise UserError(f"--real_error needs labels, and {systems[0].name} has no energy, force or virial.")
    for name, count in n_lacking.items():
        if count:
            log.info(f"{count} of {n_frames} frames have no {name}; its columns hold nan there.")
