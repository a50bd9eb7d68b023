"""Writing any data as one packed file."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dptrain.config.limits import MAX_TYPES
from dptrain.data.datasets import elements_of, order_is_declared
from dptrain.data.faults import listed
from dptrain.data.find import open_sources
from dptrain.data.predictions import mark_packed
from dptrain.data.readers.converted import unread_in
from dptrain.data.readers.deepmd import DeepmdSystem
from dptrain.data.readers.packed import PackWriter, create
from dptrain.data.source import BIT, Source
from dptrain.data.system import Needs, frame_chunks
from dptrain.errors import UserError
from dptrain.files import replacing
from dptrain.targets import PROPERTY, VALUE_LABELS

log = logging.getLogger(__name__)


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
    # No usual name tells a property from other arrays, so only the one that the user names is copied.
    label_keys = dict(label_keys)
    property_name = label_keys.pop(PROPERTY.of_frame.name, None)
    value_labels = [label for label in VALUE_LABELS.values() if label not in PROPERTY.labels]
    if property_name is not None:
        value_labels += PROPERTY.with_key(property_name).labels
    sources = open_sources(
        paths, Needs([], everything=True, value_labels=tuple(value_labels)), None, label_keys
    )
    _check_property(sources, property_name)
    elements = _elements_to_store(sources, type_map)

    with replacing(target) as scratch, create(scratch) as file:
        writer = PackWriter(file)
        n_systems = sum(_copy(source, elements, writer) for source in sources)
        declared = bool(type_map) or not elements or order_is_declared(sources, elements)
        writer.finish(elements or None, declared=declared, property_name=property_name)
        mark_packed(file, sources)
    if not_read := unread_in(sources).describe():
        log.info(not_read)
    systems = [source for source in sources if isinstance(source, DeepmdSystem)]
    if unread := sorted({name for system in systems for name in system.unread()}):
        log.warning(f"Arrays that are left out: {listed(unread)}. --label-key property=NAME would pack one.")
    return n_systems, sum(len(group.rows) for source in sources for group in source.groups())


def _check_property(sources: Sequence[Source], name: str | None) -> None:
    """Refuse to pack without the property that was named, or with one that was not."""
    bits = sum(BIT[label.name] for label in PROPERTY.labels)
    labelled = [source for source in sources if (source.contents & bits).any()]
    if name is not None and not labelled:
        raise UserError(f"No frame has {name}, the key given for property.")
    if name is None and labelled:
        raise UserError(f"{labelled[0].name} holds a property. Name it with --label-key property=NAME.")


def _elements_to_store(sources: Sequence[Source], type_map: list[str]) -> list[str]:
    """Return the elements of the packed file; none if neither the user nor the data names them."""
    if not type_map and not any(source.elements for source in sources):
        return []
    elements = type_map or elements_of(sources, "Give the names of its types with --type-map.")
    for source in sources:
        source.check_types(elements)
        if unknown := set(source.elements or ()) - set(elements):
            raise UserError(f"{source.name} has {', '.join(sorted(unknown))}. Add that to --type-map.")
    return elements


def _copy(source: Source, elements: list[str], writer: PackWriter) -> int:
    """Write the frames of a source with types that index `elements`; return the number of its systems."""
    names = source.elements or elements
    types = np.array([elements.index(name) for name in names]) if names else np.arange(MAX_TYPES)
    groups = source.groups()
    for group in groups:
        system = writer.add_system(group.name, group.n_atoms)
        for rows in frame_chunks(group.rows, group.n_atoms):
            config_types = source.config_type_indices(np.array(rows))
            for row, record, index in zip(rows, source.read(rows), config_types, strict=True):
                record["atype"] = types[source.types_of(row, record, len(types))]
                writer.add(record, system, partial(_place, source, row), source.config_types[index])
    return len(groups)


def _place(source: Source, row: int) -> str:
    file, frame = source.locate(row)
    return f"{file}: frame {frame}"
