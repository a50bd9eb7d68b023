"""The wording of what is found in an input: its problems, and notes on keys that have no effect."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydantic import ValidationError

from dptrain.errors import UserError

MAX_LISTED = 25
MAX_SHOWN_CHARACTERS = 60

_PLAIN_WORDS = {
    "bool_type": "must be true or false",
    "model_type": "must be a table of keys",
    "dict_type": "must be a table of keys",
    "list_type": "must be a list",
    "too_short": "must not be empty",
}


def shown(value: object) -> str:
    """Return a value as the user would write it in JSON, cut short if it is long."""
    return shortened(json.dumps(value, default=str, ensure_ascii=False))


def shortened(text: str) -> str:
    """Cut a text to the length that a message has room for."""
    return text if len(text) <= MAX_SHOWN_CHARACTERS else text[: MAX_SHOWN_CHARACTERS - 1] + "…"


def nearest(word: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known spelling that is closest to `word`, whatever its case, or None if none is close."""
    spellings = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(shortened(str(word)).lower(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def one_of(value: object, choices: list[str]) -> str:
    """Say which words are allowed, and which of them `value` was probably meant to be."""
    guess = nearest(value, choices)
    return f"must be one of {', '.join(choices)}" + (f'; did you mean "{guess}"?' if guess else "")


def joined(*keys: object) -> str:
    """Return the dotted path of a key. The path of the top level is empty, and is left out."""
    return ".".join(shortened(str(key)) for key in keys if key != "")


def relocated(line: str, places: Mapping[str, str]) -> str:
    """Replace the longest path of `places` with which the line begins."""
    for path in sorted(places, key=len, reverse=True):
        if re.match(rf"{re.escape(path)}\b", line):
            return places[path] + line.removeprefix(path)
    return line


@dataclass
class Findings:
    """The problems of an input, and the notes on it.

    Checks gather them here instead of stopping at the first problem, so that one edit can mend them all.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def refuse(self, path: str, value: object, reason: str) -> None:
        """Add a problem with the value of the key at `path`."""
        self.problems.append(f"{path or 'the input'} = {shown(value)}: {reason}")

    def add_validation_error(self, error: ValidationError, root: str) -> None:
        """Add pydantic's errors, whose locations start at the section `root`."""
        for item in error.errors(include_url=False):
            path = joined(root, *item["loc"])
            value = item["input"]
            context = item.get("ctx", {})
            if item["type"] == "missing":
                self.problems.append(f"{path} is required")
            elif item["type"] == "literal_error":
                choices = re.findall(r"'([^']*)'", context["expected"])
                self.refuse(path, value, one_of(value, choices))
            elif item["type"] == "value_error":
                self.refuse(path, value, str(context["error"]))
            else:
                self.refuse(path, value, _PLAIN_WORDS.get(item["type"], item["msg"]))

    @contextmanager
    def moving(self, places: Mapping[str, str]) -> Iterator[None]:
        """Pass all that is found in the block through `relocated`."""
        starts = [(lines, len(lines)) for lines in (self.problems, self.notes)]
        try:
            yield
        finally:
            for lines, start in starts:
                lines[start:] = [relocated(line, places) for line in lines[start:]]

    def drop_repeats(self) -> None:
        """Keep only the first of equal problems, and of equal notes."""
        self.problems = list(dict.fromkeys(self.problems))
        self.notes = list(dict.fromkeys(self.notes))

    def error(self, source: str) -> UserError:
        """Return the error that lists the problems. `source` names the input in it."""
        if len(self.problems) == 1:
            return UserError(f"{source}: {self.problems[0]}")
        lines = self.problems[:MAX_LISTED]
        if len(self.problems) > MAX_LISTED:
            lines.append(f"and {len(self.problems) - MAX_LISTED} more")
        return UserError("\n  ".join([f"{source} has {len(self.problems)} problems:", *lines]))
