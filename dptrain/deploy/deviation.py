"""How far several models disagree, as DeePMD-kit's `model_devi.out`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dptrain.data.system import Frame, Needs, System
from dptrain.deploy.names import one_line
from dptrain.deploy.predictor import Output, Predictor
from dptrain.deploy.stream import evaluated_where_sound
from dptrain.errors import UserError
from dptrain.files import replacing, set_aside
from dptrain.graph.structure import Floats

log = logging.getLogger(__name__)

_COLUMNS = [*(f"{kind}_devi_{letter}" for letter in "vf" for kind in ("max", "min", "avg")), "devi_e"]
_LABELS = ("energy", "force", "virial")


@dataclass(frozen=True)
class Measure:
    """The root mean square, over models, of the distance from their mean.

    Attributes:
        from_labels: From the label in place of the mean; NaN where a frame has none.
        force_level, virial_level: If given, divide by this plus the length of the mean or label.
    """

    from_labels: bool = False
    force_level: float | None = None
    virial_level: float | None = None

    def of(self, frame: Frame, outputs: Sequence[Output]) -> tuple[list[float], Floats]:
        """The values of `_COLUMNS`, and each atom's force deviation. Energy and virial are per atom."""
        n_atoms = len(frame.structure.atype)
        (energy, _), (force, mean_force), (virial, mean_virial) = (
            self._spread(name, frame, outputs, 1 if name == "force" else n_atoms) for name in _LABELS
        )
        force = np.linalg.norm(force, axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):  # a level of 0, on an atom at rest
            if self.force_level is not None:
                force /= np.linalg.norm(mean_force, axis=1) + self.force_level
            if self.virial_level is not None:
                virial /= np.linalg.norm(mean_virial) + self.virial_level
        of_virial = [virial.max(), virial.min(), np.sqrt(np.mean(virial**2))]
        return [*of_virial, force.max(), force.min(), force.mean(), float(energy)], force

    def _spread(self, name: str, frame: Frame, outputs: Sequence[Output], per: int) -> tuple[Floats, Floats]:
        values = np.stack([getattr(output, name) for output in outputs]) / per
        centre = values.mean(0)
        if self.from_labels:
            centre = frame.labels.get(name, np.full_like(centre, np.nan)) / per
        return np.sqrt(np.mean((values - centre) ** 2, 0)), centre


def common_needs(needs: Sequence[Needs], files: Sequence[Path]) -> Needs:
    """Each frame is read once for all the models, so they must ask the same of it."""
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
    return replace(first, optional=frozenset.intersection(*(each.optional for each in needs)))


def write_deviations(
    predictors: Sequence[Predictor],
    systems: Sequence[System],
    path: Path,
    measure: Measure,
    *,
    frequency: int = 1,
    atomic: bool = False,
) -> None:
    """Write a block for each system, in which `step` is the frame's number in its folder or file.

    A frame that has blown up gets inf in every column, which DP-GEN counts as failed. With nan, it would
    stop, or with adaptive trust levels take the frame for accurate.
    """
    if measure.from_labels:
        _check_labels(systems)
    header = f"{'step':10}" + "".join(f"{name:19}" for name in [*_COLUMNS, *["atm_devi_f(N)"] * atomic])
    largest, where = -np.inf, None
    n_frames = sum(system.n_frames for system in systems)
    n_failed = 0
    first_fault = ""
    first_failed = ""
    with replacing(path) as scratch:
        with scratch.open("w", encoding="utf-8") as file:
            for system in systems:
                file.write(f"# {one_line(system.name)}\n# {header}\n")
                results = evaluated_where_sound(predictors, system)
                for number, size, result in zip(system.rows.tolist(), system.sizes(), results, strict=True):
                    if isinstance(result, UserError):
                        n_failed += 1
                        first_fault = first_fault or str(result).splitlines()[0]
                        first_failed = first_failed or f"{one_line(system.source.name)} frame {number}"
                        log.debug(result)
                        row = [np.inf] * len(_COLUMNS)
                        atoms = np.full(size, np.inf)
                    else:
                        row, atoms = measure.of(*result)
                        if atoms.max() > largest:
                            largest, where = atoms.max(), result[0].source
                    if atomic:
                        row += [*atoms, *[np.nan] * (system.n_atoms - len(atoms))]
                    file.write(f"{number * frequency:12d}{''.join(f'{x:19.6e}' for x in row)}\n")
        if n_failed == n_frames:  # a wrong unit or file, rather than a blow-up
            raise UserError(f"No frame can be evaluated. {first_fault}")
        if path.is_file():  # LAMMPS writes under the same name, and its run is not so easily repeated
            set_aside(path)
            log.info(f"The earlier {path} is kept, with a number after its name.")
    log.info(f"Wrote {n_frames} frames of {len(predictors)} models to {path}.")
    if where is not None:
        log.info(f"The largest max_devi_f is {largest:.4g}, in {one_line(where[0])} frame {where[1]}.")
    if n_failed:
        log.warning(
            f"{n_failed} of the {n_frames} frames have blown up or cannot be read. Their rows hold inf, "
            f"which DP-GEN counts as failed. The first is {first_failed}."
        )


def _check_labels(systems: Sequence[System]) -> None:
    n_frames = sum(system.n_frames for system in systems)
    lacking = {name: n_frames - sum(system.count(name) for system in systems) for name in _LABELS}
    if min(lacking.values()) == n_frames:
        raise UserError(f"--real_error needs labels, and {systems[0].name} has no energy, force or virial.")
    for name, count in lacking.items():
        if count:
            log.info(f"{count} of {n_frames} frames have no {name}; its columns hold nan there.")
