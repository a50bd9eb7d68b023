"""The facts about data from which `dptrain init` writes an input. They come from indices and a few frames."""

import logging
from collections.abc import Mapping, Sequence

from dptrain.config.data import DataConfig
from dptrain.config.recipe import Outline
from dptrain.data.datasets import Dataset, elements_of
from dptrain.data.find import check_fit, check_values
from dptrain.data.source import PARAMETERS
from dptrain.data.stress import check_stresses
from dptrain.data.system import Needs
from dptrain.data.unread import Unread
from dptrain.errors import UserError

log = logging.getLogger(__name__)

_LABELS = ("energy", "force", "virial")


def outline(data: DataConfig, type_map: list[str], *, forces: bool = True) -> Outline:
    """Look at the data, and log which labels it lacks and what of it was not read.

    Args:
        type_map: It may be empty if the data names its elements.
        forces: Whether the input is to train on forces.
    """
    dataset = Dataset(data, Needs([], everything=True))
    sources = dataset.sources
    names = type_map or elements_of(sources, "Give the names of its types with --type-map, such as O,H.")
    systems = dataset.systems(Needs(names))
    check_fit(systems)
    check_values(systems)
    check_stresses(systems)
    counts = {name: sum(each.count(name) for each in systems) for name in (*_LABELS, *PARAMETERS)}
    n_frames = sum(each.n_frames for each in systems)
    wanted = {"energy": "energies", "force": "forces"} if forces else {"energy": "energies"}
    label_counts = {word: counts[name] for name, word in wanted.items()}
    _report_labels(data.systems, label_counts, n_frames, Unread.of(sources))
    if not forces:
        counts["force"] = 0
    widths = {}
    for name in (name for name in ("fparam", "aparam") if counts[name] == n_frames):
        record = systems[0].source.read([int(systems[0].rows[0])])[0]
        widths[name] = record[name].size // (len(record["atype"]) if name == "aparam" else 1)
    return Outline(
        data_keys=data.model_dump(exclude_defaults=True),
        elements=names,
        n_frames=n_frames,
        n_atoms=sum(int(each.sizes().sum()) for each in systems),
        labels=[name for name in _LABELS if counts[name]],
        parameters=widths,
        unused=[name for name in PARAMETERS if counts[name] and name not in widths],
    )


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
