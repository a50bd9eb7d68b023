"""The facts about data from which `dptrain init` writes an input. They come from indices and a few frames."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dptrain.config.data import DataConfig
from dptrain.config.recipe import Outline, is_light
from dptrain.data.convention import Convention
from dptrain.data.datasets import Dataset, elements_of
from dptrain.data.find import check_fit, check_values
from dptrain.data.readers.converted import unread_in
from dptrain.data.readers.label_keys import Unread
from dptrain.data.source import PARAMETERS, Source, parameter_width
from dptrain.data.stress import check_stresses
from dptrain.data.subsample import bounded_sample
from dptrain.data.system import Needs, System
from dptrain.errors import UserError
from dptrain.graph.structure import Structure, volume_and_faces
from dptrain.targets import ENERGY, FORCE, VIRIAL

log = logging.getLogger(__name__)

_ONLY_ENERGIES = "For dipoles and other values, write the input by hand, as docs/values.md shows."

# The labels for which an input gets a term in its loss.
_LABELS = (ENERGY.name, FORCE.name, VIRIAL.name)
# The work of the sample that gives the density, in the units of `subsample.py`.
_SAMPLED_WORK = 20_000
# Data is molecular if molecules hold more than this share of its atoms.
_SHARE_OF_MOLECULES = 0.9
_MOST_ATOMS_OF_MOLECULE = 64
# In atoms per Å³. A cell of light atoms that is emptier than this is a box around a molecule.
_DENSITY_OF_BOXED_MOLECULE = 0.01


def outline(
    data: DataConfig, type_map: list[str], validation_paths: Sequence[str] = (), *, forces: bool = True
) -> Outline:
    """Return the outline of the data, and log which labels it lacks and what of it was not read.

    Args:
        type_map: The model's elements, or nothing to take them from the data.
        validation_paths: Data to validate on, which is read in the same way.
        forces: Whether the input is to train on forces.
    """
    validation = None
    if validation_paths:
        data, validation = _divided_sections(data, validation_paths)
    dataset = Dataset(data, Needs([], everything=True), prefer_reference=True)
    data = data.model_copy(update={"systems": dataset.paths})
    sources = dataset.sources
    names = type_map or elements_of(sources, "Give the names of its types with --type-map, such as O,H.")
    systems = _checked_systems(dataset, names)
    if validation is not None:
        _check_validation(validation, names, sources)
    counts = {name: sum(system.count(name) for system in systems) for name in (*_LABELS, *PARAMETERS)}
    n_frames = sum(system.n_frames for system in systems)
    wanted_counts = {"energies": counts["energy"]}
    if forces:
        lacking = sum(system.count_lacking("force") for system in systems)
        wanted_counts["forces"] = n_frames if counts["force"] and not lacking else counts["force"]
    _report_labels(data.systems, wanted_counts, n_frames, unread_in(sources))
    if not forces:
        counts["force"] = 0
    widths = {name: _width(systems[0], name) for name in ("fparam", "aparam") if counts[name] == n_frames}
    sample = _sample(systems)
    in_molecules = sum(len(each.atype) for each in sample if _is_molecule(each, names))
    return Outline(
        data_keys=data.model_dump(exclude_defaults=True),
        validation_keys=None if validation is None else validation.model_dump(exclude_defaults=True),
        elements=names,
        n_frames=n_frames,
        n_atoms=sum(int(system.sizes().sum()) for system in systems),
        density=_median_density(sample),
        is_molecular=in_molecules > _SHARE_OF_MOLECULES * sum(len(each.atype) for each in sample),
        labels=[name for name in _LABELS if counts[name]],
        parameters=widths,
        unused=[name for name in PARAMETERS if counts[name] and name not in widths],
    )


def _divided_sections(data: DataConfig, validation_paths: Sequence[str]) -> tuple[DataConfig, DataConfig]:
    """Return the sections for training and validation. A convention for a validation path goes with it."""
    of_training: dict[str, Any] = {}
    of_validation: dict[str, Any] = {"systems": list(validation_paths)}
    for key in Convention._fields:
        if isinstance(by_path := getattr(data, key), dict):
            of_training[key] = {
                path: v for path, v in by_path.items() if path not in validation_paths
            } or None
            of_validation[key] = {path: v for path, v in by_path.items() if path in validation_paths} or None
    return data.model_copy(update=of_training), data.model_copy(update=of_validation)


def _check_validation(data: DataConfig, type_map: list[str], training: Sequence[Source]) -> None:
    """Refuse validation data that training would refuse, or that is trained on."""
    dataset = Dataset(data, Needs([], everything=True))
    trained_on = {Path(source.name).resolve() for source in training}
    for source in dataset.sources:
        if Path(source.name).resolve() in trained_on:
            raise UserError(f"{source.name} is both trained on and named by --valid. Name it only once.")
    _checked_systems(dataset, type_map)


def _checked_systems(dataset: Dataset, type_map: list[str]) -> list[System]:
    """Return the systems, unless they do not suit these types or hold bad values."""
    systems = dataset.systems(Needs(type_map))
    check_fit(systems)
    check_values(systems)
    check_stresses(systems)
    return systems


def _sample(systems: Sequence[System]) -> list[Structure]:
    """Return some of the structures. Isolated atoms say nothing about the others, and are left out."""
    chunks = bounded_sample(systems, _SAMPLED_WORK, np.random.default_rng(0))
    structures = [frame.structure for chunk in chunks for frame in chunk.frames]
    return [each for each in structures if len(each.atype) > 1 or not _is_in_vacuum(each)]


def _density(structure: Structure) -> float | None:
    """Return the atoms per Å³, or None unless the structure is fully periodic."""
    if structure.box is None or not all(structure.pbc):
        return None
    return len(structure.atype) / volume_and_faces(structure.box)[0]


def _median_density(structures: Sequence[Structure]) -> float | None:
    densities = [density for density in map(_density, structures) if density is not None]
    return statistics.median(densities) if densities else None


def _is_in_vacuum(structure: Structure) -> bool:
    if structure.box is None or not any(structure.pbc):
        return True
    density = _density(structure)
    return density is not None and density < _DENSITY_OF_BOXED_MOLECULE


def _is_molecule(structure: Structure, type_map: Sequence[str]) -> bool:
    """Return whether a structure is small, in a vacuum, and mostly of elements with short bonds."""
    n_atoms = len(structure.atype)
    if n_atoms > _MOST_ATOMS_OF_MOLECULE or not _is_in_vacuum(structure):
        return False
    return sum(is_light(type_map[index]) for index in structure.atype) > n_atoms / 2


def _width(system: System, parameter: str) -> int:
    (record,) = system.source.read([int(system.rows[0])])
    return parameter_width(record, parameter)


def _report_labels(paths: Sequence[str], counts: Mapping[str, int], n_frames: int, unread: Unread) -> None:
    """Refuse data that has nothing to learn from or seems to hide its forces, and warn of other gaps.

    Args:
        counts: The number of frames that have "energies" and, if those are wanted, "forces".
    """
    data = paths[0] if len(paths) == 1 else "The data"
    not_read = unread.describe()
    if not any(counts.values()):
        way = not_read or "If it has them under other keys, name those with --label-key."
        raise UserError(f"{data} has no {' or '.join(counts)} to learn from.\n{way}\n{_ONLY_ENERGIES}")
    if counts.get("forces") == 0 and unread.may_hold_forces:
        raise UserError(
            f"{data} has no forces under the usual names, and a model without them is far worse.\n"
            f"{not_read}\nTo train without forces, add --no-forces."
        )
    for labels, count in counts.items():
        if count == 0:
            log.warning(f"{data} has no {labels}, so this input does not train on them.")
        elif count < n_frames:
            log.warning(f"{data} has {labels} in only {count} of its {n_frames} frames.")
    if not_read:
        log.info(not_read)
