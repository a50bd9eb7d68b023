"""Writing any data as one packed file."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dptrain.config.limits import MAX_TYPES
from dptrain.data.datasets import elements_of, order_is_declared
from dptrain.data.find import open_sources
from dptrain.data.predictions import mark_packed
from dptrain.data.readers.packed import PackWriter, create
from dptrain.data.source import Source
from dptrain.data.system import Needs
from dptrain.data.unread import Unread
from dptrain.errors import UserError
from dptrain.files import replacing

log = logging.getLogger(__name__)

_ATOMS_AT_ONCE = 20_000


def pack(
    paths: Sequence[str], target: Path, type_map: list[str], label_keys: Mapping[str, str]
) -> tuple[int, int]:
    """Copy every frame as it is, in the same systems and order. Return the numbers of systems and frames.

    Args:
        type_map: The elements of the packed file, or nothing to take them from the data.
    """
    if target.suffix.lower() not in (".hdf5", ".h5"):
        raise UserError(f"The name of a packed file must end in .hdf5 or .h5, and {target} does not.")
    if target.exists():
        raise UserError(f"{target} exists. Remove it, or name another file.")
    sources = open_sources(paths, Needs([], everything=True), None, label_keys)
    elements = type_map
    if not elements and any(source.elements for source in sources):
        elements = elements_of(sources, "Give the names of its types with --type-map.")
    for source in sources if elements else ():
        source.check_types(elements)
        if unknown := set(source.elements or ()) - set(elements):
            raise UserError(f"{source.name} has {', '.join(sorted(unknown))}. Add that to --type-map.")

    with replacing(target) as scratch, create(scratch) as file:
        writer = PackWriter(file)
        n_systems = sum(_copy(source, elements, writer) for source in sources)
        declared = bool(type_map) or not elements or order_is_declared(sources, elements)
        writer.finish(elements or None, declared=declared)
        mark_packed(file, sources)
    if not_read := Unread.of(sources).describe():
        log.info(not_read)
    return n_systems, sum(len(group.rows) for source in sources for group in source.groups())


def _copy(source: Source, elements: list[str], writer: PackWriter) -> int:
    names = source.elements or elements
    types = np.array([elements.index(name) for name in names]) if names else np.arange(MAX_TYPES)
    groups = source.groups()
    for name, n_atoms, rows in groups:
        system, step = writer.add_system(name, n_atoms), max(1, _ATOMS_AT_ONCE // n_atoms)
        for start in range(0, len(rows), step):
            some = rows[start : start + step].tolist()
            for row, record in zip(some, source.read(some), strict=True):
                record["atype"] = types[source.types_of(row, record, len(types))]
                writer.add(record, system, partial(_place, source, row))
    return len(groups)


def _place(source: Source, row: int) -> str:
    return "{}: frame {}".format(*source.locate(row))
