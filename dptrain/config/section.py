"""The base of every section of the input.

A section is checked in this order: aliases become main names, `expand` reads DeePMD-kit's keys that dptrain
does not keep, those and unknown keys are taken out, `prepare` rewrites what is left, pydantic checks each
value, and last come the upper bounds and the rules between keys.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, NoReturn, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from dptrain.config.findings import MAX_LISTED, Findings, joined, nearest, one_of
from dptrain.config.limits import AtMost, MaxEntries
from dptrain.config.marks import Mark

Problems = Iterator[tuple[str, str]]
"""Pairs of a key, dotted from its section, and what is wrong with its value."""

NO_DEFAULT: Any = object()
ONLY_WITH_TASKS = "multi-task keys without model.model_dict"
NAME_THE_TASKS = "give each task its model there"

# From this similarity on, an unknown key is taken for a misspelling of a known one.
_CLEARLY_MEANT = 0.85


@dataclass(frozen=True)
class Inert:
    """A key of DeePMD-kit that cannot change the result in dptrain.

    It is accepted. A value other than null or `default` gets a note that gives the `reason`.
    """

    reason: str
    default: Any = NO_DEFAULT


@dataclass(frozen=True)
class Unsupported:
    """A key of DeePMD-kit for a feature that dptrain lacks. It is refused unless it turns the feature off.

    Attributes:
        default: Null and this value turn the feature off.
        is_off: Recognises other such values.
        advice: What the user can do. It must not lead to another model without saying so.
        reshapes_section: Whether the key gives the rest of its section another layout. The section is then
            checked no further, since complaints about it would mislead.
    """

    feature: str
    default: Any = NO_DEFAULT
    is_off: Callable[[Any], bool] | None = None
    advice: str = "without this key the input would train another model, so train it with DeePMD-kit"
    reshapes_section: bool = False


ForeignKeys = dict[str, Inert | Unsupported]


class Section(BaseModel):
    """A table of the input. The class variables declare what it accepts besides its fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    place: ClassVar[str] = ""
    """The section's dotted path in the input."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other spellings of keys, each with its main name."""
    foreign: ClassVar[ForeignKeys] = {}
    """Keys that DeePMD-kit has and dptrain does not use, each with its treatment."""
    folded: ClassVar[dict[str, str]] = {}
    """Keys that `prepare` turns into others, each with its description."""
    type_aliases: ClassVar[dict[str, str]] = {}
    """Other spellings of the value of `type`."""
    other_types: ClassVar[tuple[str, ...]] = ()
    """Values of `type` that DeePMD-kit has and dptrain lacks."""

    @classmethod
    def expand(cls, keys: dict[str, Any]) -> None:
        """Rewrite `keys` in place with what follows from those in `foreign`, before they are taken out."""

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        """Rewrite `keys` in place, under their main names, before their values are checked."""

    def problems(self) -> Problems:
        """Yield what is wrong between values that are each valid."""
        return iter(())

    def notes(self) -> Iterator[str]:
        """Yield a line on each effect of these values that a user may not expect."""
        return iter(())

    def deepmd_script(self) -> dict[str, Any]:
        """Return the section in DeePMD-kit's vocabulary, with all its defaults filled in."""
        script = self.model_dump(mode="json")
        script |= {key: value.deepmd_script() for key, value in self if isinstance(value, Section)}
        for key, rule in self.foreign.items():
            if rule.default is not NO_DEFAULT:
                script[key] = rule.default.copy() if isinstance(rule.default, list | dict) else rule.default
        return script

    @classmethod
    def type_names(cls) -> list[str]:
        """List the values of `type` that select this section."""
        return [*get_args(cls.model_fields["type"].annotation), *cls.type_aliases]

    @classmethod
    def marks_of(cls, key: str) -> frozenset[type[Mark]]:
        """Return the marks that stand on the field of one of this section's own keys."""
        metadata = cls.model_fields[key].metadata
        return frozenset(item for item in metadata if isinstance(item, type) and issubclass(item, Mark))

    def marked_keys(self, *marks: type[Mark]) -> list[str]:
        """List the keys that have any of these marks, here or in inner sections, as dotted paths."""
        paths = []
        for key in type(self).model_fields:
            if not self.marks_of(key).isdisjoint(marks):
                paths.append(key)
                continue
            for path, section in self.sections_under(key).items():
                paths += [f"{path}.{inner}" for inner in section.marked_keys(*marks)]
        return paths

    def sections_under(self, key: str) -> dict[str, "Section"]:
        """Return the section that a key holds, or those in its list, by their dotted paths."""
        value = getattr(self, key)
        items = {key: value}
        if isinstance(value, list):
            items = {f"{key}.{index}": item for index, item in enumerate(value)}
        return {path: item for path, item in items.items() if isinstance(item, Section)}

    def value_at(self, path: str) -> Any:
        """Return the value at a dotted path, in which a number picks an entry of a list."""
        value: Any = self
        for step in path.split("."):
            value = value[int(step)] if isinstance(value, list) else getattr(value, step)
        return value

    def dump_without(self, mark: type[Mark]) -> dict[str, Any]:
        """Return the section as JSON data, without the keys that have this mark.

        The sections in a list stand under their dotted paths.
        """
        kept: dict[str, Any] = {}
        for key, dumped in self.model_dump(mode="json").items():
            if mark not in self.marks_of(key):
                inner = {path: each.dump_without(mark) for path, each in self.sections_under(key).items()}
                kept |= inner or {key: dumped}
        return kept

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, raw: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not isinstance(raw, dict):
            return handler(raw)
        # A caller that passes Findings reports them itself, which lets the enclosing sections be checked too.
        findings = info.context if isinstance(info.context, Findings) else Findings()
        keys = cls._under_main_names(raw, findings)
        cls.expand(keys)
        cls._drop_foreign(keys, findings)
        cls._drop_unknown(keys, findings)
        cls.prepare(keys, findings)
        section = handler(keys)
        for key, reason in chain(section._past_limits(), section.problems()):
            findings.refuse(joined(cls.place, key), section.value_at(key), reason)
        findings.notes.extend(section.notes())
        if findings.problems and findings is not info.context:
            raise ValueError("; ".join(findings.problems))
        return section

    @classmethod
    def _under_main_names(cls, raw: dict[str, Any], findings: Findings) -> dict[str, Any]:
        """Return a copy in which the keys, and the value of `type`, have their main spellings."""
        keys: dict[str, Any] = {}
        as_written: dict[str, str] = {}
        for key, value in raw.items():
            name = cls.aliases.get(key, key)
            if name in keys:
                reason = f"means the same as {as_written[name]}; keep one"
                findings.refuse(joined(cls.place, key), value, reason)
            else:
                keys[name] = value
                as_written[name] = key
        if "type" in keys and "type" in cls.model_fields:
            check_type(keys["type"], cls.type_names(), cls.other_types)
            keys["type"] = cls.type_aliases.get(keys["type"], keys["type"])
        return keys

    @classmethod
    def _drop_foreign(cls, keys: dict[str, Any], findings: Findings) -> None:
        """Take out the keys that are in `foreign`, with a note or a refusal where their value needs one."""
        foreign_keys = [key for key in keys if key in cls.foreign]
        for key in foreign_keys:
            rule = cls.foreign[key]
            value = keys.pop(key)
            if value is None or _is_default(value, rule.default):
                continue
            if isinstance(rule, Inert):
                findings.notes.append(f"{joined(cls.place, key)} has no effect: {rule.reason}")
                continue
            if rule.is_off is not None and rule.is_off(value):
                continue
            reason = f"dptrain does not support {rule.feature}; {rule.advice}"
            if rule.reshapes_section:
                stop_at(key, value, reason)
            findings.refuse(joined(cls.place, key), value, reason)

    @classmethod
    def _drop_unknown(cls, keys: dict[str, Any], findings: Findings) -> None:
        """Take out and refuse the keys that this section does not have."""
        unknown_keys = [key for key in keys if key not in cls.model_fields and key not in cls.folded]
        for key in unknown_keys:
            value = keys.pop(key)
            if len(findings.problems) >= MAX_LISTED:  # a hint would not be shown, and the search is slow
                findings.refuse(joined(cls.place, key), value, "unknown key")
                continue
            findings.refuse(joined(cls.place, key), value, "unknown key" + cls._hint(key))
            # Going on with the key that was clearly meant avoids a second complaint, that it is missing.
            if meant := nearest(key, cls.model_fields, cutoff=_CLEARLY_MEANT):
                keys.setdefault(meant, value)

    @classmethod
    def _usable_keys(cls) -> list[str]:
        """List the spellings of the keys that have an effect in this section."""
        return [*cls.model_fields, *cls.folded, *cls.aliases]

    @classmethod
    def _hint(cls, key: str) -> str:
        """Return the words after "unknown key": where the key belongs, or which one was meant."""
        owners = [section for section in all_sections() if key in section._usable_keys()]
        field_types = [field.annotation for field in cls.model_fields.values()]
        inner_owners = [section for section in owners if section in field_types]
        owners = inner_owners or owners
        # A key of another type of descriptor is no slip, and a similar name would have another meaning.
        if siblings := [section for section in owners if section.place == cls.place]:
            types = ", ".join(name for section in siblings for name in section.type_names())
            return f" for this type; it belongs to {types}"

        clearly_meant = nearest(key, [*cls._usable_keys(), *cls.foreign], cutoff=_CLEARLY_MEANT)
        if owners and not clearly_meant:
            places = sorted({section.place or "the top level" for section in owners})
            return f" here; it belongs in {' or '.join(places)}"
        # A loose guess names no foreign key: a slip corrected to one without effect would be lost in silence.
        guess = clearly_meant or nearest(key, cls._usable_keys())
        return f'; did you mean "{guess}"?' if guess else ""

    def _past_limits(self) -> Problems:
        """Yield the first of its bounds that each value is past."""
        for key, field in type(self).model_fields.items():
            for bound in field.metadata:
                if isinstance(bound, AtMost | MaxEntries) and (reason := bound.problem(getattr(self, key))):
                    yield key, reason
                    break


