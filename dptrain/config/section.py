"""The base of every section of the input: aliases, keys that are not ours, and cross-checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, Self, get_args

from pydantic import (
    BaseModel,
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


@dataclass(frozen=True)
class Inert:
    """A key of DeePMD-kit that cannot change the result here. Off its default it earns a note."""

    reason: str
    default: Any = NO_DEFAULT


@dataclass(frozen=True)
class Unsupported:
    """A key of DeePMD-kit for a feature that we lack. It passes only with a value that turns that off.

    Attributes:
        default: Null and this value turn it off.
        is_off: Recognises other such values.
        advice: What the user can do. It must not lead to another model without saying so.
    """

    feature: str
    default: Any = NO_DEFAULT
    is_off: Callable[[Any], bool] | None = None
    advice: str = "without this key the input would train another model, so train it with DeePMD-kit"
    # With such a key the rest of the section has another layout, and complaints about it would mislead.
    reshapes_section: bool = False


ForeignKeys = dict[str, Inert | Unsupported]


def _is_default(value: object, default: object) -> bool:
    return value == default and isinstance(value, bool) == isinstance(default, bool)


def stop_at(key: str, value: object, reason: str) -> NoReturn:
    """From inside a validator, refuse `key` and give up on the section that holds it."""
    raise ValidationError.from_exception_data(
        "input",
        [{"type": "value_error", "loc": (key,), "input": value, "ctx": {"error": ValueError(reason)}}],
    )


class Section(BaseModel):
    """A table of the input. The class variables declare what it accepts besides its fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    place: ClassVar[str] = ""
    """The section's dotted path in the input."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other spellings of keys, each with its main name."""
    foreign: ClassVar[ForeignKeys] = {}
    folded: ClassVar[dict[str, str]] = {}
    """Keys that `prepare` turns into others, each with its description."""
    type_aliases: ClassVar[dict[str, str]] = {}
    """Other spellings of the value of `type`."""
    other_types: ClassVar[tuple[str, ...]] = ()
    """Values of `type` that DeePMD-kit has and we lack."""

    @classmethod
    def prepare(cls, keys: dict[str, Any], findings: Findings) -> None:
        """Rewrite `keys` in place, under their main names, before their values are checked."""

    def problems(self) -> Problems:
        """What is wrong between values that are each valid."""
        return iter(())

    def notes(self) -> Iterator[str]:
        """What a user may not expect of these values."""
        return iter(())

    def deepmd_script(self) -> dict[str, Any]:
        """The section in DeePMD-kit's vocabulary, with all its defaults filled in."""
        script = self.model_dump(mode="json")
        script |= {key: value.deepmd_script() for key, value in self if isinstance(value, Section)}
        for key, rule in self.foreign.items():
            if rule.default is not NO_DEFAULT:
                script[key] = rule.default.copy() if isinstance(rule.default, list | dict) else rule.default
        return script

    @classmethod
    def type_names(cls) -> list[str]:
        """Every value of `type` that selects this section."""
        return [*get_args(cls.model_fields["type"].annotation), *cls.type_aliases]

    @classmethod
    def marks_of(cls, key: str) -> frozenset[type[Mark]]:
        """Return the marks that stand on the field of one of this section's own keys."""
        metadata = cls.model_fields[key].metadata
        return frozenset(item for item in metadata if isinstance(item, type) and issubclass(item, Mark))

    def marked_keys(self, *marks: type[Mark]) -> list[str]:
        """List the keys that have any of these marks, here or in inner sections, as dotted paths."""
        paths = []
        for key, value in self:
            if not self.marks_of(key).isdisjoint(marks):
                paths.append(key)
            elif isinstance(value, Section):
                paths += [f"{key}.{inner}" for inner in value.marked_keys(*marks)]
        return paths

    def dump_without(self, mark: type[Mark]) -> dict[str, Any]:
        """Return the section as JSON data, without the keys that have this mark."""
        kept = {}
        for key, dumped in self.model_dump(mode="json").items():
            if mark not in self.marks_of(key):
                value = getattr(self, key)
                kept[key] = value.dump_without(mark) if isinstance(value, Section) else dumped
        return kept

    def _past_limits(self) -> Problems:
        """Yield the first of its bounds that each value is past."""
        for key, field in type(self).model_fields.items():
            for bound in field.metadata:
                if isinstance(bound, AtMost | MaxEntries) and (reason := bound.problem(getattr(self, key))):
                    yield key, reason
                    break

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, raw: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not isinstance(raw, dict):
            return handler(raw)
        # A caller that passes Findings reports them itself, which lets the enclosing sections be checked too.
        findings = info.context if isinstance(info.context, Findings) else Findings()
        keys = cls._under_main_names(raw, findings)
        cls._drop_foreign(keys, findings)
        cls._drop_unknown(keys, findings)
        cls.prepare(keys, findings)
        section = handler(keys)
        for key, reason in chain(section._past_limits(), section.problems()):
            findings.refuse(joined(cls.place, key), attrgetter(key)(section), reason)
        findings.notes.extend(section.notes())
        if findings.problems and findings is not info.context:
            raise ValueError("; ".join(findings.problems))
        return section

    @classmethod
    def _under_main_names(cls, raw: dict[str, Any], findings: Findings) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        spelt: dict[str, str] = {}
        for key, value in raw.items():
            name = cls.aliases.get(key, key)
            if name in keys:
                findings.refuse(joined(cls.place, key), value, f"means the same as {spelt[name]}; keep one")
            else:
                keys[name], spelt[name] = value, key
        if "type" in keys and "type" in cls.model_fields:
            check_type(keys["type"], cls.type_names(), cls.other_types)
            keys["type"] = cls.type_aliases.get(keys["type"], keys["type"])
        return keys

    @classmethod
    def _drop_foreign(cls, keys: dict[str, Any], findings: Findings) -> None:
        for key in [key for key in keys if key in cls.foreign]:
            rule, value = cls.foreign[key], keys.pop(key)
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
        ours = [*cls.model_fields, *cls.folded]
        for key in [key for key in keys if key not in ours]:
            value = keys.pop(key)
            findings.refuse(joined(cls.place, key), value, "unknown key" + cls._hint(key, findings))
            # Going on with the key that was clearly meant avoids a second complaint, that it is missing.
            if len(findings.problems) <= MAX_LISTED and (
                meant := nearest(key, cls.model_fields, cutoff=0.85)
            ):
                keys.setdefault(meant, value)

    @classmethod
    def _takes(cls, key: str) -> bool:
        return key in cls.model_fields or key in cls.aliases or key in cls.folded

    @classmethod
    def _hint(cls, key: str, findings: Findings) -> str:
        if len(findings.problems) >= MAX_LISTED:  # it would not be shown, and the search is slow
            return ""
        known = [*cls.model_fields, *cls.folded, *cls.aliases, *cls.foreign]
        owners = [other for other in _descendants(Section) if other._takes(key)]
        if parts := [field.annotation for field in cls.model_fields.values() if field.annotation in owners]:
            owners = [other for other in owners if other in parts]
        # A key of another type of descriptor is no slip, and a similar name would have another meaning.
        if siblings := [other for other in owners if other.place == cls.place]:
            types = ", ".join(name for other in siblings for name in other.type_names())
            return f" for this type; it belongs to {types}"
        if owners and not nearest(key, known, cutoff=0.85):
            places = sorted({other.place or "the top level" for other in owners})
            return f" here; it belongs in {' or '.join(places)}"
        # A slip that was corrected to a key without effect would be lost in silence.
        guess = nearest(key, known, cutoff=0.85) or nearest(
            key, [*cls.model_fields, *cls.folded, *cls.aliases]
        )
        return f'; did you mean "{guess}"?' if guess else ""


def check_type(value: object, supported: list[str], unsupported: tuple[str, ...]) -> None:
    """Stop at a `type` that we do not know, since it decides which other keys are valid."""
    if value in unsupported:
        stop_at("type", value, f"dptrain does not support this type; it has {', '.join(supported)}")
    if value not in supported:
        stop_at("type", value, one_of(value, supported))


def _descendants(section: type[Section]) -> Iterator[type[Section]]:
    for child in section.__subclasses__():
        if child.place or not child.__subclasses__():  # a base without a place only lends its fields
            yield child
        yield from _descendants(child)
