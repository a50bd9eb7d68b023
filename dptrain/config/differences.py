"""Comparing a section of an input with the one that a checkpoint or a model file has stored."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dptrain.config.input import Input
from dptrain.config.marks import ComparedWhole, Mark
from dptrain.config.section import Section


@dataclass(frozen=True)
class Difference:
    """A key whose value is not the stored one. As a string, it is a line for the user.

    Attributes:
        path: The key's dotted path in a single-task input, such as "training.numb_steps".
        marks: The marks of the key and of the sections around it.
    """

    path: str
    value: Any
    stored: Any
    marks: frozenset[type[Mark]]

    def has_mark(self, *marks: type[Mark]) -> bool:
        """Return whether the key has any of these marks."""
        return not self.marks.isdisjoint(marks)

    def __str__(self) -> str:
        return f"{self.path} is {json.dumps(self.value)}, but was {json.dumps(self.stored)}"


def differences(section: Section, stored: Mapping[str, Any]) -> list[Difference]:
    """List the keys in which a section differs from `stored`, which is the JSON dump of another one.

    Of two sections with different values of `type`, only that key is listed.
    """
    return list(_in_section(section, stored, section.place, frozenset()))


def differences_outside_model(config: Input, stored: Mapping[str, Any]) -> list[Difference]:
    """List the keys outside `model` in which an input differs from the JSON dump of another one.

    A section that the dump lacks is newer than the release that wrote it, and counts as unchanged. A key that
    it lacks counts as having had its default.
    """
    found = []
    for name, section in config:
        if name != "model" and name in stored:
            found += differences(section, stored[name])
    return found


def _in_section(
    section: Section, stored: Mapping[str, Any], path: str, outer_marks: frozenset[type[Mark]]
) -> Iterator[Difference]:
    values = section.model_dump(mode="json")
    # A dump may leave out a key that is null.
    left_out = [key for key in type(section).model_fields if key not in values and key in stored]
    same_type = values.get("type") == stored.get("type")
    keys = [*values, *left_out] if same_type else ["type"]
    for key in keys:
        value = values.get(key)
        field = type(section).model_fields[key]
        stored_value = stored.get(key, None if field.is_required() else field.get_default())
        key_path = f"{path}.{key}"
        marks = outer_marks | section.marks_of(key)
        are_tables = isinstance(value, dict) and isinstance(stored_value, dict)
        inner = section.sections_under(key)
        if are_tables and inner:
            yield from _in_section(inner[key], stored[key], key_path, marks)
        elif inner and _kinds(value) == _kinds(stored_value):
            for entry_path, entry in inner.items():
                index = int(entry_path.removeprefix(f"{key}."))
                yield from _in_section(entry, stored_value[index], f"{key_path}.{index}", marks)
        elif are_tables and ComparedWhole not in marks:
            yield from _in_table(values[key], stored[key], key_path, marks)
        elif value != stored_value:
            yield Difference(key_path, value, stored_value, marks)


def _kinds(entries: Any) -> list[type] | None:
    """Tell which entries of a dumped list are tables, and which are null."""
    return list(map(type, entries)) if isinstance(entries, list) else None


def _in_table(
    table: Mapping[str, Any], stored: Mapping[str, Any], path: str, marks: frozenset[type[Mark]]
) -> Iterator[Difference]:
    """Compare two tables of values entry by entry. An entry that one of them lacks counts as null."""
    for entry in {**table, **stored}:
        if table.get(entry) != stored.get(entry):
            yield Difference(f"{path}.{entry}", table.get(entry), stored.get(entry), marks)
