"""The facts about data from which `dptrain init` writes an input. They come from indices and a few frames."""

import logging
from collections.abc import Mapping, Sequence

from dptrain.config.data import DataConfig
from dptrain.config.recipe import Outline
from dptrain.data.datasets import Dataset, elements_of
from dptrain.data.find import check_fit, check_values
from dptrain.data.readers.converted import unread_in
from dptrain.data.readers.label_keys import Unread
from dptrain.data.source import PARAMETERS, parameter_width
from dptrain.data.stress import check_stresses
from dptrain.data.system import Needs, System
from dptrain.errors import UserError
from dptrain.targets import ENERGY, FORCE, VIRIAL

log = logging.getLogger(__name__)

# The labels for which an input gets a term in its loss.
_LABELS = (ENERGY.name, FORCE.name, VIRIAL.name)


def outline(data: DataConfig, type_map: list[str], *, forces: bool = True) -> Outline:
    """Return the outline of the data, and log which labels it lacks and what of it was not read.

    Args:
        type_map: The model's elements, or nothing to take them from the data.
        forces: Whether the input is to train on forces.
    """
    dataset = Dataset(data, Needs([], everything=True), prefer_reference=True)
    data = data.model_copy(update={"systems": dataset.paths})
    sources = dataset.sources
    names = type_map or elements_of(sources, "Give the names of its types with --type-map, such as O,H.")
    systems = dataset.systems(Needs(names))
    check_fit(systems)
    check_values(systems)
    check_stresses(systems)
    counts = {name: sum(system.count(name) for system in systems) for name in (*_LABELS, *PARAMETERS)}
    n_frames = sum(system.n_frames for system in systems)
    wanted_counts = {"energies": counts["energy"]}
    if forces:
        wanted_counts["forces"] = counts["force"]
    _report_labels(data.systems, wanted_counts, n_frames, unread_in(sources))
    if not forces:
        counts["force"] = 0
    widths = {name: _width(systems[0], name) for name in ("fparam", "aparam") if counts[name] == n_frames}
    return Outline(
        data_keys=data.model_dump(exclude_defaults=True),
        elements=names,
        n_frames=n_frames,
        n_atoms=sum(int(system.sizes().sum()) for system in systems),
        labels=[name for name in _LABELS if counts[name]],
        parameters=widths,
        unused=[name for name in PARAMETERS if counts[name] and name not in widths],
    )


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
        raise UserError(f"{data} has no {' or '.join(counts)} to learn from.\n{way}")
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
