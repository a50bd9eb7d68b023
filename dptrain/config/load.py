"""The ways in: from a file or from plain data to a checked config, or to one message with all problems."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from dptrain.config.input import Input
from dptrain.config.model import ModelConfig
from dptrain.config.read import plain, read_file
from dptrain.config.report import Findings
from dptrain.config.section import Section

S = TypeVar("S", bound=Section)


def load_input(path: Path) -> tuple[Input, list[str]]:
    """Read a JSON or YAML input. Returns it with a line on each accepted key that has no effect."""
    return parse_input(read_file(path), str(path))


def parse_input(raw: dict[str, Any], source: str) -> tuple[Input, list[str]]:
    """Check a whole input, which is left unchanged. `source` names it in errors."""
    return _parse(Input, raw, source)


def parse_model(raw: dict[str, Any], source: str) -> ModelConfig:
    """Check the `model` section of an input, which is left unchanged. `source` names it in errors."""
    return _parse(ModelConfig, raw, source)[0]


def _parse(section: type[S], raw: dict[str, Any], source: str) -> tuple[S, list[str]]:
    findings = Findings()
    try:
        config = section.model_validate(plain(raw, source, section.place, findings), context=findings)
    except ValidationError as error:
        findings.absorb(error, section.place)
    if findings.problems:
        raise findings.error(source)
    return config, findings.notes