def all_sections(base: type[Section] = Section) -> Iterator[type[Section]]:
    """Yield the classes of the sections that derive from `base`."""
    for section in base.__subclasses__():
        only_lends_to_subclasses = not section.place and section.__subclasses__()
        if not only_lends_to_subclasses:
            yield section
        yield from all_sections(section)


def stop_at(key: str, value: object, reason: str) -> NoReturn:
    """Refuse a key from inside a validator, and give up on the section that holds it."""
    raise ValidationError.from_exception_data(
        "input",
        [{"type": "value_error", "loc": (key,), "input": value, "ctx": {"error": ValueError(reason)}}],
    )


def check_type(value: object, supported: list[str], unsupported: tuple[str, ...]) -> None:
    """Stop at a `type` that dptrain does not have, since it decides which other keys are valid."""
    if value in unsupported:
        stop_at("type", value, f"dptrain does not support this type; it has {', '.join(supported)}")
    if value not in supported:
        stop_at("type", value, one_of(value, supported))


def select_by_type(
    raw: Any,
    info: ValidationInfo,
    kinds: Sequence[type[Section]],
    others: tuple[str, ...],
    default: str | None,
) -> Any:
    """Check `raw` as the one of `kinds` that its `type` names. A union would complain once for each member.

    Args:
        others: The values of `type` that only DeePMD-kit has.
    """
    if isinstance(raw, tuple(kinds)):
        return raw
    if not isinstance(raw, dict):
        raise ValueError("must be a table of keys")
    by_type = {name: kind for kind in kinds for name in kind.type_names()}
    name: Any = raw.get("type", default)
    check_type(name, list(by_type), others)
    if not (isinstance(raw, _Entry) and isinstance(info.context, Findings)):
        return by_type[name].model_validate(raw, context=info.context)
    with info.context.moving({by_type[name].place: raw.path}):
        return by_type[name].model_validate(raw, context=info.context)


class _Entry(dict[str, Any]):
    """A table in a list, with its dotted path. Its section knows only the place where it usually stands."""

    def __init__(self, keys: dict[str, Any], path: str) -> None:
        super().__init__(keys)
        self.path = path


def entries_at(path: str) -> BeforeValidator:
    """Return a validator for a list of sections, after which `select_by_type` names each by its place."""

    def with_paths(entries: Any) -> Any:
        if not isinstance(entries, list):
            return entries
        return [
            _Entry(entry, f"{path}.{index}") if isinstance(entry, dict) else entry
            for index, entry in enumerate(entries)
        ]

    return BeforeValidator(with_paths)


def _is_default(value: object, default: object) -> bool:
    """Compare as JSON does, in which true is not 1."""
    return value == default and isinstance(value, bool) == isinstance(default, bool)
