"""Reading JSON and YAML into plain data, within limits that no real input comes near."""

import json
import re
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from dptrain.config.findings import Findings, joined, shortened
from dptrain.errors import UserError

MAX_BYTES = 8 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32

_TOO_MANY = f"it holds more than the limit of {MAX_VALUES:,} values"
_TOO_LARGE = f"it is larger than the limit of {MAX_BYTES // 2**20} MiB"
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels"
_REPEATED = "is given more than once, with different values; DeePMD-kit would take the last"
_FENCE = "remove the lines with ``` that came with the copied text"
_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*$")
_LONGEST_NUMBER = 1000  # in characters
# Nobelium is "No" and a folder may be called "001", which YAML would take for false and 1.
_LISTS_OF_NAMES = re.compile(".*type_map.*|systems")  # in shared_dict, the user names the key
_NOT_NAMES = (_TAG + "bool", _TAG + "int", _TAG + "float")


def read_file(path: Path) -> Any:
    """Return the content of a JSON or YAML file. It must pass through `without_comments` before use."""
    suffix = path.suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        raise UserError(f"{path}: the name of an input must end in .json, .yaml or .yml")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UserError(f"{path}: {_TOO_LARGE}")
        if not text.strip():
            raise UserError(f"{path}: the file is empty")
        if suffix == ".json":
            return json.loads(text, object_pairs_hook=_mark_repeats)
        return yaml.load(text, _Loader)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: it is not UTF-8 text; save it in that encoding") from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: invalid JSON: {_json_cause(error)}"
        ) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UserError(f"{path}{where}: invalid YAML: {_yaml_cause(error, text)}") from None
    except RecursionError:
        raise UserError(f"{path}: {_TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from None


def without_comments(raw: Any, source: str, root: str, findings: Findings) -> Any:
    """Return a copy of `raw` without comments, which are `$schema` and the keys that start with `_`.

    It also enforces the limits on depth and size, and refuses the keys that JSON has repeated.

    Args:
        source: Names the input in errors.
        root: The dotted path of `raw` within an input.
    """
    n_values = count(1)

    def copy(value: Any, path: tuple[object, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise UserError(f"{source}: {_TOO_DEEP}")
        if next(n_values) > MAX_VALUES:
            raise UserError(f"{source}: {_TOO_MANY}")
        if isinstance(value, _Repeated):
            findings.problems.append(f"{joined(*path)} {_REPEATED}")
            value = value.last
        if isinstance(value, dict):
            table = {}
            for key, item in value.items():
                # The name of a folder or file may start with an underscore too.
                names_a_system = path[-1] == "exclude_frames" and isinstance(item, list)
                if names_a_system or not _is_comment(key):
                    table[str(key)] = copy(item, (*path, str(key)))
            return table
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        return value

    return copy(raw, (root,))


def _json_cause(error: json.JSONDecodeError) -> str:
    """Name the mistake behind a JSON error.

    The parser says what it expected, but people who type JSON need to hear what they wrote.
    """
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return 'it has no comments. Write "_comment": "…" instead, or use YAML'
    if (before.endswith(",") and rest.startswith(("}", "]"))) or re.match(r",\s*[}\]]", rest):
        return "remove the comma before the closing bracket"
    if rest.startswith("```"):
        return _FENCE
    if rest.startswith(tuple("'“”‘’")):
        return 'keys and strings need straight double quotes (")'
    if word := re.match(r"(True|False|None)\b", rest):
        return f"write {'null' if word[0] == 'None' else word[0].lower()} in place of {word[0]}"
    if rest.startswith("\\") or "escape" in error.msg:
        return "a backslash must be doubled; paths may use / instead"
    if not rest:
        return "the file ends too soon; a bracket is not closed"
    if rest[0].isspace() and not rest[0].isascii():
        return f"replace the special space U+{ord(rest[0]):04X} by a plain one"
    if re.match(r"[-+]?\.[0-9]", rest) or (rest[0] == "." and before[-1:].isdigit()):
        return "a number needs a digit on each side of its point"
    return error.msg


def _yaml_cause(error: yaml.MarkedYAMLError, text: str) -> str | None:
    """Name the mistake behind a YAML error, above all if it cannot be seen in an editor."""
    error_line = error.problem_mark.line if error.problem_mark else 0
    # A wrong space after a key is noticed a line later, so the line before is searched too.
    first_line = max(0, error_line - 1)
    for number, line in enumerate(text.split("\n")[first_line : error_line + 1], start=first_line + 1):
        if line.startswith("```"):
            return _FENCE
        if re.match(r" *\t", line):
            return f"line {number} is indented with a tab; use spaces"
        if special := re.search(r"[^\S\x00-\x7f]", line.partition("#")[0]):
            return f"line {number} has the special space U+{ord(special[0]):04X}; use a plain one"
    return error.problem


def _is_comment(key: object) -> bool:
    return str(key).startswith("_") or key == "$schema"


class _Repeated:
    """The value of a JSON key that was given more than once. It is refused when its path is known."""

    def __init__(self, last: Any) -> None:
        self.last = last


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a table of a JSON object's pairs, with a `_Repeated` for each key that has several values."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        is_ambiguous = key in table and repr(table[key]) != repr(value)  # true and 1 would be equal
        table[key] = _Repeated(value) if is_ambiguous else value
    return table


class _Loader(yaml.SafeLoader):
    """A YAML loader that enforces the limits, and reads names and numbers as users mean them.

    It measures the document while that is still a graph, since aliases and merges can expand it
    exponentially.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        # What each node stands for once its aliases are written out.
        self._n_values: dict[yaml.Node, int] = {}
        self._n_characters: dict[yaml.Node, int] = {}
        self._depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            if node not in self._n_values:
                raise yaml.MarkedYAMLError(problem="an anchor contains itself", problem_mark=node.start_mark)
        else:
            if isinstance(node, yaml.MappingNode):
                _refuse_repeats(node)
                _keep_names_as_text(node)
            self._measure(node)
        return node

    def _measure(self, node: yaml.Node) -> None:
        """Record the size of a node whose children are measured, and refuse it if it is past a limit."""
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        self._n_values[node] = 1 + sum(self._n_values[child] for child in children)
        if max(self._n_values[node], len(self._n_values)) > MAX_VALUES:
            raise yaml.YAMLError(f"with its aliases written out, {_TOO_MANY}")
        own_length = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self._n_characters[node] = own_length + sum(self._n_characters[child] for child in children)
        if self._n_characters[node] > MAX_BYTES:
            raise yaml.YAMLError(f"with its aliases written out, {_TOO_LARGE}")

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == _TAG + "timestamp":  # no key takes a date, but a folder may be named after one
            return self.construct_yaml_str(node)
        try:
            if node.tag in (_TAG + "int", _TAG + "float") and isinstance(node.value, str):
                # YAML 1.1 would take 0100 for 64, and 1:30 for 90.
                if ":" in node.value or len(node.value) > _LONGEST_NUMBER:
                    return node.value
                if node.tag == _TAG + "int" and _DECIMAL.match(node.value):
                    return int(node.value.replace("_", ""))
            return super().construct_object(node, deep)
        except (LookupError, ValueError):  # how PyYAML fails on a value that does not fit its tag
            problem = f"this is not a valid {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def _spelling(node: Any) -> Any:
    """Return the text of a node's scalars in the node's shape, by which two nodes can be compared."""
    if isinstance(node, yaml.Node):
        return _spelling(node.value)
    return node if isinstance(node, str) else [_spelling(child) for child in node]


def _entries(node: yaml.MappingNode) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
    """List the keys and values of a mapping, without comments and without keys that are not scalars."""
    return [
        (key, value)
        for key, value in node.value
        if isinstance(key, yaml.ScalarNode) and not _is_comment(key.value)
    ]


def _refuse_repeats(node: yaml.MappingNode) -> None:
    """Refuse a mapping that gives one key different values."""
    seen: dict[str, yaml.Node] = {}
    for key, value in _entries(node):
        if key.value in seen and _spelling(seen[key.value]) != _spelling(value):
            problem = f"{shortened(key.value)} {_REPEATED}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen[key.value] = value


def _keep_names_as_text(node: yaml.MappingNode) -> None:
    """Tag the names in a mapping as strings, where YAML would take them for booleans or numbers."""
    for key, value in _entries(node):
        names: list[yaml.Node] = [key]  # a key may be the name of a task or a folder
        if _LISTS_OF_NAMES.fullmatch(key.value):
            names += value.value if isinstance(value, yaml.SequenceNode) else [value]
        for name in names:
            if name.tag in _NOT_NAMES:
                name.tag = _TAG + "str"


# PyYAML follows YAML 1.1, in which a float needs both a dot and a signed exponent.
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver(_TAG + "int", _DECIMAL, list("-+0"))  # 08 is no octal number, and so was text
